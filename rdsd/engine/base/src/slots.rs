//! The sockets or the sessions that exist, by slot.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rdsd_store::{Principal, Slot};

/// A table of objects that each have a slot in the state, and may count against a user.
///
/// Unlike a slab it can be refilled at given slots, which recovery needs. It always offers the
/// lowest free slot, so that few pages of the state are touched.
#[derive(Debug)]
pub struct Slots<S, T> {
    entries: Vec<Option<(Arc<T>, Option<Principal>)>>,
    free: BTreeSet<S>,
    count_by_user: BTreeMap<Principal, usize>,
}

impl<S, T> Default for Slots<S, T> {
    fn default() -> Self {
        Self { entries: Vec::new(), free: BTreeSet::new(), count_by_user: BTreeMap::new() }
    }
}

impl<S: Slot, T> Slots<S, T> {
    /// How many slots are in use.
    pub fn count(&self) -> usize {
        self.entries.len() - self.free.len()
    }

    /// How many of them count against `user`.
    pub fn count_of(&self, user: Principal) -> usize {
        self.count_by_user.get(&user).copied().unwrap_or(0)
    }

    /// The lowest free slot, if fewer than `limit` are in use and the state has one left.
    pub fn vacancy(&self, limit: usize) -> Option<S> {
        self.vacancy_where(limit, |_| true)
    }

    /// The same among the slots that are `wanted`.
    pub fn vacancy_where(&self, limit: usize, wanted: impl Fn(S) -> bool) -> Option<S> {
        let mut free = self.free.iter().copied().chain((self.entries.len()..).map_while(S::new));
        free.find(|&slot| wanted(slot)).filter(|_| self.count() < limit)
    }

    /// Fills a free slot.
    pub fn insert(&mut self, slot: S, value: Arc<T>, user: Option<Principal>) {
        while self.entries.len() <= slot.index() {
            self.free.extend(S::new(self.entries.len()));
            self.entries.push(None);
        }
        assert!(self.free.remove(&slot), "{slot:?} is in use");
        self.entries[slot.index()] = Some((value, user));
        if let Some(user) = user {
            *self.count_by_user.entry(user).or_default() += 1;
        }
    }

    /// Frees a slot.
    pub fn remove(&mut self, slot: S) {
        let Some((_, user)) = self.entries.get_mut(slot.index()).and_then(Option::take) else {
            return;
        };
        self.free.insert(slot);
        if let Some(user) = user {
            match self.count_of(user) {
                1 => self.count_by_user.remove(&user),
                count => self.count_by_user.insert(user, count - 1),
            };
        }
    }

    /// What is in a slot.
    #[inline]
    pub fn get(&self, slot: S) -> Option<&Arc<T>> {
        self.entries.get(slot.index())?.as_ref().map(|(value, _)| value)
    }

    /// Everything, in the order of the slots.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<T>> {
        self.entries.iter().flatten().map(|(value, _)| value)
    }
}

#[cfg(test)]
mod tests {
    use rdsd_store::SocketSlot;

    use super::*;

    #[test]
    fn the_lowest_free_slot_is_offered_while_the_limit_allows() {
        let slot = |index| SocketSlot::new(index).unwrap();
        let mut slots = Slots::default();
        slots.insert(slot(2), Arc::new(()), Some(Principal::User(rdsd_store::Uid(7))));
        slots.insert(slot(0), Arc::new(()), Some(Principal::User(rdsd_store::Uid(7))));
        assert_eq!([3, 2].map(|limit| slots.vacancy(limit)), [Some(slot(1)), None]);
        slots.remove(slot(0));
        assert_eq!(
            (slots.vacancy(2), slots.count_of(Principal::User(rdsd_store::Uid(7)))),
            (Some(slot(0)), 1)
        );
    }
}

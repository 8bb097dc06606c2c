//! A table of objects that each have a numbered slot in the state and count against a user.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

/// See the module's description. Unlike a slab, it can be refilled at given slots, and it keeps a
/// slot's number low so that few pages of the state are touched.
#[derive(Debug)]
pub struct Slots<T> {
    entries: Vec<Option<(Arc<T>, Option<u32>)>>,
    free: BTreeSet<usize>,
    count_by_uid: HashMap<u32, usize>,
}

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), free: BTreeSet::new(), count_by_uid: HashMap::new() }
    }
}

impl<T> Slots<T> {
    /// How many slots are in use.
    pub fn count(&self) -> usize {
        self.entries.len() - self.free.len()
    }

    /// How many count against `uid`.
    pub fn count_of(&self, uid: u32) -> usize {
        self.count_by_uid.get(&uid).copied().unwrap_or(0)
    }

    /// The lowest free slot.
    pub fn vacancy(&self) -> usize {
        self.free.first().copied().unwrap_or(self.entries.len())
    }

    /// Fills a free slot.
    pub fn insert(&mut self, slot: usize, value: Arc<T>, uid: Option<u32>) {
        while self.entries.len() <= slot {
            self.free.insert(self.entries.len());
            self.entries.push(None);
        }
        assert!(self.free.remove(&slot), "slot {slot} is in use");
        self.entries[slot] = Some((value, uid));
        if let Some(uid) = uid {
            *self.count_by_uid.entry(uid).or_default() += 1;
        }
    }

    /// Frees a slot.
    pub fn remove(&mut self, slot: usize) {
        let Some((_, uid)) = self.entries.get_mut(slot).and_then(Option::take) else { return };
        self.free.insert(slot);
        if let Some(uid) = uid {
            match self.count_of(uid) {
                1 => self.count_by_uid.remove(&uid),
                count => self.count_by_uid.insert(uid, count - 1),
            };
        }
    }

    /// What is in a slot.
    pub fn get(&self, slot: usize) -> Option<&Arc<T>> {
        self.entries.get(slot)?.as_ref().map(|(value, _)| value)
    }

    /// Everything, in the order of the slots.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<T>> {
        self.entries.iter().flatten().map(|(value, _)| value)
    }
}

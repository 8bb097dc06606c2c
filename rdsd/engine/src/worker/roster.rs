//! A worker's sockets or links: which of them are being polled, and when the others are next due.

use std::collections::BTreeSet;
use std::time::Instant;

use rdsd_store::Slot;

struct Entry<T> {
    value: T,
    active: bool,
    deadline: Option<Instant>,
}

/// What is to become of an entry that has been served.
pub(super) enum Next {
    /// Serve it again in the next round.
    Poll,
    /// Leave it until it is activated, or until the deadline.
    Rest(Option<Instant>),
}

impl Next {
    pub fn sooner(self, other: Self) -> Self {
        match (self, other) {
            (Self::Rest(one), Self::Rest(other)) => Self::Rest(one.into_iter().chain(other).min()),
            _ => Self::Poll,
        }
    }
}

pub(super) struct Roster<S, T> {
    /// By slot. The slots of other workers are empty.
    entries: Vec<Option<Box<Entry<T>>>>,
    active: Vec<S>,
    deadlines: BTreeSet<(Instant, S)>,
}

impl<S, T> Default for Roster<S, T> {
    fn default() -> Self {
        Self { entries: Vec::new(), active: Vec::new(), deadlines: BTreeSet::new() }
    }
}

impl<S: Slot, T> Roster<S, T> {
    #[inline]
    pub fn any_active(&self) -> bool {
        !self.active.is_empty()
    }

    /// Whether [`Roster::serve`] has anything to do.
    #[inline]
    pub fn any_due(&self, now: Instant) -> bool {
        self.any_active() || self.next_deadline().is_some_and(|deadline| deadline <= now)
    }

    pub fn active_count(&self) -> usize {
        self.active.len()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    pub fn slots(&self) -> impl Iterator<Item = S> {
        self.entries.iter().enumerate().filter_map(|(index, it)| it.as_ref().and(S::new(index)))
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().flatten().map(|entry| &entry.value)
    }

    pub fn get_mut(&mut self, slot: S) -> Option<&mut T> {
        self.entries.get_mut(slot.index())?.as_mut().map(|entry| &mut entry.value)
    }

    /// Adds an active entry in a slot that has none.
    pub fn insert(&mut self, slot: S, value: T) {
        if self.entries.len() <= slot.index() {
            self.entries.resize_with(slot.index() + 1, || None);
        }
        self.entries[slot.index()] = Some(Box::new(Entry { value, active: true, deadline: None }));
        self.active.push(slot);
    }

    pub fn remove(&mut self, slot: S) -> Option<T> {
        let entry = self.entries.get_mut(slot.index())?.take()?;
        if entry.active {
            self.active.retain(|&active| active != slot);
        }
        if let Some(deadline) = entry.deadline {
            self.deadlines.remove(&(deadline, slot));
        }
        Some(entry.value)
    }

    /// Has an entry polled. An empty slot is ignored.
    pub fn activate(&mut self, slot: S) {
        if let Some(Some(entry)) = self.entries.get_mut(slot.index())
            && !std::mem::replace(&mut entry.active, true)
        {
            self.active.push(slot);
            if let Some(deadline) = entry.deadline.take() {
                self.deadlines.remove(&(deadline, slot));
            }
        }
    }

    /// Serves each entry that is active or due.
    #[inline]
    pub fn serve(&mut self, now: Instant, mut serve: impl FnMut(S, &mut T) -> Next) {
        while let Some(&(_, slot)) = self.deadlines.first().filter(|(due, _)| *due <= now) {
            self.activate(slot);
        }
        self.active.retain(|&slot| {
            let entry = self.entries[slot.index()].as_mut().expect("an active slot has an entry");
            if let Next::Rest(deadline) = serve(slot, &mut entry.value) {
                (entry.active, entry.deadline) = (false, deadline);
                self.deadlines.extend(deadline.map(|deadline| (deadline, slot)));
            }
            entry.active
        });
    }
}

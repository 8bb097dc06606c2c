//! A worker's sockets or links: which are polled, and when the others are next due.

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use slab::Slab;

struct Entry<T> {
    value: T,
    slot: usize,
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

/// Entries are known by their index here, which is in their token, and by their slot in the state.
pub(super) struct Roster<T> {
    entries: Slab<Entry<T>>,
    index_by_slot: HashMap<usize, usize>,
    active: Vec<usize>,
    deadlines: BTreeSet<(Instant, usize)>,
}

impl<T> Default for Roster<T> {
    fn default() -> Self {
        Self {
            entries: Slab::new(),
            index_by_slot: HashMap::new(),
            active: Vec::new(),
            deadlines: BTreeSet::new(),
        }
    }
}

impl<T> Roster<T> {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn any_active(&self) -> bool {
        !self.active.is_empty()
    }

    /// The active entry, if there is just one.
    pub fn sole_active(&self) -> Option<&T> {
        let &[index] = &self.active[..] else { return None };
        self.entries.get(index).map(|entry| &entry.value)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    pub fn index_of(&self, slot: usize) -> Option<usize> {
        self.index_by_slot.get(&slot).copied()
    }

    pub fn indices(&self) -> Vec<usize> {
        self.index_by_slot.values().copied().collect()
    }

    pub fn get_mut(&mut self, index: usize) -> Option<&mut T> {
        self.entries.get_mut(index).map(|entry| &mut entry.value)
    }

    /// Adds an active entry for a slot that has none.
    pub fn insert(&mut self, slot: usize, value: T) -> usize {
        let index = self.entries.insert(Entry { value, slot, active: true, deadline: None });
        self.index_by_slot.insert(slot, index);
        self.active.push(index);
        index
    }

    pub fn remove(&mut self, index: usize) -> T {
        let entry = self.entries.remove(index);
        self.index_by_slot.remove(&entry.slot);
        if entry.active {
            self.active.retain(|&active| active != index);
        }
        if let Some(deadline) = entry.deadline {
            self.deadlines.remove(&(deadline, index));
        }
        entry.value
    }

    /// Has an entry polled. An index that is out of use is ignored.
    pub fn activate(&mut self, index: usize) {
        if let Some(entry) = self.entries.get_mut(index).filter(|entry| !entry.active) {
            entry.active = true;
            self.active.push(index);
            if let Some(deadline) = entry.deadline.take() {
                self.deadlines.remove(&(deadline, index));
            }
        }
    }

    /// Serves each entry that is active or due.
    #[inline]
    pub fn serve(&mut self, now: Instant, mut serve: impl FnMut(usize, &mut T) -> Next) {
        while let Some(&(_, index)) = self.deadlines.first().filter(|(due, _)| *due <= now) {
            self.activate(index);
        }
        self.active.retain(|&index| {
            let entry = &mut self.entries[index];
            if let Next::Rest(deadline) = serve(index, &mut entry.value) {
                (entry.active, entry.deadline) = (false, deadline);
                self.deadlines.extend(deadline.map(|deadline| (deadline, index)));
            }
            entry.active
        });
    }
}

//! The journal, which makes several words of the state change as one.
//!
//! A thread first copies any payload to space that nothing refers to. It then lists the words to
//! change, with their new values, in its redo record. Storing their count is the commit. It applies
//! the changes and zeroes the count, and only then tells anyone, by publishing a cursor,
//! acknowledging or transmitting. After a crash, recovery applies every record that has a count.
//!
//! A thread holds the locks of all those words throughout. So no two committed records name the same
//! word, and the order in which they are replayed cannot matter.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::layout::{Encoding, Field, REDO_OFFSET, RedoRecord, RedoRecords};
use crate::{Damage, MAX_WORKERS, Memory, WorkerId, crash};

/// One thread's way to change the state.
#[derive(Debug)]
pub struct Journal {
    memory: Memory,
    thread: usize,
    listed: usize,
}

#[inline(always)]
fn store(word: &AtomicU64, value: u64) {
    word.store(value, Release);
    crash::step();
}

impl Journal {
    pub(crate) fn for_worker(memory: &Memory, worker: WorkerId) -> Self {
        assert!(worker.0 < MAX_WORKERS, "there is no redo record for {worker:?}");
        Self { memory: memory.clone(), thread: worker.0, listed: 0 }
    }

    pub(crate) fn for_conductor(memory: &Memory) -> Self {
        Self { memory: memory.clone(), thread: MAX_WORKERS, listed: 0 }
    }

    #[inline(always)]
    fn record(&self) -> &RedoRecord {
        &self.memory.bytes().overlay::<RedoRecords>(REDO_OFFSET)[self.thread]
    }

    /// Lists a new value for a field of this journal's state. Set a field at most once a commit.
    #[inline]
    pub fn set<T: Encoding<N>, const N: usize>(&mut self, field: &Field<T, N>, value: T) {
        for (word, bits) in field.words.iter().zip(value.to_words()) {
            self.set_word(word, bits);
        }
    }

    #[inline(always)]
    pub(crate) fn set_word(&mut self, word: &AtomicU64, value: u64) {
        if word.load(Acquire) != value {
            let offset = word.as_ptr().addr() - self.memory.bytes().as_ptr().addr();
            let change = self.record().changes.get(self.listed);
            let [index, new_value] = change.expect("a commit outgrew the redo record");
            store(index, offset as u64 / 8);
            store(new_value, value);
            self.listed += 1;
        }
    }

    /// How many more words this commit can change.
    pub fn room_words(&self) -> usize {
        RedoRecord::MAX_CHANGES - self.listed
    }

    /// Makes all that was listed take effect. After a crash, either all of it has or none.
    #[inline]
    pub fn commit(&mut self) {
        if self.listed > 0 {
            let count = std::mem::take(&mut self.listed);
            store(&self.record().count, count as u64);
            self.apply(count);
        }
    }

    fn apply(&self, count: usize) {
        let record = self.record();
        for [index, value] in &record.changes[..count] {
            let word = self.memory.bytes().overlay(8 * index.load(Acquire) as usize);
            store(word, value.load(Acquire));
        }
        store(&record.count, 0);
    }

    /// Finishes the commits that a crash cut short. Their words must lie in the byte range `area`.
    pub(crate) fn replay(memory: &Memory, area: Range<usize>) -> Result<(), Damage> {
        for thread in 0..=MAX_WORKERS {
            let journal = Self { memory: memory.clone(), thread, listed: 0 };
            let count = journal.record().count.load(Acquire) as usize;
            let changes = journal.record().changes.get(..count).ok_or(Damage::RedoRecord)?;
            let is_in_area = |[index, _]: &[AtomicU64; 2]| {
                area.contains(&(index.load(Acquire) as usize).saturating_mul(8))
            };
            if !changes.iter().all(is_in_area) {
                return Err(Damage::RedoRecord);
            }
            if count > 0 {
                journal.apply(count);
            }
        }
        crash::step();
        Ok(())
    }
}

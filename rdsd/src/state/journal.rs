//! The redo record, which makes several words change as one.
//!
//! A thread first copies payload to space that nothing refers to. It then lists (word, value)
//! pairs, stores their count (the commit), applies them and zeroes the count. Only then does it
//! tell anyone: publish a cursor, acknowledge or transmit. It holds the locks of all those words
//! throughout, so no two committed records name the same word and their order cannot matter.

use super::{LINKS_START, REDO_START, REDO_WORDS, SOCKETS_START, State, Unusable, Word, crash};
use crate::settings::MAX_WORKERS;

const MAX_PAIRS: usize = REDO_WORDS / 2 - 1;

/// One thread's redo record.
#[derive(Debug)]
pub struct Journal {
    state: State,
    /// The count; the pairs follow.
    record: Word,
    pairs: usize,
}

impl Journal {
    /// The conductor's.
    pub fn for_conductor(state: &State) -> Self {
        Self::for_worker(state, MAX_WORKERS)
    }

    /// A worker's.
    pub fn for_worker(state: &State, worker: usize) -> Self {
        Self { state: state.clone(), record: Word(REDO_START + worker * REDO_WORDS), pairs: 0 }
    }

    /// Lists new values for consecutive words.
    #[inline]
    pub fn set<const N: usize>(&mut self, first: Word, values: [u64; N]) {
        assert!(self.pairs + N <= MAX_PAIRS, "a commit outgrew the redo record");
        for (index, value) in values.into_iter().enumerate() {
            if self.state.load(first + index) != value {
                let pair = self.record + 1 + 2 * self.pairs;
                self.state.store(pair, (first + index).0 as u64);
                self.state.store(pair + 1, value);
                self.pairs += 1;
            }
        }
    }

    /// Makes all that was listed take effect, or after a crash none of it.
    pub fn commit(&mut self) {
        if self.pairs > 0 {
            self.state.store(self.record, self.pairs as u64);
            self.apply();
        }
    }

    fn pair(&self, index: usize) -> (Word, u64) {
        let [word, value] = self.state.load_all(self.record + 1 + 2 * index);
        (Word(word as usize), value)
    }

    fn apply(&mut self) {
        for index in 0..std::mem::take(&mut self.pairs) {
            let (word, value) = self.pair(index);
            self.state.store(word, value);
        }
        self.state.store(self.record, 0);
    }
}

impl State {
    /// Recovery: finishes the commits that a crash cut short.
    pub fn replay(&self) -> Result<(), Unusable> {
        for thread in 0..=MAX_WORKERS {
            let mut journal = Journal::for_worker(self, thread);
            journal.pairs = self.load(journal.record) as usize;
            let names_a_slot =
                |index| (SOCKETS_START..LINKS_START).contains(&journal.pair(index).0.0);
            if journal.pairs > MAX_PAIRS || !(0..journal.pairs).all(names_a_slot) {
                return Err(Unusable::Damaged("a redo record is impossible"));
            }
            if journal.pairs > 0 {
                journal.apply();
            }
        }
        crash::step();
        Ok(())
    }
}

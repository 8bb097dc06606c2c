//! The state memfd: all that the daemon has promised, in a layout made of offsets.
//!
//! | Part | Holds |
//! |---|---|
//! | root | the magic number and version, the incarnation, high-water marks |
//! | redo records | one for each thread; see [`Journal`] |
//! | socket slots | owner, binding, ring cursors, the overflow log's root |
//! | session slots | addresses, sequence numbers, the send log's root |
//! | block links | for each block, its successor in its log and who pays for it |
//! | blocks | the logs; see [`crate::log`] |
//!
//! Whatever can be recomputed (free lists, credits, counts) is not stored. This layout is a
//! released format: a change needs a new [`LAYOUT_VERSION`] and a migration from the old one.

pub mod crash;
mod journal;

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

pub use journal::Journal;
use rds_proto::session::MIN_INCARNATION;

use crate::pool::BLOCK_BYTES;
use crate::settings::{MAX_SESSIONS, MAX_SOCKETS, MAX_WORKERS};
use crate::sys::SharedFile;

/// The version of the layout. It is the file's second word in every version.
pub const LAYOUT_VERSION: u64 = 1;
const MAGIC: u64 = u64::from_le_bytes(*b"rdsdstat");

/// The size of a socket's or a session's slot.
pub const SLOT_WORDS: usize = 32;
const REDO_WORDS: usize = 128;
/// Twice what the largest budgets need, which leaves room for rewriting a log.
const BLOCKS: usize = 1 << 18;

const REDO_START: usize = 1 << 10;
const SOCKETS_START: usize = 1 << 17;
const SESSIONS_START: usize = 1 << 20;
const LINKS_START: usize = 1 << 22;
const BLOCKS_START: usize = 1 << 23;
const STATE_BYTES: usize = BLOCKS_START * 8 + BLOCKS * BLOCK_BYTES;

const _: () = {
    assert!(REDO_START + (MAX_WORKERS + 1) * REDO_WORDS <= SOCKETS_START);
    assert!(SOCKETS_START + MAX_SOCKETS * SLOT_WORDS <= SESSIONS_START);
    assert!(SESSIONS_START + MAX_SESSIONS * SLOT_WORDS <= LINKS_START);
    assert!(LINKS_START + BLOCKS <= BLOCKS_START);
};

/// A word of the state, by its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Word(usize);

impl Word {
    const MAGIC: Self = Self(0);
    const VERSION: Self = Self(1);
    /// What the hello carries.
    pub const INCARNATION: Self = Self(2);
    /// Recoveries in a row that failed by themselves.
    pub const FAILED_RECOVERIES: Self = Self(3);
    /// Counts sockets, so that no two have the same id.
    pub const SOCKET_GENERATION: Self = Self(4);
    /// No socket slot from this one on has ever been used.
    pub const SOCKET_SLOTS_USED: Self = Self(5);
    /// No session slot from this one on has ever been used.
    pub const SESSION_SLOTS_USED: Self = Self(6);
    /// Above every sequence number of a session that has been forgotten.
    pub const SEQUENCE_FLOOR: Self = Self(7);

    /// The first word of a socket's slot.
    pub fn socket(slot: usize) -> Self {
        Self(SOCKETS_START + slot * SLOT_WORDS)
    }

    /// The first word of a session's slot.
    pub fn session(slot: usize) -> Self {
        Self(SESSIONS_START + slot * SLOT_WORDS)
    }

    /// A block's link, if there is such a block.
    pub fn block_link(block: u32) -> Option<Self> {
        ((block as usize) < BLOCKS).then_some(Self(LINKS_START + block as usize))
    }
}

impl std::ops::Add<usize> for Word {
    type Output = Self;

    #[inline]
    fn add(self, words: usize) -> Self {
        Self(self.0 + words)
    }
}

/// Why a stored state cannot be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Unusable {
    #[error("its layout is version {0}, and this rdsd knows only version {LAYOUT_VERSION}")]
    Version(u64),
    #[error("{0} recoveries in a row have failed")]
    KeepsFailing(u64),
    #[error("it is damaged: {0}")]
    Damaged(&'static str),
    #[error("it cannot be opened: {0}")]
    Io(#[from] io::Error),
}

/// The mapped state.
#[derive(Clone, Debug)]
pub struct State(Arc<SharedFile>);

impl State {
    /// Makes an empty state with a new incarnation.
    pub fn create() -> io::Result<Self> {
        let state = Self(Arc::new(SharedFile::create("rdsd-state", STATE_BYTES)?));
        let mut random = [0; 8];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        state.store(Word::INCARNATION, u64::from_ne_bytes(random).max(MIN_INCARNATION));
        state.store(Word::VERSION, LAYOUT_VERSION);
        state.store(Word::MAGIC, MAGIC);
        Ok(state)
    }

    /// Maps a stored state, after checking its version. Call [`State::replay`] next.
    pub fn open(fd: OwnedFd) -> Result<Self, Unusable> {
        let mut start = [[0; 8]; 2];
        nix::sys::uio::pread(&fd, start.as_flattened_mut(), 0).map_err(io::Error::from)?;
        match start.map(u64::from_ne_bytes) {
            [MAGIC, LAYOUT_VERSION] => Ok(Self(Arc::new(SharedFile::open(fd, STATE_BYTES)?))),
            [MAGIC, version] => Err(Unusable::Version(version)),
            _ => Err(Unusable::Damaged("its magic number is wrong")),
        }
    }

    /// The memfd and its mapping.
    pub fn file(&self) -> &Arc<SharedFile> {
        &self.0
    }

    /// Where the blocks lie in the file.
    pub fn block_area(&self) -> Range<usize> {
        BLOCKS_START * 8..STATE_BYTES
    }

    /// Where a word lies in the file.
    pub fn offset_of(word: Word) -> usize {
        word.0 * 8
    }

    #[inline]
    fn word(&self, word: Word) -> &AtomicU64 {
        self.0.bytes().overlay(Self::offset_of(word))
    }

    /// Reads a word.
    pub fn load(&self, word: Word) -> u64 {
        self.word(word).load(Acquire)
    }

    /// Reads consecutive words.
    pub fn load_all<const N: usize>(&self, first: Word) -> [u64; N] {
        std::array::from_fn(|index| self.load(first + index))
    }

    /// Writes a word, after all earlier writes. That is a commit in itself; words that must change
    /// together go through a [`Journal`].
    #[inline]
    pub fn store(&self, word: Word, value: u64) {
        self.word(word).store(value, Release);
        crash::step();
    }

    /// Fills a free slot. Its first word, which says that it is in use, goes last.
    pub fn fill_slot(&self, slot: Word, words: &[u64; SLOT_WORDS]) {
        for (index, &value) in words.iter().enumerate().skip(1) {
            self.word(slot + index).store(value, Release);
        }
        crash::step();
        self.store(slot, words[0]);
    }

    /// Raises a word that several threads may raise.
    pub fn raise(&self, word: Word, at_least: u64) {
        self.word(word).fetch_max(at_least, Release);
    }
}

#[cfg(test)]
mod tests;

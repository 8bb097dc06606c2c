//! The daemon's account of the payloads that it has lent from a send ring.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use super::atomic::{AtomicU32, AtomicU64, fence, fence_after_exchange};
use super::{RING_BYTES, length};

const STRETCHES: usize = length(32, 2);
const STRETCH_BYTES: u64 = (RING_BYTES / STRETCHES) as u64;

/// The loans on one part of the ring.
#[derive(Debug, Default)]
struct Stretch {
    loans: AtomicU32,
    /// A read position that comes before them all.
    from: AtomicU64,
}

/// Where a loan is counted.
#[derive(Clone, Copy, Debug)]
pub struct LedgerEntry(usize);

/// Counts the loans on a ring. Only the socket's worker opens one, and any thread may end it.
#[derive(Debug, Default)]
pub struct Ledger {
    stretches: [Stretch; STRETCHES],
    recalls: AtomicU32,
}

impl Ledger {
    /// Socket's worker: counts a loan on the record that follows position `read`.
    #[inline]
    pub fn open(&self, read: u64) -> LedgerEntry {
        let index = (read / STRETCH_BYTES) as usize % STRETCHES;
        // Whoever reads `from` meanwhile gets an earlier position, which frees less and is safe.
        if self.stretches[index].loans.fetch_add(1, Relaxed) == 0 {
            self.stretches[index].from.store(read, Relaxed);
        }
        LedgerEntry(index)
    }

    /// Counts one more holder of a loan that has not ended.
    #[inline]
    pub fn share(&self, LedgerEntry(index): LedgerEntry) {
        self.stretches[index].loans.fetch_add(1, Relaxed);
    }

    /// Ends one holder's loan, and says whether the socket's worker must be woken.
    #[inline]
    #[must_use = "a sender may be waiting for the room"]
    pub fn end(&self, LedgerEntry(index): LedgerEntry) -> bool {
        let was_last = self.stretches[index].loans.fetch_sub(1, SeqCst) == 1;
        fence_after_exchange();
        was_last && self.is_recalling()
    }

    /// A read position that comes before every loan, if there is any. Nobody reads what lies before.
    #[inline]
    pub fn oldest(&self) -> Option<u64> {
        let lent = self.stretches.iter().filter(|stretch| stretch.loans.load(Acquire) != 0);
        lent.map(|stretch| stretch.from.load(Relaxed)).min()
    }

    /// Whether the ring's space is wanted back, so that nothing more may be lent.
    #[inline]
    pub fn is_recalling(&self) -> bool {
        self.recalls.load(Acquire) != 0
    }

    /// Socket's worker: sets [`Ledger::is_recalling`]. After setting it, ask for the oldest again.
    pub fn set_recalling(&self, is_recalling: bool) {
        self.recalls.store(is_recalling.into(), SeqCst);
        fence(SeqCst);
    }
}

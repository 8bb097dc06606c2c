//! What keeps a client's threads and processes apart: the locks of the rings, and the claim that
//! one thread has on a descriptor.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::atomic::{AtomicU32, AtomicU64, fence, fence_after_exchange, fence_against_membarrier};
use super::length;

/// The bits of a robust futex, as the kernel defines them.
const HAS_WAITERS: u32 = 1 << 31;
const HOLDER: u32 = (1 << 30) - 1;

/// Values of [`LockRoom::refusal`], which is otherwise 0.
const REFUSED: u32 = 1;
const RELEASED_SINCE: u32 = 2;

/// Room for a robust, process-shared `pthread_mutex_t` of glibc. The daemon never takes it.
///
/// A send or a receive that cannot wait takes it *briefly*, by its futex word alone. That excludes
/// a holder who came through `pthread_mutex_lock`, as the first release's library always does.
#[derive(Debug)]
#[cfg_attr(loom, derive(Default))]
#[repr(C, align(64))]
pub struct LockRoom {
    /// The id of the thread that holds it, and the kernel's bits.
    pub futex: AtomicU32,
    _count: AtomicU32,
    /// While the futex is 0, so is this, unless the mutex has been given up for good.
    owner: AtomicU32,
    _rest: [AtomicU32; length(12, 0)],
    /// It lies beyond the mutex. See [`LockRoom::note_refusal`].
    refusal: AtomicU32,
}

impl LockRoom {
    /// How much of the room the mutex may take.
    pub const MUTEX_BYTES: usize = 60;

    /// Takes the futex if it is free. This is also a full memory fence.
    #[inline(always)]
    pub fn take_briefly(&self, thread_id: u32) -> bool {
        let is_taken = self.futex.compare_exchange(0, thread_id, SeqCst, Relaxed).is_ok();
        fence_after_exchange();
        is_taken
    }

    /// For a brief holder: whether the mutex may be used.
    #[inline(always)]
    pub fn is_sound(&self) -> bool {
        self.owner.load(Relaxed) == 0
    }

    /// Ends a brief hold, and says whether a waiter must be woken. This is also a full memory fence.
    #[inline(always)]
    pub fn release_briefly(&self) -> bool {
        let held = self.futex.swap(0, SeqCst);
        fence_after_exchange();
        held & HAS_WAITERS != 0
    }

    /// Makes the holder wake a sleeper when it lets go, and gives the futex's value to sleep on. None
    /// if there is no holder.
    pub fn mark_contended(&self) -> Option<u32> {
        let mark = |held| (held & HOLDER != 0).then_some(held | HAS_WAITERS);
        self.futex.fetch_update(Relaxed, Relaxed, mark).ok().map(|held| held | HAS_WAITERS)
    }

    /// Says that a non-blocking call is giving up, because the holder is stopped or slow. It must
    /// then try the lock once more.
    pub fn note_refusal(&self) {
        self.refusal.store(REFUSED, Relaxed);
        // Pairs with the fence in `end_refusal`.
        fence(SeqCst);
    }

    /// Whether a call has given up since the lock was last released.
    #[inline(always)]
    pub fn has_refused(&self) -> bool {
        self.refusal.load(Relaxed) == REFUSED
    }

    /// Holder, just after it has released the lock: says whether a call has given up meanwhile. For
    /// the receive lock it must then send a bell, even if the daemon is polling.
    #[inline(always)]
    pub fn end_refusal(&self) -> bool {
        fence_after_exchange();
        self.has_refused() && self.refusal.swap(RELEASED_SINCE, Release) == REFUSED
    }

    /// Daemon: notes that a call may have given up for another reason, and can try again now.
    pub fn ask_for_event(&self) {
        let _ = self.refusal.compare_exchange(0, RELEASED_SINCE, Relaxed, Relaxed);
    }

    /// Daemon: whether a call that gave up may try again, and has not been told. The holder may have
    /// been killed, or be a library that knows nothing of this.
    pub fn take_ended_refusal(&self) -> bool {
        let has_ended = |state| state == RELEASED_SINCE || state != 0 && !self.is_held();
        has_ended(self.refusal.load(Acquire)) && self.refusal.swap(0, Acquire) != 0
    }

    pub(super) fn is_held(&self) -> bool {
        self.futex.load(Acquire) & HOLDER != 0
    }
}

/// Lets the first thread that asks keep a descriptor from being closed with plain loads and stores.
/// Other threads must use an atomic count. A thread that closes the descriptor pays instead.
#[derive(Debug, Default)]
#[repr(align(64))]
pub struct FirstCaller {
    /// A number that no other live thread of the process has, or 0.
    thread: AtomicU64,
    is_inside: AtomicU32,
}

impl FirstCaller {
    /// Whether no thread has claimed it.
    #[inline(always)]
    pub fn is_vacant(&self) -> bool {
        self.thread.load(Relaxed) == 0
    }

    /// Claims it for `thread` if it is vacant. The caller must hold the descriptor by the count.
    pub fn claim(&self, thread: u64) {
        let _ = self.thread.compare_exchange(0, thread, SeqCst, Relaxed);
        fence_after_exchange();
    }

    /// Enters a call, if the claim is `thread`'s and the descriptor `is_open`. A signal handler that
    /// has interrupted such a call is refused.
    #[inline(always)]
    pub fn enter(&self, thread: u64, is_open: impl FnOnce() -> bool) -> bool {
        if self.thread.load(Relaxed) != thread || self.is_inside.load(Relaxed) != 0 {
            return false;
        }
        self.is_inside.store(1, Relaxed);
        fence_against_membarrier();
        let is_open = is_open();
        if !is_open {
            self.leave();
        }
        is_open
    }

    /// Ends the call.
    #[inline(always)]
    pub fn leave(&self) {
        self.is_inside.store(0, Release);
    }

    /// For `closer`, once the descriptor is no longer open: whether it must make every thread of the
    /// process run a memory fence before it can believe [`FirstCaller::is_inside`].
    pub fn is_foreign_to(&self, closer: u64) -> bool {
        ![0, closer].contains(&self.thread.load(SeqCst))
    }

    /// Whether a call is under way.
    pub fn is_inside(&self) -> bool {
        self.is_inside.load(Acquire) != 0
    }
}

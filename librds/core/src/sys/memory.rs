//! A socket's mapping: its header, and as much of each ring as this process has used.

use std::mem::ManuallyDrop;
use std::os::fd::BorrowedFd;
use std::slice;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rds_proto::client::{Header, Mapping, RECEIVE_RING_OFFSET, RING_BYTES, Ring, SEND_RING_OFFSET};
use rds_proto::memory::Span;

use super::{Locked, Window, fork_generation};
use crate::error::Result;

const NOT_BORROWED: u32 = 0;
/// Light traffic goes back to a ring's start before it gets this far.
const FIRST_RING_BYTES: usize = 64 << 10;

/// The memory that a socket shares with the daemon, apart from its regions.
#[derive(Debug)]
pub(crate) struct SocketMemory {
    /// The header with the send ring, and the receive ring.
    windows: ManuallyDrop<[Window; 2]>,
    /// For the send and the receive ring, the [`fork_generation`] that has or has leaked a
    /// [`BorrowedPayload`].
    borrowed: [AtomicU32; 2],
}

impl SocketMemory {
    /// Maps the header and the start of each ring.
    pub fn map(file: BorrowedFd<'_>) -> Result<Self> {
        let window = |start: usize, ring_start: usize| {
            let first_bytes = ring_start + FIRST_RING_BYTES - start;
            Window::new(file, start..ring_start + RING_BYTES, first_bytes, true)
        };
        let windows =
            [window(0, SEND_RING_OFFSET)?, window(RECEIVE_RING_OFFSET, RECEIVE_RING_OFFSET)?];
        let borrowed = [NOT_BORROWED; 2].map(AtomicU32::new);
        Ok(Self { windows: ManuallyDrop::new(windows), borrowed })
    }

    /// The window that holds a ring.
    pub fn window(&self, ring: usize) -> &Window {
        &self.windows[ring]
    }

    /// It stays at one address, because libc keeps pointers to the locks that it holds.
    #[inline(always)]
    pub fn header(&self) -> &Header {
        self.windows[0].first().overlay(0)
    }

    #[inline(always)]
    pub fn mapping(&self) -> Mapping<'_> {
        let [front, back] = [self.windows[0].widest(), self.windows[1].widest()];
        // SAFETY: `map` has made each window at least this long, and none ever narrows.
        unsafe { std::hint::assert_unchecked(front.len() >= SEND_RING_OFFSET) };
        let send_bytes = (front.len() - SEND_RING_OFFSET).min(RING_BYTES);
        Mapping {
            header: self.header(),
            send_ring: Ring::new(front.slice(SEND_RING_OFFSET, send_bytes)),
            receive_ring: Ring::new(back.slice(0, back.len().min(RING_BYTES))),
        }
    }

    /// Whether this process may still hold a reference into a ring, even if the thread that held
    /// the ring's lock has ended. A flag that a forked child has inherited does not count.
    pub fn has_leaked(&self, ring: usize) -> bool {
        self.borrowed[ring].load(Relaxed) == fork_generation()
    }

    /// Gives `payload` as a plain slice. It must lie in the ring that `locked` guards, in a record
    /// that belongs to the client just now: one that is not yet published, or not yet released.
    #[inline]
    pub fn borrow_payload<'a>(
        &'a self,
        ring: usize,
        payload: Span<'a>,
        _locked: &Locked<'a>,
    ) -> BorrowedPayload<'a> {
        self.borrowed[ring].store(fork_generation(), Relaxed);
        BorrowedPayload { payload, flag: &self.borrowed[ring] }
    }
}

impl Drop for SocketMemory {
    fn drop(&mut self) {
        // A leaked guard leaves its mutex on the thread's robust list, which libc writes through.
        if !(self.has_leaked(0) || self.has_leaked(1)) {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.windows) };
        }
    }
}

/// A payload in a ring, as a plain slice. It must be dropped before its lock.
#[derive(Debug)]
pub(crate) struct BorrowedPayload<'a> {
    payload: Span<'a>,
    flag: &'a AtomicU32,
}

impl BorrowedPayload<'_> {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the bytes are mapped and initialised. The lock keeps other clients off them, and
        // the daemon touches only the part of a ring that is on its side of the cursors.
        unsafe { slice::from_raw_parts(self.payload.as_ptr(), self.payload.len()) }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.payload.as_ptr(), self.payload.len()) }
    }
}

impl Drop for BorrowedPayload<'_> {
    #[inline]
    fn drop(&mut self) {
        self.flag.store(NOT_BORROWED, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::{AsFd, FromRawFd};

    use super::*;
    use crate::sys::Lock;

    #[test]
    fn a_leak_counts_only_in_the_process_that_made_it() {
        // SAFETY: the name ends in a NUL, and the new descriptor has no other owner.
        let file = unsafe { std::fs::File::from_raw_fd(libc::memfd_create(c"ring".as_ptr(), 0)) };
        file.set_len(rds_proto::client::MAPPING_BYTES as u64).unwrap();
        let memory = SocketMemory::map(file.as_fd()).unwrap();
        let lock = Lock(&memory.header().send_lock);
        lock.initialise().unwrap();
        let locked = lock.try_take(|| false).unwrap().unwrap();
        let leak = |ring| {
            std::mem::forget(memory.borrow_payload(ring, memory.window(ring).first(), &locked))
        };
        let leaks = || [0, 1].map(|ring| memory.has_leaked(ring));
        leak(0);
        let mut status = -1;
        // SAFETY: the child only touches atomics before it exits.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                leak(1);
                libc::_exit((leaks() != [false, true]).into());
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!((status, leaks()), (0, [true, false]));
    }
}

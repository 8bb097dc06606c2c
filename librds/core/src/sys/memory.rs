//! Mappings of the daemon's memfds.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rds_proto::memory::Span;

use super::{Locked, fork_generation, last_error};
use crate::error::Result;

const NOT_BORROWED: u32 = 0;

/// A shared mapping of a whole file that is sealed against shrinking. Its size is a constant, so
/// that bounds checks on its parts cost nothing.
#[derive(Debug)]
pub(crate) struct SharedMemory<const BYTES: usize> {
    start: NonNull<u8>,
    /// For the send and the receive ring, the [`fork_generation`] that has or has leaked a
    /// [`BorrowedPayload`].
    borrowed: [AtomicU32; 2],
}

// SAFETY: the memory is reached only through `Span`, which is made for concurrent use, and
// `BorrowedPayload`.
unsafe impl<const BYTES: usize> Send for SharedMemory<BYTES> {}
// SAFETY: as above.
unsafe impl<const BYTES: usize> Sync for SharedMemory<BYTES> {}

impl<const BYTES: usize> SharedMemory<BYTES> {
    /// Maps the first `BYTES` of `file`. Storing into a mapping that is not `writable` faults.
    pub fn map(file: BorrowedFd<'_>, writable: bool) -> Result<Self> {
        let access = libc::PROT_READ | if writable { libc::PROT_WRITE } else { 0 };
        // SAFETY: a new mapping at an address of the kernel's choice disturbs no other memory.
        let start = unsafe {
            libc::mmap(ptr::null_mut(), BYTES, access, libc::MAP_SHARED, file.as_raw_fd(), 0)
        };
        let mapped = NonNull::new(start).filter(|_| start != libc::MAP_FAILED);
        let mapped = mapped.ok_or_else(|| last_error("mmap"))?;
        // A core dump would bring every page of these sparse files into being.
        // SAFETY: the range is the new mapping, and the advice does not change its contents.
        unsafe { libc::madvise(start, BYTES, libc::MADV_DONTDUMP) };
        Ok(Self { start: mapped.cast(), borrowed: [NOT_BORROWED; 2].map(AtomicU32::new) })
    }

    #[inline]
    pub fn span(&self) -> Span<'_> {
        // SAFETY: a mapping starts at a page.
        unsafe { std::hint::assert_unchecked(self.start.addr().get().is_multiple_of(4096)) };
        // SAFETY: the mapping lasts as long as `self`. The only plain references into it are those
        // of a `BorrowedPayload`, whose lock keeps every other user away from those bytes.
        unsafe { Span::from_raw(self.start, BYTES) }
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

impl<const BYTES: usize> Drop for SharedMemory<BYTES> {
    fn drop(&mut self) {
        // A leaked guard leaves its mutex on the thread's robust list, which libc writes through.
        if !(self.has_leaked(0) || self.has_leaked(1)) {
            // SAFETY: this is our own mapping, and whatever points into it borrows `self`.
            unsafe { libc::munmap(self.start.as_ptr().cast(), BYTES) };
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
        file.set_len(65536).unwrap();
        let memory = SharedMemory::<65536>::map(file.as_fd(), true).unwrap();
        let lock = Lock(&memory.span().overlay::<rds_proto::client::Header>(0).send_lock);
        lock.initialise().unwrap();
        let locked = lock.take(|| false).unwrap();
        let leak = |ring| std::mem::forget(memory.borrow_payload(ring, memory.span(), &locked));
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

//! Mappings of the daemon's memfds.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rds_proto::memory::Span;

use super::{Locked, last_error};
use crate::Result;

/// A shared mapping of a whole file that is sealed against shrinking. Its size is a constant, so
/// that bounds checks on its parts cost nothing.
#[derive(Debug)]
pub(crate) struct SharedMemory<const BYTES: usize> {
    start: NonNull<u8>,
    /// For the send and the receive ring, whether a [`Lent`] exists or was leaked.
    lent: [AtomicBool; 2],
    mapped_by_pid: u32,
}

// SAFETY: the memory is reached only through `Span`, which is made for concurrent use, and `Lent`.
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
        let (lent, mapped_by_pid) = (Default::default(), std::process::id());
        Ok(Self { start: mapped.cast(), lent, mapped_by_pid })
    }

    #[inline]
    pub fn span(&self) -> Span<'_> {
        // SAFETY: a mapping starts at a page.
        unsafe { std::hint::assert_unchecked(self.start.addr().get().is_multiple_of(4096)) };
        // SAFETY: the mapping lasts as long as `self`. The only plain references into it are those
        // of a `Lent`, whose lock keeps every other user away from those bytes.
        unsafe { Span::from_raw(self.start, BYTES) }
    }

    /// Whether this process may still hold a reference into a ring, though its lock's holder has
    /// ended. A forked child inherits the flag but not the thread that set it.
    pub fn has_leaked(&self, ring: usize) -> bool {
        self.lent[ring].load(Relaxed) && self.mapped_by_pid == std::process::id()
    }

    /// Lends out `payload`, which lies in the ring that `locked` guards and is the client's for now:
    /// not yet published, or not yet released.
    #[inline]
    pub fn lend<'a>(&'a self, ring: usize, payload: Span<'a>, _locked: &Locked<'a>) -> Lent<'a> {
        self.lent[ring].store(true, Relaxed);
        Lent { payload, flag: &self.lent[ring] }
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
pub(crate) struct Lent<'a> {
    payload: Span<'a>,
    flag: &'a AtomicBool,
}

impl Lent<'_> {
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

impl Drop for Lent<'_> {
    #[inline]
    fn drop(&mut self) {
        self.flag.store(false, Relaxed);
    }
}

//! A shared mapping of part of a sealed file.
#![allow(unsafe_code)]

use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, munmap};
use rds_proto::memory::Span;
use rdsd_store::Backing;

use super::{Limit, check_room_to_map};

/// A shared, writable mapping of part of a file that cannot shrink. Dropping it unmaps it.
#[derive(Debug)]
pub struct Mapped {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the memory is reached only through `Span`, which is made for concurrent use.
unsafe impl Send for Mapped {}
// SAFETY: as above.
unsafe impl Sync for Mapped {}

impl Mapped {
    /// Maps `len` bytes from `offset` of a file that has them and cannot shrink. Under a limit on
    /// address space, it leaves a reserve.
    pub fn new(file: BorrowedFd<'_>, offset: usize, len: usize) -> io::Result<Self> {
        check_room_to_map(len)?;
        Self::using_reserve(file, offset, len)
    }

    /// For what an earlier process had room to map.
    pub(crate) fn using_reserve(
        file: BorrowedFd<'_>,
        offset: usize,
        len: usize,
    ) -> io::Result<Self> {
        let seals = SealFlag::from_bits_truncate(fcntl(file, FcntlArg::F_GET_SEALS)?);
        let is_there = seals.contains(SealFlag::F_SEAL_SHRINK)
            && nix::sys::stat::fstat(file)?.st_size as usize >= offset + len;
        let length = NonZeroUsize::new(len).filter(|_| is_there);
        let length = length.ok_or_else(|| io::Error::other("the file is short or not sealed"))?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs no other memory.
        let start = unsafe { mmap(None, length, access, MapFlags::MAP_SHARED, file, offset as _) };
        let start = start.or_else(|errno| {
            Limit::AddressSpace.check(len as u64)?;
            Err(io::Error::from(errno))
        })?;
        let mapped = Self { start: start.cast(), len };
        // A core dump would touch every page, and would hold other people's messages.
        mapped.advise(0..len, MmapAdvise::MADV_DONTDUMP)?;
        Ok(mapped)
    }

    /// The mapped bytes.
    #[inline]
    pub fn bytes(&self) -> Span<'_> {
        // SAFETY: the mapping is writable, lasts as long as `self`, cannot shrink, and no plain
        // reference into it is ever made.
        unsafe { Span::from_raw(self.start, self.len) }
    }

    /// Asks for huge pages in `range`, which must start at a page.
    pub fn prefer_huge_pages(&self, range: Range<usize>) -> io::Result<()> {
        self.advise(range, MmapAdvise::MADV_HUGEPAGE)
    }

    fn advise(&self, range: Range<usize>, advice: MmapAdvise) -> io::Result<()> {
        let part = self.bytes().slice(range.start, range.len());
        let start = NonNull::new(part.as_ptr()).expect("a mapping is never at 0");
        // SAFETY: the range is within our mapping, and no advice that we give unmaps it.
        // MADV_REMOVE zeroes it, which is no more than any process that shares the file may do at
        // any time.
        Ok(unsafe { madvise(start.cast(), part.len(), advice) }?)
    }
}

impl Backing for Mapped {
    fn bytes(&self) -> Span<'_> {
        Self::bytes(self)
    }

    fn discard(&self, range: Range<usize>) {
        if let Err(error) = self.advise(range, MmapAdvise::MADV_REMOVE) {
            tracing::debug!("cannot give back unused memory: {error}");
        }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: this is our own mapping, and every span borrows `self`, so none is left.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}

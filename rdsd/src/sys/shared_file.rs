//! A sealed memfd and its mapping.
#![allow(unsafe_code)]

use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;

use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, munmap};
use rds_proto::memory::Span;

/// Whoever holds the descriptor can neither shrink the file under our mapping, nor grow it, nor
/// add a seal that would stop a restarted daemon from mapping it.
const SEALS: SealFlag =
    SealFlag::F_SEAL_SHRINK.union(SealFlag::F_SEAL_GROW).union(SealFlag::F_SEAL_SEAL);

/// Shared memory of a fixed size, whose pages exist only once touched.
#[derive(Debug)]
pub struct SharedFile {
    fd: OwnedFd,
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the memory is reached only through `Span`, which is made for concurrent use.
unsafe impl Send for SharedFile {}
// SAFETY: as above.
unsafe impl Sync for SharedFile {}

impl SharedFile {
    /// Makes a file of zeros. The name shows only in `/proc`.
    pub fn create(name: &str, len: usize) -> io::Result<Self> {
        let fd = memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
        nix::unistd::ftruncate(&fd, len as i64)?;
        fcntl(&fd, FcntlArg::F_ADD_SEALS(SEALS))?;
        Self::open(fd, len)
    }

    /// Maps a file that [`SharedFile::create`] made, perhaps in an earlier process.
    pub fn open(fd: OwnedFd, len: usize) -> io::Result<Self> {
        let seals = SealFlag::from_bits_truncate(fcntl(&fd, FcntlArg::F_GET_SEALS)?);
        let size = nix::sys::stat::fstat(&fd)?.st_size;
        let length = NonZeroUsize::new(len).filter(|_| seals.contains(SEALS) && size == len as i64);
        let Some(length) = length else {
            return Err(io::Error::other(format!("{size} bytes, not a sealed file of {len}")));
        };
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs no other memory.
        let start = unsafe { mmap(None, length, access, MapFlags::MAP_SHARED, &fd, 0)? };
        let file = Self { fd, start: start.cast(), len };
        // A core dump would touch every page, and would hold other people's messages.
        file.advise(0..len, MmapAdvise::MADV_DONTDUMP)?;
        Ok(file)
    }

    /// The mapped bytes.
    #[inline]
    pub fn bytes(&self) -> Span<'_> {
        // SAFETY: the mapping is writable, lasts as long as `self`, cannot shrink, and no plain
        // reference into it is ever made.
        unsafe { Span::from_raw(self.start, self.len) }
    }

    /// Gives the pages of `range` back. They read as zeros afterwards.
    pub fn discard(&self, range: Range<usize>) {
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        if let Err(error) = fallocate(&self.fd, punch, range.start as i64, range.len() as i64) {
            tracing::debug!("cannot give back unused memory: {error}");
        }
    }

    /// Asks for huge pages in `range`, which must start at a page.
    pub fn prefer_huge_pages(&self, range: Range<usize>) -> io::Result<()> {
        self.advise(range, MmapAdvise::MADV_HUGEPAGE)
    }

    fn advise(&self, range: Range<usize>, advice: MmapAdvise) -> io::Result<()> {
        let part = self.bytes().slice(range.start, range.len());
        let start = NonNull::new(part.as_ptr().cast()).expect("a mapping is never at 0");
        // SAFETY: the range is within our mapping, and neither advice in use changes its contents.
        Ok(unsafe { madvise(start, part.len(), advice) }?)
    }
}

impl AsFd for SharedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for SharedFile {
    fn drop(&mut self) {
        // SAFETY: this is our own mapping, and every span borrows `self`, so none is left.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}

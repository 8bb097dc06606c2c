//! A sealed memfd and its mapping.

use std::io;
use std::ops::{Deref, Range};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use rds_proto::memory::Span;
use rdsd_store::Backing;

use super::{Limit, Mapped};

/// Whoever holds the descriptor can neither shrink the file under our mapping, nor grow it, nor
/// add a seal that would stop a restarted daemon from mapping it.
const SEALS: SealFlag =
    SealFlag::F_SEAL_SHRINK.union(SealFlag::F_SEAL_GROW).union(SealFlag::F_SEAL_SEAL);

/// Shared memory of a fixed size, whose pages exist only once touched.
#[derive(Debug)]
pub struct SharedFile {
    fd: OwnedFd,
    mapped: Mapped,
}

impl SharedFile {
    /// Makes a file of zeros, and maps it. The name shows only in `/proc`.
    pub fn create(name: &str, len: usize) -> io::Result<Self> {
        Self::create_partly_mapped(name, len, len)
    }

    /// Makes a file of `len` zeros, and maps only its first `mapped_len` bytes.
    pub fn create_partly_mapped(name: &str, len: usize, mapped_len: usize) -> io::Result<Self> {
        Limit::FileSize.check(len as u64)?;
        let fd = memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
        nix::unistd::ftruncate(&fd, len as i64)?;
        fcntl(&fd, FcntlArg::F_ADD_SEALS(SEALS))?;
        Ok(Self { mapped: Mapped::new(fd.as_fd(), 0, mapped_len)?, fd })
    }

    /// Maps a file that [`SharedFile::create`] made, perhaps in an earlier process.
    pub fn open(fd: OwnedFd, len: usize) -> io::Result<Self> {
        Self::open_partly_mapped(fd, len, len)
    }

    /// Like [`SharedFile::open`], but maps only the first `mapped_len` bytes.
    pub fn open_partly_mapped(fd: OwnedFd, len: usize, mapped_len: usize) -> io::Result<Self> {
        let seals = SealFlag::from_bits_truncate(fcntl(&fd, FcntlArg::F_GET_SEALS)?);
        let size = nix::sys::stat::fstat(&fd)?.st_size;
        if !seals.contains(SEALS) || size != len as i64 {
            return Err(io::Error::other(format!("{size} bytes, not a sealed file of {len}")));
        }
        Ok(Self { mapped: Mapped::using_reserve(fd.as_fd(), 0, mapped_len)?, fd })
    }

    /// Gives the pages of `range` back. They read as zeros afterwards. The range may reach beyond
    /// the mapped part.
    pub fn discard(&self, range: Range<usize>) {
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        if let Err(error) = fallocate(&self.fd, punch, range.start as i64, range.len() as i64) {
            tracing::debug!("cannot give back unused memory: {error}");
        }
    }
}

impl Backing for SharedFile {
    #[inline]
    fn bytes(&self) -> Span<'_> {
        self.mapped.bytes()
    }

    fn discard(&self, range: Range<usize>) {
        Self::discard(self, range);
    }
}

impl Deref for SharedFile {
    type Target = Mapped;

    #[inline]
    fn deref(&self) -> &Mapped {
        &self.mapped
    }
}

impl AsFd for SharedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

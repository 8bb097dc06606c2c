//! What the duplicates of a descriptor share within a process.

use std::os::fd::BorrowedFd;
use std::sync::OnceLock;

use rds_client::{Endpoint, Mode};

use crate::errno::{Errno, Result};
use crate::sys::FileId;

pub struct Socket {
    pub file_id: FileId,
    /// Empty until an inherited socket is first used. A shell that only hands the descriptor on
    /// never asks the daemon for it.
    endpoint: OnceLock<Endpoint>,
}

impl Socket {
    pub fn new(file_id: FileId, endpoint: Option<Endpoint>) -> Self {
        Self { file_id, endpoint: endpoint.map(OnceLock::from).unwrap_or_default() }
    }

    #[inline]
    pub fn endpoint(&self, fd: BorrowedFd<'_>, mode: Mode) -> Result<&Endpoint> {
        self.endpoint.get().map_or_else(|| self.reattach(fd, mode), Ok)
    }

    #[inline(always)]
    pub fn mapped_endpoint(&self) -> Option<&Endpoint> {
        self.endpoint.get()
    }

    #[cold]
    fn reattach(&self, fd: BorrowedFd<'_>, mode: Mode) -> Result<&Endpoint> {
        let endpoint = rds_client::reattach(fd, mode).map_err(|error| match error.errno() {
            // The daemon that made the socket is gone.
            libc::EAFNOSUPPORT | libc::ENOTSOCK => Errno(libc::ECONNRESET),
            errno => Errno(errno),
        })?;
        Ok(self.endpoint.get_or_init(|| endpoint))
    }

    pub fn wake_sleepers(&self) {
        self.endpoint.get().inspect(|endpoint| endpoint.wake_sleepers());
    }
}

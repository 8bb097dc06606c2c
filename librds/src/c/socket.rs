//! What the duplicates of a descriptor share within a process.

use std::os::fd::BorrowedFd;
use std::sync::OnceLock;

use super::errno::{Errno, Result};
use crate::raw::{self, Endpoint};

/// The device and inode of a descriptor.
pub type Identity = (u64, u64);

pub struct Socket {
    pub identity: Identity,
    /// Empty until an inherited socket is first used. A shell that only hands the descriptor on
    /// never asks the daemon for it.
    endpoint: OnceLock<Endpoint>,
}

impl Socket {
    pub fn new(identity: Identity, endpoint: Option<Endpoint>) -> Self {
        Self { identity, endpoint: endpoint.map(OnceLock::from).unwrap_or_default() }
    }

    #[inline]
    pub fn endpoint(&self, fd: BorrowedFd<'_>) -> Result<&Endpoint> {
        self.endpoint.get().map_or_else(|| self.reattach(fd), Ok)
    }

    #[cold]
    fn reattach(&self, fd: BorrowedFd<'_>) -> Result<&Endpoint> {
        let endpoint = raw::reattach(fd).map_err(|error| match error.errno() {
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

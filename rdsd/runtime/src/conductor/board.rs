//! The memfd of a congestion board.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;

use nix::sys::stat::{Mode, fchmod};
use rds_proto::client::Board;
use rdsd_store::Memory;
use rdsd_sys::SharedFile;

pub(super) struct BoardFile {
    pub file: Arc<SharedFile>,
    /// The same, opened again for reading only.
    pub for_clients: Arc<File>,
}

impl BoardFile {
    /// One that is all zeros.
    pub fn create() -> io::Result<Self> {
        let file = SharedFile::create("rdsd-board", size_of::<Board>())?;
        // This keeps a client from opening its copy again for writing. A write seal would do that too,
        // but it would also keep a restarted daemon from mapping the board.
        fchmod(&file, Mode::S_IRUSR)?;
        Self::new(file)
    }

    /// One that the descriptor store has kept.
    pub fn open(stored: OwnedFd) -> io::Result<Self> {
        Self::new(SharedFile::open(stored, size_of::<Board>())?)
    }

    fn new(file: SharedFile) -> io::Result<Self> {
        Ok(Self { for_clients: Arc::new(read_only(&file)?), file: Arc::new(file) })
    }

    pub fn memory(&self) -> Memory {
        Memory::new(self.file.clone())
    }
}

/// Opens a memfd again, for clients to read only.
pub(super) fn read_only(file: &impl AsFd) -> io::Result<File> {
    File::open(format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()))
}

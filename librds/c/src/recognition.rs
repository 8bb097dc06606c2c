//! Adds to the table the RDS sockets that this process did not make itself.

use std::os::fd::RawFd;
use std::sync::Arc;

use crate::errno::{self, Errno, Result};
use crate::socket::Socket;
use crate::{sys, table};

/// Lists `fd` if it is an RDS socket that this process did not make, and says whether it is.
pub fn recognise(fd: RawFd) -> bool {
    let file_id =
        Errno::preserved(|| rds_client::is_rds_descriptor(fd).then(|| sys::file_id(fd))?);
    file_id.is_some_and(|file_id| list(fd, || Arc::new(Socket::new(file_id, None))).is_ok())
}

/// Lists `fd` as `socket`, without letting a panic reach C.
pub fn list(fd: RawFd, socket: impl FnOnce() -> Arc<Socket>) -> Result<()> {
    errno::contained(|| {
        table::insert(fd, socket());
        Ok(())
    })
}

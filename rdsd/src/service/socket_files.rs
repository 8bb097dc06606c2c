//! Finds out whose a socket file is, so that a supervisor that ends removes only its own.

use std::fs;
use std::os::fd::BorrowedFd;

use nix::sys::socket::{getsockopt, sockopt};
use rdsd_runtime::socket_file::{connect, has_this_process_as_peer};
use socket2::{SockAddr, SockRef};

/// More than a backlog holds. There must be a limit, because clients may keep coming.
const MAX_TURNED_AWAY: usize = 16_384;

/// If `fd` is a listener, hangs up on its backlog and removes its file.
///
/// The file may have been replaced, so a connection to it must arrive at this listener. No daemon
/// replaces a file while it is listened on, so that stays true until the removal.
pub fn remove_own(fd: BorrowedFd) {
    let listener = SockRef::from(&fd);
    if getsockopt(&fd, sockopt::AcceptConn) != Ok(true) || listener.set_nonblocking(true).is_err() {
        return;
    }
    let address = listener.local_addr();
    let Some(path) = address.as_ref().ok().and_then(SockAddr::as_pathname) else { return };
    let backlog = || (0..MAX_TURNED_AWAY).map_while(|_| Some(listener.accept().ok()?.0));
    backlog().for_each(drop);
    if connect(path).is_ok() && backlog().any(|caller| has_this_process_as_peer(&caller)) {
        // The next daemon replaces a stale file, so failing here harms nothing.
        let _ = fs::remove_file(path);
    }
}

//! What crosses from one process to another: descriptors by `exec` as `LISTEN_FDS` and in packets,
//! and the standard error that C code finds.
#![allow(unsafe_code)]

mod c_stderr;
mod packets;
mod spawn;

use std::env;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};

use nix::unistd::Pid;

pub use c_stderr::divert_c_stderr;
pub use packets::{MAX_PACKET_DESCRIPTORS, Packet, peek_sender, receive};
pub use spawn::Spawner;

const FIRST_DESCRIPTOR: RawFd = 3;

/// The descriptors that the parent passed, with their names. Only the first call gets them.
pub fn take_inherited() -> Vec<(String, OwnedFd)> {
    static TAKEN: AtomicBool = AtomicBool::new(false);
    let number = |name| env::var(name).ok()?.parse::<RawFd>().ok();
    if number("LISTEN_PID") != Some(Pid::this().as_raw()) || TAKEN.swap(true, Ordering::Relaxed) {
        return Vec::new();
    }
    let names = env::var("LISTEN_FDNAMES").unwrap_or_default();
    let names = names.split(':').chain(std::iter::repeat("unknown"));
    let end = FIRST_DESCRIPTOR.saturating_add(number("LISTEN_FDS").unwrap_or(0));
    (FIRST_DESCRIPTOR..end)
        .zip(names)
        .map_while(|(fd, name)| {
            // SAFETY: F_GETFD reads no memory and is harmless on any number.
            let flags = unsafe { libc::fcntl(fd, libc::F_GETFD) };
            // A descriptor that is closed, or marked close-on-exec, cannot have been inherited.
            (flags == 0).then(|| {
                // SAFETY: the descriptor is open and was passed to this process, and `TAKEN` makes
                // this its only owner.
                let owned = unsafe {
                    libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
                    OwnedFd::from_raw_fd(fd)
                };
                (name.to_owned(), owned)
            })
        })
        .collect()
}

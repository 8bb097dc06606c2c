//! Passes descriptors to a new process as `LISTEN_FDS`, the way a descriptor store does.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

const FIRST_DESCRIPTOR: RawFd = 3;

/// The program must be started through this, because only the new process knows its own id.
pub(crate) const LAUNCHER: &[&str] = &["sh", "-c", "LISTEN_PID=$$ exec \"$@\"", "sh"];

pub(crate) fn pass(command: &mut Command, descriptors: &[(String, OwnedFd)]) {
    let names: Vec<_> = descriptors.iter().map(|(name, _)| name.as_str()).collect();
    command.env("LISTEN_FDS", names.len().to_string()).env("LISTEN_FDNAMES", names.join(":"));
    // The copies lie above the numbers that they move to, so no move overwrites another's source.
    let end = FIRST_DESCRIPTOR + names.len() as RawFd;
    let copy = |(_, fd): &(_, OwnedFd)| rustix::io::fcntl_dupfd_cloexec(fd, end).expect("a copy");
    let copies: Vec<_> = descriptors.iter().map(copy).collect();
    let move_down = move || {
        for (target, fd) in (FIRST_DESCRIPTOR..).zip(&copies) {
            // SAFETY: the child goes on to `exec`, so whatever had the number is not needed again.
            if unsafe { libc::dup2(fd.as_raw_fd(), target) } < 0 {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(())
    };
    // SAFETY: the closure only calls `dup2`, which is allowed between `fork` and `exec`.
    unsafe { command.pre_exec(move_down) };
}

//! Socket calls that no safe crate offers.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};

use rds_proto::memory::View;

const MAX_PARTS: usize = 256;

/// Sends up to 256 of `parts` in one call, without blocking, and returns the bytes taken.
///
/// The parts may be shared memory, which cannot be lent as the slices that `IoSlice` needs.
pub fn send_gathered<'a>(
    socket: BorrowedFd<'_>,
    parts: impl Iterator<Item = View<'a>>,
) -> io::Result<usize> {
    let mut vector = [const { MaybeUninit::<libc::iovec>::uninit() }; MAX_PARTS];
    let mut count = 0;
    for (entry, part) in vector.iter_mut().zip(parts) {
        entry.write(libc::iovec { iov_base: part.as_ptr().cast_mut().cast(), iov_len: part.len() });
        count += 1;
    }
    // SAFETY: all zeros is a valid, empty `msghdr`.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = vector.as_mut_ptr().cast();
    message.msg_iovlen = count;
    let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
    // SAFETY: the first `count` entries are initialised and describe memory that is mapped for 'a,
    // and the kernel only reads it.
    let sent = unsafe { libc::sendmsg(socket.as_raw_fd(), &message, flags) };
    usize::try_from(sent).map_err(|_| io::Error::last_os_error())
}

/// Whether the other end of a Unix socket has yet to read something sent from this one.
pub fn has_unread_output(socket: BorrowedFd<'_>) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: on a socket, TIOCOUTQ (which is SIOCOUTQ) writes one int.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) == 0 && bytes > 0 }
}

//! Socket calls that no safe crate offers.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};

use rds_proto::memory::{Span, View};

const MAX_PARTS: usize = 256;

/// Sends up to 256 of `parts` in one call, without blocking, and returns the bytes taken.
///
/// The parts may be shared memory, which cannot be lent as the slices that `IoSlice` needs.
pub fn send_gathered<'a>(
    socket: BorrowedFd<'_>,
    parts: impl Iterator<Item = View<'a>>,
) -> io::Result<usize> {
    let parts = parts.map(|part| (part.as_ptr().cast_mut(), part.len()));
    let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
    // SAFETY: the parts are mapped for 'a, and the kernel only reads them.
    with_message(parts, |message| unsafe { libc::sendmsg(socket.as_raw_fd(), message, flags) })
}

/// Reads into up to 255 `places` and then `spare`, without blocking, and returns the bytes read.
pub fn receive_scattered(
    socket: BorrowedFd<'_>,
    places: &[Span<'_>],
    spare: &mut [u8],
) -> io::Result<usize> {
    let places = places.iter().take(MAX_PARTS - 1).map(|place| (place.as_ptr(), place.len()));
    let parts = places.chain([(spare.as_mut_ptr(), spare.len())]);
    // SAFETY: the parts are writable and outlive the call. A span expects others to write to it.
    with_message(parts, |message| unsafe {
        libc::recvmsg(socket.as_raw_fd(), message, libc::MSG_DONTWAIT)
    })
}

/// Makes a `call` with a message that has up to 256 of `parts`.
#[inline(always)]
fn with_message(
    parts: impl Iterator<Item = (*mut u8, usize)>,
    call: impl FnOnce(&mut libc::msghdr) -> isize,
) -> io::Result<usize> {
    let mut vector = [const { MaybeUninit::<libc::iovec>::uninit() }; MAX_PARTS];
    let mut count = 0;
    for (entry, (start, iov_len)) in vector.iter_mut().zip(parts) {
        entry.write(libc::iovec { iov_base: start.cast(), iov_len });
        count += 1;
    }
    // SAFETY: all zeros is a valid, empty `msghdr`.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (vector.as_mut_ptr().cast(), count);
    usize::try_from(call(&mut message)).map_err(|_| io::Error::last_os_error())
}

/// Whether the other end of a Unix socket has yet to read something sent from this one.
pub fn has_unread_output(socket: BorrowedFd<'_>) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: on a socket, TIOCOUTQ (which is SIOCOUTQ) writes one int.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) == 0 && bytes > 0 }
}

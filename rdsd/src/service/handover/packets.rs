//! Receives packets that carry descriptors.

use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sys::socket::MsgFlags;
use nix::unistd::Pid;

/// The most descriptors that Linux carries in one packet.
pub const MAX_PACKET_DESCRIPTORS: usize = 253;

/// One datagram.
#[derive(Debug, Default)]
pub struct Packet {
    /// Known on a socket with `SO_PASSCRED`.
    pub sender: Option<Pid>,
    pub text: String,
    pub descriptors: Vec<OwnedFd>,
    /// Some descriptors did not fit in this process's table.
    pub truncated: bool,
}

/// The next datagram, if one is waiting.
pub fn receive(socket: BorrowedFd) -> io::Result<Option<Packet>> {
    receive_into(socket, &mut [0; MAX_PACKET_DESCRIPTORS / 2 + 16], MsgFlags::empty())
}

/// The next datagram without its descriptors, to learn who sent it. It stays queued.
pub fn peek_sender(socket: BorrowedFd) -> io::Result<Option<Packet>> {
    // The credentials come first, and leave no room for a descriptor.
    const WORDS: usize = (size_of::<libc::cmsghdr>() + size_of::<libc::ucred>()).div_ceil(8);
    receive_into(socket, &mut [0; WORDS], MsgFlags::MSG_PEEK)
}

/// This calls `recvmsg` itself because nix hides the control messages of a truncated packet, and
/// the descriptors in them would leak.
fn receive_into(
    socket: BorrowedFd,
    control: &mut [u64],
    flags: MsgFlags,
) -> io::Result<Option<Packet>> {
    let mut text = [0; 4096];
    let mut parts = [IoSliceMut::new(&mut text)];
    // SAFETY: all zeroes is an empty `msghdr`.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    (header.msg_iov, header.msg_iovlen) = (parts.as_mut_ptr().cast(), 1);
    (header.msg_control, header.msg_controllen) =
        (control.as_mut_ptr().cast(), size_of_val(control) as _);
    let flags = flags | MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
    // SAFETY: the header points at live buffers of the lengths that it gives, and `IoSliceMut` has
    // the layout of `iovec`.
    let received = unsafe { libc::recvmsg(socket.as_raw_fd(), &mut header, flags.bits()) };
    let length = match Errno::result(received) {
        Err(Errno::EAGAIN) => return Ok(None),
        result => result? as usize,
    };
    let mut packet = Packet {
        text: String::from_utf8_lossy(&text[..length]).into_owned(),
        truncated: header.msg_flags & libc::MSG_CTRUNC != 0,
        ..Packet::default()
    };
    // SAFETY: the kernel wrote whole, aligned control messages, each with the data that its type
    // and length say. The descriptors among them are new, so nothing else owns them.
    unsafe {
        let mut next = libc::CMSG_FIRSTHDR(&header);
        while let Some(message) = next.as_ref() {
            let data = libc::CMSG_DATA(next);
            let bytes = message.cmsg_len - libc::CMSG_LEN(0) as usize;
            if message.cmsg_type == libc::SCM_RIGHTS {
                let numbers = std::slice::from_raw_parts(data.cast(), bytes / size_of::<RawFd>());
                packet.descriptors.extend(numbers.iter().map(|&fd| OwnedFd::from_raw_fd(fd)));
            } else if message.cmsg_type == libc::SCM_CREDENTIALS
                && bytes >= size_of::<libc::ucred>()
            {
                packet.sender = Some(Pid::from_raw(data.cast::<libc::ucred>().read().pid));
            }
            next = libc::CMSG_NXTHDR(&header, next);
        }
    }
    Ok(Some(packet))
}

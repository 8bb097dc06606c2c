//! Calls on the connection to the daemon and on the files that it passes. None of them blocks
//! unless it takes a time-out.

use std::mem::{self, offset_of};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::ptr;
use std::time::Duration;

use libc::{c_int, c_long, sockaddr_un, socklen_t, syscall};

use super::{checked, timespec};
use crate::error::{self, Result};

const PATH_OFFSET: usize = offset_of!(sockaddr_un, sun_path);
const PATH_BYTES: usize = size_of::<sockaddr_un>() - PATH_OFFSET;
const QUIETLY: c_long = (libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) as c_long;
const PACKETS: c_int = libc::SOCK_SEQPACKET | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
const NONE: usize = 0;
/// The most descriptors that one packet brings.
const MAX_PASSED: usize = 4;

fn number(fd: BorrowedFd<'_>) -> c_long {
    fd.as_raw_fd().into()
}

/// A descriptor that is closed without going through libc.
#[derive(Debug)]
pub(crate) struct Descriptor(RawFd);

impl Descriptor {
    /// A non-blocking `SOCK_SEQPACKET` Unix socket that closes on exec.
    pub fn packet_socket() -> Result<Self> {
        // SAFETY: the call takes no pointer.
        let fd = unsafe { syscall(libc::SYS_socket, libc::AF_UNIX, PACKETS, 0) };
        Ok(Self(checked("socket", fd)? as RawFd))
    }

    /// Two such sockets, connected to each other.
    pub fn packet_pair() -> Result<[Self; 2]> {
        let mut pair: [RawFd; 2] = [0; 2];
        // SAFETY: the call writes two ints.
        let returned =
            unsafe { syscall(libc::SYS_socketpair, libc::AF_UNIX, PACKETS, 0, &raw mut pair) };
        checked("socketpair", returned).map(|_| pair.map(Self))
    }

    pub fn borrow(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as `self` lives.
        unsafe { BorrowedFd::borrow_raw(self.0) }
    }

    pub fn into_owned(self) -> OwnedFd {
        // SAFETY: the descriptor is open, and its former owner is never dropped.
        unsafe { OwnedFd::from_raw_fd(mem::ManuallyDrop::new(self).0) }
    }
}

impl From<OwnedFd> for Descriptor {
    fn from(fd: OwnedFd) -> Self {
        Self(fd.into_raw_fd())
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.borrow()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours and is not used again.
        unsafe { syscall(libc::SYS_close, self.0) };
    }
}

/// The address of a Unix socket: a path, or an abstract name that starts with a zero byte.
#[repr(C)]
pub(crate) struct UnixName {
    family: libc::sa_family_t,
    path: [u8; PATH_BYTES],
    length: socklen_t,
}

impl UnixName {
    /// `None` if the name is too long.
    pub fn new(name: &[u8]) -> Option<Self> {
        let mut path = [0; PATH_BYTES];
        path.get_mut(..name.len())?.copy_from_slice(name);
        Some(Self { family: libc::AF_UNIX as _, path, length: (PATH_OFFSET + name.len()) as _ })
    }

    /// The name of `fd`, if it is a Unix socket.
    pub fn of(fd: RawFd) -> Option<Self> {
        Self::ask(libc::SYS_getsockname, fd)
    }

    /// The name that `fd` is connected to, if it is a Unix socket.
    pub fn of_peer(fd: BorrowedFd<'_>) -> Option<Self> {
        Self::ask(libc::SYS_getpeername, fd.as_raw_fd())
    }

    fn ask(call: c_long, fd: RawFd) -> Option<Self> {
        let mut name = Self::new(&[0; PATH_BYTES])?;
        let mut length = name.length;
        // SAFETY: `name` starts with a `sockaddr_un`, whose size is `length`.
        let returned = unsafe { syscall(call, fd, &raw mut name, &raw mut length) };
        name.length = length.clamp(PATH_OFFSET as _, name.length);
        (returned == 0 && c_int::from(name.family) == libc::AF_UNIX).then_some(name)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.path[..self.length as usize - PATH_OFFSET]
    }

    pub fn bind(&self, fd: BorrowedFd<'_>) -> Result<()> {
        // SAFETY: `self` starts with a `sockaddr_un` of that length.
        let returned =
            unsafe { syscall(libc::SYS_bind, number(fd), &raw const *self, self.length) };
        checked("bind", returned).map(drop)
    }

    pub fn connect(&self, fd: BorrowedFd<'_>) -> Result<()> {
        // SAFETY: as in `bind`.
        let returned =
            unsafe { syscall(libc::SYS_connect, number(fd), &raw const *self, self.length) };
        checked("connect", returned).map(drop)
    }
}

/// Sets `SO_SNDBUF` so that it reads back as `bytes`.
pub(crate) fn set_kernel_send_buffer(fd: BorrowedFd<'_>, bytes: usize) -> Result<()> {
    let (level, option, half) = (libc::SOL_SOCKET, libc::SO_SNDBUF, (bytes / 2) as c_int);
    // SAFETY: the value is an int, as its length says.
    let returned = unsafe {
        syscall(
            libc::SYS_setsockopt,
            number(fd),
            level,
            option,
            &raw const half,
            size_of::<c_int>(),
        )
    };
    checked("setsockopt", returned).map(drop)
}

pub(crate) fn is_nonblocking(fd: BorrowedFd<'_>) -> Result<bool> {
    // SAFETY: this command takes no pointer.
    let flags = checked("fcntl", unsafe { syscall(libc::SYS_fcntl, number(fd), libc::F_GETFL) })?;
    Ok(flags as c_int & libc::O_NONBLOCK != 0)
}

pub(crate) fn set_nonblocking(fd: BorrowedFd<'_>, nonblocking: bool) -> Result<()> {
    let value = c_int::from(nonblocking);
    // SAFETY: this request reads one int.
    let returned = unsafe { syscall(libc::SYS_ioctl, number(fd), libc::FIONBIO, &raw const value) };
    checked("ioctl", returned).map(drop)
}

/// The bytes of all the packets that wait to be read.
pub(crate) fn unread_bytes(fd: BorrowedFd<'_>) -> Result<usize> {
    let mut bytes: c_int = 0;
    // SAFETY: this request writes one int.
    checked("ioctl", unsafe {
        syscall(libc::SYS_ioctl, number(fd), libc::FIONREAD, &raw mut bytes)
    })?;
    Ok(bytes as usize)
}

/// The events that `fd` has, of `events` and the error conditions, within `timeout`.
pub(crate) fn poll(fd: BorrowedFd<'_>, events: i16, timeout: Duration) -> Result<i16> {
    let mut entry = libc::pollfd { fd: fd.as_raw_fd(), events, revents: 0 };
    let mut timeout = timespec(timeout);
    // SAFETY: one entry and a time-out, both writable, and no signal mask.
    let returned =
        unsafe { syscall(libc::SYS_ppoll, &raw mut entry, 1usize, &raw mut timeout, NONE, NONE) };
    match checked("poll", returned) {
        Err(error) if error.errno() != libc::EINTR => Err(error),
        _ if entry.revents & libc::POLLNVAL != 0 => Err(error::system_call("poll", libc::EBADF)),
        _ => Ok(entry.revents),
    }
}

pub(crate) fn send(fd: BorrowedFd<'_>, packet: &[u8]) -> Result<()> {
    let (start, length) = (packet.as_ptr(), packet.len());
    // SAFETY: the buffer is readable for its length, and there is no address.
    let returned =
        unsafe { syscall(libc::SYS_sendto, number(fd), start, length, QUIETLY, NONE, NONE) };
    checked("send", returned).map(drop)
}

/// Takes or peeks at a packet. 0 means that the other end has hung up.
pub(crate) fn receive(fd: BorrowedFd<'_>, packet: &mut [u8], peek: bool) -> Result<usize> {
    let flags = c_long::from(libc::MSG_DONTWAIT | if peek { libc::MSG_PEEK } else { 0 });
    let (start, length) = (packet.as_mut_ptr(), packet.len());
    // SAFETY: the buffer is writable for its length, and no address is asked for.
    let returned =
        unsafe { syscall(libc::SYS_recvfrom, number(fd), start, length, flags, NONE, NONE) };
    checked("recv", returned)
}

/// One `SCM_RIGHTS` control message.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    fds: [RawFd; MAX_PASSED],
}

impl Rights {
    const FDS_OFFSET: usize = offset_of!(Self, fds);

    fn empty() -> Self {
        // SAFETY: the structure is only integers.
        unsafe { mem::zeroed() }
    }

    fn message(&mut self, control_bytes: usize, part: &mut libc::iovec) -> libc::msghdr {
        // SAFETY: the structure is only integers and raw pointers.
        let mut message: libc::msghdr = unsafe { mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (part, 1);
        (message.msg_control, message.msg_controllen) =
            (ptr::from_mut(self).cast(), control_bytes as _);
        message
    }
}

/// Sends a packet with a copy of `passed`.
pub(crate) fn send_passing(
    fd: BorrowedFd<'_>,
    packet: &[u8],
    passed: BorrowedFd<'_>,
) -> Result<()> {
    let control_bytes = Rights::FDS_OFFSET + size_of::<RawFd>();
    let mut rights = Rights::empty();
    rights.header.cmsg_len = control_bytes as _;
    (rights.header.cmsg_level, rights.header.cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
    rights.fds[0] = passed.as_raw_fd();
    let mut part =
        libc::iovec { iov_base: packet.as_ptr().cast_mut().cast(), iov_len: packet.len() };
    let message = rights.message(control_bytes, &mut part);
    // SAFETY: the message points at the packet and at `rights`, which outlive the call.
    let returned = unsafe { syscall(libc::SYS_sendmsg, number(fd), &raw const message, QUIETLY) };
    checked("sendmsg", returned).map(drop)
}

/// Peeks at a packet, and gets copies of the descriptors that come with it.
pub(crate) fn peek_passed(
    fd: BorrowedFd<'_>,
    packet: &mut [u8],
) -> Result<(usize, Vec<Descriptor>)> {
    let mut rights = Rights::empty();
    let mut part = libc::iovec { iov_base: packet.as_mut_ptr().cast(), iov_len: packet.len() };
    let mut message = rights.message(size_of::<Rights>(), &mut part);
    let flags = libc::MSG_DONTWAIT | libc::MSG_PEEK | libc::MSG_CMSG_CLOEXEC;
    // SAFETY: the message points at the packet and at `rights`, both writable for their lengths.
    let returned = unsafe { syscall(libc::SYS_recvmsg, number(fd), &raw mut message, flags) };
    let length = checked("recvmsg", returned)?;
    let kind = (rights.header.cmsg_level, rights.header.cmsg_type);
    let control_bytes: usize =
        if kind == (libc::SOL_SOCKET, libc::SCM_RIGHTS) { rights.header.cmsg_len as _ } else { 0 };
    let count = control_bytes.saturating_sub(Rights::FDS_OFFSET) / size_of::<RawFd>();
    let passed = rights.fds.iter().take(count).map(|&fd| Descriptor(fd)).collect();
    if message.msg_flags & libc::MSG_CTRUNC != 0 && count < MAX_PASSED {
        return Err(error::system_call("recvmsg", libc::EMFILE));
    }
    Ok((length, passed))
}

/// What tells one open file from another, and its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FileStatus {
    pub device: u64,
    pub inode: u64,
    pub bytes: usize,
}

pub(crate) fn file_status(fd: BorrowedFd<'_>) -> Result<FileStatus> {
    // SAFETY: the structure is only integers.
    let mut status: libc::stat = unsafe { mem::zeroed() };
    // SAFETY: `status` is writable. The kernel's own layout differs between architectures, so this
    // call goes through libc.
    checked("fstat", unsafe { libc::fstat(fd.as_raw_fd(), &mut status) }.into())?;
    Ok(FileStatus { device: status.st_dev, inode: status.st_ino, bytes: status.st_size as usize })
}

/// The contents of a file, whatever its offset is.
pub(crate) fn read_whole(fd: BorrowedFd<'_>) -> Result<Vec<u8>> {
    let mut contents = vec![0u8; file_status(fd)?.bytes];
    let mut filled = 0;
    while filled < contents.len() {
        let rest = &mut contents[filled..];
        // SAFETY: the buffer is writable for its length.
        let returned = unsafe {
            syscall(libc::SYS_pread64, number(fd), rest.as_mut_ptr(), rest.len(), filled)
        };
        match checked("pread", returned)? {
            0 => contents.truncate(filled),
            length => filled += length,
        }
    }
    Ok(contents)
}

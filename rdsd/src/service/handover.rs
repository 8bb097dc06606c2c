//! Descriptors that cross from one process to another: by `exec` as `LISTEN_FDS`, and in
//! notifications.
#![allow(unsafe_code)]

use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fs};

use nix::errno::Errno;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::sys::socket::MsgFlags;
use nix::unistd::{ForkResult, Pid, fork, getppid};

const FIRST_DESCRIPTOR: RawFd = 3;
/// The most descriptors that Linux carries in one packet.
pub const MAX_PACKET_DESCRIPTORS: usize = 253;
/// What shells exit with when they cannot run a program.
const EXEC_FAILED: i32 = 127;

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

/// Undoes an inherited "ignore SIGCHLD", under which the kernel would discard the exit statuses of
/// children.
pub fn keep_exit_statuses() -> nix::Result<()> {
    // SAFETY: the default action runs no handler.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }.map(drop)
}

/// Starts `command` with `descriptors` as its `LISTEN_FDS`. It is killed when this process ends.
///
/// The child starts with SIGHUP blocked, so that a reload waits until it can be handled.
pub fn spawn(mut command: Command, mut descriptors: Vec<(&str, BorrowedFd)>) -> io::Result<Pid> {
    if fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() > 1) {
        return Err(io::Error::other("the supervisor must have a single thread"));
    }
    // The child renumbers the descriptors from 3 up. If it takes them in rising order, each moves to
    // a lower number that no later one occupies. So it needs no free numbers, even in a full table.
    descriptors.sort_unstable_by_key(|(_, fd)| fd.as_raw_fd());
    let names: Vec<&str> = descriptors.iter().map(|(name, _)| *name).collect();
    command.env("LISTEN_FDS", names.len().to_string()).env("LISTEN_FDNAMES", names.join(":"));
    let parent = Pid::this();
    // SAFETY: the process has one thread, so the child may allocate and take locks.
    if let ForkResult::Parent { child } = unsafe { fork() }? {
        return Ok(child);
    }
    let error = match prepare_child(parent, &descriptors) {
        Ok(()) => command.env("LISTEN_PID", process::id().to_string()).exec(),
        Err(errno) => errno.into(),
    };
    tracing::error!("cannot run {}: {error}", command.get_program().display());
    // SAFETY: ends the child without running destructors on descriptors that have been replaced.
    unsafe { libc::_exit(EXEC_FAILED) }
}

fn prepare_child(parent: Pid, descriptors: &[(&str, BorrowedFd)]) -> nix::Result<()> {
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    if getppid() != parent {
        return Err(Errno::ESRCH);
    }
    for (target, (_, fd)) in (FIRST_DESCRIPTOR..).zip(descriptors) {
        // SAFETY: this child only goes on to `exec` or `_exit`, so the owner of whatever had the
        // target number never uses it again.
        unsafe {
            Errno::result(libc::dup2(fd.as_raw_fd(), target))?;
            Errno::result(libc::fcntl(target, libc::F_SETFD, 0))?;
        }
    }
    SigSet::from(Signal::SIGHUP).thread_set_mask()
}

/// One datagram from a socket with `SO_PASSCRED`.
#[derive(Debug, Default)]
pub struct Packet {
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

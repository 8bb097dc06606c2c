//! Calls that make, copy and close descriptors, and so keep the table true.

use std::os::fd::{AsFd, AsRawFd, IntoRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libc::{
    AF_RDS, EAFNOSUPPORT, EBADF, EINVAL, EOPNOTSUPP, ESOCKTNOSUPPORT, SOCK_CLOEXEC, SOCK_NONBLOCK,
    SOCK_SEQPACKET, c_int, c_uint,
};
use rds_client::Handle;

use crate::call::{self, Trust};
use crate::errno::{self, Errno, Result};
use crate::recognition::{list, recognise};
use crate::socket::Socket;
use crate::{readiness, sys, table};

const TYPE_FLAGS: c_int = SOCK_CLOEXEC | SOCK_NONBLOCK;
/// One more than the kernel's highest socket type.
const SOCK_MAX: c_int = 11;

/// Lists the RDS sockets that came through `exec`.
pub fn recognise_inherited() {
    Errno::preserved(|| sys::each_descriptor(|fd| _ = recognise(fd)));
}

/// Notes a descriptor that came from another process, and returns it.
pub fn acquired(fd: RawFd) -> RawFd {
    if fd >= 0 && !recognise(fd) {
        table::remove(fd);
    }
    fd
}

/// Notes a new descriptor that is not an RDS socket, in case an RDS socket with that number was
/// closed by a raw system call.
#[inline]
fn foreign(fd: RawFd) -> RawFd {
    table::remove(fd);
    fd
}

#[inline]
pub fn socket(domain: c_int, kind: c_int, protocol: c_int, next: impl FnOnce() -> c_int) -> c_int {
    if domain != AF_RDS {
        return foreign(next());
    }
    errno::int(errno::contained(|| check_type(kind, protocol).and_then(|()| open(kind))))
}

fn check_type(kind: c_int, protocol: c_int) -> Result<()> {
    match kind & !TYPE_FLAGS {
        SOCK_SEQPACKET if protocol == 0 => Ok(()),
        0..SOCK_MAX => Err(Errno(ESOCKTNOSUPPORT)),
        _ => Err(Errno(EINVAL)),
    }
}

fn open(flags: c_int) -> Result<usize> {
    let (fd, endpoint) =
        rds_client::find_daemon().and_then(|path| rds_client::attach(&path)).map_err(explain)?;
    endpoint.keep_board();
    if flags & SOCK_NONBLOCK != 0 {
        Handle::new(&endpoint, fd.as_fd()).notifier().set_nonblocking(true)?;
    }
    if flags & SOCK_CLOEXEC == 0 {
        sys::keep_on_exec(fd.as_raw_fd());
    }
    let file_id = sys::file_id(fd.as_raw_fd()).ok_or(Errno(EBADF))?;
    table::insert(fd.as_raw_fd(), Arc::new(Socket::new(file_id, Some(endpoint))));
    Ok(fd.into_raw_fd() as usize)
}

/// Says on standard error, once, why the daemon could not be reached. A program that was written
/// for the kernel would only print an errno.
fn explain(error: rds_client::Error) -> Errno {
    static EXPLAINED: AtomicBool = AtomicBool::new(false);
    if error.errno() != libc::EMFILE && !EXPLAINED.swap(true, Relaxed) {
        sys::write_to_stderr(&format!("librds: {error}\n"));
    }
    match error.errno() {
        libc::ETIMEDOUT | libc::ENAMETOOLONG | libc::ELOOP => Errno(EAFNOSUPPORT),
        errno => Errno(errno),
    }
}

#[inline]
pub unsafe fn socketpair(
    domain: c_int,
    kind: c_int,
    protocol: c_int,
    pair: *mut c_int,
    next: impl FnOnce() -> c_int,
) -> c_int {
    if domain == AF_RDS {
        return check_type(kind, protocol).err().unwrap_or(Errno(EOPNOTSUPP)).report();
    }
    let returned = next();
    if returned == 0 {
        // SAFETY: the kernel has just written two descriptors there.
        unsafe { pair.cast::<[c_int; 2]>().read_unaligned() }.into_iter().for_each(table::remove);
    }
    returned
}

#[inline]
fn is_socket(fd: RawFd) -> bool {
    call::on_socket(fd, Trust::Verify, |_| Ok(())).is_some()
}

#[inline]
pub fn accept(fd: c_int, flags: c_int, next: impl FnOnce() -> c_int) -> c_int {
    foreign(if flags & !TYPE_FLAGS == 0 { unsupported(fd, next) } else { next() })
}

/// `listen` and `shutdown`.
#[inline]
pub fn unsupported(fd: c_int, next: impl FnOnce() -> c_int) -> c_int {
    if is_socket(fd) { Errno(EOPNOTSUPP).report() } else { next() }
}

/// `splice` and `sendfile`.
#[inline]
pub fn splice(from: c_int, to: c_int, next: impl FnOnce() -> isize) -> isize {
    if is_socket(from) || is_socket(to) { errno::size(Err(Errno(EOPNOTSUPP))) } else { next() }
}

#[inline]
pub fn dup(fd: c_int, next: impl FnOnce() -> c_int) -> c_int {
    let copy = next();
    if copy >= 0 && copy != fd {
        match call::on_socket(fd, Trust::Verify, |held| Ok(Arc::clone(held.socket()))) {
            Some(Ok(socket)) => _ = list(copy, || socket),
            Some(Err(_)) => _ = acquired(copy),
            None => table::remove(copy),
        }
    }
    copy
}

/// `dup2` and `dup3`.
#[inline]
pub fn dup2(fd: c_int, target: c_int, next: impl FnOnce() -> c_int) -> c_int {
    if fd == target { next() } else { closing(target, target, || dup(fd, next)) }
}

#[inline]
pub fn fcntl(fd: c_int, command: c_int, argument: usize, next: impl FnOnce() -> c_int) -> c_int {
    match command {
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => return dup(fd, next),
        libc::F_SETFL if argument as c_int & libc::O_ASYNC != 0 => readiness::watch_edges(fd),
        _ => {}
    }
    next()
}

#[inline]
pub fn close(fd: c_int, next: impl FnOnce() -> c_int) -> c_int {
    if !table::contains(fd) {
        return next();
    }
    table::begin_close(fd);
    let returned = next();
    table::end_close(fd);
    returned
}

#[inline]
pub unsafe fn fclose(stream: *mut libc::FILE, next: impl FnOnce() -> c_int) -> c_int {
    if table::highest() < 0 || stream.is_null() {
        return next();
    }
    // SAFETY: the caller promises an open stream.
    close(Errno::preserved(|| unsafe { libc::fileno(stream) }), next)
}

#[inline]
pub fn close_range(
    first: c_uint,
    last: c_uint,
    flags: c_int,
    next: impl FnOnce() -> c_int,
) -> c_int {
    match RawFd::try_from(first) {
        Ok(first) if flags as c_uint & !libc::CLOSE_RANGE_UNSHARE == 0 => {
            closing(first, last.try_into().unwrap_or(RawFd::MAX), next)
        }
        _ => next(),
    }
}

#[inline]
pub fn closefrom(first: c_int, next: impl FnOnce()) {
    closing(first.max(0), RawFd::MAX, || {
        next();
        0
    });
}

/// Runs a call that closes a range of descriptors unless it fails. They leave the table first,
/// while no other thread can be given their numbers.
#[inline]
fn closing(first: RawFd, last: RawFd, next: impl FnOnce() -> c_int) -> c_int {
    let range = first..=last.min(table::highest());
    if !range.clone().any(table::contains) {
        return next();
    }
    range.clone().for_each(table::begin_close);
    let returned = next();
    if returned < 0 {
        range.clone().filter(|&fd| table::is_closing(fd)).for_each(|fd| _ = recognise(fd));
    }
    range.for_each(table::end_close);
    returned
}

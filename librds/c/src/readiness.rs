//! `poll`, `select` and `epoll_ctl`. The kernel does the waiting, on the real descriptor. These
//! only tell each socket that its readiness must be true from now on.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use libc::{POLLIN, POLLRDNORM, c_int, c_ulong, epoll_event, fd_set, nfds_t, pollfd};
use rds_client::{Handle, Mode};

use crate::call::{self, Trust};
use crate::errno::{Errno, Result};
use crate::table::{self, CallGuard};
use crate::user;

/// After the daemon has failed to map an inherited socket in time, `poll` goes ahead without it for
/// this long. Otherwise it would wait again for each such socket.
const DAEMON_RETRY_MILLIS: u64 = 1000;

/// A hang-up is left for the wait itself to report.
#[inline]
fn tell(fd: c_int, news: impl FnOnce(Handle<'_>)) -> Result<()> {
    let tell = |held: &CallGuard| Errno::preserved(|| held.handle(Mode::Wait).map(news));
    match call::on_socket(fd, Trust::Table, tell) {
        Some(Err(errno)) if errno != Errno(libc::ECONNRESET) => Err(errno),
        _ => Ok(()),
    }
}

#[inline]
pub(crate) fn watch(fd: c_int) {
    let _ = tell(fd, |socket| socket.notifier().watch());
}

#[inline]
pub(crate) fn watch_edges(fd: c_int) {
    let _ = tell(fd, |socket| socket.notifier().watch_edges());
}

/// For a call that has a time-out of its own, and comes again if this has failed.
#[inline]
fn watch_for_now(fd: c_int) {
    call::on_socket(fd, Trust::Table, |held| {
        let socket = || held.mapped_handle().or_else(|| map_unless_daemon_is_paused(held));
        Errno::preserved(|| Ok(socket().map(|it| it.notifier().watch())))
    });
}

#[cold]
fn map_unless_daemon_is_paused(held: &CallGuard) -> Option<Handle<'_>> {
    static RETRY_AT_MILLIS: AtomicU64 = AtomicU64::new(0);
    let now_millis = rds_client::now().as_millis() as u64;
    if now_millis < RETRY_AT_MILLIS.load(Relaxed) {
        return None;
    }
    let socket = held.handle(Mode::DontWait);
    if matches!(socket, Err(Errno(libc::EAGAIN))) {
        RETRY_AT_MILLIS.store(now_millis + DAEMON_RETRY_MILLIS, Relaxed);
    }
    socket.ok()
}

#[inline]
fn reported_readable(fd: c_int) {
    call::on_socket(fd, Trust::Table, |held| {
        Errno::preserved(|| Ok(held.mapped_handle().map(|it| it.receiver().reported_readable())))
    });
}

/// The entries of a `poll`, or none if the kernel will refuse it.
pub unsafe fn entries<'a>(set: *const pollfd, count: nfds_t) -> &'a [pollfd] {
    // SAFETY: the caller's promise.
    c_int::try_from(count)
        .map_or(&[], |count| unsafe { user::array(set, count as usize) }.unwrap_or(&[]))
}

/// `poll` and `ppoll`.
#[inline]
pub unsafe fn poll(set: *mut pollfd, count: nfds_t, next: impl FnOnce() -> c_int) -> c_int {
    if table::highest() < 0 {
        return next();
    }
    // SAFETY: the caller's promise. The slice does not outlive the kernel's writing.
    let entries = || unsafe { entries(set, count) }.iter();
    entries().for_each(|entry| watch_for_now(entry.fd));
    let ready = next();
    if ready > 0 {
        let readable = entries().filter(|entry| entry.revents & (POLLIN | POLLRDNORM) != 0);
        readable.for_each(|entry| reported_readable(entry.fd));
    }
    ready
}

/// `select` and `pselect`.
#[inline]
pub unsafe fn select(
    end: c_int,
    [readers, writers]: [*mut fd_set; 2],
    next: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: the caller promises that each set is null or has `end` bits.
    let each_member = |set, visit: fn(c_int)| unsafe { each_member(set, end, visit) };
    each_member(readers, watch_for_now);
    each_member(writers, watch_for_now);
    let ready = next();
    if ready > 0 {
        each_member(readers, reported_readable);
    }
    ready
}

/// Visits those members below `end` that might be RDS sockets.
unsafe fn each_member(set: *const fd_set, end: c_int, visit: fn(c_int)) {
    let end = end.min(table::highest() + 1);
    for first in (0..end).step_by(c_ulong::BITS as usize) {
        let place = set.cast::<c_ulong>().wrapping_add((first as u32 / c_ulong::BITS) as usize);
        // SAFETY: the caller's promise.
        let Ok(mut word) = user::check(set).and_then(|()| unsafe { user::read(place) }) else {
            return;
        };
        while word != 0 && first + (word.trailing_zeros() as c_int) < end {
            visit(first + word.trailing_zeros() as c_int);
            word &= word - 1;
        }
    }
}

#[inline]
pub unsafe fn epoll_ctl(
    operation: c_int,
    fd: c_int,
    event: *mut epoll_event,
    next: impl FnOnce() -> c_int,
) -> c_int {
    if operation != libc::EPOLL_CTL_DEL && table::contains(fd) {
        // SAFETY: the caller's promise.
        let event = unsafe { user::read(event) };
        let wants_edges = event.is_ok_and(|event| event.events & libc::EPOLLET as u32 != 0);
        let watch = |it: Handle<'_>| {
            if wants_edges { it.notifier().watch_edges() } else { it.notifier().watch() }
        };
        // There is no later call in which to make up for a failure.
        if let Err(errno) = tell(fd, watch) {
            return errno.report();
        }
    }
    next()
}

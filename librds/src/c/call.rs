//! The way in to every call on an RDS socket.
//!
//! `pthread_cancel` unwinds the stack, which must not cross a destructor or `catch_unwind`. So all
//! that has either lies below [`enter`], and cancellation, `next` included, happens above it.

use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use libc::{EBADF, EIO, ETIMEDOUT, MSG_DONTWAIT, c_int};

use super::errno::{Errno, Result};
use super::table::{self, Held};
use super::{descriptors, sys};
use crate::raw::{Handle, Mode};

/// How often a blocked call looks for a cancellation. A signal that lands between two slices
/// interrupts neither, so they are long and keep clear of the round numbers that timers have.
const SLICE: Duration = Duration::from_micros(691_700);

unsafe extern "C-unwind" {
    safe fn pthread_testcancel();
}

/// How far to believe the table, which does not see a raw `close` system call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trust {
    /// For calls that mean nothing on a file or a pipe. Whatever makes a socket corrects the table,
    /// so these need no system call.
    Table,
    /// Checks that the number still means the same socket.
    Verify,
}

/// Runs `call` if `fd` is an RDS socket.
#[inline(always)]
pub fn on_socket<T>(
    fd: RawFd,
    trust: Trust,
    call: impl FnOnce(&Held) -> Result<T>,
) -> Option<Result<T>> {
    if table::contains(fd) { enter(fd, trust, call) } else { None }
}

/// Runs a call that sends and receives nothing, if `fd` is an RDS socket.
#[inline(always)]
pub fn control<T>(fd: RawFd, call: impl FnOnce(Handle<'_>) -> Result<T>) -> Option<Result<T>> {
    on_socket(fd, Trust::Verify, |held| call(held.handle()?))
}

#[inline(never)]
fn enter<T>(fd: RawFd, trust: Trust, call: impl FnOnce(&Held) -> Result<T>) -> Option<Result<T>> {
    let work = || Some(call(&if trust == Trust::Table { table::hold(fd) } else { verified(fd) }?));
    catch_unwind(AssertUnwindSafe(work)).unwrap_or(Some(Err(Errno(EIO))))
}

/// Runs `work` where a panic cannot reach C.
#[inline(never)]
pub fn contained<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(Errno(EIO)))
}

fn verified(fd: RawFd) -> Option<Held> {
    let hold = || table::hold(fd).filter(|held| sys::identity(fd) == Some(held.socket().identity));
    Errno::preserved(|| {
        hold().or_else(|| {
            table::remove(fd);
            descriptors::recognise(fd);
            hold()
        })
    })
}

/// What limits a call that may block.
#[derive(Clone, Copy)]
pub enum Limit {
    /// `SO_SNDTIMEO`, `O_NONBLOCK` and these `MSG_` flags.
    Send(c_int),
    /// `SO_RCVTIMEO`, `O_NONBLOCK` and these `MSG_` flags.
    Receive(c_int),
    /// Only this time, if any.
    Own(Option<Duration>),
}

/// Runs a call that may block, if `fd` is an RDS socket. It is a cancellation point: `call` waits
/// for one slice, and is made again if that ends in `ETIMEDOUT` with time left.
#[inline(always)]
pub fn blocking(
    fd: RawFd,
    trust: Trust,
    limit: Limit,
    mut call: impl FnMut(Handle<'_>, Mode) -> Result<usize>,
) -> Option<Result<usize>> {
    if !table::contains(fd) {
        return None;
    }
    let (mut waited, mut identity) = (Duration::ZERO, None);
    loop {
        pthread_testcancel();
        let outcome = enter(fd, trust, |held| {
            if *identity.get_or_insert(held.socket().identity) != held.socket().identity {
                return Err(Errno(EBADF));
            }
            let handle = held.handle()?;
            let timeout = match limit {
                Limit::Send(_) => handle.write_timeout(),
                Limit::Receive(_) => handle.read_timeout(),
                Limit::Own(timeout) => timeout,
            };
            let left = timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(waited));
            let mode = match limit {
                Limit::Own(_) => Mode::WaitFor(left.min(SLICE)),
                Limit::Send(flags) | Limit::Receive(flags) if flags & MSG_DONTWAIT != 0 => {
                    Mode::DontWait
                }
                _ => Mode::DescriptorFor(left.min(SLICE)),
            };
            match call(handle, mode) {
                Err(Errno(ETIMEDOUT)) if left > SLICE => Ok(None),
                outcome => outcome.map(Some),
            }
        });
        match outcome {
            Some(Ok(Some(count))) => return Some(Ok(count)),
            Some(Ok(None)) => waited += SLICE,
            Some(Err(errno)) => return Some(Err(errno)),
            None => return identity.map(|_| Err(Errno(EBADF))),
        }
    }
}

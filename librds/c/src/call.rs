//! The way in to every call on an RDS socket.
//!
//! `pthread_cancel` unwinds the stack, and that must not cross a destructor or a `catch_unwind`. So
//! all code with either of those lies in functions that are never inlined. Cancellation can happen
//! only in their callers, and that is also where `next` is called.

use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use libc::{EBADF, EIO, ETIMEDOUT, MSG_DONTWAIT, c_int};
use rds_client::{Handle, Mode, Thread};

use crate::errno::{self, Errno, Result};
use crate::rdma_state::RdmaState;
use crate::sys::FileId;
use crate::table::{self, CallGuard, Direction};
use crate::{recognition, sys};

/// A blocked call waits in slices of this length, and looks for a cancellation between them. A
/// signal that lands between two slices interrupts neither, so they are long, and avoid the round
/// numbers that programs set their timers to.
const SLICE_MICROS: u32 = 691_700;

unsafe extern "C-unwind" {
    safe fn pthread_testcancel();
}

/// How far to believe the table, which does not see a raw `close` system call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trust {
    /// For calls that mean nothing on a file or a pipe. Every call that makes a socket corrects the
    /// table, so these can believe it without a system call.
    Table,
    /// Checks that the number still means the same socket.
    Verify,
}

/// Runs `call` if `fd` is an RDS socket.
#[inline(always)]
pub fn on_socket<T>(
    fd: RawFd,
    trust: Trust,
    call: impl FnOnce(&CallGuard) -> Result<T>,
) -> Option<Result<T>> {
    if table::contains(fd) { enter(fd, trust, call) } else { None }
}

/// Runs a call that sends and receives nothing, if `fd` is an RDS socket.
#[inline(always)]
pub fn control<T>(fd: RawFd, call: impl FnOnce(Handle<'_>) -> Result<T>) -> Option<Result<T>> {
    on_socket(fd, Trust::Verify, |held| call(held.handle(Mode::Wait)?))
}

#[inline(never)]
fn enter<T>(
    fd: RawFd,
    trust: Trust,
    call: impl FnOnce(&CallGuard) -> Result<T>,
) -> Option<Result<T>> {
    let work = || match hold(fd, trust) {
        Some(held) => Some(call(&held)),
        None => table::is_out_of_reach(fd).then_some(Err(Errno(EBADF))),
    };
    catch_unwind(AssertUnwindSafe(work)).unwrap_or(Some(Err(Errno(EIO))))
}

#[inline(always)]
fn hold(fd: RawFd, trust: Trust) -> Option<CallGuard> {
    if trust == Trust::Table { table::hold(fd) } else { verified(fd) }
}

fn verified(fd: RawFd) -> Option<CallGuard> {
    let hold = || table::hold(fd).filter(|held| sys::file_id(fd) == Some(held.socket().file_id));
    Errno::preserved(|| {
        hold().or_else(|| {
            if table::is_closing(fd) {
                return None;
            }
            table::remove(fd);
            recognition::recognise(fd);
            hold()
        })
    })
}

/// Calls `attempt` if `fd` is an RDS socket. That must be a function which is never inlined, and does
/// nothing but call [`briefly`]. This is a cancellation point.
#[inline(always)]
pub fn first(fd: RawFd, attempt: impl FnOnce() -> Option<isize>) -> Option<isize> {
    if !table::is_listed(fd) {
        return None;
    }
    pthread_testcancel();
    attempt()
}

/// Tries the usual case of a send or a receive, which does not wait. If this gives `None`, nothing
/// has been done, and [`blocking`] must follow.
#[inline(always)]
pub fn briefly(
    fd: RawFd,
    direction: Direction,
    call: impl FnOnce(Handle<'_>, Thread) -> Option<Result<usize>>,
) -> Option<isize> {
    let outcome = catch_unwind(AssertUnwindSafe(
        #[inline(always)]
        || {
            let thread = Thread::current()?;
            let held = table::hold_briefly(fd, direction, thread)?;
            let socket = held.mapped_handle()?;
            if RdmaState::exists(socket) {
                return None;
            }
            Some(errno::size(call(socket, thread)?))
        },
    ));
    outcome.unwrap_or_else(|_| Some(errno::size(Err(Errno(EIO)))))
}

/// What limits a call that may block.
#[derive(Clone, Copy)]
pub enum Limit {
    /// `SO_SNDTIMEO`, `O_NONBLOCK` and these `MSG_` flags.
    Send(c_int),
    /// `SO_RCVTIMEO`, `O_NONBLOCK` and these `MSG_` flags.
    Receive(c_int),
    /// Only this time, if any.
    OwnMillis(Option<u32>),
}

/// Runs a call that may block, if `fd` is an RDS socket. It is a cancellation point: `call` waits
/// for one slice, and is made again if that ends in `ETIMEDOUT` with time left.
#[inline(always)]
pub fn blocking(
    fd: RawFd,
    trust: Trust,
    limit: Limit,
    call: impl FnMut(Handle<'_>, Mode) -> Result<usize>,
) -> Option<Result<usize>> {
    if !table::contains(fd) {
        return None;
    }
    let slice_micros = match limit {
        Limit::OwnMillis(Some(millis)) => millis.saturating_mul(1000).min(SLICE_MICROS),
        _ => SLICE_MICROS,
    };
    let mut call =
        Blocking { fd, trust, limit, call, slice_micros, left: None, file_id: None, count: 0 };
    loop {
        pthread_testcancel();
        match call.attempt() {
            Step::Done => return Some(Ok(call.count)),
            Step::Failed(errno) => return Some(Err(errno)),
            Step::NotListed => return call.file_id.map(|_| Err(Errno(EBADF))),
            Step::Again => {}
        }
    }
}

/// A call that may block. Its whole state is in this structure, and a [`Step`] fits in a register,
/// because copying more through `catch_unwind` would cost as much as sending a small message.
struct Blocking<F> {
    fd: RawFd,
    trust: Trust,
    limit: Limit,
    call: F,
    slice_micros: u32,
    /// What remained of the time-out, if any, when this slice began.
    left: Option<Duration>,
    /// The socket that the call began on, noted once a slice has passed. Between slices the
    /// descriptor's number may be given to another socket.
    file_id: Option<FileId>,
    count: usize,
}

enum Step {
    Done,
    Failed(Errno),
    NotListed,
    Again,
}

impl<F: FnMut(Handle<'_>, Mode) -> Result<usize>> Blocking<F> {
    #[inline(never)]
    fn attempt(&mut self) -> Step {
        let work = || match hold(self.fd, self.trust) {
            Some(held) => self.on(&held).unwrap_or_else(Step::Failed),
            None if table::is_out_of_reach(self.fd) => Step::Failed(Errno(EBADF)),
            None => Step::NotListed,
        };
        catch_unwind(AssertUnwindSafe(work)).unwrap_or(Step::Failed(Errno(EIO)))
    }

    #[inline(always)]
    fn on(&mut self, held: &CallGuard) -> Result<Step> {
        if self.file_id.as_ref().is_some_and(|file_id| *file_id != held.socket().file_id) {
            return Err(Errno(EBADF));
        }
        // O_NONBLOCK and the time-out count as they were when the call began.
        let (is_first, micros) = (self.file_id.is_none(), self.slice_micros);
        let mode = match self.limit {
            Limit::Send(flags) | Limit::Receive(flags) if flags & MSG_DONTWAIT != 0 => {
                Mode::DontWait
            }
            Limit::Send(_) | Limit::Receive(_) if is_first => Mode::DescriptorFor { micros },
            _ => Mode::WaitFor { micros },
        };
        let socket = held.handle(mode)?;
        if is_first {
            self.left = match self.limit {
                Limit::Send(_) => socket.options().write_timeout(),
                Limit::Receive(_) => socket.options().read_timeout(),
                Limit::OwnMillis(millis) => millis.map(|ms| Duration::from_millis(ms.into())),
            };
        }
        match (self.call)(socket, mode) {
            Err(Errno(ETIMEDOUT)) => self.next_slice(held),
            outcome => {
                self.count = outcome?;
                Ok(Step::Done)
            }
        }
    }

    #[cold]
    fn next_slice(&mut self, held: &CallGuard) -> Result<Step> {
        let slice = Duration::from_micros(self.slice_micros.into());
        self.left = self.left.map(|left| left.saturating_sub(slice));
        let left = self.left.unwrap_or(Duration::MAX);
        self.slice_micros = left.as_micros().min(SLICE_MICROS.into()) as u32;
        self.file_id = Some(held.socket().file_id);
        if self.slice_micros == 0 { Err(Errno(ETIMEDOUT)) } else { Ok(Step::Again) }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;
    use std::sync::Arc;

    use super::*;
    use crate::socket::Socket;

    #[test]
    fn a_panic_becomes_eio_and_releases_the_descriptor() {
        let file = std::fs::File::open("/dev/null").unwrap();
        let socket = Arc::new(Socket::new(sys::file_id(file.as_raw_fd()).unwrap(), None));
        table::insert(file.as_raw_fd(), Arc::clone(&socket));
        let outcome = on_socket::<()>(file.as_raw_fd(), Trust::Verify, |_| panic!("a bug"));
        assert_eq!(outcome, Some(Err(Errno(EIO))));
        table::remove(file.as_raw_fd());
        assert_eq!(Arc::strong_count(&socket), 1);
    }
}

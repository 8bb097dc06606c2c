//! Failure as C reports it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use libc::{EIO, c_int};

/// A value for errno.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub c_int);

pub type Result<T> = std::result::Result<T, Errno>;

impl Errno {
    /// Sets this thread's errno, and gives the result that says so.
    #[cold]
    pub fn report(self) -> c_int {
        // SAFETY: the location is this thread's errno.
        unsafe { *libc::__errno_location() = self.0 };
        -1
    }

    /// Runs `work` and restores errno, so that the application does not see its failed system
    /// calls.
    pub fn preserved<T>(work: impl FnOnce() -> T) -> T {
        // SAFETY: as above.
        let saved = Self(unsafe { *libc::__errno_location() });
        let value = work();
        saved.report();
        value
    }
}

impl From<rds_client::Error> for Errno {
    #[inline]
    fn from(error: rds_client::Error) -> Self {
        Self(error.errno())
    }
}

/// Runs `work` where a panic cannot reach C.
#[inline(never)]
pub fn contained<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(Errno(EIO)))
}

/// What a call returns: a count, or -1 with errno set.
#[inline]
pub fn size(outcome: Result<usize>) -> isize {
    outcome.map_or_else(|errno| errno.report() as isize, |count| count as isize)
}

/// The same for a call that returns an `int`.
#[inline]
pub fn int(outcome: Result<usize>) -> c_int {
    size(outcome) as c_int
}

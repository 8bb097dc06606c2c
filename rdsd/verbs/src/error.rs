//! The one error type, and the three ways in which the C libraries report failure.

use std::ffi::{CStr, c_char, c_int};
use std::io;
use std::os::fd::RawFd;
use std::ptr::NonNull;

/// A library call that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{call}: {}", io::Error::from_raw_os_error(*errno))]
pub struct Error {
    call: &'static str,
    errno: c_int,
}

/// The result of a library call.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn new(call: &'static str, errno: c_int) -> Self {
        Self { call, errno }
    }

    pub(crate) fn last(call: &'static str) -> Self {
        Self::new(call, io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO))
    }

    /// The errno that the call gave.
    pub fn errno(&self) -> i32 {
        self.errno
    }
}

/// For calls that return 0, or else an errno (most verbs) or -1 with errno set (the CM).
pub(crate) fn check(call: &'static str, status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(Error::last(call)),
        // Some providers negate it.
        errno => Err(Error::new(call, errno.saturating_abs())),
    }
}

/// For calls that return null with errno set.
pub(crate) fn non_null<T>(call: &'static str, pointer: *mut T) -> Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(|| Error::last(call))
}

/// For calls that fetch an event from a non-blocking descriptor: whether there was one.
pub(crate) fn fetched(call: &'static str, status: c_int) -> Result<bool> {
    match check(call, status) {
        Ok(()) => Ok(true),
        Err(error) if error.errno() == libc::EAGAIN => Ok(false),
        Err(error) => Err(error),
    }
}

pub(crate) fn set_nonblocking(fd: RawFd) -> Result<()> {
    let enabled: c_int = 1;
    // SAFETY: FIONBIO reads one int.
    check("ioctl(FIONBIO)", unsafe { libc::ioctl(fd, libc::FIONBIO, &enabled) })
}

/// # Safety
/// `text` is null or a C string that is never freed or changed.
pub(crate) unsafe fn static_text(text: *const c_char) -> &'static str {
    if text.is_null() {
        return "unknown";
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_str().unwrap_or("unknown")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_sign_of_errno_is_understood() {
        assert!(check("call", 0).is_ok());
        assert_eq!(check("call", libc::ENOMEM).unwrap_err().errno(), libc::ENOMEM);
        assert_eq!(check("call", -libc::ENOMEM).unwrap_err().errno(), libc::ENOMEM);
    }

    #[test]
    fn an_empty_channel_is_no_error() {
        assert!(!fetched("call", libc::EAGAIN).unwrap());
        assert!(fetched("call", libc::EIO).unwrap_err().to_string().starts_with("call: "));
    }
}

//! System calls and shared memory behind safe types. All of the core's `unsafe` is here.
//!
//! Calls on descriptors go straight to the kernel, because the preload library replaces libc's
//! wrappers for them.
#![allow(unsafe_code)]

mod arena;
mod descriptor;
mod lock;
mod memory;
mod sleep;

pub(crate) use arena::Arena;
pub use arena::Plot;
pub(crate) use descriptor::*;
pub(crate) use lock::{Lock, Locked};
pub(crate) use memory::{Lent, SharedMemory, fork_generation};
pub(crate) use sleep::*;

use crate::{Error, Result};

#[cfg(feature = "tokio")]
pub(crate) fn register_with_tokio(
    socket: crate::Socket,
) -> std::io::Result<tokio::io::unix::AsyncFd<crate::Socket>> {
    // SAFETY: a `Socket` owns one descriptor for life, and the caller never lends it out mutably.
    Ok(unsafe { tokio::io::unix::AsyncFd::register(socket) }?)
}

/// Turns what `libc::syscall` returned into a result.
fn checked(name: &'static str, returned: libc::c_long) -> Result<usize> {
    usize::try_from(returned).map_err(|_| last_error(name))
}

fn last_error(name: &'static str) -> Error {
    Error::system_call(name, std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO))
}

fn timespec(duration: std::time::Duration) -> libc::timespec {
    let tv_sec = duration.as_secs().try_into().unwrap_or(libc::time_t::MAX);
    libc::timespec { tv_sec, tv_nsec: duration.subsec_nanos() as _ }
}

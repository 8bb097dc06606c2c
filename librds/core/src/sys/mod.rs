//! System calls and shared memory behind safe types. All of this crate's `unsafe` is here.
//!
//! Calls on descriptors go straight to the kernel, because the preload library replaces libc's
//! wrappers for them.
#![allow(unsafe_code)]

mod descriptor;
mod files;
mod lock;
mod map;
mod memory;
mod region;
mod sleep;
mod thread;
mod tools;

pub(crate) use descriptor::*;
pub(crate) use files::{PathStatus, has_changed_network, path_status, read_file};
pub(crate) use lock::{BrieflyLocked, Lock, Locked};
pub(crate) use map::{Map, Window};
pub(crate) use memory::{BorrowedPayload, SocketMemory};
pub use region::RegionMemory;
pub(crate) use sleep::*;
pub use sleep::{now, pause};
pub(crate) use thread::involuntary_switches;
pub use thread::{
    Thread, can_fence_all_threads, fence_all_threads, fork_generation, word_wiped_on_fork,
};

use crate::error::{self, Error, Result};

/// Turns what `libc::syscall` returned into a result.
fn checked(name: &'static str, returned: libc::c_long) -> Result<usize> {
    usize::try_from(returned).map_err(|_| last_error(name))
}

fn last_error(name: &'static str) -> Error {
    error::system_call(name, std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO))
}

fn timespec(duration: std::time::Duration) -> libc::timespec {
    let tv_sec = duration.as_secs().try_into().unwrap_or(libc::time_t::MAX);
    libc::timespec { tv_sec, tv_nsec: duration.subsec_nanos() as _ }
}

//! Files by their paths, and the network namespace. No call here is a cancellation point.

use std::ffi::CStr;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::buffer::spare_capacity;
use rustix::fs::{CWD, Mode, OFlags, open, readlinkat_raw, stat};

use super::Descriptor;
use crate::error::{self, Result};

/// The network namespace in which the library was loaded, or 0 if that is not known.
static FIRST_NETWORK: AtomicU64 = AtomicU64::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_load() {
    FIRST_NETWORK.store(network().unwrap_or(0), Relaxed);
}

fn network() -> Option<u64> {
    // It reads `net:[INODE]`. Following the link would take twice as long.
    let mut link = [0; 32];
    let length = readlinkat_raw(CWD, c"/proc/thread-self/ns/net", &mut link).ok()?;
    str::from_utf8(&link[..length]).ok()?.strip_prefix("net:[")?.strip_suffix(']')?.parse().ok()
}

/// Whether this thread is known to have left the network namespace in which the library was loaded.
#[inline(never)]
pub(crate) fn has_changed_network() -> bool {
    let first = FIRST_NETWORK.load(Relaxed);
    first != 0 && network().is_some_and(|now| now != first)
}

/// What tells one file from another, and whose it is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PathStatus {
    /// Its device and inode.
    pub id: (u64, u64),
    pub owner: u32,
}

pub(crate) fn path_status(path: &Path) -> Option<PathStatus> {
    stat(path).ok().map(|file| PathStatus { id: (file.st_dev, file.st_ino), owner: file.st_uid })
}

pub(crate) fn read_file(path: &CStr) -> Result<Vec<u8>> {
    let failure = |errno: rustix::io::Errno| error::system_call("read", errno.raw_os_error());
    let file = open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).map_err(failure)?;
    let (file, mut contents) = (Descriptor::from(file), Vec::new());
    loop {
        contents.reserve(16 << 10);
        if rustix::io::read(&file, spare_capacity(&mut contents)).map_err(failure)? == 0 {
            return Ok(contents);
        }
    }
}

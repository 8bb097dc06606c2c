//! System calls that bypass the preload library and are not cancellation points.

use std::mem::MaybeUninit;
use std::os::fd::RawFd;

use libc::{c_long, syscall};

/// The device and inode of a descriptor.
pub type FileId = (u64, u64);

/// None if `fd` is not open.
pub fn file_id(fd: RawFd) -> Option<FileId> {
    let mut status = MaybeUninit::<libc::stat64>::uninit();
    // SAFETY: the call fills the structure when it succeeds.
    let status =
        unsafe { (libc::fstat64(fd, status.as_mut_ptr()) == 0).then(|| status.assume_init()) };
    status.map(|status| (status.st_dev, status.st_ino))
}

pub fn keep_on_exec(fd: RawFd) {
    // SAFETY: no pointers.
    unsafe { syscall(libc::SYS_fcntl, fd, libc::F_SETFD, 0 as c_long) };
}

pub fn write_to_stderr(text: &str) {
    // SAFETY: the text is readable.
    unsafe { syscall(libc::SYS_write, libc::STDERR_FILENO, text.as_ptr(), text.len()) };
}

/// Calls `visit` with every open descriptor, and perhaps with some that are not. It runs as every
/// program starts, so it allocates nothing.
pub fn each_descriptor(mut visit: impl FnMut(RawFd)) {
    /// Without /proc, asking about every possible number would take too long.
    const TRIED_WITHOUT_PROC: RawFd = 1024;
    const LENGTH_OFFSET: usize = 16;
    const NAME_OFFSET: usize = 19;

    let (path, flags) = (c"/proc/self/fd", libc::O_RDONLY | libc::O_DIRECTORY | libc::O_CLOEXEC);
    // SAFETY: the path ends in a NUL.
    let directory = unsafe { syscall(libc::SYS_openat, libc::AT_FDCWD, path.as_ptr(), flags) };
    if directory < 0 {
        return (0..TRIED_WITHOUT_PROC).for_each(visit);
    }
    let mut buffer = [0u8; 2048];
    // SAFETY: the buffer is writable and of the length given.
    let fill = |buffer: &mut [u8]| unsafe {
        syscall(libc::SYS_getdents64, directory, buffer.as_mut_ptr(), buffer.len())
    };
    while let filled @ 1.. = fill(&mut buffer) {
        let mut entries = &buffer[..filled as usize];
        while let Some(&[low, high]) = entries.get(LENGTH_OFFSET..LENGTH_OFFSET + 2) {
            let name = std::ffi::CStr::from_bytes_until_nul(&entries[NAME_OFFSET..]);
            if let Some(fd) = name.ok().and_then(|name| name.to_str().ok()?.parse().ok()) {
                visit(fd);
            }
            entries = &entries[u16::from_ne_bytes([low, high]).into()..];
        }
    }
    // SAFETY: the descriptor is this function's own.
    unsafe { syscall(libc::SYS_close, directory) };
}

//! Starts a program with `LISTEN_FDS`.
//!
//! The log's thread may hold any lock at the fork. So all is made ready before it, and the child
//! makes nothing but system calls.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::{CString, OsString, c_char};
use std::io::{self, Write};
use std::num::NonZero;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::ptr;
use std::sync::atomic::{AtomicI32, Ordering};

use nix::errno::Errno;
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::{ForkResult, Pid, fork, getppid};

use super::FIRST_DESCRIPTOR;

/// What shells exit with when they cannot run a program.
const EXEC_FAILED: i32 = 127;

/// Starts one child at a time.
#[derive(Debug)]
pub struct Spawner {
    /// Shared with the child, which has no descriptor to spare for saying why `exec` failed.
    exec_errno: &'static AtomicI32,
}

impl Spawner {
    /// Also undoes an inherited "ignore SIGCHLD", under which the kernel would discard the exit
    /// statuses of children.
    pub fn new() -> nix::Result<Self> {
        // SAFETY: the default action runs no handler.
        unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
        let length = const { NonZero::new(size_of::<AtomicI32>()).unwrap() };
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the page is new, holds zeros and is never unmapped.
        let exec_errno =
            unsafe { mmap_anonymous(None, length, access, MapFlags::MAP_SHARED)?.cast().as_ref() };
        Ok(Self { exec_errno })
    }

    /// Runs the program at the path that is the first of `words`. It is killed when this thread ends.
    ///
    /// The child starts with SIGHUP blocked, so that a reload waits until it can be handled.
    pub fn spawn(
        &self,
        words: &[OsString],
        mut environment: BTreeMap<OsString, OsString>,
        mut descriptors: Vec<(&str, BorrowedFd)>,
    ) -> io::Result<Pid> {
        // The child renumbers the descriptors from 3 up. If it takes them in rising order, each moves
        // to a lower number that no later one occupies. So it needs no free numbers, even in a full
        // table.
        descriptors.sort_unstable_by_key(|(_, fd)| fd.as_raw_fd());
        let names: Vec<&str> = descriptors.iter().map(|(name, _)| *name).collect();
        environment.insert("LISTEN_FDS".into(), names.len().to_string().into());
        environment.insert("LISTEN_FDNAMES".into(), names.join(":").into());
        environment.remove(&OsString::from("LISTEN_PID"));
        let words = words.iter().map(|word| CString::new(word.as_bytes()));
        let words = words.collect::<Result<Vec<_>, _>>()?;
        let variables = environment
            .iter()
            .map(|(name, value)| CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()));
        let variables = variables.collect::<Result<Vec<_>, _>>()?;
        let arguments = Vec::from_iter(words.iter().map(|word| word.as_ptr()).chain([ptr::null()]));
        // The child puts its `LISTEN_PID` first.
        let pointers = variables.iter().map(|variable| variable.as_ptr());
        let mut pointers =
            Vec::from_iter([ptr::null()].into_iter().chain(pointers).chain([ptr::null()]));

        self.exec_errno.store(0, Ordering::SeqCst);
        let parent = Pid::this();
        // SAFETY: the child neither allocates nor takes a lock.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            return Ok(child);
        }
        let Err(errno) = become_program(parent, &descriptors, &arguments, &mut pointers);
        self.exec_errno.store(errno as i32, Ordering::SeqCst);
        // SAFETY: ends the child without running destructors on descriptors that have been replaced.
        unsafe { libc::_exit(EXEC_FAILED) }
    }

    /// Why the last child, which has ended, never ran its program.
    pub fn exec_error(&self) -> Option<io::Error> {
        let errno = self.exec_errno.load(Ordering::SeqCst);
        (errno != 0).then(|| io::Error::from_raw_os_error(errno))
    }
}

fn become_program(
    parent: Pid,
    descriptors: &[(&str, BorrowedFd)],
    arguments: &[*const c_char],
    environment: &mut [*const c_char],
) -> nix::Result<Infallible> {
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    if getppid() != parent {
        return Err(Errno::ESRCH);
    }
    for (target, (_, fd)) in (FIRST_DESCRIPTOR..).zip(descriptors) {
        // SAFETY: this child only goes on to `exec` or `_exit`, so the owner of whatever had the
        // target number never uses it again.
        unsafe {
            Errno::result(libc::dup2(fd.as_raw_fd(), target))?;
            Errno::result(libc::fcntl(target, libc::F_SETFD, 0))?;
        }
    }
    SigSet::from(Signal::SIGHUP).thread_set_mask()?;
    let mut own_id = [0; 32];
    write!(&mut own_id[..], "LISTEN_PID={}", Pid::this()).map_err(|_| Errno::E2BIG)?;
    environment[0] = own_id.as_ptr().cast();
    // SAFETY: both lists end with null, and hold live strings that end with a zero.
    unsafe { libc::execve(arguments[0], arguments.as_ptr(), environment.as_ptr()) };
    Err(Errno::last())
}

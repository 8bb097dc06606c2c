//! Finding, running and observing programs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// The root of the checkout.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("tests/ has a parent")
}

/// A program or library built with the running test's profile, such as `rdsd` or
/// `librds_preload.so`. `make test` builds them; a bare `cargo test` does not.
#[track_caller]
pub fn built(name: &str) -> PathBuf {
    let program = std::env::current_exe().expect("the test's own path");
    let mut directory = program.parent().expect("a directory");
    if directory.ends_with("deps") || directory.ends_with("examples") {
        directory = directory.parent().expect("a profile's directory");
    }
    let path = directory.join(name);
    assert!(path.exists(), "{} is missing: run `make test-programs`", path.display());
    path
}

/// Runs a command, which must succeed, and gives its standard output.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout
}

/// Runs shell commands, which must all succeed, and gives their standard output.
#[track_caller]
pub fn sh(script: &str) -> String {
    run(Command::new("sh").args(["-ec", script]))
}

/// A child process that is killed, with its children, when dropped.
#[derive(Debug)]
pub struct Process(pub Child);

impl Process {
    /// Starts a command.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}")))
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// Waits until it has written a line to its piped standard output.
    #[track_caller]
    pub fn read_line(&mut self) -> String {
        let (output, mut line, mut byte) =
            (self.0.stdout.as_mut().expect("a pipe"), Vec::new(), [0]);
        loop {
            std::io::Read::read_exact(output, &mut byte).expect("a line from the process");
            if byte == *b"\n" {
                return String::from_utf8(line).expect("text");
            }
            line.extend(byte);
        }
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        send_signal(self.pid(), signal).expect("signalling a child");
    }

    /// Its exit status, if it has ended.
    pub fn ended(&mut self) -> Option<ExitStatus> {
        self.0.try_wait().expect("waiting for a child")
    }

    /// Waits for it to end, for at most [`crate::PATIENCE`].
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        crate::wait_for("a process to end", || self.ended())
    }

    /// The process ids of its children.
    pub fn children(&self) -> Vec<u32> {
        let all = fs::read_dir("/proc").expect("/proc").flatten();
        all.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .filter(|&pid| stat_field(pid, 4) == Some(self.pid().into()))
            .collect()
    }

    /// Kills it and its children, and waits until they are gone.
    pub fn kill(&mut self) {
        if self.ended().is_some() {
            return;
        }
        // Stopped, it can neither start another child nor reap one and free its id.
        self.signal(Signal::SIGSTOP);
        wait_for_state(self.pid(), "TZ");
        for child in self.children() {
            let _ = send_signal(child, Signal::SIGKILL);
            wait_for_state(child, "Z");
        }
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A numeric field of `/proc/PID/stat`, counted from 1 as proc(5) does.
fn stat_field(pid: u32, number: usize) -> Option<u64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.split(' ').nth(number - 3)?.parse().ok()
}

/// What a process holds and has used.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Open descriptors.
    pub descriptors: usize,
    /// Resident memory, shared mappings included.
    pub resident_bytes: u64,
    /// The most that was ever resident.
    pub peak_resident_bytes: u64,
    /// CPU time of its live threads.
    pub cpu: Duration,
}

impl Usage {
    /// Reads it from `/proc`.
    pub fn of(pid: u32) -> Self {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("a live process");
        let first_number = |text: &str| text.split_whitespace().next()?.parse::<u64>().ok();
        let bytes =
            |key| status.split_once(key).and_then(|(_, rest)| first_number(rest)).expect(key) << 10;
        let list = |name| fs::read_dir(format!("/proc/{pid}/{name}")).expect(name).flatten();
        let run_time_ns = |thread: fs::DirEntry| {
            first_number(&fs::read_to_string(thread.path().join("schedstat")).ok()?)
        };
        Self {
            descriptors: list("fd").count(),
            resident_bytes: bytes("VmRSS:"),
            peak_resident_bytes: bytes("VmHWM:"),
            cpu: Duration::from_nanos(list("task").filter_map(run_time_ns).sum()),
        }
    }
}

pub(crate) fn send_signal(pid: u32, signal: Signal) -> nix::Result<()> {
    kill(Pid::from_raw(pid.try_into().expect("a process id")), signal)
}

/// Waits until every thread of a process is in one of `states`, or gone. Never panics, because
/// it runs in destructors.
pub(crate) fn wait_for_state(pid: u32, states: &str) {
    let reached = |thread: fs::DirEntry| {
        let stat = fs::read_to_string(thread.path().join("stat")).unwrap_or_default();
        stat.rsplit_once(") ").is_none_or(|(_, rest)| rest.starts_with(|c| states.contains(c)))
    };
    for _ in 0..20_000 {
        match fs::read_dir(format!("/proc/{pid}/task")).map(|all| all.flatten().all(reached)) {
            Ok(false) => std::thread::sleep(Duration::from_micros(500)),
            _ => return,
        }
    }
}

/// Runs `work` as another user, in one group and with no privilege. Only its thread changes.
pub fn as_user<T: Send>(uid: u32, gid: u32, work: impl FnOnce() -> T + Send) -> T {
    use rustix::thread::{Gid, Uid, set_thread_gid, set_thread_groups, set_thread_uid};
    on_own_thread(|| {
        set_thread_groups(&[]).expect("setgroups");
        set_thread_gid(Gid::from_raw(gid)).expect("setgid");
        set_thread_uid(Uid::from_raw(uid)).expect("setuid");
        work()
    })
}

pub(crate) fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

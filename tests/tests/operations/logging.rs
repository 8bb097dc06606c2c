//! A log that nobody reads.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::{io, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rds_proto::admin::{Request, Status};
use rds_tests::{Daemon, PATIENCE, Process, Stack, admin, checks, ip, wait_for, wait_until};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use tempfile::TempDir;

/// A supervised daemon that logs to a stream of the test's.
struct Logger {
    supervisor: Process,
    directory: TempDir,
}

impl Logger {
    fn start(log: OwnedFd) -> Self {
        let directory = tempfile::tempdir_in("/dev/shm").unwrap();
        // A long name makes long lines.
        let configuration = directory.path().join("./".repeat(1500) + "rdsd.toml");
        fs::write(&configuration, "").unwrap();
        let builder = Daemon::builder().supervised().env("RUST_LOG", "info");
        let mut command = builder.command(&directory.path().join("rdsd.sock"));
        let supervisor = Process::spawn(command.arg("--config").arg(configuration).stderr(log));
        Self { supervisor, directory }
    }

    fn status(&self) -> Status {
        let socket = self.directory.path().join("rdsd.sock");
        let ask = || admin::request::<Status>(&socket, &Request::Status).ok();
        wait_for("rdsd's status", ask)
    }

    fn daemon(&self) -> Pid {
        Pid::from_raw(self.status().pid as i32)
    }

    /// Has both processes log, and sees that they go on, and then that they can end.
    fn survives(mut self) {
        let (first, stack) = (self.daemon(), Stack::Rdsd(self.directory.path().join("rdsd.sock")));
        kill(first, Signal::SIGHUP).unwrap();
        checks::ping(&stack, ip("127.0.0.1"), ip("127.0.0.1"));
        kill(first, Signal::SIGKILL).unwrap();
        wait_until("the next daemon", || self.daemon() != first);
        self.supervisor.signal(Signal::SIGTERM);
        assert!(self.supervisor.wait().success());
    }
}

/// Writes to a stream until it takes no more, and leaves it blocking.
fn fill(stream: impl Into<OwnedFd>) -> OwnedFd {
    let mut stream = File::from(stream.into());
    let flags = fcntl_getfl(&stream).unwrap();
    fcntl_setfl(&stream, flags | OFlags::NONBLOCK).unwrap();
    while stream.write(&[b'\n'; 4096]).is_ok() {}
    fcntl_setfl(&stream, flags).unwrap();
    stream.into()
}

#[test]
fn a_full_pipe_a_full_socket_or_a_stopped_terminal_holds_up_nothing() {
    let (_pipe_reader, pipe) = io::pipe().unwrap();
    let (_socket_reader, socket) = UnixStream::pair().unwrap();
    // Python holds a terminal whose output is stopped, as by Ctrl-S.
    let script = "import os, signal, termios
_, terminal = os.openpty()
termios.tcflow(terminal, termios.TCOOFF)
print(os.ttyname(terminal), flush=True)
signal.pause()";
    let mut python = Command::new("python3");
    let mut holder = Process::spawn(python.args(["-c", script]).stdout(Stdio::piped()));
    let access = OFlags::WRONLY | OFlags::NOCTTY | OFlags::CLOEXEC;
    let terminal = rustix::fs::open(holder.read_line(), access, 0.into()).unwrap();
    thread::scope(|scope| {
        for log in [fill(pipe), fill(socket), terminal] {
            scope.spawn(move || {
                let logger = Logger::start(log.try_clone().unwrap());
                logger.daemon();
                assert!(!fcntl_getfl(log.as_fd()).unwrap().contains(OFlags::NONBLOCK));
                logger.survives();
            });
        }
    });
}

#[test]
fn a_log_that_flows_again_is_told_how_many_lines_it_missed() {
    let (reader, pipe) = io::pipe().unwrap();
    let log = fill(pipe);
    // Another process that shares the stream may have done this.
    fcntl_setfl(&log, OFlags::WRONLY | OFlags::NONBLOCK).unwrap();
    let logger = Logger::start(log);
    let (daemon, configuration) = (logger.daemon(), logger.directory.path().join("rdsd.toml"));
    let mistakes: String = (0..20).map(|number| format!("key_{number:060} = 1\n")).collect();
    fs::write(&configuration, mistakes).unwrap();
    // Each reload logs 21 lines, and over 60 KB. Signals that are pending together would count as one.
    for _ in 0..8 {
        kill(daemon, Signal::SIGHUP).unwrap();
        wait_until("the signal to be taken", || {
            let status = fs::read_to_string(format!("/proc/{daemon}/status")).unwrap();
            status.contains("ShdPnd:\t0000000000000000")
        });
    }
    logger.daemon();

    let (sender, lines) = mpsc::channel();
    thread::spawn(move || {
        BufReader::new(reader).lines().try_for_each(|line| sender.send(line.unwrap()))
    });
    fs::write(&configuration, "").unwrap();
    kill(daemon, Signal::SIGHUP).unwrap();
    let lines = std::iter::repeat_with(|| lines.recv_timeout(PATIENCE).expect("a line"));
    let lines =
        Vec::from_iter(lines.take_while(|line| !line.contains("reloaded the configuration")));
    let count = |line: &String| line.split_once(" dropped ")?.1.split(' ').next()?.parse().ok();
    let dropped: Vec<usize> = lines.iter().filter_map(count).collect();
    let kept = lines.iter().filter(|line| line.contains("ERROR")).count();
    assert!(dropped.len() == 1 && kept < 8 * 21, "{dropped:?} dropped, {kept} kept");
    assert!(dropped[0] + kept >= 8 * 21, "{dropped:?} dropped, {kept} kept");
    assert_eq!(logger.status().counters["log_lines_dropped"], dropped[0] as u64);
}

//! `--supervise`, and what the daemon tells its manager.

use std::os::unix::fs::{MetadataExt, OpenOptionsExt, symlink};
use std::os::unix::net::UnixDatagram;
use std::time::Duration;
use std::{fs, iter};

use nix::sys::ptrace;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use rds_tests::{Daemon, PATIENCE, Usage, built, ip, uninterrupted, wait_until};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::support::public_copy;

/// A variable of the serving process's environment.
pub fn variable(daemon: &Daemon, name: &str) -> Option<String> {
    let environment = fs::read_to_string(format!("/proc/{}/environ", daemon.status().pid)).unwrap();
    environment
        .split('\0')
        .find_map(|entry| Some(entry.strip_prefix(name)?.strip_prefix('=')?.into()))
}

pub fn is_stopped(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") T ")
}

fn run_number(daemon: &Daemon) -> String {
    variable(daemon, "RDSD_RUN").unwrap()
}

fn end_child(daemon: &Daemon, signal: Signal) {
    let pid = daemon.signal(signal);
    wait_until("the child to end", || !daemon.process.children().contains(&pid));
}

#[test]
fn each_child_is_numbered_and_is_the_program_now_at_the_path() {
    let (directory, upgrade) = public_copy("rdsd");
    let link = directory.path().join("current");
    symlink(built("rdsd"), &link).unwrap();
    let daemon = Daemon::builder().program(&link).supervised().start();
    assert_eq!(run_number(&daemon), "0");
    end_child(&daemon, Signal::SIGKILL);
    assert_eq!(run_number(&daemon), "1");

    fs::remove_file(&link).unwrap();
    symlink(&upgrade, &link).unwrap();
    end_child(&daemon, Signal::SIGTERM);
    assert_eq!(run_number(&daemon), "2");
    assert_eq!(fs::read_link(format!("/proc/{}/exe", daemon.status().pid)).unwrap(), upgrade);
}

#[test]
fn failing_starts_back_off_and_keep_the_clients() {
    let daemon = Daemon::builder().supervised().config("version = 1").start();
    let socket = daemon.stack().bind((ip("127.0.0.1"), 7).into());
    fs::write(daemon.config_path(), "oops").unwrap();
    daemon.crash();
    wait_until("a longer pause", || daemon.log().contains("restarting it in 400ms"));
    assert!(daemon.log().contains("status 1; restarting it in 100ms"), "{}", daemon.log());

    fs::write(daemon.config_path(), "").unwrap();
    socket.send_to(b"kept", (ip("127.0.0.1"), 7).into()).unwrap();
    assert_eq!(socket.recv_from(&mut [0; 8]).unwrap().0, 4);

    daemon.status();
    let before = daemon.log().len();
    end_child(&daemon, Signal::SIGKILL);
    daemon.status();
    assert!(daemon.log()[before..].contains("SIGKILL; restarting it\n"), "{}", daemon.log());
}

#[test]
fn the_supervisor_takes_its_child_along_however_it_ends() {
    for signal in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGKILL] {
        let mut daemon = Daemon::builder().supervised().start();
        let (pid, socket) = (daemon.status().pid, daemon.stack().bind((ip("127.0.0.1"), 7).into()));
        daemon.process.signal(signal);
        let orderly = signal != Signal::SIGKILL;
        assert_eq!(daemon.process.wait().success(), orderly);
        // A zombie has no program.
        wait_until("the child to end", || fs::read_link(format!("/proc/{pid}/exe")).is_err());
        assert_eq!(socket.rds().recv(&mut []).unwrap_err().errno(), libc::ECONNRESET);
        assert_eq!(daemon.socket_path().exists(), !orderly);
        assert_eq!(daemon.directory().join("rdsd.sock.takeover").exists(), !orderly);
    }
}

#[test]
fn the_supervisor_leaves_a_socket_file_that_is_not_its_own() {
    let mut daemon = Daemon::builder().supervised().start();
    // Another daemon has bound this, and is about to listen. Until then it looks like a stale file.
    let (other, staged) = (Socket::new(Domain::UNIX, Type::SEQPACKET, None).unwrap(), "other");
    other.bind(&SockAddr::unix(daemon.directory().join(staged)).unwrap()).unwrap();
    let child = daemon.stop();
    fs::rename(daemon.directory().join(staged), daemon.socket_path()).unwrap();
    let file = fs::File::options().read(true).custom_flags(libc::O_PATH).open(daemon.socket_path());
    // The supervisor alone is on trial, so the child gets no chance to act.
    daemon.process.signal(Signal::SIGSTOP);
    wait_until("the supervisor to stop", || is_stopped(daemon.process.pid()));
    kill(Pid::from_raw(child as i32), Signal::SIGKILL).unwrap();
    daemon.process.signal(Signal::SIGTERM);
    daemon.process.signal(Signal::SIGCONT);
    assert!(daemon.process.wait().success());
    assert_eq!(file.unwrap().metadata().unwrap().nlink(), 1);
}

#[test]
fn a_program_that_is_gone_is_named_and_tried_again() {
    let directory = tempfile::tempdir().unwrap();
    let link = directory.path().join("current");
    symlink(built("rdsd"), &link).unwrap();
    let daemon = Daemon::builder().program(&link).supervised().start();
    fs::remove_file(&link).unwrap();
    daemon.crash();
    let complaint = format!("cannot run {}: No such file", link.display());
    wait_until("the complaint", || daemon.log().contains(&complaint));
    symlink(built("rdsd"), &link).unwrap();
    daemon.status();
}

#[test]
fn a_nearly_full_store_is_handed_over_whole_and_then_empties() {
    let daemon = Daemon::builder().supervised().through(&["prlimit", "--nofile=700"]).start();
    let held = || Usage::of(daemon.process.pid()).descriptors;
    let mut sockets: Vec<_> =
        iter::from_fn(|| daemon.stack().try_bind((ip("127.0.0.1"), 0).into()).ok()).collect();
    assert!((100..350).contains(&sockets.len()), "{} sockets", sockets.len());
    // Holes, so that the descriptors must move.
    let mut keep = [true, true, false].into_iter().cycle();
    sockets.retain(|_| keep.next().unwrap());
    end_child(&daemon, Signal::SIGKILL);
    for socket in &sockets {
        socket.send_to(b"here", socket.rds().local_addr().unwrap()).unwrap();
        assert_eq!(socket.recv_from(&mut [0; 8]).unwrap().0, 4);
    }
    assert!(held() > 2 * sockets.len());
    drop(sockets);
    wait_until("the store to empty", || held() < 16);
}

#[test]
fn the_watchdog_is_fed_only_while_every_worker_runs() {
    let directory = tempfile::tempdir().unwrap();
    let manager = UnixDatagram::bind(directory.path().join("notify")).unwrap();
    let daemon = Daemon::builder()
        .workers(2)
        .env("NOTIFY_SOCKET", directory.path().join("notify"))
        .env("FDSTORE", "0")
        .env("WATCHDOG_USEC", "300000")
        .spawn();
    let hear = |patience| {
        let mut text = [0; 256];
        manager.set_read_timeout(Some(patience)).unwrap();
        let length = uninterrupted(|| manager.recv(&mut text)).ok()?;
        Some(String::from_utf8_lossy(&text[..length]).into_owned())
    };
    assert_eq!(hear(PATIENCE).unwrap(), "READY=1");
    for _ in 0..5 {
        assert_eq!(hear(PATIENCE).unwrap(), "WATCHDOG=1");
    }

    let threads = fs::read_dir(format!("/proc/{}/task", daemon.process.pid())).unwrap().flatten();
    let is_worker = |thread: &fs::DirEntry| {
        fs::read_to_string(thread.path().join("comm")).unwrap().contains("worker")
    };
    let worker = threads.filter(is_worker).last().expect("a worker thread");
    let worker = Pid::from_raw(worker.file_name().to_str().unwrap().parse().unwrap());
    ptrace::seize(worker, ptrace::Options::empty()).unwrap();
    ptrace::interrupt(worker).unwrap();
    waitpid(worker, Some(WaitPidFlag::__WALL)).unwrap();
    let last_meals = iter::from_fn(|| hear(Duration::from_secs(1))).take(30).count();
    ptrace::detach(worker, None).unwrap();
    assert!(last_meals < 30, "it is fed although a worker stands still");
    assert_eq!(hear(PATIENCE).unwrap(), "WATCHDOG=1");
}

//! The supervisor's watchdog. A busy machine may set it off too, which these tests allow for.

use std::fs::{self, File};
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::thread;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rds_tests::traffic::{Exchange, Plan, Sizes};
use rds_tests::{Daemon, DaemonBuilder, PATIENCE, ip, run, uninterrupted, wait_for, wait_until};

use crate::supervision::{is_stopped, variable};

fn watched(timeout: Duration) -> DaemonBuilder {
    Daemon::builder().supervised().env("WATCHDOG_USEC", timeout.as_micros().to_string())
}

fn kills(daemon: &Daemon) -> usize {
    daemon.log().matches("watchdog: no sign of life").count()
}

fn stop_until_killed(daemon: &Daemon) {
    let child = wait_for("a child", || daemon.process.children().pop());
    let _ = kill(Pid::from_raw(child as i32), Signal::SIGSTOP);
    wait_until("the child to be killed", || !daemon.process.children().contains(&child));
}

#[test]
fn a_daemon_that_is_stopped_or_hangs_in_a_reload_or_a_start_is_replaced_with_nothing_lost() {
    let daemon = watched(Duration::from_millis(200)).config("version = 1").start();
    let end = (&daemon.stack(), ip("127.0.0.1"));
    let plan = Plan::endless(1, Sizes::UpTo(4096)).paced(Duration::from_millis(1));
    let traffic = Exchange::start(end, end, plan);
    // Nothing asks for status meanwhile, so four failed recoveries would discard the state.
    for _ in 0..4 {
        traffic.wait_for_progress();
        stop_until_killed(&daemon);
    }
    traffic.wait_for_progress();

    // Reading this never ends: first in the reload, and then in the next start.
    let pipe = daemon.directory().join("pipe");
    run(Command::new("mkfifo").arg(&pipe));
    let _writer = File::options().read(true).write(true).open(&pipe).unwrap();
    fs::rename(pipe, daemon.config_path()).unwrap();
    let before = kills(&daemon);
    daemon.process.signal(Signal::SIGHUP);
    wait_until("two kills", || kills(&daemon) >= before + 2);
    fs::write(daemon.directory().join("mended"), "").unwrap();
    fs::rename(daemon.directory().join("mended"), daemon.config_path()).unwrap();
    traffic.wait_for_progress();
    traffic.finish();
}

#[test]
fn a_pause_of_both_processes_is_no_hang() {
    let timeout = Duration::from_millis(2500);
    let daemon = watched(timeout).start();
    let child = daemon.status().pid;
    daemon.process.signal(Signal::SIGSTOP);
    wait_until("the supervisor to stop", || is_stopped(daemon.process.pid()));
    daemon.while_stopped(|| {
        thread::sleep(timeout + timeout / 10);
        // The supervisor is the first to wake.
        daemon.process.signal(Signal::SIGCONT);
        thread::sleep(timeout / 30);
    });
    assert_eq!((daemon.status().pid, kills(&daemon)), (child, 0));
}

#[test]
fn the_environment_sets_the_time_out() {
    let timeout = |builder: DaemonBuilder| variable(&builder.start(), "WATCHDOG_USEC");
    let set = |text| Daemon::builder().supervised().env("WATCHDOG_USEC", text);
    let unset = Daemon::builder().supervised().through(&["env", "-u", "WATCHDOG_USEC"]);
    assert_eq!(timeout(unset).as_deref(), Some("30000000"));
    assert_eq!(timeout(set("45000000")).as_deref(), Some("45000000"));
    assert_eq!(timeout(set("soon")).as_deref(), Some("30000000"));
    assert_eq!(timeout(set("0")), None);
    assert!(timeout(set("18446744073709551615")).is_some());
}

#[test]
fn an_outer_watchdog_is_slower_and_is_fed_while_the_daemon_cannot_start() {
    let directory = tempfile::tempdir().unwrap();
    let manager = UnixDatagram::bind(directory.path().join("notify")).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let builder = watched(Duration::from_millis(600)).config("version = 1");
    let daemon = builder.env("NOTIFY_SOCKET", directory.path().join("notify")).spawn();
    let hear = |wanted: &[u8]| {
        let mut text = [0; 64];
        let mut is_wanted = || manager.recv(&mut text).map(|length| &text[..length] == wanted);
        while !uninterrupted(&mut is_wanted).unwrap() {}
    };
    hear(b"READY=1");
    fs::write(daemon.config_path(), "oops").unwrap();
    stop_until_killed(&daemon);
    assert!(daemon.log().contains("from the daemon in 300ms"), "{}", daemon.log());
    manager.set_nonblocking(true).unwrap();
    while manager.recv(&mut []).is_ok() {}
    manager.set_nonblocking(false).unwrap();
    (0..2).for_each(|_| hear(b"WATCHDOG=1"));
}

//! Calls that may not wait, beside a process or a daemon that is stopped.

use rds_tests::{Daemon, DaemonBuilder, Host};
use rustix::param::page_size;

use crate::Program;

/// Runs scenarios of `tests/programs/stopped.c`.
fn pass(daemon: DaemonBuilder, scenarios: &[&str]) {
    let daemon = daemon.on(&Host::isolated()).start();
    let pid = daemon.status().pid.to_string();
    let program = Program::compile("tests/programs/stopped.c", &[""; 0]);
    program.pass(&daemon, scenarios, |command| _ = command.env("DAEMON_PID", &pid));
}

#[test]
fn a_process_that_is_stopped_in_mid_call_holds_up_no_call_that_may_not_wait() {
    pass(Daemon::builder(), &["stopped_sender", "stopped_reader"]);
}

#[test]
fn a_paused_daemon_holds_up_no_call_that_may_not_wait() {
    let scenarios = ["offer_made_again", "beside_a_thread_that_waits", "inherited", "in_a_sandbox"];
    pass(Daemon::builder().tcp("127.0.0.1"), &scenarios);
}

#[test]
fn what_a_refused_send_had_asked_of_the_daemon_is_undone() {
    // Room for the staging copy of each size, an offer of each, and nothing more.
    let bytes = 2 * (4096.max(page_size()) + 8192.max(page_size()));
    let limits = format!("[limits]\nregion_bytes_per_user = {bytes}");
    pass(Daemon::builder().config(&limits), &["offers_given_up"]);
}

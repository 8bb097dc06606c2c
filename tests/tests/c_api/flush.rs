//! `rds_flush` never reports a loss as success.

use std::io::Write;
use std::process::Stdio;

use rds_tests::{Cluster, Daemon, Process};

use crate::library::{pkg_config, rpath};
use crate::{Program, limited};

#[test]
fn a_flush_fails_once_after_a_loss_and_never_after_a_cancel() {
    let flags = [pkg_config("--cflags --libs"), vec![rpath()]].concat();
    let program = Program::compile("tests/programs/flush.c", &flags);
    let mut cluster = Cluster::start(Daemon::builder().config("timeouts.peer = '1min'"));
    let [a, b] = &mut cluster.members;
    let mut command = limited(&a.daemon, program.path());
    command.arg("peer_loses_its_state").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut sender = Process::spawn(&mut command);
    let mut input = sender.0.stdin.take().unwrap();
    let mut proceed = || input.write_all(b"\n").unwrap();

    sender.read_line();
    b.daemon.stop();
    proceed();

    sender.read_line();
    a.daemon.wait_for_unacknowledged(b.ip(), 100);
    proceed();
    b.daemon.restart_from_nothing();

    sender.read_line();
    b.daemon.stop();
    proceed();
    assert!(sender.wait().success());
}

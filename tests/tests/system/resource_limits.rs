//! `ulimit -f` and `ulimit -v`: at the start, on recovery, and when one is reached later.

use std::fs::{self, File};

use nix::sys::signal::Signal;
use rds_tests::{Daemon, DaemonBuilder, Endpoint, checks, errno, ip, sh, wait_until};

use crate::support::MIB;

const GIB: u64 = 1 << 30;
/// What `prlimit` calls each, and what the log does.
const LIMITS: [(&str, &str); 2] = [("fsize", "ulimit -f"), ("as", "ulimit -v")];

fn under(limit: &str, bytes: impl std::fmt::Display) -> DaemonBuilder {
    Daemon::builder().through(&["prlimit", &format!("--{limit}={bytes}")])
}

fn bind(daemon: &Daemon) -> std::io::Result<Endpoint> {
    daemon.stack().try_bind((ip("127.0.0.1"), 0).into())
}

/// The amount that the log asks for when it last names that limit.
#[track_caller]
fn needed_bytes(daemon: &Daemon, name: &str) -> u64 {
    let log = daemon.log();
    let amount = || log.rsplit_once(name)?.1.split_once("at least ")?.1.split_once(" MiB");
    amount().unwrap_or_else(|| panic!("no {name} in {log}")).0.parse::<u64>().unwrap() * MIB
}

#[test]
fn it_names_an_amount_under_which_it_starts() {
    for (limit, name) in LIMITS {
        for shape in [|it| it, DaemonBuilder::supervised] {
            let mut refused = shape(under(limit, GIB)).spawn();
            assert_eq!(refused.process.wait().code(), Some(1), "{}", refused.log());
            let daemon = shape(under(limit, needed_bytes(&refused, name))).start();
            checks::ping(&daemon.stack(), ip("127.0.0.1"), ip("127.0.0.1"));
        }
    }
}

#[test]
fn it_raises_a_soft_limit() {
    for (limit, _) in LIMITS {
        let daemon = under(limit, format!("{GIB}:{}", 64 * GIB)).supervised().start();
        checks::ping(&daemon.stack(), ip("127.0.0.1"), ip("127.0.0.1"));
    }
}

#[test]
fn a_limit_that_is_reached_later_refuses_only_what_is_new() {
    let daemon = under("as", 16 * GIB + 512 * MIB).supervised().start();
    let first = bind(&daemon).unwrap();
    let mut sockets: Vec<_> = (0..100).map_while(|_| bind(&daemon).ok()).collect();
    assert_eq!(errno(&bind(&daemon).unwrap_err()), Some(libc::ENOBUFS));
    assert!(needed_bytes(&daemon, "ulimit -v") > 16 * GIB + 512 * MIB);
    let refusal = first.rds().allocate_region(16 << 20).map(drop).unwrap_err();
    assert_eq!(refusal.errno(), libc::ENOBUFS);
    assert!(daemon.log().lines().any(|it| it.contains("region") && it.contains("ulimit -v")));

    // It comes back under the limit that it has filled.
    daemon.crash();
    checks::ping_from(&first, ip("127.0.0.1"));
    assert_eq!(daemon.status().sockets.len(), 1 + sockets.len());
    sockets.clear();
    wait_until("room for a socket", || bind(&daemon).is_ok());

    sh(&format!("prlimit --pid {} --fsize={MIB}", daemon.status().pid));
    // One socket's file has been made in advance.
    let refusal = (0..2).find_map(|_| bind(&daemon).err()).expect("a refusal");
    assert_eq!(errno(&refusal), Some(libc::ENOBUFS));
    assert!(needed_bytes(&daemon, "ulimit -f") > MIB);
    checks::ping_from(&first, ip("127.0.0.1"));
}

#[test]
fn the_stored_state_outlasts_limits_that_are_too_low() {
    let scratch = tempfile::tempdir().unwrap();
    let [program, limit] = ["rdsd", "limit"].map(|name| scratch.path().join(name));
    // The supervisor starts each child by the path that it was started by itself.
    std::os::unix::fs::symlink(rds_tests::built("rdsd"), &program).unwrap();
    let daemon = under("as", 64 * GIB).program(&program).config("version = 1").supervised().start();
    let (socket, pid) = (bind(&daemon).unwrap(), daemon.status().pid);
    socket.send_to(b"kept", socket.rds().local_addr().unwrap()).unwrap();
    fs::remove_file(&program).unwrap();
    let rdsd = rds_tests::built("rdsd");
    let script = format!("ulimit -v $(cat {}); exec {} \"$@\"", limit.display(), rdsd.display());
    sh(&format!("cat >{0} <<'END'\n#!/bin/sh\n{script}\nEND\nchmod +x {0}", program.display()));
    fs::write(&limit, (GIB >> 10).to_string()).unwrap();

    // Reading this needs more than the heap has.
    fs::write(daemon.config_path(), "#".repeat(512 << 10)).unwrap();
    sh(&format!("prlimit --pid {pid} --as={GIB}"));
    daemon.process.signal(Signal::SIGHUP);
    // After three crashes, a state is given up.
    wait_until("four failed starts", || daemon.log().matches("cannot recover").count() >= 4);
    assert!(daemon.log().contains("out of memory: the limit on address space (ulimit -v"));
    fs::write(&limit, (needed_bytes(&daemon, "ulimit -v") >> 10).to_string()).unwrap();
    assert_eq!(socket.recv_from(&mut [0; 8]).unwrap().0, 4);
    checks::ping_from(&socket, ip("127.0.0.1"));
    assert!(!daemon.log().contains("SIGABRT"), "{}", daemon.log());
}

#[test]
fn a_full_log_is_a_problem_and_no_more() {
    let mut daemon = under("fsize", 32 * GIB).supervised().start();
    let socket = bind(&daemon).unwrap();
    let log = File::options().write(true).open(daemon.directory().join("log")).unwrap();
    // Nobody must read all that, and a failing test would.
    fs::remove_file(daemon.directory().join("log")).unwrap();
    log.set_len(32 * GIB).unwrap();
    // The supervisor and the next daemon both log this.
    daemon.crash();
    checks::ping_from(&socket, ip("127.0.0.1"));
    wait_until("the problem", || {
        let problems = daemon.status().problems.concat();
        problems.contains("the log is full") && problems.contains("ulimit -f")
    });
    assert!(daemon.terminate().success());
}

//! Programs under limits, in sandboxes and in namespaces.

use std::process::Command;

use rds_tests::{Daemon, Host, Network, run, scale};

use crate::library::with_static_library;
use crate::{Program, limited, preloaded};

pub const SOURCE: &str = "tests/programs/confined.c";

fn pass_on(daemon: &Daemon, scenarios: &[&str]) {
    let empty = tempfile::tempdir().unwrap();
    let prepare = |command: &mut Command| _ = command.env("EMPTY_DIRECTORY", empty.path());
    Program::compile(SOURCE, &[""; 0]).pass(daemon, scenarios, prepare);
}

fn pass(scenarios: &[&str]) {
    pass_on(&Daemon::builder().start(), scenarios);
}

#[test]
fn a_program_may_lock_all_its_memory_under_the_usual_limit() {
    pass(&["locked_first", "locked_later"]);
}

#[test]
fn sockets_take_address_space_only_as_they_are_used() {
    pass(&["little_address_space", "no_address_space", "congestion_on_many_hosts"]);
}

#[test]
fn a_sandbox_may_refuse_newer_calls_with_any_errno() {
    pass(&["newer_calls_refused"]);
}

#[test]
fn holding_the_descriptor_is_all_that_a_process_needs() {
    pass(&["handed_by_exec", "handed_in_a_message", "shared_by_namesakes"]);
}

#[test]
fn a_crowd_of_one_users_processes_all_get_sockets() {
    let daemon = Daemon::builder().supervised().start();
    let count = scale(1500, 5000).to_string();
    Program::compile(SOURCE, &[""; 0]).pass(&daemon, &["crowd"], |it| _ = it.arg(&count));
}

#[test]
fn a_socket_made_after_setns_is_on_the_new_network_or_fails() {
    let (_network, hosts @ [left, entered, _]) = &Network::with_hosts::<3>();
    let daemons = [left, entered].map(|host| Daemon::builder().on(host).tcp(host.ipv4()).start());
    let (plain, addresses) =
        (Program::compile(SOURCE, &[""; 0]), format!("{} {}", left.ipv4(), entered.ipv4()));
    let said = |program: &Program, to: &Host| {
        let mut command = preloaded(&daemons[0], program.path());
        run(command.arg("moved").env("NETWORK", to.path()).env("ADDRESSES", &addresses))
    };
    let (not_here, no_daemon) = (libc::EADDRNOTAVAIL, libc::EAFNOSUPPORT);
    let expected = [(0, not_here), (not_here, 0), (no_daemon, no_daemon)];
    for (host, (first, second)) in hosts.iter().zip(expected) {
        assert_eq!(said(&plain, host), format!("{first} {second} "));
    }

    // The linker must keep the code that notes the first namespace.
    let renamed =
        ["socket", "bind", "getsockname", "sendto", "recv"].map(|it| format!("-D{it}=rds_{it}"));
    let linked =
        with_static_library(SOURCE, &[&renamed[..], &["-U_FORTIFY_SOURCE".into()]].concat());
    let mut command = limited(&daemons[0], linked.path());
    command.arg("moved").env("NETWORK", hosts[2].path()).env("ADDRESSES", &addresses);
    assert_eq!(run(&mut command), format!("{no_daemon} {no_daemon} "));
}

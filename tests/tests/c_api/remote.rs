//! rds-rdma(7)'s options and control messages, on ordinary memory and on regions.

use rds_tests::{Cluster, Daemon, Process, run, wait_until};

use crate::library::{pkg_config, rpath};
use crate::{Program, preloaded};

const SOURCE: &str = "tests/programs/remote.c";
const SCENARIOS: [&str; 7] = [
    "standing_offer",
    "use_once",
    "scattered_read",
    "errors_are_told_when_asked_for",
    "unreported_transfers_never_run_out",
    "forked_children_leave_no_staging",
    "mistakes",
];

fn on_regions() -> Program {
    Program::compile(
        SOURCE,
        &[pkg_config("--cflags --libs"), vec![rpath(), "-DREGIONS".into()]].concat(),
    )
}

#[test]
fn calls_work_on_ordinary_memory_and_on_regions() {
    let (daemon, on_regions) = (Daemon::builder().start(), on_regions());
    for program in [&Program::compile(SOURCE, &[""; 0]), &on_regions] {
        for scenario in SCENARIOS {
            run(preloaded(&daemon, program.path()).arg(scenario));
        }
    }
    for scenario in ["regions_are_not_copied", "atomics"] {
        run(preloaded(&daemon, on_regions.path()).arg(scenario));
    }
}

#[test]
fn cycles_run_on_tcp_with_rdsctl_in_either_role() {
    let Cluster { members: [near, far], network: _network } = Cluster::start(Daemon::builder());
    let [near_ip, far_ip] = [&near, &far].map(|member| member.ip().to_string());
    let is_bound = || far.daemon.status().sockets.iter().any(|socket| socket.port == 4300);
    let listener = format!("{far_ip}:4300");
    for program in [Program::compile(SOURCE, &[""; 0]), on_regions()] {
        let mut mover =
            Process::spawn(preloaded(&far.daemon, program.path()).args(["move", &far_ip]));
        wait_until("the mover to bind", is_bound);
        let flags = ["stress", "--rdma", "--size", "1-1M", "--count", "40", "--from", &near_ip];
        let output = run(near.daemon.rdsctl().args(flags).arg(&listener));
        assert!(output.contains("Checked every byte of 40 round trips"), "{output}");
        near.bind(0).send_to(b"end", listener.parse().unwrap()).unwrap();
        assert!(mover.wait().success());

        let mut mover = Process::spawn(far.daemon.rdsctl().args(["stress", "--listen", &listener]));
        wait_until("rdsctl to bind", is_bound);
        run(preloaded(&near.daemon, program.path()).args(["own", &near_ip, &far_ip]));
        mover.kill();
        wait_until("the port to be free", || !is_bound());
    }
}

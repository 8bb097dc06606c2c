//! A program that was built for Oracle's kernel.

use rds_tests::{Cluster, Daemon, run, wait_until};

use crate::{Program, preloaded};

#[test]
fn its_options_flags_and_control_messages_work() {
    let Cluster { members: [near, far], network: _network } = Cluster::start(Daemon::builder());
    let program = Program::compile("tests/programs/oracle.c", &[""; 0]);
    let pass = |scenario| run(preloaded(&near.daemon, program.path()).arg(scenario));
    for scenario in ["options", "unread_bytes", "asynchronous_send", "paths"] {
        pass(scenario);
    }
    let links = || near.daemon.session(far.ip()).unwrap().counters["links_established"];
    near.ping(&far);
    pass("resets_that_do_nothing");
    near.ping(&far);
    assert_eq!(links(), 1);
    for (count, scenario) in (2..).zip(["reset_one", "reset_all", "reset_by_ipv6_option"]) {
        pass(scenario);
        wait_until("a new link", || links() == count);
        near.ping(&far);
    }
}

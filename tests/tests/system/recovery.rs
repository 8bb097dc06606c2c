//! What recovery must keep besides a stream's messages, and when it must give up.

use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rds_tests::{Cluster, Daemon, ip, wait_for, wait_until};

/// Kills the daemon once it has recovered, without asking for status: an answer to that would
/// count as success.
fn kill_unproven(daemon: &Daemon, signal: Signal) {
    let starts = || daemon.log().matches("ready at").count();
    let before = starts();
    let child = wait_for("a daemon", || daemon.process.children().first().copied());
    kill(Pid::from_raw(child as i32), signal).unwrap();
    wait_until("the next daemon", || starts() > before);
}

#[test]
fn three_recoveries_that_fail_by_themselves_discard_the_state_and_kills_never_do() {
    let daemon = Daemon::builder().supervised().through(&["prlimit", "--core=0"]).start();
    let socket = daemon.stack().bind((ip("127.0.0.1"), 4000).into());
    let echo = || {
        socket.rds().send_to(b"x", "127.0.0.1:4000").and_then(|_| socket.rds().recv(&mut [0; 8]))
    };
    (0..5).for_each(|_| kill_unproven(&daemon, Signal::SIGKILL));
    (0..2).for_each(|_| kill_unproven(&daemon, Signal::SIGABRT));
    assert_eq!(echo().unwrap(), 1);

    kill_unproven(&daemon, Signal::SIGABRT);
    assert!(daemon.log().contains("3 recoveries in a row have failed"), "{}", daemon.log());
    assert_eq!(echo().unwrap_err().errno(), libc::ECONNRESET);
}

#[test]
fn messages_kept_among_cancelled_ones_take_little_memory_and_survive_a_crash() {
    const KEPT: u32 = 500;
    let cluster = Cluster::start(Daemon::builder().supervised());
    let [a, b] = &cluster.members;
    let (sender, kept, cancelled) = (a.bind(0), b.bind(4000), b.bind(4001));
    cluster.network.cut_off(&b.host);
    for number in 0..KEPT {
        sender.rds().send_to(&[0; 60_000], (b.ip(), 4001)).unwrap();
        sender.rds().send_to(&number.to_be_bytes(), (b.ip(), 4000)).unwrap();
        sender.rds().cancel((b.ip(), 4001)).unwrap();
        if number % 128 == 0 {
            a.daemon.crash();
        }
    }
    let pools = a.daemon.status().pools;
    assert!(pools.iter().all(|pool| pool.used_bytes < 1 << 20), "{pools:?}");

    cluster.network.reconnect(&b.host);
    for number in 0..KEPT {
        assert_eq!(*kept.rds().recv_in_place().unwrap(), number.to_be_bytes());
    }
    cancelled.rds().set_read_timeout(Some(Duration::from_millis(1))).unwrap();
    assert_eq!(cancelled.rds().recv(&mut []).unwrap_err().errno(), libc::ETIMEDOUT);
}

#[test]
fn sockets_of_one_address_reach_each_other_while_it_is_away() {
    let cluster = Cluster::start(Daemon::builder());
    let [a] = &cluster.members;
    let (sender, receiver) = (a.bind(0), a.bind(4000));
    a.host.sh(&format!("ip addr del {}/24 dev eth0", a.ip()));
    wait_until("the address to go", || {
        a.daemon.status().addresses.iter().all(|s| s.address != a.ip())
    });
    sender.rds().send_to(b"here", (a.ip(), 4000)).unwrap();
    assert_eq!(*receiver.rds().recv_in_place().unwrap(), *b"here");
}

#[test]
fn a_pinger_that_never_reads_holds_up_no_link() {
    let cluster =
        Cluster::start(Daemon::builder().config("[limits]\noverflow_bytes_per_user = \"24 MiB\""));
    let [a, b] = &cluster.members;
    for target in [a.ip(), b.ip()] {
        let pinger = a.bind(0);
        (0..1_000_000).for_each(|_| _ = pinger.rds().send_to(&[], (target, 0)).unwrap());
        pinger.rds().flush().unwrap();
        a.ping(b);
    }
    assert_eq!(a.daemon.counter("quota_hits"), 0);
}

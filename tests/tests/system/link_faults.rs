//! Faults of TCP links between daemons.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use rds_tests::traffic::{Sizes, Stream};
use rds_tests::{Cluster, Daemon, Load, Member, scale, wait_until};

use crate::support::{bystander, is_up, random, random_pause};

/// Aborts the connections from one member to another, and says whether there were any.
fn reset_link(from: &Member, to: &Member) -> bool {
    !from.host.sh(&format!("ss -HKtn state established dst {}", to.ip())).is_empty()
}

#[track_caller]
fn assert_link_never_failed(member: &Member, peer: &Member) {
    let session = member.daemon.session(peer.ip()).expect("a session");
    assert_eq!(session.counters["link_errors"], 0, "{session:#?}");
}

fn survives_resets(workers: usize, resets: u64) {
    let cluster = Cluster::start(Daemon::builder().workers(workers));
    let [a, b, c] = &cluster.members;
    let (load, other_peer) = (Load::start(a, b, Duration::ZERO), bystander(a, c));
    let mut random = random();
    for _ in 0..resets {
        load.wait_for_progress();
        random_pause(&mut random, Duration::from_millis(10));
        let (from, to) = if random.bool() { (a, b) } else { (b, a) };
        assert!(reset_link(from, to), "`ss -K` found no link to abort");
    }
    let totals = load.finish();
    other_peer.finish();
    assert!(a.daemon.counter("links_established") > resets);
    assert_link_never_failed(a, c);
    println!("{resets} link resets with {workers} worker(s): {totals}");
}

#[test]
fn resets_with_one_worker() {
    survives_resets(1, scale(25, 500));
}

#[test]
fn resets_with_three_workers() {
    survives_resets(3, scale(25, 500));
}

#[test]
fn partition() {
    let outage = Duration::from_secs(scale(8, 60));
    let cluster = Cluster::start(Daemon::builder());
    let [a, b, c] = &cluster.members;
    let (load, other_peer) = (Load::start(a, b, outage), bystander(a, c));
    load.wait_for_progress();

    cluster.network.cut_off(&b.host);
    let cut_at = Instant::now();
    wait_until("both ends to notice", || !is_up(&a.daemon, b.ip()) && !is_up(&b.daemon, a.ip()));
    assert!(a.daemon.session(b.ip()).unwrap().last_error.is_some());
    thread::sleep(outage.saturating_sub(cut_at.elapsed()));
    other_peer.wait_for_progress();
    cluster.network.reconnect(&b.host);

    load.wait_for_progress();
    println!("a partition of {outage:?}: {}", load.finish());
    other_peer.finish();
    assert_link_never_failed(a, c);
}

#[test]
fn both_ends_dial_at_once() {
    let mut cluster = Cluster::<2>::start(Daemon::builder());
    for _ in 0..scale(20, 200) {
        let [a, b] = &cluster.members;
        let together = Barrier::new(2);
        thread::scope(|scope| {
            for (member, peer) in [(a, b), (b, a)] {
                let (local, remote, together) = ((member.ip(), 4000), (peer.ip(), 4000), &together);
                let socket = member.bind(4000);
                scope.spawn(move || {
                    together.wait();
                    Stream::new(Sizes::UpTo(4096), local, remote).send(&socket, 0..20);
                    Stream::new(Sizes::UpTo(4096), remote, local).receive(&socket, 0..20);
                });
            }
        });
        wait_until("one link", || a.host.sh("ss -Htn state established").lines().count() == 1);
        cluster.members.iter_mut().for_each(|member| member.daemon.process.kill());
        cluster.members.iter_mut().for_each(|member| member.daemon.restart_from_nothing());
    }
}

/// A stopped daemon's kernel still answers TCP, so only heartbeats can tell.
#[test]
fn heartbeats_tell_a_hung_peer_from_an_idle_one() {
    let cluster = Cluster::start(Daemon::builder());
    let [a, hung, idle] = &cluster.members;
    a.ping(idle);
    a.ping(hung);

    hung.daemon.process.signal(Signal::SIGSTOP);
    wait_until("the hung peer to be given up", || !is_up(&a.daemon, hung.ip()));
    // The idle link has now been without messages for well over the time-out.
    thread::sleep(Duration::from_secs(2));
    assert_link_never_failed(a, idle);
    assert_link_never_failed(idle, a);

    hung.daemon.process.signal(Signal::SIGCONT);
    a.ping(hung);
}

#[test]
fn a_peer_restarts_from_nothing() {
    let mut cluster = Cluster::<2>::start(Daemon::builder());
    for (restarting, first) in [(0, 0), (0, 1), (1, 0), (1, 1)].repeat(scale(1, 10)) {
        // The survivor's numbers get well ahead of those that the other will start from.
        let [a, b] = &cluster.members;
        let load = Load::start(a, b, Duration::ZERO);
        load.wait_for_progress();
        load.finish();
        wait_until("all to be acknowledged", || {
            let mut sessions =
                [a, b].into_iter().flat_map(|member| member.daemon.status().sessions);
            sessions.all(|session| session.unacknowledged_messages == 0)
        });
        cluster.members[restarting].daemon.restart_from_nothing();

        let (one, other) = (&cluster.members[first], &cluster.members[1 - first]);
        let (one_socket, other_socket) = (one.bind(4000), other.bind(4000));
        let there = Stream::new(Sizes::UpTo(4096), (one.ip(), 4000), (other.ip(), 4000));
        let back = Stream::new(Sizes::UpTo(4096), (other.ip(), 4000), (one.ip(), 4000));
        there.send(&one_socket, 0..1);
        there.receive(&other_socket, 0..1);

        // These need a resend, which an ack from before the restart would have made impossible.
        cluster.network.cut_off(&one.host);
        there.send(&one_socket, 1..20);
        back.send(&other_socket, 0..20);
        assert!(reset_link(one, other) && reset_link(other, one));
        cluster.network.reconnect(&one.host);
        there.receive(&other_socket, 1..20);
        back.receive(&one_socket, 0..20);
        one.ping(other);
        [one_socket, other_socket].iter().for_each(|socket| socket.assert_empty());
    }
}

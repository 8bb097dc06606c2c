//! Stopped receivers, dead peers and killed clients.

use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use rds_tests::traffic::{LARGEST_BYTES, Sizes, Stream};
use rds_tests::{Cluster, Daemon, Member, PATIENCE, errno, scale, wait_until};

use crate::support::{ABSENT, MIB, bystander, random, random_pause};

#[track_caller]
fn assert_small(member: &Member, when: &str) {
    let peak = member.daemon.usage().peak_resident_bytes;
    println!("{when}: the daemon's peak is {:.1} MiB", peak as f64 / MIB as f64);
    assert!(peak < 128 * MIB);
}

#[test]
fn a_stopped_receiver_keeps_its_socket_and_loses_nothing() {
    let stop = Duration::from_secs(scale(2, 60));
    let cluster = Cluster::start(Daemon::builder());
    let [a, b] = &cluster.members;
    let others = bystander(a, b);
    // One is fed over the link, with large messages, and one from its own host, with tiny ones.
    let mut pairs =
        [(a, 6000, "mixed", 3000), (b, 6002, "8", 1_000_000)].map(|(from, port, size, count)| {
            let (source, target) =
                (format!("{}:{port}", from.ip()), format!("{}:{}", b.ip(), port + 1));
            let receiver =
                b.daemon.test_client(&[], &format!("receive {target} {source} {size} {count}"));
            receiver.signal(Signal::SIGSTOP);
            (
                from.daemon.test_client(&[], &format!("send {source} {target} {size} {count}")),
                receiver,
            )
        });

    let congested = || b.daemon.status().sockets.iter().filter(|socket| socket.congested).count();
    wait_until("both ports to be congested", || congested() == 2);
    thread::sleep(stop);
    others.wait_for_progress();
    assert_eq!(congested(), 2);
    for (sender, receiver) in &mut pairs {
        assert_eq!(sender.ended(), None, "a sender must wait");
        receiver.signal(Signal::SIGCONT);
        assert!(sender.wait().success() && receiver.wait().success());
    }
    others.finish();
    [a, b]
        .iter()
        .for_each(|member| assert_small(member, &format!("receivers stopped for {stop:?}")));
}

#[test]
fn sends_to_a_dead_peer_wait_within_bounds_and_then_arrive() {
    let outage = Duration::from_secs(scale(1, 60));
    let cluster = Cluster::start(Daemon::builder());
    let [a, b, dead] = &cluster.members;
    let others = bystander(a, b);
    cluster.network.cut_off(&dead.host);

    // Empty messages cost nothing against the send buffer, yet they too must come to an end.
    let piles = [(6000, Sizes::Mixed), (6001, Sizes::Fixed(0))].map(|(port, sizes)| {
        let (sender, receiver) = (a.bind(port), dead.bind(port));
        let stream = Stream::new(sizes, (a.ip(), port), (dead.ip(), port));
        sender.set_timeouts(Duration::from_secs(1));
        let (accepted, error) = stream.send_until_refused(&sender, 0);
        assert_eq!(errno(&error), Some(libc::ETIMEDOUT), "{error}");
        sender.set_timeouts(PATIENCE);
        (stream, sender, receiver, accepted)
    });
    thread::sleep(outage);
    others.wait_for_progress();
    assert_small(a, &format!("sends to a peer dead for {outage:?}"));

    cluster.network.reconnect(&dead.host);
    for (stream, sender, receiver, accepted) in piles {
        stream.receive(&receiver, 0..accepted);
        sender.rds().flush().unwrap();
        receiver.assert_empty();
    }
    others.finish();
}

#[test]
fn sends_and_cancels_to_a_dead_peer_leave_nothing_behind() {
    let outage = Duration::from_secs(scale(1, 60));
    let cluster = Cluster::start(Daemon::builder());
    let [a, b] = &cluster.members;
    let others = bystander(a, b);
    let socket = a.bind(6000);
    // This one stays at the head of the log all along.
    let pinning = a.bind(6001);
    pinning.send_to(b"kept", (ABSENT, 9).into()).unwrap();

    let (start, mut cancelled_bytes) = (Instant::now(), 0);
    while start.elapsed() < outage || cancelled_bytes < 300 * MIB {
        for _ in 0..16 {
            cancelled_bytes += socket.send_to(&[0; 60_000], (ABSENT, 9).into()).unwrap() as u64;
        }
        socket.rds().cancel((ABSENT, 9)).unwrap();
        thread::sleep(Duration::from_millis(1));
    }
    socket.rds().flush().expect("nothing is left to wait for");
    let session = a.daemon.session(ABSENT).unwrap();
    assert_eq!(session.queued_messages + session.unacknowledged_messages, 1);
    others.finish();
    assert_small(a, &format!("{} MiB sent to a dead peer and cancelled", cancelled_bytes / MIB));
}

#[test]
fn clients_killed_in_mid_send_leave_nothing_behind() {
    let kills = scale(60, 1000);
    let cluster = Cluster::start(Daemon::builder().supervised());
    let [a, b] = &cluster.members;
    let others = bystander(a, b);
    let receivers = [a, b].map(|member| member.bind(6001));
    let mut random = random();
    let mut buffer = vec![0; LARGEST_BYTES];
    let mut kill_one = |turn: usize| {
        let (target, receiver) = ([a, b][turn % 2].ip(), &receivers[turn % 2]);
        let stream = Stream::new(Sizes::Mixed, (a.ip(), 6000), (target, 6001));
        let mut client =
            a.daemon.test_client(&[], &format!("send {}:6000 {target}:6001 mixed", a.ip()));
        let mut next = random.u64(..30);
        stream.receive(receiver, 0..next);
        random_pause(&mut random, Duration::from_micros(300));
        client.0.kill().unwrap();
        client.0.wait().unwrap();

        // The port is free at once, and what the dead client sent is whole and comes first.
        let successor = a.bind(6000);
        thread::scope(|scope| {
            scope.spawn(|| successor.send_to(b"the successor", (target, 6001).into()).unwrap());
            loop {
                let (length, _) = receiver.recv_from(&mut buffer).unwrap();
                if &buffer[..length] == b"the successor" {
                    break;
                }
                stream.check(next, &buffer[..length]);
                next += 1;
            }
        });
    };
    let settled = || {
        wait_until("the sockets to be retired", || a.daemon.status().sockets.len() == 2);
        (a.daemon.usage(), rds_tests::Usage::of(a.daemon.process.pid()))
    };

    (0..10).for_each(&mut kill_one);
    let (daemon_before, store_before) = settled();
    (0..kills).for_each(&mut kill_one);
    wait_until("descriptors to be closed", || {
        let (daemon, store) = settled();
        daemon.descriptors <= daemon_before.descriptors
            && store.descriptors <= store_before.descriptors
    });
    let (daemon, _) = settled();
    println!(
        "{kills} clients killed: descriptors {} to {}, resident MiB {} to {}",
        daemon_before.descriptors,
        daemon.descriptors,
        daemon_before.resident_bytes / MIB,
        daemon.resident_bytes / MIB
    );
    // The receiver's ring and the pool's spare blocks come and go.
    assert!(daemon.resident_bytes < daemon_before.resident_bytes + 16 * MIB);
    others.finish();
}

#[test]
fn a_closed_sockets_messages_linger_for_a_bounded_time() {
    let cluster = Cluster::start(Daemon::builder().config("[timeouts]\nlinger = \"500ms\"\n"));
    let [a] = &cluster.members;
    a.bind(6000).send_to(b"parting", (ABSENT, 9).into()).unwrap();
    wait_until("the message to be given up", || a.daemon.counter("messages_cancelled") == 1);
    assert!(a.daemon.session(ABSENT).is_none_or(|session| session.queued_messages == 0));
}

//! A flood onto a stopped reader holds up nobody else, and all of it arrives in the end.

use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use rds_tests::incast::{Flood, Incast};
use rds_tests::traffic::{Exchange, Inbox, LARGEST_BYTES, Plan, Sizes, Stream};
use rds_tests::{Cluster, Daemon, Endpoint, as_user, checks, errno, scale, wait_until};

use crate::support::{ABSENT, MIB, NOBODY};

fn start(settings: &str, flood: Flood) -> Incast {
    Incast::start([0; 2].map(|_| Daemon::builder().supervised()), settings, flood)
}

/// Each of these messages is behind all of its sender's flood, in the same socket and link.
#[track_caller]
fn senders_reach_another_port(incast: &Incast) {
    let other = incast.receiving.bind(0);
    for (socket, stream) in &incast.senders {
        socket.send_to(b"elsewhere", other.rds().local_addr().unwrap()).expect("another port");
        let arrival = other.recv_from(&mut [0; 16]).expect("the message for another port");
        assert_eq!(arrival, (9, stream.source()));
    }
}

/// Every link answers, and the flood's user and another exchange messages of all sizes on two.
#[track_caller]
fn other_sockets_go_on(incast: &Incast) {
    let Incast { sending, receiving, peers, .. } = incast;
    let (near, far) = (sending.daemon.stack(), receiving.daemon.stack());
    peers.iter().for_each(|&peer| checks::ping(&near, peer, receiving.ip()));
    for (uid, &peer) in [0, NOBODY].into_iter().zip(peers) {
        let start = || Exchange::start((&near, peer), (&far, receiving.ip()), Plan::mixed(1, 30));
        assert_eq!(as_user(uid, 0, start).finish().messages, 60);
    }
}

#[track_caller]
fn assert_held_within_limits(incast: &Incast) {
    let (sending, receiving) = (&incast.sending.daemon, &incast.receiving.daemon);
    wait_until("a hold", || {
        receiving.counter("holds_sent") > 0 && sending.counter("messages_parked") > 0
    });
    incast.assert_within_limits();
    assert!(incast.senders[0].0.rds().is_congested(incast.target()).unwrap());
}

#[track_caller]
fn assert_no_link_failed(incast: &Incast) {
    for daemon in [&incast.sending.daemon, &incast.receiving.daemon] {
        assert_eq!(daemon.counter("link_errors"), 0, "{}", daemon.log());
    }
}

fn is_flushed(socket: &Endpoint) -> bool {
    socket.set_nonblocking(true);
    let outcome = socket.rds().flush().map_err(|error| error.errno());
    socket.set_nonblocking(false);
    assert!(matches!(outcome, Ok(()) | Err(libc::EAGAIN)), "{outcome:?}");
    outcome.is_ok()
}

fn holds_up_nobody(flood: Flood) {
    let mut incast = start("timeouts.linger = '200ms'", flood);
    senders_reach_another_port(&incast);
    other_sockets_go_on(&incast);
    assert_held_within_limits(&incast);

    // Every second sender that still waits for acks is closed.
    let mut waiting = 0;
    incast.senders.retain(|(socket, _)| {
        is_flushed(socket) || {
            waiting += 1;
            waiting % 2 == 0
        }
    });
    assert!(waiting >= 2, "a flush does not wait for parked messages");
    // This one is closed later, so its end shows that their linger time has passed too.
    incast.sending.bind(0).send_to(b"given up", (ABSENT, 9).into()).unwrap();
    wait_until("the linger time", || incast.sending.daemon.counter("messages_cancelled") > 0);
    // The time runs again once they are released, and a busy machine takes longer than that to carry
    // them.
    let configuration = fs::read_to_string(incast.sending.daemon.config_path()).unwrap();
    incast.sending.daemon.reload(&configuration.replace("200ms", "10min"));

    incast.finish();
    assert_eq!(incast.sending.daemon.counter("messages_cancelled"), 1);
    assert_no_link_failed(&incast);
}

#[test]
fn small_messages_hold_up_nobody() {
    holds_up_nobody(Flood::small());
}

#[test]
fn large_messages_hold_up_nobody() {
    holds_up_nobody(Flood::large());
}

#[test]
fn a_thousand_senders_from_a_hundred_peers_hold_up_nobody() {
    holds_up_nobody(Flood::crowd());
}

/// What cannot be parked waits in the senders' rings.
#[test]
fn a_flood_beyond_the_send_budget_leaves_room_for_other_sockets() {
    let mut incast = start("", Flood { send_limit_bytes: scale(16, 96) * MIB, ..Flood::large() });
    other_sockets_go_on(&incast);
    assert_held_within_limits(&incast);
    incast.finish();
    assert_no_link_failed(&incast);
}

fn survives_kills(flood: Flood) {
    let mut incast = start("timeouts.linger = '10min'", flood);
    senders_reach_another_port(&incast);
    incast.senders.truncate(incast.senders.len() / 2);
    for member in [&incast.sending, &incast.receiving] {
        member.daemon.crash();
        senders_reach_another_port(&incast);
        incast.assert_within_limits();
    }
    // These kills land among releases and new holds.
    for member in [&incast.sending, &incast.receiving] {
        incast.reader.receive(flood.total() / 3);
        member.daemon.crash();
    }
    incast.finish();
}

#[test]
fn small_messages_survive_a_kill_of_either_daemon() {
    survives_kills(Flood::small());
}

#[test]
fn large_messages_survive_a_kill_of_either_daemon() {
    survives_kills(Flood::large());
}

/// The backend's answers share the link with the requests that wait for the server.
#[test]
fn a_flooded_server_can_ask_a_backend_on_the_senders_host() {
    let mut incast = start("", Flood { peers: 1, senders: scale(50, 400), ..Flood::small() });
    let address = (incast.peers[0], 5000).into();
    let (backend, asker) = (incast.sending.daemon.stack().bind(address), incast.receiving.bind(0));
    for _ in 0..200 {
        incast.reader.receive(1);
        asker.send_to(b"?", address).unwrap();
        let (_, source) = backend.recv_from(&mut [0]).expect("the question");
        backend.send_to(b"!", source).expect("answering");
        assert_eq!(asker.recv_from(&mut [0]).expect("the answer"), (1, address));
    }
    incast.finish();
    assert_no_link_failed(&incast);
}

#[test]
fn senders_on_the_readers_host_wait_without_an_error() {
    let cluster = Cluster::start(Daemon::builder().config("limits.overflow_bytes_per_user = '2M'"));
    let [a] = &cluster.members;
    let target = (a.ip(), 6000).into();
    let stream = |port| Stream::new(Sizes::Fixed(LARGEST_BYTES), (a.ip(), port), target);
    let senders: Vec<_> = (7000..7012).map(|port| (a.bind(port), stream(port))).collect();
    let mut reader = Inbox::new(a.bind(6000), senders.iter().map(|(_, stream)| *stream));
    a.daemon.while_stopped(|| senders.iter().for_each(|(socket, it)| it.send(socket, 0..1)));
    wait_until("the overflow to fill", || a.daemon.pool_bytes("overflow") > 0);

    thread::scope(|scope| {
        for (socket, _) in &senders {
            scope.spawn(|| {
                // That is longer than a limit may hold a ring up before it throttles it.
                socket.set_timeouts(Duration::from_millis(1500));
                let error = socket.send_to(b"x", target).unwrap_err();
                assert_eq!(errno(&error), Some(libc::ETIMEDOUT), "{error}");
            });
        }
    });
    a.ping(a);
    reader.receive(12);
    reader.socket.assert_empty();
}

/// How often a thread of this process has gone to sleep.
fn sleeps(thread: i32) -> u64 {
    let status = fs::read_to_string(format!("/proc/self/task/{thread}/status")).unwrap();
    let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
    count.unwrap().trim().parse().unwrap()
}

#[test]
fn blocked_senders_sleep_through_the_reliefs_of_another_port() {
    const RELIEFS: u64 = 100;
    let blocked = scale(20, 300);
    let cluster = Cluster::start(Daemon::builder());
    let [a, b] = &cluster.members;
    let (sender, mut buffer) = (a.bind(0), [0; 16 << 10]);
    let [stopped, busy] = [6000, 6001].map(|port| b.bind(port));
    let is_congested = |port| sender.rds().is_congested((b.ip(), port)).unwrap();
    let congest = |receiver: &Endpoint, port| {
        receiver.set_receive_buffer(8 << 10);
        sender.send_to(&[0; 16 << 10], (b.ip(), port).into()).unwrap();
        wait_until("congestion", || is_congested(port));
    };
    congest(&stopped, 6000);

    let (woken, elapsed) = thread::scope(|scope| {
        let (announce, announced) = mpsc::channel();
        for _ in 0..blocked {
            let (socket, announce) = (a.bind(0), announce.clone());
            checks::ping_from(&socket, b.ip());
            scope.spawn(move || {
                announce.send(rustix::thread::gettid().as_raw_nonzero().get()).unwrap();
                socket.send_to(b"x", (b.ip(), 6000).into()).unwrap();
            });
        }
        let threads: Vec<_> = announced.iter().take(blocked).collect();
        wait_until("the senders to sleep", || threads.iter().all(|&thread| sleeps(thread) > 0));
        let total = || threads.iter().map(|&thread| sleeps(thread)).sum::<u64>();

        let (start, before) = (Instant::now(), total());
        for _ in 0..RELIEFS {
            congest(&busy, 6001);
            busy.recv_from(&mut buffer).unwrap();
            wait_until("the relief", || !is_congested(6001));
        }
        let counted = ((total() - before) / blocked as u64, start.elapsed());
        (0..=blocked).for_each(|_| _ = stopped.recv_from(&mut buffer).unwrap());
        counted
    });
    // A sleeper also wakes by itself, about six times a second, to look for a hang-up.
    let allowed = elapsed.as_millis() as u64 / 150 + RELIEFS / 10;
    assert!(woken <= allowed, "each woke {woken} times for {RELIEFS} reliefs in {elapsed:.1?}");
}

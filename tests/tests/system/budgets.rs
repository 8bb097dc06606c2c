//! Dead peers and closed sockets leave the budgets to live ones, and a refusal ends in a wake-up.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use rds_client::{Handle, Mode, Submission};
use rds_proto::client::{Direction, Extent, Notify, TICKETS, Transfer};
use rds_tests::traffic::{Inbox, LARGEST_BYTES, Plan, Sizes, Stream};
use rds_tests::{
    Cluster, Daemon, Endpoint, Member, PATIENCE, Readiness, checks, scale, wait_for, wait_until,
};
use rustix::event::PollFlags;

use crate::support::{ABSENT, is_up};

fn start<const N: usize>(settings: &str) -> Cluster<N> {
    Cluster::start(Daemon::builder().config(settings))
}

/// Routes many addresses to `gateway`, which forwards nothing, so that dials get no answer at all.
fn silent_hosts(member: &Member, gateway: &Member) -> impl Iterator<Item = SocketAddr> + use<> {
    member.host.sh(&format!("ip route add 198.19.0.0/16 via {}", gateway.ip()));
    (0..=255)
        .flat_map(|high| (1..=250).map(move |low| (Ipv4Addr::new(198, 19, high, low), 9).into()))
}

#[track_caller]
fn carries_all_sizes(one: &Member, other: &Member) {
    assert_eq!(one.exchange(other, Plan::mixed(2, 20)).finish().messages, 80);
}

/// The daemon learns of a close a little after the program has made it.
#[track_caller]
fn open_in_time(member: &Member) -> Endpoint {
    let address = (member.ip(), 0).into();
    wait_for("a closed socket's place", || member.daemon.stack().try_bind(address).ok())
}

fn queued_messages(member: &Member) -> u64 {
    member.daemon.status().sessions.iter().map(|session| session.queued_messages).sum()
}

#[test]
fn a_byte_for_each_of_many_dead_peers_takes_little() {
    let (hosts, settings) = scale((100, "limits.send_bytes_per_user = '4M'"), (1600, ""));
    let cluster = start(settings);
    let [a, b] = &cluster.members;
    let socket = a.bind(0);
    silent_hosts(a, b).take(hosts).for_each(|host| _ = socket.send_to(b"x", host).unwrap());
    carries_all_sizes(a, b);
    checks::ping_from(&socket, b.ip());
    assert_eq!(queued_messages(a), hosts as u64);
}

fn dead_peers_leave_room(limit: &str, bytes: usize, hosts: usize) {
    let cluster = start(&format!("timeouts.linger = '1h'\nlimits.{limit}"));
    let [a, b, c] = &cluster.members;
    let message = vec![0; bytes];
    let send = |host| {
        let socket = a.bind(0);
        socket.send_to(&message, host).unwrap();
        socket
    };
    let sockets: Vec<_> = silent_hosts(a, b).take(hosts).map(send).collect();
    wait_until("the dead peers' share to run out", || a.daemon.counter("quota_hits") > 0);
    // Neither live peer has a link when its first message is sent.
    carries_all_sizes(a, b);
    drop(sockets);
    carries_all_sizes(a, c);
    assert_eq!(a.daemon.counter("messages_cancelled"), 0);
}

#[test]
fn small_messages_for_dead_peers_leave_room_for_live_ones() {
    dead_peers_leave_room("send_bytes_per_user = '256K'", 1, 80);
}

#[test]
fn large_messages_for_dead_peers_leave_room_for_live_ones() {
    let (limit, hosts) = scale(("send_bytes_per_user = '8M'", 12), ("send_bytes = '1G'", 120));
    dead_peers_leave_room(limit, LARGEST_BYTES, hosts);
}

#[test]
fn dead_peers_leave_room_in_the_daemons_budget_too() {
    dead_peers_leave_room("send_bytes = '2M'", 60_000, 50);
}

#[test]
fn dead_peers_leave_sessions_for_live_ones() {
    for (key, limit, dead) in [("sessions_per_user", 30, 30), ("sessions", 64, 60)] {
        let cluster = start(&format!("limits.{key} = {limit}"));
        let [a, b, c] = &cluster.members;
        let (prober, mut hosts) = (a.bind(0), silent_hosts(a, b));
        hosts.by_ref().take(dead).for_each(|host| _ = prober.send_to(b"x", host).unwrap());
        send_until_limited(&prober, hosts.next().unwrap(), key);

        // A send that does not block is woken once the peer has answered.
        let (socket, receiver, target) = (a.bind(0), b.bind(6000), (b.ip(), 6000).into());
        let readiness = Readiness::of(socket.rds());
        socket.set_nonblocking(true);
        if socket.send_to(b"x", target).is_err() {
            readiness.wait_for(PollFlags::IN);
            socket.send_to(b"x", target).expect("a send after the wake-up");
        }
        assert_eq!(receiver.recv_from(&mut [0; 8]).unwrap().0, 1);
        // One that blocks waits for the answer.
        checks::ping_from(&prober, c.ip());
        assert_eq!(queued_messages(a), dead as u64);
    }
}

#[test]
fn a_send_waits_for_its_own_peer_although_another_answers() {
    let cluster = start("limits.sessions_per_user = 4");
    let [a, b] = &cluster.members;
    let (prober, mut hosts) = (a.bind(0), silent_hosts(a, b));
    hosts.by_ref().take(4).for_each(|host| _ = prober.send_to(b"x", host).unwrap());
    let (other, silent) = (a.bind(0), hosts.next().unwrap());
    thread::scope(|scope| {
        let sender = scope.spawn(|| {
            let start = Instant::now();
            assert_eq!(send_until_limited(&prober, silent, "limits.sessions_per_user"), 0);
            start.elapsed()
        });
        wait_until("the send to be refused", || a.daemon.counter("quota_hits") > 0);
        checks::ping_from(&other, b.ip());
        assert!(sender.join().unwrap() >= Duration::from_secs(1));
    });
}

#[test]
fn a_limit_on_a_users_sessions_still_bounds_live_peers() {
    let cluster = start("limits.sessions_per_user = 1");
    let [a, b, c] = &cluster.members;
    let socket = a.bind(0);
    checks::ping_from(&socket, b.ip());
    assert_eq!(send_until_limited(&socket, (c.ip(), 9).into(), "limits.sessions_per_user"), 0);
    assert_eq!(a.daemon.status().sessions.len(), 1);
}

#[test]
fn closed_sockets_give_way_at_a_limit_on_sockets() {
    for limit in ["sockets", "sockets_per_user"] {
        let cluster = start(&format!(
            "timeouts.linger = '1h'\nlimits.send_bytes_per_user = '1M'\nlimits.{limit} = 8"
        ));
        let [a, b] = &cluster.members;
        let open = || open_in_time(a);
        // The first few reach the log, and the rest stay in their rings.
        (0..30).for_each(|_| _ = open().send_to(&[0; 200_000], (ABSENT, 9).into()).unwrap());
        let sockets: Vec<_> = (0..8).map(|_| open()).collect();
        sockets.iter().for_each(|socket| checks::ping_from(socket, b.ip()));
        wait_until("each message to be queued or counted", || {
            queued_messages(a) + a.daemon.counter("messages_cancelled") == 30
        });
    }
}

fn start_with_300_descriptors<const N: usize>() -> Cluster<N> {
    let daemon = Daemon::builder().through(&["prlimit", "--nofile=300:300"]);
    // A dial to a dead peer then never ends by itself.
    Cluster::start(daemon.config("timeouts.connect = '1h'\ntimeouts.linger = '1h'"))
}

#[test]
fn dials_to_dead_peers_leave_descriptors_for_live_ones() {
    let cluster = start_with_300_descriptors();
    let [lower, a, higher, caller] = &cluster.members;
    let socket = a.bind(0);
    silent_hosts(a, lower).take(400).for_each(|host| _ = socket.send_to(b"x", host).unwrap());
    wait_until("the messages to be queued", || queued_messages(a) == 400);
    let sockets: Vec<_> = (0..20).map(|_| a.bind(0)).collect();
    for peer in [lower, higher] {
        sockets.iter().for_each(|socket| checks::ping_from(socket, peer.ip()));
    }
    caller.ping(a);
}

#[test]
fn closed_sockets_leave_descriptors_for_open_ones() {
    let cluster = start_with_300_descriptors();
    let [a, b] = &cluster.members;
    (0..400).for_each(|_| _ = open_in_time(a).send_to(b"x", (ABSENT, 9).into()).unwrap());
    let sockets: Vec<_> = (0..20).map(|_| open_in_time(a)).collect();
    sockets.iter().for_each(|socket| checks::ping_from(socket, b.ip()));
}

/// The TCP connections that a host has tried to make.
fn dials(member: &Member) -> u64 {
    member.host.sh("awk '/^Tcp: [0-9]/ {print $6}' /proc/net/snmp").trim().parse().unwrap()
}

#[test]
fn a_session_with_nothing_to_send_stops_redialling() {
    let Cluster { members: [lower, gone, higher], network: _network } =
        start("timeouts.idle_session = '500ms'\ntimeouts.redial = '10ms'");
    let survivors = [&lower, &higher];
    survivors.iter().for_each(|member| carries_all_sizes(member, &gone));
    // An ack may still be on its way, and a message that lacks one is something to send.
    survivors.iter().for_each(|member| member.daemon.wait_for_unacknowledged(gone.ip(), 0));
    let Member { daemon, host } = gone;
    drop(daemon);
    for member in survivors {
        wait_until("the session to be forgotten", || member.daemon.status().sessions.is_empty());
    }
    let before = survivors.map(dials);
    thread::sleep(Duration::from_millis(200));
    assert_eq!(survivors.map(dials), before);

    let returned = Member::start(host, Daemon::builder());
    survivors.iter().for_each(|member| member.ping(&returned));
    assert!(dials(&lower) > before[0], "dials are not being counted");
}

#[test]
fn a_session_that_only_received_is_forgotten_and_still_repeats_nothing() {
    let cluster = start("timeouts.idle_session = '200ms'\ntimeouts.redial = '50ms'");
    let [a, b] = &cluster.members;
    let (sender, receiver) = (a.bind(4000), b.bind(4000));
    let stream = Stream::new(Sizes::Fixed(100), (a.ip(), 4000), (b.ip(), 4000));
    stream.send(&sender, 0..1);
    sender.rds().flush().unwrap();
    // These arrive, but their ack does not.
    b.daemon.while_stopped(|| {
        stream.send(&sender, 1..10);
        a.daemon.wait_for_unacknowledged(b.ip(), 9);
        cluster.network.cut_off(&a.host);
    });
    stream.receive(&receiver, 0..10);
    a.daemon.reset(b.ip());
    b.daemon.reset(a.ip());
    wait_until("the session to be forgotten", || b.daemon.session(a.ip()).is_none());
    assert!(!is_up(&a.daemon, b.ip()));

    cluster.network.reconnect(&a.host);
    stream.send(&sender, 10..20);
    stream.receive(&receiver, 10..20);
    sender.rds().flush().unwrap();
    receiver.assert_empty();
}

/// A round of turns takes the link longer than a ring may wait before it is throttled.
#[test]
fn blocking_senders_take_turns_on_a_slow_link() {
    const SENDERS: u16 = 16;
    let rounds = scale(2, 10);
    let cluster = start("limits.send_bytes_per_user = '1M'\ntimeouts.peer = '1min'");
    let [a, b] = &cluster.members;
    a.ping(b);
    a.host.sh("tc qdisc add dev eth0 root tbf rate 24mbit burst 64k latency 50ms");
    let stream = |port| Stream::new(Sizes::Fixed(256 << 10), (a.ip(), port), (b.ip(), 6000));
    let ports = 7000..7000 + SENDERS;
    let mut reader = Inbox::new(b.bind(6000), ports.clone().map(stream));
    // A fair share, with plenty of slack for those that started first.
    let most = 2 * u64::from(SENDERS) * (rounds + 1);

    let stopping = AtomicBool::new(false);
    thread::scope(|scope| {
        let send = |port| {
            let (socket, stream, stopping) = (a.bind(port), stream(port), &stopping);
            scope.spawn(move || {
                let indices = (0..most).take_while(|_| !stopping.load(Relaxed));
                let sent = indices.map(|index| stream.send(&socket, index..index + 1)).count();
                socket.rds().flush().unwrap();
                sent as u64
            })
        };
        let senders: Vec<_> = ports.map(send).collect();
        let mut received = 0;
        while received < most && reader.counts().any(|count| count < rounds) {
            reader.receive(1);
            received += 1;
        }
        let counts: Vec<_> = reader.counts().collect();

        stopping.store(true, Relaxed);
        a.host.sh("tc qdisc del dev eth0 root");
        reader.socket.set_nonblocking(true);
        wait_until("the senders to end", || {
            while reader.socket.rds().peek(&mut []).is_ok() {
                reader.receive(1);
            }
            senders.iter().all(|sender| sender.is_finished())
        });
        let sent: u64 = senders.into_iter().map(|sender| sender.join().unwrap()).sum();
        reader.receive(sent - reader.counts().sum::<u64>());
        assert!(counts.iter().all(|&count| count >= rounds), "unfair shares: {counts:?}");
    });
    reader.socket.assert_empty();
    assert_eq!(a.daemon.counter("link_errors"), 0);
}

/// Sends single bytes until the limit called `key` refuses one. Gives how many were accepted.
#[track_caller]
fn send_until_limited(socket: &Endpoint, target: SocketAddr, key: &str) -> usize {
    let mut accepted = 0;
    let error = wait_for("a refusal", || {
        socket.rds().send_to(b"x", target).inspect(|_| accepted += 1).err()
    });
    assert!(error.errno() == libc::ENOBUFS && error.to_string().contains(key), "{error:?}");
    accepted
}

fn a_throttled_socket_is_woken(ease: impl FnOnce(&Cluster<2>, &Endpoint)) {
    const KEY: &str = "limits.send_bytes_per_user";
    let cluster = start(&format!("{KEY} = '1M'\ntimeouts.redial = '50ms'"));
    let [a, dead] = &cluster.members;
    cluster.network.cut_off(&dead.host);
    let (hog, socket, receiver) = (a.bind(0), a.bind(0), dead.bind(6000));
    let target = (dead.ip(), 6000).into();
    hog.send_to(&vec![0; 600_000], (dead.ip(), 9).into()).unwrap();
    wait_until("the budget to be taken", || queued_messages(a) == 1);
    socket.send_to(&vec![0; 600_000], target).unwrap();

    let readiness = Readiness::of(socket.rds());
    socket.set_nonblocking(true);
    let accepted = send_until_limited(&socket, target, KEY);
    readiness.forget_edges();
    for _ in 0..20 {
        assert_eq!(readiness.level(), PollFlags::empty(), "an event loop would spin");
        assert_eq!(send_until_limited(&socket, target, KEY), 0);
        // Gives the daemon a turn, in which it must not make the socket ready.
        a.ping(a);
    }
    readiness.forget_edges();

    ease(&cluster, &hog);
    readiness.wait_for(PollFlags::IN | PollFlags::OUT);
    socket.send_to(b"last", target).expect("a send after the wake-up");
    cluster.network.reconnect(&dead.host);
    let mut buffer = vec![0; 600_000];
    for length in [vec![600_000], vec![1; accepted], vec![4]].concat() {
        assert_eq!(receiver.recv_from(&mut buffer).unwrap().0, length);
    }
}

#[test]
fn a_throttled_socket_is_woken_when_another_frees_the_budget() {
    a_throttled_socket_is_woken(|cluster, hog| {
        hog.rds().cancel((cluster.members[1].ip(), 9)).unwrap();
    });
}

#[test]
fn a_throttled_socket_is_woken_when_its_peer_returns() {
    a_throttled_socket_is_woken(|cluster, _| cluster.network.reconnect(&cluster.members[1].host));
}

#[test]
fn a_socket_is_woken_when_a_limit_on_sessions_eases() {
    for key in ["limits.sessions", "limits.sessions_per_user"] {
        let cluster = start(&format!("{key} = 1\ntimeouts.idle_session = '100ms'"));
        let [a, b] = &cluster.members;
        let (hog, socket, receiver) = (a.bind(0), a.bind(0), b.bind(6000));
        let target = (b.ip(), 6000).into();
        hog.send_to(b"x", (ABSENT, 9).into()).unwrap();
        // A peer that answered would be admitted.
        cluster.network.cut_off(&b.host);

        let readiness = Readiness::of(socket.rds());
        socket.set_nonblocking(true);
        // A send goes ahead unchecked if the daemon is slow to answer.
        let accepted = send_until_limited(&socket, target, key);
        readiness.forget_edges();
        assert!(!readiness.level().contains(PollFlags::IN), "an event loop would spin");

        hog.rds().cancel((ABSENT, 9)).unwrap();
        readiness.wait_for(PollFlags::IN);
        socket.send_to(b"x", target).expect("a send after the wake-up");
        cluster.network.reconnect(&b.host);
        (0..=accepted).for_each(|_| assert_eq!(receiver.recv_from(&mut [0; 8]).unwrap().0, 1));
    }
}

/// Only transfers that give no completion make a sender wait, and the Rust API has none of those.
#[test]
fn a_socket_out_of_tickets_is_not_writable_until_one_is_free() {
    let cluster = start("timeouts.peer = '1min'");
    let [a, b] = &cluster.members;
    a.ping(b);
    let owner = b.bind(6000);
    let offered = owner.rds().allocate_region(8).unwrap();
    let offer = offered.offer(.., rds::Access::ReadWrite).unwrap();

    let (descriptor, endpoint) = rds_client::attach(&a.daemon.socket_path()).unwrap();
    let socket = Handle::new(&endpoint, descriptor.as_fd());
    let [local, target] = [a, b].map(|member| SocketAddr::new(member.ip(), 6000));
    socket.requester().bind((local.into(), local.port())).unwrap();
    socket.notifier().watch_edges();
    let readiness = Readiness::of(&descriptor);
    let region = socket.remote_memory().allocate(8, rds_client::Patience::Endless).unwrap();
    let transfer = Some(Transfer {
        direction: Direction::Write,
        region: region.extent(),
        part: Extent { start: 0, length: 8 },
        key: offer.cookie().key(),
        address: offer.cookie().address().into(),
        silent: false,
        atomic: None,
    });
    let send = |mode| {
        let attached = (None, Some(Submission { transfer, token: 0, notify: Notify::Never }));
        let to = Some((target.into(), target.port()));
        socket.sender().send_attached(0, to, mode, attached, |_, _| ()).map_err(|it| it.errno())
    };

    let patiently = Mode::WaitFor { micros: PATIENCE.as_micros() as u32 };
    b.daemon.while_stopped(|| {
        (0..TICKETS).for_each(|index| assert_eq!(send(patiently), Ok(0), "transfer {index}"));
        for _ in 0..20 {
            assert_eq!(send(Mode::DontWait), Err(libc::EAGAIN));
            // Gives the daemon a turn, in which it must not make the socket ready.
            a.ping(a);
            assert_eq!(readiness.level(), PollFlags::empty(), "an event loop would spin");
        }
        readiness.forget_edges();
    });
    readiness.wait_for(PollFlags::OUT);
    assert_eq!(send(Mode::DontWait), Ok(0));
    (0..=TICKETS).for_each(|_| assert_eq!(owner.recv_from(&mut []).unwrap(), (0, local)));
}

//! A peer is not an address: addresses move, are shared, and are used by strangers.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use rds_proto::admin::SessionState;
use rds_tests::scripted_peer::ScriptedPeer;
use rds_tests::traffic::{Sizes, Stream};
use rds_tests::{
    Cluster, Daemon, DaemonBuilder, Endpoint, Load, Member, Network, checks, errno, scale,
    wait_until,
};

use crate::support::{bystander, is_up};

const FLOATING: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 0, 100));
const SERVICE: SocketAddr = SocketAddr::new(FLOATING, 5000);
/// No link may end just because the machine is busy.
const PATIENT: &str = "timeouts.peer = '1min'\ntimeouts.connect = '1min'";

fn daemon(settings: &str) -> DaemonBuilder {
    Daemon::builder().tcp("eth0").config(&format!("timeouts.redial = '50ms'\n{settings}"))
}

/// The others forget its hardware address, as they would on a failover's announcement.
#[track_caller]
fn take_over(owner: &Member, others: &[&Member]) {
    owner.add_addresses(&[FLOATING]);
    others.iter().for_each(|member| _ = member.host.sh("ip neigh flush all"));
}

#[track_caller]
fn bind_service(owner: &Member) -> Endpoint {
    owner.daemon.stack().bind(SERVICE)
}

#[track_caller]
fn wait_for_congestion(socket: &Endpoint, target: SocketAddr, wanted: bool) {
    let what = if wanted { "congestion" } else { "the congestion to end" };
    wait_until(what, || socket.rds().is_congested(target).unwrap() == wanted);
}

/// Congests `receiver` with one message.
#[track_caller]
fn congest(sender: &Endpoint, receiver: &Endpoint) {
    let target = receiver.rds().local_addr().unwrap();
    receiver.set_receive_buffer(8 << 10);
    sender.send_to(&[0; 16 << 10], target).unwrap();
    sender.rds().flush().unwrap();
    wait_for_congestion(sender, target, true);
}

#[track_caller]
fn assert_flush_reports_a_loss(socket: &Endpoint) {
    assert_eq!(socket.rds().flush().map_err(|error| error.errno()), Err(libc::EIO));
    socket.rds().flush().expect("a loss is reported once");
}

/// The lower address dials, so the floating one gets each role.
fn with_a_peer_on_either_side(scenario: impl Fn(&Member, &Member, &Member)) {
    for number in [3, 200] {
        let Cluster { members: [a, b], network } = Cluster::start(daemon(""));
        scenario(&a, &b, &Member::start(network.add_host(number), daemon("").supervised()));
    }
}

#[test]
fn an_address_that_moves_and_returns_repeats_nothing() {
    with_a_peer_on_either_side(|a, b, peer| {
        take_over(a, &[]);
        let (sender, receiver) = (bind_service(a), peer.bind(5000));
        let stream = Stream::new(Sizes::Fixed(100), SERVICE, (peer.ip(), 5000));
        checks::ping_from(&sender, peer.ip());
        sender.rds().flush().unwrap();
        // These arrive, but their ack finds nobody.
        peer.daemon.while_stopped(|| {
            stream.send(&sender, 0..10);
            a.daemon.wait_for_unacknowledged(peer.ip(), 10);
            a.remove_address(FLOATING);
        });
        stream.receive(&receiver, 0..10);
        stream.send(&sender, 10..20);

        take_over(b, &[a, peer]);
        checks::ping(&b.daemon.stack(), FLOATING, peer.ip());
        // What it knows of the former owner must be in its stored state.
        peer.daemon.crash();
        checks::ping(&b.daemon.stack(), FLOATING, peer.ip());

        b.remove_address(FLOATING);
        take_over(a, &[b, peer]);
        stream.send(&sender, 20..30);
        stream.receive(&receiver, 10..30);
        sender.rds().flush().unwrap();
        receiver.assert_empty();
    });
}

/// A socket that sends rising numbers, and notes those that it receives.
struct Counting {
    socket: Endpoint,
    target: SocketAddr,
    next: u64,
    received: Vec<u64>,
}

impl Counting {
    fn new(socket: Endpoint, target: SocketAddr, first: u64) -> Self {
        socket.set_nonblocking(true);
        Self { socket, target, next: first, received: Vec::new() }
    }

    fn step(&mut self) {
        match self.socket.send_to(&self.next.to_le_bytes(), self.target) {
            Ok(_) => self.next += 1,
            Err(error) => assert_eq!(errno(&error), Some(libc::EAGAIN), "{error}"),
        }
        let mut number = [0; 8];
        while self.socket.recv_from(&mut number).is_ok() {
            self.received.push(u64::from_le_bytes(number));
        }
    }
}

/// Messages to an owner that has just lost the address may be lost, and so leave gaps.
#[test]
fn moves_under_traffic_neither_repeat_nor_reorder() {
    const SECOND_OWNERS_FIRST: u64 = 1 << 32;
    with_a_peer_on_either_side(|a, b, peer| {
        let mut ends = [(a, 0), (b, SECOND_OWNERS_FIRST)].map(|(owner, first)| {
            take_over(owner, &[]);
            let end = Counting::new(bind_service(owner), (peer.ip(), 5000).into(), first);
            owner.remove_address(FLOATING);
            end
        });
        let mut client = Counting::new(peer.bind(5000), SERVICE, 0);
        for turn in (0..scale(5, 41)).map(|turn| turn % 2) {
            let (owner, other, end) = ([a, b][turn], [b, a][turn], &mut ends[turn]);
            take_over(owner, &[other, peer]);
            let (asked, told) = (client.next, end.next);
            wait_until("new messages both ways", || {
                [&mut client, end].into_iter().for_each(Counting::step);
                end.received.last() >= Some(&asked)
                    && client.received.iter().any(|number| (told..end.next).contains(number))
            });
            let removed = AtomicBool::new(false);
            thread::scope(|scope| {
                scope.spawn(|| {
                    for _ in (0..100_000).take_while(|_| !removed.load(Relaxed)) {
                        [&mut client, end].into_iter().for_each(Counting::step);
                        thread::sleep(Duration::from_micros(200));
                    }
                });
                owner.remove_address(FLOATING);
                removed.store(true, Relaxed);
            });
        }

        let (from_a, from_b): (Vec<u64>, Vec<u64>) =
            client.received.iter().partition(|&&number| number < SECOND_OWNERS_FIRST);
        let mut served = [&ends[0].received[..], &ends[1].received].concat();
        served.sort();
        for numbers in [&from_a, &from_b, &ends[0].received, &ends[1].received, &served] {
            assert_eq!(numbers.windows(2).find(|pair| pair[0] >= pair[1]), None, "a step back");
        }
    });
}

#[test]
fn a_second_daemon_behind_one_address_is_refused_and_told_why() {
    const REASON: &str = "another daemon";
    let cluster = Cluster::start(daemon(PATIENT));
    let [a, b] = &cluster.members;
    let (inner, inner_ip) = a.host.add_masqueraded_host();
    let second = daemon(PATIENT).on(&inner).start();
    let first = bystander(a, b);
    first.wait_for_progress();

    let (sender, receiver) = (second.stack().bind((inner_ip, 6000).into()), b.bind(6000));
    sender.send_to(b"second", (b.ip(), 6000).into()).unwrap();
    wait_until("the second daemon to be told, more than once", || {
        assert_eq!(a.daemon.counter("link_errors"), 0, "the first was disturbed");
        let error = second.session(b.ip()).and_then(|session| session.last_error);
        error.is_some_and(|text| text.contains(REASON)) && b.daemon.counter("links_refused") > 2
    });
    for daemon in [&b.daemon, &second] {
        let report = daemon.rdsctl().arg("doctor").output().unwrap().stdout;
        let report = String::from_utf8_lossy(&report);
        assert!(report.contains(REASON), "{report}");
    }
    first.wait_for_progress();
    first.finish();
    receiver.assert_empty();
    assert_undisturbed(a, b);

    // Once the first has gone for good, the second has the address.
    let Cluster { members: [a, b], network: _network } = cluster;
    drop(a.daemon);
    b.daemon.reload("timeouts.peer = '1s'");
    assert_eq!(receiver.recv_from(&mut [0; 16]).unwrap(), (6, (a.host.ipv4(), 6000).into()));
    sender.rds().flush().unwrap();
    wait_until("the problem to be withdrawn", || {
        !second.status().problems.iter().any(|text| text.contains(REASON))
    });
}

#[test]
fn one_daemon_behind_a_translated_address_works() {
    let (_network, [gateway, host]) = Network::with_hosts();
    let b = Member::start(host, daemon(""));
    let (inner, inner_ip) = gateway.add_masqueraded_host();
    let hidden = daemon("").on(&inner).supervised().start();
    let (near, far) = (hidden.stack().bind((inner_ip, 4000).into()), b.bind(4000));
    let (translated, remote) = ((gateway.ipv4(), 4000), (b.ip(), 4000));
    let there = Stream::new(Sizes::UpTo(4096), translated, remote);
    let back = Stream::new(Sizes::UpTo(4096), remote, translated);
    let faults: [&dyn Fn(); 3] = [&|| (), &|| hidden.reset(b.ip()), &|| _ = hidden.crash()];
    for (first, fault) in (0..).step_by(50).zip(faults) {
        there.send(&near, first..first + 50);
        fault();
        there.receive(&far, first..first + 50);
        back.send(&far, first..first + 50);
        back.receive(&near, first..first + 50);
    }
    assert_eq!([&hidden, &b.daemon].map(|daemon| daemon.status().problems), [[""; 0]; 2]);
}

#[track_caller]
fn assert_undisturbed(one: &Member, other: &Member) {
    for daemon in [&one.daemon, &other.daemon] {
        let names = ["links_established", "link_errors", "peer_restarts", "restart_dropped"];
        assert_eq!(names.map(|name| daemon.counter(name)), [1, 0, 0, 0], "{}", daemon.log());
    }
}

fn a_stray_connection_changes_nothing(payload: &[u8]) {
    let cluster = Cluster::start(daemon(PATIENT));
    let [a, b] = &cluster.members;
    let load = Load::start(a, b, Duration::ZERO);
    load.wait_for_progress();
    for (from, to) in [(a, b), (b, a)] {
        for stays in [false, true] {
            let mut stray = ScriptedPeer::dial(&from.host, from.ip(), to.ip());
            stray.write(payload);
            if stays {
                stray.wait_for_hang_up();
            }
            load.wait_for_progress();
        }
    }
    load.finish();
    assert_undisturbed(a, b);
}

#[test]
fn stray_zeros_change_nothing() {
    a_stray_connection_changes_nothing(&[0; 48]);
}

#[test]
fn a_stray_http_request_changes_nothing() {
    let request = b"GET / HTTP/1.1\r\nHost: b\r\nUser-Agent: health-check\r\n\r\n";
    a_stray_connection_changes_nothing(request);
}

#[test]
fn a_silent_stray_connection_changes_nothing() {
    a_stray_connection_changes_nothing(b"");
}

#[test]
fn sends_follow_an_address_away_from_a_socket_still_bound_to_it() {
    // The socket that is left behind is congested, on another port or on the service's own.
    for port in [9999, SERVICE.port()] {
        let cluster = Cluster::start(daemon(""));
        let [a, b] = &cluster.members;
        take_over(a, &[]);
        let (sender, left) = (a.bind(4000), a.daemon.stack().bind((FLOATING, port).into()));
        congest(&sender, &left);
        a.remove_address(FLOATING);
        take_over(b, &[a]);

        let service = bind_service(b);
        let stream = Stream::new(Sizes::UpTo(4096), (a.ip(), 4000), SERVICE);
        stream.send(&sender, 0..100);
        sender.rds().flush().unwrap();
        assert_eq!(a.daemon.counter("unbound_dropped"), 0);
        stream.receive(&service, 0..100);
        assert_eq!(left.recv_from(&mut [0; 16 << 10]).unwrap().0, 16 << 10);
        left.assert_empty();
    }
}

#[test]
fn messages_that_wait_for_an_address_are_delivered_when_it_moves_here() {
    let cluster = Cluster::start(daemon(PATIENT));
    let [b] = &cluster.members;
    let sender = b.bind(4000);
    let stream = Stream::new(Sizes::Fixed(8000), (b.ip(), 4000), SERVICE);
    sender.set_nonblocking(true);
    let (accepted, error) = stream.send_until_refused(&sender, 0);
    assert_eq!(errno(&error), Some(libc::EAGAIN), "{error}");
    sender.set_nonblocking(false);

    take_over(b, &[]);
    let service = bind_service(b);
    thread::scope(|scope| {
        scope.spawn(|| stream.send(&sender, accepted..accepted + 200));
        stream.receive(&service, 0..accepted + 200);
    });
    sender.rds().flush().unwrap();
    service.assert_empty();
}

#[test]
fn what_the_former_owner_may_have_had_is_dropped_when_an_address_moves_here() {
    let cluster = Cluster::start(daemon(PATIENT));
    let [a, b] = &cluster.members;
    take_over(a, &[]);
    let sender = b.bind(4000);
    let stream = Stream::new(Sizes::Fixed(100), (b.ip(), 4000), SERVICE);
    checks::ping_from(&sender, FLOATING);
    sender.rds().flush().unwrap();
    cluster.network.cut_off(&a.host);
    stream.send(&sender, 0..10);
    b.daemon.wait_for_unacknowledged(FLOATING, 10);
    b.daemon.reset(FLOATING);
    wait_until("the link to end", || !is_up(&b.daemon, FLOATING));
    stream.send(&sender, 10..20);

    take_over(b, &[]);
    let service = bind_service(b);
    stream.send(&sender, 20..30);
    stream.receive(&service, 10..30);
    assert_flush_reports_a_loss(&sender);
    assert_eq!(b.daemon.counter("restart_dropped"), 10);
    service.assert_empty();
}

#[test]
fn a_flush_fails_if_an_address_moves_here_and_nobody_binds_the_port() {
    let cluster = Cluster::start(daemon("timeouts.connect = '200ms'"));
    let [b] = &cluster.members;
    let sender = b.bind(4000);
    let stream = Stream::new(Sizes::Fixed(8000), (b.ip(), 4000), SERVICE);
    stream.send(&sender, 0..10);
    wait_until("the messages to be queued", || {
        b.daemon.session(FLOATING).is_some_and(|session| session.queued_messages == 10)
    });
    take_over(b, &[]);
    assert_flush_reports_a_loss(&sender);

    let service = bind_service(b);
    stream.send(&sender, 10..11);
    stream.receive(&service, 10..11);
    service.assert_empty();
}

#[test]
fn congestion_does_not_follow_an_address_to_its_new_owner() {
    let cluster = Cluster::start(daemon("timeouts.peer = '2s'"));
    let [a, b, c] = &cluster.members;
    take_over(a, &[]);
    let (hung, senders) = (bind_service(a), [b, c].map(|member| member.bind(4000)));
    congest(&senders[0], &hung);
    checks::ping_from(&senders[1], FLOATING);
    senders[1].rds().flush().unwrap();
    wait_for_congestion(&senders[1], SERVICE, true);

    cluster.network.cut_off(&a.host);
    take_over(b, &[c]);
    let service = bind_service(b);
    for (member, sender) in [b, c].into_iter().zip(&senders) {
        wait_for_congestion(sender, SERVICE, false);
        let stream = Stream::new(Sizes::UpTo(4096), (member.ip(), 4000), SERVICE);
        stream.send(sender, 0..20);
        stream.receive(&service, 0..20);
    }
    // The new owner's word counts in the other direction too.
    congest(&senders[1], &service);
    wait_for_congestion(&senders[0], SERVICE, true);
}

fn second_link_is_up(member: &Member) -> bool {
    member.daemon.status().sessions.iter().any(|session| {
        [session.local, session.remote].contains(&FLOATING) && session.state == SessionState::Up
    })
}

#[test]
fn an_old_map_on_a_slow_second_link_does_not_end_congestion() {
    let cluster = Cluster::start(daemon(PATIENT));
    let [a, b] = &cluster.members;
    take_over(a, &[]);
    let (sender, second, receiver) = (a.bind(4000), bind_service(a), b.bind(5000));
    let target = (b.ip(), 5000).into();
    // TCP's handshake gets through, and the opening map, in which the port is clear, does not.
    a.host.while_dropping(&format!("ip daddr {FLOATING} meta length > 100"), || {
        second.send_to(&[], (b.ip(), 0).into()).unwrap();
        let maps_sent = || b.daemon.session(FLOATING).map_or(0, |it| it.counters["maps_sent"]);
        wait_until("the map to be sent", || maps_sent() > 0);
        congest(&sender, &receiver);
    });
    second.recv_from(&mut []).expect("the pong, which is behind the map");

    sender.set_nonblocking(true);
    assert_eq!(sender.send_to(b"x", target).map_err(|it| errno(&it)), Err(Some(libc::ENOBUFS)));
    receiver.recv_from(&mut []).unwrap();
    wait_for_congestion(&sender, target, false);
}

#[test]
fn the_last_map_of_a_dead_second_link_does_not_keep_a_port_congested() {
    for dies_first in [true, false] {
        let cluster = Cluster::start(daemon(PATIENT));
        let [a, b] = &cluster.members;
        take_over(a, &[]);
        let (sender, receiver) = (a.bind(4000), b.bind(5000));
        congest(&sender, &receiver);
        checks::ping(&a.daemon.stack(), FLOATING, b.ip());

        let maps = || a.daemon.counter("maps_received");
        let relieve = || {
            let before = maps();
            receiver.recv_from(&mut []).unwrap();
            wait_until("the first link's map", || maps() > before);
        };
        a.host.while_dropping(&format!("ip daddr {FLOATING}"), || {
            if !dies_first {
                relieve();
            }
            a.remove_address(FLOATING);
            wait_until("the second link to end", || !second_link_is_up(a));
            if dies_first {
                relieve();
            }
        });
        wait_for_congestion(&sender, (b.ip(), 5000).into(), false);
    }
}

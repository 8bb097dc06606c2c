//! rdsd, in guest 1, against a scripted peer in guest 2: crossings, silence and bad input.

use std::net::IpAddr;

use rds_proto::wire::{FRAGMENT_BYTES, FRAME_BYTES, Header, MAP_BYTES, PrivateData, flag};
use rds_tests::{Daemon, Lab, Node, ip, wait_until};
use rds_verbs::{CmEventKind, RejectReason};

use crate::peer::{Connection, Peer};
use crate::support::add_addresses;

/// The daemon's addresses. Each scenario has one, and so a session, to itself.
const HOLDS_THEN_ACCEPTS: &str = "198.18.0.11";
const HOLDS_THEN_REFUSES: &str = "198.18.0.12";
const YIELDS: &str = "198.18.0.113";
const MEETS_SILENCE: &str = "198.18.0.14";
const GETS_BAD_INPUT: &str = "198.18.0.15";
const ALL: [&str; 5] =
    [HOLDS_THEN_ACCEPTS, HOLDS_THEN_REFUSES, YIELDS, MEETS_SILENCE, GETS_BAD_INPUT];
const PEER: &str = "198.18.0.50";

#[test]
fn handshakes_and_bad_input() {
    Lab::guests(2).providers(&["qedr"]).run(|node| {
        match node.number() {
            1 => daemon_side(node),
            _ => peer_side(node),
        }
        crate::verbs::read_and_write(node);
        crate::keys::against_a_stranger(node);
    });
}

fn daemon_side(node: &Node) {
    add_addresses("eth0", ALL.map(ip));
    let daemon = Daemon::builder().start();
    node.barrier("listening");
    let ping = |local| {
        let socket = daemon.stack().bind((ip(local), 0).into());
        socket.send_to(&[], (ip(PEER), 0).into()).expect("sending a ping");
        socket
    };
    let session = |local| daemon.status().sessions.into_iter().find(|it| it.local == ip(local));
    let fails_with = |local, words: &str| {
        wait_until(&format!("the error \"{words}\""), || {
            session(local).and_then(|it| it.last_error).is_some_and(|text| text.contains(words))
        });
    };
    for local in [HOLDS_THEN_ACCEPTS, HOLDS_THEN_REFUSES, YIELDS] {
        let _socket = ping(local);
        node.barrier("crossed");
        assert_eq!(session(local).unwrap().counters["links_established"], 1);
        node.barrier("settled");
    }
    let _socket = ping(MEETS_SILENCE);
    node.barrier("requested");
    fails_with(MEETS_SILENCE, "did not answer");
    node.barrier("gave up");
    fails_with(MEETS_SILENCE, "nothing listens");
    node.barrier("reject understood");

    let violations = node.fetch(2, "violations").parse().unwrap();
    wait_until("every violation to be counted", || daemon.counter("peer_violations") >= violations);
    assert_eq!(daemon.counter("peer_violations"), violations, "{}", daemon.log());
    node.barrier("bad input checked");
    node.barrier("an oversized frame ended its link");
    crate::oracle::daemon_side(node, &daemon);
}

fn peer_side(node: &Node) {
    add_addresses("eth0", [ip(PEER)]);
    let peer = Peer::new(ip(PEER));
    let listener = peer.listen();
    node.barrier("listening");
    // Earlier sessions go on redialling.
    let request_from = |daemon: &str| loop {
        let request = listener.next_request();
        if request.id.peer_address().unwrap().ip() == ip(daemon) {
            break request;
        }
    };
    let settled = || ["crossed", "settled"].map(|name| node.barrier(name));

    // As a kernel does: refuse the daemon's request while ours is under way.
    for daemon in [HOLDS_THEN_ACCEPTS, HOLDS_THEN_REFUSES, YIELDS] {
        let theirs = request_from(daemon);
        let mut ours = peer.dial(ip(daemon), &greeting(ip(daemon)).encode());
        if daemon == HOLDS_THEN_REFUSES {
            // As a higher rdsd does, except that the request stays to show its fate.
            let mut link = peer.accept(theirs, &greeting(ip(daemon)).encode());
            assert_eq!(ours.answer(), Err(RejectReason::REFUSED));
            while !matches!(listener.next_event(), CmEventKind::Established) {}
            open_and_ping(&mut link);
            settled();
            continue;
        }
        if daemon == HOLDS_THEN_ACCEPTS {
            theirs.id.reject().unwrap();
        }
        ours.answer().expect("the daemon accepts");
        open_and_ping(ours.confirm());
        settled();
    }

    let unanswered = request_from(MEETS_SILENCE);
    node.barrier("requested");
    node.barrier("gave up");
    drop(unanswered);
    drop(listener);
    node.barrier("reject understood");

    let daemon = ip(GETS_BAD_INPUT);
    let violations = bad_requests(&peer, daemon) + bad_frames(&peer, daemon);
    let unconfirmed = peer.dial(daemon, &greeting(daemon).encode());
    unconfirmed.answer().expect("the daemon accepts");
    unconfirmed.wait_for_the_end();

    let version_4 = PrivateData { major: 4, tos: 8, ..greeting(daemon) };
    let mut good = peer.dial(daemon, &version_4.encode());
    let reply = PrivateData::decode(&good.answer().unwrap(), false).unwrap();
    assert_eq!((reply.source, reply.major, reply.minor, reply.tos), (daemon, 4, 1, 8));
    open_and_ping(good.confirm());
    node.publish("violations", &violations.to_string());
    node.barrier("bad input checked");

    // The HCA itself refuses this one, so the daemon may hear of it only as a failed queue pair.
    let mut dial = peer.dial(daemon, &greeting(daemon).encode());
    dial.answer().expect("the daemon accepts");
    dial.confirm().send(&[&[1; FRAME_BYTES + 1]], false);
    dial.wait_for_the_end();
    node.barrier("an oversized frame ended its link");
    crate::oracle::kernel_side(node);
}

fn greeting(daemon: IpAddr) -> PrivateData {
    PrivateData::request(ip(PEER), daemon, 0)
}

pub fn send_map(link: &mut Connection) {
    let map = Header { length: MAP_BYTES as u32, flags: flag::CONGESTION_MAP, ..Header::default() };
    (0..2).for_each(|_| link.send(&[&map.encode_with_checksum(), &[0; FRAGMENT_BYTES]], false));
}

/// Shows that the link works both ways.
fn open_and_ping(link: &mut Connection) {
    assert_eq!(link.receive_header().flags, flag::CONGESTION_MAP);
    send_map(link);
    let ping = Header { sequence: 1, source_port: 77, ..Header::default() };
    link.send(&[&ping.encode_with_checksum()], false);
    while link.receive_header().destination_port != 77 {}
}

/// Returns how many there were.
fn bad_requests(peer: &Peer, daemon: IpAddr) -> usize {
    let (good, stranger) = (greeting(daemon), ip("198.18.0.99"));
    let requests = [
        PrivateData { source: stranger, ..good }.encode(),
        PrivateData { destination: stranger, ..good }.encode(),
        PrivateData { major: 5, ..good }.encode(),
        Vec::new(),
    ];
    for request in &requests {
        assert_eq!(peer.dial(daemon, request).answer(), Err(RejectReason::REFUSED));
    }
    requests.len()
}

/// Returns how many links they cost.
fn bad_frames(peer: &Peer, daemon: IpAddr) -> usize {
    let message =
        Header { sequence: 1, source_port: 77, destination_port: 78, ..Header::default() };
    let frame = |header: Header, payload_bytes| {
        [&header.encode_with_checksum()[..], &vec![1; payload_bytes]].concat()
    };
    let mut corrupt = frame(message, 0);
    corrupt[3] ^= 1;
    let long = Header { length: 8192, ..message };
    let scripts = [
        vec![corrupt],
        vec![vec![0; 47]],
        vec![frame(Header { length: u32::MAX, ..message }, 0)],
        vec![frame(long, 100)],
        vec![frame(long, FRAGMENT_BYTES), frame(Header { sequence: 2, ..long }, FRAGMENT_BYTES)],
        vec![frame(Header { ack: 1 << 40, ..message }, 0)],
    ];
    for script in &scripts {
        let mut dial = peer.dial(daemon, &greeting(daemon).encode());
        dial.answer().expect("the daemon accepts");
        let link = dial.confirm();
        send_map(link);
        script.iter().for_each(|frame| link.send(&[frame], false));
        dial.wait_for_the_end();
    }
    scripts.len()
}

//! Peers that break the protocol, or say nothing, lose their own link and harm no other.

use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::time::{Duration, Instant};

use rds_proto::wire::{HEADER_BYTES, Header, Hello, MAP_BYTES, TCP_PORT, flag};
use rds_tests::scripted_peer::{SOURCE_PORT, ScriptedPeer, frame, message};
use rds_tests::traffic::{Exchange, Sizes, Stream};
use rds_tests::{
    Daemon, DaemonBuilder, Host, Member, Network, scale, uninterrupted, wait_for, wait_until,
};

use crate::support::{MIB, bystander, is_up, random};

const PORT: u16 = 6000;

/// A daemon at .200 with a good peer at .201, and hosts for scripted peers below and above them.
struct Scene {
    traffic: Exchange,
    target: Member,
    friend: Member,
    lower: Host,
    higher: Host,
    _network: Network,
}

impl Scene {
    fn start(daemon: DaemonBuilder) -> Self {
        let (network, [lower]) = Network::with_hosts();
        let target = Member::start(network.add_host(200), daemon);
        let friend = Member::start(network.add_host(201), Daemon::builder());
        let traffic = bystander(&target, &friend);
        traffic.wait_for_progress();
        Self { traffic, target, friend, lower, higher: network.add_host(202), _network: network }
    }

    fn dial(&self) -> ScriptedPeer {
        ScriptedPeer::dial(&self.lower, self.lower.ipv4(), self.target.ip())
    }

    /// Connects from that many more addresses.
    fn dial_from_many(&self, count: u8) -> impl Iterator<Item = ScriptedPeer> {
        let last = count + 1;
        self.lower.sh(&format!("seq -f 'addr add 198.18.0.%g/24 dev eth0' 2 {last} | ip -batch -"));
        let from = |number| IpAddr::from(Ipv4Addr::new(198, 18, 0, number));
        (2..=last)
            .map(move |number| ScriptedPeer::dial(&self.lower, from(number), self.target.ip()))
    }

    fn wait_until_link_is_gone(&self) {
        wait_until("the link to end", || !is_up(&self.target.daemon, self.lower.ipv4()));
    }

    #[track_caller]
    fn finish(self) {
        self.traffic.wait_for_progress();
        self.traffic.finish();
        let session = self.target.daemon.session(self.friend.ip()).unwrap();
        assert_eq!(session.counters["link_errors"], 0, "{session:#?}");
        let peak = self.target.daemon.usage().peak_resident_bytes;
        assert!(peak < 128 * MIB, "the daemon grew to {} MiB", peak / MIB);
    }
}

fn bad_checksum() -> Vec<u8> {
    let mut bytes = message(2, PORT).encode_with_checksum();
    bytes[20] ^= 0x10;
    bytes.into()
}

#[test]
fn a_violation_drops_the_link_and_is_counted() {
    let scene = Scene::start(Daemon::builder());
    let (daemon, receiver) = (&scene.target.daemon, scene.target.bind(PORT));
    let with_length = |length| Header { length, ..message(2, PORT) }.encode().to_vec();
    let cases = [
        ("checksum", bad_checksum()),
        // Only a kernel may send a little more.
        ("limit", frame(message(2, PORT), &vec![0; (1 << 20) + 1])),
        ("limit", with_length(rds::MAX_RECEIVED_BYTES as u32 + 1)),
        ("limit", with_length(u32::MAX)),
        ("beyond", frame(Header { ack: 1 << 40, ..Header::default() }, &[])),
        (
            "packed",
            frame(Header { flags: flag::PACKED, ..message(2, PORT) }, &[0, 9, 0, 7, 0, 7, 1]),
        ),
        ("sequence", frame(message(u64::MAX, PORT), b"last")),
    ];
    for (count, (cause, bytes)) in (1..).zip(cases) {
        // What came before the violation is delivered, which also shows that the script is sound.
        let mut peer = scene.dial().greet(Some(1000 + count));
        peer.write(&frame(message(1, PORT), b"sound"));
        let source = (scene.lower.ipv4(), SOURCE_PORT).into();
        assert_eq!(receiver.recv_from(&mut [0; 16]).unwrap(), (5, source));

        peer.write(&bytes);
        peer.wait_for_hang_up();
        wait_until(cause, || daemon.counter("peer_violations") == count);
        scene.wait_until_link_is_gone();
        receiver.assert_empty();
    }
    assert!(daemon.log().contains("checksum"), "{}", daemon.log());
    scene.finish();
}

#[test]
fn violations_do_not_flood_the_log() {
    let scene = Scene::start(Daemon::builder().env("RUST_LOG", "info"));
    let daemon = &scene.target.daemon;
    let (lines_before, start) = (daemon.log().lines().count(), Instant::now());
    for count in 1..=300 {
        let mut peer = scene.dial();
        peer.write(&bad_checksum());
        peer.wait_for_hang_up();
        wait_until("the count", || daemon.counter("peer_violations") == count);
    }
    let lines = daemon.log().lines().count() - lines_before;
    let allowed = 60 + 10 * start.elapsed().as_secs() as usize;
    assert!((1..allowed).contains(&lines), "{lines} lines in {:?}", start.elapsed());
    scene.finish();
}

#[test]
fn random_frames_harm_no_other_peer() {
    let scene = Scene::start(Daemon::builder());
    let _receiver = scene.target.bind(PORT);
    let mut random = random();
    for _ in 0..scale(150, 3000) {
        let mut peer = scene.dial().greet(random.bool().then(|| random.u64(1000..1003)));
        for _ in 0..random.u8(1..20) {
            let mut number = || random.u64(..) >> random.u8(..64) >> random.u8(..64);
            let (sequence, ack) = (number(), number() >> 20);
            let mut port = || [0, 1, PORT, PORT + 1][random.usize(..4)];
            let (source_port, destination_port) = (port(), port());
            let flags = [0, 1, 2, 4, flag::PACKED, random.u8(..)][random.usize(..6)];
            let mut header =
                Header { sequence, ack, source_port, destination_port, flags, ..Header::default() };
            random.fill(&mut header.extensions.0);
            header.extensions.0[0] = [0, 0, 2, 3, 5, 6, 0xd5, 0xd6][random.usize(..8)];
            let mut payload = vec![0; [0, 6, random.usize(..300), MAP_BYTES][random.usize(..4)]];
            random.fill(&mut payload);
            peer.write(&frame(header, &payload));
        }
        let _ = peer.0.shutdown(std::net::Shutdown::Write);
        peer.wait_for_hang_up();
        scene.wait_until_link_is_gone();
    }
    scene.finish();
}

#[test]
fn nothing_is_allocated_on_a_peers_word() {
    let scene = Scene::start(Daemon::builder());
    let (daemon, _receiver) = (&scene.target.daemon, scene.target.bind(PORT));
    let before = daemon.usage().resident_bytes;
    let promise = |peer: ScriptedPeer| {
        let mut peer = peer.greet(None);
        peer.write(&frame(message(1, PORT), &[1; 1 << 20])[..HEADER_BYTES + 1]);
        peer
    };
    let peers: Vec<_> = scene.dial_from_many(150).map(promise).collect();
    scene.traffic.wait_for_progress();
    let grown = daemon.usage().resident_bytes.saturating_sub(before);
    let pooled: u64 = daemon.status().pools.iter().map(|pool| pool.used_bytes).sum();
    assert!(
        grown.max(pooled) < 40 * MIB,
        "{} promises of 1 MiB took {grown} and {pooled} bytes",
        peers.len()
    );
    scene.finish();
}

/// It ignores congestion, never acknowledges and never reads its pongs.
#[test]
fn a_flooding_peer_does_not_grow_the_daemon() {
    let scene =
        Scene::start(Daemon::builder().config("[limits]\noverflow_bytes_per_user = \"16M\"\n"));
    let _unread = rds_tests::as_user(crate::support::NOBODY, 0, || scene.target.bind(PORT));
    for (incarnation, port, length) in
        [(Some(1000), 0, 0), (None, 0, 0), (Some(1001), PORT, 4000), (None, PORT, 0)]
    {
        let mut peer = scene.dial().greet(incarnation);
        peer.0.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
        let (mut sequences, payload, mut written) = (1.., vec![1; length], 0);
        while written < 150 * MIB {
            let frames =
                sequences.by_ref().take(1000).map(|number| frame(message(number, port), &payload));
            let batch = frames.collect::<Vec<_>>().concat();
            if !peer.write(&batch) {
                break;
            }
            written += batch.len() as u64;
        }
        scene.traffic.wait_for_progress();
        socket2::SockRef::from(&peer.0).set_linger(Some(Duration::ZERO)).unwrap();
        drop(peer);
        scene.wait_until_link_is_gone();
    }
    scene.finish();
}

#[test]
fn a_ping_that_acknowledges_a_spent_budget_of_pongs_is_answered() {
    const PINGS: u64 = 100_000;
    let (_network, [far, near]) = Network::with_hosts();
    let target = Member::start(near, Daemon::builder());
    let mut peer = ScriptedPeer::dial(&far, far.ipv4(), target.ip());
    peer.exchange_maps(Some(Hello { features: 0, incarnation: 1000 }), &[0; MAP_BYTES]);
    let pings = (1..=PINGS).flat_map(|sequence| frame(message(sequence, 0), &[]));
    peer.write(&pings.collect::<Vec<_>>());
    wait_until("the pings", || target.daemon.counter("pings_received") == PINGS);

    let last_pong = target.daemon.status().sessions[0].next_sequence - 1;
    let pongs = (1..).find(|_| peer.read_message().0.sequence == last_pong).unwrap();
    assert!(pongs < PINGS, "the budget was never spent");
    peer.write(&frame(Header { ack: last_pong, ..message(PINGS + 1, 0) }, &[]));
    let (pong, _) = peer.read_message();
    assert_eq!((pong.sequence, pong.source_port), (last_pong + 1, 0));
}

#[test]
fn a_peer_that_is_silent_in_the_handshake_is_dropped_and_gets_no_data() {
    let scene = Scene::start(Daemon::builder().config("[timeouts]\nconnect = \"1s\"\n"));
    let dialling = scene.dial();

    let remote = scene.higher.ipv4();
    let listener = scene.higher.enter(|| TcpListener::bind((remote, TCP_PORT))).unwrap();
    let sender = scene.target.bind(PORT);
    let stream = Stream::new(Sizes::UpTo(4096), (scene.target.ip(), PORT), (remote, PORT));
    stream.send(&sender, 0..10);
    for _ in 0..2 {
        let mut heard = Vec::new();
        let _ = accept(&listener).0.read_to_end(&mut heard);
        assert_eq!(heard.len(), HEADER_BYTES + MAP_BYTES, "only the opening map");
    }
    dialling.wait_for_hang_up();

    // At last a daemon answers there.
    scene.higher.sh("ip route add blackhole 198.18.0.200/32");
    rds_tests::close_now(&listener);
    let late = Member::start(scene.higher.clone(), Daemon::builder());
    let receiver = late.bind(PORT);
    scene.higher.sh("ip route del blackhole 198.18.0.200/32");
    stream.receive(&receiver, 0..10);
    scene.finish();
}

fn accept(listener: &TcpListener) -> ScriptedPeer {
    listener.set_nonblocking(true).unwrap();
    ScriptedPeer::over(wait_for("the daemon to dial", || listener.accept().ok()).0)
}

#[test]
fn redials_back_off_with_jitter_and_go_on() {
    let scene = Scene::start(Daemon::builder().config("[timeouts]\nredial = \"200ms\"\n"));
    let remote = scene.higher.ipv4();
    let listener = scene.higher.enter(|| TcpListener::bind((remote, TCP_PORT))).unwrap();
    let sender = scene.target.bind(PORT);
    sender.send_to(b"anyone there?", (remote, PORT).into()).unwrap();

    let dials: Vec<_> = (0..30).map(|_| (accept(&listener), Instant::now()).1).collect();
    let pauses: Vec<_> = dials[10..].windows(2).map(|pair| pair[1] - pair[0]).collect();
    let (shortest, longest) = (pauses.iter().min().unwrap(), pauses.iter().max().unwrap());
    assert!(
        pauses.iter().sum::<Duration>() > Duration::from_millis(500),
        "no back-off: {pauses:?}"
    );
    assert!(*longest - *shortest > Duration::from_millis(30), "no jitter: {pauses:?}");
    scene.finish();
}

#[test]
fn half_open_handshakes_are_limited() {
    let daemon =
        Daemon::builder().config("[limits]\nhandshakes = 8\n[timeouts]\nconnect = \"10m\"\n");
    let scene = Scene::start(daemon);
    let daemon = &scene.target.daemon;
    let silent: Vec<_> = scene.dial_from_many(40).collect();
    let still_open = |peer: &&ScriptedPeer| {
        peer.0.set_nonblocking(true).unwrap();
        (&peer.0)
            .read_to_end(&mut Vec::new())
            .is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
    };
    wait_until("all but 8 to be dropped", || silent.iter().filter(still_open).count() <= 8);
    assert!(daemon.counter("quota_hits") > 0);
    assert!(daemon.log().contains("limits.handshakes"), "{}", daemon.log());
    drop(silent);
    let newcomer = Member::start(scene.lower.clone(), Daemon::builder());
    newcomer.ping(&scene.target);
    scene.finish();
}

#[test]
fn the_allow_list_works_both_ways() {
    let scene = Scene::start(Daemon::builder().config("allow_peers = [\"198.18.0.200/31\"]\n"));
    let (daemon, socket) = (&scene.target.daemon, scene.target.bind(PORT));

    let mut outsider = scene.dial();
    outsider.write(&frame(message(1, PORT), b"let me in"));
    let heard = uninterrupted(|| outsider.0.read(&mut [0]));
    assert!(!matches!(heard, Ok(1)), "an outsider hears nothing");
    outsider.wait_for_hang_up();
    assert_eq!(daemon.counter("peers_refused"), 1);
    socket.assert_empty();

    let error = socket.send_to(b"let me out", (scene.higher.ipv4(), PORT).into()).unwrap_err();
    assert_eq!(rds_tests::errno(&error), Some(libc::EACCES));
    assert_eq!(daemon.status().sessions.len(), 1);
    scene.finish();
}

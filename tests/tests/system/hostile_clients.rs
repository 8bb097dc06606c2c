//! Clients that break the protocol lose their own socket and harm no other.

use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rds_proto::client::{
    Binding, MAPPING_BYTES, Notify, Opening, RECEIVE_RING_OFFSET, RING_BYTES, Record, Refusal,
    Request, Role, SEND_RING_OFFSET, TICKETS, Tail,
};
use rds_proto::{Transport, admin::Request as AdminRequest};
use rds_tests::raw_client::{Mapped, RawClient, wait_for_end};
use rds_tests::traffic::{Exchange, Plan, Sizes, Stream};
use rds_tests::{Cluster, Daemon, DaemonBuilder, Member, admin, as_user, scale, wait_until};

use crate::support::{ABSENT, MIB, NOBODY, bystander, random};

const PORT: u16 = 6000;

/// A daemon with well-behaved clients, whose traffic is checked to the end.
struct Scene {
    traffic: [Exchange; 2],
    cluster: Cluster<2>,
}

impl Scene {
    fn start() -> Self {
        Self::with(Daemon::builder())
    }

    fn with(daemon: DaemonBuilder) -> Self {
        let cluster = Cluster::start(daemon.workers(2));
        let [a, b] = &cluster.members;
        let remote = Plan::endless(1, Sizes::UpTo(4096)).paced(Duration::from_millis(1));
        let traffic = [bystander(a, a), a.exchange(b, remote)];
        traffic.iter().for_each(Exchange::wait_for_progress);
        Self { traffic, cluster }
    }

    fn member(&self) -> &Member {
        &self.cluster.members[0]
    }

    fn daemon(&self) -> &Daemon {
        &self.member().daemon
    }

    fn at(&self, port: u16) -> SocketAddr {
        (self.member().ip(), port).into()
    }

    /// A client of another user, so that it spends its own quotas.
    fn rogue(&self) -> RawClient {
        let (path, address) = (self.daemon().socket_path(), self.at(PORT));

        as_user(NOBODY, 0, || RawClient::bind(&path, address))
    }

    #[track_caller]
    fn finish(self) {
        for traffic in self.traffic {
            traffic.wait_for_progress();
            traffic.finish();
        }
        let peak = self.cluster.members[0].daemon.usage().peak_resident_bytes;
        assert!(peak < 128 * MIB, "the daemon grew to {} MiB", peak / MIB);
    }
}

fn publish_words(client: &RawClient, header: [u64; Record::WORDS], position: u64) {
    let words = client.memory.span().words(SEND_RING_OFFSET, Record::WORDS);
    words.iter().zip(header).for_each(|(word, value)| word.store(value, Relaxed));
    client.mapping().header.sending.tail.publish(Tail { position, skip_from: 0 });
}

#[test]
fn a_corrupt_send_ring_costs_the_socket() {
    let scene = Scene::start();
    let message = |length| Record::message(scene.at(9).into(), 9, length);
    let with_kind = |kind: u64| {
        let [fields, rest @ ..] = message(0).encode();
        [fields & !(0xff << 56) | kind << 56, rest[0], rest[1], rest[2]]
    };
    let ring = RING_BYTES as u64;
    let cases = [
        ("a position beyond the ring", message(0).encode(), 2 * ring),
        ("a position near overflow", message(0).encode(), u64::MAX - 7),
        ("an unaligned position", message(0).encode(), 33),
        ("half a header", message(0).encode(), 16),
        ("a length beyond the position", message(4096).encode(), 64),
        ("a length over the limit", message(2 << 20).encode(), 3 << 20),
        ("a length that may only be received", message((1 << 20) + 8).encode(), (1 << 20) + 40),
        ("an unknown kind", with_kind(77), 32),
        ("endless padding", with_kind(0xff), ring),
        ("an oversized attachment", Record { attachment_words: 200, ..message(0) }.encode(), 4096),
    ];
    for (faults, (what, header, position)) in (1..).zip(cases) {
        let rogue = scene.rogue();
        publish_words(&rogue, header, position);
        rogue.ring();
        assert_eq!(rogue.wait_for_hang_up(), Some(Refusal::Corrupt), "{what}");
        assert_eq!(scene.daemon().counter("client_faults"), faults, "{what}");
        // The rogue still holds its descriptor, yet the port is free.
        scene.member().bind(PORT);
    }
    scene.finish();
}

#[test]
fn impossible_transfers_cost_the_socket() {
    let scene = Scene::with(Daemon::builder().config("[timeouts]\nconnect = \"1h\""));
    let (ticket, page) = (1 << 16, 4096 << 32);
    let cases: [(&str, &[u64]); 9] = [
        ("a short attachment", &[0, ticket, page]),
        ("a receipt outside the table", &[0, ticket | 1024]),
        ("an atomic on more than a word", &[0, ticket, page, page, 1, 0, 1]),
        ("an atomic that is a WRITE", &[0, ticket, page, 8 << 32, 1 << 32 | 1, 0, 1]),
        ("a ticket outside the table", &[0, ticket | 1024, page, page, 1, 0]),
        ("a region outside the arena", &[0, ticket, page | 1 << 30, page, 1, 0]),
        ("a part outside the region", &[0, ticket, page, page | 1, 1, 0]),
        ("an empty part", &[0, ticket, page, 0, 1, 0]),
        ("more than 1 MiB", &[0, ticket, 2 << 52, 2 << 52, 1, 0]),
    ];
    for (what, attachment) in cases {
        let rogue = scene.rogue();
        assert!(rogue.push_attached(scene.at(9), attachment, &[]));
        assert_eq!(rogue.wait_for_hang_up(), Some(Refusal::Corrupt), "{what}");
    }

    // One ticket, used again and again while its transfers wait for a dead peer.
    let rogue = scene.rogue();
    let tickets = &rogue.mapping().header.tickets;
    let first = tickets.vacancy().unwrap();
    for _ in 0..=TICKETS {
        tickets.submit(first, 0, Notify::Never);
        assert!(rogue.push_attached((ABSENT, 9).into(), &[0, ticket, page, page, 1, 0], &[]));
        let header = rogue.mapping().header;
        while tickets.is_submitted(first) && header.identity.closure().is_ok() {
            std::thread::yield_now();
        }
    }
    assert_eq!(rogue.wait_for_hang_up(), Some(Refusal::Corrupt));
    scene.finish();
}

#[test]
fn a_header_of_all_ones_costs_only_the_socket() {
    let scene = Scene::start();
    let rogue = scene.rogue();
    let words = std::mem::offset_of!(rds_proto::client::Header, library) / 8;
    rogue.memory.span().words(0, words).iter().for_each(|word| word.store(u64::MAX, Relaxed));
    rogue.ring();
    wait_until("the fault", || scene.daemon().counter("client_faults") == 1);
    scene.finish();
}

#[test]
fn scribbling_harms_no_other_socket() {
    let scene = Scene::start();
    let sender = scene.member().bind(PORT + 1);
    sender.set_nonblocking(true);
    let mut random = random();
    for _ in 0..scale(150, 3000) {
        let rogue = scene.rogue();
        for _ in 0..20 {
            // Traffic both ways, so that the daemon is in the mapping while it changes.
            let _ = sender.send_to(&[7; 300], scene.at(PORT));
            let (start, bytes) = match random.u8(..8) {
                0 => (SEND_RING_OFFSET, 256),
                1 => (RECEIVE_RING_OFFSET, 256),
                _ => (0, std::mem::offset_of!(rds_proto::client::Header, library)),
            };
            let word = &rogue.memory.span().words(start, bytes / 8)[random.usize(..bytes / 8)];
            let old = word.load(Relaxed);
            let values =
                [0, u64::MAX, random.u64(..), 8 * random.u64(..64), old ^ 1 << random.u8(..64)];
            word.store(values[random.usize(..values.len())], Relaxed);
            let header = rogue.mapping().header;
            if header.sending.tail.load().check(header.drained.read.load(Relaxed)).is_ok()
                && random.bool()
            {
                publish_words(&rogue, Record::message(scene.at(9).into(), 9, 0).encode(), 32);
            }
            rogue.ring();
            std::thread::yield_now();
        }
    }
    assert!(scene.daemon().counter("client_faults") > 0, "the daemon never saw the damage");
    scene.finish();
}

#[test]
fn nonsense_on_a_connection_leaks_nothing() {
    let scene = Scene::start();
    let path = scene.daemon().socket_path();
    let before = scene.daemon().usage().descriptors;
    let mut random = random();
    let null = std::fs::File::open("/dev/null").unwrap();
    for round in 0..scale(200, 2000) {
        let mut packet = vec![0; random.usize(1..3000)];
        random.fill(&mut packet);
        let descriptors = vec![null.as_fd(); random.usize(..=16)];
        if round % 4 == 3 {
            let rogue = scene.rogue();
            let _ = admin::send(&rogue.connection, &packet, &descriptors);
            continue;
        }
        let prefix =
            [Role::Admin, Role::Reattach].get(round % 4).map(|role| Opening::prefix(*role));
        let connection = admin::connect(&path).unwrap();
        admin::send(
            &connection,
            &[prefix.as_slice().as_flattened(), &packet].concat(),
            &descriptors,
        )
        .unwrap();
        admin::answer(&connection).expect_err("nonsense is refused");
        wait_for_end(&connection);
    }
    wait_until("the descriptors to be closed", || scene.daemon().usage().descriptors <= before);
    scene.finish();
}

#[test]
fn clients_that_never_speak_or_never_read_hold_up_nobody() {
    let scene = Scene::start();
    let path = scene.daemon().socket_path();
    let silent: Vec<_> = (0..50).map(|_| admin::connect(&path).unwrap()).collect();
    let status =
        [&Opening::prefix(Role::Admin)[..], &serde_json::to_vec(&AdminRequest::Status).unwrap()]
            .concat();
    silent[..25].iter().for_each(|connection| admin::send(connection, &status, &[]).unwrap());

    // This one asks for a token with every batch, and reads neither tokens nor messages.
    let deaf = scene.rogue();
    deaf.mapping().header.options.flags.store(rds_proto::client::option::EDGE_TRIGGERED, Relaxed);
    let (sender, witness) = (scene.member().bind(PORT + 1), scene.member().bind(PORT + 2));
    let stream = Stream::new(Sizes::Fixed(8), scene.at(PORT + 1), scene.at(PORT + 2));
    for index in 0..600 {
        if index == 590 {
            deaf.connection.shutdown(Shutdown::Read).unwrap();
        }
        sender.send_to(b"unread", scene.at(PORT)).unwrap();
        stream.send(&sender, index..index + 1);
        stream.receive(&witness, index..index + 1);
    }
    scene.finish();
}

#[test]
fn ignoring_the_send_buffer_and_congestion_gains_nothing() {
    let scene = Scene::start();
    let _unread = scene.member().bind(PORT + 1);
    for target in [SocketAddr::new(ABSENT, 9), scene.at(PORT + 1)] {
        let rogue = scene.rogue();
        let (mut pushed_bytes, mut full_turns) = (0, 0);
        while full_turns < 5 {
            if rogue.push(target, &[1; 64 << 10]) {
                (pushed_bytes, full_turns) = (pushed_bytes + (64 << 10), 0);
                assert!(pushed_bytes < 16 * MIB, "the daemon takes whatever is sent to {target}");
            } else {
                // Two round trips through the daemon are time enough to drain, if it meant to.
                scene.traffic[0].wait_for_progress();
                full_turns += 1;
            }
        }
        println!("to {target} the daemon and the ring took {} MiB", pushed_bytes / MIB);
    }
    scene.finish();
}

#[test]
fn a_client_cannot_forge_its_source() {
    let scene = Scene::start();
    let peer = &scene.cluster.members[1];
    let rogue = scene.rogue();
    let victim = Binding { host: peer.ip().into(), port: 22, transport: Transport::Tcp };
    rogue.mapping().header.identity.set_binding(victim);
    let rebind = Request::Bind { host: scene.at(0).into(), port: 22, transport: None };
    assert_eq!(rogue.request(rebind), Err(Refusal::AlreadyBound));
    for member in [scene.member(), peer] {
        let receiver = member.bind(PORT + 1);
        rogue.mapping().header.identity.set_binding(victim);
        assert!(rogue.push((member.ip(), PORT + 1).into(), b"trust me"));
        assert_eq!(receiver.recv_from(&mut [0; 16]).unwrap(), (8, scene.at(PORT)));
    }
    scene.finish();
}

#[test]
fn a_client_cannot_read_what_was_meant_for_another() {
    const SECRET: &[u8; 16] = b"for the receiver";
    let scene = Scene::start();
    let rogue = {
        // The port's last owner leaves unread messages behind.
        let (sender, receiver) = (scene.member().bind(PORT + 1), scene.member().bind(PORT));
        sender.send_to(&SECRET.repeat(1 << 16), scene.at(PORT)).unwrap();
        sender.send_to(&[], (scene.member().ip(), 0).into()).unwrap();
        sender.recv_from(&mut []).expect("a pong, after the secret was delivered");
        drop(receiver);
        scene.rogue()
    };
    for file in [&rogue.mapping_file, &rogue.board_file] {
        let mut bytes = vec![0; file.metadata().unwrap().len().min(MAPPING_BYTES as u64) as usize];
        file.read_exact_at(&mut bytes, 0).unwrap();
        assert!(!bytes.windows(SECRET.len()).any(|window| window == SECRET));
    }

    // Only a socket's own descriptor gets its mapping again.
    let path = scene.daemon().socket_path();
    let (asking, other) = (admin::connect(&path).unwrap(), admin::connect(&path).unwrap());
    admin::send(&asking, &Opening::prefix(Role::Reattach), &[other.as_fd()]).unwrap();
    let refusal = admin::answer(&asking).unwrap_err().downcast::<Refusal>();
    assert_eq!(refusal.ok(), Some(Refusal::UnknownSocket));
    scene.finish();
}

#[test]
fn a_client_cannot_resize_its_mapping_or_write_the_board() {
    let scene = Scene::start();
    let rogue = scene.rogue();
    for file in [&rogue.mapping_file, &rogue.board_file] {
        let length = file.metadata().unwrap().len();
        assert!(file.set_len(0).is_err() && file.set_len(2 * length).is_err());
    }
    assert!(rogue.board_file.write_at(&[0xff], 0).is_err());
    assert!(Mapped::new(&rogue.board_file, 4096).is_err());

    // Holes are allowed, and read as zeros.
    let punch = rustix::fs::FallocateFlags::PUNCH_HOLE | rustix::fs::FallocateFlags::KEEP_SIZE;
    assert!(rustix::fs::fallocate(&rogue.board_file, punch, 0, 4096).is_err());
    rustix::fs::fallocate(&rogue.mapping_file, punch, 0, MAPPING_BYTES as u64).unwrap();
    rogue.ring();
    scene.member().bind(PORT + 1).send_to(b"into the void", scene.at(PORT)).unwrap();
    scene.finish();
}

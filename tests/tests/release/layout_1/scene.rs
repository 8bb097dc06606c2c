//! What is in the image: its hosts, sockets and messages. No two of its numbers are alike where
//! that can be helped, so that a daemon which takes one stored field for another is found out.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;

use rds_proto::admin::Request;
use rds_proto::wire::{Extension, Extensions, FEATURE_TRANSFERS, Header, Hello, MAP_BYTES};
use rds_tests::scripted_peer::{ScriptedPeer, frame};
use rds_tests::{Daemon, DaemonBuilder, Host, Network, admin, close_now, on_network, wait_until};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub const IMAGE: &str = "layout-1";

const fn ipv4(number: u8) -> IpAddr {
    IpAddr::V4(Ipv4Addr::new(198, 18, 0, number))
}

/// Both halves of the address differ from host to host.
const fn link_local(number: u16) -> IpAddr {
    IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, number, 0, 0, 1, number))
}

/// The daemon has the highest addresses, so that its peers do the dialling.
pub const OWN_IPV4: IpAddr = ipv4(9);
pub const OWN_IPV6: IpAddr = link_local(9);

/// One of the scripted peers.
#[derive(Clone, Copy)]
pub struct Peer {
    pub ip: IpAddr,
    /// A kernel has none.
    pub incarnation: Option<u64>,
    /// The number of the first message that it sent.
    pub first_sequence: u64,
}

/// Most messages are for or from this rdsd. The sender's user opened its session.
pub const MAIN: Peer =
    Peer { ip: ipv4(1), incarnation: Some(0x1111_2222_3333_4444), first_sequence: 7_000_000 };
/// This rdsd opened its session itself.
pub const NEIGHBOUR: Peer =
    Peer { ip: link_local(1), incarnation: Some(0x5555_6666_7777), first_sequence: 8_000_000 };
pub const KERNEL: Peer = Peer { ip: ipv4(2), incarnation: None, first_sequence: 1 };
/// It connected and left without a word, so its session was forgotten.
pub const STRANGER: Peer = Peer { ip: ipv4(3), incarnation: Some(0x8888), first_sequence: 1 };

/// The port that [`MAIN`] had reported congested.
pub const CONGESTED_AT_MAIN: u16 = 5077;

/// One of the daemon's sockets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Client {
    pub ip: IpAddr,
    pub port: u16,
    pub uid: u32,
}

/// It has messages of every kind in a send log, and more in its send ring.
pub const SENDER: Client = Client { ip: OWN_IPV4, port: 4001, uid: 1001 };
/// It was closed, and its messages linger.
pub const PARTED: Client = Client { ip: OWN_IPV4, port: 4002, uid: 1002 };
/// It is congested, with a full receive ring and an overflow log.
pub const READER: Client = Client { ip: OWN_IPV4, port: 4003, uid: 1003 };
/// Its unread messages lie after a skip to the start of its receive ring.
pub const SKIPPER: Client = Client { ip: OWN_IPV6, port: 4004, uid: 1004 };
/// It sent and hung up while no daemon ran.
pub const ORPHAN: Client = Client { ip: OWN_IPV6, port: 4005, uid: 1005 };
pub const ORPHANS_SLOT: u64 = 4;
/// It has the slot that [`PARTED`] had. The daemon died while it committed its last message.
pub const STREAMER: Client = Client { ip: OWN_IPV4, port: 4006, uid: 1006 };
/// It has sent to the kernel.
pub const TO_KERNEL: Client = Client { ip: OWN_IPV4, port: 4007, uid: 1007 };
/// It was opened last. It is closed, its message lingers, and its slot is the first free one.
pub const LATEST: Client = Client { ip: OWN_IPV6, port: 4009, uid: 1009 };
/// The owner of a socket that is not bound.
pub const UNBOUND_UID: u32 = 1008;

impl Client {
    pub fn address(self) -> SocketAddr {
        on_network(self.ip, self.port)
    }
}

/// A message, by what determines its bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Message {
    pub source_port: u16,
    pub destination_port: u16,
    pub length: usize,
}

pub const fn from(client: Client, destination_port: u16, length: usize) -> Message {
    Message { source_port: client.port, destination_port, length }
}

pub const fn to(client: Client, source_port: u16, length: usize) -> Message {
    Message { source_port, destination_port: client.port, length }
}

pub const fn ping(source_port: u16) -> Message {
    Message { source_port, destination_port: 0, length: 0 }
}

pub const fn pong(destination_port: u16) -> Message {
    Message { source_port: 0, destination_port, length: 0 }
}

impl Message {
    /// It compresses well, yet each KiB of it says which message and which place it belongs to.
    pub fn payload(self) -> Vec<u8> {
        let Self { source_port, destination_port, length } = self;
        let part = |index| {
            format!("{:.<1024}", format!("{length} {source_port} {destination_port} {index}"))
        };
        (0..).flat_map(|index| part(index).into_bytes()).take(length).collect()
    }

    pub fn frame(self, sequence: u64, extension: Option<Extension>) -> Vec<u8> {
        let Self { source_port, destination_port, .. } = self;
        let extensions = Extensions::of(extension);
        let header =
            Header { sequence, source_port, destination_port, extensions, ..Header::default() };
        frame(header, &self.payload())
    }

    /// Fails unless the frame carries this message.
    #[track_caller]
    pub fn check(self, (header, payload): &(Header, Vec<u8>)) {
        let Header { source_port, destination_port, .. } = *header;
        assert_eq!(Self { source_port, destination_port, length: payload.len() }, self);
        assert!(*payload == self.payload(), "{self:?} is damaged");
    }
}

/// What sets a message of [`LOGGED`] apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Plain,
    Acknowledged,
    Cancelled,
    Pong,
    WithOffer,
    AfterFinishedTransfer,
    /// The peer never answered its transfer, so neither it nor any later message has left.
    AfterOpenTransfer,
}

/// The messages for [`MAIN`], in the order of their numbers. The streamer's come next.
pub const LOGGED: [(Message, Kind); 15] = [
    (from(SENDER, 5001, 70_000), Kind::Acknowledged),
    (from(SENDER, 5001, 11), Kind::Acknowledged),
    (from(SENDER, 5001, 100), Kind::Plain),
    (from(SENDER, 5999, 3000), Kind::Cancelled),
    (from(SENDER, 5002, 0), Kind::Plain),
    (from(SENDER, 5001, 300_001), Kind::Plain),
    (pong(5005), Kind::Pong),
    (from(SENDER, 5003, 33), Kind::WithOffer),
    (from(SENDER, 5001, 44), Kind::AfterFinishedTransfer),
    (from(SENDER, 5002, 49), Kind::Plain),
    (from(SENDER, 5001, 55), Kind::AfterOpenTransfer),
    (from(PARTED, 5004, 600), Kind::Plain),
    (from(SENDER, 5999, 70_001), Kind::Cancelled),
    (from(PARTED, 5004, 601), Kind::Plain),
    (from(SENDER, 5001, 77), Kind::Plain),
];

pub fn streamed(index: usize) -> Message {
    from(STREAMER, 5006, 100 + index)
}

pub const IN_SENDERS_RING: [Message; 2] = [from(SENDER, 5001, 70_002), from(SENDER, 5002, 88)];

/// The key that both transfers name, and their tokens.
pub const TRANSFER_KEY: u32 = 0x0a0b_0c0d;
pub const FINISHED_TOKEN: u64 = 0x0f1f;
pub const OPEN_TOKEN: u64 = 0x0e2e;

/// What [`MAIN`] sent after its ping. The first was read, and the last three are in overflow.
pub const FOR_READER: [Message; 8] = [
    to(READER, 5001, 950_000),
    to(READER, 5001, 900_001),
    to(READER, 5002, 900_002),
    to(READER, 5001, 900_003),
    to(READER, 5001, 900_004),
    to(READER, 5003, 900_005),
    WITH_PEERS_OFFER,
    to(READER, 5001, 22),
];
pub const WITH_PEERS_OFFER: Message = to(READER, 5004, 21);
pub const PEERS_OFFER: (u32, u32) = (0x0102_0304, 0x0506);

/// What [`NEIGHBOUR`] sent. The first was read.
pub const FOR_SKIPPER: [Message; 3] =
    [to(SKIPPER, 5007, 40_000), to(SKIPPER, 5007, 31), to(SKIPPER, 5008, 32)];
/// It pinged before those, so the first block of its send log is paid for by the daemon itself.
pub const PONG_FOR_NEIGHBOUR: Message = pong(5013);
pub const FOR_NEIGHBOUR: Message = from(SKIPPER, 5007, 700);
pub const FROM_LATEST: Message = from(LATEST, 5014, 703);
pub const IN_ORPHANS_RING: [Message; 2] = [from(ORPHAN, 5009, 701), from(ORPHAN, 5009, 702)];
/// How many messages wait for [`NEIGHBOUR`] once the orphan's ring is drained.
pub const QUEUED_FOR_NEIGHBOUR: u64 = 5;
pub const FOR_KERNEL: Message = from(TO_KERNEL, 5010, 800);

/// What differs each time that the image is made.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Facts {
    /// The daemon's own.
    pub incarnation: u64,
    /// The number of the first message of [`LOGGED`].
    pub first_sequence: u64,
    /// The numbers of the messages that asked for an ack.
    pub asking_for_acks: Vec<u64>,
    /// The cookie that the sender's offer had.
    pub offer: u64,
    pub streamed_messages: usize,
    /// When the reader's messages began and ended to arrive, in Unix microseconds.
    pub arrival_micros: (u64, u64),
    /// The [`stored_status`] of the release, once it has recovered the image.
    pub status: Value,
}

/// The pools whose blocks are stored.
pub const LOG_POOLS: [&str; 2] = ["send log", "overflow"];

/// Corrects the release's `status` of the image. It charged a block of 64 KiB for the short log that
/// waits for [`KERNEL`], where one page is in use.
pub fn charge_by_pages(status: &mut Value) {
    let pools = status["pools"].as_array_mut().unwrap();
    let used = &mut pools.iter_mut().find(|pool| pool["name"] == "send log").unwrap()["used_bytes"];
    *used = json!(used.as_u64().unwrap() - (64 << 10) + 4096);
}

/// The parts of a daemon's status that come from stored state.
pub fn stored_status(daemon: &Daemon) -> Value {
    let status: Value = admin::request(&daemon.socket_path(), &Request::Status).unwrap();
    let pick = |list: &str, fields: &str| -> Vec<Value> {
        let of =
            |item: &Value| fields.split_whitespace().map(|it| (it, item[it].clone())).collect();
        status[list].as_array().unwrap().iter().map(of).collect()
    };
    let sessions = "local remote tos transport queued_messages queued_bytes unacknowledged_messages \
        unacknowledged_bytes next_sequence expected_sequence congested_ports";
    let sockets = "address port transport connected_address connected_port pid uid command inode \
        send_buffer_bytes receive_buffer_bytes send_queue_bytes receive_queue_bytes congested";
    let mut logs = pick("pools", "name used_bytes");
    logs.retain(|pool| LOG_POOLS.iter().any(|name| pool["name"] == *name));
    json!({"sessions": pick("sessions", sessions), "sockets": pick("sockets", sockets), "pools": logs})
}

/// Closes a socket, and waits until the daemon has let go of its mapping, and so of its slot.
pub fn close_and_retire(daemon: &Daemon, socket: impl AsFd) {
    let count_mappings = || {
        let maps = fs::read_to_string(format!("/proc/{}/maps", daemon.status().pid)).unwrap();
        maps.matches("memfd:rds-socket").count()
    };
    let before = count_mappings();
    close_now(&socket);
    wait_until("a slot to be free", || count_mappings() < before);
}

/// The daemon's host, and one that has the addresses of all its peers.
pub struct Hosts {
    pub own: Host,
    others: Host,
    _network: Network,
}

impl Hosts {
    pub fn new() -> Self {
        let (_network, [others]) = Network::with_hosts();
        let own = _network.add_host(9);
        own.sh(&format!("ip addr add {OWN_IPV6}/10 dev eth0 nodad"));
        others.sh(&format!(
            "ip addr add {}/10 dev eth0 nodad; ip addr add {}/24 dev eth0; ip addr add {}/24 dev eth0",
            NEIGHBOUR.ip, KERNEL.ip, STRANGER.ip
        ));
        Self { own, others, _network }
    }

    /// Starts a daemon that waits long for a scripted peer, and keeps what lingers as long.
    pub fn start(&self, daemon: DaemonBuilder, configuration: &str) -> Daemon {
        let patient = "[timeouts]\npeer = '1h'\nconnect = '1h'\nlinger = '1h'";
        self.serve(daemon).config(&format!("{configuration}\n{patient}")).start()
    }

    /// Puts a daemon on its host.
    pub fn serve(&self, daemon: DaemonBuilder) -> DaemonBuilder {
        daemon.on(&self.own).tcp("eth0")
    }

    pub fn dial(&self, peer: Peer) -> ScriptedPeer {
        let own = if peer.ip.is_ipv4() { OWN_IPV4 } else { OWN_IPV6 };
        ScriptedPeer::dial(&self.others, peer.ip, own)
    }

    /// Links a peer that has these ports congested. It reads no packed frames, so each message
    /// comes with a header of its own.
    pub fn link(&self, peer: Peer, congested: &[u16]) -> Link {
        let mut map = [0; MAP_BYTES];
        congested.iter().for_each(|&port| map[usize::from(port / 8)] |= 1 << (port % 8));
        let hello = |incarnation| Hello { features: FEATURE_TRANSFERS, incarnation };
        let mut wire = self.dial(peer);
        let (header, map) = wire.exchange_maps(peer.incarnation.map(hello), &map);
        let Some(Extension::Hello(hello)) = header.extensions.iter().next() else {
            panic!("no hello in {header:?}");
        };
        let is_set = |port: &u16| map[usize::from(port / 8)] & 1 << (port % 8) != 0;
        let congested_ports = (0..=u16::MAX).filter(is_set).collect();
        Link { wire, incarnation: hello.incarnation, congested_ports }
    }
}

/// A scripted peer's link, and what the daemon said when it opened.
pub struct Link {
    pub wire: ScriptedPeer,
    pub incarnation: u64,
    pub congested_ports: Vec<u16>,
}

impl Link {
    pub fn acknowledge(&mut self, sequence: u64) {
        assert!(self.wire.write(&frame(Header { ack: sequence, ..Header::default() }, &[])));
    }
}

/// Where layout 1 has the words that the maker looks at, or that a test changes.
pub mod word {
    pub const FAILED_RECOVERIES: u64 = 3;
    pub const SEQUENCE_FLOOR: u64 = 7;
    /// The number of pairs in the second worker's redo record. The pairs follow.
    pub const SECOND_REDO_RECORD: u64 = (1 << 10) + 128;

    /// The inode of a socket's client. Its cookie is next.
    pub const fn inode(slot: u64) -> u64 {
        (1 << 17) + 32 * slot + 4
    }
}

//! A scripted peer that behaves as Oracle's kernel does on RDMA. Guest 1 has the daemon.

use std::io::IoSliceMut;

use rds::{Access, Cookie, Transfer};
use rds_proto::wire::{Extension, Extensions, FRAGMENT_BYTES, Header, PrivateData, flag};
use rds_tests::{Daemon, Node};
use rds_verbs::{Direction, Work};

use crate::peer::{Connection, Peer};
use crate::scripted::send_map;

const PORT: u16 = 4700;
const LONGEST_BYTES: usize = (1 << 20) + 4096;

pub fn daemon_side(node: &Node, daemon: &Daemon) {
    let endpoint = daemon.stack().bind((node.ipv4(1), PORT).into());
    let (socket, kernel) = (endpoint.rds(), (node.ipv4(2), PORT));
    let region = socket.allocate_region(64).unwrap();
    let offer = region.offer_once(.., Access::Read).unwrap();
    node.publish("cookie", &offer.cookie().to_bits().to_string());

    let mut buffer = vec![0; rds::MAX_RECEIVED_BYTES];
    let longest = socket.recv_vectored(&mut [IoSliceMut::new(&mut buffer)]).unwrap();
    assert_eq!((longest.length, longest.offer), (LONGEST_BYTES, Some(Cookie::new(5, 6))));
    for (index, fragment) in buffer[..LONGEST_BYTES].chunks(FRAGMENT_BYTES).enumerate() {
        assert!(fragment.iter().all(|&byte| byte == index as u8), "fragment {index}");
    }
    let atomic = Transfer::fetch_add(&region, 0, Cookie::new(5, 6), 1);
    assert_eq!(socket.send_transfer(&[], atomic, kernel).unwrap_err().errno(), libc::EOPNOTSUPP);
    node.barrier("the longest message has arrived");

    assert_eq!(socket.recv(&mut buffer).unwrap(), 0);
    node.barrier("the offer is used up");
}

pub fn kernel_side(node: &Node) {
    let (peer, daemon) = (Peer::new(node.ipv4(2)), node.ipv4(1));
    let cookie = Cookie::from_bits(node.fetch(1, "cookie").parse().unwrap());
    let request =
        PrivateData { major: 4, minor: 1, ..PrivateData::request(peer.address, daemon, 0) };
    let mut dial = peer.dial(daemon, &request.encode());
    dial.answer().expect("the daemon accepts");
    let link = dial.confirm();
    send_map(link);

    let extensions = Extensions::of([Extension::Capabilities(1)]);
    let flags = flag::HEARTBEAT_PING | flag::ACK_REQUIRED;
    send(link, Header { sequence: 1, flags, extensions, ..Header::default() }, &[]);
    let pong =
        std::iter::repeat_with(|| link.receive_header()).find(|it| it.sequence != 0).unwrap();
    assert_eq!(pong, Header { sequence: pong.sequence, ack: 1, flags: 0x12, ..Header::default() });

    let message = Header {
        ack: pong.sequence,
        source_port: PORT,
        destination_port: PORT,
        ..Header::default()
    };
    let extensions = Extensions::of([Extension::RdmaDestination { key: 5, offset: 6 }]);
    let longest = Header { sequence: 2, length: LONGEST_BYTES as u32, extensions, ..message };
    for index in 0..LONGEST_BYTES / FRAGMENT_BYTES {
        send(link, longest, &[index as u8; FRAGMENT_BYTES]);
    }
    node.barrier("the longest message has arrived");

    assert!(read(link, &peer, cookie));
    // The checksum comes first, and must not hide that the offer has been used.
    let extensions =
        Extensions::of([Extension::PayloadChecksum(0), Extension::Rdma { key: cookie.key() }]);
    send(link, Header { sequence: 3, extensions, ..message }, &[]);
    rds_tests::wait_until("READs to be refused", || !read(link, &peer, cookie));
    node.barrier("the offer is used up");
}

fn send(link: &mut Connection, header: Header, payload: &[u8]) {
    link.send(&[&header.encode_with_checksum(), payload], false);
    link.settle().unwrap();
}

/// Says whether the READ was allowed.
fn read(link: &mut Connection, peer: &Peer, cookie: Cookie) -> bool {
    let (local, _) = crate::verbs::region(peer, Default::default());
    let (address, key) = (cookie.address().into(), cookie.key());
    let transfer = rds_verbs::Transfer::new(Direction::Read, local, 0..64, address, key);
    link.post(Work::Transfer(transfer.unwrap()), false);
    link.settle().inspect_err(|error| assert!(error.is_remote_access(), "{error}")).is_ok()
}

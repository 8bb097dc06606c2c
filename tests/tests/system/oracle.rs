//! A scripted peer that behaves as Oracle's kernel does on TCP.

use std::net::TcpListener;

use rds_proto::wire::{Extension, Extensions, Header, PROBE_PORT, TCP_PORT};
use rds_tests::scripted_peer::{ScriptedPeer, frame, message};
use rds_tests::{Daemon, Member, Network};

/// It puts a connection on the path that the source port gives, modulo the count that it last heard.
#[test]
fn every_dial_lands_on_path_0_and_says_that_there_is_no_other() {
    let (_network, [near, far]) = Network::with_hosts();
    let listener = far.enter(|| TcpListener::bind((far.ipv4(), TCP_PORT))).unwrap();
    let member = Member::start(near, Daemon::builder());
    let socket = member.bind(0);
    socket.send_to(b"waits", (far.ipv4(), 9).into()).unwrap();
    for sequence in 1..=8 {
        let (stream, source) = listener.accept().unwrap();
        assert_eq!(source.port() % 8, 0);
        let mut peer = ScriptedPeer::over(stream).greet(None);
        let extensions =
            [Extension::Capabilities(1), Extension::Paths(8), Extension::SourcePortIndex];
        let probe = Header {
            source_port: PROBE_PORT,
            extensions: Extensions::of(extensions),
            ..message(sequence, 0)
        };
        peer.write(&frame(probe, &[]));
        let mut headers = std::iter::repeat_with(|| peer.read_message().0);
        let pong =
            headers.find(|it| (it.source_port, it.destination_port) == (0, PROBE_PORT)).unwrap();
        assert_eq!(pong.extensions.first(), Some(Extension::Paths(1)));
        assert!(!pong.extensions.iter().any(|it| matches!(it, Extension::Capabilities(_))));
    }
}

#[test]
fn its_longest_messages_arrive_whole() {
    let (_network, [far, near]) = Network::with_hosts();
    let member = Member::start(near, Daemon::builder().supervised());
    let socket = member.bind(6000);
    socket.set_receive_buffer(4 << 20);
    let mut peer = ScriptedPeer::dial(&far, far.ipv4(), member.ip()).greet(None);
    // Those that do not fit in the ring wait in the overflow log, also across a restart.
    let lengths = [[(1 << 20) + 4096, rds::MAX_RECEIVED_BYTES]; 3].concat();
    for (sequence, &length) in (1..).zip(&lengths) {
        peer.write(&frame(message(sequence, 6000), &vec![sequence as u8; length]));
    }
    rds_tests::wait_until("the messages", || member.daemon.counter("messages_overflowed") == 3);
    assert_eq!(member.daemon.counter("link_errors"), 0);
    member.daemon.crash();
    for (sequence, length) in (1..).zip(lengths) {
        assert!(*socket.rds().recv_in_place().unwrap() == vec![sequence; length]);
    }
}

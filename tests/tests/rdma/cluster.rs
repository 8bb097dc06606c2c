//! What happens in a real cluster. Guests 1 and 2 send, and guest 3 receives.

use std::net::{IpAddr, Ipv4Addr};

use rds_proto::wire::{
    Extension, Extensions, FEATURE_HANDSHAKE, FRAGMENT_BYTES, Header, Hello, MAP_BYTES,
    PrivateData, flag,
};
use rds_tests::traffic::{Inbox, Sizes, Stream};
use rds_tests::{Daemon, Lab, Node, checks, sh, wait_until};

use crate::peer::Peer;
use crate::support::{PATIENT, add_addresses, wait_until_served};

const RECEIVER: u8 = 3;
const FLOATING: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 0, 100));

#[test]
fn the_promises_hold_among_three_hosts() {
    Lab::guests(3).providers(&["erdma", "qedr", "bnxt_re"]).run(|node| {
        let limit = "limits.overflow_bytes_per_user = '2M'";
        let daemon = Daemon::builder().config(&format!("{limit}\n{PATIENT}")).start();
        node.barrier("started");
        a_flood_holds_up_no_other_port(node, &daemon);
        other_callers_change_nothing(node, &daemon);
        assert_eq!(daemon.counter("link_errors"), 0, "{}", daemon.log());
        node.barrier("no link has failed");
        an_address_moves_and_returns(node, &daemon);
    });
}

fn barriers(node: &Node, names: [&str; 2]) {
    names.into_iter().for_each(|name| node.barrier(name));
}

fn a_flood_holds_up_no_other_port(node: &Node, daemon: &Daemon) {
    const PORTS: std::ops::Range<u16> = 7000..7006;
    let (local, remote) = (node.ipv4(node.number()), node.ipv4(RECEIVER));
    let stream =
        |from, port, to, bytes| Stream::new(Sizes::Fixed(bytes), (from, port), (remote, to));
    let floods = |from| PORTS.map(move |port| stream(from, port, 6000, 100_000));
    let others = |from| PORTS.map(move |port| stream(from, port, 6001, 100));
    if node.number() == RECEIVER {
        let (senders, stack) = ([1, 2].map(|number| node.ipv4(number)), daemon.stack());
        let bind = |port| stack.bind((local, port).into());
        let mut stopped = Inbox::new(bind(6000), senders.into_iter().flat_map(floods));
        let mut neighbour = Inbox::new(bind(6001), senders.into_iter().flat_map(others));
        node.barrier("the links are up");
        // So no sender hears of the congestion in time.
        daemon.while_stopped(|| barriers(node, ["stopped", "flooded"]));
        neighbour.receive(12);
        assert!(daemon.counter("holds_sent") > 0, "the flood found room");
        stopped.receive(12 * 8);
        node.barrier("the flood has arrived");
        stopped.socket.assert_empty();
    } else {
        let bind = |stream: Stream| daemon.stack().bind(stream.source());
        let sockets: Vec<_> = floods(local).map(bind).collect();
        sockets.iter().for_each(|socket| checks::ping_from(socket, remote));
        barriers(node, ["the links are up", "stopped"]);
        for (socket, (flood, other)) in sockets.iter().zip(floods(local).zip(others(local))) {
            flood.send(socket, 0..8);
            other.send(socket, 0..1);
        }
        node.barrier("flooded");
        sockets.iter().for_each(|socket| socket.rds().flush().unwrap());
        node.barrier("the flood has arrived");
    }
}

/// Guest 1 calls the receiver from its daemon's address, as a kernel and then as another daemon.
fn other_callers_change_nothing(node: &Node, daemon: &Daemon) {
    let (caller, called) = (node.ipv4(1), node.ipv4(RECEIVER));
    if node.number() == 1 {
        let peer = Peer::new(caller);
        let hello = Extension::Hello(Hello { features: FEATURE_HANDSHAKE, incarnation: 77 });
        for hello in [None, Some(hello)] {
            let mut dial = peer.dial(called, &PrivateData::request(caller, called, 0).encode());
            dial.answer().expect("the daemon must hear who calls");
            let (length, extensions) = (MAP_BYTES as u32, Extensions::of(hello));
            let map =
                Header { length, flags: flag::CONGESTION_MAP, extensions, ..Header::default() };
            let link = dial.confirm();
            (0..2).for_each(|_| {
                link.send(&[&map.encode_with_checksum(), &[0; FRAGMENT_BYTES]], false)
            });
            if hello.is_some() {
                while link.receive_header().extensions.first() != Some(Extension::AddressTaken) {}
            }
            dial.wait_for_the_end();
            checks::ping(&daemon.stack(), caller, called);
        }
    }
    node.barrier("the others have called");
    if node.number() == RECEIVER {
        wait_until("both to be counted", || daemon.counter("links_refused") == 2);
        assert_eq!(daemon.session(caller).unwrap().counters["links_established"], 1);
        assert!(daemon.status().problems.concat().contains("another daemon"));
    }
}

fn an_address_moves_and_returns(node: &Node, daemon: &Daemon) {
    let remote = node.ipv4(RECEIVER);
    let stream = Stream::new(Sizes::Fixed(100), (FLOATING, 5000), (remote, 5000));
    let take = || {
        add_addresses("eth0", [FLOATING]);
        wait_until_served(daemon, FLOATING, "rxe0");
    };
    let give_up = || {
        sh(&format!("ip addr del {FLOATING}/24 dev eth0"));
        wait_until("the link to end", || {
            daemon.status().sessions.iter().all(|it| it.local != FLOATING || it.peer.is_none())
        });
    };
    // The others forget its hardware address, as they would on a failover's announcement.
    let moved = |name| {
        node.barrier(name);
        sh("ip neigh flush all");
    };
    match node.number() {
        1 => {
            take();
            let socket = daemon.stack().bind(stream.source());
            checks::ping_from(&socket, remote);
            socket.rds().flush().unwrap();
            barriers(node, ["linked", "stopped again"]);
            // The receiver's HCA takes these, but its daemon's ack finds nobody.
            stream.send(&socket, 0..10);
            wait_until("the messages to leave", || {
                let mut sessions = daemon.status().sessions.into_iter();
                sessions.any(|it| it.local == FLOATING && it.unacknowledged_messages == 10)
            });
            give_up();
            stream.send(&socket, 10..20);
            ["it has left 1", "it has left 2"].into_iter().for_each(moved);
            take();
            socket.rds().flush().unwrap();
        }
        2 => {
            barriers(node, ["linked", "stopped again"]);
            moved("it has left 1");
            take();
            checks::ping(&daemon.stack(), FLOATING, remote);
            give_up();
            moved("it has left 2");
        }
        _ => {
            // The link to an address that has left ends only by its silence.
            daemon.reload("timeouts.connect = '60s'");
            let socket = daemon.stack().bind((remote, 5000).into());
            node.barrier("linked");
            daemon.while_stopped(|| {
                node.barrier("stopped again");
                moved("it has left 1");
            });
            moved("it has left 2");
            stream.receive(&socket, 0..20);
            node.barrier("all is acknowledged");
            assert_eq!(daemon.counter("peer_restarts"), 2, "{}", daemon.log());
            return socket.assert_empty();
        }
    }
    node.barrier("all is acknowledged");
}

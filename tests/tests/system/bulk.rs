//! Bulk transfers, and the faults that they go on through.

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use rds::Bulk;
use rds_tests::bulk::{is_pattern, pattern};
use rds_tests::{Cluster, Daemon, wait_until};

use crate::support::{MIB, bystander};

#[test]
fn buffers_of_every_size_arrive_in_order_with_messages() {
    const MIB: usize = 1 << 20;
    let Cluster { members: [near, far], network: _network } = Cluster::start(Daemon::builder());
    for member in [&near, &far] {
        let (sender, receiver) = (near.bind(4200), member.bind(4201));
        let (sender, receiver) = (sender.rds(), receiver.rds());
        let lengths = [0, 1, MIB - 1, MIB, MIB + 1, 3 * MIB, 7 * MIB + 5, 23 * MIB + 4097];
        thread::scope(|scope| {
            scope.spawn(|| {
                for length in lengths {
                    sender.send_to(b"before", (member.ip(), 4201)).unwrap();
                    sender.send_bulk(&pattern(length), (member.ip(), 4201)).unwrap();
                }
                let refusal = sender.send_bulk(&[0; 100], (member.ip(), 4201)).unwrap_err();
                assert_eq!(refusal.errno(), libc::EMSGSIZE);
            });
            for length in lengths {
                let mut buffer = vec![0xa5; length + 9];
                assert_eq!(receiver.recv_bulk(&mut buffer).unwrap_err().errno(), libc::ENOMSG);
                assert_eq!(*receiver.recv_in_place().unwrap(), *b"before");
                let received = receiver.recv_bulk(&mut buffer).unwrap();
                assert_eq!(received, (length, SocketAddr::new(near.ip(), 4200)));
                assert!(is_pattern(&buffer[..length]) && buffer[length..] == [0xa5; 9], "{length}");
            }
            assert_eq!(receiver.recv_bulk(&mut [0; 99]).unwrap_err().errno(), libc::EMSGSIZE);
        });
    }
    for member in [near, far] {
        wait_until("the side sockets to go", || member.daemon.status().sockets.is_empty());
    }
}

#[test]
fn a_gibibyte_arrives_through_link_resets_and_kills_of_both_daemons() {
    let Cluster { members: [near, far], network: _network } =
        Cluster::start(Daemon::builder().supervised());
    // This leaves time for every fault to land in the transfer.
    near.host.sh("tc qdisc add dev eth0 root tbf rate 400mbit burst 256k limit 8m");
    let (traffic, sender, receiver) = (bystander(&near, &far), near.bind(4200), far.bind(4201));
    let (data, mut buffer) = (pattern(1 << 30), vec![0; 1 << 30]);
    thread::scope(|scope| {
        let sent = scope.spawn(|| sender.rds().send_bulk(&data, (far.ip(), 4201)));
        let received = scope.spawn(|| receiver.rds().recv_bulk(&mut buffer));
        for round in 0..6 {
            let before = far.daemon.counter("socket_bytes_received");
            wait_until("progress", || {
                far.daemon.counter("socket_bytes_received") > before + 12 * MIB
            });
            match round % 3 {
                0 => near.daemon.reset(far.ip()),
                1 => _ = near.daemon.crash(),
                _ => _ = far.daemon.crash(),
            }
        }
        assert!(!received.is_finished());
        near.host.sh("tc qdisc change dev eth0 root tbf rate 30gbit burst 8m limit 8m");
        sent.join().unwrap().unwrap();
        assert_eq!(received.join().unwrap().unwrap().0, 1 << 30);
    });
    assert!(buffer == data);
    traffic.finish();
}

#[test]
fn a_transfer_fails_when_its_other_end_is_gone_or_silent() {
    let Cluster { members: [near, mut far], network } = Cluster::start(Daemon::builder());
    let (sender, data, to) = (near.bind(4200), pattern(64 << 20), (far.ip(), 4201));
    let receiver = far.bind(4201);
    sender.set_timeouts(Duration::from_millis(300));
    assert_eq!(sender.rds().send_bulk(&data, to).unwrap_err().errno(), libc::ETIMEDOUT);
    let mut announcement = [0; 64];
    let (length, from) = receiver.recv_from(&mut announcement).unwrap();
    let bulk = Bulk::announced_by(&announcement[..length], from).unwrap();
    let mut buffer = vec![0; bulk.len()];
    assert_eq!(receiver.rds().accept_bulk(bulk, &mut buffer).unwrap_err().errno(), libc::EPIPE);

    sender.set_timeouts(rds_tests::PATIENCE);
    near.host.sh("tc qdisc add dev eth0 root tbf rate 40mbit burst 256k limit 8m");
    thread::scope(|scope| {
        let sent = scope.spawn(|| sender.rds().send_bulk(&data, to));
        let received = scope.spawn(|| receiver.rds().recv_bulk(&mut buffer));
        wait_until("progress", || far.daemon.counter("socket_bytes_received") > MIB);
        network.cut_off(&far.host);
        far.daemon.restart_from_nothing();
        network.reconnect(&far.host);
        assert_eq!(received.join().unwrap().unwrap_err().errno(), libc::ECONNRESET);
        assert_eq!(sent.join().unwrap().unwrap_err().errno(), libc::EPIPE);
    });
}

/// The test plays the sender, with the messages of `docs/protocols.md`.
#[test]
fn a_piece_that_is_damaged_or_out_of_place_fails_the_transfer() {
    const ID: u64 = 77;
    const XXH3_OF_A: u64 = 0xe6c6_32b6_1e96_4e1f;
    let words = |all: &[u64]| all.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let (accept, abort, done) = ([ID, 1, 0, 0], [ID, 3, 0, 0], [ID, 8, 1, 0]);
    let probe = words(&[ID, 4, 0, 0]);

    let Cluster { members: [near, far], network: _network } = Cluster::start(Daemon::builder());
    let (sender, receiver) = (near.bind(4200), far.bind(4201));
    let expect = |frame: [u64; 4]| loop {
        let mut bytes = [0; 64];
        let (length, from) = sender.recv_from(&mut bytes).unwrap();
        if bytes[..length] != probe {
            assert_eq!(bytes[..length], words(&frame));
            return from;
        }
    };
    for (offset, piece, outcome, answer) in [
        (0, &b"a"[..], Ok(1), done),
        (0, b"b", Err(libc::EBADMSG), abort),
        (1, b"a", Err(libc::EBADMSG), abort),
        (0, b"aa", Err(libc::EBADMSG), abort),
    ] {
        let announcement = [b"\xffrdsd-bulk-v1\0\0\0".to_vec(), words(&[ID, 4200, 1])].concat();
        sender.rds().send_to(&announcement, (far.ip(), 4201)).unwrap();
        thread::scope(|scope| {
            let received = scope.spawn(|| receiver.rds().recv_bulk(&mut [0; 8]));
            let message = [&words(&[ID, 9, offset, XXH3_OF_A]), piece].concat();
            sender.rds().send_to(&message, expect(accept)).unwrap();
            expect(answer);
            assert_eq!(received.join().unwrap().map(|it| it.0).map_err(|it| it.errno()), outcome);
        });
    }
}

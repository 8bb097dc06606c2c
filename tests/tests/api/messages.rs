//! Each way to send and to receive, and the options.

use std::io::{IoSlice, IoSliceMut};
use std::time::SystemTime;

use rds::{Event, MAX_MESSAGE_BYTES, Received, Transport};
use rds_tests::{Cluster, built, run};

use super::*;

#[test]
fn every_size_arrives_whole_with_its_sender() {
    let daemon = start();
    let mut buffer = vec![0; MAX_MESSAGE_BYTES + 1];
    for local in ["127.0.0.1:0", "[::1]:0"] {
        let [sender, receiver] = [(); 2].map(|()| try_bind(&daemon, local).unwrap());
        for length in [0, 1, 7, 8, 9, 4096, 65537, MAX_MESSAGE_BYTES] {
            let message = payload(length, length as u64);
            assert_eq!(sender.send_to(&message, receiver.local_addr().unwrap()).unwrap(), length);
            let received = receiver.recv_from(&mut buffer).unwrap();
            assert_eq!(received, (length, sender.local_addr().unwrap()));
            assert!(buffer[..length] == message);
        }
    }
}

#[test]
fn a_connected_socket_sends_to_its_peer_and_hears_anybody() {
    let daemon = start();
    let (sender, receiver, to) = pair(&daemon);
    sender.connect(to).unwrap();
    assert_eq!(sender.peer_addr().unwrap(), to);
    assert_eq!(sender.send(b"one").unwrap(), 3);
    assert_eq!(sender.send_vectored(&[IoSlice::new(b"t"), IoSlice::new(b"wo")]).unwrap(), 3);
    assert_eq!([next(&receiver), next(&receiver)], [b"one", b"two"]);
    bind(&daemon).send_to(b"stranger", sender.local_addr().unwrap()).unwrap();
    assert_eq!(next(&sender), b"stranger");
}

#[test]
fn of_several_addresses_the_first_that_works_is_used() {
    let daemon = start();
    let (sender, receiver, to) = pair(&daemon);
    let second = try_bind(&daemon, &[to, "127.0.0.2:4000".parse().unwrap()][..]).unwrap();
    assert_eq!(second.local_addr().unwrap().to_string(), "127.0.0.2:4000");
    sender.send_to(b"four", &["[::1]:4000".parse().unwrap(), to][..]).unwrap();
    assert_eq!(next(&receiver), b"four");
}

#[test]
fn parts_are_gathered_and_scattered() {
    let daemon = start();
    let (sender, receiver, to) = pair(&daemon);
    let parts = [&b"ab"[..], b"", b"cdefg"].map(IoSlice::new);
    assert_eq!(sender.send_to_vectored(&parts, to).unwrap(), 7);
    let (mut head, mut tail) = ([b'.'; 3], [b'.'; 6]);
    let mut parts = [&mut head[..], &mut [], &mut tail].map(IoSliceMut::new);
    let received = receiver.recv_vectored(&mut parts).unwrap();
    assert_eq!((received.length, received.copied, received.is_truncated()), (7, 7, false));
    assert_eq!((received.source, received.arrived), (sender.local_addr().unwrap(), None));
    assert_eq!((&head, &tail), (b"abc", b"defg.."));
}

#[test]
fn peeking_keeps_the_message_and_a_short_buffer_drops_the_rest() {
    let daemon = start();
    let (sender, receiver, to) = pair(&daemon);
    for message in ["0123456789", "next"] {
        sender.send_to(message.as_bytes(), to).unwrap();
    }
    let mut buffer = [0; 4];
    assert_eq!(receiver.peek(&mut buffer[..2]).unwrap(), 2);
    assert_eq!(receiver.peek_from(&mut buffer).unwrap(), (4, sender.local_addr().unwrap()));
    let peeked = receiver.peek_vectored(&mut []).unwrap();
    assert_eq!((peeked.length, peeked.copied, peeked.is_truncated()), (10, 0, true));
    assert_eq!((receiver.recv(&mut buffer).unwrap(), &buffer), (4, b"0123"));
    let Event::Message(received) = receiver.recv_event(&mut buffer).unwrap() else { panic!() };
    assert_eq!((received.length, &buffer), (4, b"next"));
}

#[test]
fn batches_keep_order_and_stop_before_a_message_that_would_fail() {
    let daemon = start();
    let (sender, receiver, to) = pair(&daemon);
    let wrong = "[::1]:4000".parse().unwrap();
    let messages = [("a", to), ("", to), ("ccccc", to), ("d", to), ("lost", wrong), ("e", to)];
    assert_eq!(sender.send_batch(&messages).unwrap(), 4);
    assert_fails(sender.send_batch(&messages[4..]), libc::EOPNOTSUPP, "IPv4 and IPv6");
    assert_eq!(sender.send_batch(&messages[..0]).unwrap(), 0);
    sender.flush().unwrap();

    let (mut buffers, mut received) = ([[b'.'; 2]; 8], [Received::default(); 3]);
    assert_eq!(receiver.recv_batch(&mut buffers[..0], &mut received).unwrap(), 0);
    assert_eq!(receiver.recv_batch(&mut buffers, &mut received).unwrap(), 3);
    assert_eq!(received.map(|message| (message.length, message.copied)), [(1, 1), (0, 0), (5, 2)]);
    assert_eq!(buffers[..4], [*b"a.", *b"..", *b"cc", *b".."]);
    assert_eq!(receiver.recv_batch(&mut buffers, &mut received).unwrap(), 1);
    assert_eq!((buffers[0], received[0].source), (*b"d.", sender.local_addr().unwrap()));
}

#[test]
fn a_batch_obeys_the_send_buffer() {
    let lonely = Lonely::start("");
    let (socket, nowhere) = lonely.stalled();
    socket.set_send_buffer_size(SMALL_BUFFER_BYTES + 2500).unwrap();
    assert_eq!(socket.send_batch(&[([0; 1000], nowhere); 9]).unwrap(), 3);
}

#[test]
fn messages_are_written_and_read_in_place() {
    let daemon = start();
    let (sender, receiver, to) = pair(&daemon);
    sender.reserve_to(100, to).unwrap().fill(b'x');
    let mut message = sender.reserve_to(MAX_MESSAGE_BYTES, to).unwrap();
    message[..5].copy_from_slice(b"short");
    message.truncate(5);
    message.truncate(6);
    assert_eq!(
        (&*message, format!("{message:?}")),
        (&b"short"[..], "WriteGuard { length: 5 }".into())
    );
    assert_eq!(message.send().unwrap(), 5);
    sender.connect(to).unwrap();
    let mut message = sender.reserve(4).unwrap();
    message.copy_from_slice(b"full");
    message.send().unwrap();

    for expected in ["short", "full"] {
        let request = receiver.recv_in_place().unwrap();
        assert_eq!((&*request, request.arrived()), (expected.as_bytes(), None));
        receiver.send_to(&request, request.source()).unwrap();
        assert_eq!(next(&sender), expected.as_bytes());
    }
    sender.flush().unwrap();
    wait_until("no byte to be charged for what was cut or dropped", || {
        daemon.status().sockets.iter().all(|s| s.send_queue_bytes + s.receive_queue_bytes == 0)
    });
}

#[test]
fn a_guard_holds_other_threads_back() {
    let daemon = start();
    let (sender, receiver, to) = pair(&daemon);
    let mut first = sender.reserve_to(1, to).unwrap();
    first[0] = 1;
    blocked_until(|| sender.send_to(&[2], to).unwrap(), || assert_eq!(first.send().unwrap(), 1));
    let first = receiver.recv_in_place().unwrap();
    assert_eq!(blocked_until(|| next(&receiver), move || assert_eq!(*first, [1])), [2]);
}

#[test]
fn options_read_back_and_clones_share_them() {
    let daemon = start();
    let socket = Socket::options().daemon(daemon.socket_path()).bind("127.0.0.1:0").unwrap();
    let clone = socket.try_clone().unwrap();
    let sizes = || (clone.send_buffer_size().unwrap(), clone.recv_buffer_size().unwrap());
    let timeouts = || (clone.read_timeout().unwrap(), clone.write_timeout().unwrap());
    let switches = || (clone.timestamps().unwrap(), clone.congestion_monitor().unwrap());
    assert_eq!(
        (sizes(), timeouts(), switches()),
        ((1 << 20, 1 << 20), (None, None), (false, false))
    );
    for (asked, given) in
        [(0, (2304, 1152)), (usize::MAX, (4 << 20, 4 << 20)), (9999, (9999, 9999))]
    {
        socket.set_send_buffer_size(asked).unwrap();
        socket.set_recv_buffer_size(asked).unwrap();
        assert_eq!(sizes(), given);
    }
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.set_write_timeout(Some(PAUSE)).unwrap();
    socket.set_timestamps(true).unwrap();
    socket.set_congestion_monitor(true).unwrap();
    socket.set_tos(3).unwrap();
    assert_eq!((timeouts(), switches()), ((Some(PATIENCE), Some(PAUSE)), (true, true)));
    assert_eq!((clone.tos().unwrap(), clone.transport()), (3, Transport::Local));

    let address = socket.local_addr().unwrap();
    assert!(format!("{socket:?}").contains(&address.to_string()));
    drop(socket);
    clone.send_to(b"alive", address).unwrap();
    assert_eq!(next(&clone), b"alive");
    drop(clone);
    // A child that another test has just forked may hold the descriptor for a moment.
    wait_until("the port to be free", || try_bind(&daemon, address).is_ok());
}

#[test]
fn a_timestamp_tells_when_the_message_arrived() {
    let daemon = start();
    let (sender, receiver, to) = pair(&daemon);
    receiver.set_timestamps(true).unwrap();
    let before = SystemTime::now() - Duration::from_micros(1);
    sender.send_to(b"x", to).unwrap();
    let arrived = receiver.peek_vectored(&mut []).unwrap().arrived.unwrap();
    assert!((before..=SystemTime::now()).contains(&arrived));
    assert_eq!(receiver.recv_in_place().unwrap().arrived(), Some(arrived));
}

#[test]
fn one_process_uses_two_daemons_and_flush_waits_for_the_other_host() {
    let Cluster { members: [a, b], network } = &Cluster::start(Daemon::builder());
    let options = Socket::options().daemon(a.daemon.socket_path()).transport(Transport::Tcp);
    let sender = options.bind((a.ip(), 0)).unwrap();
    let receiver = try_bind(&b.daemon, (b.ip(), 0)).unwrap();
    assert_eq!(receiver.transport(), Transport::Tcp);
    sender.send_to(b"", (b.ip(), 0)).unwrap();
    assert_eq!(sender.recv_from(&mut []).unwrap(), (0, (b.ip(), 0).into()));

    network.cut_off(&b.host);
    sender.send_to(b"far", receiver.local_addr().unwrap()).unwrap();
    blocked_until(|| sender.flush().unwrap(), || network.reconnect(&b.host));
    receiver.set_nonblocking(true).unwrap();
    assert_eq!(next(&receiver), b"far");
}

#[test]
fn the_admin_query_gives_the_status() {
    let daemon = start();
    let socket = bind(&daemon);
    let status = rds_client::admin::status(&daemon.socket_path()).unwrap();
    let sockets: Vec<_> = status.sockets.iter().map(|socket| (socket.port, socket.pid)).collect();
    assert_eq!(sockets, [(socket.local_addr().unwrap().port(), std::process::id())]);
    let wrong_type =
        rds_client::admin::query::<u64>(&daemon.socket_path(), &rds_client::admin::Request::Status);
    assert_fails(wrong_type, libc::EPROTO, "install matching versions");
}

#[test]
fn the_examples_run() {
    let daemon = start();
    assert!(run(&mut daemon.client(built("examples/hello"))).contains(" says hello"));
    let cycle = run(&mut daemon.client(built("examples/remote_memory")));
    assert_eq!(cycle, "1048576 bytes were read and written back\n");
    let echoes = run(&mut daemon.client(built("examples/tokio_echo")));
    assert!(["one", "two", "three"].iter().all(|word| echoes.contains(&format!(" heard {word}"))));
}

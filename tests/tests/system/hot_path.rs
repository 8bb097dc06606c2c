//! What the daemon does not do for each message.

use std::net::SocketAddr;

use rds_tests::{Allocations, Cluster, Daemon, Endpoint};

fn stream(sender: &Endpoint, (reader, to): (&Endpoint, SocketAddr), length: usize, count: usize) {
    let (message, mut room) = (vec![7; length], vec![0; length]);
    std::thread::scope(|scope| {
        scope.spawn(|| (0..count).for_each(|_| _ = sender.send_to(&message, to).unwrap()));
        (0..count).for_each(|_| assert_eq!(reader.recv_from(&mut room).unwrap().0, length));
    });
}

#[test]
fn workers_allocate_nothing_for_streams_and_round_trips() {
    let allocations = Allocations::prepare();
    let cluster = Cluster::<2>::start(allocations.of(Daemon::builder()));
    let [near, far] = &cluster.members;
    let (sender, from) = (near.bind(4000), (near.ip(), 4000).into());
    for (place, member) in [("on TCP", far), ("on one host", near)] {
        let (reader, to) = (member.bind(4001), (member.ip(), 4001).into());
        // A port that becomes congested is news for the board, which is not the hot path.
        reader.set_receive_buffer(16 << 20);
        for (length, count) in [(64, 20_000), (4096, 1000), (65_536, 100)] {
            let what = format!("{count} messages of {length} bytes {place}");
            allocations.assert_none_in(&what, || stream(&sender, (&reader, to), length, count));
        }
        allocations.assert_none_in(&format!("500 round trips {place}"), || {
            for _ in 0..500 {
                sender.send_to(b"ping", to).unwrap();
                reader.recv_from(&mut [0; 4]).unwrap();
                reader.send_to(b"pong", from).unwrap();
                sender.recv_from(&mut [0; 4]).unwrap();
            }
        });
    }
    assert!(near.daemon.counter("messages_lent") > 0 && far.daemon.counter("messages_placed") > 0);
}

//! Orders of events that are too rare to be left to seeds, with each thread stepped by hand.

use std::sync::Arc;

use rds_proto::Transport;
use rds_proto::client::{Outgoing, Record, Request};
use rds_simulator::{Clock, Node};
use rdsd_base::{Limits, Policy};
use rdsd_fakes::{FakeConnection, host};
use rdsd_store::Uid;

/// A daemon with two workers. Sockets in even slots belong to thread 1, and the others to thread 2.
fn node(clock: &Clock, policy: Policy) -> Node {
    let start = |seed| {
        Node::new(host(1), Transport::Tcp, policy.clone(), clock, fastrand::Rng::with_seed(seed))
    };
    (0..).map(start).find(|node| node.threads() == 3).unwrap()
}

fn step(node: &mut Node, clock: &Clock, threads: &[usize]) {
    for &thread in threads.iter().cycle().take(200) {
        node.step(thread, &mut Vec::new());
        clock.advance(1);
    }
}

fn bind(node: &mut Node, port: u16) -> Arc<FakeConnection> {
    let socket = node.attach(Uid(1)).unwrap();
    socket.post(Request::Bind { host: host(1), port, transport: None });
    socket
}

fn is_answered(socket: &FakeConnection) -> bool {
    socket.mapping().header.mailbox.is_idle()
}

fn send(node: &Node, socket: &FakeConnection, to: u8, name: u8) {
    let (board, record) = (node.board().bytes().overlay(0), Record::message(host(to), 5000, 1));
    socket.send(board, &record, &[name], Outgoing::default).unwrap();
}

#[test]
fn a_socket_does_not_overtake_the_last_one_at_its_address() {
    let clock = Clock::new(false);
    let mut node = node(&clock, Policy::default());
    let [receiver, first] = [5000, 4000].map(|port| bind(&mut node, port));
    step(&mut node, &clock, &[0, 1, 2]);
    send(&node, &first, 1, 1);
    first.close();

    let second = bind(&mut node, 4000);
    step(&mut node, &clock, &[0, 1]);
    assert!(!is_answered(&second), "the first socket's worker has not run");
    loop {
        node.kill();
        node.fatal_step = None;
        clock.advance(100_000);
        node.step(0, &mut Vec::new());
        if node.threads() == 3 {
            break;
        }
    }
    step(&mut node, &clock, &[0, 1]);
    assert!(!is_answered(&second), "nor has it under the next daemon");
    step(&mut node, &clock, &[0, 1, 2]);
    assert!(is_answered(&second) && second.mapping().header.mailbox.reply().is_ok());
    assert_eq!(receiver.receive().unwrap().1, [1]);
}

#[test]
fn nor_does_it_wait_for_one_that_a_limit_holds_up() {
    let (clock, limits) = (Clock::new(false), Limits { sessions: 1, ..Limits::default() });
    let mut node = node(&clock, Policy { limits, ..Policy::default() });
    let first = bind(&mut node, 4000);
    step(&mut node, &clock, &[0, 1, 2]);
    [2, 3].into_iter().for_each(|peer| send(&node, &first, peer, 1));
    first.close();

    let second = bind(&mut node, 4000);
    step(&mut node, &clock, &[0, 1, 2]);
    assert!(is_answered(&second));
    assert!(node.status().counters["quota_hits"] > 0);
}

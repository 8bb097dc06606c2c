//! The session machine in virtual time: two ends, a link that may fail at any frame, and a seed.

mod node;

use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};

use fastrand::Rng;
use node::{Frame, Node, PATIENCE, PORT};
use rds_proto::Transport;
use rds_proto::session::{ACK_DELAY, Silence};
use rds_proto::wire::{Header, MAP_BYTES, PING_PORT, Violation, flag};

const SEEDS: u64 = 150;
const STEPS: usize = 2000;

#[derive(Clone, Copy, Debug)]
enum Fault {
    /// Both ends notice at once.
    Cut,
    /// Frames vanish, and only heartbeats tell.
    Partition,
    Crash,
    /// An end comes back with nothing.
    Amnesia,
    Reap,
    Cancel,
    NoRoom,
}

struct World {
    rng: Rng,
    now: Instant,
    nodes: [Node; 2],
    /// The frames on their way to each node, while there is a link.
    link: Option<[VecDeque<Frame>; 2]>,
    partitioned: bool,
    sent: [u64; 2],
    /// What each node sent that the promise no longer covers.
    excused: [HashSet<u64>; 2],
    incarnations: u64,
}

impl World {
    fn new(seed: u64) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            now: Instant::now(),
            nodes: [Node::new(2, 1), Node::new(3, 1 << 57)],
            link: None,
            partitioned: false,
            sent: [0; 2],
            excused: Default::default(),
            incarnations: 3,
        }
    }

    fn cut(&mut self) {
        (self.link, self.partitioned) = (None, false);
        self.nodes.iter_mut().for_each(|node| node.machine.link_down());
    }

    /// One end sends a frame or takes one, or time passes.
    fn step(&mut self) {
        let (side, now) = (self.rng.usize(..2), self.now);
        let Some(link) = &mut self.link else {
            let transport = if self.rng.bool() { Transport::Tcp } else { Transport::Rdma };
            self.nodes.iter_mut().for_each(|node| node.link_up(transport, now));
            self.link = Some(Default::default());
            return;
        };
        let node = &mut self.nodes[side];
        match self.rng.u8(..8) {
            0..3 => {
                let frame = node.transmit(self.rng.usize(1..6), now);
                link[1 - side].extend(frame.filter(|_| !self.partitioned));
            }
            3..7 => link[side].pop_front().into_iter().for_each(|frame| node.receive(&frame, now)),
            _ => {
                self.now += Duration::from_millis(if self.rng.u8(..8) == 0 { 700 } else { 1 });
                if node.machine.check_silence(self.now).is_err() || node.deferred && node.has_room {
                    self.cut();
                }
            }
        }
    }

    fn inflict(&mut self, fault: Fault) {
        let side = self.rng.usize(..2);
        match fault {
            Fault::Cut => self.cut(),
            Fault::Partition => self.partitioned = true,
            Fault::Crash => {
                self.cut();
                self.nodes[side].crash();
            }
            Fault::Reap => {
                self.cut();
                self.nodes[side].reap();
            }
            Fault::Amnesia => {
                self.cut();
                self.incarnations += 1;
                // Its clock may have gone either way.
                let reborn = Node::new(self.incarnations, self.rng.u64(1..1 << 58));
                let old = std::mem::replace(&mut self.nodes[side], reborn);
                self.excused[side].extend(old.unacknowledged().into_iter().chain(old.abandoned));
                self.nodes[side].delivered = old.delivered;
            }
            Fault::Cancel => {
                if let Some(number) = self.rng.choice(self.nodes[side].unacknowledged()) {
                    self.nodes[side].cancel(number);
                    self.excused[side].insert(number);
                }
            }
            Fault::NoRoom => self.nodes[side].has_room ^= true,
        }
    }

    fn send(&mut self, side: usize) {
        self.nodes[side].send(self.sent[side]);
        self.sent[side] += 1;
        if self.rng.u8(..8) == 0 {
            self.nodes[side].machine.hasten_ack();
        }
    }

    fn settle(&mut self) {
        self.nodes.iter_mut().for_each(|node| node.has_room = true);
        let is_settled = |world: &Self| world.nodes.iter().all(|n| n.unacknowledged().is_empty());
        for _ in 0..100 * STEPS {
            if is_settled(self) {
                return;
            }
            self.step();
        }
        panic!("messages are still unacknowledged");
    }
}

/// Runs each seed, checks order and completeness, and counts the messages that were given up.
fn simulate(faults: &[Fault]) -> usize {
    let mut abandoned = 0;
    for seed in 0..SEEDS {
        let mut world = World::new(seed);
        for _ in 0..STEPS {
            match world.rng.u8(..100) {
                0..2 => {
                    let fault = *world.rng.choice(faults).unwrap();
                    world.inflict(fault);
                }
                number @ 2..14 if seed % 2 == 0 || number < 4 => {
                    world.send(usize::from(number % 2))
                }
                _ => world.step(),
            }
        }
        world.cut();
        world.settle();
        // Whatever has happened, the next message each way arrives.
        (0..2).for_each(|side| world.send(side));
        world.settle();
        for side in 0..2 {
            let (sender, delivered) = (&world.nodes[side], &world.nodes[1 - side].delivered);
            assert!(delivered.is_sorted_by(|a, b| a < b), "seed {seed}: a repeat or a reordering");
            assert_eq!(delivered.last(), Some(&(world.sent[side] - 1)), "seed {seed}");
            let is_excused =
                |n: &u64| world.excused[side].contains(n) || sender.abandoned.contains(n);
            let missing = (0..world.sent[side]).filter(|n| delivered.binary_search(n).is_err());
            assert_eq!(missing.filter(|n| !is_excused(n)).min(), None, "seed {seed}: lost");
            abandoned += sender.abandoned.len();
        }
    }
    abandoned
}

#[test]
fn links_cut_at_random_points_lose_and_repeat_nothing() {
    assert_eq!(simulate(&[Fault::Cut]), 0);
}

#[test]
fn nor_does_any_mix_of_faults_that_keeps_the_stores() {
    use Fault::*;
    assert_eq!(simulate(&[Cut, Partition, Crash, Reap, Cancel, NoRoom]), 0);
}

#[test]
fn a_lost_store_makes_delivery_at_most_once() {
    use Fault::*;
    assert!(simulate(&[Cut, Partition, Crash, Amnesia, Reap, Cancel, NoRoom]) > 0);
}

fn frames(node: &mut Node, now: Instant) -> Vec<Header> {
    std::iter::from_fn(|| node.transmit(1, now)).map(|(header, _)| header).collect()
}

/// A node on a new link whose peer has sent a map without a hello.
fn greeted_by_kernel(node: &mut Node, transport: Transport, now: Instant) {
    node.link_up(transport, now);
    assert_eq!(frames(node, now).len(), 1, "only a map may precede the peer's first frame");
    let map = Header { length: MAP_BYTES as u32, flags: flag::CONGESTION_MAP, ..Header::default() };
    node.receive(&(map, vec![0; MAP_BYTES]), now);
}

fn from_kernel(sequence: u64, flags: u8, number: u64) -> Frame {
    let header = Header {
        sequence,
        flags,
        length: 8,
        source_port: PORT,
        destination_port: PORT,
        ..Header::default()
    };
    (header, number.to_be_bytes().into())
}

#[test]
fn towards_a_kernel_on_tcp_only_a_matched_pong_frees_a_message() {
    let (mut node, now) = (Node::new(2, 100), Instant::now());
    let pong = |sequence, destination_port| {
        (Header { sequence, destination_port, ..Header::default() }, Vec::new())
    };
    node.send(0);
    let mut fence_ports = Vec::new();
    for _ in 0..2 {
        greeted_by_kernel(&mut node, Transport::Tcp, now);
        let sent = frames(&mut node, now);
        assert!(
            sent.is_sorted_by_key(|header| header.sequence),
            "a fresh number overtook a resend"
        );
        assert!(sent.iter().all(|header| header.ack == 0 && !header.is_ack_only()));
        let fence = sent.last().unwrap();
        assert_eq!(fence.destination_port, PING_PORT);
        fence_ports.push(fence.source_port);
        node.crash();
    }
    greeted_by_kernel(&mut node, Transport::Tcp, now);
    let current = frames(&mut node, now).last().unwrap().source_port;
    (1..).zip(fence_ports).for_each(|(sequence, stale)| node.receive(&pong(sequence, stale), now));
    assert_eq!(node.unacknowledged(), [0]);
    node.receive(&pong(3, current), now);
    assert_eq!(node.unacknowledged(), [0; 0]);
    assert_eq!(frames(&mut node, now + Duration::from_secs(60)), []);
}

#[test]
fn from_a_kernel_only_flagged_old_numbers_are_duplicates() {
    let (mut node, now) = (Node::new(2, 1), Instant::now());
    greeted_by_kernel(&mut node, Transport::Rdma, now);
    node.receive(&from_kernel(50, 0, 0), now);
    node.receive(&from_kernel(50, flag::RETRANSMITTED, 0), now);
    // It has restarted, and numbers from 1 again.
    node.receive(&from_kernel(1, flag::ACK_REQUIRED, 1), now);
    assert_eq!(node.delivered, [0, 1]);
    assert_eq!(frames(&mut node, now), [Header { ack: 1, ..Header::default() }]);
}

#[test]
fn an_ack_for_what_this_link_never_carried_is_a_violation() {
    let (mut node, now) = (Node::new(2, 100), Instant::now());
    node.send(0);
    greeted_by_kernel(&mut node, Transport::Rdma, now);
    assert!(frames(&mut node, now)[0].has(flag::ACK_REQUIRED), "a kernel must be asked");
    for ack in [99, 101] {
        let reaction = node.machine.handle_header(&Header { ack, ..Header::default() }, now);
        assert_eq!(reaction, Err(Violation::AckBeyondSent { ack, sent: 100 }));
    }
}

/// Carries frames both ways until none is due, and counts them.
fn converse(nodes: &mut [Node; 2], now: Instant) -> usize {
    let mut count = 0;
    for side in [0, 1, 0] {
        while let Some(frame) = nodes[side].transmit(1, now) {
            nodes[1 - side].receive(&frame, now);
            count += 1;
        }
    }
    count
}

#[test]
fn an_ack_waits_unless_it_is_hastened_before_or_after_its_message_leaves() {
    let (mut nodes, now) = ([Node::new(2, 1), Node::new(3, 1)], Instant::now());
    nodes.iter_mut().for_each(|node| node.link_up(Transport::Tcp, now));
    converse(&mut nodes, now);
    (0..3).for_each(|number| nodes[0].send(number));
    nodes[0].machine.hasten_ack();
    assert_eq!((converse(&mut nodes, now), nodes[0].unacknowledged()), (3 + 1, vec![]));

    nodes[0].send(3);
    assert_eq!((converse(&mut nodes, now), nodes[0].unacknowledged()), (1, vec![3]));
    nodes[0].machine.hasten_ack();
    assert_eq!((converse(&mut nodes, now), nodes[0].unacknowledged()), (2, vec![]));

    nodes[0].send(4);
    assert_eq!(converse(&mut nodes, now) + converse(&mut nodes, now + ACK_DELAY / 2), 1);
    assert_eq!((converse(&mut nodes, now + ACK_DELAY), nodes[0].unacknowledged()), (1, vec![]));
}

#[test]
fn silence_ends_a_link_in_time_and_heartbeats_keep_an_idle_one() {
    let (mut nodes, mut now) = ([Node::new(2, 1), Node::new(3, 1)], Instant::now());
    nodes.iter_mut().for_each(|node| node.link_up(Transport::Tcp, now));
    assert_eq!(nodes[0].machine.check_silence(now + PATIENCE.greeting), Err(Silence::NoGreeting));
    for _ in 0..100 {
        converse(&mut nodes, now);
        now = nodes.iter().filter_map(|node| node.machine.next_deadline(true)).min().unwrap();
        assert!(nodes.iter().all(|node| node.machine.check_silence(now).is_ok()));
    }
    let last_heard = now - PATIENCE.peer / 3;
    assert_eq!(
        nodes[0].machine.check_silence(last_heard + PATIENCE.peer),
        Err(Silence::NoHeartbeat)
    );
}

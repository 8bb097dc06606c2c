//! The daemon that is fuzzed: the real engine on one of the simulator's hosts, with a bystander's
//! socket that must keep working whatever the input does.

use std::sync::Arc;

use rds_proto::Transport;
use rds_proto::client::{Board, Outgoing, Record, Request};
use rds_simulator::{Auditor, Clock, Micros, Node};
use rdsd_base::Policy;
use rdsd_fakes::{FakeConnection, host};
use rdsd_store::Uid;

/// The last bytes of the addresses of the daemon and of its peer.
pub const LOCAL: u8 = 1;
pub const PEER: u8 = 2;
/// The port that the input aims at. It is low, so that arbitrary numbers often hit it.
pub const PORT: u16 = 7;
pub const BYSTANDERS_PORT: u16 = 4000;
/// A daemon that has not gone to sleep after this many rounds is spinning.
const MAX_ROUNDS: usize = 100_000;

pub struct Rig {
    pub node: Node,
    pub clock: Clock,
    pub auditor: Auditor,
    /// It is bound to [`PORT`].
    pub socket: Arc<FakeConnection>,
    bystander: Arc<FakeConnection>,
}

impl Rig {
    pub fn new(transport: Transport, seed: u8) -> Self {
        rdsd_store::crash::set_hook(rdsd_fakes::crash::hook);
        let (clock, rng) = (Clock::new(false), fastrand::Rng::with_seed(seed.into()));
        let mut node = Node::new(host(LOCAL), transport, Policy::default(), &clock, rng);
        let [socket, bystander] = [PORT, BYSTANDERS_PORT].map(|port| {
            let socket = node.attach(Uid(port.into())).expect("the daemon is running");
            socket.post(Request::Bind { host: host(LOCAL), port, transport: None });
            socket
        });
        let mut rig = Self { node, clock, auditor: Auditor::default(), socket, bystander };
        rig.settle();
        rig
    }

    pub fn board(&self) -> &Board {
        self.node.board().bytes().overlay(0)
    }

    /// Runs the daemon until all its threads sleep. If it has been killed, the next one starts.
    pub fn settle(&mut self) {
        for _ in 0..MAX_ROUNDS {
            let threads = 0..self.node.threads();
            let awake = threads.filter(|&thread| self.node.step(thread, &mut Vec::new())).count();
            self.auditor.check_blocks(&self.node);
            if awake == 0 && self.node.is_running() {
                return;
            }
            self.clock.advance(if self.node.is_running() { 10 } else { 10_000 });
        }
        panic!("the daemon spins");
    }

    /// Lets time pass, and the daemon do what has become due.
    pub fn wait(&mut self, span: Micros) {
        self.clock.advance(span);
        self.settle();
    }

    /// Has the bystander send `length` bytes to a local port, unless that is refused.
    pub fn send_from_bystander(&self, port: u16, length: u32) -> bool {
        let (record, payload) =
            (Record::message(host(LOCAL), port, length), vec![0; length as usize]);
        self.bystander.send(self.board(), &record, &payload, Outgoing::default).is_ok()
    }

    /// Checks that the bystander can still send a message to itself.
    pub fn finish(mut self) {
        self.settle();
        while self.bystander.receive().is_some() {}
        self.settle();
        assert!(self.send_from_bystander(BYSTANDERS_PORT, 3));
        self.settle();
        let from_itself =
            |(it, _): (Record, _)| (it.host, it.port) == (host(LOCAL), BYSTANDERS_PORT);
        assert!(std::iter::from_fn(|| self.bystander.receive()).any(from_itself));
    }
}

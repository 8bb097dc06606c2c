//! One end of a simulated session: the real machine, with a queue for a log.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rds_proto::Transport;
use rds_proto::session::{Arrival, Content, Durable, Patience, Session};
use rds_proto::wire::*;

pub const PATIENCE: Patience =
    Patience { greeting: Duration::from_secs(5), peer: Duration::from_secs(5) };
pub const PORT: u16 = 4000;

pub type Frame = (Header, Vec<u8>);

#[derive(Clone)]
struct Logged {
    sequence: u64,
    ports: (u16, u16),
    payload: Vec<u8>,
}

pub struct Node {
    pub machine: Session,
    incarnation: u64,
    log: VecDeque<Logged>,
    sent_through: u64,
    /// The numbers that the application has received.
    pub delivered: Vec<u64>,
    /// The numbers that were given up because the peer had lost its state.
    pub abandoned: Vec<u64>,
    pub has_room: bool,
    pub deferred: bool,
}

fn number(payload: &[u8]) -> Option<u64> {
    payload.try_into().ok().map(u64::from_be_bytes)
}

impl Node {
    pub fn new(incarnation: u64, first_sequence: u64) -> Self {
        Self {
            machine: Session::new(Durable::new(first_sequence), incarnation, PATIENCE),
            incarnation,
            log: VecDeque::new(),
            sent_through: 0,
            delivered: Vec::new(),
            abandoned: Vec::new(),
            has_room: true,
            deferred: false,
        }
    }

    /// The numbers that await an ack.
    pub fn unacknowledged(&self) -> Vec<u64> {
        self.log.iter().filter_map(|logged| number(&logged.payload)).collect()
    }

    /// All is lost but what the daemon stores.
    pub fn crash(&mut self) {
        self.machine = Session::new(*self.machine.durable(), self.incarnation, PATIENCE);
    }

    /// Forgets the session if that is said to be safe, as the daemon does with an idle one.
    pub fn reap(&mut self) -> bool {
        let safe = self.log.is_empty() && self.machine.is_forgettable();
        if safe {
            let durable = Durable::new(self.machine.durable().next_sequence);
            self.machine = Session::new(durable, self.incarnation, PATIENCE);
        }
        safe
    }

    pub fn link_up(&mut self, transport: Transport, now: Instant) {
        self.machine.link_up(transport, now);
        (self.sent_through, self.deferred) = (0, false);
    }

    fn append(&mut self, ports: (u16, u16), payload: Vec<u8>) {
        self.log.push_back(Logged { sequence: self.machine.assign_sequence(), ports, payload });
    }

    pub fn send(&mut self, number: u64) {
        self.append((PORT, PORT), number.to_be_bytes().into());
    }

    pub fn cancel(&mut self, cancelled: u64) {
        self.log.retain(|logged| number(&logged.payload) != Some(cancelled));
    }

    fn remove_through(&mut self, last: u64) -> Vec<u64> {
        let count = self.log.iter().take_while(|logged| logged.sequence <= last).count();
        let removed =
            self.log.drain(..count).filter_map(|logged| number(&logged.payload)).collect();
        if self.log.is_empty() {
            self.machine.log_emptied();
        }
        removed
    }

    /// The next frame, with at most `most` messages.
    pub fn transmit(&mut self, most: usize, now: Instant) -> Option<Frame> {
        if self.machine.owes_hello() {
            return Some((self.machine.map_header(), vec![0; MAP_BYTES]));
        }
        self.machine.peer()?;
        if !self.log.is_empty()
            && let Some(port) = self.machine.poll_fence(now, |port| port == PORT)
        {
            self.append((port, PING_PORT), Vec::new());
        }
        let unsent: Vec<_> = self.log.iter().filter(|l| l.sequence > self.sent_through).collect();
        let Some(first) = unsent.first() else {
            let floor = || self.log.front().map(|logged| logged.sequence);
            return self.machine.poll_ack(now, floor).map(|header| (header, Vec::new()));
        };
        let mut header = Header { sequence: first.sequence, ..Header::default() };
        let (mut payload, mut count) = (Vec::new(), 0);
        if most > 1 && self.machine.may_pack() {
            header.flags = flag::PACKED;
            let run = unsent.iter().zip(first.sequence..).take_while(|(l, due)| l.sequence == *due);
            for (Logged { ports, payload: body, .. }, _) in run.take(most) {
                payload.extend(Packed::prefix(body.len() as u16, ports.0, ports.1));
                payload.extend(body);
                count += 1;
            }
        } else {
            (header.source_port, header.destination_port) = first.ports;
            (payload, count) = (first.payload.clone(), 1);
        }
        header.length = payload.len() as u32;
        self.sent_through = first.sequence + count - 1;
        self.machine.stamp(&mut header, self.sent_through, unsent.len() as u64 == count, now);
        Some((header, payload))
    }

    pub fn receive(&mut self, (header, payload): &Frame, now: Instant) {
        let reaction = self.machine.handle_header(header, now).expect("a correct peer");
        if let Some(greeting) = reaction.greeting {
            let abandoned = self.remove_through(greeting.abandon_through.unwrap_or(0));
            self.abandoned.extend(abandoned);
            if greeting.owes_probe_reply {
                self.append((PING_PORT, PROBE_PORT), Vec::new());
            }
        }
        let Header { source_port, destination_port, .. } = *header;
        let messages = match reaction.content {
            Content::Packed => Unpacker(payload).map(Result::unwrap).collect(),
            Content::Message => vec![Packed { source_port, destination_port, payload }],
            Content::Map | Content::Nothing => Vec::new(),
            transfer => panic!("nobody sent {transfer:?}"),
        };
        for (sequence, message) in (header.sequence..).zip(messages) {
            if self.machine.handle_message(sequence, header) != Arrival::Fresh {
                continue;
            }
            if message.source_port == PING_PORT {
                let fenced = self.machine.handle_pong(message.destination_port);
                self.remove_through(fenced.unwrap_or(0));
            } else if self.has_room {
                self.delivered.extend(number(message.payload));
            } else {
                self.machine.defer();
                self.deferred = true;
                continue;
            }
            self.machine.delivered(sequence);
        }
        self.remove_through(reaction.acknowledged.unwrap_or(0));
    }
}

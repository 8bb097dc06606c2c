//! The messages that wait for a port of the peer to have room, while those for other ports pass.
//!
//! A port is *diverted* from the peer's hold until the last of its parked messages is acknowledged.
//! Meanwhile each of its messages is parked when the link comes to it, and senders take the port for
//! congested. Once the peer has released it, the parked messages go back to the send log in batches,
//! under new sequence numbers.
//!
//! Only what is known not to have arrived may get a new number. That holds because a hold comes with
//! the ack of all that did arrive, and nothing for a diverted port is sent from where it was logged.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use rdsd_store::layout::{LogRoot, Origin, Unacknowledged};
use rdsd_store::{Damage, Exhausted, Journal, Log, Principal, SocketId, Storage};

use crate::Maps;
use crate::machine::Machine;
use crate::message::Message;
use crate::send_log::SendLog;

/// The port may soon be full again, and what follows a hold is sent in vain. So the first batch
/// after a hold is short, and each is twice the last.
const FIRST_BATCH_BYTES: u64 = 128 << 10;
const MAX_BATCH_BYTES: u64 = 4 << 20;
/// Leaves room for ranks on either side.
const FIRST_RANK: u64 = 1 << 62;

/// The parked messages of one diverted port.
struct Queue {
    /// Where they lie in the parked log, oldest first.
    positions: VecDeque<u64>,
    /// The ranks that have been given out. A rank stores a message's place in the queue.
    ranks: Range<u64>,
    is_held: bool,
    /// The number of the last message that has gone back, until it is acknowledged.
    awaited: Option<u64>,
    batch_bytes: u64,
    /// What may still go back in this batch.
    batch_left_bytes: u64,
}

impl Default for Queue {
    fn default() -> Self {
        Self {
            positions: VecDeque::new(),
            ranks: FIRST_RANK..FIRST_RANK,
            is_held: false,
            awaited: None,
            batch_bytes: FIRST_BATCH_BYTES,
            batch_left_bytes: FIRST_BATCH_BYTES,
        }
    }
}

#[derive(Default)]
pub struct Parking {
    /// The messages of all ports.
    pub log: SendLog,
    queues: BTreeMap<u16, Queue>,
    messages_by_socket: BTreeMap<SocketId, u64>,
}

impl Parking {
    /// Holds are not stored. A port that is still full is simply held again.
    pub fn recover(storage: &Storage, root: LogRoot, send_log: &SendLog) -> Result<Self, Damage> {
        let mut parking = Self { log: SendLog::recover(storage, root)?, ..Self::default() };
        parking.reindex();
        for message in send_log.messages().filter(|it| it.origin == Origin::ParkedLog) {
            let queue = parking.queues.entry(message.envelope.destination_port).or_default();
            (queue.awaited, queue.batch_left_bytes) = (Some(message.last()), 0);
        }
        Ok(parking)
    }

    /// Finds the messages again, after some have been killed or moved within the log.
    pub fn reindex(&mut self) {
        self.messages_by_socket.clear();
        self.queues.values_mut().for_each(|queue| queue.positions.clear());
        for message @ Message { record, sequence: rank, envelope, .. } in self.log.messages() {
            let queue = self.queues.entry(envelope.destination_port).or_default();
            queue.positions.push_back(record.position);
            queue.ranks = queue.ranks.start.min(rank)
                ..queue.ranks.end.max(rank.saturating_add(message.load().messages));
            if let Some(owner) = envelope.owner {
                *self.messages_by_socket.entry(owner).or_default() += 1;
            }
        }
        for Queue { positions, .. } in self.queues.values_mut() {
            positions.make_contiguous().sort_by_key(|&position| self.log.at(position).sequence);
        }
    }

    /// Whether no port is diverted.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.queues.is_empty()
    }

    #[inline(always)]
    pub fn diverts(&self, port: u16) -> bool {
        !self.is_idle() && self.queues.contains_key(&port)
    }

    pub fn diverted_ports(&self) -> impl Iterator<Item = u16> {
        self.queues.keys().copied()
    }

    /// The sockets that have parked messages.
    pub fn owners(&self) -> impl Iterator<Item = SocketId> {
        self.messages_by_socket.keys().copied()
    }

    pub fn has_messages_of(&self, socket: SocketId) -> bool {
        self.messages_by_socket.contains_key(&socket)
    }

    /// Where the messages lie, each port's in order.
    pub fn positions(&self) -> impl Iterator<Item = u64> {
        self.queues.values().flat_map(|queue| queue.positions.iter().copied())
    }

    /// The peer has no room at `port`.
    pub fn hold(&mut self, port: u16, maps: &impl Maps) {
        let queue = self.queues.entry(port).or_default();
        (queue.is_held, queue.batch_bytes) = (true, FIRST_BATCH_BYTES);
        maps.set_parked(port, true);
    }

    /// The peer has room at `port` again.
    pub fn release(&mut self, port: u16) {
        self.queues.entry(port).and_modify(|queue| queue.is_held = false);
    }

    /// Holds end with the link that brought them.
    pub fn link_down(&mut self) {
        self.queues.values_mut().for_each(|queue| queue.is_held = false);
    }

    /// Moves a message for a diverted port here, with the next commit. One that was parked before
    /// goes to the front of its queue, so park those newest first.
    pub fn park(
        &mut self,
        (storage, journal): (&Storage, &mut Journal),
        send_log: &mut SendLog,
        (message, sender): (&Message, Option<Principal>),
    ) -> Result<(), Exhausted> {
        let queue = self.queues.entry(message.envelope.destination_port).or_default();
        let goes_first = message.origin == Origin::ParkedLog;
        let count = message.load().messages;
        send_log.return_loans(|_| true);
        let rank =
            if goes_first { queue.ranks.start.saturating_sub(count) } else { queue.ranks.end };
        let position =
            self.log.append_copy(storage, sender, (rank, Origin::SendLog), (send_log, message))?;
        if goes_first {
            queue.positions.push_front(position);
            (queue.ranks.start, queue.awaited, queue.batch_left_bytes) = (rank, None, 0);
        } else {
            queue.positions.push_back(position);
            queue.ranks.end = rank.saturating_add(count);
        }
        send_log.kill_moved(journal, message);
        if let Some(owner) = message.envelope.owner {
            *self.messages_by_socket.entry(owner).or_default() += 1;
        }
        Ok(())
    }

    /// Starts the next batch of each port whose last is acknowledged, and ends the diversions that
    /// are over. Returns the ports that have messages to go back now.
    pub fn review(&mut self, send_log: &SendLog, maps: &impl Maps) -> Vec<u16> {
        let (oldest, mut ready) = (send_log.oldest().unwrap_or(u64::MAX), Vec::new());
        self.queues.retain(|&port, queue| {
            if queue.awaited.take_if(|awaited| *awaited < oldest).is_some() {
                queue.batch_bytes = MAX_BATCH_BYTES.min(2 * queue.batch_bytes);
            }
            if queue.awaited.is_none() {
                queue.batch_left_bytes = queue.batch_bytes;
            }
            if !queue.is_held && !queue.positions.is_empty() && queue.batch_left_bytes > 0 {
                ready.push(port);
            }
            let is_over = !queue.is_held && queue.positions.is_empty() && queue.awaited.is_none();
            if is_over {
                maps.set_parked(port, false);
            }
            !is_over
        });
        ready
    }

    /// Moves the oldest message for a port that is ready to the send log, with the next commit.
    /// Returns its size, or none at the end of the batch.
    pub fn unpark(
        &mut self,
        (storage, journal): (&Storage, &mut Journal),
        (send_log, machine): (&mut SendLog, &mut Machine),
        port: u16,
    ) -> Option<u64> {
        let queue = self.queues.get_mut(&port).filter(|queue| queue.batch_left_bytes > 0)?;
        let mut message = self.log.at(*queue.positions.front()?);
        let bytes = message.load().real_bytes();
        let sequence = machine.numbering().next_sequence;
        message.envelope.wants_ack = bytes >= queue.batch_left_bytes || queue.positions.len() == 1;
        send_log
            .append_copy(storage, None, (sequence, Origin::ParkedLog), (&self.log, &message))
            .ok()?;
        machine.advance_sequence(message.load().messages);
        queue.positions.pop_front();
        queue.awaited = Some(Message { sequence, ..message }.last());
        queue.batch_left_bytes = queue.batch_left_bytes.saturating_sub(bytes);
        self.log.kill_moved(journal, &message);
        if let Some(owner) = message.envelope.owner {
            match self.messages_by_socket.get_mut(&owner) {
                Some(count @ 2..) => *count -= 1,
                _ => _ = self.messages_by_socket.remove(&owner),
            }
        }
        Some(bytes)
    }

    /// See [`SendLog::compact`].
    pub fn compact(&mut self, storage: &Storage) -> Option<Log<Unacknowledged>> {
        self.log.compact(storage).inspect(|_| self.reindex())
    }
}

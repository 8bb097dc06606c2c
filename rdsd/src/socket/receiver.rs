//! Fills a socket's receive ring, keeps what does not fit in an overflow log, and decides when the
//! port is congested.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::SystemTime;

use parking_lot::{ArcMutexGuard, RawMutex};
use rds_proto::client::{
    Binding, Incoming, Kind, MAX_BUFFER_BYTES, RECEIVE_RING_OFFSET, RING_BYTES, Record, Tail,
    Token, Verdict, option,
};
use rds_proto::counters::Counter;
use rds_proto::memory::View;
use rds_proto::{Host, admin};

use super::stored::field;
use super::{KEPT_RING_BYTES, Load, Socket, SocketId, wake};
use crate::log::{self, Log, MAX_RECORD_BLOCKS};
use crate::pool::{Account, Exhausted, Purpose};
use crate::shared::Shared;
use crate::state::{Journal, Unusable, crash};

/// Empty messages take memory but no receive buffer. This much more than the buffer, headers
/// included, congests the port too.
const REAL_SLACK_BYTES: u64 = MAX_BUFFER_BYTES as u64;
/// How much the client reads before the ring is refilled, and the most moved at once.
const REFILL_BYTES: u64 = 512 << 10;

#[derive(Debug, Default)]
pub(super) struct Receiver {
    tail: Tail,
    /// The client's read position, as last checked.
    read: u64,
    delivered_bytes: u64,
    overflow: Log,
    /// What the overflow log would take in the ring.
    overflow_ring_bytes: u64,
    /// While the port is congested, the serial number of that stall.
    stall: Option<u64>,
    /// Where the last nudge ends.
    nudged_at: u64,
    /// The tail at the last trim, and whether the ring has been trimmed there.
    trim_mark: (u64, bool),
}

impl Receiver {
    pub(super) fn load(
        shared: &Shared,
        id: SocketId,
        binding: Option<Binding>,
    ) -> Result<Self, Unusable> {
        let state = &shared.storage.state;
        let [position, skip_from, delivered_bytes] = state.load_all(id.word(field::RECEIVER));
        let overflow = Log::recover(&shared.storage, state.load_all(id.word(field::OVERFLOW)))?;
        let sizes =
            overflow.records().map(|logged| Some(header_of(&overflow, &logged)?.ring_bytes()));
        let sizes = sizes.sum::<Option<usize>>();
        let is_open = state.load(id.word(field::CLOSED)) == 0;
        let board = shared.congestion.board();
        let congested = binding.is_some_and(|b| board.check(b.host, b.port) != Verdict::Clear);
        Ok(Self {
            tail: Tail { position, skip_from },
            read: 0,
            delivered_bytes,
            overflow_ring_bytes: sizes.ok_or(Unusable::Damaged("an overflow log is broken"))?
                as u64,
            overflow,
            stall: (congested && is_open).then_some(0),
            nudged_at: 0,
            trim_mark: (0, position == 0),
        })
    }
}

/// An overflow record's head is the ring record's header and attachment.
fn header_of(overflow: &Log, logged: &log::Record) -> Option<Record> {
    let words = overflow.head_words(logged).first_chunk::<{ Record::WORDS }>()?;
    let record = Record::decode(words.each_ref().map(|word| word.load(Relaxed))).ok()?;
    (record.length as usize == logged.length).then_some(record)
}

/// Messages on their way into one socket, whose receiver stays locked until the commit.
pub struct Delivery<'a> {
    socket: Arc<Socket>,
    shared: &'a Shared,
    receiver: ArcMutexGuard<RawMutex, Receiver>,
    arrived_micros: u64,
    delivered: Load,
}

impl Socket {
    /// Starts a delivery, unless the socket is closed or its client has broken the ring.
    pub fn open_delivery(self: Arc<Self>, shared: &Shared) -> Option<Delivery<'_>> {
        let receiver = self.receiver.lock_arc();
        let wants_time =
            self.mapping().header.options.flags.load(Relaxed) & option::TIMESTAMPS != 0;
        let since_epoch = wants_time.then(|| SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let arrived_micros = since_epoch.unwrap_or_default().as_micros() as u64;
        let delivered = Load::default();
        let mut delivery = Delivery { socket: self, shared, receiver, arrived_micros, delivered };
        (!delivery.socket.is_closed() && delivery.reload_read()).then_some(delivery)
    }

    /// Refills the ring and ends congestion as the client reads. Says whether anything changed.
    pub(super) fn serve_reader(self: &Arc<Self>, shared: &Shared, journal: &mut Journal) -> bool {
        let Some(mut delivery) = Arc::clone(self).open_delivery(shared) else { return false };
        let before = (delivery.receiver.tail, delivery.receiver.stall);
        delivery.refill();
        let tail = delivery.receiver.tail;
        (tail, delivery.commit(journal)) != before
    }

    /// Makes the socket readable without a message.
    pub(super) fn nudge(self: &Arc<Self>, shared: &Shared, journal: &mut Journal) {
        let Some(mut delivery) = Arc::clone(self).open_delivery(shared) else { return };
        let record = Record { kind: Kind::Nudge, ..Record::message(Host::default(), 0, 0) };
        let receiver = &mut *delivery.receiver;
        let is_spare = receiver.nudged_at == receiver.tail.position
            && self.mapping().header.receiving.is_far_behind(receiver.tail);
        // A ring with no room for it is readable already.
        if !is_spare
            && let Some(placed) =
                self.mapping().receive_ring.place(receiver.tail, receiver.read, &record)
        {
            (receiver.tail, receiver.nudged_at) = (placed.tail, placed.tail.position);
        }
        delivery.commit(journal);
    }

    /// Whether a message that found no room could now be delivered.
    pub fn can_take_any_message(&self, shared: &Shared) -> bool {
        let receiver = self.receiver.lock();
        let read = self.mapping().header.receiving.read.load(Acquire);
        let ring_is_free = receiver.overflow.is_empty()
            && receiver.tail.used_bytes(read.min(receiver.tail.position)) < RING_BYTES as u64 / 4;
        self.is_closed()
            || ring_is_free
            || shared.storage.pool.check(self.overflow_account(), 2 * MAX_RECORD_BLOCKS).is_ok()
    }

    fn overflow_account(&self) -> Account {
        Account { purpose: Purpose::Overflow, uid: self.owner.uid }
    }

    pub(super) fn close_receiver(&self, shared: &Shared, journal: &mut Journal) {
        let mut receiver = self.receiver.lock();
        // A late caller must not write: the slot may be another socket's by now.
        if self.closed.swap(true, SeqCst) {
            return;
        }
        journal.set(self.id.word(field::CLOSED), [1]);
        journal.set(self.id.word(field::OVERFLOW), Log::default().root());
        journal.commit();
        receiver.overflow = Log::default();
        if let (Some(_), Some(binding)) = (receiver.stall.take(), self.binding()) {
            shared.congestion.relieve(binding.host, binding.port);
            self.counters.add(Counter::Unstalls, 1);
        }
    }

    pub(super) fn republish_receive_ring(&self) {
        let (tail, header) = (self.receiver.lock().tail, self.mapping().header);
        self.publish_tail(tail);
        // The crash may have fallen between a batch and its edge.
        if header.options.flags.load(Relaxed) & option::EDGE_TRIGGERED != 0
            && header.receiving.read.load(Acquire) != tail.position
        {
            let serial = header.delivered.tail.latest_serial();
            self.send_token(Token { position: tail.position, serial });
        }
        self.awaits_reader.store(true, SeqCst);
    }

    fn publish_tail(&self, tail: Tail) {
        let header = self.mapping().header;
        let edge_triggered = header.options.flags.load(Relaxed) & option::EDGE_TRIGGERED != 0;
        header.delivered.tail.publish(tail, edge_triggered, |token| self.send_token(token));
        crash::step();
        wake(&header.signals.readable);
    }

    fn unread_bytes(&self, receiver: &Receiver, read: u64) -> u64 {
        let read_bytes = self.mapping().header.receiving.read_bytes.at(read);
        receiver.delivered_bytes.saturating_sub(read_bytes)
    }

    /// The payload that the client has not read, and whether the port is congested.
    pub(super) fn receive_queue(&self) -> (u64, bool) {
        let receiver = self.receiver.lock();
        let read = self.mapping().header.receiving.read.load(Acquire);
        (self.unread_bytes(&receiver, read), receiver.stall.is_some())
    }

    /// The oldest messages that the client has not read.
    pub fn unread_messages(&self, most: usize) -> Vec<admin::Message> {
        let Some(binding) = self.binding().filter(|_| !self.is_closed()) else { return Vec::new() };
        let (receiver, mapping) = (self.receiver.lock(), self.mapping());
        // The client can write nonsense there, which only ends the list.
        let entry_at = |position| {
            receiver.tail.check(position).ok()?;
            mapping.receive_ring.peek(position, receiver.tail).ok()?
        };
        let first = entry_at(mapping.header.receiving.read.load(Acquire));
        let in_ring = std::iter::successors(first, |entry| entry_at(entry.next));
        let overflow = &receiver.overflow;
        let in_overflow = overflow.records().filter_map(|logged| header_of(overflow, &logged));
        let records = in_ring.map(|entry| entry.record).chain(in_overflow);
        let describe = |record: Record| admin::Message {
            sequence: 0,
            length: record.length,
            local: binding.host.ip(),
            local_port: binding.port,
            remote: record.host.ip(),
            remote_port: record.port,
            tos: 0,
        };
        records.filter(|record| record.kind == Kind::Message).take(most).map(describe).collect()
    }

    pub(super) fn trim_receive_ring(&self) {
        let Some(mut receiver) = self.receiver.try_lock() else { return };
        let position = receiver.tail.position;
        if receiver.trim_mark.0 != position {
            receiver.trim_mark = (position, position < KEPT_RING_BYTES as u64);
        } else if !receiver.trim_mark.1
            && self.mapping().header.receiving.read.load(Acquire) == position
        {
            let ring = RECEIVE_RING_OFFSET;
            self.file.discard(ring + KEPT_RING_BYTES..ring + RING_BYTES);
            receiver.trim_mark.1 = true;
        }
    }
}

impl Delivery<'_> {
    /// The socket being delivered to.
    pub fn socket(&self) -> &Arc<Socket> {
        &self.socket
    }

    fn reload_read(&mut self) -> bool {
        let read = self.socket.mapping().header.receiving.read.load(Acquire);
        let checked = self.receiver.tail.check(read).map(|()| self.receiver.read = read);
        checked.map_err(|error| self.socket.fault(self.shared, error.into())).is_ok()
    }

    /// Adds a message from `host` and `port`, unless it needs overflow room that is not there.
    #[inline(always)]
    pub fn push(
        &mut self,
        host: Host,
        port: u16,
        incoming: Incoming,
        payload: View<'_>,
    ) -> Result<(), Exhausted> {
        let words = incoming.encode();
        let attachment = if incoming == Incoming::default() { &[] } else { &words[..] };
        let record = Record {
            attachment_words: attachment.len() as u8,
            arrived_micros: self.arrived_micros,
            ..Record::message(host, port, payload.len() as u32)
        };
        let receiver = &mut *self.receiver;
        let ring = self.socket.mapping().receive_ring;
        let in_turn = receiver.overflow.is_empty();
        if let Some(placed) =
            in_turn.then(|| ring.place(receiver.tail, receiver.read, &record)).flatten()
        {
            placed.attachment.iter().zip(words).for_each(|(word, v)| word.store(v, Relaxed));
            placed.payload.copy_from(payload);
            receiver.tail = placed.tail;
        } else {
            let account = self.socket.overflow_account();
            let ([a, b, c, d], [e, f]) = (record.encode(), words);
            let head = &[a, b, c, d, e, f][..Record::WORDS + attachment.len()];
            receiver.overflow.append(&self.shared.storage, account, head, payload)?;
            receiver.overflow_ring_bytes += record.ring_bytes() as u64;
            self.socket.counters.add(Counter::Overflowed, 1);
        }
        self.delivered += Load::of(payload.len());
        Ok(())
    }

    /// Moves messages from the overflow log to the ring.
    fn refill(&mut self) {
        let receiver = &mut *self.receiver;
        let ring = self.socket.mapping().receive_ring;
        let mut moved_bytes = 0;
        while let Some(logged) = receiver.overflow.get(receiver.overflow.head()) {
            let record = header_of(&receiver.overflow, &logged).expect("the daemon wrote it");
            let room = (moved_bytes < REFILL_BYTES)
                .then(|| ring.place(receiver.tail, receiver.read, &record));
            let Some(placed) = room.flatten() else { break };
            let attachment = &receiver.overflow.head_words(&logged)[Record::WORDS..];
            for (word, stored) in placed.attachment.iter().zip(attachment) {
                word.store(stored.load(Relaxed), Relaxed);
            }
            for (offset, piece) in receiver.overflow.payload(&logged) {
                placed.payload.slice(offset, piece.len()).copy_from(piece);
            }
            receiver.tail = placed.tail;
            receiver.overflow.advance_head(logged.next);
            moved_bytes += record.ring_bytes() as u64;
        }
        receiver.overflow_ring_bytes -= moved_bytes;
    }

    /// Commits the messages together with whatever else the journal lists, and tells the client.
    /// Returns the serial number of the stall if the port is congested.
    #[inline]
    pub fn commit(self, journal: &mut Journal) -> Option<u64> {
        self.commit_with(journal, || ())
    }

    /// The same, with a step `between` the commit and the telling.
    pub fn commit_with(mut self, journal: &mut Journal, between: impl FnOnce()) -> Option<u64> {
        let (socket, receiver) = (&self.socket, &mut *self.receiver);
        let Tail { position, skip_from } = receiver.tail;
        let stored_position = self.shared.storage.state.load(socket.id.word(field::RECEIVER));
        receiver.delivered_bytes += self.delivered.bytes;
        journal
            .set(socket.id.word(field::RECEIVER), [position, skip_from, receiver.delivered_bytes]);
        journal.set(socket.id.word(field::OVERFLOW), receiver.overflow.root());
        journal.commit();
        between();
        receiver.overflow.release();
        socket.counters.add(Counter::SocketMessagesReceived, self.delivered.messages);
        socket.counters.add(Counter::SocketBytesReceived, self.delivered.bytes);
        self.review_congestion();
        if position != stored_position {
            self.socket.publish_tail(self.receiver.tail);
        }
        self.receiver.stall
    }

    /// Marks or clears the port, and tells the client at what point to ring.
    fn review_congestion(&mut self) {
        let (socket, receiver) = (&self.socket, &mut *self.receiver);
        let Some(Binding { host, port, .. }) = socket.binding() else { return };
        let buffer_bytes = socket.receive_buffer_bytes();
        let unread_bytes = socket.unread_bytes(receiver, receiver.read);
        let real_bytes = receiver.tail.used_bytes(receiver.read) + receiver.overflow_ring_bytes;
        // As in Linux: congested above the buffer size, and relieved below half of it.
        let low_water_bytes = (buffer_bytes / 2).max(1);
        let real_limit_bytes = buffer_bytes + REAL_SLACK_BYTES;
        if receiver.stall.is_none() {
            if unread_bytes > buffer_bytes || real_bytes > real_limit_bytes {
                receiver.stall = Some(self.shared.congestion.stall(host, port));
                socket.counters.add(Counter::Stalls, 1);
            }
        } else if unread_bytes < low_water_bytes && real_bytes < real_limit_bytes / 2 {
            receiver.stall = None;
            self.shared.congestion.relieve(host, port);
            socket.counters.add(Counter::Unstalls, 1);
        }

        let awaits_bytes = receiver.stall.is_some() && unread_bytes >= low_water_bytes;
        let awaits_room =
            !receiver.overflow.is_empty() || receiver.stall.is_some() && !awaits_bytes;
        if !(awaits_bytes || awaits_room || socket.awaits_reader.load(Relaxed)) {
            return;
        }
        let at_bytes = awaits_bytes.then(|| receiver.delivered_bytes - low_water_bytes + 1);
        let at_position =
            awaits_room.then(|| (receiver.read + REFILL_BYTES).min(receiver.tail.position));
        let (at_bytes, at_position) =
            (at_bytes.unwrap_or(u64::MAX), at_position.unwrap_or(u64::MAX));
        let header = socket.mapping().header;
        socket.awaits_reader.store(awaits_bytes || awaits_room, SeqCst);
        if header.delivered.watermarks.set(&header.receiving, receiver.read, at_position, at_bytes)
        {
            socket.poke();
        }
    }
}

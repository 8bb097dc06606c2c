//! A session's unacknowledged messages, in the order of their sequence numbers.
//!
//! The log holds messages and not frames, because acks, flags and packing differ each time that a
//! message is sent. The parked log is of the same type, but no link is ever given its messages.

use std::ops::Range;

use rds_proto::client::Cookie;
use rds_proto::memory::View;
use rds_proto::wire::Extension;
use rdsd_base::{Load, Outstanding};
use rdsd_store::layout::{Account, BLOCK_BYTES, Envelope, LogRoot, Origin, Unacknowledged};
use rdsd_store::{
    Allowance, Block, Damage, Exhausted, Journal, Log, Record, SocketId, Storage, Uid,
};

/// A log is rewritten when dead messages take more than this, and more than the live ones.
const TOLERATED_DEAD_BYTES: u64 = 4 * BLOCK_BYTES as u64;

/// A logged message.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub record: Record,
    pub sequence: u64,
    pub envelope: Envelope,
    pub origin: Origin,
}

impl Message {
    /// The offer that it carries.
    pub fn offer(&self) -> Option<Cookie> {
        self.envelope.extensions.iter().find_map(|extension| match extension {
            Extension::RdmaDestination { key, offset } => Some(Cookie::new(key, offset)),
            _ => None,
        })
    }

    /// Whether a READ or WRITE goes ahead of it.
    #[inline]
    pub fn follows_transfer(&self) -> bool {
        let extensions = &self.envelope.extensions;
        !extensions.is_empty() && matches!(extensions.first(), Some(Extension::Rdma { .. }))
    }

    /// What it counts for with its socket.
    #[inline(always)]
    pub fn outstanding(&self) -> Outstanding {
        let is_buffered = self.origin == Origin::Sender;
        let buffered = if is_buffered { Load::of(self.record.length) } else { Load::default() };
        Outstanding { buffered, messages: 1 }
    }
}

#[derive(Debug, Default)]
pub struct SendLog {
    log: Log<Unacknowledged>,
    /// The position of the first message that the link has not been given.
    cursor: u64,
    live: Load,
    /// The live messages before the cursor.
    in_flight: Load,
    /// Messages that have left the log, by socket. They are credited once that is committed.
    credits: Vec<(SocketId, Outstanding)>,
}

impl SendLog {
    pub fn recover(storage: &Storage, root: LogRoot) -> Result<Self, Damage> {
        let mut log = Self { log: Log::recover(storage, root)?, ..Self::default() };
        log.live = log.messages().map(|message| Load::of(message.record.length)).sum();
        Ok(log)
    }

    #[inline]
    pub fn root(&self) -> LogRoot {
        self.log.root()
    }

    /// Frees the blocks that the committed root no longer reaches.
    #[inline]
    pub fn release(&mut self) {
        self.log.release();
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.log.is_empty()
    }

    /// Whether any record follows `message`.
    #[inline]
    pub fn has_more_after(&self, message: &Message) -> bool {
        message.record.next != self.log.tail()
    }

    /// What has not been sent, and what has been sent and awaits an ack.
    pub fn loads(&self) -> (Load, Load) {
        let mut queued = self.live;
        queued -= self.in_flight;
        (queued, self.in_flight)
    }

    /// Takes what is owed to sockets for messages that have left the log.
    #[inline]
    pub fn take_credits(&mut self) -> impl Iterator<Item = (SocketId, Outstanding)> {
        self.credits.drain(..)
    }

    #[inline(always)]
    pub fn append(
        &mut self,
        storage: &Storage,
        payer: (Account, Allowance),
        message: &Unacknowledged,
        payload: View<'_>,
    ) -> Result<(), Exhausted> {
        self.log.append(storage, payer, message, payload)?;
        self.live += Load::of(payload.len());
        Ok(())
    }

    /// Adds a copy of a message of `source`, under a new number. Unless its `sender` is known,
    /// whoever pays for the original's block pays for the copy.
    pub fn append_copy(
        &mut self,
        storage: &Storage,
        sender: Option<Uid>,
        (sequence, origin): (u64, Origin),
        (source, message): (&Self, &Message),
    ) -> Result<u64, Exhausted> {
        let (position, envelope) = (self.log.tail(), message.envelope);
        let copy = Unacknowledged { sequence, envelope, origin };
        let payer =
            sender.map_or_else(|| source.log.payer_of(storage, &message.record), Account::Send);
        self.log.append_copy(storage, payer, &copy, (&source.log, &message.record))?;
        self.live += Load::of(message.record.length);
        Ok(position)
    }

    /// Takes back the messages from `position` on, which no commit has covered.
    pub fn truncate(&mut self, position: u64) {
        self.live -= self.log.records_from(position).map(|record| Load::of(record.length)).sum();
        self.log.truncate(position);
    }

    #[inline(always)]
    fn message(&self, record: Record) -> Message {
        let Unacknowledged { sequence, envelope, origin } = self.log.metadata(&record);
        Message { record, sequence, envelope, origin }
    }

    /// The message that starts at `position`.
    pub fn at(&self, position: u64) -> Message {
        self.message(self.log.get(position).expect("the position is a message's"))
    }

    /// The number of the oldest live message.
    #[inline]
    pub fn oldest(&self) -> Option<u64> {
        self.messages().next().map(|message| message.sequence)
    }

    /// Appends a message's payload to `out`.
    #[inline(always)]
    pub fn copy_payload(&self, message: &Message, out: &mut Vec<u8>) {
        self.log.payload(&message.record).for_each(|(_, piece)| piece.view().append_to(out));
    }

    /// Where a message's payload lies.
    #[inline]
    pub fn pieces(&self, message: &Message) -> impl Iterator<Item = (&Block, Range<usize>)> {
        self.log.pieces(&message.record)
    }

    fn messages_in(&self, positions: Range<u64>) -> impl Iterator<Item = Message> {
        let records = self.log.records_from(positions.start);
        let live = records.take_while(move |r| r.position < positions.end).filter(|r| !r.dead);
        live.map(|record| self.message(record))
    }

    /// The live messages.
    pub fn messages(&self) -> impl Iterator<Item = Message> {
        self.messages_in(self.log.head()..self.log.tail())
    }

    /// The live messages that the link has been given, or those that it has not.
    pub fn messages_where(&self, sent: bool) -> impl Iterator<Item = Message> {
        let cursor = self.cursor.max(self.log.head());
        self.messages_in(if sent { self.log.head()..cursor } else { cursor..self.log.tail() })
    }

    /// The next live message that the link has not been given.
    #[inline(always)]
    pub fn next_unsent(&mut self) -> Option<Message> {
        self.cursor = self.cursor.max(self.log.head());
        loop {
            let record = self.log.get(self.cursor)?;
            if !record.dead {
                return Some(self.message(record));
            }
            self.cursor = record.next;
        }
    }

    /// The link has been given the message that [`SendLog::next_unsent`] returned.
    #[inline]
    pub fn mark_sent(&mut self, message: &Message) {
        self.cursor = message.record.next;
        self.in_flight += Load::of(message.record.length);
    }

    /// Passes over the message that [`SendLog::next_unsent`] returned, which has been moved. It
    /// reads as live until the commit.
    pub fn skip(&mut self, message: &Message) {
        self.cursor = message.record.next;
    }

    /// Makes every message unsent again.
    pub fn rewind(&mut self) {
        (self.cursor, self.in_flight) = (0, Load::default());
    }

    #[inline(always)]
    fn retire(&mut self, message: &Message, credit: Outstanding) {
        let load = Load::of(message.record.length);
        self.live -= load;
        if message.record.position < self.cursor {
            self.in_flight -= load;
        }
        match (message.envelope.owner, self.credits.last_mut()) {
            (Some(owner), Some((last, sum))) if *last == owner => *sum += credit,
            (Some(owner), _) if credit != Outstanding::default() => {
                self.credits.push((owner, credit))
            }
            _ => {}
        }
    }

    /// The same for a message that lives on in another log. It only leaves its send buffer.
    fn retire_moved(&mut self, message: &Message) {
        self.retire(message, Outstanding { messages: 0, ..message.outstanding() });
    }

    /// Kills a message with the commit that puts its copy in another log.
    pub fn kill_moved(&mut self, journal: &mut Journal, message: &Message) {
        self.log.kill_with(journal, &message.record);
        self.retire_moved(message);
    }

    /// Removes every message, with the commit that puts their copies in another log.
    pub fn clear_moved(&mut self) {
        while let Some(record) = self.log.get(self.log.head()) {
            if !record.dead {
                self.retire_moved(&self.message(record));
            }
            self.log.advance_head(record.next);
        }
    }

    /// Kills a message with the commit that delivers it.
    pub fn kill_delivered(&mut self, journal: &mut Journal, message: &Message) {
        self.log.kill_with(journal, &message.record);
        self.retire(message, message.outstanding());
    }

    /// Removes the messages up to number `last`, and any dead ones that follow. Returns how many of
    /// them were live.
    pub fn remove_through(&mut self, last: u64) -> u64 {
        let before = self.live.messages;
        while let Some(record) = self.log.get(self.log.head()) {
            if !record.dead {
                let message = self.message(record);
                if message.sequence > last {
                    break;
                }
                self.retire(&message, message.outstanding());
            }
            self.log.advance_head(record.next);
        }
        before - self.live.messages
    }

    /// Removes the dead messages that come before every live one.
    pub fn remove_dead(&mut self) {
        self.remove_through(0);
    }

    /// Kills a message at once, unless it is dead already.
    pub fn kill(&mut self, message: &Message) {
        if self.log.get(message.record.position).is_some_and(|record| !record.dead) {
            self.log.kill(&message.record);
            self.retire(message, message.outstanding());
        }
    }

    /// Kills the `doomed` messages and counts them. What the link has been given still goes out.
    pub fn cancel(&mut self, doomed: impl Fn(&Message) -> bool) -> u64 {
        let before = self.live.messages;
        let mut position = self.log.head();
        while let Some(record) = self.log.get(position) {
            let message = self.message(record);
            if !record.dead && doomed(&message) {
                self.kill(&message);
            }
            position = record.next;
        }
        before - self.live.messages
    }

    /// If dead messages waste most of the log, moves the live ones to new blocks. It then
    /// returns the old log, which must be kept until the new root is committed.
    ///
    /// Unlinking the dead blocks would not do, since one small live message would keep a whole one.
    pub fn compact(&mut self, storage: &Storage) -> Option<Log<Unacknowledged>> {
        let live_bytes = self.live.real_bytes();
        let dead_bytes = (self.log.tail() - self.log.head()).saturating_sub(live_bytes);
        if dead_bytes <= live_bytes.max(TOLERATED_DEAD_BYTES) {
            return None;
        }
        let (mut compacted, mut cursor) = (Log::default(), 0);
        for record in self.log.records().filter(|record| !record.dead) {
            compacted
                .append_copy(
                    storage,
                    self.log.payer_of(storage, &record),
                    &self.log.metadata(&record),
                    (&self.log, &record),
                )
                .ok()?;
            if record.position < self.cursor {
                cursor = compacted.tail();
            }
        }
        self.cursor = cursor;
        Some(std::mem::replace(&mut self.log, compacted))
    }
}

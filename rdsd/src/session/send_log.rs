//! A session's unacknowledged messages, in sequence order.
//!
//! The log holds what a message is, not its frames: acks, flags and packing differ at each send.

use std::sync::atomic::Ordering::Relaxed;

use rds_proto::memory::View;
use rds_proto::wire::Extensions;

use crate::log::{Log, Record, Storage};
use crate::pool::{Account, BLOCK_BYTES, Exhausted};
use crate::socket::{Load, SocketId};
use crate::state::Unusable;

const WANTS_ACK: u64 = 1 << 32;
/// A log is rewritten when cancelled messages take more than this and more than live ones.
const TOLERATED_DEAD_BYTES: u64 = 4 * BLOCK_BYTES as u64;

/// What is logged with a payload.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    /// The sending socket; none for the daemon's own pings and pongs.
    pub owner: Option<SocketId>,
    /// The sending port.
    pub source_port: u16,
    /// The receiving port.
    pub destination_port: u16,
    /// Whether to ask the peer for a prompt ack.
    pub wants_ack: bool,
    /// The header's extensions.
    pub extensions: Extensions,
}

/// A logged message.
#[derive(Clone, Copy, Debug)]
pub(super) struct Message {
    pub record: Record,
    pub sequence: u64,
    pub envelope: Envelope,
}

/// Messages that have left the log, by socket. They are credited once that is committed.
pub(super) type Credits = Vec<(SocketId, Load)>;

#[derive(Debug, Default)]
pub(super) struct SendLog {
    pub log: Log,
    /// The position of the first message not yet given to the link.
    cursor: u64,
    live: Load,
    /// The live messages before the cursor.
    in_flight: Load,
}

impl SendLog {
    pub fn recover(storage: &Storage, root: [u64; 3]) -> Result<Self, Unusable> {
        let mut log = Self { log: Log::recover(storage, root)?, ..Self::default() };
        if !log.log.records().all(|record| matches!(log.log.head_words(&record).len(), 3 | 5)) {
            return Err(Unusable::Damaged("a send log is broken"));
        }
        log.live = log.messages().fold(Load::default(), |mut live, message| {
            live += Load::of(message.record.length);
            live
        });
        Ok(log)
    }

    /// What is not yet sent, and what awaits an ack.
    pub fn loads(&self) -> (Load, Load) {
        let mut queued = self.live;
        queued -= self.in_flight;
        (queued, self.in_flight)
    }

    #[inline(always)]
    pub fn append(
        &mut self,
        storage: &Storage,
        account: Account,
        sequence: u64,
        envelope: &Envelope,
        payload: View<'_>,
    ) -> Result<(), Exhausted> {
        let fields = u64::from(envelope.source_port)
            | u64::from(envelope.destination_port) << 16
            | if envelope.wants_ack { WANTS_ACK } else { 0 };
        let extensions = u128::from_le_bytes(envelope.extensions.0);
        let owner = envelope.owner.map_or(0, |owner| owner.0);
        let head = [sequence, owner, fields, extensions as u64, (extensions >> 64) as u64];
        let head = if envelope.extensions.is_empty() { &head[..3] } else { &head[..] };
        self.log.append(storage, account, head, payload)?;
        self.live += Load::of(payload.len());
        Ok(())
    }

    #[inline(always)]
    fn message(&self, record: Record) -> Message {
        let head = self.log.head_words(&record);
        let word = |index: usize| head.get(index).map_or(0, |word| word.load(Relaxed));
        let (owner, fields) = (word(1), word(2));
        let extensions = u128::from(word(3)) | u128::from(word(4)) << 64;
        let envelope = Envelope {
            owner: (owner != 0).then_some(SocketId(owner)),
            source_port: fields as u16,
            destination_port: (fields >> 16) as u16,
            wants_ack: fields & WANTS_ACK != 0,
            extensions: Extensions(extensions.to_le_bytes()),
        };
        Message { record, sequence: word(0), envelope }
    }

    /// The live messages.
    pub fn messages(&self) -> impl Iterator<Item = Message> {
        self.log.records().filter(|record| !record.dead).map(|record| self.message(record))
    }

    /// The live messages that the link has been given, or those that it has not.
    pub fn messages_where(&self, sent: bool) -> impl Iterator<Item = Message> {
        let cursor = self.cursor.max(self.log.head());
        let (start, end) = if sent { (self.log.head(), cursor) } else { (cursor, self.log.tail()) };
        std::iter::successors(self.log.get(start), |record| self.log.get(record.next))
            .take_while(move |record| record.position < end)
            .filter(|record| !record.dead)
            .map(|record| self.message(record))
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

    /// Makes every message unsent again.
    pub fn rewind(&mut self) {
        (self.cursor, self.in_flight) = (0, Load::default());
    }

    #[inline(always)]
    fn retire(&mut self, message: &Message, credits: &mut Credits) {
        let load = Load::of(message.record.length);
        self.live -= load;
        if message.record.position < self.cursor {
            self.in_flight -= load;
        }
        match (message.envelope.owner, credits.last_mut()) {
            (Some(owner), Some((last, sum))) if *last == owner => *sum += load,
            (Some(owner), _) => credits.push((owner, load)),
            (None, _) => {}
        }
    }

    /// Removes the messages up to number `last`, and any dead ones that follow. Counts the live.
    pub fn remove_through(&mut self, last: u64, credits: &mut Credits) -> u64 {
        let before = self.live.messages;
        while let Some(record) = self.log.get(self.log.head()) {
            if !record.dead {
                let message = self.message(record);
                if message.sequence > last {
                    break;
                }
                self.retire(&message, credits);
            }
            self.log.advance_head(record.next);
        }
        before - self.live.messages
    }

    /// Kills the message that [`SendLog::next_unsent`] returned, unless it is dead already.
    pub fn kill(&mut self, message: &Message, credits: &mut Credits) {
        if self.log.get(message.record.position).is_some_and(|record| !record.dead) {
            self.log.kill(&message.record);
            self.retire(message, credits);
        }
    }

    /// Kills the `doomed` messages and counts them. What the link has been given still goes out.
    pub fn cancel(&mut self, doomed: impl Fn(&Envelope) -> bool, credits: &mut Credits) -> u64 {
        let before = self.live.messages;
        let mut position = self.log.head();
        while let Some(record) = self.log.get(position) {
            let message = self.message(record);
            if !record.dead && doomed(&message.envelope) {
                self.log.kill(&record);
                self.retire(&message, credits);
            }
            position = record.next;
        }
        self.remove_through(0, credits);
        before - self.live.messages
    }

    /// If cancelled messages waste most of the log, moves the live ones to new blocks and returns
    /// the old log, to be dropped once the new root is committed.
    ///
    /// Unlinking dead blocks would not do: one small live message would keep a whole block.
    pub fn compact(&mut self, storage: &Storage) -> Option<Log> {
        let live_bytes = self.live.real_bytes();
        let dead_bytes = (self.log.tail() - self.log.head()).saturating_sub(live_bytes);
        if dead_bytes <= live_bytes.max(TOLERATED_DEAD_BYTES) {
            return None;
        }
        let (mut compacted, mut cursor) = (Log::default(), 0);
        for record in self.log.records().filter(|record| !record.dead) {
            compacted.append_copy(storage, &self.log, &record).ok()?;
            if record.position < self.cursor {
                cursor = compacted.tail();
            }
        }
        self.cursor = cursor;
        Some(std::mem::replace(&mut self.log, compacted))
    }
}

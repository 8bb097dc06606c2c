//! The send buffer, which is a pair of counters: bytes that the client sent, and bytes credited.
//!
//! Credit is not stored. It is what was taken from the ring less what is still in the logs.

use std::ops::{AddAssign, SubAssign};
use std::sync::atomic::Ordering::SeqCst;

use rds_proto::client::RING_BYTES;

use super::{Socket, wake};
use crate::state::crash;

/// What the head of a message takes in a log.
const RECORD_OVERHEAD_BYTES: u64 = 32;

/// An amount of messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    /// How many.
    pub messages: u64,
    /// Their payload.
    pub bytes: u64,
}

impl Load {
    /// One message.
    #[inline]
    pub fn of(payload_bytes: usize) -> Self {
        Self { messages: 1, bytes: payload_bytes as u64 }
    }

    /// The memory that the messages take, which empty ones do too.
    #[inline]
    pub fn real_bytes(self) -> u64 {
        self.bytes + self.messages * RECORD_OVERHEAD_BYTES
    }
}

impl AddAssign for Load {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.messages += other.messages;
        self.bytes += other.bytes;
    }
}

impl SubAssign for Load {
    #[inline]
    fn sub_assign(&mut self, other: Self) {
        self.messages -= other.messages;
        self.bytes -= other.bytes;
    }
}

#[derive(Debug)]
pub(super) struct Credit {
    /// The send ring's committed read position.
    read: u64,
    /// The payload before that position.
    taken_bytes: u64,
    /// What the logs hold of it.
    logged: Load,
}

impl Credit {
    pub(super) fn new(read: u64, taken_bytes: u64) -> Self {
        Self { read, taken_bytes, logged: Load::default() }
    }

    fn credited_bytes(&self) -> u64 {
        self.taken_bytes.wrapping_sub(self.logged.bytes)
    }
}

impl Socket {
    /// Tells the client that its ring is drained to `read`, of which `logged` went to a log and
    /// the rest has arrived. Call it after the commit and before that log is unlocked.
    pub(super) fn publish_taken(&self, read: u64, taken_bytes: u64, logged: Load) {
        self.update_credit(|credit| {
            (credit.read, credit.taken_bytes) = (read, taken_bytes);
            credit.logged += logged;
        });
    }

    /// Recovery: counts messages found in a log.
    pub fn charge(&self, load: Load) {
        self.credit.lock().logged += load;
    }

    /// Frees the send buffer of messages that were acknowledged or cancelled.
    pub fn credit(&self, load: Load) {
        self.update_credit(|credit| credit.logged -= load);
        if self.plugged.load(SeqCst) {
            self.poke();
        }
    }

    fn update_credit(&self, change: impl FnOnce(&mut Credit)) {
        let header = self.mapping().header;
        crash::step();
        {
            let mut credit = self.credit.lock();
            change(&mut credit);
            header.drained.publish(
                credit.read,
                credit.credited_bytes(),
                credit.logged.messages == 0,
            );
        }
        crash::step();
        wake(&header.signals.writable);
    }

    /// What the logs hold of this socket's.
    pub(super) fn logged(&self) -> Load {
        self.credit.lock().logged
    }

    /// Payload that the client has sent and that is not yet credited.
    pub(super) fn send_queue_bytes(&self) -> u64 {
        let credited_bytes = self.credit.lock().credited_bytes();
        let sending = &self.mapping().header.sending;
        sending.sent_bytes.at(sending.tail.load().position).saturating_sub(credited_bytes)
    }

    /// Whether the client could send a message of any size.
    pub(super) fn has_send_room(&self) -> bool {
        let (read, tail) = (self.credit.lock().read, self.mapping().header.sending.tail.load());
        tail.check(read).is_ok()
            && tail.used_bytes(read) < RING_BYTES as u64 / 4
            && self.send_queue_bytes() < self.send_buffer_bytes()
    }
}

//! A socket's send buffer, which is no memory but a pair of counters: the bytes that the client has
//! sent, and the bytes that it has been credited.
//!
//! Credit is not stored. It is what was taken from the ring, less what is still in the logs
//! and has never been parked.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rds_proto::client::{MAX_BUFFER_BYTES, RING_BYTES};
use rdsd_base::{Load, Outstanding};
use rdsd_store::crash;
use rdsd_store::layout::SendCursor;

use crate::Endpoint;

#[derive(Debug)]
struct Credit {
    /// How far the draining of the ring is committed.
    taken: SendCursor,
    /// What the sessions hold of that.
    logged: Outstanding,
}

impl Credit {
    fn credited_bytes(&self) -> u64 {
        self.taken.taken_bytes.wrapping_sub(self.logged.buffered.bytes)
    }
}

/// Keeps account of what a socket has sent and is still unacknowledged. Its lock is a leaf.
pub struct SendBuffer {
    endpoint: Arc<Endpoint>,
    credit: Mutex<Credit>,
}

impl SendBuffer {
    pub(crate) fn new(endpoint: Arc<Endpoint>, taken: SendCursor) -> Self {
        Self { endpoint, credit: Mutex::new(Credit { taken, logged: Outstanding::default() }) }
    }

    /// The size that the client has asked for.
    #[inline]
    pub fn capacity_bytes(&self) -> u64 {
        let asked = self.endpoint.header().options.send_buffer_bytes.load(Relaxed);
        asked.min(MAX_BUFFER_BYTES).into()
    }

    /// What the sessions hold of this socket's messages.
    #[inline]
    pub fn logged(&self) -> Outstanding {
        self.credit.lock().logged
    }

    /// Recovery: counts messages that were found in a log.
    pub fn charge(&self, found: Outstanding) {
        self.credit.lock().logged += found;
    }

    /// Makes the next flush fail, since a message that has been taken is about to be dropped.
    pub fn note_loss(&self) {
        self.note_loss_before(self.credit.lock().taken.read);
    }

    /// The same for a message that lies before this `position` of the ring.
    pub(crate) fn note_loss_before(&self, position: u64) {
        self.endpoint.header().drained.lost_before.fetch_max(position, Relaxed);
        crash::step();
    }

    /// Takes account of messages that were acknowledged, parked, cancelled or dropped.
    pub fn credit(&self, settled: Outstanding) {
        self.update(|credit| credit.logged -= settled);
        if self.endpoint.notifier.is_plugged() {
            self.endpoint.notifier.wake_worker();
        }
    }

    /// Tells the client that its ring is drained up to `taken`. Of the latest run, `logged` went to
    /// a log, and the rest has arrived.
    #[inline]
    pub(crate) fn publish_taken(&self, taken: SendCursor, logged: Load) {
        self.update(|credit| {
            credit.taken = taken;
            credit.logged += logged.into();
        });
    }

    #[inline]
    fn update(&self, change: impl FnOnce(&mut Credit)) {
        crash::step();
        {
            let mut credit = self.credit.lock();
            change(&mut credit);
            let (read, is_settled) = (credit.taken.read, credit.logged.messages == 0);
            self.endpoint.header().drained.publish(read, credit.credited_bytes(), is_settled);
        }
        crash::step();
        self.endpoint.notifier.wake_senders();
    }

    /// The payload that the client has sent and has not been credited for.
    pub(crate) fn used_bytes(&self) -> u64 {
        let credited_bytes = self.credit.lock().credited_bytes();
        let sending = &self.endpoint.header().sending;
        sending.sent_bytes.at(sending.tail.load().position).saturating_sub(credited_bytes)
    }

    /// Whether the client could send a message of any size.
    pub(crate) fn has_room(&self) -> bool {
        let (read, tail) =
            (self.credit.lock().taken.read, self.endpoint.header().sending.tail.load());
        tail.check(read).is_ok()
            && tail.used_bytes(read) < RING_BYTES as u64 / 4
            && self.used_bytes() < self.capacity_bytes()
    }
}

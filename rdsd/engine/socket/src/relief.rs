//! Wakes the senders of a socket when a congested port that they wait for is relieved.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use rds_proto::client::Board;
use rdsd_store::crash;

use crate::Endpoint;

/// The daemon's side of the ports that a socket's client has said it waits for.
pub struct ReliefWatch {
    endpoint: Arc<Endpoint>,
    /// Some port has been relieved since the last look.
    announced: AtomicBool,
    /// Whether this daemon has looked at all. Only the worker uses this and the next.
    has_looked: AtomicBool,
    /// The count of the client's registrations at the last look.
    seen_serial: AtomicU64,
}

impl ReliefWatch {
    pub(crate) fn new(endpoint: Arc<Endpoint>) -> Self {
        let (announced, has_looked, seen_serial) = Default::default();
        Self { endpoint, announced, has_looked, seen_serial }
    }

    /// Some port has been relieved, perhaps one that this socket waits for.
    pub fn announce(&self) {
        self.announced.store(true, SeqCst);
        self.endpoint.notifier.wake_worker();
    }

    /// Worker: wakes the senders whose ports are clear by now, and calls `nudge` if they asked for
    /// `POLLIN`. `subscribe` must have the next relief announced. Says whether one was.
    #[inline]
    pub fn settle(&self, board: &Board, subscribe: impl FnOnce(), nudge: impl FnOnce()) -> bool {
        let interest = &self.endpoint.header().interest;
        let (serial, announced) = (interest.serial(), self.announced.load(SeqCst));
        if !announced && self.seen_serial.load(Relaxed) == serial && self.has_looked.load(Relaxed) {
            return false;
        }
        self.seen_serial.store(serial, Relaxed);
        let is_first_look = !self.has_looked.swap(true, Relaxed);
        self.announced.swap(false, SeqCst);
        if interest.is_waiting() {
            // Before looking at the board, so that no relief can fall between the two.
            subscribe();
        }
        let noticed = interest.settle(|class| board.reliefs[class].load(SeqCst));
        crash::step();
        // The last daemon may have set a notice and died before it sent the nudge.
        if noticed || is_first_look && interest.notice() != 0 {
            nudge();
        }
        self.endpoint.notifier.wake_senders();
        announced
    }
}

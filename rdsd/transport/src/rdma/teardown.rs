//! Carries a dropped link's queue pair back to the connector, which disconnects and destroys it.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};

use rds_verbs::QueuePair;
use rdsd_base::{LinkId, Loan};
use rdsd_store::Block;

use super::Wake;
use super::frames::Frames;
use super::receiver::ReceivePools;

/// A queue pair and the memory that it may still touch. Dropping this destroys the queue pair
/// first, and only then gives the memory back.
pub struct ClosingQueuePair {
    pub id: LinkId,
    pub pair: Option<QueuePair>,
    pub send_pool: Arc<Frames>,
    pub receive_pools: ReceivePools,
    pub _blocks: VecDeque<(Block, u64)>,
    pub _loans: VecDeque<(Loan, u64)>,
}

impl Drop for ClosingQueuePair {
    fn drop(&mut self) {
        match self.pair.take().map(QueuePair::into_buffers) {
            Some(Ok((sends, receives))) => {
                self.send_pool.give(sends);
                self.receive_pools.give(receives);
            }
            Some(Err(error)) => tracing::debug!("{error}"),
            None => {}
        }
    }
}

/// Where an established link sends its queue pair when it is dropped.
pub struct TeardownQueue {
    pub dropped: mpsc::Sender<ClosingQueuePair>,
    pub wake: Wake,
}

impl TeardownQueue {
    /// Hands the queue pair to the connector, or destroys it here if the connector is gone.
    pub fn send(self, closing: ClosingQueuePair) {
        if self.dropped.send(closing).is_ok() {
            (self.wake)();
        }
    }
}

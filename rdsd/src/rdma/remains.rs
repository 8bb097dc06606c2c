//! What is left of a link that no worker has.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};

use rds_verbs::QueuePair;

use super::Wake;
use super::frames::Frames;
use super::receiver::ReceivePools;
use crate::link::LinkId;
use crate::pool::Block;

/// A queue pair and the memory that it may still touch. Dropping this destroys the one and then
/// gives back the other.
pub struct Remains {
    pub id: LinkId,
    pub pair: Option<QueuePair>,
    pub send_pool: Arc<Frames>,
    pub receive_pools: ReceivePools,
    pub _blocks: VecDeque<(Block, u64)>,
}

impl Drop for Remains {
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

/// The way back to the connector, which disconnects before it drops the remains.
pub struct Farewell {
    pub dropped: mpsc::Sender<Remains>,
    pub wake: Wake,
}

impl Farewell {
    /// Hands the remains over, or drops them if the connector is gone.
    pub fn send(self, remains: Remains) {
        if self.dropped.send(remains).is_ok() {
            (self.wake)();
        }
    }
}

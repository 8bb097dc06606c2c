//! Carries a dropped link's queue pair back to the connector, which disconnects and destroys it.

use std::sync::mpsc;

use rds_verbs::{Buffer, QueuePair};
use rdsd_base::LinkId;
use rdsd_queues::{Remains, Wake};

use super::chunks::Frame;

/// A queue pair and the memory that it may still touch. Dropping this destroys the queue pair
/// first, and only then gives the memory back.
pub struct ClosingQueuePair {
    pub id: LinkId,
    pub pair: Option<QueuePair>,
    pub remains: Remains<Frame>,
    /// Whether a key was required of its peer, and never proved.
    pub is_strangers: bool,
}

impl Drop for ClosingQueuePair {
    fn drop(&mut self) {
        match self.pair.take().map(QueuePair::into_buffers) {
            Some(Ok((sends, receives))) => {
                let frames = |buffers: Vec<Buffer>| buffers.into_iter().map(Frame).collect();
                self.remains.give_back(frames(sends), frames(receives));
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

//! The receiving half of a link: polling, reassembly and reposting.

use std::sync::Arc;

use rds_proto::counters::{Counter, Counters};
use rds_proto::wire::Reassembler;
use rds_verbs::{CompletionError, POLL_BATCH, ReceiveQueue};

use super::frames::Frames;
use crate::link::{FrameSink, LinkError};

/// The receives of a new or quiet link.
pub const IDLE_RECEIVES: usize = 4;
/// The fewest of a link that has found those all filled.
const BUSY_RECEIVES: usize = 32;
/// Polls in one call, so that a busy link holds up no other.
const POLLS_PER_TURN: usize = 4;
/// The most frames that wait to be reposted together.
const REPOST_BATCH: usize = 16;

/// Why receiving stopped.
pub enum Fault {
    /// A work request failed.
    Completion(CompletionError),
    /// Anything else.
    Link(LinkError),
}

/// See the module's description.
pub struct Receiver {
    pub pool: Arc<Frames>,
    reassembler: Reassembler,
    /// How many frames the queue should hold.
    target: usize,
}

impl Receiver {
    pub fn new(pool: Arc<Frames>) -> Self {
        Self { pool, reassembler: Reassembler::default(), target: IDLE_RECEIVES }
    }

    /// Delivers a batch, and says whether anything arrived.
    pub fn receive(
        &mut self,
        queue: &mut ReceiveQueue,
        sink: &mut dyn FrameSink,
        counters: &Counters,
    ) -> Result<bool, Fault> {
        let mut arrived = 0;
        for _ in 0..POLLS_PER_TURN {
            let polled = queue.poll();
            // What arrived before an error is good.
            self.deliver(queue, sink).map_err(Fault::Link)?;
            let count = polled.map_err(Fault::Completion)?;
            if count == 0 {
                break;
            }
            arrived += count;
            self.target = grown(self.target, arrived, queue.depth());
            self.repost(queue, counters).map_err(Fault::Link)?;
            if count < POLL_BATCH {
                break;
            }
        }
        counters.add(Counter::Completions, arrived as u64);
        Ok(arrived > 0)
    }

    fn deliver(
        &mut self,
        queue: &mut ReceiveQueue,
        sink: &mut dyn FrameSink,
    ) -> Result<(), LinkError> {
        while let Some(send) = queue.front() {
            if let Some((header, payload)) = self.reassembler.push(send)?
                && sink.frame(&header, payload)?.is_break()
            {
                return Err(LinkError::lost("there was no room for what the peer sent"));
            }
            match queue.pop() {
                Some(frame) if queue.held() < self.target => drop(queue.push(frame)),
                surplus => self.pool.give(surplus),
            }
        }
        Ok(())
    }

    fn repost(&mut self, queue: &mut ReceiveQueue, counters: &Counters) -> Result<(), LinkError> {
        if queue.held() < self.target {
            self.pool.take_spare(self.target - queue.held(), |frame| drop(queue.push(frame)));
        }
        if queue.unposted() >= (queue.held() / 4).min(REPOST_BATCH) {
            counters.add(Counter::Refills, queue.post().map_err(LinkError::lost)? as u64);
        }
        Ok(())
    }

    /// A posted receive cannot be withdrawn, so the surplus goes back as it is used.
    pub fn shrink(&mut self) {
        self.target = IDLE_RECEIVES;
        self.reassembler.shrink();
    }
}

/// A backlog of a quarter of the queue means that a short stall would have emptied it.
fn grown(target: usize, backlog: usize, depth: usize) -> usize {
    let is_short = backlog * 4 > target && backlog >= IDLE_RECEIVES;
    if is_short { (target * 2).max(BUSY_RECEIVES) } else { target }.min(depth)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bursts_grow_the_queue_to_its_depth_and_an_opening_map_does_not() {
        assert_eq!(grown(IDLE_RECEIVES, 3, 255), IDLE_RECEIVES);
        assert_eq!(grown(IDLE_RECEIVES, IDLE_RECEIVES, 255), 32);
        assert_eq!((grown(32, 8, 255), grown(32, 9, 255)), (32, 64));
        assert_eq!(grown(128, 128, 255), 255);
    }
}

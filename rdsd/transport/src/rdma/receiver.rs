//! The receiving half of a link: polling, reassembly and reposting.

use std::sync::Arc;

use rds_proto::counters::{Counter, Counters};
use rds_proto::wire::{FRAME_BYTES, Reassembler, WideGrant, Widening};
use rds_verbs::{Buffer, CompletionError, POLL_BATCH, ReceiveQueue};
use rdsd_base::{FrameSink, LinkError};

use super::fault::RdmaFault;
use super::frames::Frames;

/// How many receives a new or quiet link has posted.
pub const IDLE_RECEIVES: usize = 4;
/// The fewest receives that a link posts once a burst has filled all its idle ones.
const BUSY_RECEIVES: usize = 32;
/// The most receives that are posted while they are wide.
const WIDE_RECEIVES: usize = 32;
/// The wide frames that a busy link must have to give a grant.
const GRANT_FRAMES: usize = 12;
/// The most polls in one call, so that a busy link holds up no other.
const POLLS_PER_TURN: usize = 4;
/// The most frames that wait to be reposted together.
const REPOST_BATCH: usize = 16;

/// Why receiving stopped.
pub enum ReceiveError {
    /// A work request failed.
    Completion(CompletionError),
    /// Anything else.
    Link(LinkError),
}

/// Where the frames of receives come from.
#[derive(Clone)]
pub struct ReceivePools {
    pub ordinary: Arc<Frames>,
    pub wide: Arc<Frames>,
}

impl ReceivePools {
    /// Takes back frames of both kinds.
    pub fn give(&self, mut frames: Vec<Buffer>) {
        self.wide.give(frames.extract_if(.., |frame| is_wide(frame)));
        self.ordinary.give(frames);
    }
}

fn is_wide(frame: &Buffer) -> bool {
    frame.len() > FRAME_BYTES
}

/// A link's frames of one kind.
#[derive(Default)]
struct OwnedFrames {
    spare: Vec<Buffer>,
    /// How many there are, whether spare or in the receive queue.
    owned: usize,
}

impl OwnedFrames {
    fn take(&mut self, pool: &Frames, count: usize) {
        pool.take_spare(count, |frame| {
            self.owned += 1;
            self.spare.push(frame);
        });
    }

    /// Gives back spare frames while more than `kept` are owned.
    fn trim(&mut self, pool: &Frames, kept: usize) {
        let surplus = self.owned.saturating_sub(kept).min(self.spare.len());
        if surplus > 0 {
            self.owned -= surplus;
            pool.give(self.spare.drain(..surplus));
        }
    }
}

/// The state of a link's receive queue, and the message that is being put together.
pub struct Receiver {
    pub pools: ReceivePools,
    pub widening: Widening,
    /// A grant that the peer has yet to be sent.
    pub grant: Option<WideGrant>,
    reassembler: Reassembler,
    ordinary: OwnedFrames,
    wide: OwnedFrames,
    /// How many frames the queue should hold.
    target: usize,
}

impl Receiver {
    /// Makes the receiver of a queue that holds [`IDLE_RECEIVES`] ordinary frames.
    pub fn new(pools: ReceivePools) -> Self {
        Self {
            pools,
            widening: Widening::default(),
            grant: None,
            reassembler: Reassembler::default(),
            ordinary: OwnedFrames { spare: Vec::new(), owned: IDLE_RECEIVES },
            wide: OwnedFrames::default(),
            target: IDLE_RECEIVES,
        }
    }

    /// Delivers a batch, and says whether anything arrived.
    pub fn receive(
        &mut self,
        queue: &mut ReceiveQueue,
        sink: &mut dyn FrameSink,
        counters: &Counters,
    ) -> Result<bool, ReceiveError> {
        let mut arrived = 0;
        for _ in 0..POLLS_PER_TURN {
            let polled = queue.poll();
            // What arrived before an error is good.
            self.deliver(queue, sink).map_err(ReceiveError::Link)?;
            let count = polled.map_err(ReceiveError::Completion)?;
            if count == 0 {
                break;
            }
            arrived += count;
            self.target = grown(self.target, arrived, queue.depth());
            self.repost(queue, counters).map_err(ReceiveError::Link)?;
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
        while let Some((frame, length)) = queue.front() {
            let wide = is_wide(frame);
            let take = |header: &_, payload: &_| sink.frame(header, payload);
            if self.reassembler.unpack(&frame[..length], wide, &mut self.widening, take)?.is_break()
            {
                return Err(RdmaFault::FrameRefused.into());
            }
            let frames = if wide { &mut self.wide } else { &mut self.ordinary };
            frames.spare.extend(queue.pop());
            if self.widening.handle_send() && self.target > IDLE_RECEIVES {
                self.widen(queue);
            }
        }
        Ok(())
    }

    /// Grants the peer wide SENDs if the frames for them can be had. They are taken first, because
    /// a grant must be honoured even if the pool runs out later.
    #[cold]
    fn widen(&mut self, queue: &ReceiveQueue) {
        self.wide.take(&self.pools.wide, GRANT_FRAMES.saturating_sub(self.wide.owned));
        if self.wide.owned >= GRANT_FRAMES {
            self.grant = Some(self.widening.grant(queue.next_number()));
        }
    }

    fn repost(&mut self, queue: &mut ReceiveQueue, counters: &Counters) -> Result<(), LinkError> {
        let promised = loop {
            let promised = self.widening.is_promised(queue.next_number());
            let (frames, pool, target) = if promised {
                (&mut self.wide, &self.pools.wide, self.target.min(WIDE_RECEIVES))
            } else {
                (&mut self.ordinary, &self.pools.ordinary, self.target)
            };
            let lacking = target.saturating_sub(queue.held());
            if lacking > 0 && frames.spare.is_empty() {
                frames.take(pool, lacking);
            }
            match frames.spare.pop_if(|_| lacking > 0) {
                // The push cannot fail, since the target is never above the depth.
                Some(frame) => drop(queue.push(frame)),
                None => break promised,
            }
        };
        // The link keeps a few frames of the kind that it must post next. An empty pool can then
        // never leave the queue without receives.
        self.ordinary.trim(&self.pools.ordinary, IDLE_RECEIVES);
        self.wide.trim(&self.pools.wide, if promised { self.target.min(GRANT_FRAMES) } else { 0 });
        if queue.unposted() >= (queue.held() / 4).min(REPOST_BATCH) {
            counters.add(Counter::Refills, queue.post().map_err(RdmaFault::Verbs)? as u64);
        }
        Ok(())
    }

    /// Returns to the idle number of receives. A posted receive cannot be withdrawn, so the extra
    /// frames go back to the pool only as the peer fills them.
    pub fn shrink(&mut self) {
        self.target = IDLE_RECEIVES;
        self.reassembler.shrink();
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.ordinary.trim(&self.pools.ordinary, 0);
        self.wide.trim(&self.pools.wide, 0);
    }
}

/// The number of receives to keep posted after `backlog` were found filled at once. It grows if
/// that is over a quarter of them, since a short delay of the worker would then have used them all
/// up.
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

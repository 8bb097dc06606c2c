//! The receiving half of a link: polling, reassembly and reposting.

use std::sync::Arc;

use rds_proto::counters::{Counter, Counters};
use rds_proto::wire::{FRAME_BYTES, Reassembler, WideGrant, Widening};
use rds_verbs::{Buffer, CompletionError, POLL_BATCH, ReceiveQueue};

use super::frames::Frames;
use crate::link::{FrameSink, LinkError};

/// The receives of a new or quiet link.
pub const IDLE_RECEIVES: usize = 4;
/// The fewest of a link that has found those all filled.
const BUSY_RECEIVES: usize = 32;
/// The most that are posted while they are wide.
const WIDE_RECEIVES: usize = 32;
/// The wide frames that a busy link must have to give a grant.
const PLEDGED_FRAMES: usize = 12;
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
struct Stock {
    spare: Vec<Buffer>,
    /// Spare, or in the queue.
    owned: usize,
}

impl Stock {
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

/// See the module's description.
pub struct Receiver {
    pub pools: ReceivePools,
    pub widening: Widening,
    /// A grant that the peer has yet to be sent.
    pub grant: Option<WideGrant>,
    reassembler: Reassembler,
    ordinary: Stock,
    wide: Stock,
    /// How many frames the queue should hold.
    target: usize,
}

impl Receiver {
    /// For a queue that holds [`IDLE_RECEIVES`] ordinary frames.
    pub fn new(pools: ReceivePools) -> Self {
        Self {
            pools,
            widening: Widening::default(),
            grant: None,
            reassembler: Reassembler::default(),
            ordinary: Stock { spare: Vec::new(), owned: IDLE_RECEIVES },
            wide: Stock::default(),
            target: IDLE_RECEIVES,
        }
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
        while let Some((frame, length)) = queue.front() {
            let wide = is_wide(frame);
            self.unpack(&frame[..length], wide, sink)?;
            let stock = if wide { &mut self.wide } else { &mut self.ordinary };
            stock.spare.extend(queue.pop());
            if self.widening.handle_send() && self.target > IDLE_RECEIVES {
                self.widen(queue);
            }
        }
        Ok(())
    }

    fn unpack(
        &mut self,
        mut rest: &[u8],
        wide: bool,
        sink: &mut dyn FrameSink,
    ) -> Result<(), LinkError> {
        loop {
            let frame = if wide {
                self.reassembler.push_wide(&mut rest)
            } else {
                self.reassembler.push(std::mem::take(&mut rest))
            };
            if let Some((header, payload)) = frame? {
                self.widening.handle_frame(&header);
                if sink.frame(&header, payload)?.is_break() {
                    return Err(LinkError::lost("there was no room for what the peer sent"));
                }
            }
            if rest.is_empty() {
                return Ok(());
            }
        }
    }

    /// A promise must be kept whatever becomes of the pool, so the frames for it are taken first.
    #[cold]
    fn widen(&mut self, queue: &ReceiveQueue) {
        self.wide.take(&self.pools.wide, PLEDGED_FRAMES.saturating_sub(self.wide.owned));
        if self.wide.owned >= PLEDGED_FRAMES {
            self.grant = Some(self.widening.grant(queue.next_number()));
        }
    }

    fn repost(&mut self, queue: &mut ReceiveQueue, counters: &Counters) -> Result<(), LinkError> {
        let promised = loop {
            let promised = self.widening.is_promised(queue.next_number());
            let (stock, pool, target) = if promised {
                (&mut self.wide, &self.pools.wide, self.target.min(WIDE_RECEIVES))
            } else {
                (&mut self.ordinary, &self.pools.ordinary, self.target)
            };
            let lacking = target.saturating_sub(queue.held());
            if lacking > 0 && stock.spare.is_empty() {
                stock.take(pool, lacking);
            }
            match stock.spare.pop_if(|_| lacking > 0) {
                // The target is never above the depth.
                Some(frame) => drop(queue.push(frame)),
                None => break promised,
            }
        };
        // With some of the kind that is due, the queue can never run dry for good.
        self.ordinary.trim(&self.pools.ordinary, IDLE_RECEIVES);
        self.wide
            .trim(&self.pools.wide, if promised { self.target.min(PLEDGED_FRAMES) } else { 0 });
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

impl Drop for Receiver {
    fn drop(&mut self) {
        self.ordinary.trim(&self.pools.ordinary, 0);
        self.wide.trim(&self.pools.wide, 0);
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

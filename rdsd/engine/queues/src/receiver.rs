//! The receiving half of a link: polling, reassembly and reposting.

use std::sync::Arc;
use std::time::Instant;

use rds_proto::counters::{Counter, Counters};
use rds_proto::wire::{FRAME_BYTES, Reassembler, WideGrant, Widening};
use rdsd_base::{FrameSink, LinkError};

use crate::demand::{Demand, IDLE_RECEIVES};
use crate::frames::Frames;
use crate::{Frame, POLL_BATCH, QueueFault, ReceiveQueue};

/// The most receives that are posted while they are wide.
const WIDE_RECEIVES: usize = 32;
/// The fewest wide frames with which a link gives a grant, once their pool cannot grow.
const GRANT_FRAMES: usize = 12;
/// The most polls in one call, so that a busy link holds up no other.
const POLLS_PER_TURN: usize = 4;
/// The most frames that wait to be reposted together.
const REPOST_BATCH: usize = 16;

/// Where the frames of receives come from.
pub struct ReceivePools<F> {
    pub ordinary: Arc<Frames<F>>,
    pub wide: Arc<Frames<F>>,
}

impl<F> Clone for ReceivePools<F> {
    fn clone(&self) -> Self {
        Self { ordinary: Arc::clone(&self.ordinary), wide: Arc::clone(&self.wide) }
    }
}

impl<F: Frame> ReceivePools<F> {
    /// Takes back frames of both kinds.
    pub fn give(&self, mut frames: Vec<F>) {
        self.wide.give(frames.extract_if(.., |frame| is_wide(frame)));
        self.ordinary.give(frames);
    }
}

fn is_wide(frame: &[u8]) -> bool {
    frame.len() > FRAME_BYTES
}

/// A link's frames of one kind.
struct OwnedFrames<F> {
    spare: Vec<F>,
    /// How many there are, whether spare or in the receive queue.
    owned: usize,
}

impl<F> OwnedFrames<F> {
    fn take(&mut self, pool: &Frames<F>, count: usize) {
        pool.take_spare(count, |frame| {
            self.owned += 1;
            self.spare.push(frame);
        });
    }

    /// Gives back spare frames while more than `kept` are owned.
    fn trim(&mut self, pool: &Frames<F>, kept: usize) {
        let surplus = self.owned.saturating_sub(kept).min(self.spare.len());
        if surplus > 0 {
            self.owned -= surplus;
            pool.give(self.spare.drain(..surplus));
        }
    }
}

/// The state of a link's receive queue, and the message that is being put together.
pub struct Receiver<F> {
    pub pools: ReceivePools<F>,
    pub widening: Widening,
    /// A grant that the peer has yet to be sent.
    pub grant: Option<WideGrant>,
    reassembler: Reassembler,
    ordinary: OwnedFrames<F>,
    wide: OwnedFrames<F>,
    pub demand: Demand,
}

impl<F: Frame> Receiver<F> {
    /// Makes the receiver of a queue that holds [`IDLE_RECEIVES`] ordinary frames.
    pub fn new(pools: ReceivePools<F>) -> Self {
        Self {
            pools,
            widening: Widening::default(),
            grant: None,
            reassembler: Reassembler::default(),
            ordinary: OwnedFrames { spare: Vec::new(), owned: IDLE_RECEIVES },
            wide: OwnedFrames { spare: Vec::new(), owned: 0 },
            demand: Demand::default(),
        }
    }

    /// Delivers a batch, and says whether anything arrived.
    pub fn receive(
        &mut self,
        queue: &mut impl ReceiveQueue<F>,
        sink: &mut dyn FrameSink,
        counters: &Counters,
        now: Instant,
    ) -> Result<bool, LinkError> {
        let mut arrived = 0;
        for _ in 0..POLLS_PER_TURN {
            let polled = queue.poll();
            // What arrived before an error is good.
            self.deliver(queue, sink)?;
            let count = polled?;
            if count == 0 {
                break;
            }
            arrived += count;
            self.demand.note(count, self.reassembler.announced_fragments(), now);
            self.repost(queue, counters)?;
            if count < POLL_BATCH {
                break;
            }
        }
        counters.add(Counter::Completions, arrived as u64);
        Ok(arrived > 0)
    }

    fn deliver(
        &mut self,
        queue: &mut impl ReceiveQueue<F>,
        sink: &mut dyn FrameSink,
    ) -> Result<(), LinkError> {
        while let Some((frame, length)) = queue.front() {
            let wide = is_wide(frame);
            let take = |header: &_, payload: &_| sink.frame(header, payload);
            if self.reassembler.unpack(&frame[..length], wide, &mut self.widening, take)?.is_break()
            {
                return Err(QueueFault::FrameRefused.into());
            }
            let frames = if wide { &mut self.wide } else { &mut self.ordinary };
            frames.spare.extend(queue.pop());
            if self.widening.handle_send() && self.demand.target() > IDLE_RECEIVES {
                self.widen(queue);
            }
        }
        Ok(())
    }

    /// Grants the peer wide SENDs if the frames for them can be had. They are taken first, because
    /// a grant must be honoured even if the pool runs out later. The peer's SENDs may stay short, and
    /// a fast line would soon fill only a few receives.
    #[cold]
    fn widen(&mut self, queue: &impl ReceiveQueue<F>) {
        self.wide.take(&self.pools.wide, WIDE_RECEIVES.saturating_sub(self.wide.owned));
        let needed = if self.pools.wide.can_grow() { WIDE_RECEIVES } else { GRANT_FRAMES };
        if self.wide.owned >= needed {
            self.grant = Some(self.widening.grant(queue.next_number()));
        }
    }

    fn repost(
        &mut self,
        queue: &mut impl ReceiveQueue<F>,
        counters: &Counters,
    ) -> Result<(), LinkError> {
        let wanted = self.demand.target().min(queue.depth());
        let promised = loop {
            let promised = self.widening.is_promised(queue.next_number());
            let (frames, pool, target) = if promised {
                (&mut self.wide, &self.pools.wide, wanted.min(WIDE_RECEIVES))
            } else {
                (&mut self.ordinary, &self.pools.ordinary, wanted)
            };
            let lacking = target.saturating_sub(queue.held());
            if lacking > 0 && frames.spare.is_empty() {
                frames.take(pool, lacking);
            }
            match frames.spare.pop_if(|_| lacking > 0) {
                Some(frame) => queue.push(frame),
                None => break promised,
            }
        };
        // The link keeps a few frames of the kind that it must post next. An empty pool can then
        // never leave the queue without receives.
        self.ordinary.trim(&self.pools.ordinary, IDLE_RECEIVES);
        self.wide.trim(&self.pools.wide, if promised { wanted.min(GRANT_FRAMES) } else { 0 });
        if queue.unposted() >= (queue.held() / 4).min(REPOST_BATCH) {
            counters.add(Counter::Refills, queue.post()? as u64);
        }
        Ok(())
    }

    pub fn pending_bytes(&self) -> usize {
        self.reassembler.pending_bytes()
    }

    /// Returns to the idle number of receives. A posted receive cannot be withdrawn, so the extra
    /// frames go back to the pool only as the peer fills them. Says whether there are any.
    pub fn shrink(&mut self) -> bool {
        self.demand.reset();
        self.reassembler.shrink();
        self.ordinary.owned > IDLE_RECEIVES
    }
}

impl<F> Drop for Receiver<F> {
    fn drop(&mut self) {
        self.ordinary.trim(&self.pools.ordinary, 0);
        self.wide.trim(&self.pools.wide, 0);
    }
}

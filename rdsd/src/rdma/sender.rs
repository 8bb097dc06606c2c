//! The sending half of a link: posts what the outbox holds as one chain, and reaps completions.

use std::sync::Arc;

use rds_proto::counters::{Counter, Counters};
use rds_proto::wire::{FRAGMENT_BYTES, FRAME_BYTES, WideGrant};
use rds_verbs::{Buffer, CompletionError, Direction, SendFlags, SendQueue, Transfer, Work};

use super::cutter::{Cutter, Lengths};
use super::frames::Frames;
use crate::link::LinkError;
use crate::outbox::Outbox;

/// The frames that a link keeps for itself, so that it can send whatever the pool's state.
pub const RESERVED_FRAMES: usize = 2;
/// The most frames taken from the pool at once.
const TAKE_BATCH: usize = 32;
/// At least one request in so many is signalled.
const SIGNAL_INTERVAL: u64 = 32;

/// See the module's description.
pub struct Sender {
    pub pool: Arc<Frames>,
    pub free: Vec<Buffer>,
    pub cutter: Cutter,
    pub peers_grant: WideGrant,
    /// The number of the next SEND, as grants count them.
    sends: u64,
    /// Requests are numbered from 1. These are the newest that have reached each state.
    pushed: u64,
    signalled: u64,
    retired: u64,
    /// The newest request that holds its frame until it is retired.
    holding: u64,
    /// A READ has been pushed since the last fence.
    owes_fence: bool,
    pub transfers_under_way: usize,
    /// Transfers that have succeeded and that the session has yet to hear of.
    pub transferred: usize,
    /// The first completion that failed.
    pub failure: Option<CompletionError>,
}

impl Sender {
    pub fn new(pool: Arc<Frames>, cutter: Cutter, free: Vec<Buffer>) -> Self {
        Self {
            pool,
            free,
            cutter,
            peers_grant: WideGrant::default(),
            sends: 0,
            pushed: 0,
            signalled: 0,
            retired: 0,
            holding: 0,
            owes_fence: false,
            transfers_under_way: 0,
            transferred: 0,
            failure: None,
        }
    }

    /// Whether a completion would end a transfer, or free more than the link keeps anyway.
    pub fn holds_much(&self) -> bool {
        !self.cutter.blocks.is_empty()
            || self.transfers_under_way > 0
            || self.holding.saturating_sub(self.retired) > RESERVED_FRAMES as u64
    }

    /// Reaps, then posts our `grant` and what else fits. Says whether anything moved.
    pub fn transmit(
        &mut self,
        queue: &mut SendQueue,
        outbox: &mut Outbox,
        grant: &mut Option<WideGrant>,
        counters: &Counters,
    ) -> Result<bool, LinkError> {
        let mut completions = 0;
        if self.retired < self.signalled {
            completions = self.reap(queue).map_err(LinkError::lost)?;
            counters.add(Counter::Completions, completions as u64);
        }
        let (first, mut wide_sends) = (self.pushed, 0);
        if let Some(due) = grant.filter(|_| queue.room() > 0)
            && let Some(mut frame) = self.take_frame(queue, outbox)
        {
            let lengths = self.cutter.interject(&due.header(), &mut frame);
            self.push_send(queue, frame, lengths)?;
            *grant = None;
        }
        while !outbox.is_empty() && queue.room() > 0 {
            if let Some(transfer) = outbox.take_transfer() {
                self.push_transfer(queue, transfer)?;
                continue;
            }
            let Some(mut frame) = self.take_frame(queue, outbox) else { break };
            let room_bytes = self.peers_grant.room_bytes(self.sends);
            let lengths = self.cutter.cut(outbox, &mut frame, room_bytes, self.pushed + 1)?;
            wide_sends += u64::from(lengths.total_bytes > FRAME_BYTES);
            self.push_send(queue, frame, lengths)?;
        }
        if self.pushed == first {
            return Ok(completions > 0);
        }
        // Only a completion gives frames, blocks and room back.
        if self.holding > self.signalled || queue.room() == 0 {
            queue.signal_last();
            self.signalled = self.pushed;
        }
        let doorbells = queue.post(|frame| self.free.push(frame)).map_err(LinkError::lost)?;
        counters.add(Counter::WorkRequests, self.pushed - first);
        counters.add(Counter::WideSends, wide_sends);
        counters.add(Counter::Doorbells, doorbells as u64);
        Ok(true)
    }

    /// Takes a batch of completions, and gives their number.
    pub fn reap(&mut self, queue: &mut SendQueue) -> Result<usize, CompletionError> {
        let polled = queue.poll(|work, number| {
            self.retired = number;
            match work {
                Some(Work::Send { buffer, .. }) => self.free.push(buffer),
                Some(Work::Transfer(_)) => {
                    self.transfers_under_way -= 1;
                    self.transferred += usize::from(self.failure.is_none());
                }
                None => {}
            }
        });
        let count = polled.inspect_err(|&error| _ = self.failure.get_or_insert(error))?;
        self.cutter.release_through(self.retired);
        Ok(count)
    }

    fn push_transfer(
        &mut self,
        queue: &mut SendQueue,
        transfer: Transfer,
    ) -> Result<(), LinkError> {
        self.pushed += 1;
        self.signalled = self.pushed;
        self.transfers_under_way += 1;
        // An HCA keeps READs in order, but lets a WRITE overtake them.
        let reads = transfer.direction() == Direction::Read;
        let fence = std::mem::replace(&mut self.owes_fence, reads) && !reads;
        let flags = SendFlags { signalled: true, fence, ..SendFlags::default() };
        let pushed = queue.push(Work::Transfer(transfer), &[], flags, self.pushed);
        pushed.map_err(|_| LinkError::lost("the send queue overflowed"))
    }

    fn take_frame(&mut self, queue: &SendQueue, outbox: &Outbox) -> Option<Buffer> {
        if self.free.is_empty() {
            let count =
                outbox.len().div_ceil(FRAGMENT_BYTES).min(queue.room()).clamp(1, TAKE_BATCH);
            self.pool.take_spare(count, |frame| self.free.push(frame));
        }
        self.free.pop()
    }

    /// Takes the SEND that the cutter has just made.
    fn push_send(
        &mut self,
        queue: &mut SendQueue,
        frame: Buffer,
        lengths: Lengths,
    ) -> Result<(), LinkError> {
        let (number, length, gathers) =
            (self.pushed + 1, lengths.framed_bytes as u32, self.cutter.gathers());
        let interval = SIGNAL_INTERVAL.min(queue.depth() as u64 / 2);
        let flags = SendFlags {
            signalled: number - self.signalled >= interval,
            // A kernel looks at nothing until a solicited frame arrives.
            solicited: !self.cutter.is_within_frame(),
            // Or the peer could hear of a READ, and reuse its memory, before the READ is done.
            fence: std::mem::take(&mut self.owes_fence),
        };
        self.pushed = number;
        self.sends += 1;
        if flags.signalled {
            self.signalled = number;
        }
        if !gathers.is_empty() || length > queue.inline_bytes() {
            self.holding = number;
        }
        let pushed = queue.push(Work::Send { buffer: frame, length }, gathers, flags, number);
        pushed.map_err(|_| LinkError::lost("the send queue overflowed"))
    }

    /// Gives back the frames that a burst took.
    pub fn shrink(&mut self) {
        if self.free.len() > RESERVED_FRAMES {
            self.pool.give(self.free.drain(RESERVED_FRAMES..));
            self.free.shrink_to_fit();
        }
    }
}

//! The sending half of a link: cuts the outbox into fragments and posts them as one chain.

use std::collections::VecDeque;
use std::sync::Arc;

use rds_proto::counters::{Counter, Counters};
use rds_proto::wire::{FRAGMENT_BYTES, HEADER_BYTES, Header};
use rds_verbs::{
    Buffer, CompletionError, Direction, MemoryRegion, Segment, SendFlags, SendQueue, Transfer, Work,
};

use super::frames::Frames;
use crate::link::LinkError;
use crate::outbox::{Outbox, Part};
use crate::pool::Block;

/// The frames that a link keeps for itself, so that it can send whatever the pool's state.
pub const RESERVED_FRAMES: usize = 2;
/// The most frames taken from the pool at once.
const TAKE_BATCH: usize = 32;
/// At least one request in so many is signalled.
const SIGNAL_INTERVAL: u64 = 32;

/// The frame whose fragments are being posted.
struct Current {
    header: [u8; HEADER_BYTES],
    remaining_bytes: usize,
}

/// See the module's description.
pub struct Sender {
    pub pool: Arc<Frames>,
    /// The registered part of the log pool.
    log: Option<Arc<MemoryRegion>>,
    pub free: Vec<Buffer>,
    /// Blocks that the HCA may be reading, each with the number of its last request.
    pub blocks: VecDeque<(Block, u64)>,
    current: Option<Current>,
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
    pub fn new(pool: Arc<Frames>, log: Option<Arc<MemoryRegion>>, free: Vec<Buffer>) -> Self {
        let blocks = VecDeque::new();
        Self {
            pool,
            log,
            free,
            blocks,
            current: None,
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
        !self.blocks.is_empty()
            || self.transfers_under_way > 0
            || self.holding.saturating_sub(self.retired) > RESERVED_FRAMES as u64
    }

    /// Reaps, then posts what fits. Says whether anything moved.
    pub fn transmit(
        &mut self,
        queue: &mut SendQueue,
        outbox: &mut Outbox,
        counters: &Counters,
    ) -> Result<bool, LinkError> {
        let mut completions = 0;
        if self.retired < self.signalled {
            completions = self.reap(queue).map_err(LinkError::lost)?;
            counters.add(Counter::Completions, completions as u64);
        }
        let first = self.pushed;
        while !outbox.is_empty() && queue.room() > 0 {
            if let Some(transfer) = outbox.take_transfer() {
                self.push_transfer(queue, transfer)?;
                continue;
            }
            let Some(frame) = self.take_frame(queue, outbox) else { break };
            self.push_fragment(queue, outbox, frame)?;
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
        while self.blocks.front().is_some_and(|&(_, last)| last <= self.retired) {
            self.blocks.pop_front();
        }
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
        let pushed = queue.push(Work::Transfer(transfer), flags, self.pushed);
        pushed.map_err(|_| LinkError::lost("the send queue overflowed"))
    }

    fn take_frame(&mut self, queue: &SendQueue, outbox: &Outbox) -> Option<Buffer> {
        if self.free.is_empty() {
            let count = outbox.len().div_ceil(FRAGMENT_BYTES).min(queue.room()).min(TAKE_BATCH);
            self.pool.take_spare(count, |frame| self.free.push(frame));
        }
        self.free.pop()
    }

    fn push_fragment(
        &mut self,
        queue: &mut SendQueue,
        outbox: &mut Outbox,
        mut frame: Buffer,
    ) -> Result<(), LinkError> {
        let mut current = match self.current.take() {
            Some(current) => current,
            None => begin(outbox)?,
        };
        let number = self.pushed + 1;
        let payload_bytes = current.remaining_bytes.min(FRAGMENT_BYTES);
        let mut length = HEADER_BYTES;
        let mut gather = None;
        frame[..HEADER_BYTES].copy_from_slice(&current.header);
        if let Some(part) = outbox.parts().next().filter(|_| payload_bytes > 0) {
            if HEADER_BYTES + payload_bytes > queue.inline_bytes() as usize {
                gather = self.gather(&part, payload_bytes, number);
            }
            if gather.is_none() {
                length += payload_bytes;
                part.view().slice(0, payload_bytes).copy_to(&mut frame[HEADER_BYTES..length]);
            }
        }
        outbox.consume(payload_bytes);
        current.remaining_bytes -= payload_bytes;
        self.current = Some(current).filter(|current| current.remaining_bytes > 0);

        let work = Work::Send { buffer: frame, length: length as u32, gather };
        let interval = SIGNAL_INTERVAL.min(queue.depth() as u64 / 2);
        let flags = SendFlags {
            signalled: number - self.signalled >= interval,
            // A kernel looks at nothing until a solicited frame arrives.
            solicited: self.current.is_none(),
            // Or the peer could hear of a READ, and reuse its memory, before the READ is done.
            fence: std::mem::take(&mut self.owes_fence),
        };
        self.pushed = number;
        if flags.signalled {
            self.signalled = number;
        }
        if !work.is_inline(queue.inline_bytes()) {
            self.holding = number;
        }
        queue.push(work, flags, number).map_err(|_| LinkError::lost("the send queue overflowed"))
    }

    /// Names the payload in place, if it is registered, and holds its block for request `number`.
    fn gather(&mut self, part: &Part, bytes: usize, number: u64) -> Option<Segment> {
        let Part::Logged(block, range) = part else { return None };
        let start = block.registrable_offset()? + range.start;
        let segment = self.log.as_ref()?.segment(start..start + bytes)?;
        match self.blocks.back_mut() {
            Some((held, last)) if held.index() == block.index() => *last = number,
            _ => self.blocks.push_back(((*block).clone(), number)),
        }
        Some(segment)
    }

    /// Gives back the frames that a burst took.
    pub fn shrink(&mut self) {
        if self.free.len() > RESERVED_FRAMES {
            self.pool.give(self.free.drain(RESERVED_FRAMES..));
            self.free.shrink_to_fit();
        }
    }
}

/// Consumes the header that the outbox starts with. It has its checksum already.
fn begin(outbox: &mut Outbox) -> Result<Current, LinkError> {
    let mut bytes = [0; HEADER_BYTES];
    if let Some(part) = outbox.parts().next() {
        part.view().slice(0, HEADER_BYTES).copy_to(&mut bytes);
    }
    outbox.consume(HEADER_BYTES);
    let header = Header::decode(&bytes).map_err(LinkError::lost)?;
    Ok(Current { header: bytes, remaining_bytes: header.length as usize })
}

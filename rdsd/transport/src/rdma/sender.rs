//! The sending half of a link: posts what the outbox holds as one chain, and reaps completions.

use std::sync::Arc;

use rds_proto::client;
use rds_proto::counters::{Counter, Counters};
use rds_proto::wire::{FRAGMENT_BYTES, FRAME_BYTES, WideGrant};
use rds_verbs::{
    Buffer, CompletionError, Direction, MemoryRegion, SendFlags, SendQueue, Transfer, Work,
};
use rdsd_base::{LinkError, Outbox, WorkRequest};

use super::fault::RdmaFault;
use super::fragmenter::{Fragmenter, Lengths};
use super::frames::Frames;

/// The frames that a link keeps for itself, so that it can send whatever the pool's state.
pub const RESERVED_FRAMES: usize = 2;
/// The most frames taken from the pool at once.
const TAKE_BATCH: usize = 32;
/// At least one request in so many is signalled.
const SIGNAL_INTERVAL: u64 = 32;

/// The state of a link's send queue, and the frames that the link has for sending.
pub struct Sender {
    pub pool: Arc<Frames>,
    pub free: Vec<Buffer>,
    pub fragmenter: Fragmenter,
    /// The number of the next SEND, as grants count them.
    sends: u64,
    /// Requests are numbered from 1. These are the newest that have reached each state.
    pushed: u64,
    signalled: u64,
    retired: u64,
    /// The newest SEND that is not inline, and so holds its frame until it is retired.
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
    pub fn new(pool: Arc<Frames>, fragmenter: Fragmenter, free: Vec<Buffer>) -> Self {
        Self {
            pool,
            free,
            fragmenter,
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

    /// Whether the next send completion is worth a wake-up: it would end a transfer, let go of a
    /// block or a loan, or free more frames than the link keeps anyway.
    pub fn awaits_completion(&self) -> bool {
        !self.fragmenter.blocks.is_empty()
            || self.touches_client_memory()
            || self.holding.saturating_sub(self.retired) > RESERVED_FRAMES as u64
    }

    /// Whether a request is under way that reads or writes a region or a ring.
    pub fn touches_client_memory(&self) -> bool {
        self.transfers_under_way > 0 || !self.fragmenter.loans.is_empty()
    }

    /// See [`Link::progress_on_recalled_loan`](rdsd_base::Link::progress_on_recalled_loan).
    pub fn progress_on_recalled_loan(&self) -> Option<u64> {
        self.fragmenter.loans.iter().any(|(loan, _)| loan.is_recalled()).then_some(self.retired)
    }

    /// Reaps completions, then posts our own `grant` if one is due and as much of `outbox` as fits.
    /// `peers_grant` says which SENDs may be wide. Says whether anything moved.
    pub fn transmit(
        &mut self,
        queue: &mut SendQueue,
        outbox: &mut Outbox,
        grant: &mut Option<WideGrant>,
        peers_grant: WideGrant,
        counters: &Counters,
    ) -> Result<bool, LinkError> {
        let mut completions = 0;
        if self.retired < self.signalled {
            completions = self.reap(queue).map_err(RdmaFault::Completion)?;
            counters.add(Counter::Completions, completions as u64);
        }
        let (first, mut wide_sends) = (self.pushed, 0);
        if let Some(due) = grant.filter(|_| queue.room() > 0)
            && let Some(mut frame) = self.take_frame(queue, outbox)
        {
            let lengths = self.fragmenter.ack_send(&due.header(), &mut frame);
            self.push_send(queue, frame, lengths)?;
            *grant = None;
        }
        while !outbox.is_empty() && queue.room() > 0 {
            if let Some(request) = outbox.take_transfer() {
                self.push_transfer(
                    queue,
                    to_transfer(request).ok_or(RdmaFault::UnregisteredMemory)?,
                )?;
                continue;
            }
            let Some(mut frame) = self.take_frame(queue, outbox) else { break };
            let room_bytes = peers_grant.room_bytes(self.sends);
            let lengths =
                self.fragmenter.next_send(outbox, &mut frame, room_bytes, self.pushed + 1)?;
            wide_sends += u64::from(lengths.total_bytes > FRAME_BYTES);
            self.push_send(queue, frame, lengths)?;
        }
        if self.pushed == first {
            return Ok(completions > 0);
        }
        // Only a completion gives back frames, blocks and room in the queue, so one must be due.
        if self.holding > self.signalled || queue.room() == 0 {
            queue.signal_last();
            self.signalled = self.pushed;
        }
        let doorbells = queue.post(|frame| self.free.push(frame)).map_err(RdmaFault::Verbs)?;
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
        self.fragmenter.release_through(self.retired);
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
        pushed.map(drop).map_err(|_| RdmaFault::SendQueueOverflow.into())
    }

    fn take_frame(&mut self, queue: &SendQueue, outbox: &Outbox) -> Option<Buffer> {
        if self.free.is_empty() {
            let count =
                outbox.len().div_ceil(FRAGMENT_BYTES).min(queue.room()).clamp(1, TAKE_BATCH);
            self.pool.take_spare(count, |frame| self.free.push(frame));
        }
        self.free.pop()
    }

    /// Pushes the SEND that the fragmenter has just made.
    fn push_send(
        &mut self,
        queue: &mut SendQueue,
        frame: Buffer,
        lengths: Lengths,
    ) -> Result<(), LinkError> {
        let (number, length, gathers) =
            (self.pushed + 1, lengths.framed_bytes as u32, self.fragmenter.gathers());
        let interval = SIGNAL_INTERVAL.min(queue.depth() as u64 / 2);
        let flags = SendFlags {
            signalled: number - self.signalled >= interval,
            // A kernel peer polls only after a solicited SEND, so the last of each frame is one.
            solicited: !self.fragmenter.is_within_frame(),
            // Without a fence, this SEND could overtake a READ. The peer would then reuse the
            // memory while it is still being read.
            fence: std::mem::take(&mut self.owes_fence),
        };
        self.pushed = number;
        self.sends += 1;
        if flags.signalled {
            self.signalled = number;
        }
        let pushed = queue.push(Work::Send { buffer: frame, length }, gathers, flags, number);
        if !pushed.map_err(|_| RdmaFault::SendQueueOverflow)?.inline {
            self.holding = number;
        }
        Ok(())
    }

    /// Gives back the frames that a burst took.
    pub fn shrink(&mut self) {
        if self.free.len() > RESERVED_FRAMES {
            self.pool.give(self.free.drain(RESERVED_FRAMES..));
            self.free.shrink_to_fit();
        }
    }
}

/// Puts a READ or WRITE into the terms of the verbs, if its local bytes lie in a region of ours.
fn to_transfer(request: WorkRequest) -> Option<Transfer> {
    let direction = match request.direction {
        client::Direction::Read => Direction::Read,
        client::Direction::Write => Direction::Write,
    };
    let region = request.local.downcast::<MemoryRegion>().ok()?;
    Transfer::new(direction, region, request.range, request.remote_address, request.remote_key)
}

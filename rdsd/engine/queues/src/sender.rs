//! The sending half of a link: posts what the outbox holds as one chain, and reaps completions.

use std::sync::Arc;

use rds_proto::client::Direction;
use rds_proto::counters::{Counter, Counters};
use rds_proto::wire::{FRAGMENT_BYTES, FRAME_BYTES, HEADER_BYTES, WideGrant};
use rdsd_base::{LinkError, Outbox, WorkRequest};

use crate::fragmenter::Fragmenter;
use crate::frames::Frames;
use crate::{Frame, Retired, SendFlags, SendQueue};

/// The frames that a link keeps for itself, so that it can send whatever the pool's state.
pub const RESERVED_FRAMES: usize = 2;
/// The most frames taken from the pool at once.
const TAKE_BATCH: usize = 32;
/// At least one request in so many is signalled.
const SIGNAL_INTERVAL: u64 = 32;

/// The state of a link's send queue, and the frames that the link has for sending.
pub struct Sender<F> {
    pub pool: Arc<Frames<F>>,
    free: Vec<F>,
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
    /// Whether any completion has failed.
    has_failed: bool,
}

impl<F: Frame> Sender<F> {
    pub fn new(pool: Arc<Frames<F>>, free: Vec<F>) -> Self {
        Self {
            pool,
            free,
            fragmenter: Fragmenter::default(),
            sends: 0,
            pushed: 0,
            signalled: 0,
            retired: 0,
            holding: 0,
            owes_fence: false,
            transfers_under_way: 0,
            transferred: 0,
            has_failed: false,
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
        queue: &mut impl SendQueue<F>,
        outbox: &mut Outbox,
        grant: &mut Option<WideGrant>,
        peers_grant: WideGrant,
        counters: &Counters,
    ) -> Result<bool, LinkError> {
        let mut completions = 0;
        if self.retired < self.signalled {
            completions = self.reap(queue)?;
            counters.add(Counter::Completions, completions as u64);
        }
        let (first, mut wide_sends) = (self.pushed, 0);
        if let Some(due) = grant.filter(|_| queue.room() > 0)
            && let Some(mut frame) = self.take_frame(queue, outbox)
        {
            // An ack frame may fall between the fragments of another.
            frame[..HEADER_BYTES].copy_from_slice(&due.header().encode_with_checksum());
            self.push_send(queue, frame, HEADER_BYTES)?;
            *grant = None;
        }
        while !outbox.is_empty() && queue.room() > 0 {
            if let Some(request) = outbox.take_transfer() {
                self.push_transfer(queue, request)?;
                continue;
            }
            let Some(mut frame) = self.take_frame(queue, outbox) else { break };
            let room_bytes = peers_grant.room_bytes(self.sends);
            let lengths = self.fragmenter.next_send(
                queue,
                outbox,
                &mut frame,
                room_bytes,
                self.pushed + 1,
            )?;
            wide_sends += u64::from(lengths.total_bytes > FRAME_BYTES);
            self.push_send(queue, frame, lengths.framed_bytes)?;
        }
        if self.pushed == first {
            return Ok(completions > 0);
        }
        // Only a completion gives back frames, blocks and room in the queue, so one must be due.
        if self.holding > self.signalled || queue.room() == 0 {
            queue.signal_last();
            self.signalled = self.pushed;
        }
        let doorbells = queue.post(|frame| self.free.push(frame))?;
        counters.add(Counter::WorkRequests, self.pushed - first);
        counters.add(Counter::WideSends, wide_sends);
        counters.add(Counter::Doorbells, doorbells as u64);
        Ok(true)
    }

    /// Takes a batch of completions, and gives their number.
    pub fn reap(&mut self, queue: &mut impl SendQueue<F>) -> Result<usize, LinkError> {
        let polled = queue.poll(|work, number| {
            self.retired = number;
            match work {
                Retired::Send(frame) => self.free.extend(frame),
                Retired::Transfer => {
                    self.transfers_under_way -= 1;
                    self.transferred += usize::from(!self.has_failed);
                }
            }
        });
        let count = polled.inspect_err(|_| self.has_failed = true)?;
        self.fragmenter.release_through(self.retired);
        Ok(count)
    }

    fn push_transfer(
        &mut self,
        queue: &mut impl SendQueue<F>,
        request: WorkRequest,
    ) -> Result<(), LinkError> {
        self.pushed += 1;
        self.signalled = self.pushed;
        self.transfers_under_way += 1;
        // An HCA keeps READs in order, but lets a WRITE overtake them.
        let reads = request.direction == Direction::Read;
        let fence = std::mem::replace(&mut self.owes_fence, reads) && !reads;
        let flags = SendFlags { signalled: true, solicited: false, fence };
        queue.push_transfer(request, flags, self.pushed)
    }

    fn take_frame(&mut self, queue: &impl SendQueue<F>, outbox: &Outbox) -> Option<F> {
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
        queue: &mut impl SendQueue<F>,
        frame: F,
        framed_bytes: usize,
    ) -> Result<(), LinkError> {
        let number = self.pushed + 1;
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
        if !queue.push_send(frame, framed_bytes, flags, number)? {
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

impl<F> Drop for Sender<F> {
    fn drop(&mut self) {
        self.pool.give(self.free.drain(..));
    }
}

//! Both halves of a link together.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use rds_proto::counters::Counters;
use rds_proto::wire::{Header, Violation};
use rdsd_base::{FrameSink, LinkError, Loan, Outbox};
use rdsd_store::{Block, BlockIndex};

use crate::frames::Frames;
use crate::receiver::{ReceivePools, Receiver};
use crate::sender::Sender;
use crate::{FirstFrames, Frame, ReceiveQueue, SendQueue};

/// The state of a link's two queues. Most methods are those of [`Link`](rdsd_base::Link).
pub struct DataPath<F: Frame> {
    sender: Sender<F>,
    receiver: Receiver<F>,
}

/// The memory that the queue pair of a link which has ended may still touch. Keep it until that has
/// been destroyed.
pub struct Remains<F> {
    send_pool: Arc<Frames<F>>,
    receive_pools: ReceivePools<F>,
    _blocks: VecDeque<(Block, u64)>,
    _loans: VecDeque<(Loan, u64)>,
}

impl<F: Frame> Remains<F> {
    /// Takes back the frames that were in the two queues.
    pub fn give_back(&self, sends: Vec<F>, receives: Vec<F>) {
        self.send_pool.give(sends);
        self.receive_pools.give(receives);
    }
}

/// A sink that reaps the send queue before it passes on each frame. The frame may answer the
/// message that followed a READ or WRITE, and the client must hear that the transfer ended before
/// that.
struct TransfersFirst<'a, F: Frame, Q> {
    sender: &'a mut Sender<F>,
    queue: &'a mut Q,
    sink: &'a mut dyn FrameSink,
}

impl<F: Frame, Q: SendQueue<F>> FrameSink for TransfersFirst<'_, F, Q> {
    fn frame(&mut self, header: &Header, payload: &[u8]) -> Result<ControlFlow<()>, Violation> {
        // An error can be ignored here, because it flushes the receives too.
        while self.sender.transfers_under_way > 0 && matches!(self.sender.reap(self.queue), Ok(1..))
        {
        }
        if self.sender.transferred > 0 {
            self.sink.transferred(std::mem::take(&mut self.sender.transferred));
        }
        self.sink.frame(header, payload)
    }
}

impl<F: Frame> DataPath<F> {
    /// Starts on an empty receive queue. The first receives are pushed, but not posted.
    pub fn new(mut first: FirstFrames<F>, queue: &mut impl ReceiveQueue<F>) -> Self {
        first.receives.drain(..).for_each(|frame| queue.push(frame));
        Self {
            sender: Sender::new(Arc::clone(&first.send_pool), std::mem::take(&mut first.sends)),
            receiver: Receiver::new(first.receive_pools.clone()),
        }
    }

    /// Whether to take no more frames from the pools than the first, whatever arrives.
    pub fn hold_receives(&mut self, is_held: bool) {
        self.receiver.demand.is_held = is_held;
    }

    /// Delivers a batch, and says whether anything arrived.
    #[inline]
    pub fn receive(
        &mut self,
        (sends, receives): (&mut impl SendQueue<F>, &mut impl ReceiveQueue<F>),
        sink: &mut dyn FrameSink,
        counters: &Counters,
        now: Instant,
    ) -> Result<bool, LinkError> {
        if self.sender.transfers_under_way == 0 {
            return self.receiver.receive(receives, sink, counters, now);
        }
        let sink = &mut TransfersFirst { sender: &mut self.sender, queue: sends, sink };
        self.receiver.receive(receives, sink, counters, now)
    }

    /// Reaps completions, posts as much of `outbox` as fits, and says whether anything moved.
    #[inline]
    pub fn transmit(
        &mut self,
        queue: &mut impl SendQueue<F>,
        outbox: &mut Outbox,
        counters: &Counters,
    ) -> Result<bool, LinkError> {
        let peers_grant = self.receiver.widening.peers_grant();
        self.sender.transmit(queue, outbox, &mut self.receiver.grant, peers_grant, counters)
    }

    /// The length of the frame that has partly arrived.
    pub fn pending_bytes(&self) -> usize {
        self.receiver.pending_bytes()
    }

    /// Takes a batch of send completions, and gives their number.
    pub fn reap(&mut self, queue: &mut impl SendQueue<F>) -> Result<usize, LinkError> {
        self.sender.reap(queue)
    }

    /// How many READs and WRITEs have succeeded since the last call.
    #[inline]
    pub fn take_transferred(&mut self) -> usize {
        std::mem::take(&mut self.sender.transferred)
    }

    /// Whether the next send completion is worth a wake-up.
    pub fn awaits_completion(&self) -> bool {
        self.sender.awaits_completion()
    }

    /// Whether a READ or WRITE has been posted and not retired.
    pub fn has_transfer_under_way(&self) -> bool {
        self.sender.transfers_under_way > 0
    }

    /// Whether a request is under way that reads or writes a region or a ring.
    pub fn touches_client_memory(&self) -> bool {
        self.sender.touches_client_memory()
    }

    /// While a recalled loan is being read: a number that changes whenever a request is retired.
    pub fn progress_on_recalled_loan(&self) -> Option<u64> {
        self.sender.progress_on_recalled_loan()
    }

    /// Ends the loans, because the queue pair has failed and sends nothing more.
    pub fn end_loans(&mut self) {
        self.sender.fragmenter.loans.clear();
    }

    /// The blocks of the log that the HCA may be reading.
    pub fn held_blocks(&self) -> impl Iterator<Item = BlockIndex> {
        self.sender.fragmenter.blocks.iter().map(|(block, _)| block.index())
    }

    /// Gives back the frames that a burst took, and says whether some are still posted as receives.
    pub fn shrink(&mut self) -> bool {
        self.sender.shrink();
        self.receiver.shrink()
    }

    /// Takes what must outlive the link.
    pub fn take_remains(&mut self) -> Remains<F> {
        Remains {
            send_pool: Arc::clone(&self.sender.pool),
            receive_pools: self.receiver.pools.clone(),
            _blocks: std::mem::take(&mut self.sender.fragmenter.blocks),
            _loans: std::mem::take(&mut self.sender.fragmenter.loans),
        }
    }
}

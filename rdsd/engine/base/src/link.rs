//! What the engine needs of a queue pair or a TCP stream. A link moves frames, and knows nothing of
//! their meaning.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use rds_proto::Transport;
use rds_proto::counters::Counters;
use rds_proto::memory::Span;
use rds_proto::wire::{Header, Violation};
use rdsd_store::WorkerId;

use crate::{LinkError, Outbox, Registrar, Task};

/// What is at the other end of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    /// It sent no hello.
    Kernel,
    /// It sent a hello.
    Rdsd {
        /// The feature bits of the hello.
        features: u32,
    },
}

impl Peer {
    /// Whether it is an rdsd whose hello has this `feature` bit.
    #[inline]
    pub fn has(self, feature: u32) -> bool {
        matches!(self, Self::Rdsd { features } if features & feature != 0)
    }
}

/// How a link differs from others, as far as its session is concerned.
#[derive(Clone)]
pub struct Capabilities {
    /// The name that status gives it. No session decides anything by this.
    pub transport: Transport,
    /// Whether it carries every type of service, so that no other session between the same addresses
    /// may have a link.
    pub is_shared: bool,
    /// Whether headers carry a checksum.
    pub checksums_headers: bool,
    /// Whether it can read a payload into its place, so that large messages are best sent in trains.
    pub carries_trains: bool,
    /// Whether a kernel at the other end sends and takes acks. If not, it counts a message as
    /// delivered once the link has carried it, and opens with a probe that must be answered.
    pub kernel_acknowledges: bool,
    /// If the link itself makes READs and WRITEs, what registers memory for them. Otherwise the
    /// session makes them with frames, if the peer can.
    pub registrar: Option<Arc<dyn Registrar>>,
}

impl Capabilities {
    /// Those of a TCP stream.
    pub fn of_stream() -> Self {
        Self {
            transport: Transport::Tcp,
            is_shared: true,
            checksums_headers: false,
            carries_trains: true,
            kernel_acknowledges: false,
            registrar: None,
        }
    }

    /// Those of an RC queue pair on the HCA of `registrar`.
    pub fn of_queue_pair(registrar: Arc<dyn Registrar>) -> Self {
        Self {
            transport: Transport::Rdma,
            is_shared: false,
            checksums_headers: true,
            carries_trains: false,
            kernel_acknowledges: true,
            registrar: Some(registrar),
        }
    }
}

/// Takes the frames that a link receives.
pub trait FrameSink {
    /// Takes one whole frame. `Break` means that the frame was not taken, and must be offered again
    /// before any other. That happens only where [`Capabilities::kernel_acknowledges`] is false.
    fn frame(&mut self, header: &Header, payload: &[u8]) -> Result<ControlFlow<()>, Violation>;

    /// Takes consecutive messages of these `lengths`, the first of which has `header`, if they need
    /// nothing but room in a ring. `read` is given the room for as many as fit, and says whether it
    /// has filled it all. Returns how many were taken. The others are to be offered as frames.
    fn place(
        &mut self,
        _header: &Header,
        _lengths: &[u32],
        _read: &mut dyn FnMut(&mut [Span<'_>]) -> bool,
    ) -> Result<usize, Violation> {
        Ok(0)
    }

    /// Takes what [`Link::take_transferred`] would say, ahead of a frame that may depend on it.
    fn transferred(&mut self, _count: usize) {}
}

/// Keeps a copy of every frame.
#[derive(Default)]
pub struct Frames(pub Vec<(Header, Vec<u8>)>);

impl Frames {
    /// Gives them all to `sink`, in the order in which they came.
    pub fn replay(&self, sink: &mut dyn FrameSink) -> Result<(), Violation> {
        self.0.iter().try_for_each(|(header, payload)| sink.frame(header, payload).map(drop))
    }
}

impl FrameSink for Frames {
    fn frame(&mut self, header: &Header, payload: &[u8]) -> Result<ControlFlow<()>, Violation> {
        self.0.push((*header, payload.to_vec()));
        Ok(ControlFlow::Continue(()))
    }
}

/// A queue pair or a TCP stream, owned by one worker. No call may block.
///
/// The worker calls `receive` and `transmit` in turn while either does anything, and for a little
/// longer. Then it calls `arm`, and leaves the link alone until it is woken or has frames to send. A
/// link that has ended goes to the conductor and is dropped there, so `drop` may be slow.
pub trait Link: Send {
    /// What the link can do. This never changes.
    fn capabilities(&self) -> Capabilities;

    /// The name of its HCA, if it has one.
    fn device(&self) -> Option<&str> {
        None
    }

    /// The worker for which it was made, if no other can watch it.
    fn worker(&self) -> Option<WorkerId> {
        None
    }

    /// From now on, when the armed link has work, `worker` is to be woken for `task`. It may be
    /// called again.
    fn watch(&mut self, worker: WorkerId, task: Task) -> Result<(), LinkError>;

    /// Undoes `watch`, before the link leaves its worker.
    fn unwatch(&mut self, worker: WorkerId);

    /// Hands a bounded batch of the frames that have arrived to `sink`, and says whether anything
    /// arrived, if only part of a frame.
    fn receive(
        &mut self,
        sink: &mut dyn FrameSink,
        counters: &Counters,
        now: Instant,
    ) -> Result<bool, LinkError>;

    /// Reaps finished sends, then sends and consumes as much of `outbox` as fits, and says whether
    /// anything moved. It is called with an empty outbox too, and must then be cheap.
    fn transmit(&mut self, outbox: &mut Outbox, counters: &Counters) -> Result<bool, LinkError>;

    /// How much memory the frame that has partly arrived takes, or has announced that it will.
    fn pending_bytes(&self) -> usize;

    /// Says whether the peer may READ and WRITE the memory that is offered.
    fn set_remote_access(&mut self, _is_allowed: bool) -> Result<(), LinkError> {
        Ok(())
    }

    /// How many of the outbox's READs and WRITEs have succeeded since the last call. They end in
    /// order.
    fn take_transferred(&mut self) -> usize {
        0
    }

    /// If it has taken a recalled [`Loan`](crate::Loan) from the outbox and is still reading it: a
    /// number that changes whenever a send finishes.
    fn progress_on_recalled_loan(&self) -> Option<u64> {
        None
    }

    /// Whether a READ or WRITE has been posted and has not been seen to end.
    fn has_transfer_under_way(&self) -> bool {
        false
    }

    /// Before the link is given up: makes sure that it touches no client's memory any more, and
    /// says whether the peer refused the oldest READ or WRITE that did not succeed.
    fn stop_transfers(&mut self) -> bool {
        false
    }

    /// Makes sure that the worker is woken when a frame arrives, and when `transmit` can do more:
    /// move an outbox that is `backlogged`, or let go of buffers and blocks. The worker calls
    /// `transmit` once more afterwards, and `receive` too if this says that it could miss a frame
    /// which came just before.
    fn arm(&mut self, backlogged: bool) -> Result<bool, LinkError>;

    /// Gives back the buffers that a burst took. It is called after about a second of quiet.
    /// Says whether it keeps some that only further frames from the peer can free.
    fn shrink(&mut self) -> bool;

    /// Sees to it that what has yet to leave this host never does, once the link is dropped.
    fn discard_unsent(&mut self) {}

    /// Stops sending, if the link can go on receiving until the peer closes its side too. Says
    /// whether it can.
    fn half_close(&mut self) -> bool {
        false
    }
}

/// Names a link from when it is established until it is dropped. No two links have the same. It
/// is below 2 to the 61st.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId(pub u64);

/// The answer to a peer's request for a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// The allow-list or a limit refuses it, and the operator has been told.
    Refused,
    /// The link may be made.
    Admitted {
        /// The worker for which its links are to be made.
        worker: WorkerId,
    },
}

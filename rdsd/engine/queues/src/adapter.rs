//! What the data path needs of an HCA.

use std::ops::DerefMut;

use rdsd_base::{LinkError, Part, WorkRequest};

/// A registered buffer for one SEND or one receive.
pub trait Frame: DerefMut<Target = [u8]> {
    /// What one of this size takes of a chunk.
    fn stride_bytes(frame_bytes: usize) -> usize;

    /// Tells chunks apart for as long as they exist.
    fn chunk_id(&self) -> usize;
}

/// Registers the chunks of a pool. A chunk is deregistered when its last frame is dropped.
pub trait FrameSource {
    /// What a chunk is cut into.
    type Frame: Frame;
    /// Why a chunk could not be registered.
    type Error;

    /// The size of chunk to register where about `wanted_bytes` would do.
    fn chunk_bytes(&self, wanted_bytes: usize) -> usize {
        wanted_bytes
    }

    /// Whether this much more may be pinned for something that links can do without.
    fn can_spare(&self, bytes: usize) -> bool;

    /// Registers a chunk, which is slow.
    fn register(
        &mut self,
        chunk_bytes: usize,
        frame_bytes: usize,
    ) -> Result<Vec<Self::Frame>, Self::Error>;
}

/// Frames that wait for the peer's SENDs, filled in the order in which they were posted.
pub trait ReceiveQueue<F> {
    /// The most frames it can hold.
    fn depth(&self) -> usize;

    /// The frames it holds, in any state.
    fn held(&self) -> usize;

    /// The frames that wait for [`Self::post`].
    fn unposted(&self) -> usize;

    /// How many frames have ever been pushed. The peer's SEND of that number fills the next.
    fn next_number(&self) -> u64;

    /// Adds a frame for the next [`Self::post`]. There must be room.
    fn push(&mut self, frame: F);

    /// Hands the pushed frames to the HCA, and gives the number of calls that this took.
    fn post(&mut self) -> Result<usize, LinkError>;

    /// Takes up to [`POLL_BATCH`](crate::POLL_BATCH) completions and gives their number. Frames that
    /// were filled before an error can still be read.
    fn poll(&mut self) -> Result<usize, LinkError>;

    /// The oldest filled frame, and how many bytes it received.
    fn front(&self) -> Option<(&[u8], usize)>;

    /// Takes that frame.
    fn pop(&mut self) -> Option<F>;
}

/// How a work request is posted.
#[derive(Clone, Copy, Debug)]
pub struct SendFlags {
    /// It gives a completion, which also retires the unsignalled requests before it.
    pub signalled: bool,
    /// It wakes a receiver that waits only for solicited completions.
    pub solicited: bool,
    /// It waits until earlier READs have completed.
    pub fence: bool,
}

/// A work request that the HCA has finished with.
pub enum Retired<F> {
    /// A SEND, with its frame unless it went inline.
    Send(Option<F>),
    /// A READ or WRITE.
    Transfer,
}

/// Work requests from when they are pushed until a completion covers them. Each has a `number`.
pub trait SendQueue<F> {
    /// The most requests it can hold.
    fn depth(&self) -> usize;

    /// How many more fit.
    fn room(&self) -> usize;

    /// The most scatter/gather entries in one SEND.
    fn segments(&self) -> usize;

    /// Whether the HCA can read a part of the outbox where it lies.
    fn can_gather(&self, part: &Part<'_>) -> bool;

    /// Has the next SEND carry the first `bytes` of such a part, after `after_bytes` of its frame.
    fn gather(&mut self, part: &Part<'_>, bytes: usize, after_bytes: usize);

    /// Adds a SEND of the first `bytes` of `frame`, and says whether it goes inline.
    fn push_send(
        &mut self,
        frame: F,
        bytes: usize,
        flags: SendFlags,
        number: u64,
    ) -> Result<bool, LinkError>;

    /// Adds a READ or WRITE.
    fn push_transfer(
        &mut self,
        request: WorkRequest,
        flags: SendFlags,
        number: u64,
    ) -> Result<(), LinkError>;

    /// Makes the newest request signalled, if it has not been posted yet.
    fn signal_last(&mut self);

    /// Hands the pushed requests to the HCA, and gives the number of doorbells. The frames of inline
    /// SENDs are free at once, and go to `released`.
    fn post(&mut self, released: impl FnMut(F)) -> Result<usize, LinkError>;

    /// Takes a batch of completions and gives their number. Each request that they retire goes to
    /// `retired`, oldest first.
    fn poll(&mut self, retired: impl FnMut(Retired<F>, u64)) -> Result<usize, LinkError>;
}

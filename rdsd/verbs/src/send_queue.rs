//! The send half of a queue pair.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use rdma_sys::{ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wr_opcode, rdma_t};

use crate::error::{Result, check};
use crate::queue_pair::Handle;
use crate::{Buffer, CompletionError, MemoryRegion, Segment};

/// The most segments in a work request: a SEND's buffer and what it gathers.
const SEGMENTS: usize = 2;
const CHAIN: usize = 64;

/// How a work request is posted.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendFlags {
    /// Gives a completion, which also retires the unsignalled requests before it.
    pub signalled: bool,
    /// Wakes a receiver that armed its queue for solicited completions only.
    pub solicited: bool,
    /// Waits until earlier RDMA READs have completed.
    pub fence: bool,
}

/// Which way a [`Transfer`] moves bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the peer's memory.
    Read,
    /// To the peer's memory.
    Write,
}

/// An RDMA READ or WRITE.
pub struct Transfer {
    direction: Direction,
    local: Segment,
    remote_address: u64,
    remote_key: u32,
    _region: Arc<MemoryRegion>,
}

impl Transfer {
    /// A transfer between `range` of a local region and a peer's memory, if the range lies
    /// within the region. A READ needs a [`MemoryRegion::shared`]; on any other it fails.
    pub fn new(
        direction: Direction,
        region: &Arc<MemoryRegion>,
        range: std::ops::Range<usize>,
        remote_address: u64,
        remote_key: u32,
    ) -> Option<Self> {
        let local = region.segment(range)?;
        Some(Self { direction, local, remote_address, remote_key, _region: region.clone() })
    }

    /// Which way it moves bytes.
    pub fn direction(&self) -> Direction {
        self.direction
    }
}

/// What a work request does, and what it owns until it is retired.
pub enum Work {
    /// A SEND. It goes inline if it gathers nothing and is short enough.
    Send {
        /// Holds the first bytes.
        buffer: Buffer,
        /// How many bytes of `buffer` to send.
        length: u32,
        /// What follows them.
        gather: Option<Segment>,
    },
    /// A READ or WRITE.
    Transfer(Transfer),
}

impl Work {
    /// Whether a queue with this [`SendQueue::inline_bytes`] copies it into the request itself.
    pub fn is_inline(&self, inline_bytes: u32) -> bool {
        matches!(self, Self::Send { length, gather: None, .. } if *length <= inline_bytes)
    }
}

struct Request {
    /// `None` once it has been posted inline.
    work: Option<Work>,
    flags: SendFlags,
    tag: u64,
}

/// Work requests from when they are pushed until a completion covers them.
pub struct SendQueue {
    pair: Arc<Handle>,
    depth: usize,
    inline_bytes: u32,
    /// Oldest first: posted, then pushed but not yet posted.
    requests: VecDeque<Request>,
    unposted: usize,
    /// The work request id of the front request.
    front_id: u64,
}

impl SendQueue {
    pub(crate) fn new(pair: Arc<Handle>, depth: u32, inline_bytes: u32) -> Self {
        let depth = depth as usize;
        let requests = VecDeque::with_capacity(depth);
        Self { pair, depth, inline_bytes, requests, unposted: 0, front_id: 0 }
    }

    /// The most requests it can hold.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// The requests that have not been retired.
    pub fn held(&self) -> usize {
        self.requests.len()
    }

    /// How many more requests fit.
    pub fn room(&self) -> usize {
        self.depth - self.requests.len()
    }

    /// The longest SEND that goes inline, as the device granted it.
    pub fn inline_bytes(&self) -> u32 {
        self.inline_bytes
    }

    /// Adds a request for the next [`Self::post`], or gives it back if the queue is full.
    /// The one that fills the queue is always signalled, or nothing would ever retire it.
    pub fn push(
        &mut self,
        work: Work,
        mut flags: SendFlags,
        tag: u64,
    ) -> std::result::Result<(), Work> {
        if self.room() == 0 {
            return Err(work);
        }
        flags.signalled |= self.room() == 1;
        self.requests.push_back(Request { work: Some(work), flags, tag });
        self.unposted += 1;
        Ok(())
    }

    /// Makes the newest request signalled, if it has not been posted yet.
    pub fn signal_last(&mut self) {
        if let Some(request) = self.requests.back_mut().filter(|_| self.unposted > 0) {
            request.flags.signalled = true;
        }
    }

    /// Hands the pushed requests to the HCA in chains, and gives the number of doorbells.
    /// The buffers of inline sends are free at once, and go to `released`.
    pub fn post(&mut self, mut released: impl FnMut(Buffer)) -> Result<usize> {
        let mut doorbells = 0;
        while self.unposted > 0 {
            let count = self.unposted.min(CHAIN);
            let start = self.requests.len() - self.unposted;
            let mut chain = MaybeUninit::<[ibv_send_wr; CHAIN]>::uninit();
            let mut segments = [const { MaybeUninit::<[ibv_sge; SEGMENTS]>::uninit() }; CHAIN];
            let chain = chain.as_mut_ptr().cast::<ibv_send_wr>();
            let requests = self.requests.range(start..start + count);
            for (index, (request, segments)) in requests.zip(&mut segments).enumerate() {
                let segments = segments.write([Segment::default().to_sge(); SEGMENTS]);
                let mut raw = request.describe(segments, self.inline_bytes);
                raw.wr_id = self.front_id + (start + index) as u64;
                // SAFETY: `index` is below `count`, which the chain has room for.
                unsafe {
                    if index + 1 < count {
                        raw.next = chain.add(index + 1);
                    }
                    chain.add(index).write(raw);
                }
            }
            // Even if the call fails, some may have been posted.
            self.unposted -= count;
            let mut refused = ptr::null_mut();
            // SAFETY: the chain is complete. The CPU reads only inline data, which lies in
            // buffers held here; the HCA checks all else against its keys.
            check("ibv_post_send", unsafe {
                rdma_sys::ibv_post_send(self.pair.raw(), chain, &mut refused)
            })?;
            doorbells += 1;
            for request in self.requests.range_mut(start..start + count) {
                let inline = request.work.take_if(|work| work.is_inline(self.inline_bytes));
                if let Some(Work::Send { buffer, .. }) = inline {
                    released(buffer);
                }
            }
        }
        Ok(doorbells)
    }

    /// Takes a batch of completions, passes each request that they retire to `retired` with its
    /// tag, oldest first, and gives the number of completions. An inline send has no work left.
    ///
    /// After an error, [`Self::oldest_tag`] is that of the request that failed.
    pub fn poll(
        &mut self,
        mut retired: impl FnMut(Option<Work>, u64),
    ) -> std::result::Result<usize, CompletionError> {
        self.pair.sent.poll(|completion| {
            let position = completion.id.wrapping_sub(self.front_id);
            if position >= (self.requests.len() - self.unposted) as u64 {
                return Err(completion.outcome.err().unwrap_or(CompletionError::BROKEN_QUEUE));
            }
            let succeeded = match completion.outcome {
                Ok(_) => position as usize + 1,
                // A flush says nothing of the unsignalled requests before it.
                Err(error) if error.is_flush() => 0,
                Err(_) => position as usize,
            };
            self.front_id += succeeded as u64;
            for request in self.requests.drain(..succeeded) {
                retired(request.work, request.tag);
            }
            completion.outcome.map(drop)
        })
    }

    /// The tag of the oldest request that has not been retired.
    pub fn oldest_tag(&self) -> Option<u64> {
        self.requests.front().map(|request| request.tag)
    }

    /// Asks for one notification. Poll afterwards: earlier completions give none.
    pub fn arm(&self) -> Result<()> {
        self.pair.sent.arm(false)
    }

    /// The buffers may be posted: they must not be read or reused until the handle is destroyed.
    pub(crate) fn split(self) -> (Arc<Handle>, Vec<Buffer>) {
        let buffers = self.requests.into_iter().filter_map(|request| match request.work? {
            Work::Send { buffer, .. } => Some(buffer),
            Work::Transfer(_) => None,
        });
        (self.pair, buffers.collect())
    }
}

impl Request {
    fn describe(&self, segments: &mut [ibv_sge; SEGMENTS], inline_bytes: u32) -> ibv_send_wr {
        // SAFETY: it holds only integers and raw pointers.
        let mut raw: ibv_send_wr = unsafe { std::mem::zeroed() };
        let mut count = 0;
        // Some HCAs read a length of 0 as 2 GiB.
        let mut add = |segment: Segment| {
            if !segment.is_empty() {
                segments[count] = segment.to_sge();
                count += 1;
            }
        };
        let mut inline = false;
        match &self.work {
            None => {}
            Some(work @ Work::Send { buffer, length, gather }) => {
                raw.opcode = ibv_wr_opcode::IBV_WR_SEND;
                add(buffer.segment(*length as usize));
                add(gather.unwrap_or_default());
                inline = work.is_inline(inline_bytes);
            }
            Some(Work::Transfer(transfer)) => {
                raw.opcode = match transfer.direction {
                    Direction::Read => ibv_wr_opcode::IBV_WR_RDMA_READ,
                    Direction::Write => ibv_wr_opcode::IBV_WR_RDMA_WRITE,
                };
                raw.wr.rdma =
                    rdma_t { remote_addr: transfer.remote_address, rkey: transfer.remote_key };
                add(transfer.local);
            }
        }
        let flag = |set: bool, flag: ibv_send_flags| if set { flag.0 } else { 0 };
        raw.send_flags = flag(self.flags.signalled, ibv_send_flags::IBV_SEND_SIGNALED)
            | flag(self.flags.solicited, ibv_send_flags::IBV_SEND_SOLICITED)
            | flag(self.flags.fence, ibv_send_flags::IBV_SEND_FENCE)
            | flag(inline, ibv_send_flags::IBV_SEND_INLINE);
        raw.sg_list = segments.as_mut_ptr();
        raw.num_sge = count as i32;
        raw
    }
}

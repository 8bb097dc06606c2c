//! The send half of a queue pair.

use std::borrow::Borrow;
use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use rdma_sys::{ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wr_opcode, rdma_t};

use crate::error::{Result, check};
use crate::queue_pair::Handle;
use crate::{Buffer, CompletionError, MemoryRegion, Segment};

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
    _region: Arc<dyn Send + Sync>,
}

impl Transfer {
    /// A transfer between `range` of a local region and a peer's memory, if the range lies
    /// within the region. A READ needs a [`MemoryRegion::shared`]; on any other it fails.
    pub fn new(
        direction: Direction,
        region: Arc<impl Borrow<MemoryRegion> + Send + Sync + 'static>,
        range: Range<usize>,
        remote_address: u64,
        remote_key: u32,
    ) -> Option<Self> {
        let local = (*region).borrow().segment(range)?;
        Some(Self { direction, local, remote_address, remote_key, _region: region })
    }
}

/// What a work request does, and what it owns until it is retired.
pub enum Work {
    /// A SEND. It goes inline if it gathers nothing and is short enough.
    Send {
        /// Holds the bytes that are not gathered.
        buffer: Buffer,
        /// How many bytes of `buffer` to send.
        length: u32,
    },
    /// A READ or WRITE.
    Transfer(Transfer),
}

/// Registered bytes that a SEND carries from where they are.
#[derive(Clone, Copy, Debug)]
pub struct Gather {
    /// How many bytes of the SEND's buffer come before them.
    pub after_bytes: u32,
    /// The bytes.
    pub segment: Segment,
}

/// How [`SendQueue::push`] took a request.
#[derive(Clone, Copy, Debug)]
pub struct Pushed {
    /// It is a SEND that goes inline, so its buffer comes back as soon as it is posted. Any other
    /// request keeps its memory until a completion retires it.
    pub inline: bool,
}

struct Request {
    /// `None` once it has been posted inline.
    work: Option<Work>,
    /// Until it is posted: its part of the queue's `segments`.
    segments: Range<u32>,
    inline: bool,
    flags: SendFlags,
    tag: u64,
}

/// Work requests from when they are pushed until a completion covers them.
pub struct SendQueue {
    pair: Arc<Handle>,
    depth: usize,
    /// The longest SEND that the device takes inline.
    inline_bytes: u32,
    /// Oldest first: posted, then pushed but not yet posted.
    requests: VecDeque<Request>,
    unposted: usize,
    /// The scatter/gather entries of the unposted requests.
    segments: Vec<ibv_sge>,
    /// The work request id of the front request.
    front_id: u64,
}

impl SendQueue {
    pub(crate) fn new(pair: Arc<Handle>, depth: u32, inline_bytes: u32) -> Self {
        let depth = depth as usize;
        // It grows with use, so that an idle link stays small.
        let requests = VecDeque::new();
        Self { pair, depth, inline_bytes, requests, unposted: 0, segments: Vec::new(), front_id: 0 }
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

    /// Adds a request for the next [`Self::post`], or gives it back if the queue is full. A SEND
    /// carries `gathers` in among the bytes of its own buffer.
    ///
    /// The request that fills the queue is always signalled, or nothing would ever retire it.
    pub fn push(
        &mut self,
        work: Work,
        gathers: &[Gather],
        mut flags: SendFlags,
        tag: u64,
    ) -> std::result::Result<Pushed, Work> {
        if self.room() == 0 {
            return Err(work);
        }
        flags.signalled |= self.room() == 1;
        let first = self.segments.len() as u32;
        // Some HCAs read a length of 0 as 2 GiB.
        let mut add = |segment: Segment| {
            self.segments.extend((!segment.is_empty()).then(|| segment.to_sge()));
        };
        let inline = match &work {
            Work::Send { buffer, length } => {
                let mut start = 0;
                for gather in gathers {
                    add(buffer.segment(start..gather.after_bytes));
                    add(gather.segment);
                    start = gather.after_bytes;
                }
                add(buffer.segment(start..*length));
                gathers.is_empty() && *length <= self.inline_bytes
            }
            Work::Transfer(transfer) => {
                add(transfer.local);
                false
            }
        };
        let segments = first..self.segments.len() as u32;
        self.requests.push_back(Request { work: Some(work), segments, inline, flags, tag });
        self.unposted += 1;
        Ok(Pushed { inline })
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
            let chain = chain.as_mut_ptr().cast::<ibv_send_wr>();
            let segments = self.segments.as_mut_ptr();
            for (index, request) in self.requests.range(start..start + count).enumerate() {
                let mut raw = request.describe(segments);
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
            // SAFETY: the chain is complete, and `segments` keeps each request's until all are
            // posted. The CPU reads only those and inline data, which lies in buffers held here;
            // the HCA checks all else against its keys.
            check("ibv_post_send", unsafe {
                rdma_sys::ibv_post_send(self.pair.raw(), chain, &mut refused)
            })?;
            doorbells += 1;
            for request in self.requests.range_mut(start..start + count) {
                let inline = request.work.take_if(|_| request.inline);
                if let Some(Work::Send { buffer, .. }) = inline {
                    released(buffer);
                }
            }
        }
        self.segments.clear();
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
    fn describe(&self, segments: *mut ibv_sge) -> ibv_send_wr {
        // SAFETY: it holds only integers and raw pointers.
        let mut raw: ibv_send_wr = unsafe { std::mem::zeroed() };
        match &self.work {
            None | Some(Work::Send { .. }) => raw.opcode = ibv_wr_opcode::IBV_WR_SEND,
            Some(Work::Transfer(transfer)) => {
                raw.opcode = match transfer.direction {
                    Direction::Read => ibv_wr_opcode::IBV_WR_RDMA_READ,
                    Direction::Write => ibv_wr_opcode::IBV_WR_RDMA_WRITE,
                };
                raw.wr.rdma =
                    rdma_t { remote_addr: transfer.remote_address, rkey: transfer.remote_key };
            }
        }
        let flag = |set: bool, flag: ibv_send_flags| if set { flag.0 } else { 0 };
        raw.send_flags = flag(self.flags.signalled, ibv_send_flags::IBV_SEND_SIGNALED)
            | flag(self.flags.solicited, ibv_send_flags::IBV_SEND_SOLICITED)
            | flag(self.flags.fence, ibv_send_flags::IBV_SEND_FENCE)
            | flag(self.inline, ibv_send_flags::IBV_SEND_INLINE);
        raw.sg_list = segments.wrapping_add(self.segments.start as usize);
        raw.num_sge = self.segments.len() as i32;
        raw
    }
}

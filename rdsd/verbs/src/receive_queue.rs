//! The receive half of a queue pair.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use rdma_sys::{ibv_recv_wr, ibv_sge};

use crate::error::{Result, check};
use crate::queue_pair::Handle;
use crate::{Buffer, CompletionError};

const CHAIN: usize = 64;

/// Buffers that wait for the peer's SENDs, filled in the order in which they were posted.
pub struct ReceiveQueue {
    pair: Arc<Handle>,
    depth: usize,
    /// Oldest first: filled, then posted, then pushed but not yet posted.
    buffers: VecDeque<(Buffer, u32)>,
    filled: usize,
    unposted: usize,
    /// The work request id of the front buffer.
    front_id: u64,
}

impl ReceiveQueue {
    pub(crate) fn new(pair: Arc<Handle>, depth: u32) -> Self {
        let depth = depth as usize;
        // It grows with use, so that an idle link stays small.
        let buffers = VecDeque::new();
        Self { pair, depth, buffers, filled: 0, unposted: 0, front_id: 0 }
    }

    /// The most buffers it can hold.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// The buffers it holds, in any state.
    pub fn held(&self) -> usize {
        self.buffers.len()
    }

    /// The buffers that wait for [`Self::post`].
    pub fn unposted(&self) -> usize {
        self.unposted
    }

    /// How many buffers have ever been pushed. The peer's SEND of that number fills the next.
    pub fn next_number(&self) -> u64 {
        self.front_id + self.buffers.len() as u64
    }

    /// Adds a buffer for the next [`Self::post`], or gives it back if the queue is full.
    pub fn push(&mut self, buffer: Buffer) -> std::result::Result<(), Buffer> {
        if self.buffers.len() == self.depth {
            return Err(buffer);
        }
        self.buffers.push_back((buffer, 0));
        self.unposted += 1;
        Ok(())
    }

    /// Hands the pushed buffers to the HCA in chains, and gives the number of chains.
    pub fn post(&mut self) -> Result<usize> {
        let mut chains = 0;
        while self.unposted > 0 {
            let count = self.unposted.min(CHAIN);
            let start = self.buffers.len() - self.unposted;
            let mut requests = MaybeUninit::<[ibv_recv_wr; CHAIN]>::uninit();
            let mut segments = MaybeUninit::<[ibv_sge; CHAIN]>::uninit();
            let requests = requests.as_mut_ptr().cast::<ibv_recv_wr>();
            let segments = segments.as_mut_ptr().cast::<ibv_sge>();
            for (index, (buffer, _)) in self.buffers.range(start..start + count).enumerate() {
                // SAFETY: `index` is below `count`, which both arrays have room for.
                unsafe {
                    segments.add(index).write(buffer.segment(0..u32::MAX).to_sge());
                    requests.add(index).write(ibv_recv_wr {
                        wr_id: self.front_id + (start + index) as u64,
                        next: if index + 1 < count {
                            requests.add(index + 1)
                        } else {
                            ptr::null_mut()
                        },
                        sg_list: segments.add(index),
                        num_sge: 1,
                    });
                }
            }
            // Even if the call fails, some may have been posted.
            self.unposted -= count;
            let mut refused = ptr::null_mut();
            // SAFETY: the chain is complete, and each buffer stays here, out of reach, until
            // its completion or the queue pair's end.
            check("ibv_post_recv", unsafe {
                rdma_sys::ibv_post_recv(self.pair.raw(), requests, &mut refused)
            })?;
            chains += 1;
        }
        Ok(chains)
    }

    /// Takes a batch of completions and gives their number. Buffers that were filled before an
    /// error can still be read.
    pub fn poll(&mut self) -> std::result::Result<usize, CompletionError> {
        self.pair.received.poll(|completion| {
            let length = completion.outcome?;
            let posted = self.filled + self.unposted < self.buffers.len();
            if !posted || completion.id != self.front_id + self.filled as u64 {
                return Err(CompletionError::BROKEN_QUEUE);
            }
            let (buffer, received) = &mut self.buffers[self.filled];
            *received = length.min(buffer.capacity());
            self.filled += 1;
            Ok(())
        })
    }

    /// The oldest filled buffer, and how many bytes it received.
    pub fn front(&self) -> Option<(&Buffer, usize)> {
        let (buffer, length) = self.buffers.front().filter(|_| self.filled > 0)?;
        Some((buffer, *length as usize))
    }

    /// Takes the oldest filled buffer.
    pub fn pop(&mut self) -> Option<Buffer> {
        self.filled = self.filled.checked_sub(1)?;
        self.front_id += 1;
        self.buffers.pop_front().map(|(buffer, _)| buffer)
    }

    /// Asks for one notification. With `solicited_only`, only a SEND with the solicited bit, or
    /// an error, gives it. Poll afterwards: earlier completions give none.
    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        self.pair.received.arm(solicited_only)
    }

    /// The buffers may be posted: they must not be read or reused until the handle is destroyed.
    pub(crate) fn split(self) -> (Arc<Handle>, Vec<Buffer>) {
        (self.pair, self.buffers.into_iter().map(|(buffer, _)| buffer).collect())
    }
}

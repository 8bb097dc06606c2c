//! A completion channel.

use std::os::fd::{AsRawFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdma_sys::ibv_comp_channel;

use crate::Context;
use crate::error::{Result, fetched, non_null, set_nonblocking};

/// A descriptor that becomes readable when an armed completion queue gets a completion.
pub struct CompletionChannel {
    raw: NonNull<ibv_comp_channel>,
    context: Arc<Context>,
    vector: u32,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for CompletionChannel {}
// SAFETY: as above.
unsafe impl Sync for CompletionChannel {}

impl CompletionChannel {
    /// Creates one. Its queues interrupt on `vector`, modulo the device's number of vectors.
    pub fn new(context: &Arc<Context>, vector: u32) -> Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = unsafe { rdma_sys::ibv_create_comp_channel(context.raw()) };
        let channel = Self {
            raw: non_null("ibv_create_comp_channel", raw)?,
            context: context.clone(),
            vector: vector % context.completion_vectors(),
        };
        set_nonblocking(channel.as_raw_fd())?;
        Ok(Arc::new(channel))
    }

    /// Takes the next notification and gives the token of its queue pair. That queue is no
    /// longer armed, and may be empty.
    pub fn next_event(&self) -> Result<Option<u64>> {
        let (mut queue, mut token) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive and both results are writable.
        let status = unsafe { rdma_sys::ibv_get_cq_event(self.raw(), &mut queue, &mut token) };
        if !fetched("ibv_get_cq_event", status)? {
            return Ok(None);
        }
        // SAFETY: destroying the queue, on any thread, waits for this acknowledgement.
        unsafe { rdma_sys::ibv_ack_cq_events(queue, 1) };
        Ok(Some(token as u64))
    }

    pub(crate) fn raw(&self) -> *mut ibv_comp_channel {
        self.raw.as_ptr()
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    pub(crate) fn vector(&self) -> u32 {
        self.vector
    }
}

impl AsRawFd for CompletionChannel {
    fn as_raw_fd(&self) -> RawFd {
        // SAFETY: the channel is alive, and the field never changes.
        unsafe { (*self.raw()).fd }
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: its queues keep it alive, so none is left.
        unsafe { rdma_sys::ibv_destroy_comp_channel(self.raw()) };
    }
}

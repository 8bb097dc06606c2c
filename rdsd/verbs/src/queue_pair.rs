//! A reliable connected queue pair with its own two completion queues.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdma_sys::{
    ibv_access_flags, ibv_qp, ibv_qp_attr, ibv_qp_attr_mask, ibv_qp_cap, ibv_qp_init_attr,
    ibv_qp_state, ibv_qp_type,
};

use crate::completion_queue::CompletionQueue;
use crate::error::{Error, Result, check, non_null};
use crate::{
    Buffer, CmId, CompletionChannel, PathSettings, ProtectionDomain, ReadDepths, ReceiveQueue,
    SendQueue,
};

/// The sizes of a queue pair, which must be within the device's limits.
#[derive(Clone, Copy, Debug)]
pub struct QueuePairConfig {
    /// Names the queue pair in notifications and asynchronous events.
    pub token: u64,
    /// Work requests in the send queue.
    pub send_depth: u32,
    /// Buffers in the receive queue.
    pub receive_depth: u32,
    /// Segments in one SEND, its buffer included.
    pub send_segments: u32,
    /// The longest SEND that goes inline. See [`inline_limit`](crate::inline_limit).
    pub inline_bytes: u32,
}

/// One end of a connection.
pub struct QueuePair {
    handle: Arc<Handle>,
    /// The send half.
    pub send: SendQueue,
    /// The receive half.
    pub receive: ReceiveQueue,
}

impl QueuePair {
    /// Creates one on the port of `id`, which has resolved its address or came with a request.
    /// Receives can be posted at once, sends after [`Self::activate`].
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        channel: &Arc<CompletionChannel>,
        id: &CmId,
        config: QueuePairConfig,
    ) -> Result<Self> {
        let context = domain.context().raw();
        if id.context().map(NonNull::as_ptr) != Some(context) {
            return Err(Error::new("ibv_create_qp", libc::EXDEV));
        }
        let (handle, granted_bytes) = Handle::new(domain, channel, config)?;
        let (handle, inline_bytes) = (Arc::new(handle), granted_bytes.min(config.inline_bytes));
        let pair = Self {
            send: SendQueue::new(handle.clone(), config.send_depth, inline_bytes),
            receive: ReceiveQueue::new(handle.clone(), config.receive_depth),
            handle,
        };
        pair.enter(id, ibv_qp_state::IBV_QPS_INIT, |_| ())?;
        Ok(pair)
    }

    /// Makes it ready to receive and to send: before [`CmId::accept`], or after the peer's
    /// response and before [`CmId::establish`].
    ///
    /// The acceptor passes the `reads` that it will answer with.
    pub fn activate(&self, id: &CmId, path: PathSettings, reads: Option<ReadDepths>) -> Result<()> {
        // INIT is entered a second time, because only now are the access flags and the partition
        // key final.
        self.enter(id, ibv_qp_state::IBV_QPS_INIT, |attr| {
            if !path.has_remote_access {
                attr.qp_access_flags = 0;
            }
        })?;
        self.enter(id, ibv_qp_state::IBV_QPS_RTR, |attr| {
            path.apply_to_receiving(attr);
            if let Some(reads) = reads {
                attr.max_dest_rd_atomic = reads.responder_resources;
            }
        })?;
        self.enter(id, ibv_qp_state::IBV_QPS_RTS, |attr| {
            path.apply_to_sending(attr);
            if let Some(reads) = reads {
                attr.max_rd_atomic = reads.initiator_depth;
            }
        })
    }

    /// Says whether the peer may READ and WRITE, once it has been activated.
    pub fn set_remote_access(&self, is_allowed: bool) -> Result<()> {
        let access =
            ibv_access_flags::IBV_ACCESS_REMOTE_READ | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        // SAFETY: it holds only integers.
        let mut attr: ibv_qp_attr = unsafe { std::mem::zeroed() };
        attr.qp_state = ibv_qp_state::IBV_QPS_RTS;
        attr.qp_access_flags = if is_allowed { access.0 } else { 0 };
        let mask = ibv_qp_attr_mask::IBV_QP_STATE | ibv_qp_attr_mask::IBV_QP_ACCESS_FLAGS;
        self.modify(&mut attr, mask.0 as i32)
    }

    /// Moves it to the error state: it answers the peer no more, and flushes all that is posted.
    pub fn fail(&self) -> Result<()> {
        // SAFETY: it holds only integers.
        let mut attr: ibv_qp_attr = unsafe { std::mem::zeroed() };
        attr.qp_state = ibv_qp_state::IBV_QPS_ERR;
        self.modify(&mut attr, ibv_qp_attr_mask::IBV_QP_STATE.0 as i32)
    }

    fn enter(
        &self,
        id: &CmId,
        state: ibv_qp_state::Type,
        adjust: impl FnOnce(&mut ibv_qp_attr),
    ) -> Result<()> {
        let (mut attr, mask) = id.attributes_for(state)?;
        adjust(&mut attr);
        self.modify(&mut attr, mask)
    }

    fn modify(&self, attr: &mut ibv_qp_attr, mask: i32) -> Result<()> {
        // SAFETY: the queue pair is alive.
        check("ibv_modify_qp", unsafe { rdma_sys::ibv_modify_qp(self.handle.raw(), attr, mask) })
    }

    /// The number by which the peer addresses it.
    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive, and the field never changes.
        unsafe { (*self.handle.raw()).qp_num }
    }

    /// Destroys it and gives back the buffers of its send queue and of its receive queue.
    /// If the device refuses, it may still use them, so they are not given back.
    pub fn into_buffers(self) -> Result<(Vec<Buffer>, Vec<Buffer>)> {
        let Self { handle, send, receive } = self;
        let ((send_handle, sends), (receive_handle, receives)) = (send.split(), receive.split());
        let same = Arc::ptr_eq(&handle, &send_handle) && Arc::ptr_eq(&handle, &receive_handle);
        drop((send_handle, receive_handle));
        match Arc::into_inner(handle) {
            Some(mut handle) if same => handle.destroy().map(|()| (sends, receives)),
            _ => Err(Error::new("ibv_destroy_qp", libc::EBUSY)),
        }
    }
}

/// The queue pair itself, which both halves keep alive.
pub(crate) struct Handle {
    /// Null once destroyed.
    raw: *mut ibv_qp,
    pub sent: CompletionQueue,
    pub received: CompletionQueue,
    _domain: Arc<ProtectionDomain>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    /// Creates one, and gives the inline size that the device has granted.
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        channel: &Arc<CompletionChannel>,
        config: QueuePairConfig,
    ) -> Result<(Self, u32)> {
        if channel.context().raw() != domain.context().raw() {
            return Err(Error::new("ibv_create_qp", libc::EXDEV));
        }
        // A flush completes every request, signalled or not, so each needs an entry.
        let sent = CompletionQueue::new(channel, config.send_depth, config.token)?;
        let received = CompletionQueue::new(channel, config.receive_depth, config.token)?;
        let mut attr = ibv_qp_init_attr {
            qp_context: ptr::without_provenance_mut(config.token as usize),
            send_cq: sent.raw(),
            recv_cq: received.raw(),
            srq: ptr::null_mut(),
            cap: ibv_qp_cap {
                max_send_wr: config.send_depth,
                max_recv_wr: config.receive_depth,
                max_send_sge: config.send_segments,
                max_recv_sge: 1,
                max_inline_data: config.inline_bytes,
            },
            qp_type: ibv_qp_type::IBV_QPT_RC,
            sq_sig_all: 0,
        };
        // SAFETY: the domain and both queues are alive, and on one device.
        let raw = unsafe { rdma_sys::ibv_create_qp(domain.raw(), &mut attr) };
        let raw = non_null("ibv_create_qp", raw)?.as_ptr();
        Ok((Self { raw, sent, received, _domain: domain.clone() }, attr.cap.max_inline_data))
    }

    pub fn raw(&self) -> *mut ibv_qp {
        self.raw
    }

    fn destroy(&mut self) -> Result<()> {
        let raw = std::mem::replace(&mut self.raw, ptr::null_mut());
        if raw.is_null() {
            return Ok(());
        }
        // SAFETY: it is alive and has no other user.
        check("ibv_destroy_qp", unsafe { rdma_sys::ibv_destroy_qp(raw) })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // Buffers that are dropped are never read again, so a failure here endangers nothing.
        let _ = self.destroy();
    }
}

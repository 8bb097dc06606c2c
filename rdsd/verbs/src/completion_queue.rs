//! A completion queue. Each belongs to one work queue, so its completions come in posting order.

use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdma_sys::{ibv_cq, ibv_wc, ibv_wc_status as Status};

use crate::CompletionChannel;
use crate::error::{Result, check, non_null, static_text};

/// The most completions that one poll takes.
pub const POLL_BATCH: usize = 32;

/// Why a work request failed. The queue pair is in the error state afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", self.describe())]
pub struct CompletionError {
    status: Status::Type,
}

impl CompletionError {
    /// The queue itself failed, or gave a completion that matches no work request.
    pub(crate) const BROKEN_QUEUE: Self = Self { status: Status::IBV_WC_FATAL_ERR };

    /// It was never tried, because the queue pair had already failed or been closed.
    pub fn is_flush(self) -> bool {
        self.status == Status::IBV_WC_WR_FLUSH_ERR
    }

    /// The peer refused the key, range or kind of access of a READ or WRITE.
    pub fn is_remote_access(self) -> bool {
        self.status == Status::IBV_WC_REM_ACCESS_ERR
    }

    /// The peer's HCA acknowledged nothing, however often the request was retried.
    pub fn is_unanswered(self) -> bool {
        self.status == Status::IBV_WC_RETRY_EXC_ERR
    }

    /// The peer's HCA answered with a NAK of any kind.
    pub fn is_refused(self) -> bool {
        matches!(
            self.status,
            Status::IBV_WC_REM_ACCESS_ERR
                | Status::IBV_WC_REM_INV_REQ_ERR
                | Status::IBV_WC_REM_OP_ERR
                | Status::IBV_WC_RNR_RETRY_EXC_ERR
        )
    }

    /// The peer sent more than a receive buffer holds. Ask this only of a receive.
    pub fn is_too_long(self) -> bool {
        // Soft-RoCE blames the work request.
        matches!(self.status, Status::IBV_WC_LOC_LEN_ERR | Status::IBV_WC_LOC_QP_OP_ERR)
    }

    /// The cause in words.
    pub fn describe(self) -> &'static str {
        match self.status {
            Status::IBV_WC_WR_FLUSH_ERR => "the queue pair was shut down",
            Status::IBV_WC_RETRY_EXC_ERR => "the peer's HCA stopped answering",
            Status::IBV_WC_RNR_RETRY_EXC_ERR => "the peer had no receive buffer for too long",
            // SAFETY: it gives a literal for any value.
            status => unsafe { static_text(rdma_sys::ibv_wc_status_str(status)) },
        }
    }
}

/// The fields that are valid whatever the status, and the length, which is valid on success.
pub(crate) struct Completion {
    pub id: u64,
    pub outcome: std::result::Result<u32, CompletionError>,
}

pub(crate) struct CompletionQueue {
    raw: NonNull<ibv_cq>,
    _channel: Arc<CompletionChannel>,
}

impl CompletionQueue {
    pub fn new(channel: &Arc<CompletionChannel>, entries: u32, token: u64) -> Result<Self> {
        // SAFETY: the channel and its context are alive. The token is never dereferenced.
        let raw = non_null("ibv_create_cq", unsafe {
            rdma_sys::ibv_create_cq(
                channel.context().raw(),
                entries as i32,
                ptr::without_provenance_mut(token as usize),
                channel.raw(),
                channel.vector() as i32,
            )
        })?;
        Ok(Self { raw, _channel: channel.clone() })
    }

    pub fn raw(&self) -> *mut ibv_cq {
        self.raw.as_ptr()
    }

    /// Asks for one notification, on the next completion that is added.
    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        // SAFETY: the queue is alive.
        check("ibv_req_notify_cq", unsafe {
            rdma_sys::ibv_req_notify_cq(self.raw(), solicited_only.into())
        })
    }

    /// Takes up to [`POLL_BATCH`] completions in one call, and gives their number.
    #[inline]
    pub fn poll(
        &self,
        mut each: impl FnMut(Completion) -> std::result::Result<(), CompletionError>,
    ) -> std::result::Result<usize, CompletionError> {
        let mut batch = MaybeUninit::<[ibv_wc; POLL_BATCH]>::uninit();
        let first = batch.as_mut_ptr().cast::<ibv_wc>();
        // SAFETY: the queue is alive and `batch` has room.
        let count = unsafe { rdma_sys::ibv_poll_cq(self.raw(), POLL_BATCH as i32, first) };
        let count = usize::try_from(count).map_err(|_| CompletionError::BROKEN_QUEUE)?;
        for index in 0..count {
            // SAFETY: the provider filled `count` entries. Only fields that it sets for this
            // status are read.
            each(unsafe {
                let entry = first.add(index);
                let outcome = match (*entry).status {
                    Status::IBV_WC_SUCCESS if (*entry).opcode & RECEIVE_OPCODES != 0 => {
                        Ok((*entry).byte_len)
                    }
                    Status::IBV_WC_SUCCESS => Ok(0),
                    status => Err(CompletionError { status }),
                };
                Completion { id: (*entry).wr_id, outcome }
            })?;
        }
        Ok(count)
    }
}

/// The bit that every opcode of a receive has.
const RECEIVE_OPCODES: u32 = rdma_sys::ibv_wc_opcode::IBV_WC_RECV;

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pair was destroyed first, and its events were acknowledged as taken.
        unsafe { rdma_sys::ibv_destroy_cq(self.raw()) };
    }
}

//! An RDMA CM event channel and its events.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{fmt, io};

use rdma_sys::{rdma_cm_event, rdma_cm_event_type as Type, rdma_event_channel};

use crate::error::{Result, fetched, non_null, set_nonblocking};
use crate::{CmId, ReadDepths};

/// What the peer sent with its request or response.
#[derive(Clone, Debug)]
pub struct PeerData {
    /// Padded with zeros by the CM.
    pub private_data: Vec<u8>,
    /// The most that the peer agrees to, as this end sees it.
    pub reads: ReadDepths,
}

/// A peer's request, with the new id on which to accept or reject it.
pub struct ConnectRequest {
    /// Its events carry the listener's token until [`CmId::set_token`].
    pub id: CmId,
    /// What the peer sent.
    pub peer: PeerData,
}

/// The reason code of an InfiniBand CM reject.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RejectReason(pub i32);

impl RejectReason {
    /// Nothing listens on that port.
    pub const NO_LISTENER: Self = Self(8);
    /// The peer's application said no.
    pub const REFUSED: Self = Self(28);
}

impl fmt::Display for RejectReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            1 => "the peer has no queue pair to spare",
            3 => "the peer is out of resources",
            4 => "the peer gave up waiting",
            5 => "the peer does not support the request",
            6 | 7 => "the peer no longer knows this connection",
            8 => "nothing listens on the peer's RDS port",
            9 => "the peer does not support reliable connections",
            10 => "the peer still holds a stale connection",
            12 => "the peer does not know this GID",
            13 => "the peer does not know this LID",
            14 => "the peer refuses this service level",
            15 => "the peer refuses this traffic class",
            26 => "the peer's path MTU differs",
            27 => "the peer has too few responder resources",
            28 => "the peer refused the connection",
            code => return write!(f, "the peer's CM gave reject reason {code}"),
        })
    }
}

/// What happened to an id.
pub enum CmEventKind {
    /// Resolve the route next.
    AddressResolved,
    /// The peer's address could not be resolved.
    AddressError(io::Error),
    /// Connect next.
    RouteResolved,
    /// No route was found.
    RouteError(io::Error),
    /// A listener has a request.
    ConnectRequest(ConnectRequest),
    /// The peer accepted. Activate the queue pair, then call [`CmId::establish`].
    ConnectResponse(PeerData),
    /// The handshake failed.
    ConnectError(io::Error),
    /// The peer did not answer.
    Unreachable(io::Error),
    /// The peer, or its CM, said no.
    Rejected(RejectReason),
    /// The peer confirmed a connection that this end accepted.
    Established,
    /// The connection is over.
    Disconnected,
    /// The device is going away, and waits until all that was made on it is dropped.
    DeviceRemoval,
    /// The address has moved to another device or port, as in a bond's failover.
    AddressChange,
    /// The queue pair's number could be used again.
    TimewaitExit,
    /// A multicast event, or one that is newer than this crate.
    Other(u32),
}

/// An event, already acknowledged.
pub struct CmEvent {
    /// The token of its id; for a request, that of the listener.
    pub token: u64,
    /// What happened.
    pub kind: CmEventKind,
}

pub(crate) struct RawChannel(NonNull<rdma_event_channel>);

// SAFETY: through this, another thread can only destroy the channel, once nothing else has it.
unsafe impl Send for RawChannel {}
// SAFETY: as above.
unsafe impl Sync for RawChannel {}

impl RawChannel {
    pub fn raw(&self) -> *mut rdma_event_channel {
        self.0.as_ptr()
    }
}

impl Drop for RawChannel {
    fn drop(&mut self) {
        // SAFETY: its ids keep it alive, so none is left.
        unsafe { rdma_sys::rdma_destroy_event_channel(self.raw()) }
    }
}

/// Where the events of CM ids arrive. Taking an event updates its id without a lock, so a
/// channel and its ids stay on one thread.
pub struct CmChannel(Arc<RawChannel>, PhantomData<*mut ()>);

impl CmChannel {
    /// Creates one. With no RDMA device this fails with ENODEV.
    pub fn new() -> Result<Self> {
        // SAFETY: it has no preconditions.
        let raw = unsafe { rdma_sys::rdma_create_event_channel() };
        let raw = RawChannel(non_null("rdma_create_event_channel", raw)?);
        let channel = Self(Arc::new(raw), PhantomData);
        set_nonblocking(channel.as_raw_fd())?;
        Ok(channel)
    }

    pub(crate) fn shared(&self) -> &Arc<RawChannel> {
        &self.0
    }

    /// Takes the next event, if one is waiting.
    pub fn next_event(&self) -> Result<Option<CmEvent>> {
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is alive and `raw` is writable.
        let status = unsafe { rdma_sys::rdma_get_cm_event(self.0.raw(), &mut raw) };
        if !fetched("rdma_get_cm_event", status)? {
            return Ok(None);
        }
        // SAFETY: the event is this channel's, and is acknowledged once, after its last use.
        unsafe {
            let event = self.decode(&*raw);
            rdma_sys::rdma_ack_cm_event(raw);
            Ok(Some(event))
        }
    }

    /// # Safety
    /// `raw` came from this channel, has not been acknowledged, and is decoded only once.
    unsafe fn decode(&self, raw: &rdma_cm_event) -> CmEvent {
        // SAFETY: an event keeps its id alive. The id of a request inherits its context.
        let token = unsafe { (*raw.id).context } as u64;
        let kind = match raw.event {
            Type::RDMA_CM_EVENT_ADDR_RESOLVED => CmEventKind::AddressResolved,
            Type::RDMA_CM_EVENT_ADDR_ERROR => CmEventKind::AddressError(cause(raw.status)),
            Type::RDMA_CM_EVENT_ROUTE_RESOLVED => CmEventKind::RouteResolved,
            Type::RDMA_CM_EVENT_ROUTE_ERROR => CmEventKind::RouteError(cause(raw.status)),
            // SAFETY: a request comes with a new id, which is the application's to destroy.
            Type::RDMA_CM_EVENT_CONNECT_REQUEST => CmEventKind::ConnectRequest(unsafe {
                let id = CmId::adopt(NonNull::new_unchecked(raw.id), self);
                ConnectRequest { id, peer: peer_data(raw) }
            }),
            Type::RDMA_CM_EVENT_CONNECT_RESPONSE => {
                // SAFETY: the event is a response.
                CmEventKind::ConnectResponse(unsafe { peer_data(raw) })
            }
            Type::RDMA_CM_EVENT_CONNECT_ERROR => CmEventKind::ConnectError(cause(raw.status)),
            Type::RDMA_CM_EVENT_UNREACHABLE => CmEventKind::Unreachable(cause(raw.status)),
            Type::RDMA_CM_EVENT_REJECTED => CmEventKind::Rejected(RejectReason(raw.status)),
            Type::RDMA_CM_EVENT_ESTABLISHED => CmEventKind::Established,
            Type::RDMA_CM_EVENT_DISCONNECTED => CmEventKind::Disconnected,
            Type::RDMA_CM_EVENT_DEVICE_REMOVAL => CmEventKind::DeviceRemoval,
            Type::RDMA_CM_EVENT_ADDR_CHANGE => CmEventKind::AddressChange,
            Type::RDMA_CM_EVENT_TIMEWAIT_EXIT => CmEventKind::TimewaitExit,
            code => CmEventKind::Other(code),
        };
        CmEvent { token, kind }
    }
}

impl AsRawFd for CmChannel {
    fn as_raw_fd(&self) -> RawFd {
        // SAFETY: the channel is alive, and the field never changes.
        unsafe { (*self.0.raw()).fd }
    }
}

fn cause(status: c_int) -> io::Error {
    io::Error::from_raw_os_error(if status == 0 { libc::EIO } else { status.saturating_abs() })
}

/// # Safety
/// `raw` is a request or a response on a connected id, and has not been acknowledged.
unsafe fn peer_data(raw: &rdma_cm_event) -> PeerData {
    // SAFETY: such an event carries connection parameters.
    let params = unsafe { raw.param.conn };
    let private_data = if params.private_data.is_null() {
        Vec::new()
    } else {
        let length = params.private_data_len.into();
        // SAFETY: the data has that length and lives until the acknowledgement.
        unsafe { std::slice::from_raw_parts(params.private_data.cast::<u8>(), length) }.to_vec()
    };
    let reads = ReadDepths {
        responder_resources: params.responder_resources,
        initiator_depth: params.initiator_depth,
    };
    PeerData { private_data, reads }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_reject_reason_has_words() {
        assert_eq!(RejectReason::NO_LISTENER.to_string(), "nothing listens on the peer's RDS port");
        assert_eq!(RejectReason(77).to_string(), "the peer's CM gave reject reason 77");
    }
}

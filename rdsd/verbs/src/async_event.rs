//! Asynchronous events of a device.

use std::mem::MaybeUninit;

use rdma_sys::{ibv_async_event, ibv_event_type as Type};

use crate::Context;
use crate::error::{Result, fetched};

/// Something that happened to a device, a port or a queue pair. `token` is the one in the
/// queue pair's [`QueuePairConfig`](crate::QueuePairConfig).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum AsyncEvent {
    /// A queue pair, or one of its completion queues, is beyond use.
    QueuePairFailed { token: u64, cause: QueuePairError },
    /// Data arrived before the CM's last message. Call [`CmId::notify_established`](crate::CmId).
    CommunicationEstablished { token: u64 },
    /// A port became active.
    PortUp { port: u8 },
    /// A port lost its link.
    PortDown { port: u8 },
    /// A port's addresses, partition keys or subnet manager changed.
    PortChanged { port: u8 },
    /// The device has failed or was unplugged.
    DeviceFatal,
    /// An event that needs no action, or that is newer than this crate.
    Other { code: u32 },
}

/// Why the HCA took a queue pair out of use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum QueuePairError {
    #[error("its completion queue overran")]
    CompletionQueueOverrun,
    #[error("the HCA reported a fatal error on it")]
    Fatal,
    #[error("the peer sent an invalid request")]
    InvalidRequest,
    #[error("the peer reached for memory that it was not offered")]
    AccessViolation,
}

const CQ_ERR: u32 = Type::IBV_EVENT_CQ_ERR as u32;
const QP_FATAL: u32 = Type::IBV_EVENT_QP_FATAL as u32;
const QP_REQ_ERR: u32 = Type::IBV_EVENT_QP_REQ_ERR as u32;
const QP_ACCESS_ERR: u32 = Type::IBV_EVENT_QP_ACCESS_ERR as u32;
const COMM_EST: u32 = Type::IBV_EVENT_COMM_EST as u32;
const DEVICE_FATAL: u32 = Type::IBV_EVENT_DEVICE_FATAL as u32;
const PORT_ACTIVE: u32 = Type::IBV_EVENT_PORT_ACTIVE as u32;
const PORT_ERR: u32 = Type::IBV_EVENT_PORT_ERR as u32;
const LID_CHANGE: u32 = Type::IBV_EVENT_LID_CHANGE as u32;
const PKEY_CHANGE: u32 = Type::IBV_EVENT_PKEY_CHANGE as u32;
const SM_CHANGE: u32 = Type::IBV_EVENT_SM_CHANGE as u32;
const CLIENT_REREGISTER: u32 = Type::IBV_EVENT_CLIENT_REREGISTER as u32;
const GID_CHANGE: u32 = Type::IBV_EVENT_GID_CHANGE as u32;

impl Context {
    /// Takes the next asynchronous event, if one is waiting.
    pub fn next_event(&self) -> Result<Option<AsyncEvent>> {
        let mut storage = MaybeUninit::<ibv_async_event>::zeroed();
        let raw = storage.as_mut_ptr();
        // SAFETY: the context is open and `raw` is writable.
        let status = unsafe { rdma_sys::ibv_get_async_event(self.raw(), raw) };
        if !fetched("ibv_get_async_event", status)? {
            return Ok(None);
        }
        // SAFETY: the event was filled in, and is acknowledged once, after its last use.
        unsafe {
            let event = decode(raw);
            rdma_sys::ibv_ack_async_event(raw);
            Ok(Some(event))
        }
    }
}

/// # Safety
/// `raw` is an event that has not been acknowledged, which keeps the object it names alive.
unsafe fn decode(raw: *const ibv_async_event) -> AsyncEvent {
    // SAFETY: the type says which member of the union is set. It is read as an integer because
    // the library may give a value that the Rust enum lacks.
    unsafe {
        let code = (&raw const (*raw).event_type).cast::<u32>().read();
        let queue_pair = || (*(*raw).element.qp).qp_context as u64;
        let failed = |cause| AsyncEvent::QueuePairFailed { token: queue_pair(), cause };
        let port = || (*raw).element.port_num as u8;
        match code {
            CQ_ERR => AsyncEvent::QueuePairFailed {
                token: (*(*raw).element.cq).cq_context as u64,
                cause: QueuePairError::CompletionQueueOverrun,
            },
            QP_FATAL => failed(QueuePairError::Fatal),
            QP_REQ_ERR => failed(QueuePairError::InvalidRequest),
            QP_ACCESS_ERR => failed(QueuePairError::AccessViolation),
            COMM_EST => AsyncEvent::CommunicationEstablished { token: queue_pair() },
            DEVICE_FATAL => AsyncEvent::DeviceFatal,
            PORT_ACTIVE => AsyncEvent::PortUp { port: port() },
            PORT_ERR => AsyncEvent::PortDown { port: port() },
            LID_CHANGE | PKEY_CHANGE | SM_CHANGE | CLIENT_REREGISTER | GID_CHANGE => {
                AsyncEvent::PortChanged { port: port() }
            }
            code => AsyncEvent::Other { code },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode_port_event(code: u32) -> AsyncEvent {
        let mut storage = MaybeUninit::<ibv_async_event>::zeroed();
        let raw = storage.as_mut_ptr();
        // SAFETY: both fields are inside `storage`, and no code used here names an object.
        unsafe {
            (&raw mut (*raw).event_type).cast::<u32>().write(code);
            (*raw).element.port_num = 2;
            decode(raw)
        }
    }

    #[test]
    fn known_and_future_events_decode() {
        assert_eq!(decode_port_event(10), AsyncEvent::PortDown { port: 2 });
        assert_eq!(decode_port_event(999), AsyncEvent::Other { code: 999 });
    }
}

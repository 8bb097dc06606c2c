//! Why an RDMA link ended or could not be made.

use std::io;

use rds_proto::Host;
use rds_verbs::{CmEventKind, CompletionError, QueuePairError, RejectReason};
use rdsd_base::{Fault, FaultKind, LinkError};
use rdsd_queues::PoolError;

use super::memlock::PinError;

/// Why an RDMA link ended or could not be made. A `device` is the name of an HCA.
#[derive(Debug, thiserror::Error)]
pub enum RdmaFault {
    // What the CM reports.
    #[error("cannot resolve the peer's address: {0}")]
    AddressError(io::Error),
    #[error("cannot resolve a route to the peer: {0}")]
    RouteError(io::Error),
    #[error("the handshake failed: {0}")]
    ConnectError(io::Error),
    #[error("the peer is unreachable: {0}")]
    Unreachable(io::Error),
    #[error("rejected: {0}")]
    Rejected(RejectReason),
    #[error("the peer disconnected")]
    Disconnected,
    #[error("the HCA was removed")]
    DeviceRemoval,
    #[error("the address moved to another port")]
    AddressChange,

    // A step of the handshake that took too long.
    #[error("timed out resolving the peer's address")]
    AddressTimeout,
    #[error("timed out resolving the route")]
    RouteTimeout,
    #[error("the peer did not answer the request in time")]
    ResponseTimeout,
    #[error("the peer did not confirm the connection in time")]
    ConfirmationTimeout,

    // Our own HCA, port or address.
    #[error("no HCA serves {0}")]
    NoDevice(Host),
    #[error("the path uses an HCA that is not open")]
    DeviceNotOpen,
    #[error("{device} was removed")]
    DeviceRemoved { device: String },
    #[error("{device} failed")]
    DeviceFailed { device: String },
    #[error("port {port} of {device} went down")]
    PortDown { device: String, port: u8 },
    #[error("{0} left its HCA")]
    AddressLeft(Host),

    // The queue pair and its memory.
    #[error("the queue pair failed: {0}")]
    QueuePair(QueuePairError),
    #[error(transparent)]
    Completion(CompletionError),
    #[error(transparent)]
    Verbs(rds_verbs::Error),
    #[error(transparent)]
    NoFrames(PoolError<PinError>),
    #[error(transparent)]
    CreateQueuePair(PinError),

    // Mistakes of this daemon, which cost it one link and not the process.
    #[error("the send queue overflowed")]
    SendQueueOverflow,
    #[error("a READ or WRITE names memory that is not registered with the HCA")]
    UnregisteredMemory,
}

impl RdmaFault {
    /// The error of a link for which a call of the verbs or the CM failed.
    pub fn of_call(error: rds_verbs::Error) -> LinkError {
        Self::Verbs(error).into()
    }

    /// The fault that a CM event reports. Any other event is given back.
    pub fn of_event(event: CmEventKind) -> Result<Self, CmEventKind> {
        Ok(match event {
            CmEventKind::AddressError(cause) => Self::AddressError(cause),
            CmEventKind::RouteError(cause) => Self::RouteError(cause),
            CmEventKind::ConnectError(cause) => Self::ConnectError(cause),
            CmEventKind::Unreachable(cause) => Self::Unreachable(cause),
            CmEventKind::Rejected(reason) => Self::Rejected(reason),
            CmEventKind::Disconnected => Self::Disconnected,
            CmEventKind::DeviceRemoval => Self::DeviceRemoval,
            CmEventKind::AddressChange => Self::AddressChange,
            CmEventKind::AddressResolved
            | CmEventKind::RouteResolved
            | CmEventKind::ConnectRequest(_)
            | CmEventKind::ConnectResponse(_)
            | CmEventKind::Established
            | CmEventKind::TimewaitExit
            | CmEventKind::Other(_) => return Err(event),
        })
    }
}

impl Fault for RdmaFault {
    fn kind(&self) -> FaultKind {
        use QueuePairError::{AccessViolation, CompletionQueueOverrun, Fatal, InvalidRequest};
        match self {
            Self::Rejected(_)
            | Self::Disconnected
            | Self::QueuePair(InvalidRequest | AccessViolation) => FaultKind::Peer,
            Self::AddressError(_)
            | Self::RouteError(_)
            | Self::ConnectError(_)
            | Self::Unreachable(_)
            | Self::AddressTimeout
            | Self::RouteTimeout
            | Self::ResponseTimeout
            | Self::ConfirmationTimeout => FaultKind::Path,
            Self::DeviceRemoval
            | Self::AddressChange
            | Self::NoDevice(_)
            | Self::DeviceNotOpen
            | Self::DeviceRemoved { .. }
            | Self::DeviceFailed { .. }
            | Self::PortDown { .. }
            | Self::AddressLeft(_)
            | Self::QueuePair(Fatal | CompletionQueueOverrun) => FaultKind::Device,
            Self::Completion(error) if error.is_refused() => FaultKind::Peer,
            Self::Completion(error) if error.is_unanswered() => FaultKind::Path,
            Self::Verbs(error) => match error.errno() {
                libc::ENETUNREACH | libc::EHOSTUNREACH => FaultKind::Path,
                libc::ENODEV | libc::ENETDOWN | libc::EADDRNOTAVAIL => FaultKind::Device,
                _ => FaultKind::Local,
            },
            Self::Completion(_)
            | Self::NoFrames(_)
            | Self::CreateQueuePair(_)
            | Self::SendQueueOverflow
            | Self::UnregisteredMemory => FaultKind::Local,
        }
    }
}

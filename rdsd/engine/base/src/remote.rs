//! The terms in which sessions, sockets, offers and links speak of remote memory.

use std::any::Any;
use std::error::Error;
use std::ops::Range;
use std::sync::Arc;

use rds_proto::client::{Access, Cookie, Direction, Extent, Ticket, Transfer};
use rds_proto::memory::Span;
use rdsd_store::{Memory, SocketId};

/// Names an offer within the daemon. A key may be used again for a later offer, but this is not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct OfferId {
    /// The socket that made the offer.
    pub socket: SocketId,
    /// The number of the request that made it.
    pub serial: u64,
}

/// Makes clients' memory known to one HCA. Registering is a trip to the device, so no worker does it.
pub trait Registrar: Send + Sync {
    /// Registers exactly `range` of `memory`, and gives peers the `remote` access to it, if any.
    fn register(
        self: Arc<Self>,
        memory: &Memory,
        range: Range<usize>,
        remote: Option<Access>,
    ) -> Result<Box<dyn Registration>, RegistrationError>;

    /// Whether this much more could be registered.
    fn can_spare(&self, _bytes: u64) -> bool {
        true
    }
}

/// Memory that an HCA may reach, until this is dropped or the HCA is closed.
///
/// If peers have access, dropping it waits for the device, so no worker may do that. Any other is
/// deregistered a moment later.
pub trait Registration: Send + Sync {
    /// How a peer names its first byte.
    fn cookie(&self) -> Cookie;

    /// How a link on the same HCA names the memory.
    fn local_key(&self) -> Result<LocalKey, RegistrationError>;
}

/// Names registered memory in a [`WorkRequest`], and keeps it registered. Only the transport that
/// made it knows what is inside.
pub type LocalKey = Arc<dyn Any + Send + Sync>;

/// Why memory could not be registered.
#[derive(Debug, thiserror::Error)]
pub enum RegistrationError {
    /// The HCA has been closed or removed.
    #[error("the HCA is gone")]
    DeviceGone,
    /// The HCA, or the limit on locked memory, refused.
    #[error(transparent)]
    Refused(Box<dyn Error + Send + Sync>),
}

/// A READ or WRITE for a link to make.
pub struct WorkRequest {
    /// Which of the two it is.
    pub direction: Direction,
    /// The local region.
    pub local: LocalKey,
    /// The bytes of that region to read or write.
    pub range: Range<usize>,
    /// The peer's R_Key.
    pub remote_key: u32,
    /// The address of the first byte at the peer.
    pub remote_address: u64,
}

/// A client's region, as a transfer needs it. The client cannot release it while this is held.
pub trait RegionMemory: Send + Sync {
    /// The bytes of a part. Panics unless that lies within the region.
    fn bytes(&self, part: Extent) -> Span<'_>;

    /// The whole region as the HCA of `registrar` knows it, or else what registers it there.
    fn local_key(&self, registrar: &Arc<dyn Registrar>) -> Result<LocalKey, Pinning>;
}

/// A slow call that registers a region for its own transfers. It does not count as a use of it,
/// and does nothing once the region has gone.
pub type Pinning = Box<dyn FnOnce() -> Result<(), RegistrationError> + Send>;

/// A transfer that the daemon has taken from a socket. Whoever holds it must see to it that the
/// socket hears how it ended.
pub struct Operation {
    /// The socket that asked for it.
    pub socket: SocketId,
    /// Where that socket looks for its end.
    pub ticket: Ticket,
    /// What is to be done.
    pub transfer: Transfer,
    /// The local region.
    pub region: Arc<dyn RegionMemory>,
}

impl Operation {
    /// The local bytes.
    pub fn bytes(&self) -> Span<'_> {
        self.region.bytes(self.transfer.part)
    }

    /// Gives the client the value that its atomic found.
    pub fn store_found(&self, found: u64) {
        self.bytes().copy_from(found.to_ne_bytes().as_slice());
    }
}

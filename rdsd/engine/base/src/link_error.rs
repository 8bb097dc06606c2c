//! Why a link ended or could not be made. Each cause displays as what the operator is told.

use std::error::Error;
use std::sync::Arc;

use rds_proto::wire::Violation;

/// Why a link ended or could not be made.
#[derive(Clone, Debug, thiserror::Error)]
pub enum LinkError {
    /// The peer broke the protocol.
    #[error("protocol violation: {0}")]
    Violation(#[from] Violation),
    /// The peer said nothing for too long.
    #[error(transparent)]
    Silence(#[from] Silence),
    /// This daemon chose to do without the link.
    #[error(transparent)]
    Decision(#[from] Decision),
    /// The transport failed.
    #[error(transparent)]
    Transport(Arc<dyn Fault>),
}

impl LinkError {
    /// Whether it shows a fault of the link's path, and not a choice or a daemon's death.
    pub fn is_paths_fault(&self) -> bool {
        use Decision::{InterfaceDown, NoHca, PeerHasNoHca, PeersInterfaceDown};
        match self {
            Self::Silence(silence) => *silence != Silence::NoClose,
            Self::Transport(fault) => matches!(fault.kind(), FaultKind::Path | FaultKind::Device),
            Self::Decision(decision) => {
                matches!(decision, InterfaceDown | PeersInterfaceDown | NoHca | PeerHasNoHca)
            }
            Self::Violation(_) => false,
        }
    }

    /// Whether the transport gave up on a path that is sound, as it does when the peer closes.
    pub fn may_be_peers_close(&self) -> bool {
        matches!(self, Self::Transport(_)) && !self.is_paths_fault()
    }
}

impl<F: Fault> From<F> for LinkError {
    fn from(fault: F) -> Self {
        Self::Transport(Arc::new(fault))
    }
}

/// What a peer failed to say in time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Silence {
    #[error("the peer connected but sent nothing, or did not finish its handshake")]
    NoGreeting,
    #[error("the peer stopped answering heartbeats")]
    NoHeartbeat,
    #[error("the peer did not close its side")]
    NoClose,
    #[error("the peer stopped taking messages, and their sender needs its ring back")]
    NoCompletion,
    #[error("the path fell silent while another answered (timeouts.path)")]
    NoAnswer,
    #[error("the path does not answer probes")]
    NoEcho,
}

/// Why the engine gave up a link, or did not dial one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Decision {
    #[error("replaced by a new link")]
    Replaced,
    #[error("the link was made for an earlier session")]
    Stale,
    #[error("reset, so that the peer resends what had no room")]
    Resend,
    #[error("reset by the administrator")]
    Reset,
    #[error("rdsd is stopping")]
    Stopping,
    #[error("the peer is outside the allow-list")]
    NotAllowed,
    #[error("the peer is no longer on the allow-list")]
    NoLongerAllowed,
    #[error("the local address has no transport just now")]
    NoTransport,
    #[error("the local address has lost its transport")]
    TransportLost,
    #[error("a link for another type of service, over another transport, has yet to end")]
    OtherTransport,
    #[error("the peer's address is now this host's")]
    AddressArrived,
    #[error("refused another daemon that has the same address as the peer, as happens behind NAT")]
    Rival,
    #[error(
        "the peer refuses us, because it talks to another daemon that has the same address as \
         this one, as happens behind NAT"
    )]
    AddressTaken,
    #[error("the session has moved to a better path")]
    Moved,
    #[error("the peer has moved the session to another path")]
    PeerMoved,
    #[error("the session has no need of this link")]
    Redundant,
    #[error("RDMA is preferred to TCP")]
    RdmaPreferred,
    #[error("the link's addresses are no longer a path")]
    PathRemoved,
    #[error("another daemon has the peer's address now")]
    PeerChanged,
    #[error("the local interface is down, or has no carrier")]
    InterfaceDown,
    #[error("the peer's interface is down, or has no carrier")]
    PeersInterfaceDown,
    #[error("the local address has lost its HCA")]
    NoHca,
    #[error("the peer's address has lost its HCA")]
    PeerHasNoHca,
}

/// A transport's own account of a failure.
pub trait Fault: Error + Send + Sync + 'static {
    /// Where the trouble lies, in terms that hold for every transport.
    fn kind(&self) -> FaultKind;
}

/// Where the trouble with a link lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// The peer's host answered, and refused, closed or reset the link.
    Peer,
    /// The peer's host could not be reached, or did not answer.
    Path,
    /// Our own device, port or address failed or went away.
    Device,
    /// This host is short of something, or a call failed for a reason that says nothing more.
    Local,
}

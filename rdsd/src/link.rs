//! What the daemon needs of a transport: a [`Connector`] on the conductor that makes links, and
//! [`Link`]s that workers drive. A transport moves frames and knows nothing of their meaning.

use std::fmt;
use std::io;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use rds_proto::counters::Counters;
use rds_proto::session::Peer;
use rds_proto::wire::{Header, Violation};
use rds_proto::{Host, Transport, admin};

use crate::events::Events;
use crate::outbox::Outbox;
use crate::pool::Pool;
use crate::rdma::Registrar;
use crate::settings::Settings;

/// What names a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionKey {
    /// Our address.
    pub local: Host,
    /// The peer's address.
    pub remote: Host,
    /// The type of service; always 0 on TCP.
    pub tos: u8,
}

impl fmt::Display for SessionKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} -> {}", self.local, self.remote)?;
        if self.tos == 0 { Ok(()) } else { write!(f, " tos {}", self.tos) }
    }
}

/// Why a link ended or could not be made.
#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    /// The peer broke the protocol.
    #[error("protocol violation: {0}")]
    Violation(#[from] Violation),
    /// Anything else, in words for an operator.
    #[error("{0}")]
    Lost(String),
}

impl LinkError {
    /// A [`LinkError::Lost`].
    pub fn lost(reason: impl fmt::Display) -> Self {
        Self::Lost(reason.to_string())
    }
}

/// Takes the frames that a link receives.
pub trait FrameSink {
    /// Takes one whole frame. `Break` means that the frame was not taken and must be offered again
    /// first; only a TCP link ever hears it.
    fn frame(&mut self, header: &Header, payload: &[u8]) -> Result<ControlFlow<()>, Violation>;

    /// Takes the news of [`Link::take_transferred`] ahead of a frame that may depend on it.
    fn transferred(&mut self, _count: usize) {}
}

/// A queue pair or TCP stream, owned by one worker.
///
/// The worker calls `receive` and `transmit` in turn while either does anything, and for a little
/// longer. Then it calls `arm` and leaves the link alone until its token fires or it has frames
/// to send. A link that fails or is replaced goes to the conductor and is dropped there, so `drop`
/// may be slow.
pub trait Link: Send {
    /// Which kind of link this is.
    fn transport(&self) -> Transport;

    /// The HCA's name, on RDMA.
    fn device(&self) -> Option<&str> {
        None
    }

    /// Has the worker's `registry` report this link as `token`. A link that shares a descriptor
    /// with others reports through its [`Notifier`] instead, and only remembers the token.
    fn register(&mut self, registry: &mio::Registry, token: mio::Token) -> io::Result<()>;

    /// Undoes `register`, before the link leaves its worker.
    fn deregister(&mut self, registry: &mio::Registry);

    /// Hands a bounded batch of the frames that have arrived to `sink`, without blocking, and
    /// reposts their buffers. Says whether anything arrived.
    fn receive(&mut self, sink: &mut dyn FrameSink, counters: &Counters)
    -> Result<bool, LinkError>;

    /// Reaps finished sends, then sends and consumes as much of `outbox` as fits, without blocking.
    /// Says whether anything moved. It is called with an empty outbox too, and must then be cheap.
    fn transmit(&mut self, outbox: &mut Outbox, counters: &Counters) -> Result<bool, LinkError>;

    /// On RDMA, what registers memory for the transfers in the outbox.
    fn registrar(&self) -> Option<&Arc<Registrar>> {
        None
    }

    /// How many of those transfers have succeeded since the last call. They end in order.
    fn take_transferred(&mut self) -> usize {
        0
    }

    /// Before the link is given up: makes sure that no transfer touches memory any more, and says
    /// whether the peer refused the oldest of those that did not succeed.
    fn stop_transfers(&mut self) -> bool {
        false
    }

    /// Makes sure that the token fires when a frame arrives, and when `transmit` can do more: move
    /// an outbox that is `backlogged`, or let go of buffers and blocks. The worker calls `receive`
    /// and `transmit` once more afterwards: drain, arm, drain.
    fn arm(&mut self, backlogged: bool) -> Result<(), LinkError>;

    /// Called once the link has been quiet for about a second: gives back what a burst took.
    fn shrink(&mut self);

    /// Stops sending, if the link can go on receiving until the peer closes its side too.
    fn half_close(&mut self) -> bool {
        false
    }
}

/// A descriptor that several links of one worker share: its completion channel for one HCA.
pub trait Notifier: Send {
    /// Has the worker's `registry` report this as `token`.
    fn register(&mut self, registry: &mio::Registry, token: mio::Token) -> io::Result<()>;

    /// Undoes `register`.
    fn deregister(&mut self, registry: &mio::Registry);

    /// Reads and acknowledges every pending event, and names each link that has work. Naming a
    /// link that is gone does no harm.
    fn drain(&mut self, wake: &mut dyn FnMut(mio::Token));
}

/// Names a link to its connector, from `Established` until the link is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinkId(pub u64);

/// Names a notifier to its connector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NotifierId(pub u64);

/// The conductor's answer to a peer's request for a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// Refused by the allow-list or a limit, which the conductor has logged.
    Refused,
    /// The session exists now, and its links are to be made for this worker.
    Admitted {
        /// The worker's index.
        worker: usize,
    },
}

/// The conductor, as a connector sees it. All calls happen on the conductor's thread.
pub trait Switchboard {
    /// Asks whether a peer may connect. An admitted request must end in `established` or `failed`,
    /// unless it yields to a dial of the same session that will.
    fn admit(&mut self, key: SessionKey) -> Admission;

    /// Hands over a link that can send. It replaces any that the session has.
    fn established(&mut self, key: SessionKey, id: LinkId, link: Box<dyn Link>);

    /// Reports that a dial or an admitted request came to nothing. The conductor dials again
    /// later, with jitter.
    fn failed(&mut self, key: SessionKey, error: LinkError);

    /// Reports that an established link is dead or must go, as on DISCONNECTED or when its device
    /// is removed. The conductor takes it from its worker and drops it promptly.
    fn lost(&mut self, key: SessionKey, id: LinkId, error: LinkError);

    /// What is at the other end of the session's link, if it has one that has spoken.
    fn peer(&self, _key: SessionKey) -> Option<Peer> {
        None
    }

    /// Reports that an admitted peer seems to have no link. The conductor tests the session's link
    /// if there is one, and dials at once if not. This settles the admission.
    fn knocked(&mut self, _key: SessionKey) {}

    /// Reports a request that was refused as malformed.
    fn violation(&mut self, remote: Host, violation: Violation);

    /// Gives a worker a notifier, before the first link that uses it.
    fn add_notifier(&mut self, worker: usize, id: NotifierId, notifier: Box<dyn Notifier>);

    /// Has a worker drop a notifier.
    fn remove_notifier(&mut self, worker: usize, id: NotifierId);
}

/// What a connector is made from.
pub struct Surroundings {
    /// The settings at start.
    pub settings: Arc<Settings>,
    /// The log pool, whose registrable part payload can be sent from.
    pub pool: Arc<Pool>,
    /// Where device changes are recorded.
    pub events: Arc<Events>,
    /// The conductor's registry.
    pub registry: mio::Registry,
    /// The one token under which the connector registers all its descriptors.
    pub token: mio::Token,
    /// Makes the conductor call [`Connector::poll`] soon. Workers use it, through their links, to
    /// ask for slow work such as registering more memory.
    pub wake: Arc<dyn Fn() + Send + Sync>,
}

/// Makes the links of one transport. It lives on the conductor, and may make slow calls, but never
/// waits for a peer. It is dropped after all its links and notifiers.
pub trait Connector {
    /// Listens on those of `candidates` that this transport can serve, stops listening on others,
    /// and returns the ones served, each with its HCA's name if it has one.
    ///
    /// Called at start and then every second, which is when new devices are found. It must cost
    /// next to nothing when nothing has changed.
    fn serve(
        &mut self,
        candidates: &[Host],
        board: &mut dyn Switchboard,
    ) -> Vec<(Host, Option<String>)>;

    /// Starts making a link for `worker`, unless one is already being made for `key`. Either way,
    /// `established` or `failed` follows, perhaps within this call.
    fn dial(&mut self, key: SessionKey, worker: usize, now: Instant, board: &mut dyn Switchboard);

    /// Handles all pending events and overdue deadlines, and returns the next deadline. Called
    /// when the token fires, when woken, after `serve` and `dial`, and at that deadline.
    fn poll(&mut self, now: Instant, board: &mut dyn Switchboard) -> Option<Instant>;

    /// Takes the settings that a reload changed.
    fn reconfigure(&mut self, settings: Arc<Settings>);

    /// Adds this transport's devices, pools and standing problems.
    fn report(&self, status: &mut admin::Status);
}

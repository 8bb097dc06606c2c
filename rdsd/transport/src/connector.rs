//! What a transport and the conductor owe each other.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use rds_proto::wire::Violation;
use rds_proto::{Host, admin};
use rdsd_base::{Admission, Dialler, EventLog, Link, LinkError, LinkId, LinkKey, Peer, Task};
use rdsd_queues::Wake;
use rdsd_store::{Pool, SessionKey, WorkerId};

use crate::{Errands, Settings};

/// What a connector is made from.
pub struct Context {
    /// The settings in force.
    pub settings: Arc<Settings>,
    /// The pool of the logs. Payload can be sent straight from its registrable part.
    pub pool: Arc<Pool>,
    /// Where changes of devices and listeners are recorded.
    pub events: Arc<dyn EventLog>,
    /// The conductor's epoll set.
    pub registry: mio::Registry,
    /// The one token under which the connector puts all its descriptors there.
    pub token: mio::Token,
    /// The epoll set of each worker, whose tokens are [`Source`](crate::Source)s.
    pub worker_registries: Arc<[mio::Registry]>,
    /// Makes the conductor call [`Connector::poll`] soon. Workers use it, through their links, to
    /// ask for slow work such as registering more memory.
    pub wake: Wake,
    /// The thread that registers and deregisters clients' memory.
    pub registrations: Errands,
}

/// An address that a transport serves, with the name of its HCA if it has one.
pub type Served = (Host, Option<String>);

/// Makes the links of one transport. It runs on the conductor's thread and may make slow calls, but
/// never waits for a peer. It is dropped after all its links and notifiers.
pub trait Connector {
    /// Listens on those of `candidates` that this transport can serve, stops listening on any
    /// others, and returns the ones that it serves.
    ///
    /// It is called at start and then every second, which is when new devices are found. It must
    /// cost next to nothing when nothing has changed.
    fn serve(&mut self, candidates: &[Host], conductor: &mut dyn Conductor) -> Vec<Served>;

    /// Starts making a link for `worker`, unless one is already being made for `link`. Either way,
    /// `established` or `failed` follows, perhaps within this call.
    fn dial(
        &mut self,
        link: LinkKey,
        worker: WorkerId,
        now: Instant,
        conductor: &mut dyn Conductor,
    );

    /// Handles all pending events and overdue deadlines, and returns the next deadline. It is
    /// called when the token fires, when woken, after `serve` and `dial`, and at that deadline.
    fn poll(&mut self, now: Instant, conductor: &mut dyn Conductor) -> Option<Instant>;

    /// Takes the settings that a reload has changed.
    fn reconfigure(&mut self, settings: Arc<Settings>);

    /// Adds this transport's devices, pools and current problems.
    fn report(&self, status: &mut admin::Status);
}

/// The conductor, as a connector sees it. All calls are made on the conductor's thread.
pub trait Conductor {
    /// Asks whether a peer may connect. An admitted request must end in `established`, `failed` or
    /// `knocked`, unless it gives way to a dial of the same session that will.
    fn admit(&mut self, link: LinkKey) -> Admission;

    /// Hands over a link that can send.
    fn established(&mut self, made: (LinkKey, Dialler), id: LinkId, link: Box<dyn Link>);

    /// Reports that a dial or an admitted request came to nothing. The conductor dials again later.
    fn failed(&mut self, link: LinkKey, error: LinkError);

    /// Reports that an established link is dead or must go, as when the peer disconnects or the
    /// device is removed. The conductor takes it from its worker and drops it promptly.
    fn lost(&mut self, key: SessionKey, id: LinkId, error: LinkError);

    /// What is at the other end of the session's link, if it has one on which the peer has spoken.
    fn peer(&self, key: SessionKey) -> Option<Peer>;

    /// Reports that a peer admitted on TCP seems to have no link. The conductor tests the session's link
    /// if there is one, and dials at once if there is not.
    fn knocked(&mut self, key: SessionKey);

    /// Reports a request that was refused as malformed.
    fn violation(&mut self, remote: Host, violation: Violation);

    /// Gives a worker a notifier, before the first link that uses it.
    fn add_notifier(&mut self, worker: WorkerId, id: NotifierId, notifier: Box<dyn Notifier>);

    /// Has a worker drop a notifier.
    fn remove_notifier(&mut self, worker: WorkerId, id: NotifierId);
}

/// A descriptor that several links of one worker share: its completion channel for one HCA.
pub trait Notifier: Send {
    /// Has the worker's `registry` report this as `token`.
    fn register(&mut self, registry: &mio::Registry, token: mio::Token) -> io::Result<()>;

    /// Undoes `register`.
    fn deregister(&mut self, registry: &mio::Registry);

    /// Reads and acknowledges every pending event, and names the task of each link that has
    /// work. Naming one whose link is gone does no harm.
    fn drain(&mut self, wake: &mut dyn FnMut(Task));
}

/// Names a notifier to its connector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NotifierId(pub u64);

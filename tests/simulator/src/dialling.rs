//! Makes cables between hosts, as the transports' connectors and the network between them would.

use std::collections::BTreeMap;

use rds_proto::{Host, Transport};
use rdsd_base::Admission;
use rdsd_store::SessionKey;

use crate::cable::CableFault;
use crate::clock::{Micros, SECOND};
use crate::kernel::Kernel;
use crate::{Cable, CableEnd, Clock, Node, Quality};

/// How long a dial that nobody answers takes to fail, and how long a knock waits to be dialled back.
const DIAL_TIMEOUT: Micros = SECOND;

#[derive(Clone, Copy)]
enum Attempt {
    /// The request reaches the other host at this time.
    Arrives(Micros),
    /// It fails at this time, unless a dial from the other end succeeds first.
    Fails(Micros, CableFault),
}

/// Everyone who can dial or be dialled.
pub struct Hosts<'a> {
    pub nodes: &'a mut [Node],
    pub kernel: Option<&'a mut Kernel>,
}

impl Hosts<'_> {
    fn node(&mut self, host: Host) -> Option<&mut Node> {
        self.nodes.iter_mut().find(|node| node.host == host)
    }

    fn kernel(&mut self, host: Host) -> Option<&mut Kernel> {
        self.kernel.as_deref_mut().filter(|kernel| kernel.address.0 == host)
    }

    fn establish(&mut self, key: SessionKey, end: CableEnd) {
        if let Some(node) = self.node(key.local) {
            node.establish(key, end);
        } else if let Some(kernel) = self.kernel(key.local) {
            kernel.establish((key.remote, key.tos), end);
        }
    }
}

/// The attempts that are under way, each under the session of the host that makes it.
pub struct Dialling {
    attempts: BTreeMap<SessionKey, Attempt>,
    /// Until when each host is cut off from all others.
    pub isolated_until: BTreeMap<Host, Micros>,
    /// Each end that has not been closed, with its session, and whether the daemon at the other end
    /// has lost its store since.
    open_ends: Vec<(SessionKey, CableEnd, bool)>,
    transport: Transport,
    quality: Quality,
    clock: Clock,
}

fn mirrored(key: SessionKey) -> SessionKey {
    SessionKey { local: key.remote, remote: key.local, tos: key.tos }
}

impl Dialling {
    pub fn new(transport: Transport, quality: Quality, clock: &Clock) -> Self {
        let (attempts, isolated_until, open_ends) = Default::default();
        Self { attempts, isolated_until, open_ends, transport, quality, clock: clock.clone() }
    }

    /// Starts making a link, unless one is being made already.
    pub fn dial(&mut self, key: SessionKey) {
        self.attempts.entry(key).or_insert(Attempt::Arrives(self.clock.now() + self.quality.delay));
    }

    /// Forgets the attempts of a daemon that has ended.
    pub fn abandon(&mut self, host: Host) {
        self.attempts.retain(|key, _| key.local != host);
    }

    pub fn note_lost_store(&mut self, host: Host) {
        self.open_ends.iter_mut().for_each(|(key, _, is_lost)| *is_lost |= key.remote == host);
    }

    /// Whether `from` still has a link to a daemon at `to` that has lost its store.
    pub fn leads_to_lost_store(&self, from: Host, to: Host) -> bool {
        let mut stale =
            self.open_ends.iter().filter(|(_, end, is_lost)| *is_lost && !end.own().closed);
        stale.any(|(key, ..)| (key.local, key.remote) == (from, to))
    }

    pub fn next_deadline(&self) -> Option<Micros> {
        let times =
            self.attempts.values().map(|(Attempt::Arrives(at) | Attempt::Fails(at, _))| *at);
        times.filter(|&at| at > self.clock.now()).min()
    }

    /// Moves on one attempt whose time has come, and says whether there was one.
    pub fn step(&mut self, mut hosts: Hosts<'_>) -> bool {
        let (now, instant) = (self.clock.now(), self.clock.instant());
        let due =
            self.attempts.iter().find(|(key, Attempt::Arrives(at) | Attempt::Fails(at, _))| {
                *at <= now && hosts.node(key.local).is_none_or(|node| node.is_running())
            });
        let Some((key, attempt)) = due.map(|(key, attempt)| (*key, *attempt)) else { return false };
        self.attempts.remove(&key);
        match attempt {
            Attempt::Arrives(_) => match self.request(mirrored(key), &mut hosts) {
                Ok(()) => {
                    self.attempts.remove(&mirrored(key));
                    let [near, far] = Cable::connect(&self.clock, self.transport, self.quality);
                    self.open_ends.retain(|(_, end, _)| !end.own().closed);
                    self.open_ends
                        .extend([(key, near.clone(), false), (mirrored(key), far.clone(), false)]);
                    hosts.establish(mirrored(key), far);
                    hosts.establish(key, near);
                }
                Err(fault) => {
                    let wait = if fault == CableFault::Refused {
                        self.quality.delay
                    } else {
                        DIAL_TIMEOUT
                    };
                    self.attempts.insert(key, Attempt::Fails(now + wait, fault));
                }
            },
            Attempt::Fails(_, fault) => {
                if let Some(node) = hosts.node(key.local) {
                    node.call(|daemon, _| daemon.engine.peers.failed(key, fault.into(), instant));
                } else if let Some(kernel) = hosts.kernel(key.local) {
                    kernel.dial_failed((key.remote, key.tos));
                }
            }
        }
        true
    }

    /// Whether the host at `key.local` accepts a connection.
    fn request(&mut self, key: SessionKey, hosts: &mut Hosts<'_>) -> Result<(), CableFault> {
        let (now, instant) = (self.clock.now(), self.clock.instant());
        let is_isolated = |host| self.isolated_until.get(&host).is_some_and(|&until| now < until);
        if is_isolated(key.local) || is_isolated(key.remote) {
            return Err(CableFault::Unanswered);
        }
        // On TCP only the lower address makes a link. The higher one asks to be dialled, by knocking.
        let is_stream = self.transport == Transport::Tcp;
        let is_knock = is_stream && key.local < key.remote;
        let is_from_kernel = hosts.kernel(key.remote).is_some();
        if let Some(kernel) = hosts.kernel(key.local) {
            let path = (key.remote, key.tos);
            if !is_knock && !kernel.has_link(path) {
                return Ok(());
            }
            // A kernel that has a link refuses another. On RDMA it then gives up the one that it has.
            if !is_stream || !kernel.has_link(path) {
                kernel.drop_link(path, self.quality.delay);
            }
            return Err(if is_knock { CableFault::Unanswered } else { CableFault::Refused });
        }
        let node = hosts.node(key.local).ok_or(CableFault::Unanswered)?;
        if !node.is_listening() || node.is_stopping() {
            return Err(CableFault::Refused);
        }
        let answer = node.call(|daemon, _| {
            let peers = &mut daemon.engine.peers;
            if peers.admit(key, instant) == Admission::Refused {
                return Err(CableFault::Refused);
            }
            // A kernel's second stream takes over only once the first has turned out to be dead.
            if is_knock || is_stream && is_from_kernel && peers.peer(key).is_some() {
                peers.knocked(key, instant);
                return Err(CableFault::Unanswered);
            }
            Ok(())
        });
        answer.unwrap_or(Err(CableFault::Refused))
    }
}

//! Which of the links that peers ask for may be made, and which that have been made may stay.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Instant;

use rds_proto::client::Refusal;
use rds_proto::counters::Counter;
use rds_proto::wire::{PathCall, Violation};
use rds_proto::{Host, Transport};
use rdsd_base::{Admission, Decision, Dialler, LinkError, LinkKey, Topic};
use rdsd_session::Session;
use rdsd_store::WorkerId;

use super::Peers;

/// Why a peer's request for a link is refused.
#[derive(Debug, thiserror::Error)]
enum Rejection {
    #[error("that is not another host's address")]
    NotAPeer,
    #[error("the local address is not served")]
    NotServed,
    #[error("the peer is outside the allow-list (allow_peers)")]
    NotAllowed,
    #[error("too many peers are in their handshake (limits.handshakes)")]
    Handshakes,
    #[error("it is a call for a path to another daemon, or to this one before it lost its state")]
    OtherCallee,
    #[error(
        "it is a call for a path from a daemon or an address that is not known to be the peer's"
    )]
    UnknownCaller,
    #[error("it is a call for a path to an address that is not among ours (paths)")]
    NotAPath,
    #[error(transparent)]
    Session(#[from] Refusal),
}

impl Peers {
    /// Says whether a peer may connect. An admitted request must end in [`Peers::established`],
    /// [`Peers::failed`] or [`Peers::knocked`], unless it gives way to a dial that will.
    pub fn admit(&mut self, link: LinkKey, now: Instant) -> Admission {
        let key = link.session;
        if link.call.is_some() && self.peer_paths(key).is_none() {
            // The call may have overtaken the worker's report of the peer's list.
            self.read_peer_paths(key, now);
        }
        if !self.network.policy().security.is_required() {
            return self.admit_to_session(link, None, now);
        }
        match self.check_request(link) {
            Ok(_) => Admission::Admitted { worker: self.sessions.worker_for(key) },
            Err(why) => self.refuse(link, &why),
        }
    }

    /// Opens the session that a peer asks for. A new one goes to this `worker`, if one is named.
    pub(super) fn admit_to_session(
        &mut self,
        link: LinkKey,
        worker: Option<WorkerId>,
        now: Instant,
    ) -> Admission {
        let key = link.session;
        let session = match self.open_for_peer(link, worker) {
            Ok(session) => session,
            Err(why) => return self.refuse(link, &why),
        };
        let worker = session.waker.worker();
        let entry = self.entry_for(session, now);
        entry.attempts.entry(link).or_insert(Dialler::Peer);
        if link.call.is_none() {
            self.handshakes.insert(key);
        } else if entry.links.is_empty() && entry.dial_at.is_none() && !entry.is_dialling() {
            // The call has opened the session, and may yet come to nothing.
            self.schedule(key, Some(now + self.network.policy().timeouts.connect));
        }
        self.review(key, now);
        if link == LinkKey::direct(key, Transport::Rdma) {
            self.expect_transport(key, Transport::Rdma);
        }
        Admission::Admitted { worker }
    }

    /// A request for a link was refused as malformed.
    pub fn violation(&self, remote: Host, violation: Violation) {
        self.counters.add(Counter::PeerViolations, 1);
        self.events().warn(Topic::Link, remote, LinkError::from(violation));
    }

    fn refuse(&self, link: LinkKey, why: &dyn Display) -> Admission {
        self.events().warn(Topic::Link, link.session, format_args!("refused: {why}"));
        Admission::Refused
    }

    /// A link that a peer has made has ended before it proved a key.
    pub(super) fn refuse_stranger(&mut self, link: LinkKey, why: &LinkError, now: Instant) {
        self.counters.add(Counter::PeerViolations, matches!(why, LinkError::Violation(_)).into());
        if self.key_troubles.note(link.path.remote, why, now) {
            self.refuse(link, why);
        }
    }

    fn open_for_peer(
        &self,
        link: LinkKey,
        worker: Option<WorkerId>,
    ) -> Result<Arc<Session>, Rejection> {
        let (key, transport) = (link.session, self.check_request(link)?);
        if link.call.is_none()
            && self.handshakes.len() >= self.network.policy().limits.handshakes
            && !self.handshakes.contains(&key)
        {
            self.counters.add(Counter::QuotaHits, 1);
            return Err(Rejection::Handshakes);
        }
        Ok(self.sessions.open_on(worker, (key, transport), None)?)
    }

    /// Checks a request's addresses, and gives the transport of the local one. It changes nothing.
    fn check_request(&self, link: LinkKey) -> Result<Transport, Rejection> {
        let key = link.session;
        let transport = {
            let addresses = self.network.addresses();
            if !key.remote.is_unicast() || addresses.transport(key.remote).is_some() {
                return Err(Rejection::NotAPeer);
            }
            addresses.transport(key.local).ok_or(Rejection::NotServed)?
        };
        let policy = self.network.policy();
        if !policy.allows(key.remote.ip()) || !policy.allows(link.path.remote.ip()) {
            self.counters.add(Counter::PeersRefused, 1);
            return Err(Rejection::NotAllowed);
        }
        link.call.map_or(Ok(()), |call| self.check_call(link, call))?;
        Ok(transport)
    }

    fn check_call(
        &self,
        LinkKey { session, path, .. }: LinkKey,
        call: PathCall,
    ) -> Result<(), Rejection> {
        let [caller, callee] = call.incarnations;
        let peer = self.peer_paths(session).filter(|peer| peer.incarnation == caller);
        let own = self.network.addresses().path_list(session.local, &self.drained);
        if callee != self.incarnation {
            Err(Rejection::OtherCallee)
        } else if !peer.is_some_and(|peer| peer.addresses.iter().any(|it| it.host == path.remote)) {
            Err(Rejection::UnknownCaller)
        } else if !own.iter().any(|it| it.host == path.local) || call.is_shared && call.tos != 0 {
            Err(Rejection::NotAPath)
        } else {
            Ok(())
        }
    }

    /// Why a link that has just been made must not be used.
    pub(super) fn objection_to_new(&self, link: LinkKey, now: Instant) -> Option<Decision> {
        let key = link.session;
        let siblings = self.entries.range(key.siblings()).filter(|(other, _)| **other != key);
        let mut siblings_links = siblings.flat_map(|(_, entry)| entry.all_links());
        let is_fallback = link.call.is_none() && self.is_fallback(link);
        let entry = self.entries.get(&key).filter(|_| is_fallback);
        let is_rdma_expected = entry.is_some_and(|entry| {
            let is_early =
                || entry.fallback_at(self.network.policy().timeouts).is_none_or(|at| now < at);
            entry.is_on_own_rdma() || entry.session.was_with_kernel_on_rdma() && is_early()
        });
        if self.stale_attempts.contains(&link) {
            Some(Decision::Stale)
        } else if siblings_links.any(|other| other.key.is_shared() || link.is_shared()) {
            // The welcome on a shared link says what has arrived for each ToS, so no more must.
            Some(Decision::OtherTransport)
        } else if is_rdma_expected {
            Some(Decision::RdmaPreferred)
        } else {
            self.objection(link)
        }
    }

    /// Whether a link is on TCP although its session's local address has RDMA.
    pub(super) fn is_fallback(&self, link: LinkKey) -> bool {
        link.path.transport == Transport::Tcp
            && self.network.addresses().transport(link.session.local) == Some(Transport::Rdma)
    }

    /// Why the settings and the host's addresses leave no place for a link.
    pub(super) fn objection(&self, link: LinkKey) -> Option<Decision> {
        let (policy, addresses, key) =
            (self.network.policy(), self.network.addresses(), link.session);
        let is_served = match addresses.transport(key.local) {
            Some(Transport::Tcp) if !link.is_shared() => false,
            Some(Transport::Tcp | Transport::Rdma) => {
                addresses.carries(link.path.local, link.path.transport)
            }
            Some(Transport::Local) | None => false,
        };
        if !policy.allows(key.remote.ip()) {
            Some(Decision::NoLongerAllowed)
        } else if !is_served {
            Some(Decision::TransportLost)
        } else {
            addresses.transport(key.remote).map(|_| Decision::AddressArrived)
        }
    }
}

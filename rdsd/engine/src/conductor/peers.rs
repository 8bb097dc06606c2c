//! Keeps every session linked: admits peers, redials with growing pauses, and reaps what is idle.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rds_proto::admin::{self, SessionState};
use rds_proto::client::Refusal;
use rds_proto::counters::{Counter, Counters};
use rds_proto::wire::Violation;
use rds_proto::{Host, Transport};
use rdsd_base::{Admission, Decision, EventLog, Link, LinkError, LinkId, Peer, Topic};
use rdsd_session::Session;
use rdsd_store::{SessionKey, WorkerId};

use super::rerouting::Displacement;
use crate::backpressure::Backpressure;
use crate::network::Network;
use crate::runtime::CommandKind;
use crate::sessions::SessionTable;
use crate::{Command, Runtime};

/// The longest that the first pause between dials may be. That doubles with each failure.
const FIRST_PAUSE: Duration = Duration::from_millis(4);
/// A link that has lasted this long is redialled without a pause.
const WORKING_LINK_AGE: Duration = Duration::from_millis(10);
/// How long an idle session is kept while a limit on sessions is reached.
const CROWDED_IDLE_TIME: Duration = Duration::from_secs(1);
/// How long two daemons behind one address are shown as a problem, after one was last refused.
const CLASH_SHOWN_FOR: Duration = Duration::from_secs(60);
/// How the event begins that tells of a working link's end.
const DOWN: &str = "down";

/// A link that a transport is to make.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dial {
    /// The session that needs it.
    pub key: SessionKey,
    /// The transport of the local address. It is never [`Transport::Local`].
    pub transport: Transport,
    /// The worker that will drive it.
    pub worker: WorkerId,
}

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
    #[error(transparent)]
    Session(#[from] Refusal),
}

/// A link that a worker has been given.
struct Attached {
    id: LinkId,
    transport: Transport,
    device: Option<String>,
    /// What the peer is and when it showed that, once it has spoken.
    greeted: Option<(Peer, Instant)>,
}

/// How the connecting of one session stands.
struct Entry {
    session: Arc<Session>,
    /// Oldest first. There are several only until the worker has chosen between them.
    links: Vec<Attached>,
    dialling: bool,
    has_dialled: bool,
    dial_at: Option<Instant>,
    /// How many attempts have failed since the last link that worked.
    failures: u32,
    last_error: Option<LinkError>,
    /// When it last had a working link or a message to send.
    wanted_at: Instant,
    /// Which end last refused the other for having a third daemon's address, and when.
    clash: Option<(Decision, Instant)>,
}

impl Entry {
    fn greeted_link(&self) -> Option<&Attached> {
        self.links.iter().find(|link| link.greeted.is_some())
    }
}

/// Decides when sessions are dialled, which peers are admitted, and when a session is forgotten. The
/// transports tell it what comes of each attempt.
pub struct Peers {
    /// Counts refusals and violations.
    pub(super) counters: Counters,
    entries: BTreeMap<SessionKey, Entry>,
    due: BTreeSet<(Instant, SessionKey)>,
    /// The sessions whose peer has asked for a link and has not yet spoken on it.
    handshakes: BTreeSet<SessionKey>,
    /// The sessions that were reaped while a link was being made. That link would be for the worker
    /// of the old session.
    stale_attempts: BTreeSet<SessionKey>,
    sessions: Arc<SessionTable>,
    network: Arc<Network>,
    backpressure: Arc<Backpressure>,
    runtime: Arc<dyn Runtime>,
}

impl Peers {
    pub(super) fn new(
        sessions: Arc<SessionTable>,
        network: Arc<Network>,
        backpressure: Arc<Backpressure>,
        runtime: Arc<dyn Runtime>,
    ) -> Self {
        let (counters, entries, due, handshakes, stale_attempts) = Default::default();
        Self {
            counters,
            entries,
            due,
            handshakes,
            stale_attempts,
            sessions,
            network,
            backpressure,
            runtime,
        }
    }

    /// When [`Peers::take_dial`] next has something to give.
    pub fn next_dial(&self) -> Option<Instant> {
        self.due.first().map(|(at, _)| *at)
    }

    /// A link to make now. [`Peers::established`] or [`Peers::failed`] must follow.
    pub fn take_dial(&mut self, now: Instant) -> Option<Dial> {
        loop {
            let &(_, key) = self.due.first().filter(|(at, _)| *at <= now)?;
            self.schedule(key, None);
            let entry = self.entries.get_mut(&key)?;
            // A change of the addresses has every session dialled again.
            if Displacement::of(key, &self.network.addresses()).is_some() {
                entry.session.note_failed_dial();
                continue;
            }
            entry.dialling = true;
            let is_redial = std::mem::replace(&mut entry.has_dialled, true);
            entry.session.counters.add(Counter::Redials, is_redial.into());
            let worker = entry.session.waker.worker();
            let transport = self.network.addresses().transport(key.local);
            let obstacle = match transport {
                _ if !self.network.policy().allows(key.remote.ip()) => Decision::NotAllowed,
                None | Some(Transport::Local) => Decision::NoTransport,
                Some(transport) => return Some(Dial { key, transport, worker }),
            };
            self.failed(key, obstacle.into(), now);
        }
    }

    /// Says whether a peer may connect. An admitted request must end in [`Peers::established`],
    /// [`Peers::failed`] or [`Peers::knocked`], unless it gives way to a dial that will.
    pub fn admit(&mut self, key: SessionKey, now: Instant) -> Admission {
        match self.open_for_peer(key) {
            Ok(session) => {
                self.handshakes.insert(key);
                Admission::Admitted { worker: self.entry_for(session, now).session.waker.worker() }
            }
            Err(why) => {
                self.events().warn(Topic::Link, key, format_args!("refused: {why}"));
                Admission::Refused
            }
        }
    }

    /// Takes a link that can send. It replaces any that the session has, unless that leads to an
    /// rdsd and still answers.
    pub fn established(&mut self, key: SessionKey, id: LinkId, link: Box<dyn Link>, now: Instant) {
        let (transport, device) = (link.capabilities().transport, link.device().map(str::to_owned));
        let siblings = || self.entries.range(key.siblings()).filter(|(other, _)| **other != key);
        let mut siblings_links = siblings().flat_map(|(_, entry)| &entry.links);
        let objection = if self.stale_attempts.contains(&key) {
            Some(Decision::Stale)
        } else if siblings_links.any(|link| link.transport != transport) {
            // The welcome on a TCP link says what has arrived by RDMA, so no more must.
            Some(Decision::OtherTransport)
        } else {
            self.objection(key, transport)
        };
        if let Some(decision) = objection {
            return self.failed(key, decision.into(), now);
        }
        if transport == Transport::Tcp {
            siblings().for_each(|(_, entry)| entry.session.publish_expected());
        }
        self.schedule(key, None);
        let Some(entry) = self.entries.get_mut(&key) else { return };
        entry.links.push(Attached { id, transport, device, greeted: None });
        (entry.dialling, entry.has_dialled) = (false, true);
        let (session, worker) = (Arc::clone(&entry.session), entry.session.waker.worker());
        self.runtime.command(worker, Command(CommandKind::Attach { session, id, link }));
    }

    /// A dial or an admitted request has come to nothing.
    pub fn failed(&mut self, key: SessionKey, error: LinkError, now: Instant) {
        self.stale_attempts.remove(&key);
        if !self.has_link(key) {
            self.retry(key, error, false, now);
        } else if self.peer(key).is_some() {
            self.handshakes.remove(&key);
        }
    }

    /// An established link is dead, or must go.
    pub fn lost(&self, key: SessionKey, id: LinkId, reason: LinkError) {
        if let Some(Entry { session, .. }) = self.entries.get(&key) {
            let detach = CommandKind::Detach { slot: session.slot, id, reason };
            self.runtime.command(session.waker.worker(), Command(detach));
        }
    }

    /// An admitted peer seems to have no link.
    pub fn knocked(&mut self, key: SessionKey, now: Instant) {
        self.handshakes.remove(&key);
        match self.entries.get(&key) {
            // Any frame will do as a test: a peer that has lost the link answers it with a reset.
            Some(Entry { links, session, .. }) if !links.is_empty() => session.send_map(),
            _ => self.schedule(key, Some(now)),
        }
    }

    /// A request for a link was refused as malformed.
    pub fn violation(&self, remote: Host, violation: Violation) {
        self.counters.add(Counter::PeerViolations, 1);
        self.events().warn(Topic::Link, remote, LinkError::from(violation));
    }

    /// What is at the other end of the session's link, if it has one on which the peer has spoken.
    pub fn peer(&self, key: SessionKey) -> Option<Peer> {
        Some(self.entries.get(&key)?.greeted_link()?.greeted?.0)
    }

    pub(super) fn has_link(&self, key: SessionKey) -> bool {
        self.entries.get(&key).is_some_and(|entry| !entry.links.is_empty())
    }

    /// Drops and redials the links of the sessions that are meant, and returns how many those are.
    pub fn reset(&mut self, is_meant: impl Fn(SessionKey) -> bool + Copy, now: Instant) -> usize {
        self.redial(now, is_meant, |_, _, _| Some(Decision::Reset));
        self.entries.keys().filter(|&&key| is_meant(key)).count()
    }

    pub(super) fn session_opened(&mut self, session: Arc<Session>, now: Instant) {
        let key = session.key;
        if !self.entries.contains_key(&key) && !session.is_erased() {
            self.entry_for(session, now);
            self.schedule(key, Some(now));
        }
    }

    pub(super) fn greeted(&mut self, key: SessionKey, id: LinkId, peer: Peer, now: Instant) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        let Some(link) = entry.links.iter_mut().find(|link| link.id == id) else { return };
        entry.clash.take_if(|(decision, _)| *decision == Decision::AddressTaken);
        link.greeted = Some((peer, now));
        self.sessions.set_linked(&entry.session, true);
        self.handshakes.remove(&key);
        entry.session.counters.add(Counter::LinksUp, 1);
        let peer = if peer == Peer::Kernel { "a kernel" } else { "rdsd" };
        let way = link.device.clone().unwrap_or_else(|| link.transport.to_string());
        self.events().note(Topic::Link, key, format_args!("up over {way}; the peer is {peer}"));
    }

    pub(super) fn link_ended(
        &mut self,
        key: SessionKey,
        id: LinkId,
        reason: LinkError,
        now: Instant,
    ) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        let Some(link) = entry.links.extract_if(.., |link| link.id == id).next() else { return };
        let decision =
            if let LinkError::Decision(decision) = reason { Some(decision) } else { None };
        if let Some(clash @ (Decision::Rival | Decision::AddressTaken)) = decision {
            entry.session.counters.add(Counter::LinksRefused, 1);
            entry.clash = Some((clash, now));
        } else if link.greeted.is_some() || entry.greeted_link().is_none() {
            entry.session.counters.add(Counter::LinkErrors, 1);
        }
        if let Some((_, since)) = link.greeted {
            self.sessions.set_linked(&entry.session, entry.greeted_link().is_some());
            entry.wanted_at = now;
            if now - since >= WORKING_LINK_AGE && !matches!(reason, LinkError::Violation(_)) {
                entry.failures = 0;
            }
        }
        if entry.links.is_empty() {
            return self.retry(key, reason, link.greeted.is_some(), now);
        }
        if decision != Some(Decision::Replaced) {
            self.tell(key, reason, if link.greeted.is_some() { DOWN } else { "no second link" });
        }
        if self.peer(key).is_some() {
            self.handshakes.remove(&key);
        }
    }

    /// The addresses or the allow-list have changed.
    pub(super) fn review_links(&mut self, now: Instant) {
        self.redial(now, |_| true, |peers, key, link| peers.objection(key, link.transport));
    }

    /// Why a session must not have a link over `transport`.
    fn objection(&self, key: SessionKey, transport: Transport) -> Option<Decision> {
        let (policy, addresses) = (self.network.policy(), self.network.addresses());
        if !policy.allows(key.remote.ip()) {
            Some(Decision::NoLongerAllowed)
        } else if addresses.transport(key.local) != Some(transport) {
            Some(Decision::TransportLost)
        } else {
            addresses.transport(key.remote).map(|_| Decision::AddressArrived)
        }
    }

    /// Forgets the sessions that have long had no link and nothing to send.
    pub(super) fn reap_idle(&mut self, now: Instant) {
        let (policy, mut idle) = (self.network.policy(), Vec::new());
        for (&key, entry) in &mut self.entries {
            entry.clash.take_if(|(_, at)| now >= *at + CLASH_SHOWN_FOR);
            if !entry.links.is_empty() {
                continue;
            }
            if entry.session.has_messages() {
                entry.wanted_at = now;
            }
            let idle_for = now.saturating_duration_since(entry.wanted_at);
            let is_crowded = self.sessions.is_full(entry.session.opener, &policy.limits);
            if idle_for >= policy.timeouts.idle_session
                || idle_for >= CROWDED_IDLE_TIME && is_crowded
            {
                idle.push(key);
            }
        }
        self.reap(&idle);
    }

    /// What status shows as wrong with the peers.
    pub(super) fn problems(&self) -> impl Iterator<Item = String> {
        let clashes = self.entries.iter().filter_map(|(key, entry)| Some((key, entry.clash?.0)));
        clashes.map(|(key, clash)| format!("{key}: {clash}"))
    }

    /// A session as status shows it.
    pub(super) fn describe(&self, session: &Session) -> admin::Session {
        let mut status = session.status();
        status.congested_ports = self.backpressure.congestion.congested_ports(session.key.remote);
        if let Some(entry) = self.entries.get(&session.key) {
            if status.state == SessionState::Down && (entry.dialling || !entry.links.is_empty()) {
                status.state = SessionState::Connecting;
            }
            status.device = entry.links.first().and_then(|link| link.device.clone());
            status.last_error = entry.last_error.as_ref().map(LinkError::to_string);
        }
        status
    }

    fn events(&self) -> &dyn EventLog {
        &*self.runtime
    }

    fn entry_for(&mut self, session: Arc<Session>, now: Instant) -> &mut Entry {
        self.entries.entry(session.key).or_insert(Entry {
            session,
            links: Vec::new(),
            dialling: false,
            has_dialled: false,
            dial_at: None,
            failures: 0,
            last_error: None,
            wanted_at: now,
            clash: None,
        })
    }

    fn schedule(&mut self, key: SessionKey, at: Option<Instant>) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        if let Some(old) = std::mem::replace(&mut entry.dial_at, at) {
            self.due.remove(&(old, key));
        }
        self.due.extend(at.map(|at| (at, key)));
    }

    fn open_for_peer(&self, key: SessionKey) -> Result<Arc<Session>, Rejection> {
        let transport = {
            let addresses = self.network.addresses();
            if !key.remote.is_unicast() || addresses.transport(key.remote).is_some() {
                return Err(Rejection::NotAPeer);
            }
            addresses.transport(key.local).ok_or(Rejection::NotServed)?
        };
        let policy = self.network.policy();
        if !policy.allows(key.remote.ip()) {
            self.counters.add(Counter::PeersRefused, 1);
            return Err(Rejection::NotAllowed);
        }
        if self.handshakes.len() >= policy.limits.handshakes && !self.handshakes.contains(&key) {
            self.counters.add(Counter::QuotaHits, 1);
            return Err(Rejection::Handshakes);
        }
        Ok(self.sessions.open(key, transport, None)?)
    }

    /// Notes why a link has ended or was not made, and tells the operator unless it is old news.
    fn tell(&mut self, key: SessionKey, reason: LinkError, state: &str) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        let is_violation = matches!(reason, LinkError::Violation(_));
        self.counters.add(Counter::PeerViolations, is_violation.into());
        let text = reason.to_string();
        let is_news = entry.last_error.replace(reason).is_none_or(|last| last.to_string() != text);
        if state == DOWN || is_violation || is_news {
            self.events().warn(Topic::Link, key, format_args!("{state}: {text}"));
        }
    }

    /// Notes why a session has no link, and plans the next dial.
    fn retry(&mut self, key: SessionKey, reason: LinkError, was_up: bool, now: Instant) {
        self.handshakes.remove(&key);
        self.tell(key, reason, if was_up { DOWN } else { "no link" });
        let Some(entry) = self.entries.get_mut(&key) else { return };
        entry.dialling = false;
        if !was_up {
            entry.session.note_failed_dial();
        }
        // Something that connected and never spoke RDS is no peer, and is not called back.
        let is_stranger = entry.session.opener.is_none() && entry.session.is_unanswered();
        let failures = entry.failures;
        entry.failures = failures.saturating_add(1);
        self.schedule(key, Some(now + self.pause_after(failures)));
        if is_stranger {
            self.reap(&[key]);
        }
    }

    /// The pause before the next dial. It is random, so that two ends do not keep dialling together.
    fn pause_after(&self, earlier_failures: u32) -> Duration {
        let Some(doublings) = earlier_failures.checked_sub(1) else { return Duration::ZERO };
        let longest = self.network.policy().timeouts.redial;
        let ceiling = longest.min(FIRST_PAUSE * (1 << doublings.min(20)));
        ceiling.mul_f64(0.5 + f64::from(self.runtime.random() as u32) / 2f64.powi(33))
    }

    /// Of the sessions that are `affected`, dials those without a link at once, and drops the links
    /// against which there is an `objection`.
    fn redial(
        &mut self,
        now: Instant,
        affected: impl Fn(SessionKey) -> bool,
        objection: impl Fn(&Self, SessionKey, &Attached) -> Option<Decision>,
    ) {
        for key in self.entries.keys().copied().filter(|&key| affected(key)).collect::<Vec<_>>() {
            // Newest first, or it would take over from the older one.
            for link in self.entries[&key].links.iter().rev() {
                if let Some(decision) = objection(self, key, link) {
                    self.lost(key, link.id, decision.into());
                }
            }
            if !self.has_link(key) {
                self.schedule(key, Some(now));
            }
        }
    }

    /// Forgets these sessions, unless a socket has a message in them.
    fn reap(&mut self, keys: &[SessionKey]) {
        let mut gone = BTreeSet::new();
        for &key in keys {
            let Some(Entry { session, dialling, .. }) = self.entries.get(&key) else { continue };
            let (slot, was_dialling) = (session.slot, *dialling);
            let unmark = || self.backpressure.change(|it| it.forget_parked(key.remote, slot));
            if self.sessions.reap(session, unmark) {
                self.schedule(key, None);
                self.entries.remove(&key);
                if self.handshakes.remove(&key) || was_dialling {
                    self.stale_attempts.insert(key);
                }
                gone.insert(key.remote);
            }
        }
        // If no session is left to bring a newer map, the last one must not stand for ever.
        gone.retain(|&host| self.backpressure.congestion.congested_ports(host) > 0);
        if !gone.is_empty() {
            self.entries.keys().for_each(|key| _ = gone.remove(&key.remote));
            self.backpressure.change(|it| it.forget_outdated(|host| gone.contains(&host)));
        }
    }
}

//! Keeps every session linked: admits peers, redials with growing pauses, and reaps what is idle.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rds_proto::admin::{self, SessionState};
use rds_proto::client::Refusal;
use rds_proto::counters::{Counter, Counters};
use rds_proto::wire::{MAP_BYTES, Violation};
use rds_proto::{Host, Transport};
use rdsd_base::{Admission, Decision, EventLog, Link, LinkError, LinkId, Peer, Topic};
use rdsd_session::Session;
use rdsd_store::{SessionKey, WorkerId};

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
    link: Option<Attached>,
    dialling: bool,
    has_dialled: bool,
    dial_at: Option<Instant>,
    /// How many attempts have failed since the last link that worked.
    failures: u32,
    last_error: Option<LinkError>,
    /// When it last had a working link or a message to send.
    wanted_at: Instant,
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

    /// Takes a link that can send. It replaces any that the session has.
    pub fn established(&mut self, key: SessionKey, id: LinkId, link: Box<dyn Link>, now: Instant) {
        if self.stale_attempts.contains(&key) {
            return self.failed(key, Decision::Stale.into(), now);
        }
        self.schedule(key, None);
        let Some(entry) = self.entries.get_mut(&key) else { return };
        let (transport, device) = (link.capabilities().transport, link.device().map(str::to_owned));
        entry.link = Some(Attached { id, transport, device, greeted: None });
        (entry.dialling, entry.has_dialled) = (false, true);
        let (session, worker) = (Arc::clone(&entry.session), entry.session.waker.worker());
        self.runtime.command(worker, Command(CommandKind::Attach { session, id, link }));
    }

    /// A dial or an admitted request has come to nothing.
    pub fn failed(&mut self, key: SessionKey, error: LinkError, now: Instant) {
        self.stale_attempts.remove(&key);
        match self.entries.get(&key).and_then(|entry| entry.link.as_ref()) {
            None => self.retry(key, error, false, now),
            Some(Attached { greeted: Some(_), .. }) => _ = self.handshakes.remove(&key),
            Some(_) => {}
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
            Some(Entry { link: Some(_), session, .. }) => session.send_map(),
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
        Some(self.entries.get(&key)?.link.as_ref()?.greeted?.0)
    }

    /// Drops and redials every link to `peer`, and returns how many sessions there are with it.
    pub fn reset(&mut self, peer: IpAddr, now: Instant) -> usize {
        let is_meant = |key: SessionKey| key.remote.ip() == peer.to_canonical();
        self.redial(now, is_meant, |_, _| Some(Decision::Reset));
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
        let Some(link) = entry.link.as_mut().filter(|link| link.id == id) else { return };
        link.greeted = Some((peer, now));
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
        entry.session.counters.add(Counter::LinkErrors, 1);
        let Some(link) = entry.link.take_if(|link| link.id == id) else { return };
        if let Some((_, since)) = link.greeted {
            entry.wanted_at = now;
            if now - since >= WORKING_LINK_AGE && !matches!(reason, LinkError::Violation(_)) {
                entry.failures = 0;
            }
        }
        self.retry(key, reason, link.greeted.is_some(), now);
    }

    /// The addresses or the allow-list have changed.
    pub(super) fn review_links(&mut self, now: Instant) {
        let (policy, addresses) = (self.network.policy(), self.network.addresses().clone());
        let objection = |key: SessionKey, link: &Attached| {
            if !policy.allows(key.remote.ip()) {
                return Some(Decision::NoLongerAllowed);
            }
            let has_moved = addresses.transport(key.local) != Some(link.transport);
            has_moved.then_some(Decision::TransportLost)
        };
        self.redial(now, |_| true, objection);
    }

    /// Forgets the sessions that have long had no link and nothing to send.
    ///
    /// One whose peer may not have seen our last ack is kept and redialled, since forgetting it
    /// could let a duplicate through. Only a limit on sessions overrides that.
    pub(super) fn reap_idle(&mut self, now: Instant) {
        let policy = self.network.policy();
        let mut idle = Vec::new();
        for (&key, entry) in self.entries.iter_mut().filter(|(_, entry)| entry.link.is_none()) {
            if entry.session.has_messages() {
                entry.wanted_at = now;
            }
            let idle_for = now.saturating_duration_since(entry.wanted_at);
            let is_crowded = self.sessions.is_full(entry.session.opener, &policy.limits);
            let is_forgettable = entry.session.is_forgettable();
            if idle_for >= policy.timeouts.idle_session && (is_crowded || is_forgettable)
                || idle_for >= CROWDED_IDLE_TIME && is_crowded && is_forgettable
            {
                idle.push(key);
            }
        }
        idle.into_iter().for_each(|key| _ = self.reap(key));
    }

    /// A session as status shows it.
    pub(super) fn describe(&self, session: &Session) -> admin::Session {
        let mut status = session.status();
        status.congested_ports = self.backpressure.congestion.congested_ports(session.key.remote);
        if let Some(entry) = self.entries.get(&session.key) {
            if status.state == SessionState::Down && (entry.dialling || entry.link.is_some()) {
                status.state = SessionState::Connecting;
            }
            status.device = entry.link.as_ref().and_then(|link| link.device.clone());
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
            link: None,
            dialling: false,
            has_dialled: false,
            dial_at: None,
            failures: 0,
            last_error: None,
            wanted_at: now,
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

    /// Notes why a session has no link, and plans the next dial.
    fn retry(&mut self, key: SessionKey, reason: LinkError, was_up: bool, now: Instant) {
        self.handshakes.remove(&key);
        let Some(entry) = self.entries.get_mut(&key) else { return };
        let is_violation = matches!(reason, LinkError::Violation(_));
        self.counters.add(Counter::PeerViolations, is_violation.into());
        let text = reason.to_string();
        let is_news = entry.last_error.replace(reason).is_none_or(|last| last.to_string() != text);
        entry.dialling = false;
        // Something that connected and never spoke RDS is no peer, and is not called back.
        let is_stranger = entry.session.opener.is_none() && entry.session.is_unanswered();
        let failures = entry.failures;
        entry.failures = failures.saturating_add(1);
        if was_up || is_violation || is_news {
            let state = if was_up { "down" } else { "no link" };
            self.events().warn(Topic::Link, key, format_args!("{state}: {text}"));
        }
        if !(is_stranger && self.reap(key)) {
            self.schedule(key, Some(now + self.pause_after(failures)));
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
        objection: impl Fn(SessionKey, &Attached) -> Option<Decision>,
    ) {
        for key in self.entries.keys().copied().filter(|&key| affected(key)).collect::<Vec<_>>() {
            match &self.entries[&key].link {
                Some(link) => {
                    if let Some(decision) = objection(key, link) {
                        self.lost(key, link.id, decision.into());
                    }
                }
                None => self.schedule(key, Some(now)),
            }
        }
    }

    fn reap(&mut self, key: SessionKey) -> bool {
        if !self.entries.get(&key).is_some_and(|entry| self.sessions.reap(&entry.session)) {
            return false;
        }
        self.schedule(key, None);
        let was_dialling = self.entries.remove(&key).is_some_and(|entry| entry.dialling);
        if self.handshakes.remove(&key) || was_dialling {
            self.stale_attempts.insert(key);
        }
        // No session is left to bring a newer map, so the last one must not stand for ever.
        if self.backpressure.congestion.congested_ports(key.remote) > 0
            && !self.entries.keys().any(|other| other.remote == key.remote)
        {
            self.backpressure.replace(key.remote, &[0; MAP_BYTES]);
        }
        true
    }
}

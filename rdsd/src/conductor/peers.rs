//! Keeps every session linked: admits peers, redials with back-off, and reaps what is idle.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rds_proto::admin::{self, SessionState};
use rds_proto::counters::Counter;
use rds_proto::session::Peer;
use rds_proto::wire::{MAP_BYTES, Violation};
use rds_proto::{Host, Transport};

use crate::events::Topic;
use crate::link::{
    Admission, Link, LinkError, LinkId, Notifier, NotifierId, SessionKey, Switchboard,
};
use crate::session::Session;
use crate::shared::Shared;
use crate::worker::Command;

/// The ceiling of the first pause between dials. It doubles with each failure.
const FIRST_PAUSE: Duration = Duration::from_millis(4);
/// A link that lasted this long is redialled at once.
const WORKING_LINK_AGE: Duration = Duration::from_millis(10);
/// How long an idle session is kept at a limit on sessions.
const CROWDED_IDLE_TIME: Duration = Duration::from_secs(1);

struct Attached {
    id: LinkId,
    transport: Transport,
    device: Option<String>,
    /// What the peer is and since when, once it has spoken.
    greeted: Option<(Peer, Instant)>,
}

/// The conductor's view of a session.
struct Line {
    session: Arc<Session>,
    link: Option<Attached>,
    dialling: bool,
    has_dialled: bool,
    dial_at: Option<Instant>,
    /// Failures since the last link that worked.
    failures: u32,
    last_error: Option<String>,
    /// When it last had a working link or a message to send.
    wanted_at: Instant,
}

pub(super) struct Peers {
    shared: Arc<Shared>,
    lines: HashMap<SessionKey, Line>,
    due: BTreeSet<(Instant, SessionKey)>,
    /// Sessions whose peer has asked for a link and has not yet spoken on it.
    handshakes: HashSet<SessionKey>,
    /// Sessions that were reaped while a link was being made. That link is for the old worker.
    stale_attempts: HashSet<SessionKey>,
}

impl Peers {
    pub fn new(shared: &Arc<Shared>) -> Self {
        let shared = Arc::clone(shared);
        let (handshakes, stale_attempts) = Default::default();
        Self { shared, lines: HashMap::new(), due: BTreeSet::new(), handshakes, stale_attempts }
    }

    fn line_for(&mut self, session: Arc<Session>, now: Instant) -> &mut Line {
        self.lines.entry(session.key).or_insert(Line {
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
        let Some(line) = self.lines.get_mut(&key) else { return };
        if let Some(old) = std::mem::replace(&mut line.dial_at, at) {
            self.due.remove(&(old, key));
        }
        self.due.extend(at.map(|at| (at, key)));
    }

    pub fn next_dial(&self) -> Option<Instant> {
        self.due.first().map(|(at, _)| *at)
    }

    /// A session to dial now, and its worker.
    pub fn take_due(&mut self, now: Instant) -> Option<(SessionKey, usize)> {
        let &(_, key) = self.due.first().filter(|(at, _)| *at <= now)?;
        self.schedule(key, None);
        let line = self.lines.get_mut(&key)?;
        line.dialling = true;
        let is_redial = std::mem::replace(&mut line.has_dialled, true);
        line.session.counters.add(Counter::Redials, is_redial.into());
        Some((key, line.session.worker))
    }

    pub fn session_opened(&mut self, session: Arc<Session>, now: Instant) {
        let key = session.key;
        if !self.lines.contains_key(&key) && session.lock_unless_reaped().is_some() {
            self.line_for(session, now);
            self.schedule(key, Some(now));
        }
    }

    pub fn greeted(&mut self, key: SessionKey, id: LinkId, peer: Peer, now: Instant) {
        let Some(line) = self.lines.get_mut(&key) else { return };
        let Some(link) = line.link.as_mut().filter(|link| link.id == id) else { return };
        link.greeted = Some((peer, now));
        self.handshakes.remove(&key);
        line.session.counters.add(Counter::LinksUp, 1);
        let peer = if peer == Peer::Kernel { "a kernel" } else { "rdsd" };
        let way = link.device.clone().unwrap_or_else(|| link.transport.to_string());
        self.shared.events.note(
            Topic::Link,
            key,
            format_args!("up over {way}; the peer is {peer}"),
        );
    }

    pub fn link_ended(&mut self, key: SessionKey, id: LinkId, reason: LinkError, now: Instant) {
        let Some(line) = self.lines.get_mut(&key) else { return };
        line.session.counters.add(Counter::LinkErrors, 1);
        let Some(link) = line.link.take_if(|link| link.id == id) else { return };
        if let Some((_, since)) = link.greeted {
            line.wanted_at = now;
            if now - since >= WORKING_LINK_AGE && matches!(reason, LinkError::Lost(_)) {
                line.failures = 0;
            }
        }
        self.retry(key, &reason, link.greeted.is_some(), now);
    }

    /// Notes why a session has no link, and plans the next dial.
    fn retry(&mut self, key: SessionKey, reason: &LinkError, was_up: bool, now: Instant) {
        self.handshakes.remove(&key);
        let Some(line) = self.lines.get_mut(&key) else { return };
        let text = reason.to_string();
        let is_violation = matches!(reason, LinkError::Violation(_));
        self.shared.counters.add(Counter::PeerViolations, is_violation.into());
        if was_up || is_violation || line.last_error.as_ref() != Some(&text) {
            let state = if was_up { "down" } else { "no link" };
            self.shared.events.warn(Topic::Link, key, format_args!("{state}: {text}"));
        }
        line.last_error = Some(text);
        line.dialling = false;
        // Whatever connected and never spoke RDS is no peer, and is not called back.
        let is_stranger = line.session.lock().machine.durable().peer_incarnation == 0;
        if is_stranger && line.session.opener.is_none() && self.reap(key) {
            return;
        }
        let Some(line) = self.lines.get_mut(&key) else { return };
        let pause = line.failures.checked_sub(1).map_or(Duration::ZERO, |doublings| {
            let longest = self.shared.settings().timeouts.redial;
            let ceiling = longest.min(FIRST_PAUSE * (1 << doublings.min(20)));
            ceiling.mul_f32(0.5 + fastrand::f32() / 2.0)
        });
        line.failures = line.failures.saturating_add(1);
        self.schedule(key, Some(now + pause));
    }

    fn detach(&self, line: &Line, id: LinkId, reason: LinkError) {
        let detach = Command::Detach { slot: line.session.slot, id, reason };
        self.shared.workers[line.session.worker].post(detach);
    }

    /// Drops the links for which `objection` has a reason, and dials at once those `lacking` one.
    fn redial(
        &mut self,
        now: Instant,
        objection: impl Fn(SessionKey, &Attached) -> Option<&'static str>,
        lacking: impl Fn(SessionKey) -> bool,
    ) {
        let mut unlinked = Vec::new();
        for (&key, line) in &self.lines {
            match &line.link {
                Some(link) => {
                    if let Some(why) = objection(key, link) {
                        self.detach(line, link.id, LinkError::lost(why));
                    }
                }
                None => unlinked.extend(Some(key).filter(|&key| lacking(key))),
            }
        }
        unlinked.into_iter().for_each(|key| self.schedule(key, Some(now)));
    }

    /// Redials every session with `peer`, and counts them.
    pub fn reset(&mut self, peer: IpAddr, now: Instant) -> usize {
        let is_meant = |key: SessionKey| key.remote.ip() == peer.to_canonical();
        self.redial(now, |key, _| is_meant(key).then_some("reset by the administrator"), is_meant);
        self.lines.keys().filter(|&&key| is_meant(key)).count()
    }

    /// The addresses or the allow-list have changed.
    pub fn review_links(&mut self, now: Instant) {
        let (settings, addresses) = (self.shared.settings(), self.shared.addresses.read().clone());
        let objection = |key: SessionKey, link: &Attached| {
            if !settings.allows(key.remote.ip()) {
                return Some("the peer is no longer on the allow-list");
            }
            let moved = addresses.transport(key.local) != Some(link.transport);
            moved.then_some("the local address has lost its transport")
        };
        self.redial(now, objection, |_| true);
    }

    /// Forgets sessions that have long had no link and nothing to send.
    ///
    /// One whose peer may not have seen our last ack is kept and redialled, since forgetting it
    /// could let a duplicate through. Only a limit on sessions overrides that.
    pub fn reap_idle(&mut self, now: Instant) {
        let settings = self.shared.settings();
        let mut idle = Vec::new();
        for (&key, line) in self.lines.iter_mut().filter(|(_, line)| line.link.is_none()) {
            let (all, openers) = self.shared.sessions.counts(line.session.opener);
            let limits = &settings.limits;
            let crowded = all >= limits.sessions || openers >= limits.sessions_per_user;
            let core = line.session.lock();
            if core.has_messages() {
                line.wanted_at = now;
            }
            let idle_for = now.saturating_duration_since(line.wanted_at);
            if idle_for >= settings.timeouts.idle_session
                && (crowded || core.machine.is_forgettable())
                || idle_for >= CROWDED_IDLE_TIME && crowded && core.machine.is_forgettable()
            {
                idle.push(key);
            }
        }
        idle.into_iter().for_each(|key| _ = self.reap(key));
    }

    fn reap(&mut self, key: SessionKey) -> bool {
        let shared = &self.shared;
        if !self.lines.get(&key).is_some_and(|line| shared.sessions.reap(shared, &line.session)) {
            return false;
        }
        self.schedule(key, None);
        if self.lines.remove(&key).is_some_and(|line| line.dialling) | self.handshakes.remove(&key)
        {
            self.stale_attempts.insert(key);
        }
        let congestion = &self.shared.congestion;
        if congestion.congested_ports(key.remote) > 0
            && !self.lines.keys().any(|other| other.remote == key.remote)
        {
            congestion.replace(key.remote, &[0; MAP_BYTES]);
        }
        true
    }

    pub fn describe(&self, session: &Session) -> admin::Session {
        let mut status = session.status(&self.shared);
        if let Some(line) = self.lines.get(&session.key) {
            if status.state == SessionState::Down && (line.dialling || line.link.is_some()) {
                status.state = SessionState::Connecting;
            }
            status.device = line.link.as_ref().and_then(|link| link.device.clone());
            status.last_error.clone_from(&line.last_error);
        }
        status
    }

    fn open_for_peer(&self, key: SessionKey) -> Result<Arc<Session>, String> {
        let shared = &self.shared;
        let transport = {
            let addresses = shared.addresses.read();
            if !key.remote.is_unicast() || addresses.transport(key.remote).is_some() {
                return Err("that is not another host's address".to_owned());
            }
            addresses.transport(key.local).ok_or("the local address is not served")?
        };
        let settings = shared.settings();
        if !settings.allows(key.remote.ip()) {
            shared.counters.add(Counter::PeersRefused, 1);
            return Err("the peer is outside the allow-list (allow_peers)".to_owned());
        }
        if self.handshakes.len() >= settings.limits.handshakes && !self.handshakes.contains(&key) {
            shared.counters.add(Counter::QuotaHits, 1);
            return Err("too many peers are in their handshake (limits.handshakes)".to_owned());
        }
        shared.sessions.open(shared, key, transport, None).map_err(|refusal| refusal.to_string())
    }
}

impl Switchboard for Peers {
    fn admit(&mut self, key: SessionKey) -> Admission {
        match self.open_for_peer(key) {
            Ok(session) => {
                self.handshakes.insert(key);
                Admission::Admitted {
                    worker: self.line_for(session, Instant::now()).session.worker,
                }
            }
            Err(why) => {
                self.shared.events.warn(Topic::Link, key, format_args!("refused: {why}"));
                Admission::Refused
            }
        }
    }

    fn established(&mut self, key: SessionKey, id: LinkId, link: Box<dyn Link>) {
        if self.stale_attempts.contains(&key) {
            return self.failed(key, LinkError::lost("the link was made for an earlier session"));
        }
        self.schedule(key, None);
        let Some(line) = self.lines.get_mut(&key) else { return };
        let (transport, device) = (link.transport(), link.device().map(str::to_owned));
        line.link = Some(Attached { id, transport, device, greeted: None });
        (line.dialling, line.has_dialled) = (false, true);
        let session = Arc::clone(&line.session);
        self.shared.workers[session.worker].post(Command::Attach { session, id, link });
    }

    fn failed(&mut self, key: SessionKey, error: LinkError) {
        self.stale_attempts.remove(&key);
        match self.lines.get(&key).and_then(|line| line.link.as_ref()) {
            None => self.retry(key, &error, false, Instant::now()),
            Some(Attached { greeted: Some(_), .. }) => _ = self.handshakes.remove(&key),
            Some(_) => {}
        }
    }

    fn lost(&mut self, key: SessionKey, id: LinkId, error: LinkError) {
        if let Some(line) = self.lines.get(&key) {
            self.detach(line, id, error);
        }
    }

    fn peer(&self, key: SessionKey) -> Option<Peer> {
        Some(self.lines.get(&key)?.link.as_ref()?.greeted?.0)
    }

    fn knocked(&mut self, key: SessionKey) {
        self.handshakes.remove(&key);
        match self.lines.get(&key) {
            // A peer that has lost the connection answers any frame with a reset.
            Some(Line { link: Some(_), session, .. }) => session.send_map(),
            _ => self.schedule(key, Some(Instant::now())),
        }
    }

    fn violation(&mut self, remote: Host, violation: Violation) {
        self.shared.counters.add(Counter::PeerViolations, 1);
        self.shared.events.warn(Topic::Link, remote, LinkError::from(violation));
    }

    fn add_notifier(&mut self, worker: usize, id: NotifierId, notifier: Box<dyn Notifier>) {
        self.shared.workers[worker].post(Command::AddNotifier(id, notifier));
    }

    fn remove_notifier(&mut self, worker: usize, id: NotifierId) {
        self.shared.workers[worker].post(Command::RemoveNotifier(id));
    }
}

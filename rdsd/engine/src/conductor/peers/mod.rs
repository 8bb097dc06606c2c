//! Keeps every session linked: redials with growing pauses, and reaps what is idle.
//!
//! `admission` says which links may be made, `gate` asks their peers for a key, and `links` follows
//! those that have passed. If `paths` or `tcp_fallback` is on, each change leads to a review of the
//! session's `paths`: `pairing` finds them, `failures` keeps their `health`, `choice` ranks their
//! links, and `dials` adds what is missing.

mod admission;
mod choice;
mod dials;
mod entry;
mod failures;
mod gate;
mod health;
mod key_troubles;
mod links;
mod pairing;
mod paths;
mod status;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rds_proto::counters::{Counter, Counters};
use rds_proto::{Host, Transport};
use rdsd_base::{
    Decision, Dialler, EventLog, FaultKind, LinkError, LinkId, LinkKey, Peer, Security, Topic,
};
use rdsd_session::Session;
use rdsd_store::{SessionKey, State, WorkerId};

use self::entry::{Attached, Entry};
use self::gate::Gate;
use self::key_troubles::KeyTroubles;
use super::rerouting::Displacement;
use crate::backpressure::Backpressure;
use crate::network::Network;
use crate::router::Router;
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
    /// Where, and for which session.
    pub link: LinkKey,
    /// The worker that will drive it.
    pub worker: WorkerId,
}

/// Decides when sessions are dialled, which peers are admitted, and when a session is forgotten. The
/// transports tell it what comes of each attempt.
pub struct Peers {
    /// Counts refusals and violations.
    pub(super) counters: Counters,
    /// The local addresses that the operator has drained.
    pub(super) drained: BTreeSet<Host>,
    incarnation: u64,
    entries: BTreeMap<SessionKey, Entry>,
    due: BTreeSet<(Instant, SessionKey)>,
    /// When the paths of sessions are next to be reviewed, and the dials that have come of that.
    reviews: BTreeSet<(Instant, SessionKey)>,
    path_dials: VecDeque<Dial>,
    /// How many sessions have been spread to each rail.
    allotted: BTreeMap<Host, usize>,
    /// The sessions whose peer has asked for a link and has not yet spoken on it.
    handshakes: BTreeSet<SessionKey>,
    /// The links that were being made when their sessions were reaped. A queue pair would be for the
    /// worker of the old session.
    stale_attempts: BTreeSet<LinkKey>,
    gate: Gate,
    key_troubles: KeyTroubles,
    sessions: Arc<SessionTable>,
    network: Arc<Network>,
    backpressure: Arc<Backpressure>,
    runtime: Arc<dyn Runtime>,
    router: Arc<Router>,
}

impl Peers {
    pub(super) fn new(router: &Arc<Router>, state: &State) -> Self {
        let (counters, entries, due, reviews, path_dials, allotted, handshakes, stale_attempts) =
            Default::default();
        Self {
            counters,
            drained: state.drained().collect(),
            incarnation: state.root().incarnation.load(),
            entries,
            due,
            reviews,
            path_dials,
            allotted,
            handshakes,
            stale_attempts,
            gate: Gate::default(),
            key_troubles: KeyTroubles::default(),
            sessions: router.sessions.clone(),
            network: router.network.clone(),
            backpressure: router.backpressure.clone(),
            runtime: router.runtime.clone(),
            router: Arc::clone(router),
        }
    }

    /// When [`Peers::take_dial`] next has something to do. Any other call may bring that forward.
    pub fn next_dial(&self, now: Instant) -> Option<Instant> {
        let planned = [&self.due, &self.reviews].into_iter().filter_map(|it| Some(it.first()?.0));
        planned.chain(self.path_dials.front().map(|_| now)).chain(self.gate.next_deadline()).min()
    }

    /// A link to make now. [`Peers::established`] or [`Peers::failed`] must follow.
    pub fn take_dial(&mut self, now: Instant) -> Option<Dial> {
        self.vet_overdue(now);
        while let Some(&(_, key)) = self.reviews.first().filter(|(at, _)| *at <= now) {
            self.review(key, now);
        }
        self.take_direct_dial(now).or_else(|| self.path_dials.pop_front())
    }

    fn take_direct_dial(&mut self, now: Instant) -> Option<Dial> {
        loop {
            let &(_, key) = self.due.first().filter(|(at, _)| *at <= now)?;
            self.schedule(key, None);
            let entry = self.entries.get_mut(&key)?;
            // A change of the addresses has every session dialled again.
            if Displacement::of(key, &self.network, &self.network.addresses()).is_some() {
                entry.session.note_failed_dial();
                continue;
            }
            let is_redial = std::mem::replace(&mut entry.has_dialled, true);
            entry.session.counters.add(Counter::Redials, is_redial.into());
            let transport = self.network.addresses().transport(key.local);
            let obstacle = match transport {
                _ if !self.network.policy().allows(key.remote.ip()) => Decision::NotAllowed,
                None | Some(Transport::Local) => Decision::NoTransport,
                Some(transport) => {
                    let link = LinkKey::direct(key, transport);
                    // A kernel that is asked for a second queue pair gives up the one that it has.
                    // If the peer's own request comes to nothing, its end plans the next dial.
                    if transport == Transport::Rdma
                        && entry.attempts.get(&link) == Some(&Dialler::Peer)
                    {
                        continue;
                    }
                    entry.attempts.insert(link, Dialler::We);
                    if self.gate.has_dial(link) {
                        continue;
                    }
                    return Some(Dial { link, worker: entry.session.waker.worker() });
                }
            };
            self.retry(key, obstacle.into(), false, now);
        }
    }

    /// A dial or an admitted request has come to nothing.
    pub fn failed(&mut self, link: LinkKey, error: LinkError, now: Instant) {
        if self.network.policy().security.is_required() {
            self.abandon_attempt(link, error, now);
        } else {
            self.end_attempt(link, error, now);
        }
    }

    /// The same if it may have been a stranger's request. That must not put off our next dial, so it
    /// counts only if a dial of ours may have given way to it.
    fn abandon_attempt(&mut self, link: LinkKey, error: LinkError, now: Instant) {
        let entry = self.entries.get(&link.session);
        let is_awaited = entry.is_some_and(|entry| entry.attempts.contains_key(&link))
            || self.stale_attempts.contains(&link);
        if is_awaited && !self.gate.has_dial(link) {
            self.end_attempt(link, error, now);
        }
    }

    fn end_attempt(&mut self, link: LinkKey, error: LinkError, now: Instant) {
        let key = link.session;
        self.key_troubles.note(link.path.remote, &error, now);
        self.stale_attempts.remove(&link);
        let is_fallback = self.is_fallback(link);
        let Some(entry) = self.entries.get_mut(&key) else { return };
        entry.attempts.remove(&link);
        let is_last_hope = !is_fallback || !entry.is_dialling() && entry.dial_at.is_none();
        let is_linkless = entry.links.is_empty();
        self.note_end(link, None, &error, now);
        if link.call.is_none() && is_linkless && is_last_hope {
            // A kernel refuses a request that crosses its own.
            if !matches!(&error, LinkError::Transport(fault) if fault.kind() == FaultKind::Peer) {
                self.expect_transport(key, Transport::Tcp);
            }
            self.retry(key, error, false, now);
        } else if link.call.is_none() && (is_linkless || self.peer(key).is_some()) {
            self.handshakes.remove(&key);
        }
        self.review(key, now);
    }

    /// An established link is dead, or must go.
    pub fn lost(&mut self, key: SessionKey, id: LinkId, reason: LinkError, now: Instant) {
        self.turn_away(id, reason.clone(), now);
        self.detach(key, id, reason);
    }

    /// Has a session's worker give up one of its links.
    fn detach(&mut self, key: SessionKey, id: LinkId, reason: LinkError) {
        if let Some(Entry { session, links, standbys, .. }) = self.entries.get_mut(&key) {
            links.iter_mut().chain(standbys).for_each(|link| link.is_leaving |= link.id == id);
            let detach = CommandKind::Detach { slot: session.slot, id, reason };
            self.runtime.command(session.waker.worker(), Command(detach));
        }
    }

    /// A peer that was admitted on TCP seems to have no link.
    pub fn knocked(&mut self, key: SessionKey, now: Instant) {
        let link = LinkKey::direct(key, Transport::Tcp);
        let is_fallback = self.is_fallback(link);
        self.handshakes.remove(&key);
        self.stale_attempts.remove(&link);
        let Some(entry) = self.entries.get_mut(&key) else { return };
        entry.attempts.retain(|&attempt, dialler| (attempt, *dialler) != (link, Dialler::Peer));
        if !entry.links.is_empty() {
            // Any frame will do as a test: a peer that has lost the link answers it with a reset.
            entry.session.send_map();
            // Or it is the address's new owner, which cannot dial us.
            if entry.links.iter().all(|it| !it.key.is_home())
                && entry.attempts.insert(link, Dialler::We).is_none()
            {
                self.path_dials.push_back(Dial { link, worker: entry.session.waker.worker() });
            }
        } else if let Some(paths) = entry.paths.as_mut().filter(|_| is_fallback) {
            paths.health_of(link.path, now).direct.not_before = None;
            self.expect_transport(key, Transport::Tcp);
            self.review(key, now);
        } else {
            self.schedule(key, Some(now));
        }
    }

    /// What is at the other end of the session's link, if it has one on which the peer has spoken.
    pub fn peer(&self, key: SessionKey) -> Option<Peer> {
        self.entries.get(&key)?.greeted_link()?.peer
    }

    /// Whether it has any, if only a standby.
    pub(super) fn has_link(&self, key: SessionKey) -> bool {
        self.entries.get(&key).is_some_and(|entry| entry.all_links().next().is_some())
    }

    /// Drops and redials the links of the sessions that are meant, and returns how many those are.
    pub fn reset(&mut self, is_meant: impl Fn(SessionKey) -> bool + Copy, now: Instant) -> usize {
        self.redial(now, is_meant, |_, _| Some(Decision::Reset));
        self.entries.keys().filter(|&&key| is_meant(key)).count()
    }

    pub(super) fn session_opened(&mut self, session: Arc<Session>, now: Instant) {
        let key = session.key;
        if !self.entries.contains_key(&key) && !session.is_erased() {
            self.entry_for(session, now);
            self.schedule(key, Some(now));
            self.review_siblings(key, now);
        }
    }

    /// Ends the links that the security settings no longer allow, or could better.
    pub(super) fn review_security(&mut self, before: &Security, now: Instant) {
        let security = &self.network.policy().security;
        if security == before {
            return;
        }
        self.withdraw_terms(now);
        self.key_troubles = KeyTroubles::default();
        let objection = |_: &Self, link: &Attached| {
            let is_rdsd = link.peer != Some(Peer::Kernel);
            security.objection(before, (link.key.path.transport, link.proof), is_rdsd)
        };
        self.redial(now, |_| true, objection);
    }

    /// The addresses, the drains or the policy have changed.
    pub(super) fn review_links(&mut self, now: Instant) {
        self.review_gate(now);
        self.redial(now, |_| true, |peers, link| peers.objection(link.key));
        // A shared link can outlast a change of its address's transport.
        for key in self.entries.keys().copied().filter(|key| key.tos == 0).collect::<Vec<_>>() {
            let entry = &self.entries[&key];
            let was_shared =
                entry.paths.is_some() && entry.last_link.is_some_and(|it| it.is_shared());
            self.set_shared(key, was_shared, now);
        }
    }

    /// Forgets the sessions that have long had no link and nothing to send.
    pub(super) fn reap_idle(&mut self, now: Instant) {
        let (policy, mut idle) = (self.network.policy(), Vec::new());
        for (&key, entry) in &mut self.entries {
            entry.clash.take_if(|(_, at)| now >= *at + CLASH_SHOWN_FOR);
            if entry.all_links().next().is_some() {
                continue;
            }
            if entry.session.has_messages() {
                entry.wanted_at = now;
            }
            let idle_for = now.saturating_duration_since(entry.wanted_at);
            let is_crowded = self.sessions.is_full(entry.session.opener);
            if idle_for >= policy.timeouts.idle_session
                || idle_for >= CROWDED_IDLE_TIME && is_crowded
            {
                idle.push(key);
            }
        }
        self.reap(&idle, now);
    }

    fn events(&self) -> &dyn EventLog {
        &*self.runtime
    }

    fn entry_for(&mut self, session: Arc<Session>, now: Instant) -> &mut Entry {
        self.entries.entry(session.key).or_insert_with(|| Entry::new(session, now))
    }

    fn schedule(&mut self, key: SessionKey, at: Option<Instant>) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        if let Some(old) = std::mem::replace(&mut entry.dial_at, at) {
            self.due.remove(&(old, key));
        }
        self.due.extend(at.map(|at| (at, key)));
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
        if !was_up {
            entry.session.note_failed_dial();
        }
        // Something that connected and never spoke RDS is no peer, and is not called back.
        // But a session may also have been opened to try TCP for another ToS.
        let has_other_hope = || {
            entry.all_links().next().is_some()
                || !entry.attempts.is_empty()
                || self.sessions.siblings(key).iter().any(|it| it.has_messages())
        };
        let is_stranger = entry.session.opener.is_none()
            && entry.session.is_unanswered()
            && !(entry.paths.is_some() && has_other_hope());
        let failures = entry.failures;
        entry.failures = failures.saturating_add(1);
        self.schedule(key, Some(now + self.pause_after(failures)));
        if is_stranger {
            self.reap(&[key], now);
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
        objection: impl Fn(&Self, &Attached) -> Option<Decision>,
    ) {
        for key in self.entries.keys().copied().filter(|&key| affected(key)).collect::<Vec<_>>() {
            let entry = &self.entries[&key];
            let doomed = entry.all_links().filter_map(|it| Some((it.id, objection(self, it)?)));
            let (doomed, is_linkless) = (doomed.collect::<Vec<_>>(), entry.links.is_empty());
            doomed.into_iter().for_each(|(id, decision)| self.detach(key, id, decision.into()));
            if is_linkless {
                self.schedule(key, Some(now));
            }
            // What has changed may have mended a path.
            let healths =
                self.paths_mut(key).into_iter().flat_map(|paths| paths.health.values_mut());
            healths.for_each(|health| health.call.not_before = None);
            self.review(key, now);
        }
    }

    /// Forgets these sessions, unless a socket has a message in them or watches their peer.
    fn reap(&mut self, keys: &[SessionKey], now: Instant) {
        let mut gone = BTreeSet::new();
        for &key in keys {
            let entry = self.entries.get(&key).filter(|_| !self.router.is_watched(key));
            let Some(Entry { session, .. }) = entry else { continue };
            let slot = session.slot;
            let unmark = || self.backpressure.change(|it| it.forget_parked(key.remote, slot));
            if self.sessions.reap(session, unmark) {
                self.schedule(key, None);
                self.forget_paths(key);
                let attempts =
                    self.entries.remove(&key).into_iter().flat_map(|it| it.attempts.into_keys());
                self.stale_attempts.extend(attempts);
                self.handshakes.remove(&key);
                self.set_shared(key, false, now);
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

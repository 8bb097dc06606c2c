//! Keeps a standby link on each of a session's paths, and says which is to carry it.
//!
//! The end with the lower incarnation *leads*: it dials the standbys and makes every move that no
//! failure forces. The other dials only while it has no link.

use std::collections::BTreeMap;
use std::time::Instant;

use rds_proto::counters::Counter;
use rds_proto::wire::{PathAddress, PathCall, path_flag};
use rds_proto::{Host, Transport};
use rdsd_base::{Decision, FaultKind, LinkError, LinkId, LinkKey, Path, Policy, Timeouts, Topic};
use rdsd_store::SessionKey;
use rdsd_store::layout::PeerPaths;

use super::entry::{Attached, Entry};
use super::health::Health;
use super::pairing::{self, Candidate};
use super::{Peers, WORKING_LINK_AGE};
use crate::Command;
use crate::runtime::{CommandKind, Plan, Switch};

/// So many calls may be refused before status blames their path.
const FORGIVEN_REFUSALS: u32 = 3;

/// Where several paths are best: the one that a session has been allotted.
#[derive(Clone, Copy)]
struct Favourite {
    path: Path,
    /// The address that stands for its local one in `paths`.
    rail: Host,
}

/// What is known of one session's paths.
#[derive(Default)]
pub(super) struct Paths {
    /// What we list for the peer.
    pub own: Vec<PathAddress>,
    /// What the peer has listed in this session.
    pub told: Option<PeerPaths>,
    /// The call for a standby, if the peer's list is known from this session or another ToS.
    pub call: Option<PathCall>,
    /// Best first.
    pub candidates: Vec<Candidate>,
    pub health: BTreeMap<Path, Health>,
    favourite: Option<Favourite>,
    /// Since when the peer has not spoken on any link.
    pub unlinked_since: Option<Instant>,
    /// The transport that the peer has seemed to have since then.
    pub expected_transport: Option<Transport>,
    pub review_at: Option<Instant>,
    /// What the worker was last told.
    plan: Plan,
}

impl Paths {
    pub fn leads(&self) -> bool {
        self.call.is_some_and(|PathCall { incarnations: [own, peers], .. }| own < peers)
    }

    pub fn candidate(&self, path: Path) -> Option<&Candidate> {
        self.candidates.iter().find(|candidate| candidate.path == path)
    }

    pub fn health_of(&mut self, path: Path, now: Instant) -> &mut Health {
        self.health.entry(path).or_insert_with(|| Health::new(now))
    }

    /// Lower is better.
    fn rank(&self, path: Path) -> impl Ord + use<> {
        let standing = self.candidate(path).map(|it| it.standing);
        (standing.is_none(), standing, self.favourite.is_none_or(|it| it.path != path))
    }
}

impl Entry {
    /// Why a path cannot be used just now, or a link that was made on it at some time.
    pub(super) fn obstacle(
        &self,
        path: Path,
        made_at: Option<Instant>,
        policy: &Policy,
    ) -> Option<Decision> {
        let paths = self.paths.as_ref()?;
        let (candidate, health) = (paths.candidate(path)?, paths.health.get(&path)?);
        // News of a repair cannot cross a dead link, so the peer's word yields to any sign of one.
        let is_believed = match made_at {
            Some(made_at) => Some(made_at) <= health.peers_outage_since,
            None => !self.links.is_empty() && health.mended_at.is_none(),
        };
        let barred = (!policy.allows(path.remote.ip())).then_some(Decision::NotAllowed);
        barred.or(candidate.own_outage).or(candidate.peers_outage.filter(|_| is_believed))
    }

    /// Why a link that began as a standby has no place any more.
    fn objection_to_call(&self, link: &LinkKey, policy: &Policy) -> Option<Decision> {
        let is_shared = link.call?.is_shared;
        let Some(paths) = &self.paths else { return Some(Decision::PathRemoved) };
        let (call, is_own) = (paths.call, |it: &PathAddress| it.host == link.path.local);
        if !policy.allows(link.path.remote.ip()) {
            Some(Decision::NoLongerAllowed)
        } else if call.is_some_and(|it| Some(it.incarnations[1]) != link.peer_incarnation()) {
            Some(Decision::PeerChanged)
        } else {
            let is_outdated =
                self.greeted_link().is_some() && call.is_none_or(|it| it.is_shared != is_shared);
            (is_outdated || !paths.own.iter().any(is_own)).then_some(Decision::PathRemoved)
        }
    }

    /// The links to give up, in that order, and when a duplicate will next have had its time.
    fn unwanted_links(
        &self,
        policy: &Policy,
        now: Instant,
    ) -> (Vec<(LinkId, Decision)>, Option<Instant>) {
        let obstacle = |link: &Attached| self.obstacle(link.key.path, Some(link.made_at), policy);
        let is_clear = |link: &Attached| obstacle(link).is_none();
        let has_way_out = self.standbys.iter().any(|standby| standby.works() && is_clear(standby));
        let (mut unwanted, mut next) = (Vec::new(), None);
        for (index, link) in self.all_links().enumerate().filter(|(_, link)| !link.is_leaving) {
            let is_standby = index < self.standbys.len();
            let obstacle = obstacle(link).filter(|_| is_standby || has_way_out);
            let mut reason = self.objection_to_call(&link.key, policy).or(obstacle);
            // A peer that calls on a path in use may have lost that link. It has time to show so.
            if is_standby && self.is_surplus(index) {
                let at = link.works_since.map(|since| since + 2 * policy.timeouts.path);
                reason = reason.or(at.filter(|&at| at <= now).map(|_| Decision::Redundant));
                next = next.into_iter().chain(at.filter(|&at| at > now)).min();
            }
            unwanted.extend(reason.map(|reason| (link.id, reason)));
        }
        (unwanted, next)
    }

    /// Whether the leader has no use for the standby at `index`.
    fn is_surplus(&self, index: usize) -> bool {
        let (Some(paths), Some(present)) = (&self.paths, self.greeted_link()) else { return false };
        let (path, newer) = (self.standbys[index].key.path, &self.standbys[index + 1..]);
        let is_served = |other: &Attached| other.works() && other.key.path == path;
        paths.leads()
            && (paths.candidate(path).is_none()
                || is_served(present)
                || newer.iter().any(is_served))
    }

    fn plan(&self, paths: &Paths, timeouts: Timeouts, now: Instant) -> Plan {
        let mut ranked: Vec<_> = self.standbys.iter().filter(|it| !it.is_leaving).collect();
        let place = |path| paths.candidates.iter().position(|it| it.path == path);
        ranked.sort_by_key(|standby| (paths.rank(standby.key.path), place(standby.key.path)));
        let is_drained = |path| paths.candidate(path).is_some_and(|it| it.standing.is_drained);
        let switch = self.greeted_link().filter(|_| paths.leads()).and_then(|present| {
            let from = present.key.path;
            let better = ranked.iter().filter(|it| paths.rank(it.key.path) < paths.rank(from));
            let switches = better.filter_map(|standby| {
                let (to, since) = (standby.key.path, standby.works_since?);
                // The operator is waiting, so the best that works will do.
                let not_before = match is_drained(from) && !is_drained(to) {
                    true => since,
                    false => paths.health.get(&to)?.trusted_at(timeouts.failback)?,
                };
                Some(Switch { from: present.id, to: standby.id, not_before })
            });
            switches.min_by_key(|switch| switch.not_before.max(now))
        });
        Plan { leads: paths.leads(), ranking: ranked.iter().map(|it| it.id).collect(), switch }
    }
}

impl Peers {
    /// Brings a session's links into line with all that is known. Call it after any change.
    pub(super) fn review(&mut self, key: SessionKey, now: Instant) {
        let is_on = self.network.addresses().has_paths();
        let Some(entry) = self.entries.get_mut(&key).filter(|it| is_on || it.paths.is_some())
        else {
            return;
        };
        if entry.paths.is_none() {
            entry.paths =
                Some(Box::new(Paths { told: entry.session.peer_paths(), ..Paths::default() }));
        }
        self.find_candidates(key, now);
        if !is_on {
            self.forget_paths(key);
        }
        let policy = self.network.policy();
        let (unwanted, prune_at) = self.entries[&key].unwanted_links(&policy, now);
        unwanted.into_iter().for_each(|(id, reason)| self.lost(key, id, reason.into()));
        if is_on {
            self.update_health(key, &policy, now);
            self.allot_favourite(key);
            self.send_plan(key, policy.timeouts, now);
            let dial_at = self.dial_paths(key, &policy, now);
            self.schedule_review(key, prune_at.into_iter().chain(dial_at).min());
        }
    }

    /// The same for the sessions of every ToS between two addresses, which share what they know.
    pub(super) fn review_siblings(&mut self, key: SessionKey, now: Instant) {
        for key in self.entries.range(key.siblings()).map(|(&key, _)| key).collect::<Vec<_>>() {
            self.review(key, now);
        }
    }

    /// The session's peer may have changed, or listed other addresses.
    pub(in crate::conductor) fn read_peer_paths(&mut self, key: SessionKey, now: Instant) {
        if let Some(entry) = self.entries.get_mut(&key) {
            let told = entry.session.peer_paths();
            entry.paths.iter_mut().for_each(|paths| paths.told.clone_from(&told));
            self.review_siblings(key, now);
        }
    }

    /// What the peer has listed. A session goes by those of the other types of service until it has
    /// a list of its own, or a direct link shows who has the address.
    pub(super) fn peer_paths(&self, key: SessionKey) -> Option<&PeerPaths> {
        fn told(entry: &Entry) -> Option<&PeerPaths> {
            entry.paths.as_ref()?.told.as_ref()
        }
        match self.entries.get(&key) {
            Some(entry) if told(entry).is_some() => told(entry),
            Some(entry) if entry.last_link.is_some_and(|link| link.call.is_none()) => None,
            _ => self.entries.range(key.siblings()).find_map(|(_, entry)| told(entry)),
        }
    }

    fn find_candidates(&mut self, key: SessionKey, now: Instant) {
        let own = self.network.addresses().path_list(key.local, &self.drained);
        let peer = self.peer_paths(key).filter(|it| !it.addresses.is_empty() && !own.is_empty());
        let call = peer.map(|peer| PathCall {
            addresses: [key.local, key.remote],
            incarnations: [self.incarnation, peer.incarnation],
            tos: key.tos,
            is_shared: !(own[0].has(path_flag::RDMA) && peer.addresses[0].has(path_flag::RDMA)),
        });
        let has_own_links = call.is_some_and(|call| !call.is_shared || key.tos == 0);
        let peer = peer.filter(|_| has_own_links);
        let mut candidates = peer.map_or(Vec::new(), |it| pairing::candidates(&own, &it.addresses));
        let addresses = self.network.addresses();
        candidates.retain(|it| it.path.remote == key.remote || !addresses.is_here(it.path.remote));
        let Some(Entry { paths: Some(paths), session, .. }) = self.entries.get_mut(&key) else {
            return;
        };
        if paths.own != own {
            session.set_paths(own.clone());
        }
        for candidate in &candidates {
            paths.health_of(candidate.path, now).note_outages(candidate, now);
        }
        (paths.own, paths.call, paths.candidates) = (own, call, candidates);
    }

    fn update_health(&mut self, key: SessionKey, policy: &Policy, now: Instant) {
        let entry = &self.entries[&key];
        let candidates = entry.paths.iter().flat_map(|paths| &paths.candidates).map(|it| it.path);
        let mut known: Vec<_> = candidates.chain(entry.all_links().map(|it| it.key.path)).collect();
        known.extend(entry.attempts.keys().map(|attempt| attempt.path));
        for &path in &known {
            let entry = &self.entries[&key];
            let works = entry.all_links().any(|link| link.key.path == path && link.works());
            if let Some(obstacle) = entry.obstacle(path, None, policy).filter(|_| !works) {
                self.note_failure(key, path, obstacle.into(), now);
            } else if let Some(paths) = self.paths_mut(key)
                && paths.health_of(path, now).note_link(works, now)
                && paths.candidate(path).is_some()
            {
                self.events().note(Topic::Link, key, format_args!("path {path} works again"));
            }
        }
        let is_linked = self.entries[&key].greeted_link().is_some();
        if let Some(paths) = self.paths_mut(key) {
            paths.health.retain(|path, _| path.is_home_of(key) || known.contains(path));
            paths.unlinked_since = (!is_linked).then(|| paths.unlinked_since.unwrap_or(now));
            paths.expected_transport.take_if(|_| is_linked);
        }
    }

    /// There has been a sign of which transport the peer has. One of RDMA outweighs the others.
    pub(super) fn expect_transport(&mut self, key: SessionKey, transport: Transport) {
        if let Some(paths) = self.paths_mut(key)
            && paths.expected_transport != Some(Transport::Rdma)
        {
            paths.expected_transport = Some(transport);
        }
    }

    pub(super) fn paths_mut(&mut self, key: SessionKey) -> Option<&mut Paths> {
        self.entries.get_mut(&key)?.paths.as_deref_mut()
    }

    /// A path has failed, or could not be connected.
    fn note_failure(&mut self, key: SessionKey, path: Path, reason: LinkError, now: Instant) {
        let (failback, millis) =
            (self.network.policy().timeouts.failback, self.runtime.unix_micros() / 1000);
        let Some(entry) = self.entries.get_mut(&key) else { return };
        let Some(paths) = &mut entry.paths else { return };
        let is_real = paths.candidate(path).is_some();
        let health = paths.health_of(path, now);
        let is_old_news = health.is_unreachable
            && health
                .last_failure
                .as_ref()
                .is_some_and(|(last, _)| last.to_string() == reason.to_string());
        // A follower leaves a path only if it has failed.
        let is_fault =
            reason.is_paths_fault() || matches!(reason, LinkError::Decision(Decision::PeerMoved));
        let has_failed = is_fault && health.note_fault(failback, now);
        health.note_link(false, now);
        health.is_unreachable = true;
        if !is_old_news {
            health.last_failure = Some((reason.clone(), millis));
        }
        if has_failed && is_real {
            entry.session.counters.add(Counter::PathFailures, 1);
            self.events().warn(Topic::Link, key, format_args!("path {path} has failed: {reason}"));
        }
    }

    /// A link has ended, or could not be made. It may have worked since some time.
    pub(super) fn note_end(
        &mut self,
        link: LinkKey,
        works_since: Option<Instant>,
        reason: &LinkError,
        now: Instant,
    ) {
        let LinkKey { session: key, path, call } = link;
        let Some(entry @ Entry { paths: Some(paths), .. }) = self.entries.get(&key) else { return };
        let refusals = paths.health.get(&path).map_or(0, |health| health.call.failures);
        let is_failure = match reason {
            _ if entry.all_links().any(|other| other.key.path == path && other.works()) => false,
            LinkError::Decision(Decision::PeerMoved) => paths.leads(),
            LinkError::Violation(_) => true,
            // While there is a link, a direct dial only looks for another daemon at the address.
            _ if works_since.is_none() && call.is_none() && paths.call.is_some() => false,
            // The first calls may come before the peer has read our list.
            LinkError::Transport(fault) if works_since.is_none() => {
                fault.kind() != FaultKind::Peer || call.is_none() || refusals >= FORGIVEN_REFUSALS
            }
            _ => reason.is_paths_fault(),
        };
        if is_failure {
            self.note_failure(key, path, reason.clone(), now);
        }
        let has_lasted = works_since.is_some_and(|since| now - since >= WORKING_LINK_AGE);
        let Some(health) = self.paths_mut(key).map(|paths| paths.health_of(path, now)) else {
            return;
        };
        let before = if call.is_some() { health.call } else { health.direct };
        let failures = if has_lasted { 0 } else { before.failures };
        let not_before = Some(now + self.pause_after(failures));
        if let Some(health) = self.paths_mut(key).map(|paths| paths.health_of(path, now)) {
            let retry = if call.is_some() { &mut health.call } else { &mut health.direct };
            (retry.not_before, retry.failures) = (not_before, failures.saturating_add(1));
        }
    }

    /// Where several paths are best, gives the session the one whose rail has the fewest.
    fn allot_favourite(&mut self, key: SessionKey) {
        let Some(paths) = &self.entries[&key].paths else { return };
        let best = paths.candidates.first().filter(|_| paths.leads()).map(|it| it.standing);
        let equals = paths.candidates.iter().filter(|it| Some(it.standing) == best);
        let equals: Vec<_> = equals.map(|candidate| candidate.path).collect();
        if equals.len() < 2 {
            self.set_favourite(key, None);
        } else if paths.favourite.is_none_or(|it| !equals.contains(&it.path)) {
            let rail_of = |host| self.network.addresses().outlets.get(&host)?.listed_as;
            let choices = equals
                .into_iter()
                .map(|path| Favourite { path, rail: rail_of(path.local).unwrap_or(path.local) });
            // Each leader counts only its own sessions, so they must not all start alike.
            let load =
                |it: &Favourite| (self.allotted.get(&it.rail).copied(), self.runtime.random());
            self.set_favourite(key, choices.min_by_key(load));
        }
    }

    fn set_favourite(&mut self, key: SessionKey, favourite: Option<Favourite>) {
        let Some(paths) = self.paths_mut(key) else { return };
        if let Some(old) = std::mem::replace(&mut paths.favourite, favourite) {
            self.allotted.entry(old.rail).and_modify(|count| *count -= 1);
            self.allotted.retain(|_, count| *count > 0);
        }
        if let Some(new) = favourite {
            *self.allotted.entry(new.rail).or_default() += 1;
        }
    }

    fn send_plan(&mut self, key: SessionKey, timeouts: Timeouts, now: Instant) {
        let entry = &self.entries[&key];
        let Some(plan) = entry.paths.as_ref().map(|paths| entry.plan(paths, timeouts, now)) else {
            return;
        };
        let (slot, worker) = (entry.session.slot, entry.session.waker.worker());
        if let Some(paths) = self.paths_mut(key).filter(|paths| paths.plan != plan) {
            paths.plan.clone_from(&plan);
            self.runtime.command(worker, Command(CommandKind::Follow { slot, plan }));
        }
    }

    fn schedule_review(&mut self, key: SessionKey, at: Option<Instant>) {
        let Some(paths) = self.paths_mut(key) else { return };
        if let Some(old) = std::mem::replace(&mut paths.review_at, at) {
            self.reviews.remove(&(old, key));
        }
        self.reviews.extend(at.map(|at| (at, key)));
    }

    /// The session has ended, or paths are off.
    pub(super) fn forget_paths(&mut self, key: SessionKey) {
        self.set_favourite(key, None);
        self.schedule_review(key, None);
        self.entries.entry(key).and_modify(|entry| entry.paths = None);
    }
}

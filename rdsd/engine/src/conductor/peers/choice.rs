//! Which of a session's links are to go, and which is to carry it.

use std::time::Instant;

use rds_proto::Host;
use rds_proto::wire::{PathAddress, PathCall};
use rdsd_base::{Decision, LinkId, LinkKey, Path, Policy, Timeouts};
use rdsd_store::SessionKey;

use super::Peers;
use super::entry::{Attached, Entry};
use super::paths::Paths;
use crate::Command;
use crate::runtime::{CommandKind, Plan, Switch};

/// Where several paths are best: the one that a session has been allotted.
#[derive(Clone, Copy)]
pub(super) struct Favourite {
    path: Path,
    /// The address that stands for its local one in `paths`.
    rail: Host,
}

impl Paths {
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
            // A list from an earlier link may be what is out of date.
            let disagrees = |it: PathCall| paths.is_told_afresh && it.is_shared != is_shared;
            let is_outdated = self.greeted_link().is_some() && call.is_none_or(disagrees);
            (is_outdated || !paths.own.iter().any(is_own)).then_some(Decision::PathRemoved)
        }
    }

    /// The links to give up, in that order, and when a duplicate will next have had its time.
    pub(super) fn unwanted_links(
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
    /// Where several paths are best, gives the session the one whose rail has the fewest.
    pub(super) fn allot_favourite(&mut self, key: SessionKey) {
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

    pub(super) fn set_favourite(&mut self, key: SessionKey, favourite: Option<Favourite>) {
        let Some(paths) = self.paths_mut(key) else { return };
        if let Some(old) = std::mem::replace(&mut paths.favourite, favourite) {
            self.allotted.entry(old.rail).and_modify(|count| *count -= 1);
            self.allotted.retain(|_, count| *count > 0);
        }
        if let Some(new) = favourite {
            *self.allotted.entry(new.rail).or_default() += 1;
        }
    }

    pub(super) fn send_plan(&mut self, key: SessionKey, timeouts: Timeouts, now: Instant) {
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
}

//! The dials that `paths` and `tcp_fallback` add to the one that every session without a link makes.

use std::time::{Duration, Instant};

use rds_proto::Transport;
use rds_proto::wire::path_flag;
use rdsd_base::{Dialler, LinkKey, Path, Peer, Policy, Timeouts};
use rdsd_store::SessionKey;

use super::entry::{Attached, Entry};
use super::pairing::Candidate;
use super::paths::Paths;
use super::{Dial, Peers};
use crate::conductor::rerouting::Displacement;

/// A call waits this long for what should come first: a direct link, our list of addresses, or the
/// leader's own call.
const HEAD_START: Duration = Duration::from_millis(20);
/// A peer that keeps listing other addresses can have no more than this many dialled at once.
const MAX_ATTEMPTS: usize = 48;

impl Entry {
    /// The standbys that are missing, each with the time from which it may be dialled.
    fn missing_standbys(&self, paths: &Paths, policy: &Policy) -> Vec<(LinkKey, Instant)> {
        let missing = |&Candidate { path, .. }| {
            let (health, mut links) =
                (paths.health.get(&path)?, self.standbys.iter().chain(self.links.first()));
            // The leader may not have heard that our end of the path works again.
            let mended_at = health.mended_at.filter(|_| !paths.leads());
            let is_ours_to_dial = paths.leads() || self.links.is_empty() || mended_at.is_some();
            let is_free = links.all(|link| link.key.path != path)
                && self.obstacle(path, None, policy).is_none();
            let waits_since =
                [Some(health.known_since), paths.unlinked_since, mended_at].into_iter().max()??;
            let link = LinkKey { session: self.session.key, path, call: paths.call };
            (is_ours_to_dial && is_free).then_some((link, waits_since + HEAD_START))
        };
        paths.candidates.iter().filter_map(missing).collect()
    }

    /// When a session without a link may try TCP. To a kernel that costs what is unacknowledged, so
    /// RDMA has all the time that making a link may take.
    pub(super) fn fallback_at(&self, timeouts: Timeouts) -> Option<Instant> {
        let paths = self.paths.as_ref()?;
        let last = (self.session.transport() == Transport::Tcp).then_some(Transport::Tcp);
        let wait = match paths.expected_transport.or(last) {
            _ if self.session.was_with_kernel_on_rdma() => timeouts.connect,
            Some(Transport::Rdma) if paths.candidates.is_empty() => timeouts.connect,
            Some(_) if paths.candidates.is_empty() => Duration::ZERO,
            _ => timeouts.path,
        };
        Some(paths.unlinked_since? + wait)
    }

    /// When to dial the session's own address although it has a link: to find a new owner of that
    /// address while only a path leads to the old one, or to bring a kernel back to RDMA.
    fn second_dial_at(&self, paths: &Paths, home: Path, timeouts: Timeouts) -> Option<Instant> {
        let present = self.greeted_link().filter(|_| self.links.len() == 1)?;
        let (since, health) = (present.works_since?, paths.health.get(&home));
        if present.peer == Some(Peer::Kernel) && present.key.path != home {
            // Most such kernels have no HCA, so there is no hurry.
            let probation = health.map_or(Duration::ZERO, |it| it.probation(timeouts.failback));
            let last = health.and_then(|it| it.direct.not_before).map_or(since, |at| at.max(since));
            return Some(last + probation.max(timeouts.failback));
        }
        let is_at_home = |link: &Attached| link.key.is_home() && link.works();
        let is_up = paths.own.first().is_some_and(|own| !own.has(path_flag::DOWN));
        let vacant_since = health.and_then(|it| it.vacant_since).map_or(since, |at| at.max(since));
        (is_up && !self.all_links().any(is_at_home)).then_some(vacant_since + timeouts.path)
    }
}

impl Peers {
    /// Starts the dials that are due, and says when the next will be.
    pub(super) fn dial_paths(
        &mut self,
        key: SessionKey,
        policy: &Policy,
        now: Instant,
    ) -> Option<Instant> {
        let (transport, falls_back) = {
            let addresses = self.network.addresses();
            if Displacement::of(key, &self.network, &addresses).is_some()
                || !policy.allows(key.remote.ip())
            {
                return None;
            }
            (addresses.networked.get(&key.local)?.0, addresses.falls_back(key.local))
        };
        let entry = &self.entries[&key];
        let (paths, direct) = (entry.paths.as_ref()?, LinkKey::direct(key, transport));
        let mut wanted = entry.missing_standbys(paths, policy);
        let second_at = entry.second_dial_at(paths, direct.path, policy.timeouts);
        wanted.extend(second_at.map(|at| (direct, at)));
        let fallback_at =
            entry.fallback_at(policy.timeouts).filter(|_| falls_back && entry.links.is_empty());
        let mut next = None;
        match fallback_at {
            Some(at) if key.tos == 0 => wanted.push((LinkKey::direct(key, Transport::Tcp), at)),
            // TCP has one link for every ToS. If a limit refuses its session, the next review asks again.
            Some(at)
                if at <= now && (entry.session.has_messages() || self.router.is_watched(key)) =>
            {
                let _ = self.sessions.open(key.with_tos(0), transport, entry.session.opener);
            }
            _ => next = fallback_at.filter(|&at| at > now),
        }

        let worker = entry.session.waker.worker();
        let Entry { attempts, paths: Some(paths), .. } = self.entries.get_mut(&key)? else {
            return None;
        };
        for (link, at) in wanted {
            let health = paths.health.get(&link.path);
            let retry = health.map(|it| if link.call.is_some() { it.call } else { it.direct });
            match Some(at).max(retry.and_then(|it| it.not_before)) {
                _ if attempts.contains_key(&link) || attempts.len() >= MAX_ATTEMPTS => {}
                Some(at) if at > now => next = Some(next.map_or(at, |next| at.min(next))),
                _ => {
                    attempts.insert(link, Dialler::We);
                    self.path_dials.push_back(Dial { link, worker });
                }
            }
        }
        next
    }
}

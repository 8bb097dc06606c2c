//! What is known of a session's paths, and the review that acts on it.
//!
//! The end with the lower incarnation *leads*: it dials the standbys and makes every move that no
//! failure forces. The other dials while it has no link, or on a path that was just mended.

use std::collections::BTreeMap;
use std::time::Instant;

use rds_proto::Transport;
use rds_proto::wire::{PathAddress, PathCall, path_flag};
use rdsd_base::Path;
use rdsd_store::SessionKey;
use rdsd_store::layout::PeerPaths;

use super::Peers;
use super::choice::Favourite;
use super::entry::Entry;
use super::health::Health;
use super::pairing::{self, Candidate};
use crate::runtime::Plan;

/// What is known of one session's paths.
#[derive(Default)]
pub(super) struct Paths {
    /// What we list for the peer.
    pub own: Vec<PathAddress>,
    /// What the peer has listed in this session.
    pub told: Option<PeerPaths>,
    /// Whether it has done so on the present link.
    pub is_told_afresh: bool,
    /// The call for a standby, if the peer's list is known from this session or another ToS.
    pub call: Option<PathCall>,
    /// Best first.
    pub candidates: Vec<Candidate>,
    pub health: BTreeMap<Path, Health>,
    pub favourite: Option<Favourite>,
    /// Since when the peer has not spoken on any link.
    pub unlinked_since: Option<Instant>,
    /// The transport that the peer has seemed to have since then.
    pub expected_transport: Option<Transport>,
    pub review_at: Option<Instant>,
    /// What the worker was last told.
    pub plan: Plan,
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
        unwanted.into_iter().for_each(|(id, reason)| self.detach(key, id, reason.into()));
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

    /// The session's peer has listed its addresses.
    pub(in crate::conductor) fn paths_told(&mut self, key: SessionKey, now: Instant) {
        self.paths_mut(key).into_iter().for_each(|paths| paths.is_told_afresh = true);
        self.read_peer_paths(key, now);
    }

    /// The session's peer, or its list, may have changed.
    pub(super) fn read_peer_paths(&mut self, key: SessionKey, now: Instant) {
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

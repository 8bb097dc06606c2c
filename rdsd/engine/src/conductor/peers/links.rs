//! Follows each link from when it is made, through its worker's reports, until it ends.

use std::sync::Arc;
use std::time::Instant;

use rds_proto::Transport;
use rds_proto::admin::{LinkSecurity, SecurityMode};
use rds_proto::counters::Counter;
use rdsd_base::{
    Admission, Decision, Dialler, Link, LinkError, LinkId, LinkKey, Peer, Proof, Topic,
};
use rdsd_store::SessionKey;

use super::entry::{Attached, Entry};
use super::{DOWN, Peers, WORKING_LINK_AGE};
use crate::Command;
use crate::runtime::CommandKind;
use crate::worker::Spare;

/// How many standbys may come of the same call. One that its caller has long given up can arrive
/// after the next, so the newest is not always the one that lives.
const MAX_TWIN_STANDBYS: usize = 3;

impl Peers {
    /// Takes a link that can send. A direct one replaces any that the session has, unless that leads
    /// to an rdsd and still answers.
    pub fn established(
        &mut self,
        (made, dialler): (LinkKey, Dialler),
        id: LinkId,
        mut link: Box<dyn Link>,
        now: Instant,
    ) {
        if self.network.policy().security.mode != SecurityMode::Off {
            return self.enter_gate((made, dialler), id, link, now);
        }
        // It may have been begun under other settings.
        match link.set_remote_access(true) {
            Ok(()) => self.attach(Spare::new(id, made, link), None, now),
            Err(error) => self.end_attempt(made, error, now),
        }
    }

    /// Gives a link to its session's worker.
    pub(super) fn attach(&mut self, spare: Spare, proof: Option<Proof>, now: Instant) {
        let (id, made, key) = (spare.id, spare.key, spare.key.session);
        // A kernel sends on a new stream at once, and never resends. A stream suits any worker, so
        // one whose session has been reaped meanwhile is taken as the peer's request for another.
        if (made.path.transport, made.call) == (Transport::Tcp, None)
            && self.stale_attempts.contains(&made)
            && self.admit_to_session(made, None, now) != Admission::Refused
        {
            self.stale_attempts.remove(&made);
        }
        let worker = self.entries.get(&key).map(|entry| entry.session.waker.worker());
        let stale = spare.link.worker().filter(|&it| Some(it) != worker).map(|_| Decision::Stale);
        let objection = stale.or_else(|| self.objection_to_new(made, now));
        // A kernel would not send again what the gate has read, so the session takes that first.
        let is_read_first = objection == self.objection(made)
            && (proof, made.call) == (None, None)
            && !spare.frames.0.is_empty();
        if let Some(decision) = objection.filter(|_| !is_read_first) {
            if decision == Decision::RdmaPreferred {
                // The peer may have lost that link, and any frame will show it.
                self.entries.get(&key).inspect(|entry| entry.session.send_map());
            }
            return self.end_attempt(made, decision.into(), now);
        }
        if made.is_shared() {
            let siblings = self.entries.range(key.siblings()).filter(|(other, _)| **other != key);
            siblings.for_each(|(_, entry)| entry.session.publish_expected());
        }
        let Some(entry) = self.entries.get_mut(&key) else { return };
        entry.attempts.remove(&made);
        let attached = Attached {
            id,
            key: made,
            device: spare.link.device().map(str::to_owned),
            made_at: now,
            proof,
            peer: None,
            works_since: None,
            is_leaving: false,
            round_trip: Arc::default(),
        };
        let (session, link) = (Arc::clone(&entry.session), Box::new(spare));
        let worker = session.waker.worker();
        if made.call.is_none() {
            entry.links.push(attached);
            entry.has_dialled = true;
            self.schedule(key, None);
            self.runtime.command(worker, Command(CommandKind::Attach { session, link }));
            objection.into_iter().for_each(|decision| self.detach(key, id, decision.into()));
        } else {
            let twins = entry.standbys.iter().rev().filter(|it| it.key == made && !it.is_leaving);
            let older = twins.map(|it| it.id).nth(MAX_TWIN_STANDBYS - 1);
            if made.call.is_some_and(|call| call.addresses[0] == key.remote) {
                // A follower calls when it has no link, or after a mend, so ours may be dead.
                session.probe();
            }
            let round_trip = Arc::clone(&attached.round_trip);
            entry.standbys.push(attached);
            older.into_iter().for_each(|older| self.detach(key, older, Decision::Replaced.into()));
            self.runtime
                .command(worker, Command(CommandKind::AddStandby { session, link, round_trip }));
        }
        self.review(key, now);
    }

    pub(in crate::conductor) fn standby_ready(
        &mut self,
        key: SessionKey,
        id: LinkId,
        now: Instant,
    ) {
        let standbys = self.entries.get_mut(&key).into_iter().flat_map(|entry| &mut entry.standbys);
        standbys.filter(|link| link.id == id).for_each(|link| link.works_since = Some(now));
        self.review(key, now);
    }

    pub(in crate::conductor) fn promoted(&mut self, key: SessionKey, id: LinkId) {
        if let Some(Entry { links, standbys, .. }) = self.entries.get_mut(&key) {
            links.extend(standbys.extract_if(.., |link| link.id == id));
            self.schedule(key, None);
        }
    }

    /// Says whether the sessions of each ToS between its addresses have begun or ceased to share a link.
    pub(in crate::conductor) fn greeted(
        &mut self,
        key: SessionKey,
        id: LinkId,
        peer: Peer,
        now: Instant,
    ) -> bool {
        let Some(entry) = self.entries.get_mut(&key) else { return false };
        let Some(link) = entry.links.iter_mut().find(|link| link.id == id) else { return false };
        entry.clash.take_if(|(decision, _)| *decision == Decision::AddressTaken);
        (link.peer, link.works_since) = (Some(peer), link.works_since.or(Some(now)));
        let (made, session) = (link.key, Arc::clone(&entry.session));
        let way = link.device.clone().unwrap_or_else(|| made.path.transport.to_string());
        let security = link.proof.map(|proof| format!(", {}", LinkSecurity::from(proof)));
        let last_path = entry.last_link.replace(made).map(|link| link.path);
        // The worker has said so too, but the end of an older link may have been handled since.
        self.sessions.set_linked(&session, true);
        self.handshakes.remove(&key);
        self.key_troubles.forget(made.path.remote);

        let is_fallback = self.is_fallback(made);
        let has_fallen_back =
            is_fallback && last_path.is_none_or(|it| it.transport != Transport::Tcp);
        session.counters.add(Counter::LinksUp, 1);
        session
            .counters
            .add(Counter::PathSwitches, last_path.is_some_and(|it| it != made.path).into());
        session.counters.add(Counter::Fallbacks, has_fallen_back.into());
        let peer = if peer == Peer::Kernel { "a kernel" } else { "rdsd" };
        let by =
            (!made.is_home()).then(|| format!(" from {} to {}", made.path.local, made.path.remote));
        let (by, note) = (by.unwrap_or_default(), if is_fallback { ", as a fallback" } else { "" });
        let security = security.unwrap_or_default();
        let text = format_args!("up over {way}{by}{note}{security}; the peer is {peer}");
        match is_fallback {
            true => self.events().warn(Topic::Link, key, text),
            false => self.events().note(Topic::Link, key, text),
        }

        let has_changed = self.set_shared(key, made.is_shared(), now);
        self.paths_mut(key).into_iter().for_each(|paths| paths.is_told_afresh = false);
        self.read_peer_paths(key, now);
        has_changed
    }

    /// Notes whether a session's link carries every ToS, where the local address would not tell.
    /// Says whether that is a change.
    pub(super) fn set_shared(&mut self, key: SessionKey, is_shared: bool, now: Instant) -> bool {
        let has_rdma = self.network.addresses().transport(key.local) == Some(Transport::Rdma);
        let is_shared = is_shared && has_rdma;
        let has_changed = key.tos == 0 && self.network.set_shared(key, is_shared);
        if has_changed && !is_shared {
            let linkless = self.entries.range(key.siblings()).filter(|(_, it)| it.links.is_empty());
            for key in linkless.map(|(&key, _)| key).collect::<Vec<_>>() {
                self.schedule(key, Some(now));
            }
        }
        has_changed
    }

    pub(in crate::conductor) fn link_ended(
        &mut self,
        key: SessionKey,
        id: LinkId,
        reason: LinkError,
        now: Instant,
    ) {
        let Some(Entry { links, standbys, .. }) = self.entries.get_mut(&key) else { return };
        let is_it = |link: &mut Attached| link.id == id;
        let (link, standby) =
            (links.extract_if(.., is_it).next(), standbys.extract_if(.., is_it).next());
        if let Some(ended) = link.as_ref().or(standby.as_ref()) {
            self.key_troubles.note(ended.key.path.remote, &reason, now);
            self.note_end(ended.key, ended.works_since, &reason, now);
        }
        match (link, standby) {
            (Some(link), _) => self.carrier_ended(&link, reason, now),
            (_, Some(standby)) => {
                if let LinkError::Violation(violation) = reason {
                    self.violation(standby.key.path.remote, violation);
                }
            }
            _ => {}
        }
        self.review(key, now);
    }

    /// A link has ended that carried its session, or contended for that.
    fn carrier_ended(&mut self, link: &Attached, reason: LinkError, now: Instant) {
        let (key, was_up) = (link.key.session, link.peer.is_some());
        let Some(entry) = self.entries.get_mut(&key) else { return };
        let decision =
            if let LinkError::Decision(decision) = reason { Some(decision) } else { None };
        let follows = entry.paths.as_ref().is_some_and(|paths| !paths.leads());
        let is_planned = match decision {
            Some(Decision::Moved | Decision::Redundant | Decision::RdmaPreferred) => true,
            Some(Decision::PeerMoved) => follows,
            // The leader's close can overtake its hello on the standby that has taken over.
            None if was_up => {
                follows
                    && reason.may_be_peers_close()
                    && entry.links.iter().any(|next| next.key.call.is_some())
            }
            // Both ends of a second way between two daemons wait for the other to speak.
            None => {
                !matches!(reason, LinkError::Violation(_))
                    && entry.greeted_link().is_some_and(|it| it.key != link.key)
            }
            _ => false,
        };
        if let Some(clash @ (Decision::Rival | Decision::AddressTaken)) = decision {
            entry.session.counters.add(Counter::LinksRefused, 1);
            entry.clash = Some((clash, now));
        } else if !is_planned && (was_up || entry.greeted_link().is_none()) {
            entry.session.counters.add(Counter::LinkErrors, 1);
        }
        if let Some(since) = link.works_since.filter(|_| was_up) {
            self.sessions.set_linked(&entry.session, entry.greeted_link().is_some());
            entry.wanted_at = now;
            if now - since >= WORKING_LINK_AGE && !matches!(reason, LinkError::Violation(_)) {
                entry.failures = 0;
            }
        }
        if entry.links.is_empty() {
            return self.retry(key, reason, was_up, now);
        }
        if !is_planned && decision != Some(Decision::Replaced) {
            self.tell(key, reason, if was_up { DOWN } else { "no second link" });
        }
        if self.peer(key).is_some() {
            self.handshakes.remove(&key);
        }
    }
}

//! How the connecting of one session stands.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use rds_proto::Transport;
use rdsd_base::{Decision, Dialler, LinkError, LinkId, LinkKey, Peer, Proof};
use rdsd_session::Session;

use super::paths::Paths;
use crate::runtime::RoundTrip;

/// A link that a worker has been given.
pub(super) struct Attached {
    pub id: LinkId,
    pub key: LinkKey,
    pub device: Option<String>,
    pub made_at: Instant,
    pub proof: Option<Proof>,
    /// What the peer is, once it has spoken for the session there.
    pub peer: Option<Peer>,
    /// When it first did so, or answered a probe.
    pub works_since: Option<Instant>,
    /// Whether the worker has been told to give it up.
    pub is_leaving: bool,
    /// While it is a standby.
    pub round_trip: Arc<RoundTrip>,
}

impl Attached {
    pub fn works(&self) -> bool {
        self.works_since.is_some() && !self.is_leaving
    }
}

pub(super) struct Entry {
    pub session: Arc<Session>,
    /// Oldest first. There are several only until the worker has chosen between them.
    pub links: Vec<Attached>,
    pub standbys: Vec<Attached>,
    /// The links that are being made.
    pub attempts: BTreeMap<LinkKey, Dialler>,
    pub has_dialled: bool,
    pub dial_at: Option<Instant>,
    /// How many attempts have failed since the last link that worked.
    pub failures: u32,
    pub last_error: Option<LinkError>,
    /// When it last had a working link or a message to send.
    pub wanted_at: Instant,
    /// Which end last refused the other for having a third daemon's address, and when.
    pub clash: Option<(Decision, Instant)>,
    /// The last link on which the peer spoke.
    pub last_link: Option<LinkKey>,
    /// None while `paths` and `tcp_fallback` are off.
    pub paths: Option<Box<Paths>>,
}

impl Entry {
    pub fn new(session: Arc<Session>, now: Instant) -> Self {
        Self {
            session,
            links: Vec::new(),
            standbys: Vec::new(),
            attempts: BTreeMap::new(),
            has_dialled: false,
            dial_at: None,
            failures: 0,
            last_error: None,
            wanted_at: now,
            clash: None,
            last_link: None,
            paths: None,
        }
    }

    pub fn greeted_link(&self) -> Option<&Attached> {
        self.links.iter().find(|link| link.peer.is_some())
    }

    /// In the order in which to give them up, so that none takes over from one that follows it.
    pub fn all_links(&self) -> impl Iterator<Item = &Attached> {
        self.standbys.iter().chain(self.links.iter().rev())
    }

    /// Whether a direct link is being dialled.
    pub fn is_dialling(&self) -> bool {
        self.attempts.iter().any(|(key, dialler)| key.call.is_none() && *dialler == Dialler::We)
    }

    /// Whether it has an RDMA link between its own addresses, other than a standby.
    pub fn is_on_own_rdma(&self) -> bool {
        let is_it =
            |link: &Attached| link.key.is_home() && link.key.path.transport == Transport::Rdma;
        self.links.iter().any(is_it)
    }
}

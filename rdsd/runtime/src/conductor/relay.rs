//! The conductor, as the connectors see it.

use std::time::Instant;

use rds_proto::Host;
use rds_proto::wire::Violation;
use rdsd_base::{Admission, Dialler, Link, LinkError, LinkId, LinkKey, Peer};
use rdsd_engine::Peers;
use rdsd_store::{SessionKey, WorkerId};
use rdsd_transport::{Notifier, NotifierId};

use crate::post::{Mail, Post};

/// Passes what a connector says on to the engine, with the time, or to a worker.
pub(super) struct Relay<'a> {
    pub peers: &'a mut Peers,
    pub post: &'a Post,
}

impl rdsd_transport::Conductor for Relay<'_> {
    fn admit(&mut self, key: LinkKey) -> Admission {
        self.peers.admit(key, Instant::now())
    }

    fn established(&mut self, made: (LinkKey, Dialler), id: LinkId, link: Box<dyn Link>) {
        self.peers.established(made, id, link, Instant::now());
    }

    fn failed(&mut self, key: LinkKey, error: LinkError) {
        self.peers.failed(key, error, Instant::now());
    }

    fn lost(&mut self, key: SessionKey, id: LinkId, error: LinkError) {
        self.peers.lost(key, id, error, Instant::now());
    }

    fn peer(&self, key: SessionKey) -> Option<Peer> {
        self.peers.peer(key)
    }

    fn knocked(&mut self, key: SessionKey) {
        self.peers.knocked(key, Instant::now());
    }

    fn violation(&mut self, remote: Host, violation: Violation) {
        self.peers.violation(remote, violation);
    }

    fn add_notifier(&mut self, worker: WorkerId, id: NotifierId, notifier: Box<dyn Notifier>) {
        self.post.send(worker, Mail::AddNotifier(id, notifier));
    }

    fn remove_notifier(&mut self, worker: WorkerId, id: NotifierId) {
        self.post.send(worker, Mail::RemoveNotifier(id));
    }
}

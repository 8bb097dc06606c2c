//! What the conductor and all workers share.
//!
//! Locks are taken in this order, and for a batch, never for a message: a socket's sender, a
//! session, a socket's receiver, the offers, then the leaves (tables, credit, congestion, pool,
//! inboxes).

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::RwLock;
use rds_proto::counters::Counters;

use crate::addresses::Addresses;
use crate::congestion::Congestion;
use crate::events::Events;
use crate::inbox::Inbox;
use crate::log::Storage;
use crate::remote::RemoteMemory;
use crate::session::Sessions;
use crate::settings::Settings;
use crate::socket::Sockets;
use crate::worker::{Command, Report};

/// See the module's description.
#[allow(missing_docs, reason = "the types say it")]
pub struct Shared {
    pub settings: RwLock<Arc<Settings>>,
    pub storage: Storage,
    pub congestion: Congestion,
    pub addresses: RwLock<Addresses>,
    /// Grows when routes that senders remember may have become wrong.
    pub routing_version: AtomicU64,
    pub sockets: Sockets,
    pub sessions: Sessions,
    pub remote: RemoteMemory,
    /// The daemon's own counters, and those of sockets and sessions that are gone.
    pub counters: Counters,
    pub events: Arc<Events>,
    pub workers: Vec<Arc<Inbox<Command>>>,
    pub conductor: Arc<Inbox<Report>>,
    /// Set while stopping for a restart: messages wait in their rings for the next daemon.
    pub intake_closed: AtomicBool,
}

impl Shared {
    /// The settings now in force.
    pub fn settings(&self) -> Arc<Settings> {
        Arc::clone(&self.settings.read())
    }

    /// The worker that looks after the socket or session in `slot`.
    pub fn worker_of(&self, slot: usize) -> usize {
        slot % self.workers.len()
    }
}

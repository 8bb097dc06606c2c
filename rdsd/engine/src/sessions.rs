//! All sessions, and the limits on opening them.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::RwLock;
use rds_proto::Transport;
use rds_proto::client::Refusal;
use rds_proto::counters::{Counter, Counters};
use rdsd_base::{Limits, Slots, Task, Waker};
use rdsd_session::Session;
use rdsd_store::{Damage, SessionKey, SessionSlot, Slot, Storage, Uid};

use crate::network::Network;
use crate::runtime::ReportKind;
use crate::{Report, Runtime};

/// A session's first sequence number is the time of day at this rate, which no session outruns. So
/// it lies above the numbers of any earlier daemon at this address, which a kernel may remember.
const SEQUENCES_PER_MICROSECOND: u64 = 128;

#[derive(Default)]
struct Table {
    slots: Slots<SessionSlot, Session>,
    by_key: BTreeMap<SessionKey, Arc<Session>>,
}

/// The sessions of a daemon. Its lock is a leaf.
pub(crate) struct SessionTable {
    /// Counts refusals, and keeps the counters of sessions that are gone.
    pub counters: Counters,
    table: RwLock<Table>,
    storage: Storage,
    network: Arc<Network>,
    runtime: Arc<dyn Runtime>,
    workers: usize,
}

impl SessionTable {
    pub fn new(
        storage: Storage,
        network: Arc<Network>,
        runtime: Arc<dyn Runtime>,
        workers: usize,
    ) -> Self {
        let (counters, table) = Default::default();
        Self { counters, table, storage, network, runtime, workers }
    }

    /// Finds a session, or opens it for a user or a peer if the allow-list and the limits admit it.
    pub fn open(
        &self,
        key: SessionKey,
        transport: Transport,
        opener: Option<Uid>,
    ) -> Result<Arc<Session>, Refusal> {
        let policy = self.network.policy();
        if !policy.allows(key.remote.ip()) {
            return Err(Refusal::PeerNotAllowed);
        }
        if let Some(session) = self.table.read().by_key.get(&key) {
            return Ok(Arc::clone(session));
        }
        let mut table = self.table.write();
        if let Some(session) = table.by_key.get(&key) {
            return Ok(Arc::clone(session));
        }
        let slot = table.vacancy(opener, &policy.limits);
        let slot = slot.inspect_err(|_| self.counters.add(Counter::QuotaHits, 1))?;
        let state = &self.storage.state;
        let from_clock = self.runtime.unix_micros() * SEQUENCES_PER_MICROSECOND;
        let first_sequence = from_clock.max(state.root().sequence_floor.load()).max(1);
        state.create_session(slot, (key, transport), opener, first_sequence);
        Ok(self.load(&mut table, slot).expect("the slot was just filled"))
    }

    /// Recovery: loads every stored session.
    pub fn recover(&self) -> Result<(), Damage> {
        let table = &mut self.table.write();
        self.storage.state.sessions().try_for_each(|slot| self.load(table, slot).map(drop))
    }

    fn load(&self, table: &mut Table, slot: SessionSlot) -> Result<Arc<Session>, Damage> {
        let waker = Waker::new(self.runtime.clone(), slot.worker(self.workers), Task::Link(slot));
        let (timeouts, events) = (self.network.policy().timeouts, self.runtime.clone());
        let session = Arc::new(Session::load(&self.storage, slot, timeouts, waker, events)?);
        table.slots.insert(slot, Arc::clone(&session), session.opener);
        table.by_key.insert(session.key, Arc::clone(&session));
        self.runtime.report(Report(ReportKind::SessionOpened(Arc::clone(&session))));
        Ok(session)
    }

    /// Forgets a session that has no link, unless a socket has a message in it. If so, `erased` is
    /// called before the slot is free.
    pub fn reap(&self, session: &Session, erased: impl FnOnce()) -> bool {
        session.erase(|| {
            erased();
            let mut table = self.table.write();
            table.slots.remove(session.slot);
            table.by_key.remove(&session.key);
            self.network.invalidate_routes();
            self.counters.absorb(&session.counters);
        })
    }

    /// Whether a limit would refuse another session of `opener`.
    pub fn is_full(&self, opener: Option<Uid>, limits: &Limits) -> bool {
        self.table.read().vacancy(opener, limits).is_err()
    }

    pub fn get(&self, key: SessionKey) -> Option<Arc<Session>> {
        self.table.read().by_key.get(&key).cloned()
    }

    /// The sessions between the addresses of `key`, highest ToS first. Messages are handed over in
    /// that direction, so whoever looks for them in this order cannot miss any.
    pub fn siblings(&self, key: SessionKey) -> Vec<Arc<Session>> {
        self.table.read().by_key.range(key.siblings()).rev().map(|(_, it)| Arc::clone(it)).collect()
    }

    pub fn in_slot(&self, slot: SessionSlot) -> Option<Arc<Session>> {
        self.table.read().slots.get(slot).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Session>> {
        self.table.read().slots.iter().cloned().collect()
    }
}

impl Table {
    fn vacancy(&self, opener: Option<Uid>, limits: &Limits) -> Result<SessionSlot, Refusal> {
        if opener.is_some_and(|user| self.slots.count_of(user) >= limits.sessions_per_user) {
            return Err(Refusal::UserSessions);
        }
        self.slots.vacancy(limits.sessions).ok_or(Refusal::DaemonSessions)
    }
}

//! All sessions, and the limits on opening them.
//!
//! A dead peer keeps its session for as long as it has messages, so dead peers could fill a limit.
//! Beyond that point a session is opened *on trial*: it is dialled, but takes no message until the
//! peer has answered or the limit has eased. One whose peer does not answer is soon reaped, being
//! empty.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::RwLock;
use rds_proto::Transport;
use rds_proto::client::Refusal;
use rds_proto::counters::{Counter, Counters};
use rdsd_base::{Limits, Slots, Task, Waker};
use rdsd_session::Session;
use rdsd_store::{Damage, Principal, SessionKey, SessionSlot, Slot, Storage, WorkerId};

use crate::network::Network;
use crate::runtime::ReportKind;
use crate::{Report, Runtime};

/// A session's first sequence number is the time of day at this rate, which no session outruns. So
/// it lies above the numbers of any earlier daemon at this address, which a kernel may remember.
const SEQUENCES_PER_MICROSECOND: u64 = 128;
/// One part in this many of `limits.sessions` is only for peers that answer.
const RESERVE_DIVISOR: usize = 16;

#[derive(Default)]
struct Table {
    slots: Slots<SessionSlot, Session>,
    by_key: BTreeMap<SessionKey, Arc<Session>>,
    on_trial: BTreeSet<SessionKey>,
    /// Each user's sessions that have a link or are on trial.
    live: BTreeMap<Principal, BTreeSet<SessionKey>>,
    trials_passed: u64,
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
        opener: Option<Principal>,
    ) -> Result<Arc<Session>, Refusal> {
        self.open_on(None, (key, transport), opener)
    }

    /// The worker that has the session, or else one that could be given it.
    pub fn worker_for(&self, key: SessionKey) -> WorkerId {
        let any = || WorkerId(self.runtime.random() as usize % self.workers);
        self.get(key).map_or_else(any, |session| session.waker.worker())
    }

    /// As [`SessionTable::open`], but a new session goes to this `worker`, if one is named.
    pub fn open_on(
        &self,
        worker: Option<WorkerId>,
        (key, transport): (SessionKey, Transport),
        opener: Option<Principal>,
    ) -> Result<Arc<Session>, Refusal> {
        let policy = self.network.policy();
        if !policy.allows(key.remote.ip()) {
            return Err(Refusal::PeerNotAllowed);
        }
        if let Some(session) = self.table.read().admitted(key) {
            return Ok(session);
        }
        let (mut table, limits) = (self.table.write(), policy.limits_of(opener));
        if let Some(session) = table.by_key.get(&key).cloned() {
            if opener.is_some() && table.on_trial.contains(&key) {
                table.crowding(opener, limits, Some(&session)).map_or(Ok(()), Err)?;
                table.set_live(&session, false);
                table.end_trial(key);
            }
            return Ok(session);
        }
        let (crowding, slot) =
            (table.crowding(opener, limits, None), table.vacancy(opener, limits));
        self.counters.add(Counter::QuotaHits, (crowding.is_some() || slot.is_err()).into());
        let of_worker = |worker| {
            table.slots.vacancy_where(limits.sessions, |it| it.worker(self.workers) == worker)
        };
        let any_slot = slot?;
        let slot = worker.and_then(of_worker).unwrap_or(any_slot);
        let state = &self.storage.state;
        let from_clock = self.runtime.unix_micros() * SEQUENCES_PER_MICROSECOND;
        let first_sequence = from_clock.max(state.root().sequence_floor.load()).max(1);
        state.create_session(slot, (key, transport), opener, first_sequence);
        let session = self.load(&mut table, slot).expect("the slot was just filled");
        let Some(limit) = crowding else { return Ok(session) };
        table.on_trial.insert(key);
        table.set_live(&session, true);
        Err(limit)
    }

    /// A session's peer has answered on a link, or its last link has ended.
    pub fn set_linked(&self, session: &Session, is_linked: bool) {
        let table = &mut *self.table.write();
        table.set_live(session, is_linked);
        if is_linked {
            table.end_trial(session.key);
        }
    }

    /// How many sessions have been admitted after a trial. A refused sender is woken when this grows.
    pub fn trials_passed(&self) -> u64 {
        self.table.read().trials_passed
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
            table.on_trial.remove(&session.key);
            table.set_live(session, false);
            self.network.invalidate_routes();
            self.counters.absorb(&session.counters);
        })
    }

    /// Whether a limit would refuse another session of `opener`, or put it on trial.
    pub fn is_full(&self, opener: Option<Principal>) -> bool {
        let policy = self.network.policy();
        let (table, limits) = (self.table.read(), policy.limits_of(opener));
        table.crowding(opener, limits, None).is_some() || table.vacancy(opener, limits).is_err()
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
    fn admitted(&self, key: SessionKey) -> Option<Arc<Session>> {
        self.by_key.get(&key).filter(|_| !self.on_trial.contains(&key)).cloned()
    }

    fn end_trial(&mut self, key: SessionKey) {
        self.trials_passed += u64::from(self.on_trial.remove(&key));
    }

    /// The limit that keeps a user from sending to a new peer before it has answered. If that peer
    /// has a session on `trial`, it does not count against itself.
    fn crowding(
        &self,
        opener: Option<Principal>,
        limits: &Limits,
        trial: Option<&Session>,
    ) -> Option<Refusal> {
        let is_own = trial.is_some_and(|session| session.opener == opener);
        if self.slots.count_of(opener?) - usize::from(is_own) >= limits.sessions_per_user {
            return Some(Refusal::UserSessions);
        }
        let unreserved = limits.sessions - limits.sessions / RESERVE_DIVISOR;
        (self.slots.count() - usize::from(trial.is_some()) >= unreserved)
            .then_some(Refusal::DaemonSessions)
    }

    /// A slot for a new session, if need be on trial.
    fn vacancy(&self, opener: Option<Principal>, limits: &Limits) -> Result<SessionSlot, Refusal> {
        // Live peers can die, so the sum needs a bound of its own.
        let is_at_limit = |user| {
            self.live.get(&user).is_some_and(|live| live.len() >= limits.sessions_per_user)
                || self.slots.count_of(user) >= 2 * limits.sessions_per_user
        };
        if opener.is_some_and(is_at_limit) {
            return Err(Refusal::UserSessions);
        }
        self.slots.vacancy(limits.sessions).ok_or(Refusal::DaemonSessions)
    }

    fn set_live(&mut self, session: &Session, is_live: bool) {
        let Some(user) = session.opener else { return };
        let live = self.live.entry(user).or_default();
        if is_live {
            live.insert(session.key);
        } else {
            live.remove(&session.key);
        }
        if live.is_empty() {
            self.live.remove(&user);
        }
    }
}

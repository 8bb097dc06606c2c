//! All sessions, and the pairs of local addresses that status shows beside them.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Mutex, RwLock};
use rds_proto::client::Refusal;
use rds_proto::counters::{Counter, Counters};
use rds_proto::{Host, Transport};

use super::{Session, field};
use crate::link::SessionKey;
use crate::settings::MAX_SESSIONS;
use crate::shared::Shared;
use crate::slots::Slots;
use crate::state::{Unusable, Word};
use crate::worker::Report;

/// A session's numbers start from the clock at this rate, which no session outruns. So they start
/// above those of any earlier daemon at this address, which a kernel peer may remember.
const SEQUENCES_PER_MICROSECOND: u64 = 128;
/// All of 127/8 may be local, so the pairs are not bounded by the host's addresses.
const MAX_LOCAL_PAIRS: usize = 4096;

#[derive(Default)]
struct Table {
    slots: Slots<Session>,
    by_key: HashMap<SessionKey, Arc<Session>>,
}

impl Table {
    fn insert(&mut self, shared: &Shared, session: Session) -> Arc<Session> {
        let session = Arc::new(session);
        self.slots.insert(session.slot, Arc::clone(&session), session.opener);
        self.by_key.insert(session.key, Arc::clone(&session));
        shared.conductor.post(Report::SessionOpened(Arc::clone(&session)));
        session
    }
}

struct LocalPair {
    counters: Arc<Counters>,
    last_used: Instant,
}

/// See the module's description.
#[derive(Default)]
pub struct Sessions {
    table: RwLock<Table>,
    local_pairs: Mutex<HashMap<(Host, Host), LocalPair>>,
    /// Counts for the pairs that did not fit.
    unlisted_pairs: Arc<Counters>,
}

impl Sessions {
    /// Finds a session, or opens it for a user or a peer if the allow-list and limits admit it.
    pub fn open(
        &self,
        shared: &Shared,
        key: SessionKey,
        transport: Transport,
        opener: Option<u32>,
    ) -> Result<Arc<Session>, Refusal> {
        let settings = shared.settings();
        if !settings.allows(key.remote.ip()) {
            return Err(Refusal::PeerNotAllowed);
        }
        if let Some(session) = self.table.read().by_key.get(&key) {
            return Ok(Arc::clone(session));
        }
        let mut table = self.table.write();
        if let Some(session) = table.by_key.get(&key) {
            return Ok(Arc::clone(session));
        }
        let limits = &settings.limits;
        if opener.is_some_and(|uid| table.slots.count_of(uid) >= limits.sessions_per_user) {
            shared.counters.add(Counter::QuotaHits, 1);
            return Err(Refusal::UserSessions);
        }
        if table.slots.count() >= limits.sessions.min(MAX_SESSIONS) {
            shared.counters.add(Counter::QuotaHits, 1);
            return Err(Refusal::DaemonSessions);
        }
        let micros = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let floor = shared.storage.state.load(Word::SEQUENCE_FLOOR);
        let first_sequence = (micros * SEQUENCES_PER_MICROSECOND).max(floor).max(1);
        let slot = table.slots.vacancy();
        let session = Session::create(shared, slot, key, transport, opener, first_sequence);
        Ok(table.insert(shared, session))
    }

    /// Recovery, after the sockets: loads every stored session.
    pub fn recover(&self, shared: &Shared, now: Instant) -> Result<(), Unusable> {
        let used = shared.storage.state.load(Word::SESSION_SLOTS_USED) as usize;
        for slot in 0..used.min(MAX_SESSIONS) {
            if let Some(session) = Session::load(shared, slot)? {
                let session = self.table.write().insert(shared, session);
                session.charge_sockets(shared, now + shared.settings().timeouts.linger);
            }
        }
        Ok(())
    }

    /// Conductor: forgets a session that has no link, unless a socket has a message in it.
    pub fn reap(&self, shared: &Shared, session: &Session) -> bool {
        let mut core = session.lock();
        if core.has_messages() {
            return false;
        }
        core.reaped = true;
        let state = &shared.storage.state;
        state.raise(Word::SEQUENCE_FLOOR, core.machine.durable().next_sequence);
        state.store(core.slot + field::KIND, 0);
        core.log = Default::default();
        let mut table = self.table.write();
        table.slots.remove(session.slot);
        table.by_key.remove(&session.key);
        shared.routing_version.fetch_add(1, Release);
        shared.counters.absorb(&session.counters);
        true
    }

    /// How many sessions there are, and how many of them `uid` opened.
    pub fn counts(&self, uid: Option<u32>) -> (usize, usize) {
        let slots = &self.table.read().slots;
        (slots.count(), uid.map_or(0, |uid| slots.count_of(uid)))
    }

    /// Every session.
    pub fn all(&self) -> Vec<Arc<Session>> {
        self.table.read().slots.iter().cloned().collect()
    }

    /// The counters of direct delivery from one address to another.
    pub fn local_pair(&self, from: Host, to: Host) -> Arc<Counters> {
        let mut pairs = self.local_pairs.lock();
        if pairs.len() >= MAX_LOCAL_PAIRS && !pairs.contains_key(&(from, to)) {
            return Arc::clone(&self.unlisted_pairs);
        }
        let new = || LocalPair { counters: Arc::default(), last_used: Instant::now() };
        Arc::clone(&pairs.entry((from, to)).or_insert_with(new).counters)
    }

    /// The counters of the pairs that did not fit or have expired.
    pub fn unlisted_pairs(&self) -> &Counters {
        &self.unlisted_pairs
    }

    /// Every pair of addresses with direct delivery.
    pub fn local_pairs(&self) -> Vec<(Host, Host, Arc<Counters>)> {
        let pairs = self.local_pairs.lock();
        let listed = pairs.iter().map(|(&(from, to), pair)| (from, to, Arc::clone(&pair.counters)));
        listed.collect()
    }

    /// Forgets the pairs that no socket has used for `idle`.
    pub fn expire_local_pairs(&self, now: Instant, idle: Duration) {
        self.local_pairs.lock().retain(|_, pair| {
            if Arc::strong_count(&pair.counters) > 1 {
                pair.last_used = now;
            }
            let expired = now > pair.last_used + idle;
            if expired {
                self.unlisted_pairs.absorb(&pair.counters);
            }
            !expired
        });
    }
}

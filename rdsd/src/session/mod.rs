//! A session: all that outlives a link between one local and one remote address.
//!
//! [`rds_proto::session`] makes the decisions. This gives it a log, a slot in the state, and
//! sockets to deliver to.

mod inbound;
mod outbound;
mod send_log;
mod table;
mod transfers;

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Instant;

pub use inbound::{Inbound, Outcome};
use parking_lot::{Mutex, MutexGuard};
use rds_proto::counters::{Counter, Counters, Scope};
use rds_proto::memory::View;
use rds_proto::session::{self as machine, Durable, Patience, Peer};
use rds_proto::wire::Extensions;
use rds_proto::{Host, Transport, admin};
pub use send_log::Envelope;
pub use table::Sessions;

use self::send_log::{Credits, SendLog};
use self::transfers::Transfers;
use crate::inbox::Inbox;
use crate::link::{Link, SessionKey};
use crate::log::Storage;
use crate::pool::{Account, Exhausted, Purpose};
use crate::settings::Timeouts;
use crate::shared::Shared;
use crate::socket::{Load, Socket, SocketId};
use crate::state::{Journal, SLOT_WORDS, Unusable, Word};
use crate::worker::Command;

/// Where each field starts in a session's slot.
mod field {
    /// The transport at creation, and the ToS. 0 in a free slot.
    pub const KIND: usize = 0;
    /// Three words.
    pub const LOCAL: usize = 1;
    /// Three words.
    pub const REMOTE: usize = 4;
    /// One more than the uid that opened the session, or 0 if the peer did.
    pub const OPENER: usize = 7;
    /// The five words of `Durable`.
    pub const DURABLE: usize = 8;
    /// The send log's root, three words.
    pub const LOG: usize = 13;
    /// The number of the last message whose transfer succeeded.
    pub const TRANSFERRED: usize = 16;
}

/// See the module's description.
pub struct Session {
    /// Its addresses and ToS.
    pub key: SessionKey,
    /// Its slot in the state.
    pub slot: usize,
    /// The worker that drives its links.
    pub worker: usize,
    /// The transport of its local address when it was opened.
    pub transport: Transport,
    /// The user whose send opened it, if it was not the peer.
    pub opener: Option<u32>,
    /// Its counters.
    pub counters: Counters,
    inbox: Arc<Inbox<Command>>,
    /// Set while the worker polls the link or has been asked to, and while there is no link.
    attended: AtomicBool,
    map_due: AtomicBool,
    core: Mutex<Core>,
}

/// What a session's lock guards.
pub struct Core {
    /// The protocol's state.
    pub machine: machine::Session,
    slot: Word,
    log: SendLog,
    transfers: Transfers,
    /// The link's transport.
    transport: Transport,
    /// Stalls up to this serial number were in the last map sent.
    told_serial: u64,
    /// The socket that had no room for a message from the link.
    blocked_on: Option<Weak<Socket>>,
    /// Closed sockets with messages in the log, and when to give those up.
    lingering: Vec<(SocketId, Instant)>,
    credits: Credits,
    reaped: bool,
}

/// The time-outs that concern the machine.
pub fn patience(timeouts: &Timeouts) -> Patience {
    Patience { greeting: timeouts.connect, peer: timeouts.peer }
}

fn durable_words(durable: &Durable) -> [u64; 5] {
    let Durable { next_sequence, started, expected, peer_incarnation, fences } = *durable;
    [next_sequence, started, expected, peer_incarnation, fences]
}

impl Session {
    fn create(
        shared: &Shared,
        slot: usize,
        key: SessionKey,
        transport: Transport,
        opener: Option<u32>,
        first_sequence: u64,
    ) -> Self {
        let mut words = [0; SLOT_WORDS];
        words[field::KIND] = transport as u64 | u64::from(key.tos) << 8;
        words[field::LOCAL..field::REMOTE].copy_from_slice(&key.local.to_words());
        words[field::REMOTE..field::OPENER].copy_from_slice(&key.remote.to_words());
        words[field::OPENER] = opener.map_or(0, |uid| u64::from(uid) + 1);
        let durable = durable_words(&Durable::new(first_sequence));
        words[field::DURABLE..field::LOG].copy_from_slice(&durable);
        shared.storage.state.raise(Word::SESSION_SLOTS_USED, slot as u64 + 1);
        shared.storage.state.fill_slot(Word::session(slot), &words);
        Self::load(shared, slot).ok().flatten().expect("the slot was just filled")
    }

    /// The session in a slot of the state, if it holds one.
    fn load(shared: &Shared, slot: usize) -> Result<Option<Self>, Unusable> {
        let (state, first) = (&shared.storage.state, Word::session(slot));
        let kind = state.load(first + field::KIND);
        let Some(transport) = Transport::from_code(kind as u8) else { return Ok(None) };
        let [next_sequence, started, expected, peer_incarnation, fences] =
            state.load_all(first + field::DURABLE);
        let durable = Durable { next_sequence, started, expected, peer_incarnation, fences };
        let patience = patience(&shared.settings().timeouts);
        let worker = shared.worker_of(slot);
        Ok(Some(Self {
            key: SessionKey {
                local: Host::from_words(state.load_all(first + field::LOCAL)),
                remote: Host::from_words(state.load_all(first + field::REMOTE)),
                tos: (kind >> 8) as u8,
            },
            slot,
            worker,
            transport,
            opener: state.load(first + field::OPENER).checked_sub(1).map(|uid| uid as u32),
            counters: Counters::default(),
            inbox: Arc::clone(&shared.workers[worker]),
            attended: AtomicBool::new(true),
            map_due: AtomicBool::new(false),
            core: Mutex::new(Core {
                machine: machine::Session::new(durable, state.load(Word::INCARNATION), patience),
                slot: first,
                log: SendLog::recover(&shared.storage, state.load_all(first + field::LOG))?,
                transfers: Transfers::new(state.load(first + field::TRANSFERRED)),
                transport,
                told_serial: 0,
                blocked_on: None,
                lingering: Vec::new(),
                credits: Credits::new(),
                reaped: false,
            }),
        }))
    }

    /// Recovery: charges the logged messages to their sockets. Those of closed ones linger anew.
    fn charge_sockets(self: &Arc<Self>, shared: &Shared, linger_until: Instant) {
        let mut loads: HashMap<SocketId, Load> = HashMap::new();
        for message in self.lock().log.messages() {
            if let Some(owner) = message.envelope.owner {
                *loads.entry(owner).or_default() += Load::of(message.record.length);
            }
        }
        for (owner, load) in loads {
            match shared.sockets.get(owner) {
                Some(socket) => {
                    socket.charge(load);
                    socket.remember(self);
                }
                None => self.linger(owner, linger_until),
            }
        }
    }

    /// Locks the session.
    pub fn lock(&self) -> MutexGuard<'_, Core> {
        self.core.lock()
    }

    /// Locks the session, unless it no longer exists.
    pub fn lock_unless_reaped(&self) -> Option<MutexGuard<'_, Core>> {
        Some(self.lock()).filter(|core| !core.reaped)
    }

    /// Makes the worker look at the link, if there is one.
    pub fn kick(&self) {
        if !self.attended.swap(true, SeqCst) {
            self.inbox.post(Command::Kick(self.slot));
        }
    }

    /// Worker: says whether it polls the link. After stopping it must look once more.
    pub fn set_attended(&self, attended: bool) {
        self.attended.swap(attended, SeqCst);
    }

    /// Has the local address's congestion map sent.
    pub fn send_map(&self) {
        self.map_due.store(true, SeqCst);
        self.kick();
    }

    /// Has the map sent if the peer has not heard of the stall with this serial number.
    pub fn send_map_with(&self, stall_serial: u64) {
        if self.lock().told_serial < stall_serial {
            self.send_map();
        }
    }

    /// Drops the `doomed` messages, credits their sockets, and counts them.
    pub fn cancel(
        &self,
        shared: &Shared,
        journal: &mut Journal,
        doomed: impl Fn(&Envelope) -> bool,
    ) -> u64 {
        let Some(mut guard) = self.lock_unless_reaped() else { return 0 };
        let core = &mut *guard;
        let count = core.log.cancel(&doomed, &mut core.credits);
        core.transfers.cancel(doomed);
        let replaced = core.log.compact(&shared.storage);
        core.commit(journal);
        drop(replaced);
        core.settle_with_sockets(shared);
        drop(guard);
        // A message that others waited behind may be gone.
        self.kick();
        count
    }

    /// Has the peer asked to acknowledge what is logged without delay.
    pub fn hasten_ack(&self) {
        let mut core = self.lock();
        if core.has_messages() {
            core.machine.hasten_ack();
            drop(core);
            self.kick();
        }
    }

    /// Gives a closed socket's messages until `deadline` to arrive.
    pub fn linger(&self, owner: SocketId, deadline: Instant) {
        let mut core = self.lock();
        if !core.log.log.is_empty() {
            core.lingering.push((owner, deadline));
        }
    }

    /// Gives up the messages whose linger time has ended.
    pub fn end_lingering(&self, shared: &Shared, journal: &mut Journal, now: Instant) {
        let expired: HashSet<_> = {
            let lingering = &mut self.lock().lingering;
            lingering.extract_if(.., |(_, deadline)| *deadline <= now).map(|(id, _)| id).collect()
        };
        if !expired.is_empty() {
            let doomed =
                |envelope: &Envelope| envelope.owner.is_some_and(|id| expired.contains(&id));
            shared.counters.add(Counter::Cancelled, self.cancel(shared, journal, doomed));
        }
    }

    /// The session as status shows it, less what only the conductor knows.
    pub fn status(&self, shared: &Shared) -> admin::Session {
        let core = self.lock();
        let (queued, unacknowledged) = core.log.loads();
        let peer =
            core.machine.peer().map(|peer| if peer == Peer::Kernel { "kernel" } else { "rdsd" });
        admin::Session {
            local: self.key.local.ip(),
            remote: self.key.remote.ip(),
            tos: self.key.tos,
            transport: core.transport,
            state: if peer.is_some() { admin::SessionState::Up } else { admin::SessionState::Down },
            peer: peer.map(str::to_owned),
            device: None,
            queued_messages: queued.messages,
            queued_bytes: queued.bytes,
            unacknowledged_messages: unacknowledged.messages,
            unacknowledged_bytes: unacknowledged.bytes,
            next_sequence: core.machine.durable().next_sequence,
            expected_sequence: core.machine.durable().expected,
            congested_ports: shared.congestion.congested_ports(self.key.remote),
            redials: self.counters.get(Counter::Redials),
            last_error: None,
            counters: self.counters.by_name(Scope::Session),
        }
    }

    /// The oldest messages of its unsent or its unacknowledged queue.
    pub fn messages(&self, queue: admin::Queue, most: usize) -> Vec<admin::Message> {
        let core = self.lock();
        let messages = core.log.messages_where(queue == admin::Queue::Unacknowledged).take(most);
        let describe = |message: send_log::Message| admin::Message {
            sequence: message.sequence,
            length: message.record.length as u32,
            local: self.key.local.ip(),
            local_port: message.envelope.source_port,
            remote: self.key.remote.ip(),
            remote_port: message.envelope.destination_port,
            tos: self.key.tos,
        };
        messages.map(describe).collect()
    }

    /// Who pays for this session's pings and pongs.
    fn control_account(&self) -> Account {
        Account { purpose: Purpose::Control, uid: self.slot as u32 }
    }
}

impl Core {
    /// Logs a message under the next sequence number. It takes effect with [`Core::commit`].
    #[inline(always)]
    pub fn append(
        &mut self,
        storage: &Storage,
        account: Account,
        envelope: &Envelope,
        payload: View<'_>,
    ) -> Result<(), Exhausted> {
        let sequence = self.machine.durable().next_sequence;
        self.log.append(storage, account, sequence, envelope, payload)?;
        self.machine.assign_sequence();
        Ok(())
    }

    /// Logs an empty message of the daemon's own, if the session's budget for those has room.
    fn append_control(
        &mut self,
        storage: &Storage,
        account: Account,
        (source_port, destination_port): (u16, u16),
        extensions: Extensions,
    ) -> Result<(), Exhausted> {
        let envelope =
            Envelope { owner: None, source_port, destination_port, wants_ack: false, extensions };
        self.append(storage, account, &envelope, [].as_slice().into())
    }

    /// Lists the session's words in the journal. [`Core::committed`] must follow the commit.
    fn persist(&self, journal: &mut Journal) {
        journal.set(self.slot + field::DURABLE, durable_words(self.machine.durable()));
        journal.set(self.slot + field::LOG, self.log.log.root());
        journal.set(self.slot + field::TRANSFERRED, [self.transfers.succeeded_through]);
    }

    fn committed(&mut self) {
        self.log.log.release();
        if self.log.log.is_empty() {
            self.lingering.clear();
            self.machine.log_emptied();
        }
    }

    /// Commits the session together with whatever else the journal lists.
    pub fn commit(&mut self, journal: &mut Journal) {
        self.persist(journal);
        journal.commit();
        self.committed();
    }

    /// After a commit: frees the send buffers of messages that have left the log, and reports the
    /// transfers that have ended.
    fn settle_with_sockets(&mut self, shared: &Shared) {
        self.transfers.report();
        for (owner, load) in self.credits.drain(..) {
            if let Some(socket) = shared.sockets.get(owner) {
                socket.credit(load);
            }
        }
    }

    /// Whether nothing awaits sending or an ack.
    pub fn is_settled(&self) -> bool {
        self.log.log.is_empty()
    }

    /// Whether a socket's message awaits sending or an ack. Pongs are not worth a link.
    pub fn has_messages(&self) -> bool {
        self.log.messages().any(|message| message.envelope.owner.is_some())
    }

    /// A new link carries the session, from the oldest message on.
    pub fn link_up(&mut self, link: &dyn Link, now: Instant) {
        self.transport = link.transport();
        self.machine.link_up(self.transport, now);
        self.transfers.registrar = link.registrar().cloned();
        self.log.rewind();
        self.blocked_on = None;
    }

    /// Whether the link has met a socket with no room, and if so whether that has room by now.
    pub fn blockage_cleared(&self, shared: &Shared) -> Option<bool> {
        let socket = self.blocked_on.as_ref()?.upgrade();
        Some(socket.is_none_or(|socket| socket.can_take_any_message(shared)))
    }
}

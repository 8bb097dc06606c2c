//! A session as the rest of the engine sees it. Its lock is private: each method takes it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use rds_proto::counters::{Counter, Counters, Scope};
use rds_proto::memory::View;
use rds_proto::{Transport, admin};
use rdsd_base::{
    Capabilities, Decision, EventLog, LinkError, Load, Operation, Outbox, Peer, StallSerial,
    Timeouts, Topic, Waker,
};
use rdsd_store::layout::{Account, Envelope};
use rdsd_store::{Damage, Exhausted, Journal, SessionKey, SessionSlot, SocketId, Storage, Uid};

use crate::core::{Core, LinkState};
use crate::send_log::Message;
use crate::{Inbound, LocalHost, Sockets, outbound};

/// How often a link that has met a full socket looks whether there is room again.
const ROOM_CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// All that outlives a link between one local and one remote address.
pub struct Session {
    /// Its addresses and type of service.
    pub key: SessionKey,
    /// Its slot in the state.
    pub slot: SessionSlot,
    /// The user whose send opened it, or none if the peer did.
    pub opener: Option<Uid>,
    /// Its counters.
    pub counters: Counters,
    /// Makes its worker look at its link. It counts as polled while there is no link.
    pub waker: Waker,
    /// It lies outside the lock, so that it can be set under a socket's.
    pub(crate) map_due: AtomicBool,
    pub(crate) core: Mutex<Core>,
}

impl Session {
    /// The session that `slot` of the state holds. Panics if the slot is free.
    pub fn load(
        storage: &Storage,
        slot: SessionSlot,
        timeouts: Timeouts,
        waker: Waker,
        events: Arc<dyn EventLog>,
    ) -> Result<Self, Damage> {
        let stored = storage.state.session(slot);
        let class = stored.class.load().expect("the slot holds a session");
        let (local, remote) = (stored.local.load(), stored.remote.load());
        Ok(Self {
            key: SessionKey { local, remote, tos: class.tos },
            slot,
            opener: stored.opener.load(),
            counters: Counters::default(),
            waker,
            map_due: AtomicBool::new(false),
            core: Mutex::new(Core::load(storage, (slot, class.transport), timeouts, events)?),
        })
    }

    /// Recovery: frees the cancelled messages that a crash has left at the start of the log.
    pub fn finish_cancel(&self, journal: &mut Journal) {
        let mut core = self.core.lock();
        core.log.remove_dead();
        core.commit(journal);
    }

    /// Changes the time-outs.
    pub fn set_timeouts(&self, timeouts: Timeouts) {
        self.core.lock().machine.set_timeouts(timeouts);
        self.waker.wake();
    }

    /// Forgets the session, unless a socket has a message in it. If so, `unlist` is called under the
    /// lock, so that whoever finds the session erased no longer finds it listed either.
    pub fn erase(&self, unlist: impl FnOnce()) -> bool {
        let mut core = self.core.lock();
        if core.has_messages() {
            return false;
        }
        core.erase();
        unlist();
        true
    }

    /// Whether the session has been forgotten.
    pub fn is_erased(&self) -> bool {
        self.core.lock().is_erased()
    }

    // What sockets do.

    /// Locks the session for a run of messages from a socket, unless it has been forgotten.
    #[inline]
    pub fn appender(&self) -> Option<Appender<'_>> {
        let core = self.core.lock();
        (!core.is_erased()).then_some(Appender { session: self, core })
    }

    /// Drops the `doomed` messages, credits their sockets, and counts them.
    pub fn cancel(
        &self,
        sockets: &impl Sockets,
        journal: &mut Journal,
        doomed: impl Fn(&Envelope) -> bool,
    ) -> u64 {
        let mut core = self.core.lock();
        if core.is_erased() {
            return 0;
        }
        let count = core.cancel(journal, doomed);
        core.settle(sockets);
        drop(core);
        // A message that others waited behind may be gone.
        self.waker.wake();
        count
    }

    /// Has the peer asked to acknowledge what is logged without delay.
    pub fn hasten_ack(&self) {
        let mut core = self.core.lock();
        if core.has_messages() {
            core.machine.hasten_ack();
            drop(core);
            self.waker.wake();
        }
    }

    /// Gives a closed socket's messages until `deadline` to arrive.
    pub fn linger(&self, socket: SocketId, deadline: Instant) {
        let mut core = self.core.lock();
        if !core.log.is_empty() {
            core.lingering.push((socket, deadline));
        }
    }

    /// Gives up the messages whose linger time has ended, and the transfers that have waited for
    /// `connect_timeout` without a link.
    pub fn expire(
        &self,
        sockets: &impl Sockets,
        journal: &mut Journal,
        now: Instant,
        connect_timeout: Duration,
    ) {
        let expired: BTreeSet<SocketId> = {
            let lingering = &mut self.core.lock().lingering;
            lingering.extract_if(.., |(_, deadline)| *deadline <= now).map(|(id, _)| id).collect()
        };
        if !expired.is_empty() {
            let doomed = |it: &Envelope| it.owner.is_some_and(|id| expired.contains(&id));
            self.counters.add(Counter::Cancelled, self.cancel(sockets, journal, doomed));
        }
        let mut core = self.core.lock();
        if core.machine.peer().is_none() {
            core.transfers.expire(now, connect_timeout);
            core.report_transfers(sockets);
        }
    }

    /// Has the local address's congestion map sent. It may be called under any lock.
    pub fn send_map(&self) {
        self.map_due.store(true, SeqCst);
        self.waker.wake();
    }

    /// Has the map sent unless the peer has heard of `stall`.
    pub fn send_map_with(&self, stall: StallSerial) {
        if self.core.lock().told_stall < stall {
            self.send_map();
        }
    }

    // What the worker that drives the link does.

    /// A new link carries the session, from the oldest message on.
    pub fn link_up(&self, capabilities: Capabilities, now: Instant) {
        let mut core = self.core.lock();
        core.transport = capabilities.transport;
        core.machine.link_up(&capabilities, now);
        core.log.rewind();
        core.link = Some(LinkState { capabilities, blocked_on: None, answer: None });
    }

    /// The link is gone, and touches no memory any more. If the peer `refused` its oldest transfer,
    /// that is why.
    pub fn link_down(&self, refused: bool, sockets: &impl Sockets) {
        let mut core = self.core.lock();
        core.machine.link_down();
        core.link = None;
        if refused {
            let text = "the peer refused a READ or WRITE, which resets the link";
            core.events.warn(Topic::Link, self.key, text);
        }
        core.transfers.link_down(refused);
        core.report_transfers(sockets);
    }

    /// Puts the frames that are due into the empty `outbox`. Says whether any of them is a message
    /// or belongs to a transfer.
    #[inline]
    pub fn fill(
        &self,
        host: &impl LocalHost,
        journal: &mut Journal,
        outbox: &mut Outbox,
        now: Instant,
    ) -> bool {
        outbound::fill(self, host, journal, outbox, now)
    }

    /// What takes the next batch of frames from the link.
    #[inline]
    pub fn inbound<'a, H: LocalHost>(
        &'a self,
        host: &'a H,
        journal: &'a mut Journal,
        now: Instant,
    ) -> Inbound<'a, H> {
        Inbound::new(self, host, journal, now)
    }

    /// The link's oldest `count` transfers have succeeded.
    pub fn transfers_succeeded(&self, count: usize, sockets: &impl Sockets, journal: &mut Journal) {
        let mut core = self.core.lock();
        core.transfers.succeeded(count);
        core.commit(journal);
        core.settle(sockets);
    }

    /// Says why the link must end now, or else when to ask again. Call it after reading what has
    /// arrived. A link that is `backlogged` cannot send, and so has no deadlines for sending.
    pub fn check_link(
        &self,
        sockets: &impl Sockets,
        backlogged: bool,
        now: Instant,
    ) -> Result<Option<Instant>, LinkError> {
        let core = self.core.lock();
        core.machine.check_silence(now)?;
        let blocked_on = core.link.as_ref().and_then(|link| link.blocked_on);
        if blocked_on.is_some_and(|id| sockets.has_room(id)) && !core.machine.peer_never_resends() {
            return Err(Decision::Resend.into());
        }
        let room_check = blocked_on.map(|_| now + ROOM_CHECK_INTERVAL);
        Ok([core.machine.next_deadline(!backlogged), room_check].into_iter().flatten().min())
    }

    // What is known about it.

    /// What is at the other end, if there is a link and it has shown that.
    pub fn peer(&self) -> Option<Peer> {
        self.core.lock().machine.peer()
    }

    /// Whether the peer may forget what the link has carried, so that it must be read to its end.
    pub fn peer_may_never_resend(&self) -> bool {
        self.core.lock().machine.peer_may_never_resend()
    }

    /// Whether the peer would make transfers for a link that cannot, if that is known.
    pub fn peer_copies_transfers(&self) -> Option<bool> {
        self.core.lock().machine.copies_transfers()
    }

    /// The transport of the latest link, or before any, that of the local address.
    pub fn transport(&self) -> Transport {
        self.core.lock().transport
    }

    /// Whether no peer has ever spoken in this session.
    pub fn is_unanswered(&self) -> bool {
        self.core.lock().machine.is_unanswered()
    }

    /// Whether the peer is known to have seen every ack, so that forgetting the session can let no
    /// duplicate through.
    pub fn is_forgettable(&self) -> bool {
        self.core.lock().machine.is_forgettable()
    }

    /// Whether a socket's message awaits sending or an ack.
    pub fn has_messages(&self) -> bool {
        self.core.lock().has_messages()
    }

    /// What the log holds of each socket.
    pub fn loads_by_socket(&self) -> BTreeMap<SocketId, Load> {
        let mut loads = BTreeMap::new();
        for Message { envelope, record, .. } in self.core.lock().log.messages() {
            if let Some(socket) = envelope.owner {
                *loads.entry(socket).or_default() += Load::of(record.length);
            }
        }
        loads
    }

    /// The session as status shows it, without what it cannot know: how its dialling stands, and
    /// how many of the peer's ports are congested.
    pub fn status(&self) -> admin::Session {
        let core = self.core.lock();
        let ((queued, unacknowledged), numbering) = (core.log.loads(), core.machine.numbering());
        let peer = core.machine.peer().map(|it| if it == Peer::Kernel { "kernel" } else { "rdsd" });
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
            next_sequence: numbering.next_sequence,
            expected_sequence: numbering.expected,
            congested_ports: 0,
            redials: self.counters.get(Counter::Redials),
            last_error: None,
            counters: self.counters.by_name(Scope::Session),
        }
    }

    /// The oldest messages that are unsent, or that are unacknowledged.
    pub fn messages(&self, queue: admin::Queue, most: usize) -> Vec<admin::Message> {
        let core = self.core.lock();
        let messages = core.log.messages_where(queue == admin::Queue::Unacknowledged).take(most);
        let describe = |message: Message| admin::Message {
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
}

/// A session that is locked for a run of messages from one socket. [`Appender::commit`] must follow.
pub struct Appender<'a> {
    session: &'a Session,
    core: MutexGuard<'a, Core>,
}

impl Appender<'_> {
    /// Logs a message, if `user`'s budget has room for it.
    #[inline(always)]
    pub fn append(
        &mut self,
        user: Uid,
        envelope: Envelope,
        payload: View<'_>,
    ) -> Result<(), Exhausted> {
        self.core.append(Account::Send(user), envelope, payload)
    }

    /// Puts a transfer ahead of the message that was just appended with `envelope`.
    pub fn attach_transfer(&mut self, operation: Operation, envelope: Envelope, now: Instant) {
        let sequence = self.core.machine.numbering().next_sequence - 1;
        self.core.transfers.queue(operation, sequence, envelope, now);
    }

    /// Commits the run together with whatever the journal lists, and has it sent. `committed` is
    /// called before any of it can be acknowledged.
    #[inline]
    pub fn commit(mut self, journal: &mut Journal, committed: impl FnOnce()) {
        self.core.commit(journal);
        committed();
        drop(self.core);
        self.session.waker.wake();
    }
}

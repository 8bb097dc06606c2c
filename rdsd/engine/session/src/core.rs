//! What a session's lock guards, and how that is committed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use rds_proto::Transport;
use rds_proto::client::Status;
use rds_proto::wire::{Extensions, PathAddress};
use rdsd_base::{Capabilities, EventLog, StallSerial, Timeouts};
use rdsd_store::layout::{
    Account, BLOCK_BYTES, Envelope, PathsRecord, SessionClass, SessionRecord,
};
use rdsd_store::{
    Allowance, Damage, Exhausted, Journal, SessionKey, SessionSlot, SocketId, Storage,
};

use crate::dropping::{Deadlines, Late};
use crate::handshake::Handshake;
use crate::holds::Holds;
use crate::machine::Machine;
use crate::parking::Parking;
use crate::send_log::SendLog;
use crate::stragglers::Stragglers;
use crate::transfers::Transfers;
use crate::turns::Turns;
use crate::{LocalHost, Sockets};

/// The most words that a commit changes for a session, and one for a killed message.
pub const COMMIT_WORDS: usize = 15;

/// What a session knows only for as long as one link lasts.
pub struct LinkState {
    pub capabilities: Capabilities,
    pub handshake: Handshake,
    /// The socket that had no room for a message from a peer that cannot park.
    pub blocked_on: Option<SocketId>,
    /// The ports that had no room for a message from one that can.
    pub holds: Holds,
    /// The port of the peer's hold, until we have started over.
    pub rewind_for: Option<u16>,
    /// What the peer's request for a transfer is owed.
    pub answer: Option<Answer>,
    /// Whether the peer has yet to be given our list of paths.
    pub owes_paths: bool,
    /// While the link winds down: the number of its last ack ping, or the highest until that is logged.
    pub last_to_send: Option<u64>,
    /// The last message that the link has been given, and that should no longer arrive.
    pub late: Option<Late>,
    /// How many of the peer's messages have found no socket, by source and destination port, until
    /// the peer has been told.
    pub unbound: BTreeMap<(u16, u16), u32>,
}

impl LinkState {
    pub fn new(capabilities: Capabilities) -> Self {
        let (handshake, blocked_on, holds, rewind_for, answer, last_to_send) = Default::default();
        let owes_paths = true;
        Self {
            capabilities,
            handshake,
            blocked_on,
            holds,
            rewind_for,
            answer,
            owes_paths,
            last_to_send,
            late: None,
            unbound: BTreeMap::new(),
        }
    }
}

/// The answer to a peer's request for a transfer or an atomic: what was read, if it was allowed.
pub struct Answer(pub Option<Vec<u8>>);

pub struct Core {
    pub machine: Machine,
    pub log: SendLog,
    pub parking: Parking,
    pub turns: Turns,
    /// Whether any message may have a ToS. It saves looking for those where none can be.
    pub may_have_tos: bool,
    pub stragglers: Stragglers,
    pub transfers: Transfers,
    pub link: Option<LinkState>,
    /// The addresses that we list for the peer.
    pub own_paths: Vec<PathAddress>,
    /// When the peer's last link ended, or if this daemon has seen none, when it was first called.
    pub linkless_since: Option<Instant>,
    /// See [`Core::down_at`].
    pub down_at: Option<Instant>,
    pub deadlines: Deadlines,
    /// Whether a dial has failed since the peer last answered.
    pub is_out_of_reach: bool,
    /// That of the latest link, or before any, that of the local address.
    pub transport: Transport,
    /// The latest stall that the last map to be sent accounted for.
    pub told_stall: StallSerial,
    /// The closed sockets that have messages here, and when those are to be given up.
    pub lingering: Vec<(SocketId, Instant)>,
    pub events: Arc<dyn EventLog>,
    pub storage: Storage,
    slot: SessionSlot,
    erased: bool,
}

impl Core {
    pub fn load(
        storage: &Storage,
        (slot, transport): (SessionSlot, Transport),
        timeouts: Timeouts,
        events: Arc<dyn EventLog>,
    ) -> Result<Self, Damage> {
        let (stored, incarnation) =
            (storage.state.session(slot), &storage.state.root().incarnation);
        let log = SendLog::recover(storage, stored.log.load())?;
        let parking = Parking::recover(storage, stored.parked.load(), &log)?;
        let mut deadlines = Deadlines::default();
        log.messages()
            .chain(parking.log.messages())
            .for_each(|it| deadlines.note(it.envelope.deadline));
        Ok(Self {
            machine: Machine::new(stored.numbering.load(), incarnation.load(), timeouts),
            parking,
            log,
            turns: Turns::default(),
            may_have_tos: true,
            stragglers: Stragglers::default(),
            transfers: Transfers::new(stored.transferred_through.load()),
            link: None,
            own_paths: Vec::new(),
            linkless_since: None,
            down_at: None,
            deadlines,
            is_out_of_reach: false,
            transport,
            told_stall: StallSerial::default(),
            lingering: Vec::new(),
            events,
            storage: storage.clone(),
            slot,
            erased: false,
        })
    }

    #[inline]
    pub fn stored(&self) -> &SessionRecord {
        self.storage.state.session(self.slot)
    }

    pub fn stored_paths(&self) -> &PathsRecord {
        self.storage.state.paths(self.slot)
    }

    fn control_payer(&self) -> (Account, Allowance) {
        (Account::Control(self.slot), Allowance::Whole)
    }

    /// Whether the session's budget for pings and pongs could pay for this many more blocks.
    pub fn has_control_room(&self, blocks: usize) -> bool {
        self.storage.pool.check(self.control_payer(), 0, (blocks * BLOCK_BYTES) as u64).is_ok()
    }

    /// Logs a ping or a pong of the daemon's own. It takes effect with the next commit.
    pub fn append_control(
        &mut self,
        (source_port, destination_port): (u16, u16),
        extensions: Extensions,
    ) -> Result<(), Exhausted> {
        let envelope =
            Envelope { source_port, destination_port, extensions, ..Envelope::default() };
        let (payer, message) = (self.control_payer(), self.machine.number(envelope));
        self.log.append(&self.storage, payer, &message, [].as_slice().into())?;
        self.machine.advance_sequence(1);
        Ok(())
    }

    /// Whether a socket's message awaits sending or an ack. Pongs alone are not worth a link.
    pub fn has_messages(&self) -> bool {
        self.parking.owners().next().is_some()
            || self.log.messages().any(|message| message.envelope.owner.is_some())
    }

    /// Whether both logs are.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.log.is_empty() && self.parking.log.is_empty()
    }

    /// Commits the session together with whatever else the journal lists.
    #[inline]
    pub fn commit(&mut self, journal: &mut Journal) {
        self.commit_by(journal, Journal::commit);
    }

    /// Commits, unless the journal still has room for that after one more message is moved.
    pub fn commit_if_full(&mut self, journal: &mut Journal) {
        if journal.room_words() < COMMIT_WORDS {
            self.commit(journal);
        }
    }

    /// The same as `commit`, where `commit` has more to list before it commits the journal.
    #[inline]
    pub fn commit_by<T>(
        &mut self,
        journal: &mut Journal,
        commit: impl FnOnce(&mut Journal) -> T,
    ) -> T {
        let (storage, stored) = (&self.storage, self.storage.state.session(self.slot));
        journal.set(&stored.numbering, *self.machine.numbering());
        self.log.list_changes((storage, journal), &stored.log);
        self.parking.log.list_changes((storage, journal), &stored.parked);
        journal.set(&stored.transferred_through, self.transfers.succeeded_through());
        let result = commit(journal);
        self.log.release();
        self.parking.log.release();
        if self.log.is_empty() {
            self.machine.log_emptied();
        }
        if self.is_empty() {
            self.lingering.clear();
            (self.may_have_tos, self.deadlines) = Default::default();
        }
        result
    }

    /// Commits, and then frees the room of the messages that have been killed.
    pub fn tidy(&mut self, journal: &mut Journal) {
        self.commit(journal);
        self.log.remove_dead();
        self.parking.log.remove_dead();
        let replaced = (self.log.compact(&self.storage), self.parking.compact(&self.storage));
        self.commit(journal);
        drop(replaced);
    }

    /// Whether the peer last spoke on another transport than the link's.
    pub fn has_changed_transport(&self) -> bool {
        self.stored().class.load().is_some_and(|class| class.transport != self.transport)
    }

    /// Lists the link's transport for the next commit.
    pub fn note_transport(&self, journal: &mut Journal) {
        let class = self.stored().class.load();
        journal.set(
            &self.stored().class,
            class.map(|it| SessionClass { transport: self.transport, ..it }),
        );
    }

    /// Kills the messages of the `owners` that go to `port`, or to any, and counts them.
    pub fn cancel(&mut self, owners: impl Fn(SocketId) -> bool, port: Option<u16>) -> u64 {
        let doomed = |it: &Envelope| {
            it.owner.is_some_and(&owners) && port.is_none_or(|port| port == it.destination_port)
        };
        self.transfers.end_waiting(Status::Cancelled, doomed);
        if self.may_have_tos && self.stored().class.load().is_some_and(|class| class.tos == 0) {
            let started = self.machine.numbering().started;
            let on_link = self.log.messages().take_while(|it| it.sequence <= started);
            on_link.filter(|it| doomed(&it.envelope)).for_each(|it| self.stragglers.note(&it));
        }
        let mut count = self.log.cancel(|message| doomed(&message.envelope));
        // The parked log can be long, and is seldom concerned.
        if self.parking.owners().any(&owners) {
            count += self.parking.log.cancel(|message| doomed(&message.envelope));
            self.parking.reindex();
        }
        count
    }

    /// After a commit: tells sockets of the transfers that have ended.
    #[inline]
    pub fn report_transfers(&mut self, sockets: &impl Sockets) {
        self.transfers.take_ended().for_each(|(it, status)| sockets.end_transfer(it, status));
    }

    /// The same, and tells sockets of the messages that have been parked or have left the session.
    #[inline]
    pub fn settle(&mut self, sockets: &impl Sockets) {
        self.report_transfers(sockets);
        let credits = self.log.take_credits().chain(self.parking.log.take_credits());
        credits.for_each(|((socket, port), outstanding)| sockets.credit(socket, port, outstanding));
        let receipts = self.log.take_receipts().chain(self.parking.log.take_receipts());
        receipts
            .for_each(|((socket, receipt), status)| sockets.end_receipt(socket, receipt, status));
    }

    /// All that must follow when messages were killed by something other than the link.
    pub fn finish_removal(&mut self, host: &impl LocalHost, journal: &mut Journal) {
        self.tidy(journal);
        self.parking.review(&self.log, host);
        self.settle(host);
    }

    /// Stores what is expected of the peer among the former peers, if it might resend any less.
    pub fn remember_peer(&self, key: SessionKey) {
        if !self.machine.is_forgettable() {
            let numbering = self.machine.numbering();
            self.storage.former_peers.remember(key, numbering.peer_identity, numbering.expected);
        }
    }

    /// Frees the session's slot and its logs.
    pub fn erase(&mut self, key: SessionKey) {
        self.erased = true;
        self.remember_peer(key);
        self.storage.state.root().sequence_floor.raise(self.machine.numbering().next_sequence);
        self.stored().class.store(None);
        (self.log, self.parking, self.deadlines) = Default::default();
    }

    /// Whether the slot may be another session's by now, so that nothing must be committed.
    #[inline]
    pub fn is_erased(&self) -> bool {
        self.erased
    }
}

//! What a session's lock guards, and how that is committed.

use std::sync::Arc;
use std::time::Instant;

use rds_proto::Transport;
use rds_proto::memory::View;
use rds_proto::wire::Extensions;
use rdsd_base::{Capabilities, EventLog, StallSerial, Timeouts};
use rdsd_store::layout::{Account, Envelope, Unacknowledged};
use rdsd_store::{Damage, Exhausted, Journal, SessionSlot, SocketId, Storage};

use crate::Sockets;
use crate::machine::Machine;
use crate::send_log::SendLog;
use crate::transfers::Transfers;

/// What a session knows only for as long as one link lasts.
pub struct LinkState {
    pub capabilities: Capabilities,
    /// The socket that had no room for a message from the link.
    pub blocked_on: Option<SocketId>,
    /// What the peer's request for a transfer is owed.
    pub answer: Option<Answer>,
}

/// The answer to a peer's request for a transfer.
pub struct Answer {
    pub allowed: bool,
    pub read: Vec<u8>,
}

pub struct Core {
    pub machine: Machine,
    pub log: SendLog,
    pub transfers: Transfers,
    pub link: Option<LinkState>,
    /// That of the latest link, or before any, that of the local address.
    pub transport: Transport,
    /// The latest stall that the last map to be sent accounted for.
    pub told_stall: StallSerial,
    /// The closed sockets that have messages in the log, and when those are to be given up.
    pub lingering: Vec<(SocketId, Instant)>,
    pub events: Arc<dyn EventLog>,
    storage: Storage,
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
        Ok(Self {
            machine: Machine::new(stored.numbering.load(), incarnation.load(), timeouts),
            log: SendLog::recover(storage, stored.log.load())?,
            transfers: Transfers::new(stored.transferred_through.load()),
            link: None,
            transport,
            told_stall: StallSerial::default(),
            lingering: Vec::new(),
            events,
            storage: storage.clone(),
            slot,
            erased: false,
        })
    }

    /// Logs a message under the next sequence number. It takes effect with the next commit.
    #[inline(always)]
    pub fn append(
        &mut self,
        account: Account,
        envelope: Envelope,
        payload: View<'_>,
    ) -> Result<(), Exhausted> {
        let message = Unacknowledged { sequence: self.machine.numbering().next_sequence, envelope };
        self.log.append(&self.storage, account, &message, payload)?;
        self.machine.advance_sequence();
        Ok(())
    }

    /// Whether the session's budget for pings and pongs could pay for this many more blocks.
    pub fn has_control_room(&self, blocks: usize) -> bool {
        self.storage.pool.check(Account::Control(self.slot), blocks).is_ok()
    }

    /// Logs a ping or a pong of the daemon's own.
    pub fn append_control(
        &mut self,
        (source_port, destination_port): (u16, u16),
        extensions: Extensions,
    ) -> Result<(), Exhausted> {
        let envelope =
            Envelope { owner: None, source_port, destination_port, wants_ack: false, extensions };
        self.append(Account::Control(self.slot), envelope, [].as_slice().into())
    }

    /// Whether a socket's message awaits sending or an ack. Pongs alone are not worth a link.
    pub fn has_messages(&self) -> bool {
        self.log.messages().any(|message| message.envelope.owner.is_some())
    }

    /// Commits the session together with whatever else the journal lists.
    #[inline]
    pub fn commit(&mut self, journal: &mut Journal) {
        self.commit_by(journal, Journal::commit);
    }

    /// The same, where `commit` has more to list before it commits the journal.
    #[inline]
    pub fn commit_by<T>(
        &mut self,
        journal: &mut Journal,
        commit: impl FnOnce(&mut Journal) -> T,
    ) -> T {
        let stored = self.storage.state.session(self.slot);
        journal.set(&stored.numbering, *self.machine.numbering());
        journal.set(&stored.log, self.log.root());
        journal.set(&stored.transferred_through, self.transfers.succeeded_through());
        let result = commit(journal);
        self.log.release();
        if self.log.is_empty() {
            self.lingering.clear();
            self.machine.log_emptied();
        }
        result
    }

    /// Drops the `doomed` messages, commits that, and counts them.
    pub fn cancel(&mut self, journal: &mut Journal, doomed: impl Fn(&Envelope) -> bool) -> u64 {
        let count = self.log.cancel(&doomed);
        self.transfers.cancel(doomed);
        let replaced = self.log.compact(&self.storage);
        self.commit(journal);
        drop(replaced);
        count
    }

    /// After a commit: tells sockets of the transfers that have ended.
    #[inline]
    pub fn report_transfers(&mut self, sockets: &impl Sockets) {
        self.transfers.take_ended().for_each(|(it, status)| sockets.end_transfer(it, status));
    }

    /// The same, and frees the send buffers of the messages that have left the log.
    #[inline]
    pub fn settle(&mut self, sockets: &impl Sockets) {
        self.report_transfers(sockets);
        self.log.take_credits().for_each(|(socket, load)| sockets.credit(socket, load));
    }

    /// Frees the session's slot and its log.
    pub fn erase(&mut self) {
        self.erased = true;
        let state = &self.storage.state;
        state.root().sequence_floor.raise(self.machine.numbering().next_sequence);
        state.session(self.slot).class.store(None);
        self.log = SendLog::default();
    }

    /// Whether the slot may be another session's by now, so that nothing must be committed.
    #[inline]
    pub fn is_erased(&self) -> bool {
        self.erased
    }
}

//! A session's READs and WRITEs, each of which goes ahead of a logged message.
//!
//! The message is stored and its transfer is not. One stored number, that of the last message whose
//! transfer succeeded, tells them apart: a later message that has lost its transfer, to a failure
//! or to a restart, is dropped when its turn comes. So no message follows a transfer that failed,
//! and no transfer is made twice.
//!
//! On RDMA the HCA keeps a message behind its transfer, so both are posted at once. On TCP the
//! message, and all behind it, waits for the peer's answer.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rds_proto::Transport;
use rds_proto::client::{Direction, Status};
use rds_proto::wire::{Extension, TransferRequest, Violation};

use super::send_log::Message;
use super::{Core, Envelope, Session};
use crate::events::Topic;
use crate::outbox::Outbox;
use crate::rdma::Registrar;
use crate::remote::Operation;
use crate::shared::Shared;
use crate::state::Journal;

/// Bounds what acks and heartbeats may have to wait behind in a send queue.
const WINDOW_TRANSFERS: usize = 32;
const WINDOW_BYTES: usize = 4 << 20;

struct Queued {
    operation: Operation,
    sequence: u64,
    envelope: Envelope,
    since: Instant,
}

/// What is to become of a message that names a transfer.
pub(super) enum Turn {
    Send,
    Drop,
    /// It, and all behind it, waits for a transfer to end.
    Wait,
    /// It waits for the answer to this request, which goes out now.
    Ask(TransferRequest),
}

#[derive(Default)]
pub(super) struct Transfers {
    /// The number of the last message whose transfer succeeded. It is stored.
    pub succeeded_through: u64,
    waiting: VecDeque<Queued>,
    started: VecDeque<Queued>,
    /// Clients hear of these after the next commit.
    ended: Vec<(Operation, Status)>,
    /// The HCA of the link.
    pub registrar: Option<Arc<Registrar>>,
    /// On TCP, what the peer is owed: whether its request was granted, and what it read.
    pub answer: Option<(bool, Vec<u8>)>,
}

impl Transfers {
    pub fn new(succeeded_through: u64) -> Self {
        Self { succeeded_through, ..Self::default() }
    }

    /// The bytes of the WRITE that [`Turn::Ask`] was for.
    pub fn append_written(&self, out: &mut Vec<u8>) {
        let asked = self.started.back().map(|queued| &queued.operation);
        if let Some(operation) = asked.filter(|it| it.transfer.direction == Direction::Write) {
            operation.bytes().view().append_to(out);
        }
    }

    fn end_oldest(&mut self, status: Status) {
        if let Some(Queued { operation, sequence, .. }) = self.started.pop_front() {
            if status == Status::Success {
                self.succeeded_through = sequence;
            }
            self.ended.push((operation, status));
        }
    }

    /// The oldest `count` of those under way have succeeded.
    pub fn succeeded(&mut self, count: usize) {
        (0..count).for_each(|_| self.end_oldest(Status::Success));
    }

    /// Takes the peer's answer on TCP.
    pub fn answered(&mut self, granted: bool, payload: &[u8]) -> Result<(), Violation> {
        let operation = &self.started.front().ok_or(Violation::Transfer)?.operation;
        let reads = granted && operation.transfer.direction == Direction::Read;
        if payload.len() != if reads { operation.bytes().len() } else { 0 } {
            return Err(Violation::Transfer);
        }
        if reads {
            operation.bytes().copy_from(payload);
        }
        self.end_oldest(if granted { Status::Success } else { Status::RemoteError });
        Ok(())
    }

    /// Cancels the transfers of `doomed` messages, unless they have begun.
    pub fn cancel(&mut self, doomed: impl Fn(&Envelope) -> bool) {
        for queued in std::mem::take(&mut self.waiting) {
            if doomed(&queued.envelope) {
                self.ended.push((queued.operation, Status::Cancelled));
            } else {
                self.waiting.push_back(queued);
            }
        }
    }

    /// After a commit: tells clients of the transfers that have ended.
    #[inline]
    pub fn report(&mut self) {
        self.ended.drain(..).for_each(|(operation, status)| operation.end(status));
    }

    fn has_room(&self, transport: Transport) -> bool {
        let bytes: usize = self.started.iter().map(|queued| queued.operation.bytes().len()).sum();
        let most = if transport == Transport::Rdma { WINDOW_TRANSFERS } else { 1 };
        self.started.len() < most && bytes < WINDOW_BYTES
    }

    fn post(&self, operation: &Operation, outbox: &mut Outbox) -> Result<(), String> {
        let registrar = self.registrar.as_ref().ok_or("the peer has no remote memory on TCP")?;
        let memory = operation.region().registered_with(registrar)?;
        let transfer = operation.transfer;
        let direction = match transfer.direction {
            Direction::Read => rds_verbs::Direction::Read,
            Direction::Write => rds_verbs::Direction::Write,
        };
        let (range, address, key) = (transfer.part.range(), transfer.address, transfer.key);
        let work = rds_verbs::Transfer::new(direction, &memory, range, address, key);
        outbox.push_transfer(work.ok_or("it lies outside its region")?);
        Ok(())
    }
}

impl Core {
    /// Whether the peer takes offers and transfers, if that is known.
    pub fn takes_transfers(&self) -> Option<bool> {
        if self.transport == Transport::Tcp { self.machine.copies_transfers() } else { Some(true) }
    }

    /// Puts a transfer ahead of the message that was just appended.
    pub fn attach_transfer(&mut self, operation: Operation, envelope: &Envelope) {
        let (sequence, since) = (self.machine.durable().next_sequence - 1, Instant::now());
        self.transfers.waiting.push_back(Queued {
            operation,
            sequence,
            envelope: *envelope,
            since,
        });
    }

    /// Starts the transfer that `message` names, if it can. An error says why it never will.
    pub(super) fn start_transfer(
        &mut self,
        message: &Message,
        outbox: &mut Outbox,
    ) -> Result<Turn, String> {
        let transfers = &mut self.transfers;
        if message.sequence <= transfers.succeeded_through {
            return Ok(Turn::Send);
        }
        let is_its = |queued: &Queued| queued.sequence == message.sequence;
        if transfers.started.back().is_some_and(is_its) {
            return Ok(Turn::Wait);
        }
        if !transfers.waiting.front().is_some_and(is_its) {
            return Ok(Turn::Drop);
        }
        let has_room = transfers.has_room(self.transport);
        let Some(queued) = has_room.then(|| transfers.waiting.pop_front()).flatten() else {
            return Ok(Turn::Wait);
        };
        let transfer = queued.operation.transfer;
        let is_mute = transfer.silent && message.record.length == 0 && !message.has_offer();
        let turn =
            if self.transport == Transport::Tcp && self.machine.copies_transfers() == Some(true) {
                Turn::Ask(TransferRequest {
                    writes: transfer.direction == Direction::Write,
                    key: transfer.key,
                    // No offer reaches that far.
                    address: transfer.address.try_into().unwrap_or(u32::MAX),
                    length: transfer.part.length,
                })
            } else if let Err(why) = transfers.post(&queued.operation, outbox) {
                transfers.ended.push((queued.operation, Status::OtherError));
                return Err(why);
            } else {
                Turn::Send
            };
        transfers.started.push_back(queued);
        if is_mute {
            self.log.kill(message, &mut self.credits);
        }
        Ok(if is_mute && matches!(turn, Turn::Send) { Turn::Drop } else { turn })
    }
}

impl Message {
    fn has_offer(&self) -> bool {
        self.envelope.extensions.iter().any(|it| matches!(it, Extension::RdmaDestination { .. }))
    }

    /// Whether a transfer goes ahead of it.
    #[inline]
    pub(super) fn names_transfer(&self) -> bool {
        let extensions = &self.envelope.extensions;
        !extensions.is_empty() && matches!(extensions.iter().next(), Some(Extension::Rdma { .. }))
    }
}

impl Session {
    /// The link's oldest `count` transfers have succeeded.
    pub fn transfers_succeeded(&self, count: usize, shared: &Shared, journal: &mut Journal) {
        let mut core = self.lock();
        core.transfers.succeeded(count);
        core.commit(journal);
        core.settle_with_sockets(shared);
    }

    /// The link is gone and touches no memory any more. If the peer `refused` its oldest transfer,
    /// that is why.
    pub fn link_down(&self, refused: bool, shared: &Shared) {
        let mut core = self.lock();
        core.machine.link_down();
        let transfers = &mut core.transfers;
        (transfers.registrar, transfers.answer) = (None, None);
        if refused {
            let text = "the peer refused a READ or WRITE, which resets the link";
            shared.events.warn(Topic::Link, self.key, text);
            transfers.end_oldest(Status::RemoteError);
        }
        transfers.report();
        transfers.started.clear();
    }

    /// Gives up the transfers that have waited for `patience` with no link.
    pub fn expire_transfers(&self, now: Instant, patience: Duration) {
        let mut core = self.lock();
        if core.machine.peer().is_none() {
            core.transfers.waiting.retain(|queued| now < queued.since + patience);
        }
    }
}

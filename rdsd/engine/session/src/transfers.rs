//! A session's READs and WRITEs, each of which goes ahead of a logged message.
//!
//! The message is stored, but its transfer is not. One stored number, that of the last message whose
//! transfer succeeded, makes up for that. A later message that has lost its transfer, to a failure or
//! to a restart, is dropped when its turn comes. So no message follows a transfer that failed, and
//! no transfer is made twice.
//!
//! A link that makes transfers itself keeps a message behind its transfer, so it is given both at
//! once. On any other link the transfer is a request in a frame, and the message waits for the
//! peer's answer, with all that is behind it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rds_proto::client::{Direction, Status, Transfer};
use rds_proto::wire::{TransferRequest, Violation};
use rdsd_base::{Operation, Registrar, RegistrationError, WorkRequest};
use rdsd_store::layout::{Envelope, Origin};

use crate::message::Message;

/// These two bound what acks and heartbeats may have to wait behind in a send queue.
const WINDOW_TRANSFERS: usize = 32;
const WINDOW_BYTES: usize = 4 << 20;

struct Queued {
    operation: Operation,
    sequence: u64,
    envelope: Envelope,
    since: Instant,
}

/// How a link makes transfers.
#[derive(Clone, Copy)]
pub enum Method<'a> {
    /// It makes them itself, in memory that this registers.
    Posted(&'a Arc<dyn Registrar>),
    /// The peer answers requests.
    Requested,
    /// It cannot.
    Unsupported,
}

/// Why a transfer will never be made.
#[derive(Debug, thiserror::Error)]
pub enum Unstartable {
    #[error("the peer has no remote memory on TCP")]
    Unsupported,
    #[error(transparent)]
    Registration(#[from] RegistrationError),
}

/// What is to be done at the turn of a message that follows a transfer.
pub enum Turn {
    /// Its transfer has succeeded, so it is sent.
    Send,
    /// It has lost its transfer, so it is dropped.
    Drop,
    /// It waits for a transfer to end, with all that is behind it.
    Wait,
    /// The link is given this, and the message may follow at once.
    Post(WorkRequest),
    /// This request is sent, and the message waits for the answer.
    Ask(TransferRequest),
    /// Its transfer has failed before it began, so it is dropped.
    Fail(Unstartable),
}

#[derive(Default)]
pub struct Transfers {
    /// The number of the last message whose transfer succeeded.
    succeeded_through: u64,
    waiting: VecDeque<Queued>,
    started: VecDeque<Queued>,
    /// Their sockets hear of these after the next commit.
    ended: Vec<(Operation, Status)>,
}

impl Transfers {
    pub fn new(succeeded_through: u64) -> Self {
        Self { succeeded_through, ..Self::default() }
    }

    /// What the session must store.
    #[inline]
    pub fn succeeded_through(&self) -> u64 {
        self.succeeded_through
    }

    /// Puts a transfer ahead of the message with number `sequence`, which is the last in the log.
    pub fn queue(&mut self, operation: Operation, sequence: u64, envelope: Envelope, now: Instant) {
        self.waiting.push_back(Queued { operation, sequence, envelope, since: now });
    }

    /// Starts the transfer that `message` follows, if it can.
    pub fn start(&mut self, message: &Message, method: Method<'_>) -> Turn {
        if message.origin != Origin::Sender || message.sequence <= self.succeeded_through {
            return Turn::Send;
        }
        let is_its = |queued: &Queued| queued.sequence == message.sequence;
        if self.started.back().is_some_and(is_its) {
            return Turn::Wait;
        }
        if !self.waiting.front().is_some_and(is_its) {
            return Turn::Drop;
        }
        let Some(queued) = self.has_room(method).then(|| self.waiting.pop_front()).flatten() else {
            return Turn::Wait;
        };
        let turn = begin(&queued.operation, method).unwrap_or_else(Turn::Fail);
        match turn {
            Turn::Fail(_) => self.ended.push((queued.operation, Status::OtherError)),
            _ => self.started.push_back(queued),
        }
        turn
    }

    fn has_room(&self, method: Method<'_>) -> bool {
        let bytes: usize = self.started.iter().map(|queued| queued.operation.bytes().len()).sum();
        let most = if matches!(method, Method::Posted(_)) { WINDOW_TRANSFERS } else { 1 };
        self.started.len() < most && bytes < WINDOW_BYTES
    }

    /// Whether any has been started and has not ended.
    pub fn any_under_way(&self) -> bool {
        !self.started.is_empty()
    }

    /// The transfer that was started last.
    pub fn newest(&self) -> Option<&Operation> {
        self.started.back().map(|queued| &queued.operation)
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

    /// Takes the peer's answer to a request.
    pub fn answered(&mut self, allowed: bool, payload: &[u8]) -> Result<(), Violation> {
        let operation = &self.started.front().ok_or(Violation::Transfer)?.operation;
        let reads = allowed && operation.transfer.direction == Direction::Read;
        if payload.len() != if reads { operation.bytes().len() } else { 0 } {
            return Err(Violation::Transfer);
        }
        if reads {
            operation.bytes().copy_from(payload);
        }
        self.end_oldest(if allowed { Status::Success } else { Status::RemoteError });
        Ok(())
    }

    /// Ends those under way, whose link is gone. The peer may have `refused` the oldest.
    pub fn link_down(&mut self, refused: bool) {
        if refused {
            self.end_oldest(Status::RemoteError);
        }
        self.ended.extend(self.started.drain(..).map(|it| (it.operation, Status::Dropped)));
    }

    /// Cancels the transfers of `doomed` messages, unless they have begun.
    pub fn cancel(&mut self, doomed: impl Fn(&Envelope) -> bool) {
        self.end_waiting(Status::Cancelled, |queued| doomed(&queued.envelope));
    }

    /// Gives up the transfers that have waited for `timeout`.
    pub fn expire(&mut self, now: Instant, timeout: Duration) {
        self.end_waiting(Status::Dropped, |queued| now >= queued.since + timeout);
    }

    /// Gives up the transfers that have not begun.
    pub fn drop_waiting(&mut self) {
        self.end_waiting(Status::Dropped, |_| true);
    }

    fn end_waiting(&mut self, status: Status, ends: impl Fn(&Queued) -> bool) {
        for queued in std::mem::take(&mut self.waiting) {
            if ends(&queued) {
                self.ended.push((queued.operation, status));
            } else {
                self.waiting.push_back(queued);
            }
        }
    }

    /// After a commit: takes the transfers that have ended.
    #[inline]
    pub fn take_ended(&mut self) -> impl Iterator<Item = (Operation, Status)> {
        self.ended.drain(..)
    }
}

fn begin(operation: &Operation, method: Method<'_>) -> Result<Turn, Unstartable> {
    let Transfer { direction, part, key, address, .. } = operation.transfer;
    match method {
        Method::Posted(registrar) => Ok(Turn::Post(WorkRequest {
            direction,
            local: operation.region.local_key(registrar)?,
            range: part.range(),
            remote_key: key,
            remote_address: address,
        })),
        Method::Requested => Ok(Turn::Ask(TransferRequest {
            writes: direction == Direction::Write,
            key,
            // No offer reaches that far, so the peer will refuse it.
            address: address.try_into().unwrap_or(u32::MAX),
            length: part.length,
        })),
        Method::Unsupported => Err(Unstartable::Unsupported),
    }
}

//! How a socket's messages get into a session, and how much of the budget they may take.

use std::time::Instant;

use parking_lot::MutexGuard;
use rds_proto::client::RunReader;
use rds_proto::memory::View;
use rdsd_base::{Capabilities, Loan, Operation};
use rdsd_store::layout::{Account, Envelope};
use rdsd_store::{Allowance, Exhausted, Journal, Principal, SocketId};

use crate::Session;
use crate::core::Core;
use crate::send_log::SendLog;

/// Why a message was not logged. Each names the limit that has no room for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    /// The link is live. The socket is in line for the room that acks free, and is woken at its
    /// turn. It must call [`Session::leave_line`] once it no longer waits.
    Turn(Exhausted),
    /// The port's messages are being parked, or the peer has yet to answer a first dial.
    Delay(Exhausted),
    /// A dial has failed, and there has been no link since.
    OutOfReach(Exhausted),
}

/// The payload of a message that is to be logged.
pub enum Payload<'a> {
    /// It is to be copied.
    Copied(View<'a>),
    /// It stays in its ring, for a link that [`Appender::sends_at_once`] has described.
    Lent(Loan),
}

/// A session that is locked for a run of messages from one socket. [`Appender::commit`] must follow.
pub struct Appender<'a> {
    pub(crate) session: &'a Session,
    pub(crate) core: MutexGuard<'a, Core>,
}

impl Appender<'_> {
    /// Logs a message of `socket`, if `user`'s budget has room for it.
    #[inline(always)]
    pub fn append(
        &mut self,
        (user, socket): (Principal, SocketId),
        envelope: Envelope,
        payload: Payload<'_>,
    ) -> Result<(), Shortage> {
        self.core.may_have_tos |= envelope.tos != 0;
        self.core.deadlines.note(envelope.deadline);
        let Core { machine, log, parking, turns, storage, is_out_of_reach, .. } = &mut *self.core;
        let message = machine.number(envelope);
        let append = |allowance| {
            let payer = (Account::Send(user), allowance);
            match payload {
                Payload::Copied(bytes) => log.append(storage, payer, &message, bytes),
                Payload::Lent(loan) => log.append_lent(storage, payer, &message, loan),
            }
        };
        if machine.peer().is_some() && !parking.diverts(envelope.destination_port) {
            turns.take((user, socket), || append(Allowance::Fair)).map_err(Shortage::Turn)?;
        } else {
            let shortage = if *is_out_of_reach { Shortage::OutOfReach } else { Shortage::Delay };
            // Even where the log has room that is paid for, since parking copies the message out.
            let allowance = Allowance::ThreeQuarters;
            storage.pool.check((Account::Send(user), allowance), 0, 0).map_err(shortage)?;
            append(allowance).map_err(shortage)?;
        }
        machine.advance_sequence(1);
        Ok(())
    }

    /// The link that will send a message for `port` as soon as it can, if there is one.
    #[inline]
    pub fn sends_at_once(&self, port: u16) -> Option<&Capabilities> {
        let Core { machine, parking, link, .. } = &*self.core;
        let link = link.as_ref().filter(|_| machine.peer().is_some() && !parking.diverts(port))?;
        Some(&link.capabilities)
    }

    /// Logs as much of a run of small messages as one frame can carry, in that frame's form, or else
    /// none. `wants_ack` is asked with the length of their payloads.
    #[inline]
    pub fn append_bundle(
        &mut self,
        user: Principal,
        envelope: Envelope,
        run: &mut RunReader<'_>,
        wants_ack: impl FnOnce(u64) -> bool,
    ) {
        let is_sent_at_once = self.sends_at_once(envelope.destination_port).is_some();
        let Core { machine, log, turns, storage, may_have_tos, deadlines, .. } = &mut *self.core;
        if is_sent_at_once && machine.may_pack() && turns.is_idle() {
            *may_have_tos |= envelope.tos != 0;
            deadlines.note(envelope.deadline);
            let (payer, first) = ((Account::Send(user), Allowance::Fair), machine.number(envelope));
            log.append_bundle(storage, payer, first, run, wants_ack);
            machine.advance_sequence(run.taken().0);
        }
    }

    /// Whether the session has any message that `socket` sent with this `tos`.
    pub fn has_messages_of(&self, socket: SocketId, tos: u8) -> bool {
        let Core { log, parking, may_have_tos, .. } = &*self.core;
        let is_shared = self.session.key.tos == 0;
        let has_any = |log: &SendLog| {
            let mut envelopes = log.messages().map(|message| message.envelope);
            envelopes.any(|it| it.owner == Some(socket) && (!is_shared || it.tos == tos))
        };
        (!is_shared || tos == 0 || *may_have_tos)
            && (has_any(log) || parking.has_messages_of(socket) && has_any(&parking.log))
    }

    /// Whether one that has been given up may still arrive by this session, whose ToS is another.
    pub fn has_straggler_of(&self, socket: SocketId, tos: u8) -> bool {
        self.core.stragglers.has(socket, tos)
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

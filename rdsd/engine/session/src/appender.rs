//! How a socket's messages get into a session, and how much of the budget they may take.

use std::time::Instant;

use parking_lot::MutexGuard;
use rds_proto::memory::View;
use rdsd_base::Operation;
use rdsd_store::layout::{Account, Envelope};
use rdsd_store::{Allowance, Exhausted, Journal, SocketId, Uid};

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
        (user, socket): (Uid, SocketId),
        envelope: Envelope,
        payload: View<'_>,
    ) -> Result<(), Shortage> {
        self.core.may_have_tos |= envelope.tos != 0;
        let Core { machine, log, parking, turns, storage, is_out_of_reach, .. } = &mut *self.core;
        let message = machine.number(envelope);
        let mut append =
            |allowance| log.append(storage, (Account::Send(user), allowance), &message, payload);
        if machine.peer().is_some() && !parking.diverts(envelope.destination_port) {
            turns.take((user, socket), || append(Allowance::Fair)).map_err(Shortage::Turn)?;
        } else {
            let shortage = if *is_out_of_reach { Shortage::OutOfReach } else { Shortage::Delay };
            // Even where the log has room that is paid for, since parking copies the message out.
            let allowance = Allowance::ThreeQuarters;
            storage.pool.check((Account::Send(user), allowance), 0, 0).map_err(shortage)?;
            append(allowance).map_err(shortage)?;
        }
        machine.advance_sequence();
        Ok(())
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

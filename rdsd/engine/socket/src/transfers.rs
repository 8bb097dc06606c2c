//! Tells a client how far its transfers have got, and the messages that ask for a receipt, through their tickets.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use rds_proto::client::{Receipt, Status, TICKETS, Ticket, Tickets};
use rds_proto::counters::Counter;
use rdsd_store::crash;

use crate::{Endpoint, Fault};

/// The daemon's side of a socket's tickets. Any thread may use it, under any lock.
pub struct Transfers {
    endpoint: Arc<Endpoint>,
    under_way: AtomicUsize,
    /// A transfer has ended with a completion, and the client has yet to be nudged.
    nudge_due: AtomicBool,
}

impl Transfers {
    pub(crate) fn new(endpoint: Arc<Endpoint>) -> Self {
        Self { endpoint, under_way: AtomicUsize::new(0), nudge_due: AtomicBool::new(false) }
    }

    #[inline]
    fn tickets(&self) -> &Tickets {
        &self.endpoint.header().tickets
    }

    /// Whether a transfer in the ring is still to be made. If not, a recovery has ended it.
    pub fn is_pending(&self, ticket: Ticket) -> Result<bool, Fault> {
        let is_pending = self.tickets().is_submitted(ticket);
        if is_pending && self.under_way.load(SeqCst) >= TICKETS {
            return Err(Fault::Tickets);
        }
        Ok(is_pending)
    }

    /// Takes a pending transfer. From now on a restart ends it, so it is never made twice.
    pub fn begin(&self, ticket: Ticket) {
        self.under_way.fetch_add(1, SeqCst);
        self.tickets().mark_taken(ticket);
        crash::step();
    }

    /// Reports the end of a transfer of `bytes`.
    pub fn end(&self, ticket: Ticket, status: Status, bytes: u32) {
        let counters = &self.endpoint.counters;
        if status == Status::Success {
            counters.add(Counter::Transfers, 1);
            counters.add(Counter::TransferBytes, bytes.into());
        } else {
            counters.add(Counter::TransferErrors, 1);
        }
        self.under_way.fetch_sub(1, SeqCst);
        self.report(ticket, status);
    }

    /// Takes the ticket of a message that has no transfer, unless a recovery has ended it.
    pub fn take_receipt(&self, ticket: Ticket) -> Option<Receipt> {
        self.tickets().is_submitted(ticket).then(|| {
            self.tickets().mark_taken(ticket);
            crash::step();
            ticket.receipt()
        })
    }

    /// Reports the fate of that message, unless one has been reported.
    pub fn end_receipt(&self, receipt: Receipt, status: Status) {
        if let Some(ticket) = self.tickets().find_taken(receipt) {
            self.report(ticket, status);
        }
    }

    fn report(&self, ticket: Ticket, status: Status) {
        let notifier = &self.endpoint.notifier;
        crash::step();
        if self.tickets().end(ticket, status) {
            crash::step();
            self.nudge_due.store(true, SeqCst);
            notifier.wake_readers();
            notifier.wake_worker();
        } else if notifier.is_plugged() {
            // Its ticket is free, which may be all that the client waits for.
            notifier.wake_worker();
        }
        notifier.wake_senders();
    }

    /// Ends a transfer that is still in the ring, unless it has ended already.
    pub(crate) fn refuse(&self, ticket: Ticket, status: Status) {
        if self.tickets().is_submitted(ticket) {
            self.begin(ticket);
            self.end(ticket, status, 0);
        }
    }

    /// Worker: calls `nudge` if a completion waits that `poll` may not show. Says whether there was
    /// cause to look.
    #[inline]
    pub fn announce_completions(&self, nudge: impl FnOnce()) -> bool {
        let due = self.nudge_due.load(Relaxed) && self.nudge_due.swap(false, SeqCst)
            || self.tickets().take_nudge_request();
        if due && self.tickets().any_ended() {
            nudge();
        }
        due
    }

    /// Recovery: ends the transfers that the last daemon took.
    pub(crate) fn recover(&self) {
        self.endpoint.counters.add(Counter::TransferErrors, self.tickets().recover());
        self.nudge_due.store(self.tickets().any_ended(), SeqCst);
    }
}

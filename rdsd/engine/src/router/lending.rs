//! Decides whether a socket's large messages are sent from its ring, or copied to the log.

use std::sync::Arc;

use rds_proto::client::{Entry, RING_BYTES};
use rdsd_base::{Loan, LocalKey};
use rdsd_session::{Appender, SMALL_BYTES};
use rdsd_socket::{Drain, Socket};

use super::Router;
use crate::Report;
use crate::runtime::ReportKind;

/// Registering a ring costs about as much as copying it once. So it is asked for after this much has
/// been copied for want of it.
const BUSY_BYTES: usize = RING_BYTES;

/// What a socket's worker remembers for that decision.
#[derive(Default)]
pub(super) struct Lending {
    copied_bytes: usize,
    /// During a run for a queue pair: how its HCA names the ring, once that has been looked up.
    key: Option<LocalKey>,
}

impl Lending {
    /// Lends the payload of the next entry, if the session's link can send it from the ring.
    #[inline]
    pub fn lend(
        &mut self,
        (router, socket): (&Router, &Socket),
        (drain, entry): (&Drain<'_>, &Entry<'_>),
        appender: &Appender<'_>,
    ) -> Option<Loan> {
        let lender = &socket.endpoint.lender;
        if entry.payload.len() <= SMALL_BYTES
            || !entry.attachment.is_empty()
            || lender.is_recalling()
        {
            return None;
        }
        let Some(registrar) = &appender.sends_at_once(entry.record.port)?.registrar else {
            return Some(drain.lend(entry, None));
        };
        self.key = self.key.take().or_else(|| lender.key_for(registrar));
        if self.key.is_some() {
            return Some(drain.lend(entry, self.key.clone()));
        }
        self.copied_bytes += entry.payload.len();
        if self.copied_bytes >= BUSY_BYTES {
            self.copied_bytes = 0;
            let busy =
                ReportKind::RingBusy { socket: socket.id(), registrar: Arc::clone(registrar) };
            router.runtime.report(Report(busy));
        }
        None
    }

    /// The next run may be for another HCA.
    pub fn end_run(&mut self) {
        self.key = None;
    }
}

//! A socket's side of remote memory: requests for regions and offers, and the ends of transfers.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rds_proto::Transport;
use rds_proto::client::{
    Binding, Extent, GRANULE_BYTES, MAPPING_BYTES, Refusal, Reply, Status, TICKETS, Terms, Ticket,
};
use rds_proto::counters::Counter;

use super::route::Route;
use super::{Fault, Socket, wake};
use crate::events::Topic;
use crate::rdma::Registrar;
use crate::remote::Region;
use crate::shared::Shared;
use crate::state::{Journal, crash};

/// The HCA that the socket's offers go through, if it uses RDMA.
fn registrar_of(binding: Binding, shared: &Shared) -> Result<Option<Arc<Registrar>>, Refusal> {
    let transport = shared.addresses.read().transport(binding.host).unwrap_or(binding.transport);
    let registrar = || shared.remote.registrars.read().get(&binding.host).cloned();
    (transport == Transport::Rdma).then(|| registrar().ok_or(Refusal::NoDevice)).transpose()
}

fn count_quota_hit(refusal: &Refusal, shared: &Shared) {
    let is_limit = matches!(refusal, Refusal::UserRegionBytes | Refusal::DaemonRegionBytes);
    shared.counters.add(Counter::QuotaHits, is_limit.into());
}

/// The reply to a request to reach a host.
pub(super) fn reach(route: Route) -> Result<Reply, Refusal> {
    let known = match route {
        Route::Local(_) => Some(true),
        Route::Remote(session) => session.lock().takes_transfers(),
    };
    if known == Some(false) {
        Err(Refusal::NoRemoteMemory)
    } else {
        Ok([known.is_some().into(), 0])
    }
}

impl Socket {
    fn region(&self, extent: Extent, shared: &Shared) -> Result<Arc<Region>, Refusal> {
        let opened = self.regions.lock().open(extent, self.mapping_fd(), self.owner.uid, shared);
        opened.inspect_err(|refusal| count_quota_hit(refusal, shared))
    }

    pub(super) fn allocate(
        &self,
        binding: Binding,
        extent: Extent,
        shared: &Shared,
    ) -> Result<(), Refusal> {
        let region = self.region(extent, shared)?;
        // With its HCA away, the region is registered for its first transfer instead.
        if let Ok(Some(registrar)) = registrar_of(binding, shared)
            && let Err(why) = region.registered_with(&registrar)
        {
            shared.events.warn(Topic::Socket, self, format_args!("no region made: {why}"));
            drop(region);
            return self.release(extent).and(Err(Refusal::Registration));
        }
        Ok(())
    }

    pub(super) fn release(&self, extent: Extent) -> Result<(), Refusal> {
        self.regions.lock().close(extent)?;
        let range = extent.range();
        let end = range.end.next_multiple_of(GRANULE_BYTES);
        self.file.discard(MAPPING_BYTES + range.start..MAPPING_BYTES + end);
        Ok(())
    }

    /// The request's number is the offer's serial number, which no restart makes ambiguous.
    pub(super) fn offer(
        self: &Arc<Self>,
        number: u64,
        binding: Binding,
        terms: Terms,
        shared: &Shared,
    ) -> Result<Reply, Refusal> {
        let place = (binding.host, registrar_of(binding, shared)?);
        let region = self.region(terms.region, shared)?;
        let made = shared.remote.offers.make((self, number), place, region, terms, shared);
        let cookie = made.inspect_err(|refusal| count_quota_hit(refusal, shared))?;
        self.counters.add(Counter::Offers, 1);
        Ok([cookie.to_bits(), number])
    }

    /// The region for a transfer in the ring, or none if that transfer has ended instead.
    pub(super) fn admit_transfer(
        &self,
        extent: Extent,
        ticket: Ticket,
        shared: &Shared,
    ) -> Result<Option<Arc<Region>>, Fault> {
        if !self.mapping().header.tickets.is_submitted(ticket) {
            return Ok(None);
        }
        if self.transfers_under_way.load(SeqCst) >= TICKETS {
            return Err(Fault::Tickets);
        }
        let region = self.region(extent, shared).inspect_err(|refusal| {
            shared.events.warn(Topic::Socket, self, format_args!("transfer not made: {refusal}"));
            self.refuse_transfer(ticket, Status::OtherError);
        });
        Ok(region.ok())
    }

    /// Ends a transfer that is still in the ring.
    pub(super) fn refuse_transfer(&self, ticket: Ticket, status: Status) {
        if self.mapping().header.tickets.is_submitted(ticket) {
            self.begin_transfer(ticket);
            self.end_transfer(ticket, status, 0);
        }
    }

    /// From now on a restart ends the transfer.
    pub fn begin_transfer(&self, ticket: Ticket) {
        self.transfers_under_way.fetch_add(1, SeqCst);
        self.mapping().header.tickets.mark_taken(ticket);
        crash::step();
    }

    /// Reports the end of a transfer of `bytes`. Any thread may call this, under any lock.
    pub fn end_transfer(&self, ticket: Ticket, status: Status, bytes: u32) {
        if status == Status::Success {
            self.counters.add(Counter::Transfers, 1);
            self.counters.add(Counter::TransferBytes, bytes.into());
        } else {
            self.counters.add(Counter::TransferErrors, 1);
        }
        self.transfers_under_way.fetch_sub(1, SeqCst);
        let header = self.mapping().header;
        crash::step();
        if header.tickets.end(ticket, status) {
            crash::step();
            self.completion_due.store(true, SeqCst);
            wake(&header.signals.readable);
            self.poke();
        }
        wake(&header.signals.writable);
    }

    /// Raises `POLLIN` for completions that are still unread. Says whether any was new.
    pub(super) fn announce_completions(
        self: &Arc<Self>,
        shared: &Shared,
        journal: &mut Journal,
    ) -> bool {
        let tickets = &self.mapping().header.tickets;
        let due = self.completion_due.load(Relaxed) && self.completion_due.swap(false, SeqCst)
            || tickets.take_nudge_request();
        if due && tickets.any_ended() {
            self.nudge(shared, journal);
        }
        due
    }

    /// Recovery: ends the transfers that the last daemon took.
    pub(super) fn recover_transfers(&self) {
        self.counters.add(Counter::TransferErrors, self.mapping().header.tickets.recover());
        self.completion_due.store(self.mapping().header.tickets.any_ended(), SeqCst);
    }
}

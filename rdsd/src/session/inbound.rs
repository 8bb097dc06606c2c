//! Takes a batch of frames from a link: delivers messages, publishes maps and credits acks.
//!
//! Consecutive messages for one port form a run. It is committed together with the expected
//! sequence number, so after a crash a message is either delivered or still to come.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use parking_lot::MutexGuard;
use rds_proto::Transport;
use rds_proto::client::{Cookie, Direction, Incoming, Verdict};
use rds_proto::counters::Counter;
use rds_proto::session::{Arrival, Content, Greeting, Peer};
use rds_proto::wire::{
    Extension, Extensions, Header, PING_PORT, PROBE_PORT, Packed, TransferRequest, Unpacker,
    Violation,
};

use super::{Core, Session};
use crate::events::Topic;
use crate::link::FrameSink;
use crate::shared::Shared;
use crate::socket::{Delivery, Load, SocketId};
use crate::state::Journal;

/// What a batch came to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    /// Set if the link's first frame was in it.
    pub greeted_by: Option<Peer>,
    /// Whether it carried or acknowledged messages, as heartbeats and maps do not.
    pub traffic: bool,
}

/// The sink for one batch. [`Inbound::finish`] must follow, even after an error.
pub struct Inbound<'a> {
    session: &'a Session,
    /// Taken with the first frame, so that polling an idle link locks nothing.
    batch: Option<Batch<'a>>,
    context: Option<(&'a Shared, &'a mut Journal)>,
    now: Instant,
}

struct Batch<'a> {
    session: &'a Session,
    core: MutexGuard<'a, Core>,
    shared: &'a Shared,
    journal: &'a mut Journal,
    /// The run's port, and its socket if it has one.
    run: Option<(u16, Option<Delivery<'a>>)>,
    acknowledged: u64,
    frames: u64,
    received: Load,
    outcome: Outcome,
}

impl<'a> Inbound<'a> {
    /// Prepares for a batch.
    pub fn new(
        session: &'a Session,
        shared: &'a Shared,
        journal: &'a mut Journal,
        now: Instant,
    ) -> Self {
        Self { session, batch: None, context: Some((shared, journal)), now }
    }

    /// Commits the batch. Bytes that `arrived` show the peer alive even if they ended no frame.
    pub fn finish(self, arrived: bool) -> Outcome {
        if arrived && self.batch.is_none() {
            self.session.lock().machine.handle_activity(self.now);
        }
        self.batch.map(Batch::finish).unwrap_or_default()
    }
}

impl FrameSink for Inbound<'_> {
    fn frame(&mut self, header: &Header, payload: &[u8]) -> Result<ControlFlow<()>, Violation> {
        let now = self.now;
        self.batch().frame(header, payload, now)
    }

    fn transferred(&mut self, count: usize) {
        let batch = self.batch();
        batch.core.transfers.succeeded(count);
        batch.report_transfers();
    }
}

impl<'a> Inbound<'a> {
    #[inline]
    fn batch(&mut self) -> &mut Batch<'a> {
        self.batch.get_or_insert_with(|| {
            let (shared, journal) = self.context.take().expect("taken once, with the batch");
            Batch {
                session: self.session,
                core: self.session.lock(),
                shared,
                journal,
                run: None,
                acknowledged: 0,
                frames: 0,
                received: Load::default(),
                outcome: Outcome::default(),
            }
        })
    }
}

impl Batch<'_> {
    fn frame(
        &mut self,
        header: &Header,
        payload: &[u8],
        now: Instant,
    ) -> Result<ControlFlow<()>, Violation> {
        let reaction = self.core.machine.handle_header(header, now)?;
        if self.core.machine.peer_never_resends() {
            // This may be the frame that was left unread, offered again.
            self.core.blocked_on = None;
        }
        if let Some(greeting) = reaction.greeting {
            self.greet(greeting);
        }
        self.acknowledged = self.acknowledged.max(reaction.acknowledged.unwrap_or(0));
        let counters = &self.session.counters;
        match reaction.content {
            Content::Nothing => counters.add(Counter::AcksReceived, 1),
            Content::Map => {
                if let Ok(map) = payload.try_into() {
                    self.shared.congestion.replace(self.session.key.remote, map);
                }
                counters.add(Counter::MapsReceived, 1);
            }
            Content::Message => {
                let Header { source_port, destination_port, .. } = *header;
                let message = Packed { source_port, destination_port, payload };
                if self.message(header.sequence, header, message).is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
            Content::Packed => {
                // Only an rdsd packs, and from one a message is deferred, never left unread.
                for (sequence, message) in (header.sequence..).zip(Unpacker(payload)) {
                    let _ = self.message(sequence, header, message?);
                }
            }
            Content::TransferRequest(request) => self.serve_transfer(request, payload)?,
            Content::TransferAnswer(granted) => {
                self.core.transfers.answered(granted, payload)?;
                self.report_transfers();
            }
        }
        self.frames += 1;
        Ok(ControlFlow::Continue(()))
    }

    /// A client hears of a transfer's end before it gets any message that came later.
    fn report_transfers(&mut self) {
        self.outcome.traffic = true;
        self.commit();
        self.core.transfers.report();
    }

    /// Does by copying what an HCA would do for the peer.
    fn serve_transfer(
        &mut self,
        request: TransferRequest,
        payload: &[u8],
    ) -> Result<(), Violation> {
        if self.core.transfers.answer.is_some() {
            return Err(Violation::Transfer);
        }
        let TransferRequest { writes, key, address, length } = request;
        let direction = if writes { Direction::Write } else { Direction::Read };
        let name = (self.session.key.local, key);
        let grant = self.shared.remote.offers.grant(name, direction, address.into(), length);
        let mut read = Vec::new();
        match &grant {
            Some(grant) if writes => grant.bytes().copy_from(payload),
            Some(grant) => grant.bytes().view().append_to(&mut read),
            None => {}
        }
        self.core.transfers.answer = Some((grant.is_some(), read));
        self.outcome.traffic = true;
        Ok(())
    }

    /// The offer that a message brings, and the use-once offer that it ends.
    #[cold]
    fn read_extensions(
        &self,
        extensions: &Extensions,
        port: u16,
    ) -> (Incoming, Option<(SocketId, u64)>) {
        let (mut incoming, mut used, host) = (Incoming::default(), None, self.session.key.local);
        for extension in extensions.iter() {
            match extension {
                Extension::RdmaDestination { key, offset } => {
                    incoming.offer = Some(Cookie::new(key, offset));
                }
                Extension::Rdma { key } => {
                    used = self.shared.remote.offers.find_use_once((host, key));
                    let receiver = self.shared.sockets.bound_to(host, port).map(|socket| socket.id);
                    let own = used.filter(|(owner, _)| Some(*owner) == receiver);
                    incoming.used_serial = own.map_or(0, |(_, serial)| serial);
                }
                _ => {}
            }
        }
        (incoming, used)
    }

    fn greet(&mut self, greeting: Greeting) {
        self.outcome.greeted_by = Some(greeting.peer);
        if let Some(last) = greeting.abandon_through {
            let core = &mut *self.core;
            let dropped = core.log.remove_through(last, &mut core.credits);
            self.session.counters.add(Counter::PeerRestarts, 1);
            self.session.counters.add(Counter::Abandoned, dropped);
            let text = format_args!(
                "the peer has lost its state; {dropped} messages that it had not acknowledged are \
                 not sent again, since they may have arrived"
            );
            self.shared.events.warn(Topic::Link, self.session.key, text);
        }
        if greeting.owes_probe_reply {
            self.pong(PROBE_PORT);
        }
    }

    /// Queues a pong, in sequence like any message. A peer that pings and never acknowledges gets
    /// none once its budget is nearly spent; the rest of that is kept for fences.
    fn pong(&mut self, port: u16) {
        let is_probe = port == PROBE_PORT && self.core.transport == Transport::Tcp;
        let extensions = Extensions::of(is_probe.then_some(Extension::Paths(1)));
        let (storage, account) = (&self.shared.storage, self.session.control_account());
        if storage.pool.check(account, 2).is_ok() {
            let _ = self.core.append_control(storage, account, (PING_PORT, port), extensions);
        }
    }

    #[inline(always)]
    fn message(&mut self, sequence: u64, header: &Header, message: Packed<'_>) -> ControlFlow<()> {
        self.outcome.traffic = true;
        match self.core.machine.handle_message(sequence, header) {
            Arrival::Fresh => return self.fresh(sequence, header, message),
            Arrival::Duplicate => self.session.counters.add(Counter::Duplicates, 1),
            Arrival::Deferred => self.session.counters.add(Counter::Deferred, 1),
        }
        ControlFlow::Continue(())
    }

    #[inline(always)]
    fn fresh(&mut self, sequence: u64, header: &Header, message: Packed<'_>) -> ControlFlow<()> {
        let Packed { source_port, destination_port, payload } = message;
        let (incoming, used) = match &header.extensions {
            none if none.is_empty() => (Incoming::default(), None),
            extensions => self.read_extensions(extensions, destination_port),
        };
        if destination_port == PING_PORT {
            self.session.counters.add(Counter::PingsReceived, 1);
            // As in Linux. Pings cost no send buffer, so a pinger that never reads would otherwise
            // fill its host's overflow budget.
            let pinger = self.shared.congestion.board().check(self.session.key.remote, source_port);
            if source_port != PING_PORT && pinger == Verdict::Clear {
                self.pong(source_port);
            }
        } else if source_port == PING_PORT && self.is_own_pong(destination_port) {
            // Nobody is waiting for it.
        } else {
            let remote = self.session.key.remote;
            match self.run_for(destination_port) {
                Some(delivery) => {
                    if delivery.push(remote, source_port, incoming, payload.into()).is_err() {
                        let socket = Arc::downgrade(delivery.socket());
                        self.core.blocked_on = Some(socket);
                        return self.no_room();
                    }
                }
                None => self.session.counters.add(Counter::Unbound, 1),
            }
            self.received += Load::of(payload.len());
        }
        // Only now: a message that found no room comes again, and must still name the offer.
        if let Some((owner, serial)) = used {
            self.shared.remote.offers.revoke(owner, serial);
        }
        self.core.machine.delivered(sequence);
        ControlFlow::Continue(())
    }

    fn is_own_pong(&mut self, port: u16) -> bool {
        let fence = self.core.machine.handle_pong(port);
        self.acknowledged = self.acknowledged.max(fence.unwrap_or(0));
        fence.is_some() || port == PROBE_PORT
    }

    fn no_room(&mut self) -> ControlFlow<()> {
        self.outcome.traffic = self.received.messages > 0;
        if self.core.machine.peer_never_resends() {
            return ControlFlow::Break(());
        }
        self.core.machine.defer();
        self.session.counters.add(Counter::Deferred, 1);
        self.shared.counters.add(Counter::QuotaHits, 1);
        let text = "messages wait at the peer: a receiver has reached the limit on unread data \
                    (limits.overflow_bytes_per_user or limits.overflow_bytes)";
        self.shared.events.warn(Topic::Link, self.session.key, text);
        ControlFlow::Continue(())
    }
}

impl<'a> Batch<'a> {
    #[inline(always)]
    fn run_for(&mut self, port: u16) -> Option<&mut Delivery<'a>> {
        if self.run.as_ref().is_none_or(|run| run.0 != port) {
            if self.run.is_some() {
                self.commit();
            }
            let socket = self.shared.sockets.bound_to(self.session.key.local, port);
            self.run = Some((port, socket.and_then(|socket| socket.open_delivery(self.shared))));
        }
        self.run.as_mut()?.1.as_mut()
    }

    fn commit(&mut self) {
        self.core.persist(self.journal);
        match self.run.take().and_then(|run| run.1) {
            Some(delivery) => {
                // The map must leave before the ack of the message that congested the port.
                if delivery.commit(self.journal).is_some_and(|stall| stall > self.core.told_serial)
                {
                    self.session.map_due.store(true, SeqCst);
                }
            }
            None => self.journal.commit(),
        }
        self.core.committed();
    }

    fn finish(mut self) -> Outcome {
        // The run goes first: a client is waiting for it, and nobody for the walk over the log.
        self.commit();
        let core = &mut *self.core;
        if self.acknowledged != 0 {
            self.outcome.traffic |=
                core.log.remove_through(self.acknowledged, &mut core.credits) > 0;
            core.commit(self.journal);
        }
        core.settle_with_sockets(self.shared);
        let counters = &self.session.counters;
        counters.add(Counter::FramesReceived, self.frames);
        counters.add(Counter::MessagesReceived, self.received.messages);
        counters.add(Counter::BytesReceived, self.received.bytes);
        self.outcome
    }
}

//! Takes a batch of frames from a link: delivers messages, publishes maps and credits acks.
//!
//! Consecutive messages for one port form a run. A run is committed together with the expected
//! sequence number, so after a crash each message has either been delivered or is still to come.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use parking_lot::MutexGuard;
use rds_proto::client::{Atomic, Cookie, DropCause, Incoming, PeerChange};
use rds_proto::counters::Counter;
use rds_proto::memory::Span;
use rds_proto::wire::{
    Extension, Extensions, Header, PING_PORT, PROBE_PORT, Packed, Unpacker, Violation, flag,
};
use rdsd_base::{FrameSink, Load, OfferId, Peer, Topic};
use rdsd_store::{Journal, SocketId};

use crate::core::{Answer, Core};
use crate::handshake::Greeter;
use crate::machine::{Arrival, Content};
use crate::{Delivery, LocalHost, Session};

/// For how many pairs of ports at a time a peer is told that its messages found no socket.
const MAX_UNBOUND_NOTICES: usize = 64;

/// What a batch came to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    /// What the peer is, if the batch has ended the link's handshake.
    pub greeted_by: Option<Peer>,
    /// Whether the batch carried or acknowledged messages. Heartbeats and maps do not count.
    pub traffic: bool,
    /// What it has delivered.
    pub received: Load,
    /// Whether the conductor must be told to read [`Session::peer_paths`].
    pub has_new_paths: bool,
}

/// Takes one batch of frames. [`Inbound::finish`] must follow, even after an error.
pub struct Inbound<'a, H: LocalHost> {
    session: &'a Session,
    host: &'a H,
    now: Instant,
    /// It goes to the batch.
    journal: Option<&'a mut Journal>,
    /// It begins with the first frame, so that polling an idle link locks nothing.
    batch: Option<Batch<'a, H>>,
}

impl<'a, H: LocalHost> Inbound<'a, H> {
    #[inline]
    pub(crate) fn new(
        session: &'a Session,
        host: &'a H,
        journal: &'a mut Journal,
        now: Instant,
    ) -> Self {
        Self { session, host, now, journal: Some(journal), batch: None }
    }

    #[inline]
    fn batch(&mut self) -> &mut Batch<'a, H> {
        self.batch.get_or_insert_with(|| Batch {
            session: self.session,
            core: self.session.core.lock(),
            host: self.host,
            journal: self.journal.take().expect("taken once, for the batch"),
            run: None,
            acknowledged: 0,
            frames: 0,
            received: Load::default(),
            outcome: Outcome::default(),
        })
    }

    /// Commits the batch. If any bytes `arrived`, the peer is alive even if they ended no frame.
    #[inline]
    pub fn finish(self, arrived: bool) -> Outcome {
        if arrived && self.batch.is_none() {
            self.session.core.lock().machine.handle_partial_frame(self.now);
        }
        self.batch.map(Batch::finish).unwrap_or_default()
    }
}

impl<H: LocalHost> FrameSink for Inbound<'_, H> {
    fn frame(&mut self, header: &Header, payload: &[u8]) -> Result<ControlFlow<()>, Violation> {
        let now = self.now;
        self.batch().frame(header, payload, now)
    }

    fn place(
        &mut self,
        header: &Header,
        lengths: &[u32],
        read: &mut dyn FnMut(&mut [Span<'_>]) -> bool,
    ) -> Result<usize, Violation> {
        let now = self.now;
        self.batch().place(header, lengths, read, now)
    }

    fn transferred(&mut self, count: usize) {
        let batch = self.batch();
        batch.core.transfers.succeeded(count);
        batch.report_transfers();
    }
}

struct Batch<'a, H: LocalHost> {
    session: &'a Session,
    core: MutexGuard<'a, Core>,
    host: &'a H,
    journal: &'a mut Journal,
    /// The run's port, and the delivery to it if a socket is there.
    run: Option<(u16, Option<H::Delivery>)>,
    acknowledged: u64,
    frames: u64,
    received: Load,
    outcome: Outcome,
}

impl<H: LocalHost> Batch<'_, H> {
    fn frame(
        &mut self,
        header: &Header,
        payload: &[u8],
        now: Instant,
    ) -> Result<ControlFlow<()>, Violation> {
        if self.core.machine.peer().is_none() && !self.greet(header, payload, now)? {
            self.frames += 1;
            return Ok(ControlFlow::Continue(()));
        }
        let reaction = self.core.machine.handle_header(header, now)?;
        if self.core.machine.peer_never_resends() {
            // This may be the frame that was left unread, offered again.
            self.set_blocked_on(None);
        }
        self.acknowledged = self.acknowledged.max(reaction.acknowledged.unwrap_or(0));
        let counters = &self.session.counters;
        match reaction.content {
            Content::Nothing => {
                counters.add(Counter::AcksReceived, 1);
                if let Some(Extension::Unbound { source_port, destination_port, count }) =
                    header.extensions.first()
                {
                    self.take_unbound((source_port, destination_port), count);
                }
            }
            Content::Map => {
                if let Ok(map) = payload.try_into() {
                    self.host.replace_remote(map);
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
                // Only an rdsd packs, and its messages are deferred rather than left unread.
                let (mut sequence, mut rest) = (header.sequence, Unpacker(payload));
                while let Some(message) = rest.next().transpose()? {
                    let _ = self.message(sequence, header, message);
                    sequence += 1;
                    sequence += self.continue_run(sequence, header, &mut rest);
                }
            }
            Content::TransferRequest(request) => {
                self.answer(|host| host.serve(request, payload))?
            }
            Content::AtomicRequest { key, address } => {
                let (operands, rest) = payload.as_chunks();
                let atomic =
                    Atomic::from_operands(operands.iter().copied().map(u64::from_be_bytes));
                let atomic = atomic.filter(|_| rest.is_empty()).ok_or(Violation::Transfer)?;
                self.answer(|host| {
                    Some(host.serve_atomic(key, address, atomic)?.to_be_bytes().into())
                })?;
            }
            Content::TransferAnswer(allowed) => {
                self.core.transfers.answered(allowed, payload)?;
                self.report_transfers();
            }
            Content::Hold(port) => self.take_hold(port),
            Content::Release(port) => self.core.parking.release(port),
            Content::PathList => self.take_paths(payload)?,
        }
        self.frames += 1;
        Ok(ControlFlow::Continue(()))
    }

    fn place(
        &mut self,
        header: &Header,
        lengths: &[u32],
        read: &mut dyn FnMut(&mut [Span<'_>]) -> bool,
        now: Instant,
    ) -> Result<usize, Violation> {
        let Header { sequence, source_port, destination_port, .. } = *header;
        if self.core.machine.peer().is_none()
            || !header.extensions.is_empty()
            || [source_port, destination_port].contains(&PING_PORT)
            || !self.core.machine.is_fresh(sequence)
        {
            return Ok(0);
        }
        let reaction = self.core.machine.handle_header(header, now)?;
        self.acknowledged = self.acknowledged.max(reaction.acknowledged.unwrap_or(0));
        if reaction.content != Content::Message {
            return Ok(0);
        }
        let placed = self
            .run_for(destination_port)
            .map(|it| it.place(source_port, lengths, read))
            .unwrap_or_default();
        if placed.messages > 0 {
            self.core.machine.delivered(sequence + placed.messages - 1);
            self.received += placed;
            self.frames += placed.messages;
            self.session.counters.add(Counter::Placed, placed.messages);
            self.outcome.traffic = true;
        }
        Ok(placed.messages as usize)
    }

    fn set_blocked_on(&mut self, socket: Option<SocketId>) {
        if let Some(link) = &mut self.core.link {
            link.blocked_on = socket;
        }
    }

    /// A client hears of a transfer's end before it gets any message that came later.
    fn report_transfers(&mut self) {
        self.outcome.traffic = true;
        self.commit();
        self.core.report_transfers(self.host);
    }

    fn answer(&mut self, serve: impl FnOnce(&H) -> Option<Vec<u8>>) -> Result<(), Violation> {
        let link = self.core.link.as_mut().filter(|link| link.answer.is_none());
        let link = link.ok_or(Violation::Transfer)?;
        link.answer = Some(Answer(serve(self.host)));
        self.outcome.traffic = true;
        Ok(())
    }

    /// What a message for `port` brings with it, and the use-once offer that it ends.
    #[cold]
    fn read_extensions(&self, extensions: &Extensions, port: u16) -> (Incoming, Option<OfferId>) {
        let (mut incoming, mut used) = (Incoming::default(), None);
        for extension in extensions.iter() {
            match extension {
                Extension::RdmaDestination { key, offset } => {
                    incoming.offer = Some(Cookie::new(key, offset));
                }
                Extension::Rdma { key } => {
                    used = self.host.find_use_once(key);
                    let own = used.filter(|offer| Some(offer.socket) == self.host.bound_to(port));
                    incoming.used_serial = own.map_or(0, |offer| offer.serial);
                }
                _ => {}
            }
        }
        (incoming, used)
    }

    /// Takes a frame of the handshake, and says whether it is also to be taken like any other.
    #[cold]
    fn greet(&mut self, header: &Header, payload: &[u8], now: Instant) -> Result<bool, Violation> {
        let Some(mut link) = self.core.link.take() else { return Ok(false) };
        let (session, host) = (self.session, self.host);
        let mut greeter = Greeter { session, core: &mut self.core, host, journal: self.journal };
        let greeted = greeter.frame(&mut link.handshake, (header, payload), now);
        let is_refused = link.handshake.refusal.is_some();
        self.core.link = Some(link);
        let greeted = greeted?;
        if let Some(peer) = greeted {
            self.core.machine.greeted(peer, now);
            self.core.is_out_of_reach = false;
            if let Some(incarnation) = self.core.linked_incarnation() {
                self.host.note_peer(incarnation, true, self.journal);
            }
            self.outcome.greeted_by = Some(peer);
            // The kernel's probe may have been waiting since an earlier link.
            if self.core.machine.peer_never_resends() {
                self.pong(PROBE_PORT);
            }
        }
        Ok(!is_refused && (header.flags == flag::CONGESTION_MAP || greeted == Some(Peer::Kernel)))
    }

    #[cold]
    fn take_paths(&mut self, payload: &[u8]) -> Result<(), Violation> {
        self.commit();
        // However many lists a peer sends, the conductor has one report of them waiting.
        if self.core.take_paths(self.session.key, payload, self.journal)? {
            self.outcome.has_new_paths |= !self.session.has_unread_paths.swap(true, SeqCst);
        }
        Ok(())
    }

    #[cold]
    fn take_hold(&mut self, port: u16) {
        self.commit_with_acks();
        // The refused message is the oldest now. If it has been cancelled, nothing need be parked.
        let oldest = self.core.log.messages().next();
        if port != PING_PORT && oldest.is_some_and(|it| it.envelope.destination_port == port) {
            self.core.parking.hold(port, self.host);
        }
        if let Some(link) = &mut self.core.link {
            (link.rewind_for, link.late) = (Some(port), None);
        }
    }

    /// The peer had no socket for some messages between these ports.
    #[cold]
    fn take_unbound(&mut self, (own_port, peers_port): (u16, u16), count: u32) {
        if let Some(socket) = self.host.bound_to(own_port).filter(|_| count > 0) {
            self.commit();
            let change = PeerChange::Dropped { cause: DropCause::Unbound, may_have_arrived: false };
            self.host.commit_drop((socket, peers_port), (change, count.into()), self.journal);
        }
    }

    /// Queues a pong, in sequence like any message. A peer that pings and never acknowledges gets
    /// none once the session's budget is nearly spent, since the rest is kept for ack pings.
    fn pong(&mut self, port: u16) {
        let link = self.core.link.as_ref();
        let is_probed = link.is_some_and(|link| !link.capabilities.kernel_acknowledges);
        let paths = (port == PROBE_PORT && is_probed).then_some(Extension::Paths(1));
        if self.acknowledged != 0 && !self.core.has_control_room(2) {
            // The acks that came with the ping may free the room.
            self.commit_with_acks();
        }
        if self.core.has_control_room(2) {
            let _ = self.core.append_control((PING_PORT, port), Extensions::of(paths));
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
            // A congested port gets no pong, as in Linux. Pings take no send buffer, so a pinger
            // that never reads would otherwise fill its host's overflow budget.
            let is_answered = match source_port {
                PING_PORT => header.has(flag::HEARTBEAT_PING),
                _ => !self.host.is_remote_congested(source_port),
            };
            if is_answered {
                self.pong(source_port);
            }
        } else if source_port == PING_PORT && self.is_own_pong(destination_port) {
            // No socket is waiting for it.
        } else {
            match self.run_for(destination_port) {
                Some(delivery) => {
                    if delivery.push(source_port, incoming, payload).is_err() {
                        let socket = delivery.socket();
                        return self.no_room(destination_port, socket);
                    }
                }
                None => self.drop_unbound((source_port, destination_port)),
            }
            self.received += Load::of(payload.len());
        }
        // Not before now: a message that found no room comes again, and must still name the offer.
        if let Some((offer, peer)) = used.zip(self.core.machine.peer()) {
            self.host.end_used(offer, peer, self.run.as_mut().and_then(|run| run.1.as_mut()));
        }
        self.core.machine.delivered(sequence);
        ControlFlow::Continue(())
    }

    /// Delivers the next messages of a packed frame, from number `sequence` on, for as long as they
    /// need nothing but to be added to the present run. Returns how many there were.
    #[inline]
    fn continue_run(&mut self, sequence: u64, header: &Header, rest: &mut Unpacker<'_>) -> u64 {
        let Some((port, Some(delivery))) = &mut self.run else { return 0 };
        if !header.extensions.is_empty() || !self.core.machine.is_fresh(sequence) {
            return 0;
        }
        let port = *port;
        let added = delivery.push_run(|writer| {
            let mut added = Load::default();
            rest.pass_while(|Packed { source_port, destination_port, payload }| {
                let is_taken = destination_port == port
                    && source_port != PING_PORT
                    && writer.push(source_port, payload.into());
                if is_taken {
                    added += Load::of(payload.len());
                }
                is_taken
            });
            added
        });
        if added.messages > 0 {
            self.received += added;
            self.core.machine.delivered(sequence + added.messages - 1);
        }
        added.messages
    }

    fn is_own_pong(&mut self, port: u16) -> bool {
        let acknowledged = self.core.machine.handle_pong(port);
        self.acknowledged = self.acknowledged.max(acknowledged.unwrap_or(0));
        acknowledged.is_some() || port == PROBE_PORT
    }

    /// Counts a message that has found no socket, and has an rdsd peer told of it.
    #[cold]
    fn drop_unbound(&mut self, ports @ (source_port, port): (u16, u16)) {
        self.session.counters.add(Counter::Unbound, 1);
        // A pong that comes after its pinger has gone is nobody's mistake.
        if source_port == PING_PORT {
            return;
        }
        self.host.note_unbound(source_port, port);
        let is_rdsd = self.core.machine.peer() != Some(Peer::Kernel);
        if let Some(link) = self.core.link.as_mut().filter(|_| is_rdsd)
            && (link.unbound.len() < MAX_UNBOUND_NOTICES || link.unbound.contains_key(&ports))
        {
            let count = link.unbound.entry(ports).or_default();
            *count = count.saturating_add(1);
        }
    }

    #[cold]
    fn no_room(&mut self, port: u16, socket: SocketId) -> ControlFlow<()> {
        let can_park = self.core.machine.peer_can_park();
        match &mut self.core.link {
            Some(link) if can_park => link.holds.hold(port, socket),
            _ => self.set_blocked_on(Some(socket)),
        }
        self.outcome.traffic = self.received.messages > 0;
        if self.core.machine.peer_never_resends() {
            return ControlFlow::Break(());
        }
        self.core.machine.defer();
        self.session.counters.add(Counter::Deferred, 1);
        self.session.counters.add(Counter::QuotaHits, 1);
        let text = "messages wait at the peer: a receiver has reached the limit on unread data \
                    (limits.overflow_bytes_per_user or limits.overflow_bytes)";
        self.core.events.warn(Topic::Link, self.session.key, text);
        ControlFlow::Continue(())
    }

    #[inline(always)]
    fn run_for(&mut self, port: u16) -> Option<&mut H::Delivery> {
        if self.run.as_ref().is_none_or(|run| run.0 != port) {
            if self.run.is_some() {
                self.commit();
            }
            let can_park = self.core.machine.peer_can_park();
            self.run = Some((port, self.host.open_delivery(port, can_park)));
        }
        self.run.as_mut()?.1.as_mut()
    }

    fn commit(&mut self) {
        let Some((_, Some(delivery))) = self.run.take() else {
            return self.core.commit(self.journal);
        };
        let stall = self.core.commit_by(self.journal, |journal| delivery.commit(journal));
        // The map must leave before the ack of the message that congested the port.
        if stall.is_some_and(|stall| stall > self.core.told_stall) {
            self.session.map_due.store(true, SeqCst);
        }
    }

    #[inline]
    fn commit_with_acks(&mut self) {
        // The run is committed before the acks are dealt with, because a client is waiting for it.
        self.commit();
        let acknowledged = std::mem::take(&mut self.acknowledged);
        if acknowledged != 0 {
            self.outcome.traffic |= self.core.log.remove_through(acknowledged) > 0;
            self.core.commit(self.journal);
            if let Some(link) = &mut self.core.link {
                link.late.take_if(|late| late.sequence <= acknowledged);
            }
            self.core.stragglers.forget_through(acknowledged);
            self.core.turns.firsts().for_each(|socket| self.host.wake(socket));
        }
    }

    fn finish(mut self) -> Outcome {
        self.commit_with_acks();
        self.core.settle(self.host);
        let counters = &self.session.counters;
        counters.add(Counter::FramesReceived, self.frames);
        counters.add(Counter::MessagesReceived, self.received.messages);
        counters.add(Counter::BytesReceived, self.received.bytes);
        Outcome { received: self.received, ..self.outcome }
    }
}

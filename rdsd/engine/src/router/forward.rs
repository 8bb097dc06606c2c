//! The way of outgoing messages: from a send ring to a session's log, or to a socket of this host.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use rds_proto::client::{
    Binding, BudgetKey, Deadline, Direction, DropCause, Entry, Incoming, MAX_BUFFER_BYTES,
    Outgoing, PeerChange, Record, Refusal, Status, Ticket, Transfer, Verdict,
};
use rds_proto::counters::{Counter, Counters};
use rds_proto::wire::{Extension, Extensions, PING_PORT};
use rds_proto::{Host, MAX_MESSAGE_BYTES, Transport};
use rdsd_base::{Load, Operation};
use rdsd_remote::Regions;
use rdsd_session::{Appender, Payload, SMALL_BYTES, Session, Shortage};
use rdsd_socket::{Delivery, Drain, Socket, Stop};
use rdsd_store::layout::Envelope;
use rdsd_store::{Exhausted, Journal, SessionSlot};

use super::Router;
use super::lending::Lending;
use super::regions::SocketRegions;
use super::routes::{Route, Routes};
use super::watching::{Watches, Watching};

/// How much a socket may have in logs beyond its send buffer, which empty messages do not fill.
const LOGGED_SLACK_BYTES: u64 = MAX_BUFFER_BYTES as u64 + MAX_MESSAGE_BYTES as u64;

/// Decides which of a socket's messages ask for an ack: one for each quarter of its send buffer, so
/// that the buffer never runs out.
#[derive(Default)]
pub(super) struct AckPacer {
    /// The payload that has been logged since a message last asked.
    unasked_bytes: u64,
    session: Option<SessionSlot>,
}

impl AckPacer {
    /// A socket that spreads its sends over several peers asks each one once it is short of room.
    #[inline]
    fn begin_run(&mut self, session: SessionSlot, logged_bytes: u64, buffer_bytes: u64) {
        if self.session.replace(session) != Some(session) {
            self.unasked_bytes = if logged_bytes >= buffer_bytes / 2 { buffer_bytes } else { 0 };
        }
    }

    #[inline(always)]
    fn asks(&self, payload_bytes: u64, buffer_bytes: u64) -> bool {
        self.unasked_bytes + payload_bytes >= buffer_bytes / 4
    }

    #[inline(always)]
    fn note_logged(&mut self, payload_bytes: u64, asked: bool) {
        self.unasked_bytes = if asked { 0 } else { self.unasked_bytes + payload_bytes };
    }
}

/// Forwards the runs of one socket's send ring.
pub(super) struct Forwarder<'a> {
    pub router: &'a Router,
    pub socket: &'a Arc<Socket>,
    pub routes: &'a mut Routes,
    pub regions: &'a mut Regions,
    pub pacer: &'a mut AckPacer,
    pub lending: &'a mut Lending,
    pub watching: &'a mut Watching,
    pub now: Instant,
    /// The earliest that a message which it has logged may have.
    pub deadline: Deadline,
    /// Set to the session in whose line the socket waits, if the drain ends for that reason.
    pub line: Option<Arc<Session>>,
}

impl Forwarder<'_> {
    /// Takes the run that begins with `first`, or drops that message.
    #[inline]
    pub fn forward<'r>(
        &mut self,
        drain: &mut Drain<'r>,
        journal: &mut Journal,
        first: Entry<'r>,
        attached: Outgoing,
    ) -> Result<(), Stop> {
        let deadline = first.record.deadline();
        if deadline != Deadline::NEVER && deadline.has_passed(self.router.runtime.clock()) {
            self.socket.endpoint.counters.add(Counter::DroppedInRing, 1);
            drain.discard(journal, (&first, &attached), Status::Dropped, DropCause::Deadline);
            return Ok(());
        }
        let operation = match attached.transfer {
            None => None,
            Some(_) => match self.prepare_transfer(&attached)? {
                None => {
                    drain.discard(
                        journal,
                        (&first, &attached),
                        Status::OtherError,
                        DropCause::TransferFailed,
                    );
                    return Ok(());
                }
                prepared => prepared,
            },
        };
        let (endpoint, Record { host, tos, .. }) = (&self.socket.endpoint, first.record);
        let incoming = Incoming { offer: attached.offer, used_serial: 0 };
        let route = self.routes.find(self.router, (self.socket, drain.binding()), host, tos);
        if endpoint.wants_events() && route.is_ok() {
            let Self { router, socket, now, .. } = *self;
            let (routes, watching) = (&mut *self.routes, &mut *self.watching);
            Watches { router, socket, routes, watching, journal, now }
                .note_destination(drain.binding(), host);
        }
        match (&route, operation) {
            (Ok(Route::Remote(session) | Route::Former(session)), operation) => {
                let is_former = matches!(route, Ok(Route::Former(_)));
                let is_used = |it: &Appender<'_>| {
                    !is_former
                        || it.has_straggler_of(endpoint.id, tos)
                        || it.has_messages_of(endpoint.id, tos)
                };
                let Some(appender) = session.appender().filter(is_used) else {
                    self.routes.forget_latest();
                    return Ok(());
                };
                let run = (&attached, operation);
                let logged = self.log_run((drain, journal), first, run, (session, appender));
                if is_former {
                    self.router.prompt_rerouting();
                }
                logged
            }
            (Ok(Route::Local(pair)), None) => {
                self.deliver_run((drain, journal), first, (incoming, attached.receipt), pair)
            }
            (Ok(Route::Local(pair)), Some(operation)) => {
                self.copy((drain, journal), first, (incoming, operation), pair)
            }
            (Err(limit @ (Refusal::UserSessions | Refusal::DaemonSessions)), _) => {
                Err(Stop::Limit(*limit))
            }
            // The library asks for a route before its first send to a host, so this one has
            // stopped being reachable since then.
            (Err(_), operation) => {
                drop(operation);
                // Whoever learns of the loss must find it counted.
                endpoint.counters.add(Counter::Unroutable, 1);
                drain.discard(journal, (&first, &attached), Status::Dropped, DropCause::Unroutable);
                Ok(())
            }
        }
    }

    /// Finds the region of a transfer in the ring, unless it will never be made.
    #[cold]
    fn prepare_transfer(&mut self, attached: &Outgoing) -> Result<Option<Operation>, Stop> {
        let Self { router, socket, .. } = *self;
        let Some((transfer, ticket)) = attached.transfer else { return Ok(None) };
        if !socket.send.transfers.is_pending(ticket).map_err(Stop::Fault)? {
            return Ok(None);
        }
        match (SocketRegions { router, socket, regions: self.regions }).open(transfer.region) {
            Ok(region) => Ok(Some(Operation { socket: socket.id(), ticket, transfer, region })),
            Err(refusal) => {
                socket.endpoint.warn(format_args!("transfer not made: {refusal}"));
                Ok(None)
            }
        }
    }

    fn log_run<'r>(
        &mut self,
        (drain, journal): (&mut Drain<'r>, &mut Journal),
        first: Entry<'r>,
        (attached, mut operation): (&Outgoing, Option<Operation>),
        (session, mut appender): (&Arc<Session>, Appender<'_>),
    ) -> Result<(), Stop> {
        let Socket { endpoint, send, .. } = &**self.socket;
        let (logged, buffer_bytes) = (send.buffer.logged().buffered, send.buffer.capacity_bytes());
        if logged.real_bytes() > buffer_bytes + LOGGED_SLACK_BYTES {
            return Err(Stop::Full);
        }
        let Record { host, port, tos, .. } = first.record;
        let budget = send.buffer.budget_of(|| BudgetKey::of(host, port));
        let (buffer_bytes, logged_bytes) = budget.unwrap_or((buffer_bytes, logged.bytes));
        self.pacer.begin_run(session.slot, logged_bytes, buffer_bytes);
        // What is sent to a congested port or against a budget is counted by the run, which then has
        // only one port.
        let any_port = budget.is_none() && endpoint.board().congested_ports.load(Relaxed) == 0;
        let belongs = |r: &Record| (r.host, r.tos) == (host, tos) && (any_port || r.port == port);
        let extensions =
            if first.attachment.is_empty() { Extensions::default() } else { extensions(attached) };
        let (owner, user, source_port) =
            (Some(endpoint.id), endpoint.owner.principal(), drain.binding().port);
        let (mut next, mut result) = (Some(first), Ok(()));
        while let Some(entry) = next {
            let wants_ack = self.pacer.asks(entry.payload.len() as u64, buffer_bytes)
                || attached.receipt.is_some();
            let destination_port = entry.record.port;
            let (is_budgeted, deadline) = (budget.is_some(), entry.record.deadline());
            self.deadline = self.deadline.min(deadline);
            let envelope = Envelope {
                owner,
                source_port,
                destination_port,
                tos,
                wants_ack,
                is_budgeted,
                deadline,
                extensions,
            };
            if let Some(mut run) = drain.small_run(&entry, SMALL_BYTES) {
                let asks = |bytes| self.pacer.asks(bytes, buffer_bytes);
                appender.append_bundle(user, envelope, &mut run, asks);
                if let (1.., bytes) = run.taken() {
                    self.pacer.note_logged(bytes, asks(bytes));
                    next = drain.advance_past(&run, belongs);
                    continue;
                }
            }
            let loan = self.lending.lend((self.router, self.socket), (drain, &entry), &appender);
            let payload = loan.map_or(Payload::Copied(entry.payload.view()), Payload::Lent);
            result = appender.append((user, endpoint.id), envelope, payload);
            if result.is_err() {
                break;
            }
            if let Some(operation) = operation.take() {
                send.transfers.begin(operation.ticket);
                appender.attach_transfer(operation, envelope, self.now);
            }
            attached.receipt.and_then(|ticket| send.transfers.take_receipt(ticket));
            self.pacer.note_logged(entry.payload.len() as u64, wants_ack);
            next = drain.advance(&entry, belongs);
        }
        self.lending.end_run();
        let run = drain.end_run(journal);
        appender.commit(journal, || drain.publish(run, budget.map(|_| BudgetKey::of(host, port))));
        result.map_err(|shortage| match shortage {
            Shortage::Turn(limit) => {
                self.line = Some(Arc::clone(session));
                Stop::Wait(refusal(limit))
            }
            Shortage::Delay(limit) => Stop::Wait(refusal(limit)),
            Shortage::OutOfReach(limit) => Stop::Limit(refusal(limit)),
        })
    }

    /// Finds the socket that a message within this host goes to. For a ping, that is the sender.
    fn open_delivery(&self, record: &Record, binding: Binding) -> Option<Delivery> {
        if record.port != PING_PORT {
            let endpoint = &*self.socket.endpoint;
            let host = self.router.meant_by((endpoint, binding), record.host);
            // Anyone else would take a sender on this loopback for one on its own.
            let is_reached = |it: &Delivery| {
                it.tenant() == endpoint.owner.tenant || binding.transport != Transport::Local
            };
            return self.router.open_delivery(host, record.port).filter(is_reached);
        }
        let pinger = self.socket.endpoint.board().check(binding.host, binding.port);
        let receive = (pinger == Verdict::Clear).then_some(&self.socket.receive)?;
        receive.open_delivery(|| self.router.runtime.unix_micros())
    }

    fn deliver_run<'r>(
        &self,
        (drain, journal): (&mut Drain<'r>, &mut Journal),
        first: Entry<'r>,
        (incoming, ticket): (Incoming, Option<Ticket>),
        pair: &Counters,
    ) -> Result<(), Stop> {
        let (Record { host, port, .. }, binding) = (first.record, drain.binding());
        let mut delivery = self.open_delivery(&first.record, binding);
        // The first was found not to be overdue.
        let belongs = |it: &Record| {
            (it.host, it.port) == (host, port) && it.deadline() >= first.record.deadline()
        };
        let (mut next, mut result) = (Some(first), Ok(()));
        while let Some(entry) = next {
            if let Some(delivery) = delivery.as_mut().filter(|_| port != PING_PORT)
                && let Some(mut run) = drain.small_run(&entry, SMALL_BYTES)
            {
                let added = delivery.push_run(binding.host, |writer| {
                    run.take_while(|payload| writer.push(binding.port, payload));
                    run.taken().into()
                });
                if added.messages > 0 {
                    next = drain.advance_past(&run, belongs);
                    continue;
                }
            }
            result = push(&mut delivery, &entry, incoming, binding);
            if result.is_err() {
                break;
            }
            next = drain.advance(&entry, belongs);
        }
        let transfers = &self.socket.send.transfers;
        let receipt = ticket.filter(|_| result.is_ok()).and_then(|it| transfers.take_receipt(it));
        let committed =
            || receipt.into_iter().for_each(|it| transfers.end_receipt(it, Status::Success));
        let to = (port != PING_PORT).then_some((host, port));
        self.commit_delivery((drain, journal), (delivery, to), pair, committed);
        result
    }

    /// Makes a transfer within this host, and delivers its message if it succeeds.
    fn copy<'r>(
        &self,
        (drain, journal): (&mut Drain<'r>, &mut Journal),
        entry: Entry<'r>,
        (mut incoming, operation): (Incoming, Operation),
        pair: &Counters,
    ) -> Result<(), Stop> {
        let Operation { ticket, transfer, .. } = operation;
        let Transfer { direction, part, key, address, silent, atomic, .. } = transfer;
        let is_left_out = silent && entry.payload.is_empty() && incoming.offer.is_none();
        let binding = drain.binding();
        let mut delivery = self.open_delivery(&entry.record, binding);
        let name = (self.router.meant_by((&self.socket.endpoint, binding), entry.record.host), key);
        let offer = match atomic {
            Some(_) => self.router.open_word(name, address),
            None => self.router.open_offer(name, direction, (address, part.length)),
        };
        let Some(offer) = offer.filter(|offer| self.router.may_reach(&self.socket.endpoint, offer))
        else {
            drop((delivery, operation));
            let attached = Outgoing {
                offer: incoming.offer,
                transfer: Some((transfer, ticket)),
                receipt: None,
            };
            drain.discard(
                journal,
                (&entry, &attached),
                Status::RemoteError,
                DropCause::TransferFailed,
            );
            return Ok(());
        };
        let used = (offer.is_for_one_use() && !is_left_out && atomic.is_none()).then(|| offer.id());
        if !is_left_out {
            let receiver = delivery.as_ref().map(Delivery::socket);
            let own = used.filter(|offer| Some(offer.socket) == receiver);
            incoming.used_serial = own.map_or(0, |offer| offer.serial);
            // This comes before the copy, because a message that finds no room is tried again.
            push(&mut delivery, &entry, incoming, binding)?;
        }
        let transfers = &self.socket.send.transfers;
        transfers.begin(ticket);
        match (atomic, direction) {
            (Some(atomic), _) => operation.store_found(atomic.apply(offer.word())),
            (None, Direction::Read) => operation.bytes().copy_from(offer.bytes()),
            (None, Direction::Write) => offer.bytes().copy_from(operation.bytes()),
        }
        drop((offer, operation));
        used.into_iter().for_each(|offer| self.router.end_used_offer(offer, delivery.as_mut()));
        drain.spend_share(part.length.into());
        drain.advance(&entry, |_| false);
        // The sender hears before the receiver does, or the receiver's reply could come first.
        let committed = || transfers.end(ticket, Status::Success, part.length);
        let to = (!is_left_out).then_some((entry.record.host, entry.record.port));
        self.commit_delivery((drain, journal), (delivery, to), pair, committed);
        Ok(())
    }

    /// With no delivery, the sender is told that the run's destination has no socket, if it has one.
    #[inline]
    fn commit_delivery(
        &self,
        (drain, journal): (&mut Drain<'_>, &mut Journal),
        (delivery, destination): (Option<Delivery>, Option<(Host, u16)>),
        pair: &Counters,
        committed: impl FnOnce(),
    ) {
        self.router.observe_local_run(&self.socket.endpoint, drain, delivery.is_some());
        let run = drain.end_run(journal);
        match delivery {
            // This marks any congestion, which the sender must see before it gets its credit.
            Some(delivery) => {
                _ = delivery.commit_with(&*self.router.backpressure, journal, committed)
            }
            None => {
                let change =
                    PeerChange::Dropped { cause: DropCause::Unbound, may_have_arrived: false };
                match destination {
                    Some(to) => {
                        self.socket.receive.commit_drop(to, (change, run.messages), journal)
                    }
                    None => journal.commit(),
                }
                committed();
                pair.add(Counter::Unbound, run.messages);
            }
        }
        drain.publish(Load::default(), None);
        pair.add(Counter::MessagesSent, run.messages);
        pair.add(Counter::BytesSent, run.bytes);
        pair.add(Counter::MessagesReceived, run.messages);
        pair.add(Counter::BytesReceived, run.bytes);
    }
}

#[inline(always)]
fn push(
    delivery: &mut Option<Delivery>,
    entry: &Entry<'_>,
    incoming: Incoming,
    from: Binding,
) -> Result<(), Stop> {
    let pushed = match delivery {
        Some(delivery) if entry.record.port == PING_PORT => {
            let pong = [].as_slice().into();
            delivery.push((entry.record.host, PING_PORT), Incoming::default(), pong)
        }
        Some(delivery) => delivery.push((from.host, from.port), incoming, entry.payload.view()),
        None => Ok(()),
    };
    pushed.map_err(|_| Stop::Wait(Refusal::OverflowBytes))
}

fn refusal(send_limit: Exhausted) -> Refusal {
    match send_limit {
        Exhausted::Account => Refusal::UserSendBytes,
        Exhausted::Total => Refusal::DaemonSendBytes,
    }
}

/// A transfer's extension goes first and a receipt's last, because that is where the session looks
/// for them. An atomic names no key, so that it ends no offer, as in Linux.
#[cold]
fn extensions(Outgoing { offer, transfer, receipt }: &Outgoing) -> Extensions {
    let used = transfer.map(|(it, _)| Extension::Rdma { key: it.atomic.map_or(it.key, |_| 0) });
    let receipt = receipt.map(|ticket| Extension::Receipt(ticket.receipt()));
    let offered = offer
        .map(|cookie| Extension::RdmaDestination { key: cookie.key(), offset: cookie.address() });
    Extensions::of(used.into_iter().chain(offered).chain(receipt))
}

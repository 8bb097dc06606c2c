//! One pass over a send ring.
//!
//! Consecutive messages for one destination form a run, which takes one lock and one commit. A
//! message with an offer or a transfer is a run by itself.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rds_proto::client::{
    Binding, Direction, Entry, Incoming, Kind, MAX_BUFFER_BYTES, Outgoing, Record, Refusal,
    RingError, Status, Tail, Ticket, Transfer, Verdict,
};
use rds_proto::counters::{Counter, Counters};
use rds_proto::wire::{Extension, Extensions, PING_PORT};
use rds_proto::{Host, MAX_MESSAGE_BYTES};

use super::Sender;
use crate::pool::{Account, Exhausted, Purpose};
use crate::remote::{Operation, Region};
use crate::session::{Envelope, Session};
use crate::shared::Shared;
use crate::socket::route::Route;
use crate::socket::stored::field;
use crate::socket::{Delivery, Fault, Load, Socket};
use crate::state::Journal;

/// What a socket may have in logs beyond its send buffer, which empty messages do not fill.
const LOGGED_SLACK_BYTES: u64 = MAX_BUFFER_BYTES as u64 + MAX_MESSAGE_BYTES as u64;

/// Why a drain stops early.
pub(super) enum Stop {
    Fault(Fault),
    /// The socket has its fill of unacknowledged messages, or ignores congestion.
    Full,
    Limit(Refusal),
}

impl From<RingError> for Stop {
    fn from(error: RingError) -> Self {
        Self::Fault(error.into())
    }
}

/// A transfer that is still in the ring, with its region.
struct Admitted {
    transfer: Transfer,
    ticket: Ticket,
    region: Arc<Region>,
}

/// One drain of one ring.
pub(super) struct Drain<'a> {
    sender: &'a mut Sender,
    socket: &'a Arc<Socket>,
    shared: &'a Shared,
    journal: &'a mut Journal,
    tail: Tail,
    /// What is left of this drain's share.
    share_bytes: u64,
    /// The run so far.
    taken: Load,
}

impl<'a> Drain<'a> {
    pub fn new(
        sender: &'a mut Sender,
        socket: &'a Arc<Socket>,
        shared: &'a Shared,
        journal: &'a mut Journal,
        tail: Tail,
        share_bytes: u64,
    ) -> Self {
        Self { sender, socket, shared, journal, tail, share_bytes, taken: Load::default() }
    }

    pub fn run(&mut self) -> Result<(), Stop> {
        self.tail.check(self.sender.read)?;
        let binding = self.socket.binding().ok_or(Stop::Fault(Fault::Unbound))?;
        while let Some(first) = self.peek()? {
            let Record { host, port, tos, .. } = first.record;
            let attached = Outgoing::load(first.attachment)?;
            if self.is_cancelled(&first) {
                self.discard(&first, &attached, Status::Cancelled);
                self.socket.counters.add(Counter::Cancelled, 1);
                continue;
            }
            if self.sender.overshoot.is_excessive(self.shared.congestion.board(), host, port) {
                return Err(Stop::Full);
            }
            let mut admitted = None;
            if let Some((transfer, ticket)) = attached.transfer {
                let region = self.socket.admit_transfer(transfer.region, ticket, self.shared);
                let Some(region) = region.map_err(Stop::Fault)? else {
                    self.discard(&first, &attached, Status::OtherError);
                    continue;
                };
                admitted = Some(Admitted { transfer, ticket, region });
            }
            match self.sender.routes.find(self.socket, binding, host, tos, self.shared) {
                Ok(Route::Remote(session)) => {
                    self.log_run(first, (&attached, admitted), binding, &session)?;
                }
                Ok(Route::Local(pair)) => {
                    let incoming = Incoming { offer: attached.offer, used_serial: 0 };
                    match admitted {
                        None => self.deliver_run(first, incoming, binding, &pair)?,
                        Some(admitted) => self.copy(first, (incoming, admitted), binding, &pair)?,
                    }
                }
                Err(limit @ (Refusal::UserSessions | Refusal::DaemonSessions)) => {
                    return Err(Stop::Limit(limit));
                }
                // The library asks before its first send to a host, so this one has stopped being
                // reachable since.
                Err(_) => {
                    drop(admitted);
                    self.discard(&first, &attached, Status::Dropped);
                    self.socket.counters.add(Counter::Unroutable, 1);
                }
            }
        }
        Ok(())
    }

    /// The next message, while this drain's share lasts.
    #[inline(always)]
    fn peek(&self) -> Result<Option<Entry<'a>>, RingError> {
        if self.share_bytes == 0 {
            return Ok(None);
        }
        let entry = self.socket.mapping().send_ring.peek(self.sender.read, self.tail)?;
        match entry.map(|entry| entry.record) {
            Some(Record { kind: Kind::Message, .. }) | None => Ok(entry),
            Some(Record { kind, .. }) => Err(RingError::Kind(kind as u8)),
        }
    }

    /// Takes `entry`, and returns the next if it `belongs` to the run. A bad one ends the run, to
    /// be found again once the run is committed.
    #[inline(always)]
    fn advance(
        &mut self,
        entry: &Entry<'_>,
        belongs: impl Fn(&Record) -> bool,
    ) -> Option<Entry<'a>> {
        self.sender.read = entry.next;
        self.taken += Load::of(entry.payload.len());
        self.share_bytes = self.share_bytes.saturating_sub(entry.record.ring_bytes() as u64);
        let are_plain =
            |next: &Entry<'_>| entry.attachment.is_empty() && next.attachment.is_empty();
        let next = self.peek().ok()?;
        next.filter(|next| belongs(&next.record) && are_plain(next) && !self.is_cancelled(next))
    }

    #[inline]
    fn is_cancelled(&self, entry: &Entry<'_>) -> bool {
        self.sender.cancels.iter().any(|cancel| {
            (cancel.host, cancel.port) == (entry.record.host, entry.record.port)
                && entry.next <= cancel.before_position
        })
    }

    /// Lists the new read position in the journal, and returns the run.
    fn end_run(&mut self) -> Load {
        let taken = std::mem::take(&mut self.taken);
        self.sender.overshoot.charge(taken.real_bytes());
        self.sender.taken_bytes = self.sender.taken_bytes.wrapping_add(taken.bytes);
        let cursor = [self.sender.read, self.sender.taken_bytes];
        self.journal.set(self.socket.id.word(field::SENDER), cursor);
        self.socket.counters.add(Counter::SocketMessagesSent, taken.messages);
        self.socket.counters.add(Counter::SocketBytesSent, taken.bytes);
        taken
    }

    fn publish(&self, logged: Load) {
        self.socket.publish_taken(self.sender.read, self.sender.taken_bytes, logged);
    }

    /// Drops a message, and ends its transfer with `status` unless that has ended.
    fn discard(&mut self, entry: &Entry<'_>, attached: &Outgoing, status: Status) {
        if let Some((_, ticket)) = attached.transfer {
            self.socket.refuse_transfer(ticket, status);
        }
        self.advance(entry, |_| false);
        self.end_run();
        self.journal.commit();
        self.publish(Load::default());
    }

    fn log_run(
        &mut self,
        first: Entry<'a>,
        (attached, mut admitted): (&Outgoing, Option<Admitted>),
        binding: Binding,
        session: &Session,
    ) -> Result<(), Stop> {
        let Some(mut core) = session.lock_unless_reaped() else {
            self.sender.routes.forget_latest();
            return Ok(());
        };
        let (logged, buffer_bytes) = (self.socket.logged(), self.socket.send_buffer_bytes());
        if logged.real_bytes() > buffer_bytes + LOGGED_SLACK_BYTES {
            return Err(Stop::Full);
        }
        // An ack is asked for with each quarter of the send buffer, so that it never runs dry. A
        // socket that spreads its sends over peers asks each when it is short of room.
        let (mut unasked_bytes, last_slot) = self.sender.unasked;
        if last_slot != session.slot {
            unasked_bytes = if logged.bytes >= buffer_bytes / 2 { buffer_bytes } else { 0 };
        }
        let account = Account { purpose: Purpose::Send, uid: self.socket.owner.uid };
        let Record { host, port, tos, .. } = first.record;
        // Overshoot is counted by the run, so while any port is congested a run has one port.
        let any_port = self.shared.congestion.board().congested_ports.load(Relaxed) == 0;
        let belongs = |r: &Record| (r.host, r.tos) == (host, tos) && (any_port || r.port == port);
        let extensions = if first.attachment.is_empty() {
            Extensions::default()
        } else {
            extensions_for(attached)
        };
        let (mut next, mut result) = (Some(first), Ok(()));
        while let Some(entry) = next {
            unasked_bytes += entry.payload.len() as u64;
            let envelope = Envelope {
                owner: Some(self.socket.id),
                source_port: binding.port,
                destination_port: entry.record.port,
                wants_ack: unasked_bytes >= buffer_bytes / 4,
                extensions,
            };
            result = core.append(&self.shared.storage, account, &envelope, entry.payload.view());
            if result.is_err() {
                break;
            }
            if let Some(Admitted { transfer, ticket, region }) = admitted.take() {
                let operation = Operation::take(self.socket, transfer, ticket, region);
                core.attach_transfer(operation, &envelope);
            }
            if envelope.wants_ack {
                unasked_bytes = 0;
            }
            next = self.advance(&entry, belongs);
        }
        self.sender.unasked = (unasked_bytes, session.slot);
        let run = self.end_run();
        core.commit(self.journal);
        self.publish(run);
        drop(core);
        session.kick();
        result.map_err(|exhausted| match exhausted {
            Exhausted::User => Stop::Limit(Refusal::UserSendBytes),
            Exhausted::Total => Stop::Limit(Refusal::DaemonSendBytes),
        })
    }

    /// The socket that a message within this host goes to. A ping's answer goes to its sender.
    fn open_delivery(&self, record: &Record, binding: Binding) -> Option<Delivery<'a>> {
        let target = if record.port == PING_PORT {
            let pinger = self.shared.congestion.board().check(binding.host, binding.port);
            (pinger == Verdict::Clear).then(|| Arc::clone(self.socket))
        } else {
            self.shared.sockets.bound_to(scoped(record.host, binding), record.port)
        };
        target?.open_delivery(self.shared)
    }

    fn deliver_run(
        &mut self,
        first: Entry<'a>,
        incoming: Incoming,
        binding: Binding,
        pair: &Counters,
    ) -> Result<(), Stop> {
        let Record { host, port, .. } = first.record;
        let mut delivery = self.open_delivery(&first.record, binding);
        let (mut next, mut result) = (Some(first), Ok(()));
        while let Some(entry) = next {
            result = push(&mut delivery, &entry, incoming, binding);
            if result.is_err() {
                break;
            }
            next = self.advance(&entry, |record| (record.host, record.port) == (host, port));
        }
        self.commit_delivery(delivery, pair, || ());
        result
    }

    /// Makes a transfer within this host, and delivers its message if it succeeds.
    fn copy(
        &mut self,
        entry: Entry<'a>,
        (mut incoming, Admitted { transfer, ticket, region }): (Incoming, Admitted),
        binding: Binding,
        pair: &Counters,
    ) -> Result<(), Stop> {
        let Transfer { direction, part, key, address, silent, .. } = transfer;
        let is_mute = silent && entry.payload.is_empty() && incoming.offer.is_none();
        let mut delivery = self.open_delivery(&entry.record, binding);
        let (offers, host) = (&self.shared.remote.offers, scoped(entry.record.host, binding));
        let Some(grant) = offers.grant((host, key), direction, address, part.length) else {
            drop((delivery, region));
            let attached = Outgoing { offer: None, transfer: Some((transfer, ticket)) };
            self.discard(&entry, &attached, Status::RemoteError);
            return Ok(());
        };
        let used = grant.used_once().filter(|_| !is_mute);
        if !is_mute {
            let receiver = delivery.as_ref().map(|delivery| delivery.socket().id);
            let own = used.filter(|(owner, _)| Some(*owner) == receiver);
            incoming.used_serial = own.map_or(0, |(_, serial)| serial);
            // First, since a message that finds no room is tried again.
            push(&mut delivery, &entry, incoming, binding)?;
        }
        let operation = Operation::take(self.socket, transfer, ticket, region);
        match direction {
            Direction::Read => operation.bytes().copy_from(grant.bytes()),
            Direction::Write => grant.bytes().copy_from(operation.bytes()),
        }
        drop(grant);
        used.into_iter().for_each(|(owner, serial)| offers.revoke(owner, serial));
        self.share_bytes = self.share_bytes.saturating_sub(part.length.into());
        self.advance(&entry, |_| false);
        // Before the receiver hears, or its reply could overtake the completion.
        self.commit_delivery(delivery, pair, || operation.end(Status::Success));
        Ok(())
    }

    fn commit_delivery(
        &mut self,
        delivery: Option<Delivery<'_>>,
        pair: &Counters,
        committed: impl FnOnce(),
    ) {
        let run = self.end_run();
        match delivery {
            // This marks any congestion, which the sender must see before its credit.
            Some(delivery) => _ = delivery.commit_with(self.journal, committed),
            None => {
                self.journal.commit();
                committed();
                pair.add(Counter::Unbound, run.messages);
            }
        }
        self.publish(Load::default());
        pair.add(Counter::MessagesSent, run.messages);
        pair.add(Counter::BytesSent, run.bytes);
        pair.add(Counter::MessagesReceived, run.messages);
        pair.add(Counter::BytesReceived, run.bytes);
    }
}

/// A link-local peer is on the link of the socket, unless the sender says otherwise.
fn scoped(host: Host, binding: Binding) -> Host {
    Host::new(host.ip(), if host.scope() == 0 { binding.host.scope() } else { host.scope() })
}

#[inline(always)]
fn push(
    delivery: &mut Option<Delivery<'_>>,
    entry: &Entry<'_>,
    incoming: Incoming,
    from: Binding,
) -> Result<(), Stop> {
    let pushed = match delivery {
        Some(delivery) if entry.record.port == PING_PORT => {
            delivery.push(entry.record.host, PING_PORT, Incoming::default(), [].as_slice().into())
        }
        Some(delivery) => delivery.push(from.host, from.port, incoming, entry.payload.view()),
        None => Ok(()),
    };
    pushed.map_err(|_| Stop::Limit(Refusal::OverflowBytes))
}

/// A transfer's extension goes first, where the session looks for it.
#[cold]
fn extensions_for(Outgoing { offer, transfer }: &Outgoing) -> Extensions {
    let used = transfer.map(|(transfer, _)| Extension::Rdma { key: transfer.key });
    let offered = offer
        .map(|cookie| Extension::RdmaDestination { key: cookie.key(), offset: cookie.address() });
    Extensions::of(used.into_iter().chain(offered))
}

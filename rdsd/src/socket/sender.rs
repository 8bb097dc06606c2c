//! Drains a socket's send ring into send logs and into other sockets.
//!
//! Consecutive messages for one destination form a run, which takes one lock and one commit.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rds_proto::client::{
    Binding, Entry, Kind, MAX_BUFFER_BYTES, RING_BYTES, Record, Refusal, RingError,
    SEND_RING_OFFSET, Tail, Verdict,
};
use rds_proto::counters::{Counter, Counters};
use rds_proto::wire::{Extensions, PING_PORT};
use rds_proto::{Host, MAX_MESSAGE_BYTES};

use super::overshoot::Overshoot;
use super::route::{Route, Routes};
use super::stored::field;
use super::{Fault, KEPT_RING_BYTES, Load, Socket, Visit, wake};
use crate::events::Topic;
use crate::pool::{Account, Exhausted, Purpose};
use crate::session::{Envelope, Session};
use crate::shared::Shared;
use crate::state::Journal;

/// Rings are drained in turn, by this many bytes each.
const SHARE_BYTES: u64 = 256 << 10;
/// What a socket may have in logs beyond its send buffer, which empty messages do not fill.
const LOGGED_SLACK_BYTES: u64 = MAX_BUFFER_BYTES as u64 + MAX_MESSAGE_BYTES as u64;
/// A limit that holds the ring up for this long is no passing peak, and becomes an error.
const STALL_PATIENCE: Duration = Duration::from_secs(1);
const MAX_PENDING_CANCELS: usize = 256;

/// Why a drain stops early.
enum Stop {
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

/// A cancel that overtook messages still held up in the ring.
struct PendingCancel {
    host: Host,
    port: u16,
    before_position: u64,
}

#[derive(Default)]
pub(super) struct Sender {
    pub(super) read: u64,
    taken_bytes: u64,
    pub(super) routes: Routes,
    /// None until the first visit.
    pub(super) interest_serial: Option<u64>,
    cancels: Vec<PendingCancel>,
    overshoot: Overshoot,
    /// Payload logged since the peer was last asked for a prompt ack, and in which session.
    unasked: (u64, usize),
    limited_since: Option<Instant>,
    stall_published: bool,
    /// Once closed: where the ring ended, and when to give up on it.
    closing: Option<(Tail, Instant)>,
    /// The read position at the last trim, and whether the ring has been trimmed there.
    trim_mark: (u64, bool),
}

/// One drain of one ring.
struct Drain<'a> {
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

impl Sender {
    pub(super) fn new(read: u64, taken_bytes: u64) -> Self {
        Self { read, taken_bytes, trim_mark: (0, read == 0), ..Self::default() }
    }

    /// Takes a share of the ring, or all of it if a request must take effect after it.
    pub(super) fn drain(
        &mut self,
        socket: &Arc<Socket>,
        shared: &Shared,
        journal: &mut Journal,
        now: Instant,
        whole: bool,
    ) -> Visit {
        let tail =
            self.closing.map_or_else(|| socket.mapping().header.sending.tail.load(), |c| c.0);
        if tail.position == self.read || socket.faulted.load(Relaxed) {
            return Visit::Idle;
        }
        if shared.intake_closed.load(Relaxed) && !whole {
            return Visit::HeldUp;
        }
        let (start, share_bytes) = (self.read, if whole { u64::MAX } else { SHARE_BYTES });
        let taken = Load::default();
        let result =
            Drain { sender: self, socket, shared, journal, tail, share_bytes, taken }.run();
        let moved = self.read != start;
        if moved {
            self.limited_since = None;
            self.cancels.retain(|cancel| cancel.before_position > self.read);
            if std::mem::take(&mut self.stall_published) {
                socket.mapping().header.identity.set_stall(Ok(()));
            }
        }
        match result {
            Err(Stop::Fault(fault)) => socket.fault(shared, fault),
            Err(Stop::Limit(limit)) => self.note_limit(socket, shared, limit, now),
            Err(Stop::Full) | Ok(()) => {}
        }
        if moved { Visit::Busy } else { Visit::HeldUp }
    }

    fn note_limit(&mut self, socket: &Socket, shared: &Shared, limit: Refusal, now: Instant) {
        if now - *self.limited_since.get_or_insert(now) >= STALL_PATIENCE && !self.stall_published {
            self.stall_published = true;
            shared.counters.add(Counter::QuotaHits, 1);
            shared.events.warn(Topic::Socket, socket, limit);
            let header = socket.mapping().header;
            header.identity.set_stall(Err(limit));
            wake(&header.signals.writable);
        }
    }

    /// Drains what a closed socket left in its ring, for as long as it may linger.
    pub(super) fn drain_closed(
        &mut self,
        socket: &Arc<Socket>,
        shared: &Shared,
        journal: &mut Journal,
        now: Instant,
    ) -> Visit {
        // The client may still have the mapping, so the tail is read once and for all.
        let (tail, deadline) = *self.closing.get_or_insert_with(|| {
            (socket.mapping().header.sending.tail.load(), now + shared.settings().timeouts.linger)
        });
        let visit = self.drain(socket, shared, journal, now, false);
        if tail.position != self.read && visit != Visit::Idle && now < deadline {
            return visit;
        }
        if socket.logged().messages > 0 {
            self.routes.sessions().for_each(|session| session.linger(socket.id, deadline));
        }
        Visit::Finished
    }

    /// Drops what the socket has queued for a destination. The ring was drained as far as it goes.
    pub(super) fn cancel(
        &mut self,
        socket: &Socket,
        host: Host,
        port: u16,
        shared: &Shared,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        let before_position = socket.mapping().header.sending.tail.load().position;
        if before_position != self.read {
            self.cancels.retain(|cancel| (cancel.host, cancel.port) != (host, port));
            if self.cancels.len() == MAX_PENDING_CANCELS {
                return Err(Refusal::Resources);
            }
            self.cancels.push(PendingCancel { host, port, before_position });
        }
        if socket.logged().messages > 0 {
            let doomed = |e: &Envelope| e.owner == Some(socket.id) && e.destination_port == port;
            for session in self.routes.sessions().filter(|s| s.key.remote.ip() == host.ip()) {
                socket.counters.add(Counter::Cancelled, session.cancel(shared, journal, doomed));
            }
        }
        Ok(())
    }

    pub(super) fn trim(&mut self, socket: &Socket) {
        if self.trim_mark.0 != self.read {
            self.trim_mark = (self.read, self.read < KEPT_RING_BYTES as u64);
        } else if !self.trim_mark.1 {
            let header = socket.mapping().header;
            header.sending.gate.trim(|| {
                if header.sending.tail.load().position == self.read {
                    let ring = SEND_RING_OFFSET;
                    socket.file.discard(ring + KEPT_RING_BYTES..ring + RING_BYTES);
                    self.trim_mark.1 = true;
                }
            });
            wake(&header.signals.writable);
        }
    }
}

impl<'a> Drain<'a> {
    fn run(&mut self) -> Result<(), Stop> {
        self.tail.check(self.sender.read)?;
        let binding = self.socket.binding().ok_or(Stop::Fault(Fault::Unbound))?;
        while let Some(first) = self.peek()? {
            let Record { host, port, tos, .. } = first.record;
            if self.is_cancelled(&first) {
                self.discard(&first, Counter::Cancelled);
                continue;
            }
            if self.sender.overshoot.is_excessive(self.shared.congestion.board(), host, port) {
                return Err(Stop::Full);
            }
            match self.sender.routes.find(self.socket, binding, host, tos, self.shared) {
                Ok(Route::Remote(session)) => self.log_run(first, binding, &session)?,
                Ok(Route::Local(counters)) => self.deliver_run(first, binding, &counters)?,
                Err(limit @ (Refusal::UserSessions | Refusal::DaemonSessions)) => {
                    return Err(Stop::Limit(limit));
                }
                // The library asks before its first send to a host, so this one has stopped being
                // reachable since.
                Err(_) => self.discard(&first, Counter::Unroutable),
            }
        }
        Ok(())
    }

    /// The next message, while this drain's share lasts.
    #[inline]
    fn peek(&self) -> Result<Option<Entry<'a>>, RingError> {
        if self.share_bytes == 0 {
            return Ok(None);
        }
        let entry = self.socket.mapping().send_ring.peek(self.sender.read, self.tail)?;
        match entry.map(|entry| entry.record) {
            Some(Record { kind: Kind::Message, attachment_words: 0, .. }) | None => Ok(entry),
            Some(Record { kind: Kind::Message, attachment_words, .. }) => {
                Err(RingError::Attachment(attachment_words))
            }
            Some(Record { kind, .. }) => Err(RingError::Kind(kind as u8)),
        }
    }

    /// Takes `entry`, and returns the next if it `belongs` to the run. A bad one ends the run, to
    /// be found again once the run is committed.
    #[inline]
    fn advance(
        &mut self,
        entry: &Entry<'_>,
        belongs: impl Fn(&Record) -> bool,
    ) -> Option<Entry<'a>> {
        self.sender.read = entry.next;
        self.taken += Load::of(entry.payload.len());
        self.share_bytes = self.share_bytes.saturating_sub(entry.record.ring_bytes() as u64);
        self.peek().ok()?.filter(|next| belongs(&next.record) && !self.is_cancelled(next))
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

    fn discard(&mut self, entry: &Entry<'_>, why: Counter) {
        self.advance(entry, |_| false);
        self.end_run();
        self.journal.commit();
        self.socket.counters.add(why, 1);
        self.publish(Load::default());
    }

    fn log_run(
        &mut self,
        first: Entry<'a>,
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
        let (mut next, mut result) = (Some(first), Ok(()));
        while let Some(entry) = next {
            unasked_bytes += entry.payload.len() as u64;
            let envelope = Envelope {
                owner: Some(self.socket.id),
                source_port: binding.port,
                destination_port: entry.record.port,
                wants_ack: unasked_bytes >= buffer_bytes / 4,
                extensions: Extensions::default(),
            };
            result = core.append(&self.shared.storage, account, &envelope, entry.payload.view());
            if result.is_err() {
                break;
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

    fn deliver_run(
        &mut self,
        first: Entry<'a>,
        binding: Binding,
        pair: &Counters,
    ) -> Result<(), Stop> {
        let Record { host, port, .. } = first.record;
        let is_ping = port == PING_PORT;
        let target = if is_ping {
            let pinger = self.shared.congestion.board().check(binding.host, binding.port);
            (pinger == Verdict::Clear).then(|| Arc::clone(self.socket))
        } else {
            let scope = if host.scope() == 0 { binding.host.scope() } else { host.scope() };
            self.shared.sockets.bound_to(Host::new(host.ip(), scope), port)
        };
        let mut delivery = target.and_then(|socket| socket.open_delivery(self.shared));
        let (mut next, mut result) = (Some(first), Ok(()));
        while let Some(entry) = next {
            result = match &mut delivery {
                Some(delivery) if is_ping => delivery.push(host, PING_PORT, [].as_slice().into()),
                Some(delivery) => delivery.push(binding.host, binding.port, entry.payload.view()),
                None => Ok(()),
            };
            if result.is_err() {
                break;
            }
            next = self.advance(&entry, |record| (record.host, record.port) == (host, port));
        }
        let run = self.end_run();
        match delivery {
            // This marks any congestion, which the sender must see before its credit.
            Some(delivery) => _ = delivery.commit(self.journal),
            None => {
                self.journal.commit();
                pair.add(Counter::Unbound, run.messages);
            }
        }
        self.publish(Load::default());
        pair.add(Counter::MessagesSent, run.messages);
        pair.add(Counter::BytesSent, run.bytes);
        pair.add(Counter::MessagesReceived, run.messages);
        pair.add(Counter::BytesReceived, run.bytes);
        result.map_err(|_| Stop::Limit(Refusal::OverflowBytes))
    }
}

impl Socket {
    /// Recovery: notes that `session` holds messages of this socket.
    pub fn remember(&self, session: &Arc<Session>) {
        self.sender.lock().routes.remember(session);
    }
}

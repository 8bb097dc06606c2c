//! Drains a socket's send ring into send logs and into other sockets.

mod drain;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use rds_proto::Host;
use rds_proto::client::{RING_BYTES, Refusal, SEND_RING_OFFSET, Tail};
use rds_proto::counters::Counter;

use self::drain::{Drain, Stop};
use super::overshoot::Overshoot;
use super::route::Routes;
use super::{KEPT_RING_BYTES, Socket, Visit, wake};
use crate::events::Topic;
use crate::session::{Envelope, Session};
use crate::shared::Shared;
use crate::state::Journal;

/// Rings are drained in turn, by this many bytes each.
const SHARE_BYTES: u64 = 256 << 10;
/// A limit that holds the ring up for this long is no passing peak, and becomes an error.
const STALL_PATIENCE: Duration = Duration::from_secs(1);
const MAX_PENDING_CANCELS: usize = 256;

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
    /// The read position when acks were last hastened.
    hastened_at: u64,
    limited_since: Option<Instant>,
    stall_published: bool,
    /// Once closed: where the ring ended, and when to give up on it.
    closing: Option<(Tail, Instant)>,
    /// The read position at the last trim, and whether the ring has been trimmed there.
    trim_mark: (u64, bool),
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
        let result = Drain::new(self, socket, shared, journal, tail, share_bytes).run();
        let moved = self.read != start;
        if moved {
            self.limited_since = None;
            self.cancels.retain(|cancel| cancel.before_position > self.read);
            if std::mem::take(&mut self.stall_published) {
                socket.mapping().header.identity.set_stall(Ok(()));
            }
        }
        if matches!(result, Err(Stop::Full | Stop::Limit(_))) {
            self.hasten_acks(socket);
        }
        match result {
            Err(Stop::Fault(fault)) => socket.fault(shared, fault),
            Err(Stop::Limit(limit)) => self.note_limit(socket, shared, limit, now),
            Err(Stop::Full) | Ok(()) => {}
        }
        match moved {
            true if self.read == tail.position => Visit::Busy,
            true => Visit::Behind,
            false => Visit::HeldUp,
        }
    }

    /// Hastens the acks that a flush waits for, once its messages are logged.
    #[inline]
    pub(super) fn serve_flush(&mut self, socket: &Socket) {
        let position = socket.mapping().header.sending.flushing.load(Acquire);
        if self.hastened_at < position && position <= self.read {
            self.hasten_acks(socket);
        }
    }

    /// It acts only if more has been taken since, so no client can make it repeat for nothing.
    fn hasten_acks(&mut self, socket: &Socket) {
        if std::mem::replace(&mut self.hastened_at, self.read) != self.read
            && socket.logged().messages > 0
        {
            self.routes.sessions().for_each(|session| session.hasten_ack());
        }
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

impl Socket {
    /// Recovery: notes that `session` holds messages of this socket.
    pub fn remember(&self, session: &Arc<Session>) {
        self.sender.lock().routes.remember(session);
    }
}

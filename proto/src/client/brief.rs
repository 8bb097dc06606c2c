//! The usual send and the usual receive, for a [brief holder](super::LockRoom::take_briefly) of a
//! ring's lock: a plain message that lies straight after the last one.
//!
//! [`Writer`](super::Writer) and [`Reader`](super::Reader) do the same in every case, at twice the
//! cost. So these change nothing if anything is unusual, and leave it to them.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::ring::{RESTART_BYTES, load_header, store_header};
use super::{
    BoardPrefix, Header, Kind, Mapping, RING_BYTES, Readiness, Record, Tail, Verdict, ability,
    option,
};
use crate::Host;
use crate::memory::{Span, View};

const LAP: u64 = RING_BYTES as u64;
/// How much a stream sends between two looks at the clock.
const PROBE_BYTES: u64 = 4096;

/// Where a message goes, in the form that a ring holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination {
    /// See [`Host::to_words`].
    pub host: [u64; 3],
    /// The port there.
    pub port: u16,
}

impl From<(Host, u16)> for Destination {
    #[inline(always)]
    fn from((host, port): (Host, u16)) -> Self {
        Self { host: host.to_words(), port }
    }
}

#[inline(never)]
fn may_be_congested(board: &BoardPrefix, [first, second, scope]: [u64; 3], port: u16) -> bool {
    !board.is_whole()
        || board.check(Host::from_words([first, second, scope]), port) != Verdict::Clear
}

/// A message that [`Mapping::send_briefly`] has committed.
#[derive(Clone, Copy, Debug)]
#[must_use = "the daemon may be waiting for the doorbell"]
pub struct SentBriefly {
    /// Making sure that the daemon is alive reads a clock. So a stream does it only now and then.
    is_time_to_probe: bool,
}

impl SentBriefly {
    /// Once the lock is released: whether to ring the doorbell, plug, and look for a hang-up.
    #[inline(always)]
    pub fn leaves_work(self, header: &Header) -> bool {
        self.is_time_to_probe
            || header.signals.doorbell.is_due()
            || header.needs_plug()
            || header.send_lock.has_refused()
    }
}

/// A message that [`Mapping::receive_briefly`] has taken.
#[derive(Clone, Copy, Debug)]
#[must_use = "the daemon may be waiting for the doorbell"]
pub struct ReceivedBriefly {
    header: [u64; Record::WORDS],
    read: u64,
    read_bytes: u64,
}

impl ReceivedBriefly {
    /// The length of its payload.
    #[inline(always)]
    pub fn length(self) -> usize {
        Record::length_in(self.header[0])
    }

    /// Its header.
    #[inline(always)]
    pub fn record(self) -> Record {
        Record::from_fields(Kind::Message, self.header)
    }

    /// Once the lock is released: whether to ring the doorbell, and to park a watched ring.
    #[inline(always)]
    pub fn leaves_work(self, header: &Header) -> bool {
        header.delivered.watermarks.are_reached(self.read, self.read_bytes)
            || header.receive_lock.has_refused()
            || header.options.has(option::WATCHED) && !header.has_unread_record()
    }
}

impl<'a> Mapping<'a> {
    /// Sends a message of `length` bytes, which `fill` writes. It must be within the size limits.
    #[inline(always)]
    pub fn send_briefly(
        self,
        board: &BoardPrefix,
        (to, tos): (Destination, u8),
        length: usize,
        fill: impl FnOnce(Span<'a>),
    ) -> Option<SentBriefly> {
        let Header { identity, options, sending, drained, .. } = self.header;
        let Tail { position, skip_from } = sending.tail.load();
        let sent_bytes = sending.sent_bytes.at(position);
        // As in `Writer::place`, the credit is read before the board.
        let unacknowledged_bytes = sent_bytes.wrapping_sub(drained.credited_bytes.load(Acquire));
        if unacknowledged_bytes >= options.send_buffer_bytes.load(Relaxed).into()
            || board.congested_ports.load(Relaxed) != 0 && may_be_congested(board, to.host, to.port)
        {
            return None;
        }
        let (read, bytes) = (drained.read.load(Acquire), Record::plain_ring_bytes(length));
        let (offset, end) = (position % LAP, position.wrapping_add(bytes as u64));
        let oldest = if read == skip_from { read.wrapping_add(LAP - 1) & !(LAP - 1) } else { read };
        if position == skip_from
            || read == position && offset >= RESTART_BYTES
            || offset as usize + bytes > self.send_ring.mapped_bytes()
            || end.wrapping_sub(oldest) > LAP
        {
            return None;
        }
        // Taking the lock was the gate's fence, if the daemon looks at that.
        let is_watched = identity.has(ability::WATCHES_SEND_LOCK);
        if !(if is_watched { sending.gate.is_open() } else { sending.gate.enter() }) {
            return None;
        }
        let room = self.send_ring.rest_of_lap(position);
        let [first, second, scope] = to.host;
        store_header(
            room.overlay(0),
            [Record::plain_fields(length, tos, to.port), scope, first, second],
        );
        fill(room.slice(Record::plain_ring_bytes(0), length));
        sending.sent_bytes.prepare(sent_bytes, sent_bytes.wrapping_add(length as u64), end);
        sending.tail.advance(end);
        if !is_watched {
            sending.gate.leave();
        }
        Some(SentBriefly { is_time_to_probe: position ^ end >= PROBE_BYTES || read == position })
    }

    /// Takes the next message, whose payload goes to `read`.
    #[inline(always)]
    pub fn receive_briefly(self, read: impl FnOnce(View<'a>)) -> Option<ReceivedBriefly> {
        let header = self.header;
        let (position, (tail, readiness)) =
            (header.receiving.read.load(Relaxed), header.delivered.tail.load());
        let room = self.receive_ring.rest_of_lap(position);
        if readiness != Readiness::Open
            || position >= tail.position
            || position == tail.skip_from
            || room.len() < Record::plain_ring_bytes(0)
        {
            return None;
        }
        let words = load_header(room.overlay(0));
        let length = Record::length_in(words[0]);
        let bytes = Record::plain_ring_bytes(length);
        let end = position.wrapping_add(bytes as u64);
        // A completion or a notice comes first, and the last message of a watched ring parks it.
        if !Record::is_plain(words[0])
            || bytes > room.len()
            || end > tail.position
            || header.tickets.may_have_completion()
            || header.interest.notice() != 0
            || header.options.has(option::WATCHED)
                && (end == tail.position || header.has_many_tokens())
        {
            return None;
        }
        read(room.slice(Record::plain_ring_bytes(0), length).view());
        let before = header.receiving.read_bytes.at(position);
        let read_bytes = before.wrapping_add(length as u64);
        header.receiving.read_bytes.prepare(before, read_bytes, end);
        header.receiving.read.store(end, Release);
        Some(ReceivedBriefly { header: words, read: end, read_bytes })
    }
}

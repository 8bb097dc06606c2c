//! Runs of small messages, for which a ring's general checks would cost more than the copy.

use super::ring::{load_header, store_header};
use super::{Entry, RING_BYTES, Record, Ring, Tail};
use crate::memory::{Span, View};

const HEADER_BYTES: usize = Record::WORDS * 8;

/// Reads consecutive records whose headers differ only in their length.
#[derive(Clone, Debug)]
pub struct RunReader<'a> {
    /// The written part of the lap, from the run's start.
    bytes: Span<'a>,
    /// The header, with a length of 0.
    pattern: [u64; Record::WORDS],
    longest_bytes: usize,
    start: u64,
    used_bytes: usize,
    messages: u64,
    payload_bytes: u64,
}

impl<'a> RunReader<'a> {
    /// Starts at `first`, which [`Ring::peek`] gave for this `tail`. The run takes at most
    /// `most_bytes` of the ring, and ends before an attachment or a payload over `longest_bytes`.
    #[inline]
    pub fn new(
        ring: Ring<'a>,
        first: &Entry<'_>,
        tail: Tail,
        (most_bytes, longest_bytes): (u64, usize),
    ) -> Self {
        let start = first.next - first.record.ring_bytes() as u64;
        let lap = ring.rest_of_lap(start);
        let bytes =
            lap.slice(0, (tail.position - start).min(most_bytes).min(lap.len() as u64) as usize);
        let pattern = Record { length: 0, attachment_words: 0, ..first.record }.encode();
        Self { bytes, pattern, longest_bytes, start, used_bytes: 0, messages: 0, payload_bytes: 0 }
    }

    /// Gives each payload to `take`, until that refuses one or the run ends.
    #[inline(always)]
    pub fn take_while(&mut self, mut take: impl FnMut(View<'a>) -> bool) {
        let Self { bytes, pattern, longest_bytes, .. } = *self;
        let (mut used_bytes, mut messages, mut payload_bytes) = (self.used_bytes, 0, 0);
        while used_bytes + HEADER_BYTES <= bytes.len() {
            let [fields, stamp, first, second] = load_header(bytes.overlay(used_bytes));
            // If anything but the length differs, this comes out far too long.
            let length = (fields ^ pattern[0]) as usize;
            let difference = stamp ^ pattern[1] | first ^ pattern[2] | second ^ pattern[3];
            if difference != 0 || fields ^ pattern[0] > longest_bytes as u64 {
                break;
            }
            let end = used_bytes + Record::plain_ring_bytes(length);
            if end > bytes.len() || !take(bytes.slice(used_bytes + HEADER_BYTES, length).view()) {
                break;
            }
            (used_bytes, messages, payload_bytes) = (end, messages + 1, payload_bytes + length);
        }
        self.used_bytes = used_bytes;
        self.messages += messages;
        self.payload_bytes += payload_bytes as u64;
    }

    /// Whether at least two more messages belong to the run.
    #[inline]
    pub fn has_several(&self) -> bool {
        let mut count = 0;
        self.clone().take_while(|_| {
            count += 1;
            count < 2
        });
        count == 2
    }

    /// The most of the ring that the rest of the run can take.
    pub fn left_bytes(&self) -> usize {
        self.bytes.len() - self.used_bytes
    }

    /// How many messages have been taken, and the length of their payloads.
    pub fn taken(&self) -> (u64, u64) {
        (self.messages, self.payload_bytes)
    }

    /// The read position that releases them.
    pub fn position(&self) -> u64 {
        self.start + self.used_bytes as u64
    }
}

/// Writes consecutive records whose headers differ only in their length and port.
#[derive(Debug)]
pub struct RunWriter<'a> {
    /// The free part of the lap.
    bytes: Span<'a>,
    /// The header, with a length and a port of 0.
    pattern: [u64; Record::WORDS],
    start: Tail,
    used_bytes: usize,
}

impl<'a> RunWriter<'a> {
    /// Starts after `tail`, with records like `record` but without attachments. The ring must not be
    /// empty, and `read` must have passed [`Tail::check`].
    #[inline]
    pub fn new(ring: Ring<'a>, tail: Tail, read: u64, record: &Record) -> Self {
        let (lap, free_bytes) =
            (ring.rest_of_lap(tail.position), RING_BYTES - tail.used_bytes(read) as usize);
        let pattern = Record { length: 0, port: 0, attachment_words: 0, ..*record }.encode();
        Self { bytes: lap.slice(0, free_bytes.min(lap.len())), pattern, start: tail, used_bytes: 0 }
    }

    /// Writes a header, and gives the room for its payload. None if the run has no more room.
    #[inline(always)]
    pub fn place(&mut self, port: u16, length: usize) -> Option<Span<'a>> {
        let end = self.used_bytes + Record::plain_ring_bytes(length);
        if end > self.bytes.len() {
            return None;
        }
        let start = std::mem::replace(&mut self.used_bytes, end);
        let [fields, stamp, first, second] = self.pattern;
        let values = [fields | Record::fields(length, 0, port), stamp, first, second];
        store_header(self.bytes.overlay(start), values);
        Some(self.bytes.slice(start + HEADER_BYTES, length))
    }

    /// Adds a message, and says whether there was room for it.
    #[inline(always)]
    pub fn push(&mut self, port: u16, payload: View<'_>) -> bool {
        self.place(port, payload.len()).map(|room| room.copy_from(payload)).is_some()
    }

    /// The tail that publishes the records.
    #[inline]
    pub fn tail(&self) -> Tail {
        Tail { position: self.start.position + self.used_bytes as u64, ..self.start }
    }
}

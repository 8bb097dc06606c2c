//! Many small messages in one frame, between rdsd ends.
//!
//! The header carries the first message's number, and the rest follow without gaps. Each message
//! is its length, source port and destination port, 16 bits each, and then its payload.

use super::Violation;
use crate::memory::{Span, View};

/// The longest payload into which rdsd packs. It reads longer ones too.
pub const PACK_BYTES: usize = 32 << 10;
/// What packing adds to each message.
pub const PACKED_PREFIX_BYTES: usize = 6;

/// One message of a packed frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packed<'a> {
    /// The sending socket's port.
    pub source_port: u16,
    /// The receiving socket's port.
    pub destination_port: u16,
    /// The datagram.
    pub payload: &'a [u8],
}

impl Packed<'_> {
    /// The bytes that go before a payload of `length` bytes.
    #[inline]
    pub fn prefix(length: u16, source: u16, destination: u16) -> [u8; PACKED_PREFIX_BYTES] {
        zerocopy::transmute!([length, source, destination].map(u16::to_be_bytes))
    }
}

/// Writes the payload of a packed frame whose messages all have the same ports.
#[derive(Debug)]
pub struct Packer<'a> {
    room: Span<'a>,
    ports: (u16, u16),
    used_bytes: usize,
}

impl<'a> Packer<'a> {
    /// Starts at the beginning of `room`. The `ports` are the source and the destination.
    #[inline]
    pub fn new(room: Span<'a>, ports: (u16, u16)) -> Self {
        Self { room, ports, used_bytes: 0 }
    }

    /// Adds a message of under 64 KiB, and says whether there was room for it.
    #[inline(always)]
    pub fn push(&mut self, payload: View<'_>) -> bool {
        let (start, length) = (self.used_bytes + PACKED_PREFIX_BYTES, payload.len());
        if start + length > self.room.len() {
            return false;
        }
        let prefix = Packed::prefix(length as u16, self.ports.0, self.ports.1);
        self.room.slice(self.used_bytes, PACKED_PREFIX_BYTES).copy_from(&prefix[..]);
        self.room.slice(start, length).copy_from(payload);
        self.used_bytes = start + length;
        true
    }

    /// How much of the room has been written.
    pub fn used_bytes(&self) -> usize {
        self.used_bytes
    }
}

/// Reads the payload of a packed frame.
#[derive(Clone, Debug)]
pub struct Unpacker<'a>(pub &'a [u8]);

impl<'a> Unpacker<'a> {
    /// Gives each message to `take`, until that refuses one. That one, or a fault, is left next.
    #[inline(always)]
    pub fn pass_while(&mut self, mut take: impl FnMut(Packed<'a>) -> bool) {
        let (mut ahead, mut rest) = (self.clone(), self.0);
        while ahead.next().is_some_and(|message| message.is_ok_and(&mut take)) {
            rest = ahead.0;
        }
        self.0 = rest;
    }
}

impl<'a> Iterator for Unpacker<'a> {
    type Item = Result<Packed<'a>, Violation>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.0.is_empty() {
            return None;
        }
        let mut split = || {
            let (prefix, rest) = std::mem::take(&mut self.0).split_first_chunk()?;
            let prefix: [u8; PACKED_PREFIX_BYTES] = *prefix;
            let fields: [[u8; 2]; 3] = zerocopy::transmute!(prefix);
            let [length, source_port, destination_port] = fields.map(u16::from_be_bytes);
            let (payload, rest) = rest.split_at_checked(length.into())?;
            self.0 = rest;
            Some(Packed { source_port, destination_port, payload })
        };
        Some(split().ok_or(Violation::Packing))
    }
}

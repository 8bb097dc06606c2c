//! Many small messages in one frame, between rdsd ends.
//!
//! The header carries the first message's number, and the rest follow without gaps. Each message
//! is its length, source port and destination port, 16 bits each, and then its payload.

use super::Violation;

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

/// Reads the payload of a packed frame.
#[derive(Clone, Debug)]
pub struct Unpacker<'a>(pub &'a [u8]);

impl<'a> Iterator for Unpacker<'a> {
    type Item = Result<Packed<'a>, Violation>;

    #[inline]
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

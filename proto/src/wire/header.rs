//! The 48-byte header that opens every frame.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use super::{Extensions, Violation};
use crate::MAX_RECEIVED_BYTES;

/// The length of a header.
pub const HEADER_BYTES: usize = 48;
const CHECKSUM_OFFSET: usize = 30;

/// Bits of [`Header::flags`]. Unknown ones are ignored.
pub mod flag {
    /// The payload is a congestion map. No other flag may be set with it.
    pub const CONGESTION_MAP: u8 = 0x01;
    /// The sender wants an ack at once.
    pub const ACK_REQUIRED: u8 = 0x02;
    /// The message may have been sent before.
    pub const RETRANSMITTED: u8 = 0x04;
    /// Oracle's kernel: a heartbeat, which is numbered like a message but has no ports.
    pub const HEARTBEAT_PING: u8 = 0x08;
    /// The answer to that, in the same form.
    pub const HEARTBEAT_PONG: u8 = 0x10;
    /// Between rdsd ends only: the payload holds several messages.
    pub const PACKED: u8 = 0x80;
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Raw {
    sequence: U64,
    ack: U64,
    length: U32,
    source_port: U16,
    destination_port: U16,
    flags: u8,
    credits: u8,
    padding: [u8; 4],
    checksum: U16,
    extensions: [u8; 16],
}

/// A decoded header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The message's number; 0 on maps and ack frames.
    pub sequence: u64,
    /// The last message that the frame's sender received on this link.
    pub ack: u64,
    /// Payload bytes of the whole message, not of this fragment.
    pub length: u32,
    /// The sending socket's port.
    pub source_port: u16,
    /// The receiving socket's port.
    pub destination_port: u16,
    /// See [`flag`].
    pub flags: u8,
    /// Flow-control credits, which nobody uses.
    pub credits: u8,
    /// The extension area.
    pub extensions: Extensions,
}

impl Header {
    /// Decodes a header and checks its length, and its checksum unless that is 0.
    pub fn decode(bytes: &[u8; HEADER_BYTES]) -> Result<Self, Violation> {
        let raw: Raw = zerocopy::transmute!(*bytes);
        if raw.checksum.get() != 0 && checksum(bytes) != 0 {
            return Err(Violation::Checksum(raw.checksum.get()));
        }
        if raw.length.get() as usize > MAX_RECEIVED_BYTES {
            return Err(Violation::Length(raw.length.get()));
        }
        Ok(Self {
            sequence: raw.sequence.get(),
            ack: raw.ack.get(),
            length: raw.length.get(),
            source_port: raw.source_port.get(),
            destination_port: raw.destination_port.get(),
            flags: raw.flags,
            credits: raw.credits,
            extensions: Extensions(raw.extensions),
        })
    }

    /// Encodes with a checksum of 0, as on TCP.
    #[inline]
    pub fn encode(&self) -> [u8; HEADER_BYTES] {
        zerocopy::transmute!(Raw {
            sequence: self.sequence.into(),
            ack: self.ack.into(),
            length: self.length.into(),
            source_port: self.source_port.into(),
            destination_port: self.destination_port.into(),
            flags: self.flags,
            credits: self.credits,
            padding: [0; 4],
            checksum: U16::ZERO,
            extensions: self.extensions.0,
        })
    }

    /// Encodes with the checksum filled in, as on RDMA.
    pub fn encode_with_checksum(&self) -> [u8; HEADER_BYTES] {
        let mut bytes = self.encode();
        let sum = checksum(&bytes);
        bytes[CHECKSUM_OFFSET..][..2].copy_from_slice(&sum.to_be_bytes());
        bytes
    }

    /// Whether `flag` is set.
    #[inline]
    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// Whether the frame carries an ack and no message.
    pub fn is_ack_only(&self) -> bool {
        self.source_port == 0 && self.destination_port == 0 && self.length == 0
    }
}

/// RFC 1071.
fn checksum(bytes: &[u8; HEADER_BYTES]) -> u16 {
    let words: [U16; HEADER_BYTES / 2] = zerocopy::transmute!(*bytes);
    let sum: u32 = words.iter().map(|word| u32::from(word.get())).sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    !((folded + (folded >> 16)) as u16)
}

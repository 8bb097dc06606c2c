//! The messages of a bulk transfer. Each is a few little-endian 64-bit words.

use rds_proto::client::Cookie;

use crate::endpoint::Address;
use crate::error::{self, Result};
use crate::receive::{Arrival, ReceiveFlags, Receiver};
use crate::wait::Mode;

const MAGIC: [u64; 2] = [u64::from_le_bytes(*b"\xffrdsd-bu"), u64::from_le_bytes(*b"lk-v1\0\0\0")];

fn encode<const WORDS: usize>(words: [u64; WORDS]) -> [[u8; 8]; WORDS] {
    words.map(u64::to_le_bytes)
}

fn decode<const WORDS: usize>(bytes: &[u8]) -> Option<[u64; WORDS]> {
    let (words, []) = bytes.as_chunks() else { return None };
    Some(<[[u8; 8]; WORDS]>::try_from(words).ok()?.map(u64::from_le_bytes))
}

/// The message that starts a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Announcement {
    /// A random number that the transfer's other messages repeat.
    pub(super) id: u64,
    /// The port of the sender's side socket.
    pub(super) port: u16,
    /// The length of the buffer.
    pub length: usize,
}

impl Announcement {
    /// The length of the message.
    pub const BYTES: usize = 40;

    /// The message.
    pub fn encode(self) -> Vec<u8> {
        encode([MAGIC[0], MAGIC[1], self.id, self.port.into(), self.length as u64]).concat()
    }

    /// Reads a message, if it is one.
    pub fn decode(message: &[u8]) -> Option<Self> {
        let [first, second, id, port, length] = decode(message)?;
        let (port, length) = (port.try_into().ok()?, length.try_into().ok()?);
        ([first, second] == MAGIC && port != 0).then_some(Self { id, port, length })
    }

    /// Waits for a socket's next message, and takes it only if it is one. Also gives its sender.
    pub fn receive(receiver: Receiver<'_>, mode: Mode) -> Result<(Self, Address)> {
        let (mut bytes, mut found) = ([0; Self::BYTES], None);
        let arrival =
            receiver.receive_with(ReceiveFlags { mode, ..Default::default() }, |payload| {
                if payload.len() == Self::BYTES {
                    payload.copy_to(&mut bytes);
                    found = Self::decode(&bytes);
                }
                found.map(drop).ok_or(error::NOT_BULK)
            })?;
        match (found, arrival) {
            (Some(found), Arrival::Message(info)) => Ok((found, info.source)),
            _ => Err(error::NOT_BULK),
        }
    }
}

/// What the two side sockets tell each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame {
    /// Receiver: it is ready, at the port that this comes from.
    Accept,
    /// Receiver: its buffer is too short.
    TooLong,
    /// Either: it has given up.
    Abort,
    /// Either: only finds out whether the other's socket is still there.
    Probe,
    /// Sender: the window is offered under this name from now on.
    Offer(Cookie),
    /// Receiver: that offer no longer works.
    Stale,
    /// Sender: a chunk lies in the window, and has this XXH3 sum.
    Ready { index: u64, checksum: u64 },
    /// Receiver: it has this many chunks.
    Done(u64),
    /// Sender: the rest of the message belongs at `offset`, and has this XXH3 sum.
    Piece { offset: u64, checksum: u64 },
}

impl Frame {
    pub const BYTES: usize = 32;

    pub fn encode(self, id: u64) -> [[u8; 8]; 4] {
        let (kind, first, second) = match self {
            Self::Accept => (1, 0, 0),
            Self::TooLong => (2, 0, 0),
            Self::Abort => (3, 0, 0),
            Self::Probe => (4, 0, 0),
            Self::Offer(cookie) => (5, cookie.to_bits(), 0),
            Self::Stale => (6, 0, 0),
            Self::Ready { index, checksum } => (7, index, checksum),
            Self::Done(count) => (8, count, 0),
            Self::Piece { offset, checksum } => (9, offset, checksum),
        };
        encode([id, kind, first, second])
    }

    /// Reads a message, if it is one of the transfer with this `id`.
    pub fn decode(message: &[u8], id: u64) -> Option<Self> {
        let [_, kind, first, second] = decode(message).filter(|words| words[0] == id)?;
        Some(match kind {
            1 => Self::Accept,
            2 => Self::TooLong,
            3 => Self::Abort,
            4 => Self::Probe,
            5 => Self::Offer(Cookie::from_bits(first)),
            6 => Self::Stale,
            7 => Self::Ready { index: first, checksum: second },
            8 => Self::Done(first),
            9 => Self::Piece { offset: first, checksum: second },
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Libraries of two versions meet at the two ends.
    #[test]
    fn the_messages_keep_their_form() {
        let announcement = Announcement { id: 1, port: 2, length: 3 };
        let bytes = [&b"\xffrdsd-bulk-v1\0\0\0"[..], encode([1, 2, 3]).as_flattened()].concat();
        assert_eq!((announcement.encode(), bytes.len()), (bytes.clone(), Announcement::BYTES));
        assert_eq!(Announcement::decode(&bytes), Some(announcement));
        assert_eq!(Announcement::decode(&[&bytes[..], &[0]].concat()), None);

        for (frame, [kind, first, second]) in [
            (Frame::Accept, [1, 0, 0]),
            (Frame::TooLong, [2, 0, 0]),
            (Frame::Abort, [3, 0, 0]),
            (Frame::Probe, [4, 0, 0]),
            (Frame::Offer(Cookie::from_bits(9)), [5, 9, 0]),
            (Frame::Stale, [6, 0, 0]),
            (Frame::Ready { index: 9, checksum: 10 }, [7, 9, 10]),
            (Frame::Done(9), [8, 9, 0]),
            (Frame::Piece { offset: 8, checksum: 10 }, [9, 8, 10]),
        ] {
            let words = encode([77, kind, first, second]);
            assert_eq!(frame.encode(77), words);
            let read = [77, 78].map(|id| Frame::decode(words.as_flattened(), id));
            assert_eq!(read, [Some(frame), None]);
        }
    }
}

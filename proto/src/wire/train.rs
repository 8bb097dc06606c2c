//! Several large messages in one frame, between rdsd ends on TCP.
//!
//! A receiver may read a payload straight into a socket's ring only if it knows whose it is. So a
//! train's messages all have the header's ports, and their lengths come first, 32 bits each. The
//! header carries the first message's number, and the rest follow without gaps.

use super::{Extension, Extensions, Header, Violation, flag};

/// The most messages in a train.
pub const MAX_TRAIN_MESSAGES: usize = 64;
/// What a train adds for each message.
pub const TRAIN_PREFIX_BYTES: usize = 4;

/// The messages of a frame that are yet to be delivered. An ordinary frame is a train of one.
#[derive(Debug, Default)]
pub struct Train {
    /// What the first of them would have as a frame of its own.
    header: Header,
    lengths: Vec<u32>,
    delivered: usize,
}

impl Train {
    /// How much of the payload of a frame with this `header` is lengths.
    #[inline]
    pub(super) fn table_bytes(header: &Header) -> Result<usize, Violation> {
        if header.extensions.is_empty() {
            return Ok(0);
        }
        match header.extensions.first() {
            Some(Extension::Train { count }) => Some(usize::from(count) * TRAIN_PREFIX_BYTES)
                .filter(|&bytes| bytes <= header.length as usize)
                .filter(|_| (1..=MAX_TRAIN_MESSAGES).contains(&count.into()))
                .ok_or(Violation::Train),
            _ => Ok(0),
        }
    }

    /// Starts on the frame that has this `header`, and this `table` if it is a train.
    pub(super) fn open(&mut self, mut header: Header, table: &[u8]) -> Result<(), Violation> {
        self.lengths.clear();
        self.delivered = 0;
        if table.is_empty() {
            self.lengths.push(header.length);
        } else {
            let lengths = table.as_chunks().0.iter().copied().map(u32::from_be_bytes);
            if lengths.clone().map(u64::from).sum::<u64>() + table.len() as u64
                != header.length.into()
            {
                return Err(Violation::Train);
            }
            self.lengths.extend(lengths);
            header.extensions = Extensions::default();
        }
        self.header = Header { length: self.lengths[0], ..header };
        Ok(())
    }

    /// The header of the next message, standing for `count` of them. Only the last asks for an ack.
    #[inline]
    pub fn header(&self, count: usize) -> Header {
        let dropped = if count < self.lengths().len() { flag::ACK_REQUIRED } else { 0 };
        Header { flags: self.header.flags & !dropped, ..self.header }
    }

    /// The length of each message, from the next on.
    #[inline]
    pub fn lengths(&self) -> &[u32] {
        &self.lengths[self.delivered..]
    }

    #[inline]
    pub(super) fn advance(&mut self, count: usize) {
        self.delivered += count;
        self.header.sequence = self.header.sequence.saturating_add(count as u64);
        self.header.length = self.lengths().first().copied().unwrap_or(0);
    }
}

//! Takes frames from a stream of bytes, and has large payloads read straight into their rings.
//!
//! Only a message that has wholly arrived is read into a ring. So a frame that stalls halfway holds
//! up none of that ring's other senders.

use rds_proto::memory::Span;
use rds_proto::wire::{StreamBuffer, Violation};

use crate::{FrameSink, LinkError};

/// How many looks in a row may find no more of a large message, before it is copied after all. The
/// stream may be too short of room to take the rest until then.
const PATIENCE_LOOKS: u32 = 8;

/// The receiving side of a TCP stream. No call may block.
pub trait ByteStream {
    /// How many bytes have arrived and are unread.
    fn queued_bytes(&mut self) -> Result<usize, LinkError>;

    /// Fills `places` in turn and then `spare`, as far as there are bytes, and returns their number.
    /// The end of the stream is an error.
    fn read(&mut self, places: &[Span<'_>], spare: &mut [u8]) -> Result<usize, LinkError>;
}

/// What has been read from one [`ByteStream`].
#[derive(Debug, Default)]
pub struct StreamReader {
    buffer: StreamBuffer,
    /// How much is known to be queued in the stream.
    queued_bytes: usize,
    fruitless_looks: u32,
}

/// What came of trying to read into place.
enum Placing {
    Done,
    /// The next message has not wholly arrived, or none is known to be next.
    Early,
    /// It is worth looking again.
    Soon,
    /// The sink has no place for it.
    Declined,
}

impl StreamReader {
    /// See [`Link::receive`](crate::Link::receive).
    pub fn receive(
        &mut self,
        stream: &mut impl ByteStream,
        sink: &mut dyn FrameSink,
    ) -> Result<bool, LinkError> {
        if self.buffer.is_blocked() {
            return self.deliver(sink);
        }
        let reads_ahead = match self.place(stream, sink)? {
            Placing::Done | Placing::Soon => return Ok(true),
            Placing::Early => false,
            Placing::Declined => true,
        };
        let bytes = stream.read(&[], self.buffer.spare(reads_ahead))?;
        if bytes > 0 {
            self.buffer.filled(bytes);
            (self.queued_bytes, self.fruitless_looks) =
                (self.queued_bytes.saturating_sub(bytes), 0);
            self.deliver(sink)?;
            if !reads_ahead {
                self.place(stream, sink)?;
            }
        }
        Ok(bytes > 0)
    }

    fn deliver(&mut self, sink: &mut dyn FrameSink) -> Result<bool, LinkError> {
        Ok(self.buffer.deliver(|header, payload| sink.frame(header, payload))?)
    }

    fn place(
        &mut self,
        stream: &mut impl ByteStream,
        sink: &mut dyn FrameSink,
    ) -> Result<Placing, LinkError> {
        let awaited = self.buffer.awaited().filter(|_| self.fruitless_looks < PATIENCE_LOOKS);
        let Some((train, begun, spare)) = awaited else { return Ok(Placing::Early) };
        let whole_messages = |queued_bytes: usize| {
            let ends = train.lengths().iter().scan(0, |end, &length| {
                *end += length as usize;
                Some(*end)
            });
            ends.take_while(|&end| end <= begun.len() + queued_bytes).count()
        };
        let known_bytes = self.queued_bytes;
        if whole_messages(known_bytes) < train.lengths().len() {
            self.queued_bytes = stream.queued_bytes()?;
        }
        let lengths = &train.lengths()[..whole_messages(self.queued_bytes)];
        if lengths.is_empty() {
            self.fruitless_looks =
                if self.queued_bytes > known_bytes { 0 } else { self.fruitless_looks + 1 };
            return Ok(Placing::Soon);
        }
        let (mut read, mut spare_bytes) = (Ok(0), 0);
        let placed = sink.place(&train.header(lengths.len()), lengths, &mut |places| {
            places[0].slice(0, begun.len()).copy_from(begun);
            places[0] = places[0].slice(begun.len(), places[0].len() - begun.len());
            let wanted_bytes: usize = places.iter().map(|place| place.len()).sum();
            let is_last = places.len() == train.lengths().len();
            read = stream.read(places, if is_last { spare } else { &mut [] });
            let surplus = read.as_ref().ok().and_then(|bytes| bytes.checked_sub(wanted_bytes));
            surplus.map(|bytes| spare_bytes = bytes).is_some()
        })?;
        match (read?, placed) {
            (0, 0) => return Ok(Placing::Declined),
            (_, 0) => return Err(Violation::UrgentData.into()),
            (bytes, _) => self.queued_bytes = self.queued_bytes.saturating_sub(bytes),
        }
        self.fruitless_looks = 0;
        self.buffer.placed(placed, spare_bytes);
        self.deliver(sink).map(|_| Placing::Done)
    }

    /// See [`Link::pending_bytes`](crate::Link::pending_bytes).
    pub fn pending_bytes(&self) -> usize {
        self.buffer.pending_bytes()
    }

    /// Gives back the memory that a burst took.
    pub fn shrink(&mut self) {
        self.buffer.shrink();
    }
}

#[cfg(test)]
mod tests;

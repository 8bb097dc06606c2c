//! On TCP the frames follow each other in one stream: header, payload, header.

use std::ops::ControlFlow;

use super::{HEADER_BYTES, Header, MAX_TRAIN_MESSAGES, TRAIN_PREFIX_BYTES, Train, Violation, flag};
use crate::MAX_RECEIVED_BYTES;

const SMALLEST_BUFFER_BYTES: usize = 4 << 10;
/// The buffer grows to this while reads fill it, and further only for a frame that is longer.
const BUSY_BUFFER_BYTES: usize = 256 << 10;
/// From this length on, reading a payload into its place saves more than the system calls cost.
pub const LARGE_FRAME_BYTES: usize = 32 << 10;
/// Enough to learn where the next frame's payload belongs.
const LOOKAHEAD_BYTES: usize = HEADER_BYTES + MAX_TRAIN_MESSAGES * TRAIN_PREFIX_BYTES;

/// Holds what has been read from one stream, and cuts it into frames.
///
/// Read into [`spare`](Self::spare), report the count to [`filled`](Self::filled), and then call
/// [`deliver`](Self::deliver). While it [`is_blocked`](Self::is_blocked), only call `deliver`.
/// What is [`awaited`](Self::awaited) may instead be read elsewhere, and reported as
/// [`placed`](Self::placed).
#[derive(Debug, Default)]
pub struct StreamBuffer {
    /// This grows only as bytes arrive, so a header that claims a large length costs no memory.
    buffer: Vec<u8>,
    /// The bytes from `start` to `end` have been read and not yet delivered.
    start: usize,
    end: usize,
    last_read_filled: bool,
    /// The sink has refused the frame at `start`.
    refused: bool,
    /// What is left of a large frame or a train whose header has been taken off the buffer.
    train: Train,
    /// Whether the last frame with a payload was one of those, so that the next is likely to be.
    expects_large: bool,
}

impl StreamBuffer {
    /// Makes room for the next read, and lends it. It is not empty if every whole frame has been
    /// delivered. Unless the caller `reads_ahead`, it ends soon after the header of what is likely to
    /// be a large frame.
    #[inline]
    pub fn spare(&mut self, reads_ahead: bool) -> &mut [u8] {
        let (held, size) = (self.end - self.start, self.buffer.len());
        // Moving a partial frame costs a copy, so it waits until the rest of the buffer is short.
        if self.start > 0 && (held == 0 || size - self.end <= size / 2) {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, held);
        }
        if self.end == size || self.last_read_filled && size < BUSY_BUFFER_BYTES {
            let longest_frame = HEADER_BYTES + MAX_RECEIVED_BYTES;
            self.buffer.resize((2 * size).clamp(SMALLEST_BUFFER_BYTES, longest_frame), 0);
            self.last_read_filled = false;
        }
        let lacking_bytes = (self.train.header(1).length as usize).saturating_sub(held);
        let most_bytes = if self.expects_large && !reads_ahead {
            lacking_bytes + LOOKAHEAD_BYTES
        } else {
            usize::MAX
        };
        let spare = &mut self.buffer[self.end..];
        let bytes = spare.len().min(most_bytes);
        &mut spare[..bytes]
    }

    /// After `deliver`: the large messages that come next, if any do. With them come what has been
    /// read of the first, and room for what follows the last.
    #[inline]
    pub fn awaited(&mut self) -> Option<(&Train, &[u8], &mut [u8])> {
        if self.train.lengths().is_empty() || self.refused {
            return None;
        }
        if self.start == self.end {
            (self.start, self.end) = (0, 0);
        }
        let (read, spare) = self.buffer.split_at_mut(self.end);
        let spare_bytes = spare.len().min(LOOKAHEAD_BYTES);
        Some((&self.train, &read[self.start..], &mut spare[..spare_bytes]))
    }

    /// Records that the first `count` of those have been delivered, and that `bytes` of the room
    /// have been filled.
    #[inline]
    pub fn placed(&mut self, count: usize, bytes: usize) {
        self.train.advance(count);
        (self.start, self.end) = (self.end, self.end + bytes);
    }

    /// Records that a read has filled the first `bytes` of [`spare`](Self::spare).
    #[inline]
    pub fn filled(&mut self, bytes: usize) {
        self.end += bytes;
        self.last_read_filled = self.end == self.buffer.len();
    }

    /// Whether the sink refused the last frame. Nothing more should be read until it takes that
    /// frame, so that the stream's own flow control holds the peer back.
    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.refused
    }

    /// Hands the whole frames in the buffer to `sink`, and says whether it took any. A frame to
    /// which it answers `Break` stays in the buffer, and is offered first the next time.
    #[inline]
    pub fn deliver(
        &mut self,
        mut sink: impl FnMut(&Header, &[u8]) -> Result<ControlFlow<()>, Violation>,
    ) -> Result<bool, Violation> {
        let mut took_any = false;
        loop {
            let held = &self.buffer[self.start..self.end];
            let is_in_train = !self.train.lengths().is_empty();
            let (header, header_bytes) = match held.first_chunk() {
                _ if is_in_train => (self.train.header(1), 0),
                Some(header) => (Header::decode(header)?, HEADER_BYTES),
                None => break,
            };
            let rest = &held[header_bytes..];
            if !is_in_train && (header.length > 0 || !header.extensions.is_empty()) {
                let table_bytes = Train::table_bytes(&header)?;
                let is_large = table_bytes > 0
                    || header.length as usize >= LARGE_FRAME_BYTES && !header.has(flag::PACKED);
                self.expects_large = is_large || self.expects_large && header.length == 0;
                if is_large {
                    let Some(table) = rest.get(..table_bytes) else { break };
                    self.train.open(header, table)?;
                    self.start += HEADER_BYTES + table_bytes;
                    continue;
                }
            }
            let Some(payload) = rest.get(..header.length as usize) else { break };
            self.refused = sink(&header, payload)?.is_break();
            if self.refused {
                break;
            }
            self.start += header_bytes + payload.len();
            self.train.advance(is_in_train.into());
            took_any = true;
        }
        Ok(took_any)
    }

    /// Takes `bytes` that come from elsewhere than a read, and hands the whole frames to `sink`. It
    /// stops if it [`is_blocked`](Self::is_blocked), and the rest of `bytes` is then lost.
    pub fn push(
        &mut self,
        mut bytes: &[u8],
        mut sink: impl FnMut(&Header, &[u8]) -> Result<ControlFlow<()>, Violation>,
    ) -> Result<(), Violation> {
        while !bytes.is_empty() && !self.is_blocked() {
            let spare = self.spare(true);
            let part = bytes.split_off(..spare.len().min(bytes.len())).unwrap_or_default();
            spare[..part.len()].copy_from_slice(part);
            self.filled(part.len());
            self.deliver(&mut sink)?;
        }
        Ok(())
    }

    /// What has been read of frames that are not whole, or if that is more, the length of a large one
    /// among them.
    pub fn pending_bytes(&self) -> usize {
        (self.end - self.start).max(self.train.lengths().iter().map(|&it| it as usize).sum())
    }

    /// Gives back all memory but that of the bytes which have yet to be delivered.
    pub fn shrink(&mut self) {
        self.buffer = self.buffer[self.start..self.end].to_vec();
        (self.start, self.end) = (0, self.buffer.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(sequence: u64, payload: &[u8]) -> Vec<u8> {
        let header = Header { sequence, length: payload.len() as u32, ..Header::default() };
        [&header.encode()[..], payload].concat()
    }

    /// Moves up to `most_bytes` from the start of `stream`, as one read would.
    fn read(buffer: &mut StreamBuffer, stream: &mut &[u8], most_bytes: usize) {
        let spare = buffer.spare(most_bytes != 5000);
        assert!(!spare.is_empty(), "an empty read would look like the end of the stream");
        let bytes = stream.split_off(..most_bytes.min(spare.len()).min(stream.len())).unwrap();
        spare[..bytes.len()].copy_from_slice(bytes);
        buffer.filled(bytes.len());
    }

    /// The payloads that a sink takes if it refuses message number `refused`.
    fn deliver(buffer: &mut StreamBuffer, refused: Option<u64>) -> Vec<Vec<u8>> {
        let mut taken = Vec::new();
        let took_any = buffer.deliver(|header, payload| {
            if Some(header.sequence) == refused {
                return Ok(ControlFlow::Break(()));
            }
            taken.push(payload.to_vec());
            Ok(ControlFlow::Continue(()))
        });
        assert_eq!(took_any, Ok(!taken.is_empty()));
        taken
    }

    #[test]
    fn frames_survive_reads_of_any_size_and_shrinking() {
        let mut random = fastrand::Rng::with_seed(1);
        let lengths = [0, 1, 4048, MAX_RECEIVED_BYTES, 100, MAX_RECEIVED_BYTES, 70_000, 0];
        let sent = lengths.map(|length| (0..length).map(|_| random.u8(..)).collect::<Vec<_>>());
        let stream: Vec<u8> = sent.iter().flat_map(|payload| frame(1, payload)).collect();
        for most_bytes in [47, 5000, usize::MAX] {
            let (mut buffer, mut rest, mut taken) = (StreamBuffer::default(), &*stream, Vec::new());
            while !rest.is_empty() {
                read(&mut buffer, &mut rest, random.usize(1..=most_bytes));
                taken.extend(deliver(&mut buffer, None));
                if random.u32(..200) == 0 {
                    buffer.shrink();
                }
            }
            assert!(taken == sent, "reads of up to {most_bytes} bytes");
        }
    }

    #[test]
    fn a_refused_frame_blocks_reading_and_is_offered_again() {
        let stream = [frame(1, b"a"), frame(2, b"b"), frame(3, b"c")].concat();
        let mut buffer = StreamBuffer::default();
        read(&mut buffer, &mut &*stream, usize::MAX);
        assert_eq!(deliver(&mut buffer, Some(2)), [b"a"]);
        buffer.shrink();
        assert!(deliver(&mut buffer, Some(2)).is_empty() && buffer.is_blocked());
        assert_eq!(deliver(&mut buffer, None), [b"b", b"c"]);
        assert!(!buffer.is_blocked());
    }

    #[test]
    fn a_claimed_length_costs_no_memory_and_one_over_the_limit_is_refused() {
        let claiming = |length| {
            let mut buffer = StreamBuffer::default();
            let header = Header { length, ..Header::default() }.encode();
            read(&mut buffer, &mut &header[..], usize::MAX);
            let took_any = buffer.deliver(|_, _| panic!("a frame was delivered"));
            took_any.map(|_| buffer.spare(true).len())
        };
        let limit = MAX_RECEIVED_BYTES as u32;
        assert_eq!(claiming(limit), Ok(SMALLEST_BUFFER_BYTES));
        assert_eq!(claiming(limit + 1), Err(Violation::Length(limit + 1)));
    }
}

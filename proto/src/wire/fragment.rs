//! On RDMA a message travels in fragments, each with a copy of the header.

use super::{HEADER_BYTES, Header, Violation};

/// The payload of every fragment but a message's last. In a wide SEND, any multiple of it.
pub const FRAGMENT_BYTES: usize = 4096;
/// The largest SEND that needs no grant, and so the size of an ordinary receive buffer.
pub const FRAME_BYTES: usize = HEADER_BYTES + FRAGMENT_BYTES;

type Frame<'a> = (Header, &'a [u8]);

/// Joins the fragments that arrive on one link.
#[derive(Debug, Default)]
pub struct Reassembler {
    first: Option<Header>,
    /// Grows only by bytes that have arrived, never on a header's word.
    payload: Vec<u8>,
}

impl Reassembler {
    /// Takes one SEND, and returns the frame that it completes, if any.
    ///
    /// The header is the first fragment's, with the ack of the last.
    pub fn push<'a>(&'a mut self, send: &'a [u8]) -> Result<Option<Frame<'a>>, Violation> {
        let (header, body, remaining_bytes) = self.open(send)?;
        let expected = remaining_bytes.min(FRAGMENT_BYTES);
        if body.len() != expected {
            return Err(Violation::FragmentLength { got: body.len(), expected });
        }
        Ok(self.join(header, body))
    }

    /// The same for the first fragment in the `rest` of a wide SEND, which it moves past that.
    ///
    /// A fragment runs to the end of its message or of the SEND, whichever comes first.
    pub fn push_wide<'a, 'send: 'a>(
        &'a mut self,
        rest: &mut &'send [u8],
    ) -> Result<Option<Frame<'a>>, Violation> {
        let (header, body, remaining_bytes) = self.open(rest)?;
        let got = body.len().min(remaining_bytes);
        let expected = remaining_bytes.min(got.max(1).next_multiple_of(FRAGMENT_BYTES));
        if got != expected {
            return Err(Violation::FragmentLength { got, expected });
        }
        *rest = &body[got..];
        Ok(self.join(header, &body[..got]))
    }

    /// The first fragment's header, all that follows it, and how much its message still lacks.
    fn open<'a>(&self, send: &'a [u8]) -> Result<(Header, &'a [u8], usize), Violation> {
        let (header, body) = send.split_first_chunk().ok_or(Violation::ShortFrame(send.len()))?;
        let header = Header::decode(header)?;
        // Ack frames may fall between fragments.
        let Some(first) = self.first.filter(|_| !header.is_ack_only()) else {
            return Ok((header, body, header.length as usize));
        };
        let identity = |h: &Header| (h.sequence, h.length, h.source_port, h.destination_port);
        if identity(&header) != identity(&first) {
            let (got, expected) = (header.sequence, first.sequence);
            return Err(Violation::FragmentMismatch { got, expected });
        }
        Ok((header, body, first.length as usize - self.payload.len()))
    }

    fn join<'a>(&'a mut self, header: Header, body: &'a [u8]) -> Option<Frame<'a>> {
        if body.len() == header.length as usize {
            return Some((header, body));
        }
        if self.first.is_none() {
            self.payload.clear();
        }
        let first = *self.first.get_or_insert(header);
        self.payload.extend_from_slice(body);
        if self.payload.len() < first.length as usize {
            return None;
        }
        self.first = None;
        Some((Header { ack: header.ack, ..first }, &self.payload))
    }

    /// Gives back the buffer, unless a message is half received.
    pub fn shrink(&mut self) {
        if self.first.is_none() {
            self.payload = Vec::new();
        }
    }
}

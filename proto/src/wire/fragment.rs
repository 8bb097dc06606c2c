//! On RDMA a message travels in fragments, each with a copy of the header.

use std::ops::ControlFlow;

use super::{HEADER_BYTES, Header, Violation, Widening};

/// The payload of every fragment but a message's last. In a wide SEND, any multiple of it.
pub const FRAGMENT_BYTES: usize = 4096;
/// The largest SEND that needs no grant, and so the size of an ordinary receive buffer.
pub const FRAME_BYTES: usize = HEADER_BYTES + FRAGMENT_BYTES;

type Frame<'a> = (Header, &'a [u8]);

/// Joins the fragments that arrive on one link.
#[derive(Debug, Default)]
pub struct Reassembler {
    first: Option<Header>,
    /// This grows only as bytes arrive, so a header that claims a large length costs no memory.
    payload: Vec<u8>,
}

impl Reassembler {
    /// Takes one SEND, and hands each frame that it completes to `widening` and then to `sink`.
    /// `wide` says whether the SEND landed in a wide receive, where it may hold several fragments.
    ///
    /// If the sink answers `Break`, so does this, and the rest of the SEND is not read.
    #[inline]
    pub fn unpack(
        &mut self,
        send: &[u8],
        wide: bool,
        widening: &mut Widening,
        mut sink: impl FnMut(&Header, &[u8]) -> Result<ControlFlow<()>, Violation>,
    ) -> Result<ControlFlow<()>, Violation> {
        let mut rest = send;
        loop {
            let frame =
                if wide { self.push_wide(&mut rest) } else { self.push(std::mem::take(&mut rest)) };
            if let Some((header, payload)) = frame? {
                widening.handle_frame(&header);
                if sink(&header, payload)?.is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
            if rest.is_empty() {
                return Ok(ControlFlow::Continue(()));
            }
        }
    }

    /// Takes one ordinary SEND, and returns the frame that it completes, if any.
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

    /// Takes the first fragment off the `rest` of a wide SEND, and returns the frame that it
    /// completes, if any.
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

    /// How many ordinary fragments the message that is half received still lacks.
    pub fn announced_fragments(&self) -> usize {
        self.first
            .map_or(0, |it| (it.length as usize - self.payload.len()).div_ceil(FRAGMENT_BYTES))
    }

    /// The whole length of that message.
    pub fn pending_bytes(&self) -> usize {
        self.first.map_or(0, |it| it.length as usize)
    }

    /// Gives back the buffer, unless a message is half received.
    pub fn shrink(&mut self) {
        if self.first.is_none() {
            self.payload = Vec::new();
        }
    }
}

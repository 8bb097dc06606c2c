//! On RDMA a message travels in fragments, each with a copy of the header.

use super::{HEADER_BYTES, Header, Violation};

/// The payload of every fragment but a message's last.
pub const FRAGMENT_BYTES: usize = 4096;
/// The largest SEND, and so the size of a receive buffer.
pub const FRAME_BYTES: usize = HEADER_BYTES + FRAGMENT_BYTES;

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
    pub fn push<'a>(&'a mut self, send: &'a [u8]) -> Result<Option<(Header, &'a [u8])>, Violation> {
        let (header, body) = send.split_first_chunk().ok_or(Violation::ShortFrame(send.len()))?;
        let header = Header::decode(header)?;
        let first = match self.first {
            // Ack frames may fall between fragments.
            Some(first) if !header.is_ack_only() => first,
            _ => {
                expect_length(body, header.length as usize)?;
                if body.len() == header.length as usize {
                    return Ok(Some((header, body)));
                }
                self.payload.clear();
                *self.first.insert(header)
            }
        };
        let identity = |h: &Header| (h.sequence, h.length, h.source_port, h.destination_port);
        if identity(&header) != identity(&first) {
            let (got, expected) = (header.sequence, first.sequence);
            return Err(Violation::FragmentMismatch { got, expected });
        }
        expect_length(body, first.length as usize - self.payload.len())?;
        self.payload.extend_from_slice(body);
        if self.payload.len() < first.length as usize {
            return Ok(None);
        }
        self.first = None;
        Ok(Some((Header { ack: header.ack, ..first }, &self.payload)))
    }

    /// Gives back the buffer, unless a message is half received.
    pub fn shrink(&mut self) {
        if self.first.is_none() {
            self.payload = Vec::new();
        }
    }
}

fn expect_length(body: &[u8], remaining_bytes: usize) -> Result<(), Violation> {
    let expected = remaining_bytes.min(FRAGMENT_BYTES);
    if body.len() == expected {
        Ok(())
    } else {
        Err(Violation::FragmentLength { got: body.len(), expected })
    }
}

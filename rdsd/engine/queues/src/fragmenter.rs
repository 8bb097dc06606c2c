//! Cuts the outbox's stream into SENDs: one fragment each, or more where the peer has room.

use std::collections::VecDeque;

use rds_proto::wire::{FRAGMENT_BYTES, FRAME_BYTES, HEADER_BYTES, Header};
use rdsd_base::{LinkError, Loan, Outbox, Part};
use rdsd_store::Block;

use crate::{QueueFault, SendQueue};

/// The frame whose fragments are being posted.
#[derive(Clone, Copy)]
struct Current {
    header: [u8; HEADER_BYTES],
    remaining_bytes: usize,
}

/// The size of a SEND.
#[derive(Clone, Copy, Default)]
pub struct Lengths {
    /// What was written to its frame.
    pub framed_bytes: usize,
    /// Those bytes and the ones that the HCA gathers from the log.
    pub total_bytes: usize,
}

/// The SEND that is being made.
struct PartialSend<'a> {
    frame: &'a mut [u8],
    lengths: Lengths,
    room_bytes: usize,
    spare_segments: usize,
    /// The number of its work request.
    number: u64,
}

impl PartialSend<'_> {
    fn extend(&mut self, bytes: usize) -> &mut [u8] {
        let start = self.lengths.framed_bytes;
        self.lengths.framed_bytes += bytes;
        self.lengths.total_bytes += bytes;
        &mut self.frame[start..start + bytes]
    }

    fn spare_bytes(&self) -> usize {
        self.room_bytes - self.lengths.total_bytes
    }
}

/// Builds the SENDs of one link. It copies headers into a frame, and payload too unless that lies
/// in the registered part of the log pool or in a registered ring, from where the HCA can gather it.
#[derive(Default)]
pub struct Fragmenter {
    current: Option<Current>,
    /// Blocks that the HCA may be reading, each with the number of its last request.
    pub blocks: VecDeque<(Block, u64)>,
    /// The same for clients' rings.
    pub loans: VecDeque<(Loan, u64)>,
}

impl Fragmenter {
    /// Whether the last SEND left a frame unfinished.
    pub fn is_within_frame(&self) -> bool {
        self.current.is_some()
    }

    /// Makes a SEND of at most `room_bytes` from the start of the stream, for request `number`.
    pub fn next_send<F>(
        &mut self,
        queue: &mut impl SendQueue<F>,
        outbox: &mut Outbox,
        frame: &mut [u8],
        room_bytes: usize,
        number: u64,
    ) -> Result<Lengths, LinkError> {
        let (lengths, spare_segments) = (Lengths::default(), queue.segments());
        let mut send = PartialSend { frame, lengths, room_bytes, spare_segments, number };
        let mut next = Some(self.current.map_or_else(|| next_frame(outbox), Ok)?);
        while let Some(current) = next {
            self.add_fragment(queue, &mut send, outbox, current);
            next = self.next_in_same_send(queue, &send, outbox)?;
        }
        Ok(send.lengths)
    }

    /// The next frame, if all of it can join a wide SEND without being copied.
    fn next_in_same_send<F>(
        &self,
        queue: &impl SendQueue<F>,
        send: &PartialSend,
        outbox: &Outbox,
    ) -> Result<Option<Current>, LinkError> {
        if send.room_bytes <= FRAME_BYTES
            || self.is_within_frame()
            || outbox.has_transfer_due()
            || send.lengths.framed_bytes + HEADER_BYTES > send.frame.len()
        {
            return Ok(None);
        }
        let mut parts = outbox.parts();
        let (Some(header), Some(payload)) = (parts.next(), parts.next()) else { return Ok(None) };
        if header.view().len() != HEADER_BYTES || !queue.can_gather(&payload) {
            return Ok(None);
        }
        let next = next_frame(outbox)?;
        let segments = if payload.view().len() < next.remaining_bytes { 3 } else { 2 };
        let fits = HEADER_BYTES + next.remaining_bytes <= send.spare_bytes();
        Ok((fits && segments <= send.spare_segments).then_some(next))
    }

    fn add_fragment<F>(
        &mut self,
        queue: &mut impl SendQueue<F>,
        send: &mut PartialSend,
        outbox: &mut Outbox,
        mut current: Current,
    ) {
        if !self.is_within_frame() {
            outbox.consume(HEADER_BYTES);
        }
        send.extend(HEADER_BYTES).copy_from_slice(&current.header);
        send.spare_segments -= 1;
        let wanted_bytes = match send.spare_bytes() {
            spare_bytes if current.remaining_bytes <= spare_bytes => current.remaining_bytes,
            spare_bytes => spare_bytes - spare_bytes % FRAGMENT_BYTES,
        };
        let mut bytes = self.gather(queue, send, outbox, wanted_bytes);
        if bytes == 0 {
            bytes = wanted_bytes.min(FRAGMENT_BYTES);
            if let Some(part) = outbox.parts().next() {
                part.view().slice(0, bytes).copy_to(send.extend(bytes));
            }
            outbox.consume(bytes);
        }
        current.remaining_bytes -= bytes;
        self.current = Some(current).filter(|current| current.remaining_bytes > 0);
    }

    /// Adds up to `wanted_bytes` of payload to the SEND as gather entries, and returns how many it
    /// added. Their blocks and loans are held until the SEND is retired.
    fn gather<F>(
        &mut self,
        queue: &mut impl SendQueue<F>,
        send: &mut PartialSend,
        outbox: &mut Outbox,
        wanted_bytes: usize,
    ) -> usize {
        let mut left_bytes = wanted_bytes;
        while left_bytes > 0 && send.spare_segments > 0 {
            let Some(part) = &outbox.parts().next().filter(|part| queue.can_gather(part)) else {
                break;
            };
            let bytes = left_bytes.min(part.view().len());
            match (part, self.blocks.back_mut()) {
                (Part::Logged(block, _), Some((held, last))) if held.index() == block.index() => {
                    *last = send.number;
                }
                (Part::Logged(block, _), _) => {
                    self.blocks.push_back(((*block).clone(), send.number))
                }
                (Part::Lent(loan, _), _) => self.loans.push_back(((*loan).clone(), send.number)),
                (Part::Staged(_), _) => {}
            }
            queue.gather(part, bytes, send.lengths.framed_bytes);
            send.spare_segments -= 1;
            send.lengths.total_bytes += bytes;
            left_bytes -= bytes;
            outbox.consume(bytes);
        }
        wanted_bytes - left_bytes
    }

    /// Lets go of the blocks and loans that no request after number `retired` reads from.
    pub fn release_through(&mut self, retired: u64) {
        while self.blocks.front().is_some_and(|&(_, last)| last <= retired) {
            self.blocks.pop_front();
        }
        while self.loans.front().is_some_and(|&(_, last)| last <= retired) {
            self.loans.pop_front();
        }
    }
}

/// Reads the header that the outbox starts with. It has its checksum already.
fn next_frame(outbox: &Outbox) -> Result<Current, LinkError> {
    let mut bytes = [0; HEADER_BYTES];
    if let Some(part) = outbox.parts().next() {
        part.view().slice(0, HEADER_BYTES).copy_to(&mut bytes);
    }
    let header = Header::decode(&bytes).map_err(QueueFault::OwnHeader)?;
    Ok(Current { header: bytes, remaining_bytes: header.length as usize })
}

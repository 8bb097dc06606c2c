//! What a session hands to its link.

use std::collections::VecDeque;
use std::ops::Range;

use rds_proto::memory::View;
use rdsd_store::Block;

use crate::{Loan, WorkRequest};

/// A stretch of the stream.
///
/// A header is never split between parts, and a payload is split only at multiples of
/// [`FRAGMENT_BYTES`](rds_proto::wire::FRAGMENT_BYTES), so each fragment's payload lies in one.
#[derive(Clone, Debug)]
pub enum Part<'a> {
    /// Bytes that are gone once consumed.
    Staged(&'a [u8]),
    /// Bytes of a block. A clone of the block keeps them until the HCA is done.
    Logged(&'a Block, Range<usize>),
    /// Bytes of a client's ring. A clone of the loan keeps them likewise.
    Lent(&'a Loan, Range<usize>),
}

impl<'a> Part<'a> {
    /// The bytes.
    #[inline]
    pub fn view(&self) -> View<'a> {
        match self {
            Self::Staged(bytes) => (*bytes).into(),
            Self::Logged(block, range) => block.bytes().slice(range.start, range.len()).view(),
            Self::Lent(loan, range) => loan.bytes(range.clone()),
        }
    }
}

#[derive(Debug)]
enum Source {
    Staging,
    Block(Block),
    Loan(Loan),
}

#[derive(Debug)]
struct Segment {
    source: Source,
    range: Range<usize>,
}

/// The frames that a link has been given and has not yet sent, as one stream of bytes.
///
/// The stream is exactly what TCP carries: header, payload, header. RDMA cuts it into fragments, and
/// may have READs and WRITEs between frames. Headers and small payloads are copied to a staging
/// buffer, while large payloads stay in the blocks of the log or in their senders' rings.
#[derive(Default)]
pub struct Outbox {
    staging: Vec<u8>,
    segments: VecDeque<Segment>,
    len: usize,
    consumed_bytes: usize,
    /// Each is due when `consumed_bytes` reaches the number beside it.
    transfers: VecDeque<(usize, WorkRequest)>,
}

impl Outbox {
    /// The bytes left to send.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether nothing is left to send.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0 && self.transfers.is_empty()
    }

    /// The stream from its start. No part is empty.
    #[inline]
    pub fn parts(&self) -> impl Iterator<Item = Part<'_>> {
        self.segments.iter().map(|Segment { source, range }| match source {
            Source::Staging => Part::Staged(&self.staging[range.clone()]),
            Source::Block(block) => Part::Logged(block, range.clone()),
            Source::Loan(loan) => Part::Lent(loan, range.clone()),
        })
    }

    /// Removes the first `bytes` of the stream. Panics if there are fewer.
    #[inline]
    pub fn consume(&mut self, mut bytes: usize) {
        self.len -= bytes;
        self.consumed_bytes = self.consumed_bytes.wrapping_add(bytes);
        while bytes > 0 {
            let range = &mut self.segments[0].range;
            let taken = bytes.min(range.len());
            range.start += taken;
            bytes -= taken;
            if range.start == range.end {
                self.segments.pop_front();
            }
        }
        if self.len == 0 {
            self.staging.clear();
        }
    }

    /// Adds whatever `fill` appends to the staging buffer.
    ///
    /// That buffer is reused only once the stream is empty, so fill an empty outbox.
    #[inline]
    pub fn stage<T>(&mut self, fill: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let start = self.staging.len();
        let result = fill(&mut self.staging);
        let end = self.staging.len();
        self.len += end - start;
        match self.segments.back_mut() {
            Some(Segment { source: Source::Staging, range }) => range.end = end,
            _ if end > start => {
                self.segments.push_back(Segment { source: Source::Staging, range: start..end })
            }
            _ => {}
        }
        result
    }

    /// Adds bytes of a block without copying them.
    #[inline]
    pub fn refer(&mut self, block: &Block, range: Range<usize>) {
        if !range.is_empty() {
            self.len += range.len();
            self.segments.push_back(Segment { source: Source::Block(block.clone()), range });
        }
    }

    /// Adds a lent payload without copying it.
    #[inline]
    pub fn borrow(&mut self, loan: &Loan) {
        self.len += loan.range().len();
        self.segments
            .push_back(Segment { source: Source::Loan(loan.clone()), range: loan.range() });
    }

    /// Ends the loans that have been recalled, by copying what is left of them.
    pub fn return_recalled_loans(&mut self) {
        for Segment { source, range } in &mut self.segments {
            if let Source::Loan(loan) = source
                && loan.is_recalled()
            {
                let start = self.staging.len();
                loan.bytes(range.clone()).append_to(&mut self.staging);
                (*source, *range) = (Source::Staging, start..self.staging.len());
            }
        }
    }

    /// Adds a transfer after the frames so far.
    pub fn push_transfer(&mut self, transfer: WorkRequest) {
        self.transfers.push_back((self.consumed_bytes.wrapping_add(self.len), transfer));
    }

    /// Whether a transfer comes before the rest of the stream.
    #[inline]
    pub fn has_transfer_due(&self) -> bool {
        self.transfers.front().is_some_and(|(turn, _)| *turn == self.consumed_bytes)
    }

    /// Removes that transfer.
    #[inline]
    pub fn take_transfer(&mut self) -> Option<WorkRequest> {
        self.has_transfer_due().then(|| self.transfers.pop_front())?.map(|(_, transfer)| transfer)
    }

    /// Gives back the buffers, if the stream is empty.
    pub fn shrink(&mut self) {
        if self.is_empty() {
            *self = Self::default();
        }
    }
}

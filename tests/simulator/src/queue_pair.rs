//! The two queues of a queue pair on a cable, and the frames for them. The daemon's own data path
//! drives them, and they check what an HCA would rely on.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use rds_proto::wire::Violation;
use rdsd_base::{LinkError, LocalKey, Part, WorkRequest};
use rdsd_fakes::FakeHca;
use rdsd_queues::{
    FrameSource, INLINE_BYTES, POLL_BATCH, ReceiveQueue, Retired, SEND_SEGMENTS, SendFlags,
    SendQueue,
};
use rdsd_store::Pool;

use crate::CableEnd;
use crate::cable::CableFault;

/// A buffer. Most are never used, so it gets its memory only when it is first written.
pub(crate) struct Frame {
    bytes: Vec<u8>,
    length: usize,
    chunk: usize,
}

impl Deref for Frame {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        static UNWRITTEN: [u8; rds_proto::wire::WIDE_BYTES] = [0; rds_proto::wire::WIDE_BYTES];
        if self.bytes.is_empty() { &UNWRITTEN[..self.length] } else { &self.bytes }
    }
}

impl DerefMut for Frame {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.bytes.resize(self.length, 0);
        &mut self.bytes
    }
}

impl rdsd_queues::Frame for Frame {
    fn stride_bytes(frame_bytes: usize) -> usize {
        frame_bytes.next_multiple_of(64)
    }

    fn chunk_id(&self) -> usize {
        self.chunk
    }
}

/// Makes the chunks of one pool, and counts them.
#[derive(Default)]
pub(crate) struct Chunks(usize);

impl FrameSource for Chunks {
    type Frame = Frame;
    type Error = Infallible;

    fn can_spare(&self, _: usize) -> bool {
        true
    }

    fn register(&mut self, chunk_bytes: usize, length: usize) -> Result<Vec<Frame>, Infallible> {
        self.0 += 1;
        let count = chunk_bytes / <Frame as rdsd_queues::Frame>::stride_bytes(length);
        Ok((0..count).map(|_| Frame { bytes: Vec::new(), length, chunk: self.0 }).collect())
    }
}

pub(crate) struct Receives {
    end: CableEnd,
    depth: usize,
    /// Oldest first: filled, then posted, then pushed but not yet posted. Each has its length.
    frames: VecDeque<(Frame, usize)>,
    filled: usize,
    unposted: usize,
    popped: u64,
}

impl Receives {
    pub fn new(end: CableEnd, depth: usize) -> Self {
        Self { end, depth, frames: VecDeque::new(), filled: 0, unposted: 0, popped: 0 }
    }

    pub fn take_frames(&mut self) -> Vec<Frame> {
        self.frames.drain(..).map(|(frame, _)| frame).collect()
    }
}

impl ReceiveQueue<Frame> for Receives {
    fn depth(&self) -> usize {
        self.depth
    }

    fn held(&self) -> usize {
        self.frames.len()
    }

    fn unposted(&self) -> usize {
        self.unposted
    }

    fn next_number(&self) -> u64 {
        self.popped + self.frames.len() as u64
    }

    fn push(&mut self, frame: Frame) {
        assert!(self.frames.len() < self.depth, "the receive queue overflows");
        self.frames.push_back((frame, 0));
        self.unposted += 1;
    }

    fn post(&mut self) -> Result<usize, LinkError> {
        let count = std::mem::take(&mut self.unposted);
        self.end.post_receives(count);
        Ok(count.min(1))
    }

    fn poll(&mut self) -> Result<usize, LinkError> {
        for count in 0..POLL_BATCH {
            let Some(send) = self.end.receive(usize::MAX)? else { return Ok(count) };
            let (frame, length) = &mut self.frames[self.filled];
            // An HCA fails the queue pair. As a violation, it also fails any seed in which rdsd sent it.
            if send.len() > frame.len() {
                return Err(
                    Violation::FragmentLength { got: send.len(), expected: frame.len() }.into()
                );
            }
            frame[..send.len()].copy_from_slice(&send);
            (*length, self.filled) = (send.len(), self.filled + 1);
        }
        Ok(POLL_BATCH)
    }

    fn front(&self) -> Option<(&[u8], usize)> {
        self.frames.front().filter(|_| self.filled > 0).map(|(frame, length)| (&**frame, *length))
    }

    fn pop(&mut self) -> Option<Frame> {
        self.filled = self.filled.checked_sub(1)?;
        self.popped += 1;
        self.frames.pop_front().map(|(frame, _)| frame)
    }
}

/// Bytes that a SEND carries from the registered log, or from the ring that has this key. Like an
/// HCA, it holds nothing that would keep them from being reused.
struct Gathered {
    ring: Option<LocalKey>,
    range: Range<usize>,
    after_bytes: usize,
    as_posted: Vec<u8>,
}

enum Work {
    Send { frame: Option<Frame>, bytes: usize, gathered: Vec<Gathered> },
    Transfer(Option<WorkRequest>),
}

pub(crate) struct Sends {
    end: CableEnd,
    depth: usize,
    log: Arc<Pool>,
    /// Oldest first, each with its number and whether it is signalled.
    requests: VecDeque<(Work, u64, bool)>,
    unposted: usize,
    retired: u64,
    gathered: Vec<Gathered>,
}

fn is_inline(bytes: usize, gathered: &[Gathered]) -> bool {
    gathered.is_empty() && bytes <= INLINE_BYTES as usize
}

impl Sends {
    pub fn new(end: CableEnd, depth: usize, log: Arc<Pool>) -> Self {
        let (requests, unposted, retired, gathered) = Default::default();
        Self { end, depth, log, requests, unposted, retired, gathered }
    }

    pub fn take_frames(&mut self) -> Vec<Frame> {
        let frames = self.requests.drain(..).filter_map(|(work, ..)| match work {
            Work::Send { frame, .. } => frame,
            Work::Transfer(_) => None,
        });
        frames.collect()
    }

    fn read(&self, ring: Option<&LocalKey>, range: &Range<usize>) -> Vec<u8> {
        let memory = ring.map_or_else(|| self.log.registrable(), FakeHca::bytes_of);
        let mut bytes = Vec::new();
        memory.slice(range.start, range.len()).view().append_to(&mut bytes);
        bytes
    }

    fn push(&mut self, work: Work, flags: SendFlags, number: u64) {
        assert!(self.room() > 0, "the send queue overflows");
        self.requests.push_back((work, number, flags.signalled));
        self.unposted += 1;
    }

    /// How many requests the next completion retires, if one is to come after the first `done`.
    fn next_completion(&self, done: usize) -> Option<usize> {
        let posted = self.requests.range(done..self.requests.len() - self.unposted);
        posted.map(|&(.., signalled)| signalled).position(|it| it).map(|index| done + index + 1)
    }

    fn done(&self) -> usize {
        (self.end.own().completed - self.retired) as usize
    }

    /// Asks for an event at the next completion.
    pub fn arm(&self) {
        let next = self.next_completion(self.done());
        self.end.own().awaited_completion = next.map(|count| self.retired + count as u64);
    }
}

impl SendQueue<Frame> for Sends {
    fn depth(&self) -> usize {
        self.depth
    }

    fn room(&self) -> usize {
        self.depth - self.requests.len()
    }

    fn segments(&self) -> usize {
        SEND_SEGMENTS as usize
    }

    fn can_gather(&self, part: &Part<'_>) -> bool {
        match part {
            Part::Staged(_) => false,
            Part::Logged(block, _) => block.registrable_offset().is_some(),
            Part::Lent(loan, _) => loan.key().is_some(),
        }
    }

    fn gather(&mut self, part: &Part<'_>, bytes: usize, after_bytes: usize) {
        let (ring, start) = match part {
            Part::Logged(block, range) => {
                (None, block.registrable_offset().expect("it is registered") + range.start)
            }
            Part::Lent(loan, range) => (loan.key().cloned(), range.start),
            Part::Staged(_) => panic!("staged bytes cannot be gathered"),
        };
        let range = start..start + bytes;
        let as_posted = self.read(ring.as_ref(), &range);
        self.gathered.push(Gathered { ring, range, after_bytes, as_posted });
    }

    fn push_send(
        &mut self,
        frame: Frame,
        bytes: usize,
        flags: SendFlags,
        number: u64,
    ) -> Result<bool, LinkError> {
        let gathered = std::mem::take(&mut self.gathered);
        let inline = is_inline(bytes, &gathered);
        self.push(Work::Send { frame: Some(frame), bytes, gathered }, flags, number);
        Ok(inline)
    }

    fn push_transfer(
        &mut self,
        request: WorkRequest,
        flags: SendFlags,
        number: u64,
    ) -> Result<(), LinkError> {
        self.push(Work::Transfer(Some(request)), flags, number);
        Ok(())
    }

    fn signal_last(&mut self) {
        if let Some((.., signalled)) = self.requests.back_mut().filter(|_| self.unposted > 0) {
            *signalled = true;
        }
    }

    fn post(&mut self, mut released: impl FnMut(Frame)) -> Result<usize, LinkError> {
        let first = self.requests.len() - std::mem::take(&mut self.unposted);
        for (work, ..) in self.requests.range_mut(first..) {
            match work {
                Work::Transfer(request) => self.end.post(request.take().expect("posted once")),
                Work::Send { frame, bytes, gathered } => {
                    let framed = &frame.as_ref().expect("posted once")[..*bytes];
                    let (mut pieces, mut start) = (Vec::new(), 0);
                    for Gathered { after_bytes, as_posted, .. } in &*gathered {
                        pieces.extend([&framed[start..*after_bytes], as_posted]);
                        start = *after_bytes;
                    }
                    pieces.push(&framed[start..]);
                    let segments = pieces.iter().filter(|piece| !piece.is_empty()).count();
                    assert!(segments <= SEND_SEGMENTS as usize, "a SEND has too many segments");
                    self.end.send(pieces.concat());
                    frame
                        .take_if(|_| is_inline(*bytes, gathered))
                        .into_iter()
                        .for_each(&mut released);
                }
            }
        }
        Ok(1)
    }

    fn poll(&mut self, mut retired: impl FnMut(Retired<Frame>, u64)) -> Result<usize, LinkError> {
        for completions in 0..POLL_BATCH {
            let Some(count) = self.next_completion(0).filter(|&count| count <= self.done()) else {
                let has_failed = self.end.own().is_broken();
                return if has_failed { Err(CableFault::Broken.into()) } else { Ok(completions) };
            };
            self.retired += count as u64;
            for (work, number, _) in self.requests.drain(..count).collect::<Vec<_>>() {
                let Work::Send { frame, gathered, .. } = work else {
                    retired(Retired::Transfer, number);
                    continue;
                };
                // An HCA may read them again at any time until the SEND completes.
                for Gathered { ring, range, as_posted, .. } in gathered {
                    assert!(self.read(ring.as_ref(), &range) == as_posted, "a payload was reused");
                }
                retired(Retired::Send(frame), number);
            }
        }
        Ok(POLL_BATCH)
    }
}

//! One end of a cable as the engine's [`Link`]. It uses the same parsers as the real transports.

use std::collections::VecDeque;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use parking_lot::Mutex;
use rds_proto::counters::Counters;
use rds_proto::memory::Span;
use rds_proto::wire::{
    FRAGMENT_BYTES, HEADER_BYTES, Header, PING_PORT, Reassembler, Unpacker, Violation, Widening,
    flag,
};
use rds_proto::{Host, Transport};
use rdsd_base::{
    ByteStream, Capabilities, FrameSink, Link, LinkError, Loan, Outbox, Part, StreamReader,
};
use rdsd_fakes::FakeHca;
use rdsd_store::{SessionKey, SessionSlot, WorkerId};

use crate::CableEnd;
use crate::cable::CableFault;
use crate::oracle::MessageId;

/// The most segments or SENDs that one call takes.
const RECEIVE_BATCH: usize = 8;
/// Segments of a stream are no longer than this, so that frames often arrive in pieces.
const SEGMENT_BYTES: usize = 9000;

/// Cuts what arrives at one end of a cable into frames.
#[derive(Default)]
pub(crate) struct Deframer {
    stream: StreamReader,
    fragments: Reassembler,
    widening: Widening,
}

impl Deframer {
    /// Gives `sink` a batch of frames, and says whether anything arrived.
    pub fn receive(&mut self, end: &CableEnd, sink: &mut dyn FrameSink) -> Result<bool, LinkError> {
        if end.transport() == Transport::Tcp {
            return self.stream.receive(&mut Stream(end), sink);
        }
        for count in 0..RECEIVE_BATCH {
            let Some(bytes) = end.receive(usize::MAX)? else { return Ok(count > 0) };
            // A SEND that is longer than one fragment can only have landed in a wide receive.
            let wide = bytes.len() > HEADER_BYTES + FRAGMENT_BYTES;
            let take = |header: &_, payload: &_| sink.frame(header, payload);
            let flow = self.fragments.unpack(&bytes, wide, &mut self.widening, take)?;
            assert!(flow.is_continue(), "a queue pair cannot leave a frame unread");
            self.widening.handle_send();
        }
        Ok(true)
    }
}

/// A cable's end as a TCP stream.
struct Stream<'a>(&'a CableEnd);

impl ByteStream for Stream<'_> {
    fn queued_bytes(&mut self) -> Result<usize, LinkError> {
        Ok(self.0.own().arrived_bytes)
    }

    fn read(&mut self, places: &[Span<'_>], spare: &mut [u8]) -> Result<usize, LinkError> {
        let room_bytes = spare.len() + places.iter().map(|place| place.len()).sum::<usize>();
        let mut bytes = self.0.receive(room_bytes)?.unwrap_or_default();
        while bytes.len() < room_bytes && self.queued_bytes()? > 0 {
            bytes.extend(self.0.receive(room_bytes - bytes.len())?.unwrap_or_default());
        }
        let mut rest = &bytes[..];
        for place in places {
            let part = rest.split_off(..place.len().min(rest.len())).unwrap_or_default();
            place.slice(0, part.len()).copy_from(part);
        }
        spare[..rest.len()].copy_from_slice(rest);
        Ok(bytes.len())
    }
}

/// Traces and taps the frames on their way to a sink.
struct Observed<'a> {
    link: (SessionKey, &'a CableEnd, &'a Tap),
    sink: &'a mut dyn FrameSink,
}

impl FrameSink for Observed<'_> {
    fn frame(&mut self, header: &Header, payload: &[u8]) -> Result<ControlFlow<()>, Violation> {
        let (key, end, tap) = self.link;
        trace_frame(end, key.local, key.remote, header);
        tap.record(header, payload);
        match std::mem::take(&mut end.own().transferred) {
            0 => {}
            count => self.sink.transferred(count),
        }
        self.sink.frame(header, payload)
    }

    fn place(
        &mut self,
        header: &Header,
        lengths: &[u32],
        read: &mut dyn FnMut(&mut [Span<'_>]) -> bool,
    ) -> Result<usize, Violation> {
        let (key, end, tap) = self.link;
        self.sink.place(header, lengths, &mut |places| {
            let (whole, mut start) = (places.to_vec(), Vec::new());
            let is_filled = read(places);
            for place in whole.into_iter().filter(|_| is_filled) {
                start.clear();
                place.view().slice(0, place.len().min(8)).append_to(&mut start);
                trace_frame(end, key.local, key.remote, header);
                tap.record(header, &start);
            }
            is_filled
        })
    }
}

/// Notes in the trace that a frame has reached `host` from `peer`.
pub(crate) fn trace_frame(end: &CableEnd, host: Host, peer: Host, header: &Header) {
    let Header { sequence, ack, length, source_port, destination_port, flags, .. } = header;
    end.clock().trace(format_args!(
        "{host}:{destination_port} gets a frame from {peer}:{source_port}: number {sequence}, \
         ack {ack}, flags {flags:#x}, {length} bytes, {:?}",
        header.extensions.first()
    ));
}

/// The numbers of the messages that a host has taken off its cables, and that the oracle has yet to
/// hear of.
#[derive(Clone, Default)]
pub(crate) struct Tap(Arc<Mutex<Vec<MessageId>>>);

impl Tap {
    pub fn take(&self) -> Vec<MessageId> {
        std::mem::take(&mut self.0.lock())
    }

    fn record(&self, header: &Header, payload: &[u8]) {
        let id = |payload: &[u8]| payload.first_chunk().copied().map(u64::from_le_bytes);
        if header.has(flag::PACKED) {
            self.0.lock().extend(Unpacker(payload).flatten().filter_map(|it| id(it.payload)));
        } else if header.destination_port != PING_PORT {
            self.0.lock().extend(id(payload));
        }
    }
}

/// A SEND whose payload is lent. An HCA may read it again at any time until it completes.
struct LentSend {
    /// How many SENDs came before it.
    number: u64,
    loan: Loan,
    range: Range<usize>,
    payload: Vec<u8>,
}

impl Drop for LentSend {
    fn drop(&mut self) {
        let mut now = Vec::new();
        self.loan.bytes(self.range.clone()).append_to(&mut now);
        assert!(now == self.payload || std::thread::panicking(), "a posted payload was reused");
    }
}

/// A link on a cable. Dropping it closes its end.
pub(crate) struct CableLink {
    key: SessionKey,
    end: CableEnd,
    hca: Arc<FakeHca>,
    tap: Tap,
    deframer: Deframer,
    /// On a queue pair, the header of the frame that is being cut into SENDs, and what is left of it.
    unfinished: Option<(Vec<u8>, usize)>,
    posted_sends: u64,
    lent_sends: VecDeque<LentSend>,
}

impl CableLink {
    pub fn new(key: SessionKey, end: CableEnd, hca: Arc<FakeHca>, tap: Tap) -> Self {
        end.own().hca = Some(hca.clone());
        let (deframer, unfinished, posted_sends, lent_sends) = Default::default();
        Self { key, end, hca, tap, deframer, unfinished, posted_sends, lent_sends }
    }

    fn send_fragment(&mut self, outbox: &mut Outbox) {
        let (header, left_bytes) = self.unfinished.take().unwrap_or_else(|| {
            let header = take(outbox, HEADER_BYTES);
            let decoded = Header::decode(header.first_chunk().expect("a header is never split"));
            (header, decoded.expect("the engine's header is sound").length as usize)
        });
        let lent = match outbox.parts().next() {
            Some(Part::Lent(loan, range)) if left_bytes > 0 => Some((loan.clone(), range.start)),
            _ => None,
        };
        let payload = take(outbox, left_bytes.min(FRAGMENT_BYTES));
        if let Some((loan, start)) = lent {
            assert!(loan.key().is_some(), "the HCA does not know the ring");
            let (number, range) = (self.posted_sends, start..start + payload.len());
            self.lent_sends.push_back(LentSend { number, loan, range, payload: payload.clone() });
        }
        self.posted_sends += 1;
        self.end.send([&header[..], &payload].concat());
        self.unfinished = Some((header, left_bytes - payload.len())).filter(|(_, left)| *left > 0);
    }
}

/// Removes and returns up to `most_bytes` from the start of `outbox`.
fn take(outbox: &mut Outbox, most_bytes: usize) -> Vec<u8> {
    let (mut bytes, length) = (Vec::new(), most_bytes.min(outbox.len()));
    for part in outbox.parts().map(|part| part.view()) {
        if bytes.len() == length {
            break;
        }
        part.slice(0, part.len().min(length - bytes.len())).append_to(&mut bytes);
    }
    outbox.consume(length);
    bytes
}

impl Link for CableLink {
    fn capabilities(&self) -> Capabilities {
        match self.end.transport() {
            Transport::Rdma => Capabilities::of_queue_pair(self.hca.clone()),
            _ => Capabilities::of_stream(),
        }
    }

    fn watch(&mut self, worker: WorkerId, session: SessionSlot) -> Result<(), LinkError> {
        self.end.own().watcher = Some((worker, session));
        Ok(())
    }

    fn unwatch(&mut self, _: WorkerId) {
        self.end.close();
    }

    fn receive(&mut self, sink: &mut dyn FrameSink, _: &Counters) -> Result<bool, LinkError> {
        self.deframer
            .receive(&self.end, &mut Observed { link: (self.key, &self.end, &self.tap), sink })
    }

    fn transmit(&mut self, outbox: &mut Outbox, _: &Counters) -> Result<bool, LinkError> {
        let completed_sends = self.end.other().total_arrivals;
        let completed = self.lent_sends.partition_point(|send| send.number < completed_sends);
        let mut moved = self.lent_sends.drain(..completed).count() > 0;
        while !outbox.is_empty() {
            if self.end.own().is_broken() {
                return Err(CableFault::Broken.into());
            }
            match (self.end.room_bytes(), self.end.transport()) {
                (0, _) => break,
                (_, Transport::Rdma) => match outbox.take_transfer() {
                    Some(request) => self.end.post(request),
                    None => self.send_fragment(outbox),
                },
                (room_bytes, _) => self.end.send(take(outbox, room_bytes.min(SEGMENT_BYTES))),
            }
            moved = true;
        }
        let blocks = outbox.parts().filter_map(|part| match part {
            Part::Logged(block, _) => Some(block.index()),
            Part::Staged(_) | Part::Lent(..) => None,
        });
        self.end.own().held_blocks = blocks.collect();
        self.end.own().awaits_room |= !self.lent_sends.is_empty();
        Ok(moved)
    }

    fn take_transferred(&mut self) -> usize {
        std::mem::take(&mut self.end.own().transferred)
    }

    fn progress_on_recalled_loan(&self) -> Option<u64> {
        self.lent_sends
            .iter()
            .find(|send| send.loan.is_recalled())
            .map(|_| self.lent_sends[0].number)
    }

    fn stop_transfers(&mut self) -> bool {
        self.lent_sends.clear();
        self.end.stop_transfers();
        self.end.own().refused
    }

    fn arm(&mut self, _backlogged: bool) -> Result<bool, LinkError> {
        // Arming takes time, and what arrives meanwhile raises no event.
        self.end.clock().advance(2);
        self.end.own().armed = true;
        Ok(self.end.transport() == Transport::Rdma)
    }

    fn shrink(&mut self) {
        self.deframer.stream.shrink();
        self.deframer.fragments.shrink();
    }

    fn half_close(&mut self) -> bool {
        self.end.half_close();
        true
    }
}

impl Drop for CableLink {
    fn drop(&mut self) {
        self.end.close();
    }
}

//! One end of a cable as the engine's [`Link`]. It uses the same parsers as the real transports.

use std::ops::ControlFlow;
use std::sync::Arc;

use parking_lot::Mutex;
use rds_proto::counters::Counters;
use rds_proto::wire::{
    FRAGMENT_BYTES, HEADER_BYTES, Header, PING_PORT, Reassembler, StreamBuffer, Unpacker,
    Violation, Widening, flag,
};
use rds_proto::{Host, Transport};
use rdsd_base::{Capabilities, FrameSink, Link, LinkError, Outbox, Part};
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
    stream: StreamBuffer,
    fragments: Reassembler,
    widening: Widening,
}

impl Deframer {
    /// Gives `sink` a batch of frames, and says whether anything arrived.
    pub fn receive(
        &mut self,
        end: &CableEnd,
        mut sink: impl FnMut(&Header, &[u8]) -> Result<ControlFlow<()>, Violation>,
    ) -> Result<bool, LinkError> {
        if self.stream.is_blocked() {
            return Ok(self.stream.deliver(sink)?);
        }
        for count in 0..RECEIVE_BATCH {
            let is_stream = end.transport() == Transport::Tcp;
            let most_bytes = if is_stream { self.stream.spare().len() } else { usize::MAX };
            let Some(bytes) = end.receive(most_bytes)? else { return Ok(count > 0) };
            if is_stream {
                self.stream.spare()[..bytes.len()].copy_from_slice(&bytes);
                self.stream.filled(bytes.len());
                self.stream.deliver(&mut sink)?;
                if self.stream.is_blocked() {
                    break;
                }
            } else {
                // A SEND that is longer than one fragment can only have landed in a wide receive.
                let wide = bytes.len() > HEADER_BYTES + FRAGMENT_BYTES;
                let flow = self.fragments.unpack(&bytes, wide, &mut self.widening, &mut sink)?;
                assert!(flow.is_continue(), "a queue pair cannot leave a frame unread");
                self.widening.handle_send();
            }
        }
        Ok(true)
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

/// A link on a cable. Dropping it closes its end.
pub(crate) struct CableLink {
    key: SessionKey,
    end: CableEnd,
    hca: Arc<FakeHca>,
    tap: Tap,
    deframer: Deframer,
    /// On a queue pair, the header of the frame that is being cut into SENDs, and what is left of it.
    unfinished: Option<(Vec<u8>, usize)>,
}

impl CableLink {
    pub fn new(key: SessionKey, end: CableEnd, hca: Arc<FakeHca>, tap: Tap) -> Self {
        end.own().hca = Some(hca.clone());
        Self { key, end, hca, tap, deframer: Deframer::default(), unfinished: None }
    }

    fn send_fragment(&mut self, outbox: &mut Outbox) {
        let (header, left_bytes) = self.unfinished.take().unwrap_or_else(|| {
            let header = take(outbox, HEADER_BYTES);
            let decoded = Header::decode(header.first_chunk().expect("a header is never split"));
            (header, decoded.expect("the engine's header is sound").length as usize)
        });
        let payload = take(outbox, left_bytes.min(FRAGMENT_BYTES));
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
        self.deframer.receive(&self.end, |header, payload| {
            trace_frame(&self.end, self.key.local, self.key.remote, header);
            self.tap.record(header, payload);
            match std::mem::take(&mut self.end.own().transferred) {
                0 => {}
                count => sink.transferred(count),
            }
            sink.frame(header, payload)
        })
    }

    fn transmit(&mut self, outbox: &mut Outbox, _: &Counters) -> Result<bool, LinkError> {
        let mut moved = false;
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
            Part::Staged(_) => None,
        });
        self.end.own().held_blocks = blocks.collect();
        Ok(moved)
    }

    fn take_transferred(&mut self) -> usize {
        std::mem::take(&mut self.end.own().transferred)
    }

    fn stop_transfers(&mut self) -> bool {
        self.end.stop_transfers();
        self.end.own().refused
    }

    fn arm(&mut self, _backlogged: bool) -> Result<(), LinkError> {
        // Arming takes time, and what arrives meanwhile raises no event.
        self.end.clock().advance(2);
        self.end.own().armed = true;
        Ok(())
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

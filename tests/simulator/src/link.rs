//! One end of a TCP cable as the engine's [`Link`], with the real transport's parser; and the watch
//! that is kept on the frames of every link.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use rds_proto::Host;
use rds_proto::counters::Counters;
use rds_proto::memory::Span;
use rds_proto::wire::{Header, PING_PORT, Unpacker, Violation, flag};
use rdsd_base::{ByteStream, Capabilities, FrameSink, Link, LinkError, Outbox, StreamReader, Task};
use rdsd_store::{SessionKey, WorkerId};

use crate::CableEnd;
use crate::cable::CableFault;
use crate::oracle::MessageId;

/// Segments of a stream are no longer than this, so that frames often arrive in pieces.
const SEGMENT_BYTES: usize = 9000;

/// A cable's end as a TCP stream.
pub(crate) struct Stream<'a>(pub &'a CableEnd);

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

/// A daemon's end of a cable, with what the oracle and the audits need to know of it.
pub(crate) struct Observer {
    pub key: SessionKey,
    pub end: CableEnd,
    pub tap: Tap,
}

impl Observer {
    /// Traces and taps the frames on their way to `sink`.
    pub fn around<'a>(&'a self, sink: &'a mut dyn FrameSink) -> impl FrameSink {
        Observed { observer: self, sink }
    }
}

struct Observed<'a> {
    observer: &'a Observer,
    sink: &'a mut dyn FrameSink,
}

impl FrameSink for Observed<'_> {
    fn frame(&mut self, header: &Header, payload: &[u8]) -> Result<ControlFlow<()>, Violation> {
        let Observer { key, end, tap } = self.observer;
        trace_frame(end, key.local, key.remote, header);
        tap.record(header, payload);
        self.sink.frame(header, payload)
    }

    fn transferred(&mut self, count: usize) {
        self.sink.transferred(count);
    }

    fn place(
        &mut self,
        header: &Header,
        lengths: &[u32],
        read: &mut dyn FnMut(&mut [Span<'_>]) -> bool,
    ) -> Result<usize, Violation> {
        let Observer { key, end, tap } = self.observer;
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

    pub fn record(&self, header: &Header, payload: &[u8]) {
        let id = |payload: &[u8]| payload.first_chunk().copied().map(u64::from_le_bytes);
        if header.has(flag::PACKED) {
            self.0.lock().extend(Unpacker(payload).flatten().filter_map(|it| id(it.payload)));
        } else if header.destination_port != PING_PORT {
            self.0.lock().extend(id(payload));
        }
    }
}

/// A stream. Dropping it closes its end of the cable.
pub(crate) struct TcpLink(pub Observer, pub StreamReader);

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

impl Link for TcpLink {
    fn capabilities(&self) -> Capabilities {
        Capabilities::of_stream()
    }

    fn watch(&mut self, worker: WorkerId, task: Task) -> Result<(), LinkError> {
        self.0.end.own().watcher = Some((worker, task));
        Ok(())
    }

    fn unwatch(&mut self, _: WorkerId) {
        self.0.end.close();
    }

    fn receive(
        &mut self,
        sink: &mut dyn FrameSink,
        _: &Counters,
        _: Instant,
    ) -> Result<bool, LinkError> {
        self.1.receive(&mut Stream(&self.0.end), &mut self.0.around(sink))
    }

    fn transmit(&mut self, outbox: &mut Outbox, _: &Counters) -> Result<bool, LinkError> {
        let (end, waiting_bytes) = (&self.0.end, outbox.len());
        while !outbox.is_empty() {
            if end.own().is_broken() {
                return Err(CableFault::Broken.into());
            }
            match end.room_bytes() {
                0 => break,
                room_bytes => end.send(take(outbox, room_bytes.min(SEGMENT_BYTES))),
            }
        }
        Ok(outbox.len() < waiting_bytes)
    }

    fn pending_bytes(&self) -> usize {
        self.1.pending_bytes()
    }

    fn arm(&mut self, _backlogged: bool) -> Result<bool, LinkError> {
        self.0.end.arm();
        Ok(false)
    }

    fn shrink(&mut self) -> bool {
        self.1.shrink();
        false
    }

    fn half_close(&mut self) -> bool {
        self.0.end.half_close();
        true
    }
}

impl Drop for TcpLink {
    fn drop(&mut self) {
        self.0.end.close();
    }
}

//! A TCP stream as a link: header, payload, header.

use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::os::fd::AsFd;

use mio::net::TcpStream;
use mio::{Interest, Registry, Token};
use rds_proto::counters::Counters;
use rds_proto::wire::{HEADER_BYTES, Header};
use rds_proto::{MAX_MESSAGE_BYTES, Transport};

use crate::link::{FrameSink, Link, LinkError};
use crate::outbox::Outbox;
use crate::sys;

const SMALLEST_BUFFER_BYTES: usize = 4 << 10;
/// The buffer grows to this while reads fill it, and further only for a frame that is longer.
const BUSY_BUFFER_BYTES: usize = 256 << 10;

pub(super) struct TcpLink {
    stream: TcpStream,
    /// Grows only as bytes arrive, never on a header's word.
    buffer: Vec<u8>,
    /// What has been read and not yet taken.
    start: usize,
    end: usize,
    last_read_filled: bool,
    /// The sink has refused the frame at `start`.
    refused: bool,
}

impl TcpLink {
    pub(super) fn new(stream: TcpStream) -> Self {
        Self {
            stream,
            buffer: Vec::new(),
            start: 0,
            end: 0,
            last_read_filled: false,
            refused: false,
        }
    }

    /// Hands over the whole frames in the buffer, and says whether the sink took any.
    fn deliver(&mut self, sink: &mut dyn FrameSink) -> Result<bool, LinkError> {
        let start = self.start;
        while let Some((header, rest)) = self.buffer[self.start..self.end].split_first_chunk() {
            let header = Header::decode(header)?;
            let Some(payload) = rest.get(..header.length as usize) else { break };
            self.refused = sink.frame(&header, payload)?.is_break();
            if self.refused {
                break;
            }
            self.start += HEADER_BYTES + payload.len();
        }
        Ok(self.start != start)
    }

    fn make_room(&mut self) {
        let (held, size) = (self.end - self.start, self.buffer.len());
        // Moving a partial frame costs a copy, so it waits until the rest of the buffer is short.
        if self.start > 0 && (held == 0 || size - self.end <= size / 2) {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, held);
        }
        if self.end == size || self.last_read_filled && size < BUSY_BUFFER_BYTES {
            let longest_frame = HEADER_BYTES + MAX_MESSAGE_BYTES;
            self.buffer.resize((2 * size).clamp(SMALLEST_BUFFER_BYTES, longest_frame), 0);
            self.last_read_filled = false;
        }
    }
}

fn is_passing(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

impl Link for TcpLink {
    fn transport(&self) -> Transport {
        Transport::Tcp
    }

    fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        registry.register(&mut self.stream, token, Interest::READABLE | Interest::WRITABLE)
    }

    fn deregister(&mut self, registry: &Registry) {
        let _ = registry.deregister(&mut self.stream);
    }

    fn receive(&mut self, sink: &mut dyn FrameSink, _: &Counters) -> Result<bool, LinkError> {
        if self.refused {
            return self.deliver(sink);
        }
        self.make_room();
        match self.stream.read(&mut self.buffer[self.end..]) {
            Ok(0) => Err(LinkError::lost("the peer closed the connection")),
            Ok(bytes) => {
                self.end += bytes;
                self.last_read_filled = self.end == self.buffer.len();
                self.deliver(sink).map(|_| true)
            }
            Err(error) if is_passing(&error) => Ok(false),
            Err(error) => Err(LinkError::lost(error)),
        }
    }

    fn transmit(&mut self, outbox: &mut Outbox, _: &Counters) -> Result<bool, LinkError> {
        if outbox.is_empty() {
            return Ok(false);
        }
        match sys::send_gathered(self.stream.as_fd(), outbox.parts().map(|part| part.view())) {
            Ok(bytes) => {
                outbox.consume(bytes);
                Ok(true)
            }
            Err(error) if is_passing(&error) => Ok(false),
            Err(error) => Err(LinkError::lost(error)),
        }
    }

    fn arm(&mut self, _backlogged: bool) -> Result<(), LinkError> {
        // The registration is edge-triggered, and so always armed.
        Ok(())
    }

    fn shrink(&mut self) {
        self.buffer = self.buffer[self.start..self.end].to_vec();
        (self.start, self.end) = (0, self.buffer.len());
    }

    fn half_close(&mut self) -> bool {
        self.stream.shutdown(Shutdown::Write).is_ok()
    }
}

//! Many checked streams into one socket.

use std::collections::HashMap;
use std::net::SocketAddr;

use super::{LARGEST_BYTES, Stream};
use crate::Endpoint;

/// A socket that checks the bytes and the order of each sender's stream, however they interleave.
#[derive(Debug)]
pub struct Inbox {
    /// The socket.
    pub socket: Endpoint,
    /// Each stream, and how many of its messages have come.
    streams: HashMap<SocketAddr, (Stream, u64)>,
    buffer: Vec<u8>,
}

impl Inbox {
    /// Expects those streams, each from its first message.
    pub fn new(socket: Endpoint, streams: impl IntoIterator<Item = Stream>) -> Self {
        let streams = streams.into_iter().map(|stream| (stream.source(), (stream, 0))).collect();
        Self { socket, streams, buffer: vec![0; LARGEST_BYTES + 1] }
    }

    /// Receives and checks `count` messages.
    #[track_caller]
    pub fn receive(&mut self, count: u64) {
        for _ in 0..count {
            let (length, source) = self.socket.recv_from(&mut self.buffer).expect("receiving");
            let (stream, next) = self.streams.get_mut(&source).expect("a known sender");
            stream.check(*next, &self.buffer[..length]);
            *next += 1;
        }
    }

    /// How many messages each stream has brought, in no order.
    pub fn counts(&self) -> impl Iterator<Item = u64> {
        self.streams.values().map(|(_, count)| *count)
    }
}

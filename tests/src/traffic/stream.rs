//! One checked stream that a test sends and receives by hand.

use std::net::SocketAddr;
use std::ops::Range;

use super::{LARGEST_BYTES, Script, Sizes};
use crate::{Endpoint, seed};

/// The messages from one socket to another.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    script: Script,
    from: SocketAddr,
    to: SocketAddr,
}

impl Stream {
    /// The stream between those addresses.
    pub fn new(sizes: Sizes, from: impl Into<SocketAddr>, to: impl Into<SocketAddr>) -> Self {
        let (from, to) = (from.into(), to.into());
        Self { script: Script::new(seed(), sizes, from, to), from, to }
    }

    /// The sender's address.
    pub fn source(&self) -> SocketAddr {
        self.from
    }

    /// Sends those messages.
    #[track_caller]
    pub fn send(&self, socket: &Endpoint, indices: Range<u64>) {
        let mut message = Vec::new();
        for index in indices {
            self.script.write(index, &mut message);
            socket.send_to(&message, self.to).expect("sending");
        }
    }

    /// Sends from message `first` until a send fails. Gives that message's index and the error.
    pub fn send_until_refused(&self, socket: &Endpoint, first: u64) -> (u64, std::io::Error) {
        let mut message = Vec::new();
        let refusal = |index| {
            self.script.write(index, &mut message);
            socket.send_to(&message, self.to).err().map(|error| (index, error))
        };
        (first..first + 50_000_000).find_map(refusal).expect("no send was refused")
    }

    /// Receives and checks those messages.
    #[track_caller]
    pub fn receive(&self, socket: &Endpoint, indices: Range<u64>) {
        let mut buffer = vec![0; LARGEST_BYTES + 1];
        for index in indices {
            let (length, source) = socket.recv_from(&mut buffer).expect("receiving");
            assert_eq!(source, self.from);
            self.check(index, &buffer[..length]);
        }
    }

    /// Checks that `message` is the one with that index.
    #[track_caller]
    pub fn check(&self, index: u64, message: &[u8]) {
        self.script.check(index, message).expect("the right message");
    }
}

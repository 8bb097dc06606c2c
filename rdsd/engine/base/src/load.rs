//! Amounts of messages.

use std::iter::Sum;
use std::ops::{AddAssign, SubAssign};

/// What a message takes in a log or a ring, apart from its payload.
const RECORD_OVERHEAD_BYTES: u64 = 32;

/// An amount of messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    /// How many there are.
    pub messages: u64,
    /// The length of their payloads.
    pub bytes: u64,
}

impl Load {
    /// One message.
    #[inline]
    pub fn of(payload_bytes: usize) -> Self {
        Self { messages: 1, bytes: payload_bytes as u64 }
    }

    /// The memory that the messages take. Empty ones take some too.
    #[inline]
    pub fn real_bytes(self) -> u64 {
        self.bytes + self.messages * RECORD_OVERHEAD_BYTES
    }
}

impl From<(u64, u64)> for Load {
    #[inline]
    fn from((messages, bytes): (u64, u64)) -> Self {
        Self { messages, bytes }
    }
}

impl AddAssign for Load {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.messages += other.messages;
        self.bytes += other.bytes;
    }
}

impl SubAssign for Load {
    #[inline]
    fn sub_assign(&mut self, other: Self) {
        self.messages -= other.messages;
        self.bytes -= other.bytes;
    }
}

impl Sum for Load {
    fn sum<I: Iterator<Item = Self>>(loads: I) -> Self {
        let mut sum = Self::default();
        loads.for_each(|load| sum += load);
        sum
    }
}

/// What a socket has in sessions, and is still to be acknowledged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outstanding {
    /// What fills its send buffer. A message that has been parked no longer does.
    pub buffered: Load,
    /// How many messages there are, parked ones included.
    pub messages: u64,
}

impl From<Load> for Outstanding {
    #[inline]
    fn from(buffered: Load) -> Self {
        Self { buffered, messages: buffered.messages }
    }
}

impl AddAssign for Outstanding {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.buffered += other.buffered;
        self.messages += other.messages;
    }
}

impl SubAssign for Outstanding {
    #[inline]
    fn sub_assign(&mut self, other: Self) {
        self.buffered -= other.buffered;
        self.messages -= other.messages;
    }
}

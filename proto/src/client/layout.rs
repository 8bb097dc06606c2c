//! The layout of a socket's mapping: a [`Header`], the send ring, the receive ring.
//!
//! Words are grouped in cache lines by who writes them and how often. The daemon trusts none of
//! them, its own included: it keeps its cursors elsewhere and only publishes copies here.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::{
    Binding, Doorbell, Granules, Interest, Mailbox, RING_BYTES, ReceiveTail, Refusal, Ring,
    SendTail, Tally, Tickets, TrimGate, WakeWord,
};
use crate::Host;

/// The first word of a mapping: "rdsdmap" and the layout's version.
pub const MAPPING_MAGIC: u64 = u64::from_le_bytes(*b"rdsdmap\x01");
/// Where the send ring starts. A multiple of every page size.
pub const SEND_RING_OFFSET: usize = 64 << 10;
/// Where the receive ring starts.
pub const RECEIVE_RING_OFFSET: usize = SEND_RING_OFFSET + RING_BYTES;
/// The size of the mapping. The arena follows it in the memfd.
pub const MAPPING_BYTES: usize = RECEIVE_RING_OFFSET + RING_BYTES;

/// Linux's default buffer size. `getsockopt` reports twice this, 212,992.
pub const DEFAULT_BUFFER_BYTES: u32 = 106_496;
/// The largest buffer size that may be asked for.
pub const MAX_BUFFER_BYTES: u32 = 4 << 20;

/// Bits of [`Options::flags`] that the daemon reads. The high 16 are the library's own.
pub mod option {
    /// Stamp each message with its time of arrival.
    pub const TIMESTAMPS: u32 = 1 << 0;
    /// The descriptor is in an edge-triggered epoll set: send a token for each batch.
    pub const EDGE_TRIGGERED: u32 = 1 << 1;
}

/// Written by the daemon, seldom.
#[derive(Debug)]
#[repr(C, align(64))]
pub struct Identity {
    /// [`MAPPING_MAGIC`].
    pub magic: AtomicU64,
    binding: [AtomicU64; 4],
    stalled_because: AtomicU32,
    closed_because: AtomicU32,
}

impl Identity {
    /// The socket's address, once it has one. It never changes after that.
    #[inline]
    pub fn binding(&self) -> Option<Binding> {
        Binding::from_words(self.binding.each_ref().map(|word| word.load(Acquire)))
    }

    /// Daemon: publishes the socket's address.
    pub fn set_binding(&self, binding: Binding) {
        let words = self.binding.iter().zip(binding.to_words());
        words.rev().for_each(|(word, value)| word.store(value, Release));
    }

    /// The limit that has kept the daemon from draining the send ring for a while, if any. New
    /// sends fail with it. Those already accepted stay queued.
    #[inline]
    pub fn stall(&self) -> Result<(), Refusal> {
        Refusal::decode(self.stalled_because.load(Relaxed) as u16)
    }

    /// Daemon: sets or clears [`Identity::stall`].
    pub fn set_stall(&self, stall: Result<(), Refusal>) {
        self.stalled_because.store(Refusal::encode(stall).into(), Relaxed);
    }

    /// Why the daemon hung up, if it did so on purpose.
    pub fn closure(&self) -> Result<(), Refusal> {
        Refusal::decode(self.closed_because.load(Acquire) as u16)
    }

    /// Daemon: sets [`Identity::closure`].
    pub fn set_closure(&self, reason: Refusal) {
        self.closed_because.store(Refusal::encode(Err(reason)).into(), Release);
    }
}

/// Written by the client, seldom. After changing a buffer size it sends
/// [`Request::Sync`](super::Request::Sync).
#[derive(Debug)]
#[repr(C, align(64))]
pub struct Options {
    /// A send is accepted while fewer payload bytes than this are unacknowledged.
    pub send_buffer_bytes: AtomicU32,
    /// The port is congested once more payload bytes than this are unread.
    pub receive_buffer_bytes: AtomicU32,
    /// See [`option`].
    pub flags: AtomicU32,
    /// Where `connect` pointed the socket; the daemon only shows it in status. The port, with bit
    /// 16 set if connected.
    pub peer_port: AtomicU32,
    /// That peer, in the form of [`Host::to_words`].
    pub peer_host: [AtomicU64; 3],
    /// Counts sends refused with `ENOBUFS`, for status.
    pub enobufs: AtomicU64,
    /// Counts sends refused with `EAGAIN`, for status.
    pub ewouldblock: AtomicU64,
}

impl Options {
    /// Where `connect` pointed the socket.
    #[inline]
    pub fn peer(&self) -> Option<(Host, u16)> {
        let port = self.peer_port.load(Acquire);
        let host = Host::from_words(self.peer_host.each_ref().map(|word| word.load(Relaxed)));
        (port >> 16 != 0).then_some((host, port as u16))
    }
}

/// Written by a sender with each message, under the send lock.
#[derive(Debug)]
#[repr(C, align(64))]
pub struct Sending {
    /// The end of the send ring.
    pub tail: SendTail,
    /// Payload bytes ever sent, at the tail's position.
    pub sent_bytes: Tally,
    /// Entered before writing to the ring.
    pub gate: TrimGate,
    /// The furthest position that a flush has waited for. Raised without the lock.
    pub flushing: AtomicU64,
}

/// Written by the daemon as it takes messages and as peers acknowledge them.
#[derive(Debug)]
#[repr(C, align(64))]
pub struct Drained {
    /// The send ring's read position.
    pub read: AtomicU64,
    /// Payload bytes ever acknowledged or cancelled. The send buffer holds
    /// [`Sending::sent_bytes`] less this. Load it before looking at the board.
    pub credited_bytes: AtomicU64,
    /// Everything before this position of the send ring is acknowledged or cancelled.
    pub settled: AtomicU64,
}

/// Written by the daemon with each batch that it delivers.
#[derive(Debug)]
#[repr(C, align(64))]
pub struct Delivered {
    /// The end of the receive ring.
    pub tail: ReceiveTail,
    /// The reader rings the doorbell once [`Receiving::read`] is at least this: more is waiting
    /// outside the ring.
    pub call_at_position: AtomicU64,
    /// The reader rings the doorbell once [`Receiving::read_bytes`] is at least this: the port can
    /// stop being congested.
    pub call_at_bytes: AtomicU64,
}

/// Written by a reader with each message, under the receive lock.
///
/// After storing `read` and a `SeqCst` fence, and whenever it finds the ring empty, the reader
/// tests the two thresholds of [`Delivered`].
#[derive(Debug)]
#[repr(C, align(64))]
pub struct Receiving {
    /// The receive ring's read position.
    pub read: AtomicU64,
    /// Payload bytes ever read, at that position.
    pub read_bytes: Tally,
}

/// Written by both sides around sleeps.
#[derive(Debug)]
#[repr(C, align(64))]
pub struct Signals {
    /// Whether the daemon must be woken.
    pub doorbell: Doorbell,
    /// Readers sleep here.
    pub readable: WakeWord,
    /// Senders sleep here, for room, for an end to congestion and for a flush.
    pub writable: WakeWord,
    /// The mailbox's user sleeps here.
    pub control: WakeWord,
    /// Set by a client before it sends a plug, and cleared by the daemon when it removes the last.
    pub plugged: AtomicU32,
    /// Set by the client once it has the mapping, before it takes the answer off the connection. A
    /// recovered daemon that finds neither the answer queued nor this set knows that it never went.
    pub attached: AtomicU32,
    /// One more than the CPU on which a call last waited, or 0. It is only a hint.
    pub waiter_cpu: AtomicU32,
}

/// Room for a process-shared `pthread_mutex_t`. The daemon never touches it.
#[derive(Debug)]
#[repr(C, align(64))]
pub struct LockRoom(pub [AtomicU64; 8]);

/// The start of a mapping. New fields take spare room or go at the end, and start as zero.
#[derive(Debug)]
#[repr(C)]
#[allow(missing_docs, reason = "the types say it")]
pub struct Header {
    pub identity: Identity,
    pub options: Options,
    pub sending: Sending,
    pub drained: Drained,
    pub delivered: Delivered,
    pub receiving: Receiving,
    pub signals: Signals,
    pub send_lock: LockRoom,
    pub receive_lock: LockRoom,
    pub control_lock: LockRoom,
    pub mailbox: Mailbox,
    pub interest: Interest,
    /// The library's own state that a fork must share, such as time-outs.
    pub library: [AtomicU64; 64],
    pub tickets: Tickets,
    /// The library's memory of hosts that [`Request::Route`](super::Request::Route) has cleared.
    pub routes: [AtomicU32; 4096],
    pub granules: Granules,
}

const _: () = assert!(size_of::<Header>() <= SEND_RING_OFFSET);

/// A socket's mapping, seen as its parts.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Mapping<'a> {
    pub header: &'a Header,
    pub send_ring: Ring<'a>,
    pub receive_ring: Ring<'a>,
}

#[cfg(not(loom))]
impl<'a> Mapping<'a> {
    /// Panics if `bytes` is shorter than [`MAPPING_BYTES`] or not aligned to 64 bytes.
    #[inline]
    pub fn new(bytes: crate::memory::Span<'a>) -> Self {
        Self {
            header: bytes.overlay(0),
            send_ring: Ring::new(bytes.slice(SEND_RING_OFFSET, RING_BYTES)),
            receive_ring: Ring::new(bytes.slice(RECEIVE_RING_OFFSET, RING_BYTES)),
        }
    }

    /// Daemon: prepares a new mapping, which is all zeros. The client prepares the locks.
    pub fn initialise(self) {
        let header = self.header;
        header.options.send_buffer_bytes.store(DEFAULT_BUFFER_BYTES, Relaxed);
        header.options.receive_buffer_bytes.store(DEFAULT_BUFFER_BYTES, Relaxed);
        header.delivered.call_at_position.store(u64::MAX, Relaxed);
        header.delivered.call_at_bytes.store(u64::MAX, Relaxed);
        header.delivered.tail.park(0);
        header.signals.doorbell.sleep();
        header.identity.magic.store(MAPPING_MAGIC, Release);
    }
}

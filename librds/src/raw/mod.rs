//! The core that [`Socket`](crate::Socket), the C library and the preload library share. It is not
//! a stable interface.
//!
//! A socket is a descriptor and an [`Endpoint`], its mapping. Duplicates of a descriptor share one
//! endpoint, so each call brings its own descriptor in a [`Handle`]. All state is in the mapping,
//! where forked processes share it. Sending and receiving allocate nothing and take no lock that is
//! private to a process, unless remote memory is in use.

mod attach;
mod closing;
mod control;
mod options;
mod readiness;
mod receive;
mod remote;
mod routes;
mod send;
mod wait;

use std::any::Any;
use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub(crate) use attach::open;
pub use attach::{attach, is_rds_descriptor, reattach};
pub(crate) use closing::Closing;
pub use rds_proto::Host;
pub use rds_proto::client::Binding;
use rds_proto::client::{Board, Header, MAPPING_BYTES, Mapping};
pub use receive::{Arrival, Envelope, Loan, ReceiveFlags};
pub use remote::{Offered, Submission};
pub use send::Reservation;

pub use crate::sys::Plot;
use crate::sys::{Arena, Lock, Locked, SharedMemory};
use crate::{Error, Result};

/// A host and a port.
pub type Address = (Host, u16);

/// Whether a call may block.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Mode {
    /// As the descriptor's `O_NONBLOCK` says, which is read only when it matters.
    #[default]
    Descriptor,
    /// The same, but for no longer than `micros`.
    DescriptorFor { micros: u32 },
    /// It may not, as with `MSG_DONTWAIT`.
    DontWait,
    /// It may, until the socket's time-out.
    Wait,
    /// It may, for `micros` whatever the socket's time-out.
    WaitFor { micros: u32 },
}

/// The library's bits of [`Options::flags`](rds_proto::client::Options::flags).
mod flag {
    pub use rds_proto::client::option::{CONGESTION_MONITOR, WATCHED};
    pub const HUNG_UP: u32 = 1 << 18;
    /// A copy of `O_NONBLOCK`, true for as long as only [`Socket`](crate::Socket) has the descriptor.
    pub const NONBLOCKING: u32 = 1 << 19;
}

/// Indices into [`Header::library`]. Two versions of the library may share a socket across `exec`,
/// so these never change.
#[derive(Clone, Copy)]
enum Word {
    ReadTimeoutNanos = 0,
    WriteTimeoutNanos = 1,
    Tos = 2,
    RequestedTransport = 3,
    /// Odd while `connect` is writing the peer.
    PeerSerial = 4,
    /// When a sender last looked for a hang-up.
    ProbedAtMillis = 5,
    /// Which destination the next nudge is about.
    RefusedDestination = 6,
    // Word 16 belongs to `rds_proto::client::Reader`.
}

const FIRST_SPARE_WORD: usize = 32;

/// One of the two rings.
#[derive(Clone, Copy)]
enum Side {
    Send = 0,
    Receive = 1,
}

/// A socket's mapping, and the board of its daemon.
#[derive(Debug)]
pub struct Endpoint {
    memory: SharedMemory<MAPPING_BYTES>,
    board: Arc<BoardMemory>,
    /// Of the process that mapped it.
    generation: u32,
    arena: OnceLock<Arc<Arena>>,
    companion: OnceLock<Box<dyn Any + Send + Sync>>,
}

type BoardMemory = SharedMemory<{ size_of::<Board>() }>;

impl Endpoint {
    /// Joins the mapping to one of the socket's descriptors.
    #[inline]
    pub fn on<'a>(&'a self, fd: BorrowedFd<'a>) -> Handle<'a> {
        static NEVER: Closing = Closing::new();
        self.on_closable(fd, &NEVER)
    }

    /// The same for a descriptor that another thread may close during the call.
    #[inline]
    pub(crate) fn on_closable<'a>(
        &'a self,
        fd: BorrowedFd<'a>,
        closing: &'a Closing,
    ) -> Handle<'a> {
        Handle { endpoint: self, closing, number: fd, has_callbacks: false }
    }

    /// Words that start as zero and that forks share, for options that only the C layer has.
    pub fn spare_words(&self) -> &[AtomicU64] {
        &self.header().library[FIRST_SPARE_WORD..]
    }

    /// Has every blocked call on the socket, in any process, look at its condition again.
    pub fn wake_sleepers(&self) {
        let signals = &self.header().signals;
        [&signals.readable, &signals.writable, &signals.control].into_iter().for_each(wait::wake);
    }

    #[inline]
    fn mapping(&self) -> Mapping<'_> {
        Mapping::new(self.memory.span())
    }

    #[inline]
    fn header(&self) -> &Header {
        self.memory.span().overlay(0)
    }

    #[inline]
    fn board(&self) -> &Board {
        self.board.span().overlay(0)
    }

    #[inline]
    fn word(&self, word: Word) -> &AtomicU64 {
        &self.header().library[word as usize]
    }

    #[inline]
    fn has(&self, flag: u32) -> bool {
        self.header().options.has(flag)
    }

    fn set(&self, flag: u32, on: bool) {
        let flags = &self.header().options.flags;
        if self.has(flag) != on {
            if on {
                flags.fetch_or(flag, Relaxed)
            } else {
                flags.fetch_and(!flag, Relaxed)
            };
        }
    }

    #[inline]
    fn lock_of(&self, side: Side) -> Lock<'_> {
        Lock(match side {
            Side::Send => &self.header().send_lock,
            Side::Receive => &self.header().receive_lock,
        })
    }

    #[inline]
    fn lock(&self, side: Side) -> Result<Locked<'_>> {
        self.lock_of(side).take(|| self.memory.has_leaked(side as usize))
    }

    fn lock_within(&self, side: Side, patience: Duration) -> Result<Option<Locked<'_>>> {
        self.lock_of(side).take_within(patience, || self.memory.has_leaked(side as usize))
    }

    /// Records that the daemon has hung up, and gives the error for it.
    #[cold]
    fn hung_up(&self) -> Error {
        self.set(flag::HUNG_UP, true);
        self.header().identity.closure().err().map_or(Error::HUNG_UP, Error::closed)
    }
}

/// An [`Endpoint`] with one of its descriptors.
#[derive(Clone, Copy, Debug)]
pub struct Handle<'a> {
    endpoint: &'a Endpoint,
    closing: &'a Closing,
    /// Used only through [`Handle::fd`].
    number: BorrowedFd<'a>,
    has_callbacks: bool,
}

impl<'a> Handle<'a> {
    /// For a call whose closure runs the application's code, which must have its own signal mask.
    #[inline]
    pub fn with_callbacks(self) -> Self {
        Self { has_callbacks: true, ..self }
    }

    /// The descriptor, for one system call.
    fn fd(self) -> Result<BorrowedFd<'a>> {
        if self.closing.is_number_withdrawn() { Err(Error::CLOSED) } else { Ok(self.number) }
    }
}

impl Deref for Handle<'_> {
    type Target = Endpoint;

    #[inline]
    fn deref(&self) -> &Endpoint {
        self.endpoint
    }
}

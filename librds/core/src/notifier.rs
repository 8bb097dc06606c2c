//! A socket's descriptor, which is its connection to the daemon.
//!
//! No payload crosses it. It carries the bells that wake the daemon, and the plugs and tokens that
//! make `poll` tell the truth about the rings.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use rds_proto::client::{BELL_BYTES, PLUG_BYTES, Queued, Reader, Token, TokenQueue, option};

use crate::closing::Closing;
use crate::endpoint::{Endpoint, Side, Word, flag};
use crate::error::{self, Error, Result};
use crate::sys;

static PLUG: [u8; PLUG_BYTES] = [0; PLUG_BYTES];
/// How often a sender that never has to wait looks for a hang-up.
const PROBE_PERIOD_MILLIS: u64 = 50;
/// How long [`Notifier::watch`] waits for the receive lock. Whoever holds it for longer is reading
/// a message in place, and will park the ring afterwards.
const WATCH_LOCK_TIMEOUT: Duration = Duration::from_millis(10);

/// The part of a socket that uses its descriptor. It wakes the daemon, keeps what `poll` reports
/// true, and notices when the daemon hangs up.
#[derive(Clone, Copy, Debug)]
pub struct Notifier<'a> {
    endpoint: &'a Endpoint,
    closing: &'a Closing,
    /// Used only through [`Notifier::fd`], because another thread may be closing it.
    number: BorrowedFd<'a>,
}

impl TokenQueue for Notifier<'_> {
    type Error = Error;

    fn peek(self) -> Result<Queued> {
        let mut packet = [0; Token::BYTES];
        match sys::receive(self.fd()?, &mut packet, true) {
            Ok(0) => Ok(Queued::HangUp),
            Ok(_) => Ok(Queued::Token(Token::decode(packet))),
            Err(error) if error.errno() == libc::EAGAIN => Ok(Queued::Nothing),
            Err(error) if error.errno() == libc::ECONNRESET => Ok(Queued::HangUp),
            Err(error) => Err(error),
        }
    }

    fn take(self) -> Result<Option<Token>> {
        let mut packet = [0; Token::BYTES];
        match sys::receive(self.fd()?, &mut packet, false) {
            Ok(Token::BYTES) => Ok(Some(Token::decode(packet))),
            Err(error) if ![libc::EAGAIN, libc::ECONNRESET].contains(&error.errno()) => Err(error),
            _ => Ok(None),
        }
    }

    fn count(self) -> Result<usize> {
        Ok(sys::unread_bytes(self.fd()?)? / Token::BYTES)
    }
}

impl<'a> Notifier<'a> {
    #[inline]
    pub(crate) fn new(endpoint: &'a Endpoint, fd: BorrowedFd<'a>, closing: &'a Closing) -> Self {
        Self { endpoint, closing, number: fd }
    }

    #[inline]
    pub(crate) fn endpoint(self) -> &'a Endpoint {
        self.endpoint
    }

    /// The descriptor, for one system call.
    pub(crate) fn fd(self) -> Result<BorrowedFd<'a>> {
        if self.closing.is_number_withdrawn() { Err(error::CLOSED) } else { Ok(self.number) }
    }

    /// Fails if another thread has begun to close the descriptor.
    pub(crate) fn check_not_closing(self) -> Result<()> {
        if self.closing.has_begun() { Err(error::CLOSED) } else { Ok(()) }
    }

    /// Sets the descriptor's `O_NONBLOCK`.
    pub fn set_nonblocking(self, nonblocking: bool) -> Result<()> {
        sys::set_nonblocking(self.fd()?, nonblocking)?;
        self.endpoint.set(flag::NONBLOCKING, nonblocking);
        if nonblocking {
            self.endpoint.set(flag::SEEN_NONBLOCKING, true);
        }
        Ok(())
    }

    /// The descriptor's `O_NONBLOCK`, without a system call. Only a caller that gives the
    /// descriptor to nobody before [`Notifier::watch`] may rely on it. After that it is `None`.
    #[inline]
    pub fn known_nonblocking(self) -> Option<bool> {
        (!self.endpoint.has(option::WATCHED)).then(|| self.endpoint.has(flag::NONBLOCKING))
    }

    /// Asks the kernel for the descriptor's `O_NONBLOCK`.
    pub(crate) fn is_nonblocking(self) -> Result<bool> {
        let is_nonblocking = sys::is_nonblocking(self.fd()?)?;
        if is_nonblocking {
            self.endpoint.set(flag::SEEN_NONBLOCKING, true);
        }
        Ok(is_nonblocking)
    }

    /// Makes the descriptor's readiness true, and keeps it so from now on. Call it before the
    /// descriptor goes to `poll`, `select` or `epoll_ctl`. It makes no system call if all is well.
    pub fn watch(self) {
        // Any failure here is a hang-up or a bad descriptor, which the poll itself reports.
        if self.endpoint.header().watch()
            && let Ok(Some(locked)) = self.endpoint.lock_within(Side::Receive, WATCH_LOCK_TIMEOUT)
        {
            let _ = Reader::new(self.endpoint.mapping(), self).park_if_empty();
            drop(locked);
            self.end_readers_refusal();
        }
        let _ = self.plug_if_full();
    }

    /// Like [`Notifier::watch`], for `EPOLLET`: each arrival makes an event, even if others are
    /// unread.
    pub fn watch_edges(self) {
        self.endpoint.set(option::EDGE_TRIGGERED, true);
        self.watch();
    }

    /// Wakes the daemon if it is not polling this socket.
    #[inline(always)]
    pub(crate) fn ring_doorbell(self) -> Result<()> {
        let mut failure = None;
        let ring = || self.send_bell().map_err(|error| failure = Some(error)) == Ok(true);
        self.endpoint.header().signals.doorbell.ring(ring);
        failure.map_or(Ok(()), Err)
    }

    #[cold]
    fn send_bell(self) -> Result<bool> {
        let is_plugged = self.endpoint.header().signals.plugged.load(Relaxed) != 0;
        self.send_packet(if is_plugged { PLUG_BYTES } else { BELL_BYTES })
    }

    /// After the receive lock is released: has the daemon make an event for any reader that gave up
    /// on it. An edge-triggered one would otherwise never look again.
    #[inline(always)]
    pub(crate) fn end_readers_refusal(self) {
        if self.endpoint.header().receive_lock.end_refusal() {
            let _ = self.send_bell();
        }
    }

    /// After a packet that made the daemon remove a plug which may still be needed.
    pub(crate) fn restore_plug(self) {
        if self.endpoint.header().signals.plugged.load(Relaxed) != 0 {
            let _ = self.plug_for_certain();
        }
    }

    /// Clears `POLLOUT` if the descriptor is watched and the send buffer is full.
    #[inline(always)]
    pub(crate) fn plug_if_full(self) -> Result<()> {
        if self.endpoint.header().needs_plug() { self.plug() } else { Ok(()) }
    }

    /// Clears `POLLOUT` before a send gives `EAGAIN`, so that an edge-triggered poller gets an
    /// event when there is room again.
    ///
    /// It asks the kernel instead of reading `plugged`. That word stays set for a moment after the
    /// daemon has removed the last plug, and the removal is just what wakes a polling sender.
    pub(crate) fn plug_for_certain(self) -> Result<()> {
        if self.connection_events(libc::POLLOUT)? & libc::POLLOUT != 0 {
            self.plug()?;
        }
        Ok(())
    }

    #[cold]
    fn plug(self) -> Result<()> {
        self.endpoint.header().signals.plugged.store(1, SeqCst);
        self.send_packet(PLUG_BYTES).map(drop)
    }

    /// Says whether the packet was sent. If not, the connection is full of earlier ones, which will
    /// wake the daemon just as well.
    #[cold]
    fn send_packet(self, bytes: usize) -> Result<bool> {
        match sys::send(self.fd()?, &PLUG[..bytes]) {
            Ok(()) => Ok(true),
            Err(error) => match error.errno() {
                libc::EPIPE | libc::ECONNRESET | libc::ENOTCONN => Err(self.hung_up()),
                libc::EBADF | libc::ENOTSOCK => Err(error),
                _ => Ok(false),
            },
        }
    }

    fn connection_events(self, events: i16) -> Result<i16> {
        let found = sys::poll(self.fd()?, events | libc::POLLRDHUP, Duration::ZERO)?;
        if found & (libc::POLLHUP | libc::POLLRDHUP) == 0 { Ok(found) } else { Err(self.hung_up()) }
    }

    /// Records that the daemon has hung up, and gives the error for it.
    #[cold]
    fn hung_up(self) -> Error {
        self.endpoint.set(flag::HUNG_UP, true);
        self.endpoint.header().identity.closure().err().map_or(error::HUNG_UP, error::closed)
    }

    /// Fails if the daemon has hung up.
    pub fn check_connection(self) -> Result<()> {
        self.check_known_hang_up()?;
        self.connection_events(0).map(drop)
    }

    #[inline]
    pub(crate) fn check_known_hang_up(self) -> Result<()> {
        if self.endpoint.has(flag::HUNG_UP) { Err(self.hung_up()) } else { Ok(()) }
    }

    /// Calls [`Notifier::check_connection`] now and then. If the daemon dies while it is polling
    /// the socket, no sender rings the doorbell, so none would notice until the send buffer was
    /// full.
    #[inline]
    pub(crate) fn probe_connection(self) -> Result<()> {
        let (probed_at, now) = (self.endpoint.word(Word::ProbedAtMillis), sys::coarse_now_millis());
        if now.wrapping_sub(probed_at.load(Relaxed)) < PROBE_PERIOD_MILLIS {
            return self.check_known_hang_up();
        }
        probed_at.store(now, Relaxed);
        self.check_connection()
    }
}

//! The packets on the connection: bells that wake the daemon, and the plugs and tokens that make
//! `poll` tell the truth about the rings.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use rds_proto::client::{BELL_BYTES, PLUG_BYTES, Queued, Reader, Token, TokenQueue, option};

use super::{Handle, Side, Word, flag};
use crate::sys::{self, Locked};
use crate::{Error, Result};

static PLUG: [u8; PLUG_BYTES] = [0; PLUG_BYTES];
/// How often a sender that never has to wait looks for a hang-up.
const PROBE_PERIOD_MILLIS: u64 = 50;
/// How long a watcher waits for the receive lock. Whoever holds it longer has a message in place,
/// and parks the ring when done.
const WATCH_PATIENCE: Duration = Duration::from_millis(10);

impl TokenQueue for Handle<'_> {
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

impl<'a> Handle<'a> {
    /// Makes the descriptor's readiness true, and keeps it so from now on. Call it before the
    /// descriptor goes to `poll`, `select` or `epoll_ctl`. It makes no system call if all is well.
    pub fn watch(self) {
        // Any failure here is a hang-up or a bad descriptor, which the poll itself reports.
        if self.header().watch()
            && let Some(_locked) = self.lock_receiving_within(WATCH_PATIENCE)
        {
            let _ = Reader::new(self.endpoint.mapping(), self).park_if_empty();
        }
        let _ = self.plug_if_full();
    }

    /// Like [`Handle::watch`], for `EPOLLET`: each arrival makes an event even with others unread.
    pub fn watch_edges(self) {
        self.set(option::EDGE_TRIGGERED, true);
        self.watch();
    }

    /// Says that `poll` or `select` has just reported `POLLIN`. If that was for the end of a
    /// congestion it is not reported again, as in Linux.
    pub fn reported_readable(self) {
        if !self.congestion_monitor() {
            self.forget_nudges();
        }
    }

    pub(super) fn lock_receiving_within(self, patience: Duration) -> Option<Locked<'a>> {
        self.endpoint.lock_within(Side::Receive, patience).ok().flatten()
    }

    /// Wakes the daemon if it is not polling this socket.
    #[inline(always)]
    pub(super) fn ring_doorbell(self) -> Result<()> {
        let signals = &self.header().signals;
        let mut failure = None;
        signals.doorbell.ring(|| {
            let bytes = if signals.plugged.load(Relaxed) == 0 { BELL_BYTES } else { PLUG_BYTES };
            self.send_packet(bytes).map_err(|error| failure = Some(error)) == Ok(true)
        });
        failure.map_or(Ok(()), Err)
    }

    /// Clears `POLLOUT` if the descriptor is watched and the send buffer is full.
    #[inline(always)]
    pub(super) fn plug_if_full(self) -> Result<()> {
        if self.header().needs_plug() { self.plug() } else { Ok(()) }
    }

    /// Makes sure that `POLLOUT` will have an edge, before a send gives `EAGAIN`.
    ///
    /// This asks the kernel. `plugged` stays set for a moment after the daemon has taken the last
    /// plug, and that very step wakes the sender.
    pub(super) fn plug_for_certain(self) -> Result<()> {
        if self.connection_events(libc::POLLOUT)? & libc::POLLOUT != 0 {
            self.plug()?;
        }
        Ok(())
    }

    #[cold]
    fn plug(self) -> Result<()> {
        self.header().signals.plugged.store(1, SeqCst);
        self.send_packet(PLUG_BYTES).map(drop)
    }

    /// Says whether the packet went. If not, earlier ones lie unread and will wake the daemon.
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

    /// Fails if the daemon has hung up.
    pub fn check_connection(self) -> Result<()> {
        self.check_known_hang_up()?;
        self.connection_events(0).map(drop)
    }

    #[inline]
    pub(super) fn check_known_hang_up(self) -> Result<()> {
        if self.has(flag::HUNG_UP) { Err(self.hung_up()) } else { Ok(()) }
    }

    /// [`Handle::check_connection`], now and then. A daemon that dies while polling leaves the
    /// doorbell silent, and sends would otherwise be accepted until the buffer is full.
    #[inline]
    pub(super) fn probe_connection(self) -> Result<()> {
        let (probed_at, now) = (self.word(Word::ProbedAtMillis), sys::coarse_now_millis());
        if now.wrapping_sub(probed_at.load(Relaxed)) < PROBE_PERIOD_MILLIS {
            return self.check_known_hang_up();
        }
        probed_at.store(now, Relaxed);
        self.check_connection()
    }
}

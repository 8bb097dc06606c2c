//! The packets on the connection: bells that wake the daemon, and the plugs and tokens that make
//! `poll` tell the truth about the rings.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use rds_proto::client::{BELL_BYTES, PLUG_BYTES, Readiness, Token, option};

use super::{Handle, Side, Word, flag};
use crate::Result;
use crate::sys::{self, Locked};

static PLUG: [u8; PLUG_BYTES] = [0; PLUG_BYTES];
/// The connection holds some hundreds of tokens before the daemon's next one is lost.
const MAX_TOKEN_BACKLOG: u64 = 32;
/// How often a sender that never has to wait looks for a hang-up.
const PROBE_PERIOD_MILLIS: u64 = 50;
/// How long a watcher waits for the receive lock. Whoever holds it longer has a message in place,
/// and parks the ring when done.
const WATCH_PATIENCE: Duration = Duration::from_millis(10);

/// What is on the connection once the tokens that the reader has caught up with are gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Queued {
    Nothing,
    NewerToken,
    HangUp,
}

impl<'a> Handle<'a> {
    /// Makes the descriptor's readiness true, and keeps it so from now on. Call it before the
    /// descriptor goes to `poll`, `select` or `epoll_ctl`. It makes no system call if all is well.
    pub fn watch(self) {
        self.set(flag::WATCHED, true);
        std::sync::atomic::fence(SeqCst);
        // Any failure here is a hang-up or a bad descriptor, which the poll itself reports.
        if self.looks_wrongly_readable()
            && let Some(locked) = self.lock_receiving_within(WATCH_PATIENCE)
        {
            let _ = self.park_if_empty(&locked);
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

    fn looks_wrongly_readable(self) -> bool {
        let header = self.header();
        let (tail, readiness) = header.delivered.tail.load();
        tail.position == header.receiving.read.load(Relaxed)
            && (readiness != Readiness::Parked || self.token_backlog() != 0)
    }

    #[inline]
    fn token_backlog(self) -> u64 {
        let latest = self.header().delivered.tail.latest_serial();
        latest.wrapping_sub(self.word(Word::DiscardedToken).load(Relaxed))
    }

    /// Clears `POLLIN` if the receive ring is empty, and says whether it was.
    pub(super) fn park_if_empty(self, locked: &Locked<'_>) -> Result<bool> {
        self.thin_tokens(locked)?;
        let read = self.header().receiving.read.load(Relaxed);
        let parked = self.header().delivered.tail.park(read);
        if parked && self.token_backlog() != 0 {
            self.discard_tokens(locked, read)?;
        }
        Ok(parked)
    }

    /// Takes the tokens up to position `read` off the connection.
    pub(super) fn discard_tokens(self, _locked: &Locked<'_>, read: u64) -> Result<Queued> {
        let mut packet = [0; Token::BYTES];
        loop {
            match sys::receive(self.fd()?, &mut packet, true) {
                Ok(0) => return Ok(Queued::HangUp),
                Ok(_) if Token::decode(packet).position > read => return Ok(Queued::NewerToken),
                Ok(_) => self.take_token()?,
                Err(error) if error.errno() == libc::EAGAIN => return Ok(Queued::Nothing),
                Err(error) if error.errno() == libc::ECONNRESET => return Ok(Queued::HangUp),
                Err(error) => return Err(error),
            }
            if self.token_backlog() == 0 {
                return Ok(Queued::Nothing);
            }
        }
    }

    /// Leaves one token of many, so that the daemon has room for the next. An edge-triggered socket
    /// gets one for each batch, and a lost one would be a lost wake-up.
    #[inline]
    pub(super) fn thin_tokens(self, _locked: &Locked<'_>) -> Result<()> {
        if self.has(option::EDGE_TRIGGERED) && self.token_backlog() > MAX_TOKEN_BACKLOG {
            let latest = self.header().delivered.tail.latest_serial();
            for _ in 1..sys::unread_bytes(self.fd()?)? / Token::BYTES {
                self.take_token()?;
            }
            // Tokens that found no room leave gaps in the serials.
            self.word(Word::DiscardedToken).fetch_max(latest.saturating_sub(2), Relaxed);
        }
        Ok(())
    }

    fn take_token(self) -> Result<()> {
        let mut packet = [0; Token::BYTES];
        match sys::receive(self.fd()?, &mut packet, false) {
            Ok(Token::BYTES) => {
                self.word(Word::DiscardedToken).store(Token::decode(packet).serial, Relaxed);
            }
            Err(error) if ![libc::EAGAIN, libc::ECONNRESET].contains(&error.errno()) => {
                return Err(error);
            }
            _ => {}
        }
        Ok(())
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

    /// Clears `POLLOUT` if the send buffer is full.
    pub(super) fn plug_if_full(self) -> Result<()> {
        let plugged = self.header().signals.plugged.load(Relaxed) != 0;
        if !plugged && self.unacknowledged_bytes() >= self.send_buffer_bytes() as u64 {
            self.plug()?;
        }
        Ok(())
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

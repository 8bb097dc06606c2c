//! How a call waits: it yields the CPU for a short while, and then sleeps on a futex.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rds_proto::client::{Sleeper, WakeWord};
use rds_proto::yielding::Yielding;

use crate::endpoint::{Endpoint, Side};
use crate::error::{self, Result};
use crate::notifier::Notifier;
use crate::sys::{self, HeldSignals, Locked, WakeReason};

/// How long to yield the CPU before sleeping. A daemon that is polling answers within this time.
const SPIN: Duration = Duration::from_micros(100);
/// How often a sleeper looks for a hang-up. A signal that lands just between two sleeps interrupts
/// neither, so the period avoids the round numbers that programs set their timers to.
const HANG_UP_CHECK: Duration = Duration::from_micros(173_300);
/// How long a non-blocking call waits for something that only needs the daemon's next visit.
pub const DAEMON_VISIT_TIMEOUT: Duration = Duration::from_millis(10);
/// How long a waiter keeps signals blocked while it waits for a ring's lock. Copying the largest
/// message takes less.
const LOCK_TIMEOUT: Duration = Duration::from_millis(1);

static YIELDING: Yielding = Yielding::new();

/// Whether a call may block.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Mode {
    /// As the descriptor's `O_NONBLOCK` says, which is read only when it matters.
    #[default]
    Descriptor,
    /// Like `Descriptor`, but for no longer than `micros`.
    DescriptorFor { micros: u32 },
    /// Never, as with `MSG_DONTWAIT`.
    DontWait,
    /// For as long as the socket's time-out allows.
    Wait,
    /// For `micros`, whatever the socket's time-out is.
    WaitFor { micros: u32 },
}

/// The state of one call that waits. The caller tries its work, calls [`Waiter::pause`], and tries
/// again.
pub struct Waiter<'a> {
    notifier: Notifier<'a>,
    sleeper: Sleeper<'a>,
    mode: Mode,
    /// The call's own time-out, or else the socket's as it was when the call first blocked.
    own_limit: Option<Duration>,
    /// A second time-out, which applies as well as the socket's.
    longest: Duration,
    interruptible: bool,
    started: Option<Duration>,
    /// Signals are blocked except during a sleep. If a handler ran at any other time, the call
    /// could not tell, and would not give `EINTR`.
    signals: Option<HeldSignals>,
}

impl<'a> Waiter<'a> {
    pub fn new(notifier: Notifier<'a>, word: &'a WakeWord, mode: Mode) -> Self {
        let time = |micros: u32| Duration::from_micros(micros.into());
        let (mode, own_limit, longest) = match mode {
            Mode::DescriptorFor { micros } => (Mode::Descriptor, None, time(micros)),
            Mode::WaitFor { micros } => (Mode::Wait, Some(time(micros)), Duration::MAX),
            mode => (mode, None, Duration::MAX),
        };
        let (sleeper, interruptible, started, signals) = (Sleeper::new(word), true, None, None);
        Self { notifier, sleeper, mode, own_limit, longest, interruptible, started, signals }
    }

    /// For calls that never give `EINTR` in the kernel.
    pub fn uninterruptible(notifier: Notifier<'a>, word: &'a WakeWord) -> Self {
        Self { interruptible: false, ..Self::new(notifier, word, Mode::Wait) }
    }

    /// Whether the call may block. If not, it can still pause with a short limit.
    pub fn may_block(&mut self) -> Result<bool> {
        if let Mode::Descriptor = self.mode {
            let nonblocking = sys::is_nonblocking(self.notifier.fd()?)?;
            self.mode = if nonblocking { Mode::DontWait } else { Mode::Wait };
        }
        Ok(matches!(self.mode, Mode::Wait))
    }

    fn let_signals_in(&mut self) -> Result<()> {
        let interrupted = self.signals.take().is_some_and(HeldSignals::release);
        if interrupted { Err(error::INTERRUPTED) } else { Ok(()) }
    }

    /// Takes a ring's lock between two pauses. A thread that has a message in place may hold the
    /// lock for ever, so signals are let in if the wait is long.
    #[cold]
    pub fn lock(&mut self, side: Side) -> Result<Locked<'a>> {
        if self.signals.is_some()
            && let Some(locked) = self.notifier.endpoint().lock_within(side, LOCK_TIMEOUT)?
        {
            return Ok(locked);
        }
        self.let_signals_in()?;
        self.notifier.endpoint().lock(side)
    }

    /// Whether the next pause is a sleep, which only the daemon ends.
    pub fn is_about_to_sleep(&self) -> bool {
        self.sleeper.is_announced()
    }

    /// Lets a little time pass, or returns false once the call has waited for `limit`.
    pub fn pause(&mut self, limit: Option<Duration>) -> Result<bool> {
        self.notifier.check_not_closing()?;
        let interruptible = self.interruptible && self.may_block()?;
        if interruptible {
            self.signals.get_or_insert_with(HeldSignals::all);
            self.own_limit.get_or_insert(limit.unwrap_or(Duration::MAX));
        }
        let now = sys::now();
        let started = *self.started.get_or_insert_with(|| {
            note_cpu(self.notifier);
            now
        });
        let limit = self.own_limit.or(limit).unwrap_or(Duration::MAX).min(self.longest);
        let deadline = started.saturating_add(limit);
        if now >= deadline {
            self.notifier.check_connection()?;
            return Ok(false);
        }
        if now < started + SPIN && YIELDING.pays(now) {
            std::thread::yield_now();
            YIELDING.note(now, sys::now());
            return Ok(true);
        }
        let Some((futex, value)) = self.sleeper.prepare() else { return Ok(true) };
        self.notifier.check_known_hang_up()?;
        self.let_signals_in()?;
        let reason = sys::sleep_on(futex, value, deadline.min(now + HANG_UP_CHECK));
        self.notifier.check_not_closing()?;
        match reason {
            WakeReason::Interrupted if interruptible => return Err(error::INTERRUPTED),
            WakeReason::TimedOut => {
                self.signals = interruptible.then(HeldSignals::all);
                // A hang-up is not reported yet. The caller first looks once more for anything that
                // the daemon did before it hung up.
                if let Err(error) = self.notifier.check_connection()
                    && error.errno() != libc::ECONNRESET
                {
                    return Err(error);
                }
            }
            WakeReason::Woken | WakeReason::Interrupted => {}
        }
        Ok(true)
    }
}

/// Tells the daemon where this thread runs. The daemon polls the word's cache line, so the word is
/// written only when it changes.
fn note_cpu(notifier: Notifier<'_>) {
    let word = &notifier.endpoint().header().signals.waiter_cpu;
    let cpu = sys::cpu().map_or(0, |cpu| cpu + 1);
    if word.load(Relaxed) != cpu {
        word.store(cpu, Relaxed);
    }
}

/// Takes a ring's lock, for a call that may have begun to wait.
#[inline(always)]
pub fn lock_during<'a>(
    endpoint: &'a Endpoint,
    waiter: &mut Option<Waiter<'a>>,
    side: Side,
) -> Result<Locked<'a>> {
    match waiter {
        Some(waiter) => waiter.lock(side),
        None => endpoint.lock(side),
    }
}

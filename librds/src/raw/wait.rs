//! The waiting of a blocking call: a short spin, then sleeps on a futex.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rds_proto::client::{Sleeper, WakeWord};
use rds_proto::yielding::Yielding;

use super::{Handle, Mode, Side};
use crate::sys::{self, HeldSignals, Locked, Waking};
use crate::{Error, Result};

/// How long to yield the CPU before sleeping. An answer from a busy daemon comes sooner.
const SPIN: Duration = Duration::from_micros(100);
/// How often a sleeper looks for a hang-up. A signal that lands just between two sleeps interrupts
/// neither, so the period keeps clear of the round numbers that programs set timers to.
const HANG_UP_CHECK: Duration = Duration::from_micros(173_300);
/// How long a non-blocking call waits for what only the daemon's next turn is needed for.
pub(super) const MOMENT: Duration = Duration::from_millis(10);
/// How long a waiter keeps signals back for a ring's lock. A copy of any message takes less.
const LOCK_PATIENCE: Duration = Duration::from_millis(1);

static YIELDING: Yielding = Yielding::new();

/// The waiting of one call. The caller tries its work, calls [`Waiter::pause`], and tries again.
pub(super) struct Waiter<'a> {
    handle: Handle<'a>,
    sleeper: Sleeper<'a>,
    mode: Mode,
    /// The call's own time-out, or else the socket's as it was when the call first blocked.
    own_limit: Option<Duration>,
    /// A time-out that holds beside the socket's.
    longest: Duration,
    interruptible: bool,
    started: Option<Duration>,
    /// Held while not asleep, since a handler that ran then would leave no trace.
    signals: Option<HeldSignals>,
}

impl<'a> Waiter<'a> {
    pub fn new(handle: Handle<'a>, word: &'a WakeWord, mode: Mode) -> Self {
        let time = |micros: u32| Duration::from_micros(micros.into());
        let (mode, own_limit, longest) = match mode {
            Mode::DescriptorFor { micros } => (Mode::Descriptor, None, time(micros)),
            Mode::WaitFor { micros } => (Mode::Wait, Some(time(micros)), Duration::MAX),
            mode => (mode, None, Duration::MAX),
        };
        let (sleeper, interruptible, started, signals) = (Sleeper::new(word), true, None, None);
        Self { handle, sleeper, mode, own_limit, longest, interruptible, started, signals }
    }

    /// For calls that never give `EINTR` in the kernel.
    pub fn uninterruptible(handle: Handle<'a>, word: &'a WakeWord) -> Self {
        Self { interruptible: false, ..Self::new(handle, word, Mode::Wait) }
    }

    /// Whether the call may block. If not, it can still pause with a short limit.
    pub fn may_block(&mut self) -> Result<bool> {
        if let Mode::Descriptor = self.mode {
            let nonblocking = sys::is_nonblocking(self.handle.fd()?)?;
            self.mode = if nonblocking { Mode::DontWait } else { Mode::Wait };
        }
        Ok(matches!(self.mode, Mode::Wait))
    }

    fn check_not_closing(&self) -> Result<()> {
        if self.handle.closing.has_begun() { Err(Error::CLOSED) } else { Ok(()) }
    }

    fn let_signals_in(&mut self) -> Result<()> {
        let interrupted = self.signals.take().is_some_and(HeldSignals::release);
        if interrupted { Err(Error::INTERRUPTED) } else { Ok(()) }
    }

    /// Takes a ring's lock between two pauses. Whoever has a message in place may keep it for ever.
    #[cold]
    pub fn lock(&mut self, side: Side) -> Result<Locked<'a>> {
        if self.signals.is_some()
            && let Some(locked) = self.handle.endpoint.lock_within(side, LOCK_PATIENCE)?
        {
            return Ok(locked);
        }
        self.let_signals_in()?;
        self.handle.endpoint.lock(side)
    }

    /// Whether the next pause is a sleep, which only the daemon ends.
    pub fn is_about_to_sleep(&self) -> bool {
        self.sleeper.is_announced()
    }

    /// Lets a little time pass, or returns false once the call has waited for `limit`.
    pub fn pause(&mut self, limit: Option<Duration>) -> Result<bool> {
        self.check_not_closing()?;
        let interruptible = self.interruptible && self.may_block()?;
        if interruptible {
            self.signals.get_or_insert_with(HeldSignals::all);
            self.own_limit.get_or_insert(limit.unwrap_or(Duration::MAX));
        }
        let now = sys::now();
        let started = *self.started.get_or_insert_with(|| {
            self.handle.note_cpu();
            now
        });
        let limit = self.own_limit.or(limit).unwrap_or(Duration::MAX).min(self.longest);
        let deadline = started.saturating_add(limit);
        if now >= deadline {
            self.handle.check_connection()?;
            return Ok(false);
        }
        if now < started + SPIN && YIELDING.pays(now) {
            std::thread::yield_now();
            YIELDING.note(now, sys::now());
            return Ok(true);
        }
        let Some((futex, value)) = self.sleeper.prepare() else { return Ok(true) };
        self.handle.check_known_hang_up()?;
        self.let_signals_in()?;
        let waking = sys::sleep_on(futex, value, deadline.min(now + HANG_UP_CHECK));
        self.check_not_closing()?;
        match waking {
            Waking::Interrupted if interruptible => return Err(Error::INTERRUPTED),
            Waking::TimedOut => {
                self.signals = interruptible.then(HeldSignals::all);
                // The caller looks once more, for what the daemon did before it hung up.
                if let Err(error) = self.handle.check_connection()
                    && error.errno() != libc::ECONNRESET
                {
                    return Err(error);
                }
            }
            Waking::Woken | Waking::Interrupted => {}
        }
        Ok(true)
    }
}

impl<'a> Handle<'a> {
    /// Tells the daemon where this thread runs. The word's cache line is the daemon's to poll.
    fn note_cpu(self) {
        let (word, cpu) = (&self.header().signals.waiter_cpu, sys::cpu().map_or(0, |cpu| cpu + 1));
        if word.load(Relaxed) != cpu {
            word.store(cpu, Relaxed);
        }
    }

    /// Takes a ring's lock, for a call that may have begun to wait.
    #[inline(always)]
    pub(super) fn lock_during(
        self,
        waiter: &mut Option<Waiter<'a>>,
        side: Side,
    ) -> Result<Locked<'a>> {
        match waiter {
            Some(waiter) => waiter.lock(side),
            None => self.endpoint.lock(side),
        }
    }

    /// Ends a call's waiting before its closure runs, if that is the application's. For a plain copy
    /// signals stay held, so that their handlers find the ring unlocked.
    #[inline(always)]
    pub(super) fn before_closure(self, waiter: &mut Option<Waiter<'a>>) {
        if self.has_callbacks {
            *waiter = None;
        }
    }
}

/// Wakes the threads of any process that sleep on `word`.
pub(super) fn wake(word: &WakeWord) {
    if word.advance() {
        sys::wake_all(&word.0);
    }
}

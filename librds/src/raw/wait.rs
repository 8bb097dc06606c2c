//! The waiting of a blocking call: a short spin, then sleeps on a futex.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rds_proto::client::WakeWord;

use super::{Handle, Mode};
use crate::sys::{self, HeldSignals, Waking};
use crate::{Error, Result};

/// How long to yield the CPU before sleeping. An answer from a busy daemon comes sooner.
const SPIN: Duration = Duration::from_micros(100);
/// How often a sleeper looks for a hang-up. A signal that lands just between two sleeps interrupts
/// neither, so the period keeps clear of the round numbers that programs set timers to.
const HANG_UP_CHECK: Duration = Duration::from_micros(173_300);
/// How long a non-blocking call waits for what only the daemon's next turn is needed for.
pub(super) const MOMENT: Duration = Duration::from_millis(10);

/// The waiting of one call. The caller tries its work, calls [`Waiter::pause`], and tries again.
pub(super) struct Waiter<'a> {
    handle: Handle<'a>,
    word: &'a WakeWord,
    mode: Mode,
    /// The call's own time-out, which replaces the socket's.
    own_limit: Option<Duration>,
    /// A time-out that holds beside the socket's.
    longest: Duration,
    closing: Option<&'static AtomicBool>,
    interruptible: bool,
    started: Option<Duration>,
    announced: Option<u32>,
    /// Held while not asleep, since a handler that ran then would leave no trace.
    signals: Option<HeldSignals>,
}

impl<'a> Waiter<'a> {
    pub fn new(handle: Handle<'a>, word: &'a WakeWord, mode: Mode) -> Self {
        let time = |micros: u32| Duration::from_micros(micros.into());
        let (mode, own_limit, longest, closing) = match mode {
            Mode::DescriptorFor { micros, closing } => {
                (Mode::Descriptor, None, time(micros), Some(closing))
            }
            Mode::WaitFor { micros, closing } => {
                (Mode::Wait, Some(time(micros)), Duration::MAX, Some(closing))
            }
            mode => (mode, None, Duration::MAX, None),
        };
        let (interruptible, started, announced, signals) = (true, None, None, None);
        Self {
            handle,
            word,
            mode,
            own_limit,
            longest,
            closing,
            interruptible,
            started,
            announced,
            signals,
        }
    }

    /// For calls that never give `EINTR` in the kernel.
    pub fn uninterruptible(handle: Handle<'a>, word: &'a WakeWord) -> Self {
        Self { interruptible: false, ..Self::new(handle, word, Mode::Wait) }
    }

    /// Whether the call may block. If not, it can still pause with a short limit.
    pub fn may_block(&mut self) -> Result<bool> {
        if let Mode::Descriptor = self.mode {
            let nonblocking = sys::is_nonblocking(self.handle.fd)?;
            self.mode = if nonblocking { Mode::DontWait } else { Mode::Wait };
        }
        Ok(matches!(self.mode, Mode::Wait))
    }

    fn check_not_closing(&self) -> Result<()> {
        if self.closing.is_some_and(|flag| flag.load(Relaxed)) {
            Err(Error::CLOSED)
        } else {
            Ok(())
        }
    }

    /// Whether the next pause is a sleep, which only the daemon ends.
    pub fn is_about_to_sleep(&self) -> bool {
        self.announced.is_some()
    }

    /// Lets a little time pass, or returns false once the call has waited for `limit`.
    pub fn pause(&mut self, limit: Option<Duration>) -> Result<bool> {
        self.check_not_closing()?;
        let interruptible = self.interruptible && self.may_block()?;
        if interruptible && self.signals.is_none() {
            self.signals = Some(HeldSignals::all());
        }
        let now = sys::now();
        let started = *self.started.get_or_insert(now);
        let limit = self.own_limit.or(limit).unwrap_or(Duration::MAX).min(self.longest);
        let deadline = started.saturating_add(limit);
        if now >= deadline {
            self.handle.check_connection()?;
            return Ok(false);
        }
        if now < started + SPIN {
            std::thread::yield_now();
            return Ok(true);
        }
        let Some(value) = self.announced.take() else {
            self.announced = Some(self.word.announce());
            return Ok(true);
        };
        self.handle.check_known_hang_up()?;
        if self.signals.take().is_some_and(HeldSignals::release) {
            return Err(Error::INTERRUPTED);
        }
        let waking = sys::sleep_on(&self.word.0, value, deadline.min(now + HANG_UP_CHECK));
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

/// Wakes the threads of any process that sleep on `word`.
pub(super) fn wake(word: &WakeWord) {
    if word.advance() {
        sys::wake_all(&word.0);
    }
}

//! Futexes, clocks and signal masks: what a blocking call is made of.
//!
//! Clocks and deadlines do not go through libc, where a tool such as libfaketime may shift or stop
//! them. The kernel's own time-outs run on the real time too.

use std::marker::PhantomData;
use std::num::NonZeroU32;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use std::{mem, ptr};

use libc::{c_int, syscall};
use rustix::io::Errno;
use rustix::thread::futex;
use rustix::time::{ClockId, Timespec, clock_gettime};

/// The monotonic clock, on which futex deadlines lie.
pub fn now() -> Duration {
    let now = clock_gettime(ClockId::Monotonic);
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

/// The monotonic clock to within a timer tick. Reading it costs only a few nanoseconds.
#[inline]
pub(crate) fn coarse_now_millis() -> u64 {
    let now = clock_gettime(ClockId::MonotonicCoarse);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}

fn timespec(time: Duration) -> Timespec {
    time.try_into().unwrap_or(Timespec { tv_sec: i64::MAX, tv_nsec: 0 })
}

/// Sleeps. Unlike `thread::sleep`, it is not a cancellation point. A signal may cut it short.
pub fn pause(time: Duration) {
    let _ = rustix::thread::nanosleep(&timespec(time));
}

pub(crate) fn wake_all(word: &AtomicU32) {
    wake(word, c_int::MAX);
}

#[cold]
pub(crate) fn wake(word: &AtomicU32, sleepers: c_int) {
    let _ = futex::wake(word, futex::Flags::empty(), sleepers as u32);
}

/// How a sleep ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WakeReason {
    Woken,
    TimedOut,
    /// A signal handler without `SA_RESTART` ran.
    Interrupted,
}

impl WakeReason {
    fn of(outcome: Result<(), Errno>) -> Self {
        match outcome {
            Err(Errno::TIMEDOUT) => Self::TimedOut,
            Err(Errno::INTR) => Self::Interrupted,
            _ => Self::Woken,
        }
    }
}

/// Sleeps while `word` holds `value`, until `deadline` at the latest.
pub(crate) fn sleep_on(word: &AtomicU32, value: u32, deadline: Duration) -> WakeReason {
    static LACKS_WAITV: AtomicBool = AtomicBool::new(false);
    if !LACKS_WAITV.load(Relaxed) && !super::tools::has_valgrind() {
        let mut entry = futex::Wait::new();
        entry.uaddr = futex::WaitPtr::new(word.as_ptr().cast());
        (entry.val, entry.flags) = (value.into(), futex::WaitFlags::SIZE_U32);
        // Of the futex calls with a deadline, only this one restarts under SA_RESTART.
        let wait = |entries: &[futex::Wait]| {
            let (flags, deadline) = (futex::WaitvFlags::empty(), timespec(deadline));
            futex::waitv(entries, flags, Some(&deadline), ClockId::Monotonic).map(drop)
        };
        let outcome = wait(&[entry]);
        // A seccomp filter may answer with any errno, even one that the real call gives. But it
        // gives the same for a call with no entries, which the kernel finds invalid.
        let is_real = match outcome {
            Ok(()) | Err(Errno::AGAIN) if word.load(Relaxed) != value => true,
            Err(Errno::TIMEDOUT) if now() >= deadline => true,
            _ => wait(&[]) != outcome,
        };
        if is_real {
            return WakeReason::of(outcome);
        }
        LACKS_WAITV.store(true, Relaxed);
    }
    sleep_without_waitv(word, value, deadline)
}

/// Before Linux 5.16 any handler ends a timed sleep with EINTR. So the signals that should restart
/// the call are held back, and let through between short sleeps.
fn sleep_without_waitv(word: &AtomicU32, value: u32, deadline: Duration) -> WakeReason {
    const HOLD: Duration = Duration::from_millis(20);
    let restarting = Signals::ASYNCHRONOUS.filter(|signal| restarts(signal) == Some(true));
    loop {
        let until = if restarting.0 == 0 { deadline } else { deadline.min(now() + HOLD) };
        let _held = HeldSignals::hold(restarting);
        let (flags, any_waker) = (futex::Flags::empty(), NonZeroU32::MAX);
        let reason = WakeReason::of(futex::wait_bitset(
            word,
            flags,
            value,
            Some(&timespec(until)),
            any_waker,
        ));
        if reason != WakeReason::TimedOut || until == deadline {
            return reason;
        }
    }
}

/// Whether the handler of `signal` has `SA_RESTART`; `None` if it has no handler.
fn restarts(signal: c_int) -> Option<bool> {
    // SAFETY: the structure is integers and an optional function pointer.
    let mut action: libc::sigaction = unsafe { mem::zeroed() };
    // SAFETY: this only reads the disposition, into `action`.
    let known = unsafe { libc::sigaction(signal, ptr::null(), &mut action) } == 0;
    let handled = known && ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction);
    handled.then_some(action.sa_flags & libc::SA_RESTART != 0)
}

/// The kernel's signal set: signal `n` is bit `n - 1`.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
struct Signals(u64);

impl Signals {
    /// All but those that an instruction raises, which would kill the process if held back.
    const ASYNCHRONOUS: Self = Self(
        !(Self::bit(libc::SIGSEGV)
            | Self::bit(libc::SIGBUS)
            | Self::bit(libc::SIGILL)
            | Self::bit(libc::SIGFPE)
            | Self::bit(libc::SIGTRAP)
            | Self::bit(libc::SIGSYS)),
    );

    const fn bit(signal: c_int) -> u64 {
        1 << (signal - 1)
    }

    fn filter(self, keep: impl Fn(c_int) -> bool) -> Self {
        let kept = (1..=64).filter(|&signal| self.0 & Self::bit(signal) != 0 && keep(signal));
        Self(kept.map(Self::bit).sum())
    }

    /// Changes this thread's mask, and returns the old one.
    fn apply(self, how: c_int) -> Self {
        let mut old = Self(0);
        // SAFETY: both sets are valid and of the size given.
        unsafe {
            syscall(libc::SYS_rt_sigprocmask, how, &raw const self, &raw mut old, size_of::<Self>())
        };
        old
    }
}

/// Holds signals back from this thread until dropped.
#[derive(Debug)]
pub(crate) struct HeldSignals {
    old_mask: Signals,
    thread: PhantomData<*const ()>,
}

impl HeldSignals {
    pub fn all() -> Self {
        Self::hold(Signals::ASYNCHRONOUS)
    }

    fn hold(signals: Signals) -> Self {
        Self { old_mask: signals.apply(libc::SIG_BLOCK), thread: PhantomData }
    }

    /// Lets the signals in, and says whether one of them would have interrupted a system call.
    pub fn release(self) -> bool {
        let mut pending = Signals(0);
        // SAFETY: the set is writable and of the size given.
        unsafe { syscall(libc::SYS_rt_sigpending, &raw mut pending, size_of::<Signals>()) };
        Signals(pending.0 & !self.old_mask.0).filter(|signal| restarts(signal) == Some(false)).0
            != 0
    }
}

impl Drop for HeldSignals {
    fn drop(&mut self) {
        self.old_mask.apply(libc::SIG_SETMASK);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;

    use super::*;

    type Sleep = fn(&AtomicU32, u32, Duration) -> WakeReason;
    const LONG: Duration = Duration::from_secs(60);
    static HANDLED: [AtomicU64; 65] = [const { AtomicU64::new(0) }; 65];

    extern "C" fn count(signal: c_int) {
        HANDLED[signal as usize].fetch_add(1, Relaxed);
    }

    /// Tests share a process, so each takes a real-time signal of its own.
    fn handle(offset: c_int, flags: c_int) -> c_int {
        let signal = libc::SIGRTMIN() + offset;
        // SAFETY: all zeros is a valid action, and the handler only touches an atomic.
        unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            (action.sa_sigaction, action.sa_flags) = (count as *const () as usize, flags);
            assert_eq!(libc::sigaction(signal, &action, ptr::null_mut()), 0);
        }
        signal
    }

    /// Sleeps while signals keep coming, and is woken once five have been handled if `wakes`.
    fn sleep_under(signal: c_int, sleep: Sleep, wakes: bool) -> WakeReason {
        let (word, done) = (AtomicU32::new(0), AtomicBool::new(false));
        // SAFETY: the call has no precondition.
        let sleeper = unsafe { libc::pthread_self() };
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    std::thread::sleep(Duration::from_millis(10));
                    // SAFETY: the sleeper outlives this scope.
                    unsafe { libc::pthread_kill(sleeper, signal) };
                    if wakes && HANDLED[signal as usize].load(Relaxed) >= 5 {
                        word.store(1, Relaxed);
                        wake_all(&word);
                    }
                }
            });
            let reason = sleep(&word, 0, now() + LONG);
            done.store(true, Relaxed);
            reason
        })
    }

    #[test]
    fn only_a_handler_without_sa_restart_ends_a_sleep() {
        for (offset, sleep) in [(0, sleep_on as Sleep), (2, sleep_without_waitv)] {
            let (plain, restarting) = (handle(offset, 0), handle(offset + 1, libc::SA_RESTART));
            assert_eq!(sleep_under(plain, sleep, false), WakeReason::Interrupted);
            assert_eq!(sleep_under(restarting, sleep, true), WakeReason::Woken);
            let soon = now() + Duration::from_millis(50);
            assert_eq!(sleep(&AtomicU32::new(0), 0, soon), WakeReason::TimedOut);
            assert!(now() >= soon);
            assert_eq!(sleep(&AtomicU32::new(1), 0, now() + LONG), WakeReason::Woken);
        }
    }

    #[test]
    fn a_held_signal_is_handled_on_release_and_reported_if_it_interrupts() {
        for (signal, interrupts) in [(handle(4, 0), true), (handle(5, libc::SA_RESTART), false)] {
            let held = HeldSignals::all();
            // SAFETY: the signal has a handler.
            unsafe { libc::raise(signal) };
            assert_eq!(HANDLED[signal as usize].load(Relaxed), 0);
            assert!(!HeldSignals::all().release(), "the caller had blocked it");
            assert_eq!(held.release(), interrupts);
            assert_eq!(HANDLED[signal as usize].load(Relaxed), 1);
        }
    }
}

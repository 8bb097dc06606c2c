//! Whether a waiter should spin, yield the CPU or sleep.
//!
//! Spinning is the quickest way to wait, but only on a core that no other thread wants. Yielding is
//! next, as long as the thread that gets the CPU soon gives it back. But if that thread is busy
//! computing, it keeps the CPU for a whole time slice. A sleeping thread does better then, because
//! the scheduler runs it first when it is woken. So after a yield that took long, waiters sleep
//! instead for a while, which is called a hold. The hold grows until yields pay again.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// A yield that takes this long has given the CPU to a thread that used its whole time slice.
const LONG_YIELD_MICROS: u64 = 1000;
const SHORTEST_HOLD_MICROS: u64 = 500;
/// The only way to learn that the cores are still busy is to lose another time slice. With holds of
/// this length, that costs under 1% of the time.
const LONGEST_HOLD_MICROS: u64 = 1_000_000;
/// This many short yields save about as much time as a long one loses.
const YIELDS_THAT_PAY: u64 = 256;
/// Going to sleep and being woken takes about as long as this many looks.
const LOOKS_PER_SLEEP: u64 = 256;
const MAX_LOOK_NANOS: u64 = 64_000;
/// A thread that has yielded this often without losing its core has the core to itself.
const YIELDS_PER_REVIEW: u32 = 64;

/// Remembers recent long yields, and so whether waiters should sleep for now.
///
/// All times must come from one monotonic clock. Threads may share a value: a race between them can
/// only make a hold too long or too short.
#[derive(Debug, Default)]
pub struct Yielding {
    held_until_micros: AtomicU64,
    hold_micros: AtomicU64,
    /// How many more short yields must come before a long one counts as the first again.
    owed_yields: AtomicU64,
    /// How long a look usually takes. It says how fast the machine is.
    look_nanos: AtomicU64,
}

impl Yielding {
    /// One that has seen no long yield.
    pub const fn new() -> Self {
        Self {
            held_until_micros: AtomicU64::new(0),
            hold_micros: AtomicU64::new(0),
            owed_yields: AtomicU64::new(0),
            look_nanos: AtomicU64::new(0),
        }
    }

    /// Whether to yield rather than sleep.
    #[inline]
    pub fn pays(&self, now: Duration) -> bool {
        micros(now) >= self.held_until_micros.load(Relaxed)
    }

    /// Makes a `time` longer on a machine that is too slow to do much in it.
    #[inline]
    pub fn stretch(&self, time: Duration) -> Duration {
        time.max(Duration::from_nanos(LOOKS_PER_SLEEP * self.look_nanos.load(Relaxed)))
    }

    /// Records how long it took, straight after a yield, to find that there was nothing to do.
    #[inline]
    pub fn note_look(&self, time: Duration) {
        let usual = self.look_nanos.load(Relaxed);
        // A look that was preempted must not count for much.
        let nanos = (time.as_nanos() as u64).min(4 * usual + 2000).min(MAX_LOOK_NANOS);
        self.look_nanos.store((3 * usual + nanos) / 4, Relaxed);
    }

    /// Records when a yield started and ended.
    #[inline]
    pub fn note(&self, start: Duration, end: Duration) {
        let (start, end, owed) = (micros(start), micros(end), self.owed_yields.load(Relaxed));
        if end.saturating_sub(start)
            >= micros(self.stretch(Duration::from_micros(LONG_YIELD_MICROS)))
        {
            let longer = if owed > 0 { 8 * self.hold_micros.load(Relaxed) } else { 0 };
            let hold = longer.clamp(SHORTEST_HOLD_MICROS, LONGEST_HOLD_MICROS);
            self.hold_micros.store(hold, Relaxed);
            self.held_until_micros.store(end + hold, Relaxed);
            self.owed_yields.store(YIELDS_THAT_PAY, Relaxed);
        } else if owed > 0 {
            self.owed_yields.store(owed - 1, Relaxed);
        }
    }
}

#[inline]
fn micros(time: Duration) -> u64 {
    time.as_secs() * 1_000_000 + u64::from(time.subsec_micros())
}

/// Whether one thread has its core to itself, so that it may spin for a moment between yields.
#[derive(Clone, Copy, Debug)]
pub struct Solitude {
    is_alone: bool,
    yields: u32,
    switches: u64,
}

impl Solitude {
    /// That of a thread which has yet to yield.
    pub const UNKNOWN: Self = Self { is_alone: false, yields: 0, switches: u64::MAX };
    /// How long a thread that is alone goes without a yield. Another thread that comes to its core
    /// waits for this long, once.
    pub const SPIN: Duration = Duration::from_micros(20);

    /// Whether the thread kept its core through its latest yields.
    #[inline]
    pub fn is_alone(self) -> bool {
        self.is_alone
    }

    /// Takes account of a yield. `switches` says how often the thread has ever lost its core. That
    /// takes a system call, so it is seldom asked unless yields are seldom too.
    #[inline]
    pub fn after_yield(self, switches: impl FnOnce() -> u64) -> Self {
        if !self.is_alone && self.yields < YIELDS_PER_REVIEW {
            return Self { yields: self.yields + 1, ..self };
        }
        let switches = switches();
        Self { is_alone: switches == self.switches, yields: 0, switches }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Yields for `length` at `start`, and gives the end of the hold that follows.
    fn yield_at(yielding: &Yielding, start: u64, length: u64) -> u64 {
        yielding.note(Duration::from_micros(start), Duration::from_micros(start + length));
        (start + length..).find(|&now| yielding.pays(Duration::from_micros(now))).unwrap()
    }

    #[test]
    fn holds_grow_until_short_yields_have_paid_however_far_apart_the_long_ones_are() {
        let (yielding, mut now) = (Yielding::new(), 1_000_000);
        assert_eq!(yield_at(&yielding, now, 999), now + 999);
        for hold in [500, 4000, 32_000, 256_000, 1_000_000, 1_000_000] {
            (1..YIELDS_THAT_PAY).for_each(|_| _ = yield_at(&yielding, now, 1));
            assert_eq!(yield_at(&yielding, now, 3000), now + 3000 + hold);
            now += 3000 + hold + 50_000;
        }
        (0..YIELDS_THAT_PAY).for_each(|_| _ = yield_at(&yielding, now, 1));
        assert_eq!(yield_at(&yielding, now, 3000), now + 3500);
    }

    #[test]
    fn solitude_takes_many_yields_to_gain_and_one_to_lose() {
        let after = |start: Solitude, yields, switches: u64| {
            (0..yields).fold(start, |it, _| it.after_yield(|| switches))
        };
        let reviewed = after(Solitude::UNKNOWN, YIELDS_PER_REVIEW + 1, 5);
        assert!(!after(reviewed, YIELDS_PER_REVIEW, 5).is_alone());
        assert!(!after(reviewed, YIELDS_PER_REVIEW + 1, 6).is_alone());
        let alone = after(reviewed, YIELDS_PER_REVIEW + 1, 5);
        assert!(after(alone, 1, 5).is_alone() && !after(alone, 1, 6).is_alone());
    }
}

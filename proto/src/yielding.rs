//! Whether a waiter should yield the CPU or sleep.
//!
//! Yielding is the quickest way to wait, as long as the thread that gets the CPU soon gives it
//! back. But if that thread is busy computing, it keeps the CPU for a whole time slice. A sleeping
//! thread does better then, because the scheduler runs it first when it is woken. So after a yield
//! that took long, waiters sleep instead for a while, which is called a hold. The hold grows if
//! long yields keep happening.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// A yield that takes this long has given the CPU to a thread that used its whole time slice.
const LONG_YIELD_MICROS: u64 = 1000;
const SHORTEST_HOLD_MICROS: u64 = 500;
const LONGEST_HOLD_MICROS: u64 = 128_000;
/// A long yield that begins this soon after a hold shows that the cause is still there.
const RELAPSE_MICROS: u64 = 1000;

/// Remembers recent long yields, and so whether waiters should sleep for now.
///
/// All times must come from one monotonic clock. Threads may share a value: a race between them can
/// only make a hold too long or too short.
#[derive(Debug, Default)]
pub struct Yielding {
    held_until_micros: AtomicU64,
    hold_micros: AtomicU64,
}

impl Yielding {
    /// One that has seen no long yield.
    pub const fn new() -> Self {
        Self { held_until_micros: AtomicU64::new(0), hold_micros: AtomicU64::new(0) }
    }

    /// Whether to yield rather than sleep.
    #[inline]
    pub fn pays(&self, now: Duration) -> bool {
        micros(now) >= self.held_until_micros.load(Relaxed)
    }

    /// Records when a yield started and ended.
    #[inline]
    pub fn note(&self, start: Duration, end: Duration) {
        let (start, end) = (micros(start), micros(end));
        if end.saturating_sub(start) >= LONG_YIELD_MICROS {
            let is_relapse = start < self.held_until_micros.load(Relaxed) + RELAPSE_MICROS;
            let longer = if is_relapse { 4 * self.hold_micros.load(Relaxed) } else { 0 };
            let hold = longer.clamp(SHORTEST_HOLD_MICROS, LONGEST_HOLD_MICROS);
            self.hold_micros.store(hold, Relaxed);
            self.held_until_micros.store(end + hold, Relaxed);
        }
    }
}

#[inline]
fn micros(time: Duration) -> u64 {
    time.as_secs() * 1_000_000 + u64::from(time.subsec_micros())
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
    fn holds_grow_while_yields_stay_long_and_start_over_after_a_pause() {
        let (yielding, mut now) = (Yielding::new(), 1_000_000);
        assert_eq!(yield_at(&yielding, now, 999), now + 999);
        for hold in [500, 2000, 8000, 32_000, 128_000, 128_000] {
            assert_eq!(yield_at(&yielding, now, 3000), now + 3000 + hold);
            now += 3000 + hold;
        }
        assert_eq!(yield_at(&yielding, now + 1000, 3000), now + 4500);
    }
}

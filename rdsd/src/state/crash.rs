//! Crash points, by which tests kill the daemon in each window instead of leaving it to chance.
//!
//! They exist only with the `crash-points` feature. `RDSD_CRASH_AFTER_STEPS=a,b,c` then has the
//! supervisor's first, second and third daemon kill itself at its `a`th, `b`th and `c`th step.

/// Marks a point between two effects that others can see.
#[cfg(not(feature = "crash-points"))]
#[inline(always)]
pub fn step() {}

/// Marks a point between two effects that others can see.
#[cfg(feature = "crash-points")]
pub fn step() {
    use std::sync::LazyLock;
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use nix::sys::signal::{Signal, raise};

    static STEPS: AtomicU64 = AtomicU64::new(0);
    static FATAL_STEP: LazyLock<Option<u64>> = LazyLock::new(|| {
        let run = std::env::var("RDSD_RUN").map_or(Some(0), |run| run.parse().ok())?;
        std::env::var("RDSD_CRASH_AFTER_STEPS").ok()?.split(',').nth(run)?.parse().ok()
    });

    if Some(STEPS.fetch_add(1, Relaxed) + 1) == *FATAL_STEP {
        raise(Signal::SIGKILL).expect("a process may kill itself");
    }
}

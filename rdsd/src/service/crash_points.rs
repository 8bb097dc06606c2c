//! Lets a test choose the crash point at which the daemon kills itself.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use nix::sys::signal::{Signal, raise};

use super::RUN_VARIABLE;

/// To be called at each crash point. With `RDSD_CRASH_AFTER_STEPS=a,b,c`, the first daemon under a
/// supervisor dies at its `a`th, the second at its `b`th and the third at its `c`th.
pub fn die_at_chosen_step() {
    static STEPS: AtomicU64 = AtomicU64::new(0);
    static FATAL_STEP: LazyLock<Option<u64>> = LazyLock::new(|| {
        let run = std::env::var(RUN_VARIABLE).map_or(Some(0), |run| run.parse().ok())?;
        std::env::var("RDSD_CRASH_AFTER_STEPS").ok()?.split(',').nth(run)?.parse().ok()
    });

    if Some(STEPS.fetch_add(1, Relaxed) + 1) == *FATAL_STEP {
        raise(Signal::SIGKILL).expect("a process may kill itself");
    }
}

//! Turns Ctrl-C into a request to stop, so that a command can still print its summary.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal};
use parking_lot::{Condvar, Mutex};

/// A flag that SIGINT, SIGTERM or the program raises.
#[derive(Debug, Default)]
pub struct Interrupt {
    raised: Mutex<bool>,
    change: Condvar,
}

impl Interrupt {
    /// Call it before starting any thread. A second signal ends the process at once.
    pub fn catch() -> nix::Result<Arc<Self>> {
        let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
        signals.thread_block()?;
        let interrupt = Arc::new(Self::default());
        let raiser = Arc::clone(&interrupt);
        thread::spawn(move || -> nix::Result<()> {
            signals.wait()?;
            raiser.raise();
            std::process::exit(128 + signals.wait()? as i32)
        });
        Ok(interrupt)
    }

    pub fn raise(&self) {
        *self.raised.lock() = true;
        self.change.notify_all();
    }

    pub fn is_raised(&self) -> bool {
        *self.raised.lock()
    }

    /// Sleeps until `deadline`, and says whether the flag cut that short.
    pub fn sleep_until(&self, deadline: Instant) -> bool {
        let mut raised = self.raised.lock();
        self.change.wait_while_until(&mut raised, |raised| !*raised, deadline);
        *raised
    }
}

/// The longest that a command may block before it checks the [`Interrupt`] again.
pub const INTERRUPT_CHECK_INTERVAL: Duration = Duration::from_millis(100);

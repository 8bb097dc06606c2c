//! Virtual time, and the trace of what happens in it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Microseconds since the start of a simulation, or a span of them.
pub type Micros = u64;

/// The same in nanoseconds, which only cables need.
pub type Nanos = u64;

/// A millisecond.
pub const MILLISECOND: Micros = 1000;
/// A second.
pub const SECOND: Micros = 1_000_000;

/// The time of one simulation. Clones show the same time.
#[derive(Clone)]
pub struct Clock {
    /// An `Instant` can only be made from another. Which one that is makes no difference.
    start: Instant,
    now: Arc<AtomicU64>,
    traces: bool,
}

impl Clock {
    /// One that stands at 0. If it `traces`, [`Clock::trace`] prints.
    pub fn new(traces: bool) -> Self {
        Self { start: Instant::now(), now: Arc::default(), traces }
    }

    /// The time.
    pub fn now(&self) -> Micros {
        self.now.load(Relaxed)
    }

    /// The time in nanoseconds.
    pub fn nanos(&self) -> Nanos {
        self.now() * 1000
    }

    /// The time, as the engine takes it.
    pub fn instant(&self) -> Instant {
        self.start + Duration::from_micros(self.now())
    }

    /// The first microsecond at which `deadline` has come.
    pub fn micros_of(&self, deadline: Instant) -> Micros {
        (deadline - self.start).as_nanos().div_ceil(1000) as Micros
    }

    /// Lets time pass.
    pub fn advance(&self, by: Micros) {
        self.now.store(self.now() + by, Relaxed);
    }

    /// Prints what has happened with the time, if tracing is on.
    pub fn trace(&self, what: fmt::Arguments<'_>) {
        if self.traces {
            println!("{:4}.{:06} {what}", self.now() / SECOND, self.now() % SECOND);
        }
    }
}

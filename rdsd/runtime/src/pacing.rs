//! When a worker that polls yields its core, and when it asks the kernel for events.

use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use rds_proto::yielding::{Solitude, Yielding};
use rdsd_engine::Worker;

/// How often the worker asks about what is armed: on a core of its own, and on one where that system
/// call would keep another thread waiting.
const EVENT_INTERVAL: Duration = Duration::from_micros(20);
const SHARED_EVENT_INTERVAL: Duration = Duration::from_micros(100);
/// A worker that always has work still yields this often. A client that polls on the same core
/// would otherwise wait until the worker's time slice ends for a message that has arrived.
const LONGEST_TURN: Duration = Duration::from_micros(100);
/// A round that serves more than this says little of how fast the machine is.
const FEW_TASKS: usize = 4;

/// What a round came to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Round {
    /// No link carried a message.
    Quiet,
    /// One did, and somebody may be waiting for this core to take it.
    Light,
    /// More work is likely at once.
    Streaming,
}

pub struct Pacing {
    started: Instant,
    poll_for: Duration,
    always_polls: bool,
    yielding: Yielding,
    solitude: Solitude,
    /// Whether the present round may end in a yield.
    yields: bool,
    yielded: Instant,
    has_just_yielded: bool,
    events_due: Instant,
}

impl Pacing {
    pub fn new(now: Instant, poll_for: Duration, always_polls: bool) -> Self {
        Self {
            started: now,
            poll_for,
            always_polls,
            yielding: Yielding::new(),
            solitude: Solitude::UNKNOWN,
            yields: true,
            yielded: now,
            has_just_yielded: false,
            events_due: now,
        }
    }

    /// Before a round: how long to go on polling what has fallen quiet.
    #[inline]
    pub fn poll_for(&mut self, now: Instant) -> Duration {
        self.yields = self.always_polls || self.yielding.pays(now - self.started);
        if self.yields && !self.poll_for.is_zero() {
            self.yielding.stretch(self.poll_for)
        } else {
            Duration::ZERO
        }
    }

    /// After a round that another is to follow: yields if that is due. The thread that will bring
    /// more work, or take the message that was just delivered, may be waiting for this very core.
    #[inline]
    pub fn after_round(&mut self, round: Round, engine: &Worker) {
        if !self.yields {
            return;
        }
        let now = Instant::now();
        if std::mem::take(&mut self.has_just_yielded)
            && round == Round::Quiet
            && engine.active_count() <= FEW_TASKS
        {
            self.yielding.note_look(now - self.yielded);
        }
        let keeps_core = match round {
            Round::Streaming => now - self.yielded < LONGEST_TURN,
            _ => self.solitude.is_alone() && now - self.yielded < Solitude::SPIN,
        };
        if !keeps_core {
            std::thread::yield_now();
            (self.yielded, self.has_just_yielded) = (Instant::now(), true);
            self.yielding.note(now - self.started, self.yielded - self.started);
            self.solitude = self.solitude.after_yield(involuntary_switches);
        }
    }

    /// Whether to ask for events after the round that began at `now`.
    #[inline]
    pub fn are_events_due(&self, now: Instant) -> bool {
        now >= self.events_due
    }

    pub fn note_events(&mut self, now: Instant) {
        self.events_due =
            now + if self.solitude.is_alone() { EVENT_INTERVAL } else { SHARED_EVENT_INTERVAL };
    }
}

/// How often this thread has had to give its core to another.
fn involuntary_switches() -> u64 {
    getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |it| it.involuntary_context_switches() as u64)
}

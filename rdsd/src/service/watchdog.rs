//! The supervisor's watchdog.

use std::env;
use std::time::{Duration, Instant};

use super::WATCHDOG_VARIABLE;

/// The same as `rdsd.service` has.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// Less would have the supervisor spin, and more could overflow the clock.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(10);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
/// A time-out is counted in this many steps. A step counts once however late it is, so a pause of the
/// whole machine or container costs the daemon one step.
const STEPS: u32 = 10;
/// A start that was only slow must succeed in the end, so each that is cut short doubles the next
/// one's time, this often at most.
const MAX_DOUBLINGS: u32 = 6;

/// Says when a child has been silent for too long.
#[derive(Debug)]
pub struct Watchdog {
    timeout: Duration,
    /// When the next step ends, while a child is watched.
    next_step: Option<Instant>,
    silent_steps: u32,
    is_starting: bool,
    doublings: u32,
}

impl Watchdog {
    /// None if `WATCHDOG_USEC` turns it off. With an `outer` time-out, it is the first to act.
    pub fn from_environment(outer: Option<Duration>) -> Option<Self> {
        let timeout = match (outer, env::var_os(WATCHDOG_VARIABLE)) {
            (Some(outer), _) => outer / 2,
            (None, None) => DEFAULT_TIMEOUT,
            (None, Some(text)) => match text.to_str().and_then(|text| text.parse().ok()) {
                Some(0) => return None,
                Some(micros) => Duration::from_micros(micros),
                None => {
                    tracing::warn!(
                        "{WATCHDOG_VARIABLE}={text:?} is no number of microseconds; \
                         using {DEFAULT_TIMEOUT:?}"
                    );
                    DEFAULT_TIMEOUT
                }
            },
        };
        Some(Self::new(timeout))
    }

    fn new(timeout: Duration) -> Self {
        let timeout = timeout.clamp(SHORTEST_TIMEOUT, LONGEST_TIMEOUT);
        Self { timeout, next_step: None, silent_steps: 0, is_starting: false, doublings: 0 }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// When to call [`Self::expired`].
    pub fn deadline(&self) -> Option<Instant> {
        self.next_step
    }

    pub fn child_started(&mut self, now: Instant) {
        (self.next_step, self.silent_steps) = (Some(now + self.timeout / STEPS), 0);
        self.is_starting = true;
    }

    pub fn child_ready(&mut self, now: Instant) {
        (self.is_starting, self.doublings) = (false, 0);
        self.feed(now);
    }

    pub fn child_ended(&mut self) {
        self.next_step = None;
    }

    pub fn feed(&mut self, now: Instant) {
        self.next_step = self.next_step.map(|_| now + self.timeout / STEPS);
        self.silent_steps = 0;
    }

    /// Gives the time that the child was allowed, once, when that is over.
    pub fn expired(&mut self, now: Instant) -> Option<Duration> {
        self.next_step.take_if(|end| *end <= now)?;
        self.silent_steps += 1;
        let factor = 1 << self.doublings;
        if self.silent_steps < STEPS * factor {
            self.next_step = Some(now + self.timeout / STEPS);
            return None;
        }
        self.doublings = (self.doublings + u32::from(self.is_starting)).min(MAX_DOUBLINGS);
        Some(self.timeout * factor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When it expires, if it is called on time and never fed.
    fn expiry(watchdog: &mut Watchdog) -> Instant {
        loop {
            let now = watchdog.deadline().unwrap();
            if watchdog.expired(now).is_some() {
                return now;
            }
        }
    }

    #[test]
    fn a_pause_of_the_whole_machine_costs_one_step() {
        let (mut watchdog, start) = (Watchdog::new(DEFAULT_TIMEOUT), Instant::now());
        watchdog.child_started(start);
        let resumed = start + 100 * DEFAULT_TIMEOUT;
        assert_eq!(watchdog.expired(resumed), None);
        assert_eq!(expiry(&mut watchdog) - resumed, Duration::from_secs(27));
    }

    #[test]
    fn only_starts_that_are_cut_short_get_more_time() {
        let (mut watchdog, start) = (Watchdog::new(DEFAULT_TIMEOUT), Instant::now());
        let allowed = [false, false, false, true, false].map(|gets_ready| {
            watchdog.child_started(start);
            if gets_ready {
                watchdog.child_ready(start);
            }
            (expiry(&mut watchdog) - start).as_secs()
        });
        assert_eq!(allowed, [30, 60, 120, 30, 30]);
    }
}

//! What has become of one path of one session.

use std::time::{Duration, Instant};

use rdsd_base::{Decision, FaultKind, LinkError, Silence};

/// The wait before a failback doubles this often at most.
const MAX_DOUBLINGS: u32 = 3;
/// A path that has worked for this many times `timeouts.failback` is no longer flapping.
const STEADY_FACTOR: u32 = 16;

/// When the next attempt to make a link may begin.
#[derive(Clone, Copy, Default)]
pub(super) struct Retry {
    pub not_before: Option<Instant>,
    /// How many have failed since the last link that worked.
    pub failures: u32,
}

pub(super) struct Health {
    /// Unless it has failed since. A link that is closed in good order does not change it.
    works_since: Option<Instant>,
    /// How many times in a row it has failed soon after it began to work.
    flaps: u32,
    /// Why it last failed or could not be connected, and when, in Unix milliseconds.
    pub last_failure: Option<(LinkError, u64)>,
    /// Since when it has had no link that works.
    pub vacant_since: Option<Instant>,
    /// Whether an attempt to connect it has failed since then.
    pub is_unreachable: bool,
    pub direct: Retry,
    pub call: Retry,
}

/// Whether a link that ended so shows a fault of its path, and not a choice or a daemon's death.
pub(super) fn is_paths_fault(reason: &LinkError) -> bool {
    match reason {
        LinkError::Silence(silence) => *silence != Silence::NoClose,
        LinkError::Transport(fault) => matches!(fault.kind(), FaultKind::Path | FaultKind::Device),
        LinkError::Decision(decision) => matches!(
            decision,
            Decision::InterfaceDown
                | Decision::PeersInterfaceDown
                | Decision::NoHca
                | Decision::PeerHasNoHca
        ),
        LinkError::Violation(_) => false,
    }
}

impl Health {
    pub fn new(now: Instant) -> Self {
        let (works_since, flaps, last_failure, is_unreachable, direct, call) = Default::default();
        Self {
            works_since,
            flaps,
            last_failure,
            vacant_since: Some(now),
            is_unreachable,
            direct,
            call,
        }
    }

    /// Says whether it has a link that works. Returns whether that ends a failure.
    pub fn note_link(&mut self, works: bool, now: Instant) -> bool {
        if !works {
            self.vacant_since.get_or_insert(now);
            return false;
        }
        (self.vacant_since, self.is_unreachable) = (None, false);
        let has_recovered = self.works_since.is_none() && self.flaps > 0;
        self.works_since.get_or_insert(now);
        has_recovered
    }

    /// It has failed. Returns whether it worked until now.
    pub fn note_fault(&mut self, failback: Duration, now: Instant) -> bool {
        self.is_unreachable = true;
        let Some(since) = self.works_since.take() else { return false };
        let was_steady = now - since >= failback * STEADY_FACTOR;
        self.flaps = if was_steady { 1 } else { self.flaps.saturating_add(1) };
        true
    }

    /// How long it must work before a session returns to it.
    pub fn probation(&self, failback: Duration) -> Duration {
        self.flaps.checked_sub(1).map_or(Duration::ZERO, |n| failback * (1 << n.min(MAX_DOUBLINGS)))
    }

    /// When that time is over, if it works.
    pub fn trusted_at(&self, failback: Duration) -> Option<Instant> {
        Some(self.works_since? + self.probation(failback))
    }
}

#[cfg(test)]
mod tests {
    use rdsd_fakes::start_time;

    use super::*;

    #[test]
    fn the_wait_for_a_failback_doubles_with_each_flap_until_the_path_is_steady() {
        let (mut now, failback) = (start_time(), Duration::from_secs(3));
        let mut health = Health::new(now);
        let mut wait_after = |works_for| {
            health.note_link(true, now);
            now += Duration::from_secs(works_for);
            assert!(health.note_fault(failback, now));
            assert!(!health.note_fault(failback, now), "one outage counts once");
            assert_eq!(health.trusted_at(failback), None);
            assert!(health.note_link(true, now));
            (health.trusted_at(failback).unwrap() - now).as_secs()
        };
        assert_eq!([1, 1, 47, 1, 1, 48].map(&mut wait_after), [3, 6, 12, 24, 24, 3]);
    }
}

//! What has become of one path of one session.

use std::time::{Duration, Instant};

use rdsd_base::LinkError;

use super::pairing::Candidate;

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
    pub known_since: Instant,
    has_own_outage: bool,
    /// When an outage at our end was over, unless a link has worked since.
    pub mended_at: Option<Instant>,
    /// When the peer began to say that its end is out.
    pub peers_outage_since: Option<Instant>,
    pub direct: Retry,
    pub call: Retry,
}

impl Health {
    pub fn new(now: Instant) -> Self {
        Self {
            works_since: None,
            flaps: 0,
            last_failure: None,
            vacant_since: Some(now),
            is_unreachable: false,
            known_since: now,
            has_own_outage: false,
            mended_at: None,
            peers_outage_since: None,
            direct: Retry::default(),
            call: Retry::default(),
        }
    }

    /// Takes what the two ends' lists say of it now.
    pub fn note_outages(&mut self, candidate: &Candidate, now: Instant) {
        let had_own = std::mem::replace(&mut self.has_own_outage, candidate.own_outage.is_some());
        if had_own != self.has_own_outage {
            self.mended_at = had_own.then_some(now);
        }
        self.peers_outage_since =
            candidate.peers_outage.map(|_| self.peers_outage_since.unwrap_or(now));
    }

    /// Says whether it has a link that works. Returns whether that ends a failure.
    pub fn note_link(&mut self, works: bool, now: Instant) -> bool {
        if !works {
            self.vacant_since.get_or_insert(now);
            return false;
        }
        (self.vacant_since, self.is_unreachable, self.mended_at) = (None, false, None);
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

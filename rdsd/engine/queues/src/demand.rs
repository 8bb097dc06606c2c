//! How many receives a link keeps posted.

use std::time::{Duration, Instant};

/// How many a new or quiet link has.
pub const IDLE_RECEIVES: usize = 4;
/// The fewest that a busy link has.
const BUSY_RECEIVES: usize = 32;
/// The rate of arrivals is counted over this long. A worker is seldom away for longer.
const WINDOW: Duration = Duration::from_micros(100);
/// A burst is forgotten after this long, even if it brought no message and so the link was never busy.
const MEMORY: Duration = Duration::from_secs(1);
/// The map and the handshake come quickly, and say nothing of the traffic that will follow.
const OPENING_SENDS: u64 = 8;

/// Follows the rate at which SENDs arrive. A worker that keeps up never finds many at once, but the
/// receives must still last through the moments when it is away.
pub struct Demand {
    target: usize,
    /// When the present window ends, and how many SENDs have arrived in it.
    window: Option<(Instant, usize)>,
    opening_sends_left: u64,
    last_burst_at: Option<Instant>,
    /// Whether it stays at the idle number, as for a peer that has yet to prove its key.
    pub is_held: bool,
}

impl Default for Demand {
    fn default() -> Self {
        Self {
            target: IDLE_RECEIVES,
            window: None,
            opening_sends_left: OPENING_SENDS,
            last_burst_at: None,
            is_held: false,
        }
    }
}

impl Demand {
    /// How many receives to keep posted, if the queue is deep enough.
    pub fn target(&self) -> usize {
        self.target
    }

    /// `count` SENDs have arrived, and their last message has `announced` more to come.
    #[inline]
    pub fn note(&mut self, count: usize, announced: usize, now: Instant) {
        let opening = self.opening_sends_left.min(count as u64);
        self.opening_sends_left -= opening;
        let (ends, earlier) =
            self.window.filter(|&(ends, _)| now < ends).unwrap_or((now + WINDOW, 0));
        let arrivals = earlier + count - opening as usize;
        self.window = Some((ends, arrivals));
        if arrivals.max(announced) >= IDLE_RECEIVES && !self.is_held {
            self.target = self.target.max(BUSY_RECEIVES).max(4 * arrivals).max(2 * announced);
            self.last_burst_at = Some(now);
        } else if self.last_burst_at.take_if(|at| now - *at >= MEMORY).is_some() {
            self.reset();
        }
    }

    /// The link has fallen quiet.
    pub fn reset(&mut self) {
        self.target = IDLE_RECEIVES;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The target after `sends` have come one at a time, each announcing so many more.
    fn target_after(sends: u32, gap_micros: u64, announced: usize) -> usize {
        let (mut demand, start) = (Demand::default(), rdsd_fakes::start_time());
        (0..sends)
            .for_each(|n| demand.note(1, announced, start + n * Duration::from_micros(gap_micros)));
        demand.target()
    }

    #[test]
    fn a_stranger_cannot_raise_the_target() {
        let mut demand = Demand { is_held: true, ..Demand::default() };
        demand.note(100, 255, rdsd_fakes::start_time());
        assert_eq!(demand.target(), IDLE_RECEIVES);
    }

    #[test]
    fn the_target_follows_the_rate_and_the_announced_length() {
        assert_eq!(target_after(8, 1, 1), IDLE_RECEIVES, "an opening");
        assert_eq!(target_after(1000, 50, 0), IDLE_RECEIVES, "a trickle");
        assert_eq!(target_after(1000, 20, 0), BUSY_RECEIVES);
        assert_eq!(target_after(1000, 1, 0), 400);
        assert_eq!(target_after(1, 0, 255), 510);
    }

    #[test]
    fn a_burst_is_forgotten_while_a_trickle_goes_on() {
        let (mut demand, start) = (Demand::default(), rdsd_fakes::start_time());
        demand.note(20, 0, start);
        for (millis, is_busy) in [(900, true), (1100, false)] {
            demand.note(1, 0, start + Duration::from_millis(millis));
            assert_eq!(demand.target() > IDLE_RECEIVES, is_busy);
        }
    }
}

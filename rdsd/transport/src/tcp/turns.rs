//! Bounds the sockets that are connecting, so that silent hosts cannot use up the descriptors.
//!
//! Hosts that were silent when last dialled share half of the places, in the order of asking. All
//! others share the other half, newest first, so a live peer does not wait behind a batch of dead ones.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use rdsd_store::SessionKey;

/// How long a dial keeps its place while another waits for one.
const TURN: Duration = Duration::from_millis(250);
/// A silent host that has not been dialled for this long is forgotten.
const SILENCE_MEMORY: Duration = Duration::from_secs(60);

/// What to do next.
pub enum Turn {
    /// Start this dial, which now has a place.
    Start(SessionKey),
    /// End this dial, whose time is up.
    GiveUp(SessionKey),
}

/// Sessions, each with the time when it joined.
#[derive(Default)]
struct Line {
    since: HashMap<SessionKey, Instant>,
    in_order: BTreeSet<(Instant, SessionKey)>,
}

impl Line {
    fn join(&mut self, key: SessionKey, now: Instant) {
        self.leave(key);
        self.since.insert(key, now);
        self.in_order.insert((now, key));
    }

    fn leave(&mut self, key: SessionKey) -> bool {
        self.since.remove(&key).is_some_and(|since| self.in_order.remove(&(since, key)))
    }

    /// The one that has been here longest, if that is `age` or more.
    fn older_than(&self, age: Duration, now: Instant) -> Option<SessionKey> {
        self.in_order.first().filter(|(since, _)| *since + age <= now).map(|&(_, key)| key)
    }
}

#[derive(Default)]
struct Lane {
    waiting: Line,
    connecting: Line,
}

impl Lane {
    fn admit(&mut self, key: SessionKey, places: usize, now: Instant) -> Option<Turn> {
        if self.connecting.since.len() >= places {
            return self.connecting.older_than(TURN, now).map(Turn::GiveUp);
        }
        self.waiting.leave(key);
        self.connecting.join(key, now);
        Some(Turn::Start(key))
    }
}

/// The dials that are connecting or waiting to.
#[derive(Default)]
pub struct Turns {
    hopeful: Lane,
    doubtful: Lane,
    silent: Line,
}

impl Turns {
    /// Asks for a place.
    pub fn wait(&mut self, key: SessionKey, now: Instant) {
        if self.is_silent(key) {
            self.silent.join(key, now);
            self.doubtful.waiting.join(key, now);
        } else {
            self.hopeful.waiting.join(key, now);
        }
    }

    /// Gives up a place, or the wait for one.
    pub fn leave(&mut self, key: SessionKey) {
        for lane in [&mut self.hopeful, &mut self.doubtful] {
            lane.waiting.leave(key);
            lane.connecting.leave(key);
        }
    }

    pub fn is_silent(&self, key: SessionKey) -> bool {
        self.silent.since.contains_key(&key)
    }

    pub fn note_silence(&mut self, key: SessionKey, now: Instant) {
        self.silent.join(key, now);
    }

    /// The peer has shown that it is alive.
    pub fn note_answer(&mut self, key: SessionKey, now: Instant) {
        self.silent.leave(key);
        if self.doubtful.waiting.leave(key) | self.hopeful.waiting.leave(key) {
            self.hopeful.waiting.join(key, now);
        }
    }

    /// The next step, if at most `places` sockets may be connecting. A dial that is given up must
    /// [`Turns::leave`] before the next call.
    pub fn next(&mut self, places: usize, now: Instant) -> Option<Turn> {
        while let Some(key) = self.silent.older_than(SILENCE_MEMORY, now) {
            self.silent.leave(key);
        }
        let newest = self.hopeful.waiting.in_order.last().copied();
        let oldest = self.doubtful.waiting.in_order.first().copied();
        newest
            .and_then(|(_, key)| self.hopeful.admit(key, places / 2, now))
            .or_else(|| self.doubtful.admit(oldest?.1, places / 2, now))
    }

    /// When [`Turns::next`] will have another step.
    pub fn deadline(&self) -> Option<Instant> {
        let lanes = [&self.hopeful, &self.doubtful].into_iter();
        let crowded = lanes.filter(|lane| !lane.waiting.since.is_empty());
        crowded.filter_map(|lane| Some(lane.connecting.in_order.first()?.0 + TURN)).min()
    }
}

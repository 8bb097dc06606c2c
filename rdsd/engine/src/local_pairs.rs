//! Counts the traffic between this daemon's own addresses, which status shows beside the sessions.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rds_proto::Host;
use rds_proto::counters::Counters;

/// All of 127/8 may be local, so the host's addresses do not bound the number of pairs.
const MAX_PAIRS: usize = 4096;

#[derive(Default)]
struct Pair {
    counters: Arc<Counters>,
    /// None until [`LocalPairs::expire`] first sees the pair.
    last_used: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct LocalPairs {
    pairs: Mutex<BTreeMap<(Host, Host), Pair>>,
    /// Counts for the pairs that did not fit or have expired.
    pub unlisted: Arc<Counters>,
}

impl LocalPairs {
    /// The counters of messages from one address to another. Holding them keeps the pair listed.
    pub fn counters(&self, from: Host, to: Host) -> Arc<Counters> {
        let mut pairs = self.pairs.lock();
        if pairs.len() >= MAX_PAIRS && !pairs.contains_key(&(from, to)) {
            return Arc::clone(&self.unlisted);
        }
        Arc::clone(&pairs.entry((from, to)).or_default().counters)
    }

    pub fn all(&self) -> Vec<((Host, Host), Arc<Counters>)> {
        self.pairs.lock().iter().map(|(&ends, pair)| (ends, Arc::clone(&pair.counters))).collect()
    }

    /// Forgets the pairs that no socket has used for `idle`.
    pub fn expire(&self, now: Instant, idle: Duration) {
        self.pairs.lock().retain(|_, pair| {
            let unused_since = pair.last_used.filter(|_| Arc::strong_count(&pair.counters) == 1);
            let expired = now > *pair.last_used.insert(unused_since.unwrap_or(now)) + idle;
            if expired {
                self.unlisted.absorb(&pair.counters);
            }
            !expired
        });
    }
}

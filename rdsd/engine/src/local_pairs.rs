//! Counts the traffic between this daemon's own addresses, which status shows beside the sessions.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rds_proto::Host;
use rds_proto::counters::Counters;
use rdsd_store::TenantId;

/// The sender's address and the receiver's.
pub(crate) type Ends = (Host, Host);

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
    pairs: Mutex<BTreeMap<(Option<TenantId>, Ends), Pair>>,
    /// Counts for the pairs that did not fit or have expired.
    pub unlisted: Arc<Counters>,
}

impl LocalPairs {
    /// The counters of a `tenant`'s messages from one address to another. Holding them keeps the pair
    /// listed.
    pub fn counters(&self, tenant: Option<TenantId>, ends: Ends) -> Arc<Counters> {
        let mut pairs = self.pairs.lock();
        if pairs.len() >= MAX_PAIRS && !pairs.contains_key(&(tenant, ends)) {
            return Arc::clone(&self.unlisted);
        }
        Arc::clone(&pairs.entry((tenant, ends)).or_default().counters)
    }

    /// The sums over the tenants that are `wanted`.
    pub fn all(&self, wanted: impl Fn(Option<TenantId>) -> bool) -> BTreeMap<Ends, Counters> {
        let mut sums = BTreeMap::<_, Counters>::new();
        for (&(_, ends), pair) in
            self.pairs.lock().iter().filter(|((tenant, _), _)| wanted(*tenant))
        {
            sums.entry(ends).or_default().absorb(&pair.counters);
        }
        sums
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

//! The limits on what regions and offers may pin.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rds_proto::client::{Extent, Refusal};
use rdsd_base::Limits;
use rdsd_store::Principal;

#[derive(Debug, Default)]
struct Usage {
    total_bytes: u64,
    bytes_by_user: BTreeMap<Principal, u64>,
}

/// Counts the bytes of regions and offers, for each user and in all.
#[derive(Debug)]
pub struct Quota {
    usage: Mutex<Usage>,
    page_bytes: u64,
}

impl Quota {
    /// For a host whose pages have this size.
    pub fn new(page_bytes: usize) -> Arc<Self> {
        Arc::new(Self { usage: Mutex::default(), page_bytes: page_bytes as u64 })
    }

    /// What all users have together.
    pub fn used_bytes(&self) -> u64 {
        self.usage.lock().total_bytes
    }

    /// What one of them has.
    pub fn held_bytes(&self, user: Principal) -> u64 {
        self.usage.lock().bytes_by_user.get(&user).copied().unwrap_or(0)
    }
}

/// A user whose share of a quota pays for a region or an offer.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the types say it")]
pub struct Payer<'a> {
    pub quota: &'a Arc<Quota>,
    pub user: Principal,
    pub limits: &'a Limits,
}

impl Payer<'_> {
    /// Counts the pages that an `extent` touches, if the limits admit them.
    pub(crate) fn charge(self, extent: Extent) -> Result<Charge, Refusal> {
        let Self { quota, user, limits } = self;
        let bytes = (u64::from(extent.start) % quota.page_bytes + u64::from(extent.length))
            .next_multiple_of(quota.page_bytes);
        let mut usage = quota.usage.lock();
        if usage.bytes_by_user.get(&user).unwrap_or(&0) + bytes > limits.region_bytes_per_user {
            return Err(Refusal::UserRegionBytes);
        }
        if usage.total_bytes + bytes > limits.region_bytes {
            return Err(Refusal::DaemonRegionBytes);
        }
        usage.total_bytes += bytes;
        *usage.bytes_by_user.entry(user).or_default() += bytes;
        Ok(Charge { quota: Arc::clone(quota), user, bytes })
    }
}

/// Bytes that count against a quota until this is dropped.
#[derive(Debug)]
pub(crate) struct Charge {
    quota: Arc<Quota>,
    user: Principal,
    bytes: u64,
}

impl Drop for Charge {
    fn drop(&mut self) {
        let mut usage = self.quota.usage.lock();
        usage.total_bytes -= self.bytes;
        let left_bytes = usage.bytes_by_user.remove(&self.user).unwrap_or(self.bytes) - self.bytes;
        if left_bytes > 0 {
            usage.bytes_by_user.insert(self.user, left_bytes);
        }
    }
}

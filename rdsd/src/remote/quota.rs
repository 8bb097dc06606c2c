//! What regions and offers may pin, for each user and in all.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rds_proto::client::Refusal;

use crate::settings::Limits;

const PAGE_BYTES: u64 = 4096;

#[derive(Debug, Default)]
struct Usage {
    total_bytes: u64,
    bytes_by_user: HashMap<u32, u64>,
}

/// See the module's description.
#[derive(Debug, Default)]
pub struct Quota(Mutex<Usage>);

/// Bytes that count until this is dropped.
#[derive(Debug)]
pub struct Charge {
    quota: Arc<Quota>,
    uid: u32,
    bytes: u64,
}

impl Quota {
    /// Counts the pages that `bytes` take, if the limits admit them.
    pub fn charge(
        self: &Arc<Self>,
        uid: u32,
        bytes: usize,
        limits: &Limits,
    ) -> Result<Charge, Refusal> {
        let bytes = (bytes as u64).next_multiple_of(PAGE_BYTES);
        let mut usage = self.0.lock();
        if usage.bytes_by_user.get(&uid).unwrap_or(&0) + bytes > limits.region_bytes_per_user {
            return Err(Refusal::UserRegionBytes);
        }
        if usage.total_bytes + bytes > limits.region_bytes {
            return Err(Refusal::DaemonRegionBytes);
        }
        usage.total_bytes += bytes;
        *usage.bytes_by_user.entry(uid).or_default() += bytes;
        Ok(Charge { quota: Arc::clone(self), uid, bytes })
    }

    /// What all users have.
    pub fn used_bytes(&self) -> u64 {
        self.0.lock().total_bytes
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let mut usage = self.quota.0.lock();
        usage.total_bytes -= self.bytes;
        let left_bytes = usage.bytes_by_user.remove(&self.uid).unwrap_or(self.bytes) - self.bytes;
        if left_bytes > 0 {
            usage.bytes_by_user.insert(self.uid, left_bytes);
        }
    }
}

//! An offer of ordinary memory, which peers reach through a staging copy in a region.
//!
//! The application and peers may each change bytes at any time, and nothing says which. So a third
//! copy holds what both sides last agreed on, and only the bytes that differ from it are carried
//! over.

use std::ops::Range;

use rds_client::RegionMemory;

use crate::errno::Result;
use crate::user;

const CHUNK_BYTES: usize = 16 << 10;

pub struct StagedOffer {
    pub staging: RegionMemory,
    address: usize,
    agreed: Vec<u8>,
}

/// Makes `agreed` equal to `latest`, and calls `carry` for each range that was not.
fn reconcile(agreed: &mut [u8], latest: &[u8], mut carry: impl FnMut(Range<usize>)) {
    if agreed == latest {
        return;
    }
    let find = |from: usize, equal: bool| {
        let mut pairs = agreed[from..].iter().zip(&latest[from..]);
        from + pairs.position(|(old, new)| (old == new) == equal).unwrap_or(latest.len() - from)
    };
    let mut start = find(0, false);
    while start < latest.len() {
        let end = find(start, true);
        carry(start..end);
        start = find(end, false);
    }
    agreed.copy_from_slice(latest);
}

impl StagedOffer {
    /// Copies the application's `length` bytes at `address` to the start of `staging`, and says
    /// whether it could.
    ///
    /// # Safety
    ///
    /// The bytes must stay writable for as long as peers write to the staging copy.
    pub unsafe fn new(staging: RegionMemory, address: usize, length: usize) -> (Self, Result<()>) {
        let mut agreed = vec![0; length];
        // SAFETY: the caller's promise.
        let read = unsafe { user::read_checked(address, &mut agreed) };
        staging.copy_in(0, &agreed);
        (Self { staging, address, agreed }, read)
    }

    /// Lets peers see what the application has changed. Memory that it has unmapped is skipped.
    pub fn publish(&mut self) {
        let mut latest = vec![0; CHUNK_BYTES.min(self.agreed.len())];
        for (index, agreed) in self.agreed.chunks_mut(CHUNK_BYTES).enumerate() {
            let (offset, latest) = (index * CHUNK_BYTES, &mut latest[..agreed.len()]);
            // SAFETY: the promise made to `new`.
            if unsafe { user::read_checked(self.address + offset, latest) }.is_ok() {
                reconcile(agreed, latest, |changed| {
                    self.staging.copy_in(offset + changed.start, &latest[changed]);
                });
            }
        }
    }

    /// Lets the application see what peers have written.
    pub fn collect(&mut self) {
        let mut latest = vec![0; CHUNK_BYTES.min(self.agreed.len())];
        for (index, agreed) in self.agreed.chunks_mut(CHUNK_BYTES).enumerate() {
            let (offset, latest) = (index * CHUNK_BYTES, &mut latest[..agreed.len()]);
            self.staging.copy_out(offset, latest);
            reconcile(agreed, latest, |changed| {
                let target = user::pointer(self.address + offset + changed.start);
                // SAFETY: the promise made to `new`.
                let _ = unsafe { user::write_bytes(target, &latest[changed]) };
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_bytes_that_differ_are_carried() {
        let (mut agreed, mut carried) = (*b"abcdefgh", Vec::new());
        reconcile(&mut agreed, b"XbcYYfgZ", |changed| carried.push(changed));
        assert_eq!((&agreed, carried), (b"XbcYYfgZ", vec![0..1, 3..5, 7..8]));
    }
}

//! The limit on locked memory, which every registration counts against.

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

const CAP_IPC_LOCK: u64 = 1 << 14;

/// By how much the limit is too low, and how to raise it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "the memlock limit is {limit_bytes} bytes and at least {needed_bytes} bytes are needed: raise \
     LimitMEMLOCK= in rdsd.service, or `ulimit -l` where rdsd starts"
)]
pub struct Shortfall {
    limit_bytes: u64,
    needed_bytes: u64,
}

/// Why memory could not be pinned.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum PinError {
    /// The limit does not allow it.
    #[error(transparent)]
    Limit(#[from] Shortfall),
    /// The limit on address space does not allow it.
    #[error(transparent)]
    AddressSpace(#[from] rdsd_sys::Shortfall),
    /// The call failed for another reason.
    #[error(transparent)]
    Verbs(rds_verbs::Error),
}

/// The limit and its use at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memlock {
    limit_bytes: u64,
    pinned_bytes: u64,
}

impl Memlock {
    /// Reads both, or gives None if no limit binds this process.
    pub fn read() -> Option<Self> {
        let (limit_bytes, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
        if limit_bytes == RLIM_INFINITY {
            return None;
        }
        Self::parse(limit_bytes, &std::fs::read_to_string("/proc/self/status").unwrap_or_default())
    }

    fn parse(limit_bytes: u64, status: &str) -> Option<Self> {
        let field = |name: &str, radix| {
            let text = status.lines().find_map(|line| line.strip_prefix(name));
            let text = text.and_then(|text| text.split_whitespace().next());
            text.and_then(|text| u64::from_str_radix(text, radix).ok()).unwrap_or(0)
        };
        let exempt = limit_bytes == RLIM_INFINITY || field("CapEff:", 16) & CAP_IPC_LOCK != 0;
        (!exempt).then(|| Self { limit_bytes, pinned_bytes: field("VmPin:", 10) << 10 })
    }

    /// Whether `bytes` more may be pinned for something that links can do without. The last quarter
    /// of the limit is kept for new links.
    pub fn can_spare(self, bytes: u64) -> bool {
        self.pinned_bytes + bytes <= self.limit_bytes / 4 * 3
    }

    /// What is missing, if the limit does not allow `bytes` more.
    pub fn shortfall(self, bytes: u64) -> Option<Shortfall> {
        let (needed_bytes, limit_bytes) = (self.pinned_bytes + bytes, self.limit_bytes);
        (needed_bytes > limit_bytes).then_some(Shortfall { limit_bytes, needed_bytes })
    }
}

/// Refuses a client `bytes` more if that would take what is kept for new links.
pub fn check_spare(bytes: u64) -> Result<(), Shortfall> {
    let Some(now) = Memlock::read().filter(|now| !now.can_spare(bytes)) else { return Ok(()) };
    let with_reserve_bytes = (now.pinned_bytes + bytes).div_ceil(3) * 4 - now.pinned_bytes;
    now.shortfall(with_reserve_bytes).map_or(Ok(()), Err)
}

/// Finds out whether the limit is why a call that pins up to `bytes` has failed.
pub fn explain(error: rds_verbs::Error, bytes: u64) -> PinError {
    // The kernel gives EPERM when the limit is 0.
    let over_limit = matches!(error.errno(), libc::ENOMEM | libc::EPERM);
    let shortfall = Memlock::read().filter(|_| over_limit).and_then(|now| now.shortfall(bytes));
    shortfall.map_or(PinError::Verbs(error), PinError::Limit)
}

#[cfg(test)]
mod tests {
    use super::*;

    const STATUS: &str = "VmLck:\t 0 kB\nVmPin:\t    5120 kB\nCapEff:\t0000000000000000\n";

    #[test]
    fn a_quarter_of_the_limit_is_kept_for_new_links() {
        let memlock = Memlock::parse(8 << 20, STATUS).unwrap();
        assert!(memlock.can_spare(1 << 20));
        assert!(!memlock.can_spare((1 << 20) + 1));
        assert_eq!(memlock.shortfall(3 << 20), None);
    }

    #[test]
    fn a_shortfall_names_the_bytes_and_the_setting() {
        let text = Memlock::parse(8 << 20, STATUS).unwrap().shortfall(4 << 20).unwrap().to_string();
        assert!(text.contains("at least 9437184 bytes") && text.contains("LimitMEMLOCK"), "{text}");
    }

    #[test]
    fn no_limit_binds_the_unlimited_or_the_capable() {
        assert_eq!(Memlock::parse(RLIM_INFINITY, STATUS), None);
        assert_eq!(Memlock::parse(65536, "CapEff:\t000001ffffffffff\n"), None);
    }
}

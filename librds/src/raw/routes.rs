//! Checks a destination host before the first send there, and remembers those that passed.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rds_proto::Host;
use rds_proto::client::{Refusal, Request};

use super::control::Patience;
use super::wait::Waiter;
use super::{Endpoint, Handle, Mode};
use crate::{Error, Result};

/// How long a non-blocking send waits for the daemon's word, before it goes ahead without.
const NONBLOCKING_PATIENCE: Duration = Duration::from_millis(50);
const WAYS: usize = 8;

/// Mixes a host and a small number into 64 bits.
#[inline(always)]
pub(super) fn fingerprint(host: Host, extra: u16) -> u64 {
    let fold = |word: u64, key: u64| {
        let product = u128::from(word) * u128::from(key);
        product as u64 ^ (product >> 64) as u64
    };
    let [first, second, scope] = host.to_words();
    let low = fold(first ^ 0x243f_6a88_85a3_08d3, 0x9e37_79b9_7f4a_7c15);
    let high = fold(low ^ second, 0xbf58_476d_1ce4_e5b9);
    fold(high ^ scope ^ u64::from(extra) << 32, 0x94d0_49bb_1331_11eb)
}

impl Endpoint {
    /// The slots in which a route may be remembered, and its tag, which is never 0.
    #[inline(always)]
    fn route_set(&self, host: Host, tos: u8) -> (&[AtomicU32; WAYS], u32) {
        let print = fingerprint(host, tos.into());
        let (sets, _) = self.header().routes.as_chunks();
        (&sets[(print >> 32) as usize % sets.len()], (print as u32).max(1))
    }

    /// Whether a send from `local` to `host` needs no checking.
    #[inline(always)]
    pub(super) fn knows_route(&self, local: Host, host: Host, tos: u8) -> bool {
        host == local || {
            let (set, tag) = self.route_set(host, tos);
            set.iter().any(|slot| slot.load(Relaxed) == tag)
        }
    }

    fn remember_route(&self, host: Host, tos: u8) {
        let (set, tag) = self.route_set(host, tos);
        // The oldest falls off the end. A race can only lose an entry, which is asked for again.
        set.iter().fold(tag, |newer, slot| slot.swap(newer, Relaxed));
    }
}

impl Handle<'_> {
    #[cold]
    pub(super) fn find_route(self, local: Host, host: Host, tos: u8, mode: Mode) -> Result<()> {
        if !host.is_unicast() {
            return Err(Error::refused(Refusal::InvalidAddress));
        }
        if host.is_ipv4() != local.is_ipv4() {
            return Err(Error::refused(Refusal::MixedFamilies));
        }
        if host.is_link_local() && local.is_link_local() && host.scope() != local.scope() {
            return Err(Error::OTHER_LINK);
        }
        let mut waiter = Waiter::new(self, &self.endpoint.header().signals.control, mode);
        let blocks = waiter.may_block()?;
        let limit = if blocks { self.write_timeout() } else { Some(NONBLOCKING_PATIENCE) };
        let patience = Patience { limit, queues: blocks };
        if self.request_within(Request::Route { host, tos }, &mut waiter, patience)?.is_some() {
            self.remember_route(host, tos);
        } else if blocks {
            return Err(Error::DAEMON_TIMED_OUT);
        }
        Ok(())
    }
}

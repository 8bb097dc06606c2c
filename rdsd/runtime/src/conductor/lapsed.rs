//! Linux takes the IPv6 addresses from an interface that is set down, and they are tentative for a
//! moment when they are given back. With paths, sessions outlive both, as they do with IPv4.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rds_proto::Host;

use crate::netlink::{Configured, Kernel};

/// How long whoever configures an interface has to give its addresses back, once it has a carrier.
const GRACE: Duration = Duration::from_secs(10);

/// The addresses that are kept although the host lacks them, and until when, if that is known.
#[derive(Default)]
pub(super) struct Lapsed(BTreeMap<Host, Option<Instant>>);

impl Lapsed {
    /// Puts into `found` what is to be kept of the addresses that were there `before`.
    pub fn keep(
        &mut self,
        before: &[Configured],
        found: &mut Vec<Configured>,
        kernel: &mut Kernel,
    ) {
        let (now, known) = (Instant::now(), std::mem::take(&mut self.0));
        let places: BTreeMap<_, _> =
            found.iter().enumerate().map(|(at, it)| (it.host, at)).collect();
        let is_at_risk =
            |it: &&Configured| !it.host.is_ipv4() && !it.host.is_link_local() && !it.is_tentative;
        for old in before.iter().filter(is_at_risk) {
            if let Some(new) = places.get(&old.host).map(|&at| &mut found[at]) {
                new.is_tentative &= new.is_duplicate || new.interface != old.interface;
                continue;
            }
            let until = match known.get(&old.host) {
                None if kernel.is_set_down(old.interface) => None,
                None => continue,
                Some(until) if kernel.has_carrier(old.interface) => {
                    Some(until.unwrap_or(now + GRACE))
                }
                Some(_) => None,
            };
            if until.is_none_or(|until| now < until) {
                self.0.insert(old.host, until);
                found.push(old.clone());
            }
        }
    }

    /// Whether one has been kept for long enough.
    pub fn has_overdue(&self) -> bool {
        self.0.values().flatten().any(|&until| until <= Instant::now())
    }
}

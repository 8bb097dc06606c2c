//! Questions about addresses that the host has, and that an HCA may be about to take up.
//!
//! The kernel gives a RoCE port its GID a moment after it has added the address, and the daemon would
//! find that only at its next tick.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use rds_proto::Host;

use super::lookout::Question;

/// For this long after an address has come, a question about it waits for an HCA.
const GID_DELAY: Duration = Duration::from_millis(500);
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
/// A pause is this many times as long as the look before it, so clients cannot keep the conductor
/// looking.
const PAUSE_FACTOR: u32 = 20;

#[derive(Default)]
pub(super) struct Newcomers {
    /// Until when to wait for each address that has just come.
    expected: BTreeMap<Host, Instant>,
    waiting: Vec<Question>,
    next_look: Option<Instant>,
}

impl Newcomers {
    pub fn expect(&mut self, hosts: impl Iterator<Item = Host>, now: Instant) {
        self.expected.retain(|_, until| now < *until);
        self.expected.extend(hosts.map(|host| (host, now + GID_DELAY)));
    }

    pub fn add(&mut self, question: Question) {
        self.waiting.push(question);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next_look.filter(|_| !self.waiting.is_empty())
    }

    /// The addresses to look for now.
    pub fn due(&self, now: Instant) -> BTreeSet<Host> {
        let is_due = self.next_look.is_none_or(|at| at <= now);
        self.waiting.iter().take_while(|_| is_due).map(|(host, _)| *host).collect()
    }

    /// After a look that began at `start`: answers all but those that must go on waiting.
    pub fn conclude(&mut self, start: Instant, lacks_hca: impl Fn(Host) -> bool) {
        let is_expected = |host: &Host| self.expected.get(host).is_some_and(|&until| start < until);
        let is_over = |(host, _): &mut Question| !(is_expected(host) && lacks_hca(*host));
        self.waiting.extract_if(.., is_over).for_each(|(_, then)| then());
        self.next_look = Some(start + SHORTEST_PAUSE.max(start.elapsed() * PAUSE_FACTOR));
    }
}

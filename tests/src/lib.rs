//! Support for the whole-system tests: daemons, network namespaces, guests and checked traffic.
//!
//! Everything here panics, with the cause, where a test could not go on. `docs/testing.md` has
//! the layout.

pub mod admin;
mod allocations;
pub mod atomics;
pub mod bulk;
pub mod checks;
mod cluster;
mod daemon;
mod guests;
mod handover;
pub mod incast;
mod interruptions;
pub mod keys;
mod netlink;
mod network;
mod process;
pub mod rails;
pub mod raw_client;
mod readiness;
pub mod released;
pub mod remote;
pub mod scripted_peer;
mod stack;
mod strict;
pub mod traffic;

use std::net::IpAddr;
use std::time::{Duration, Instant};

pub use allocations::Allocations;
pub use cluster::{Cluster, Load, Member};
pub use daemon::{Daemon, DaemonBuilder};
pub use guests::{Lab, NATIVE, Node};
pub use interruptions::uninterrupted;
pub use netlink::{Interface, withhold_notices};
pub use network::{Host, Network, on_network};
pub use process::{Process, Usage, as_user, built, repository, run, sh};
pub use readiness::Readiness;
pub use stack::{Endpoint, Stack, close_now, errno};
pub use strict::{Injection, StrictDevice};

/// Makes doc tests of the manual's Rust examples.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/testing.md")]
struct Manual;

/// How long a test waits for something that should happen at once. Emulated guests on a busy
/// machine are slow, and speed is not what tests assert.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Parses an address.
#[track_caller]
pub fn ip(text: &str) -> IpAddr {
    text.parse().expect("an IP address")
}

/// Polls until `probe` gives a value, for at most [`PATIENCE`].
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        let waited = start.elapsed();
        assert!(waited < PATIENCE, "gave up after {waited:.0?} waiting for {what}");
        std::thread::sleep(
            (waited / 8).clamp(Duration::from_millis(1), Duration::from_millis(200)),
        );
    }
}

/// Polls until `holds` is true, for at most [`PATIENCE`].
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Whether this is `make soak`, which sets `RDS_TEST_SOAK`.
pub fn soaking() -> bool {
    std::env::var_os("RDS_TEST_SOAK").is_some()
}

/// Picks a count or a duration: `quick` in `make test`, `full` in `make soak`.
pub fn scale<T>(quick: T, full: T) -> T {
    if soaking() { full } else { quick }
}

/// The seed of every random choice: `RDS_TEST_SEED`, or 1.
pub fn seed() -> u64 {
    std::env::var("RDS_TEST_SEED")
        .map_or(1, |text| text.parse().expect("RDS_TEST_SEED is a number"))
}

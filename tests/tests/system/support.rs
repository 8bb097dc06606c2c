//! What several of these tests share.

use std::net::IpAddr;
use std::time::Duration;

use rds_proto::admin::SessionState;
use rds_tests::traffic::{Exchange, Plan, Sizes};
use rds_tests::{Daemon, Member, seed};

pub const MIB: u64 = 1 << 20;
/// A user with no privilege.
pub const NOBODY: u32 = 65534;
/// An address on the test network that no host has.
pub const ABSENT: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(198, 18, 0, 250));

pub fn random() -> fastrand::Rng {
    fastrand::Rng::with_seed(seed())
}

/// Sleeps for up to `most`, so that the next fault lands at a random moment.
pub fn random_pause(random: &mut fastrand::Rng, most: Duration) {
    std::thread::sleep(most.mul_f32(random.f32()));
}

pub fn is_up(daemon: &Daemon, remote: IpAddr) -> bool {
    daemon.session(remote).is_some_and(|session| session.state == SessionState::Up)
}

/// Light traffic that must go on undisturbed beside a fault.
pub fn bystander(one: &Member, other: &Member) -> Exchange {
    let plan = Plan::endless(1, Sizes::UpTo(16 << 10)).paced(Duration::from_millis(1));
    one.exchange(other, plan.on_ports_from(5000))
}

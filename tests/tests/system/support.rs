//! What several of these tests share.

use std::fs::{self, File};
use std::net::IpAddr;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use rds_proto::admin::SessionState;
use rds_tests::traffic::{Exchange, Plan, Sizes};
use rds_tests::{Daemon, Member, seed};
use rustix::fs::{SeekFrom, seek};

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

/// The parts of the daemon's stored state that have ever been written.
pub fn stored_state(daemon: &Daemon) -> Vec<u8> {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", daemon.status().pid)).unwrap();
    let is_state = |path: &PathBuf| {
        fs::read_link(path).is_ok_and(|it| it.to_string_lossy().contains("rdsd-state"))
    };
    let mut paths = descriptors.map(|entry| entry.unwrap().path());
    let (file, mut bytes) = (File::open(paths.find(is_state).unwrap()).unwrap(), Vec::new());
    let mut end = 0;
    while let Ok(start) = seek(&file, SeekFrom::Data(end)) {
        end = seek(&file, SeekFrom::Hole(start)).unwrap();
        let mut part = vec![0; (end - start) as usize];
        file.read_exact_at(&mut part, start).unwrap();
        // A page that has only been read is there too.
        bytes.extend(part.chunks(4096).filter(|page| page.iter().any(|&it| it != 0)).flatten());
    }
    bytes
}

//! The release's daemon is replaced in place, under the release's supervisor and with the
//! release's clients attached. `operations::systemd` does the same with packages and systemd.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;
use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;
use rds_tests::released::{self, Clients, Counterpart};
use rds_tests::traffic::{Plan, Sizes};
use rds_tests::{Daemon, DaemonBuilder, Load, Member, Network, built, remote, run, wait_until};
use tempfile::TempDir;

/// A path at which the release's rdsd is installed, until this code's takes its place.
pub struct Installation(TempDir);

impl Installation {
    pub fn of_the_release() -> Self {
        let installation = Self(tempfile::tempdir_in("/dev/shm").unwrap());
        installation.install(released::path("rdsd"));
        installation
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("rdsd")
    }

    /// Gives the new file's inode.
    fn install(&self, program: PathBuf) -> u64 {
        run(Command::new("install").arg(program).arg(self.path()));
        fs::metadata(self.path()).unwrap().ino()
    }

    pub fn supervised_daemon(&self) -> DaemonBuilder {
        Daemon::builder().program(self.path()).supervised()
    }

    /// Installs this code, and ends the serving process with `signal`.
    pub fn upgrade(&self, daemon: &Daemon, signal: Signal) {
        let program_of = |pid| fs::metadata(format!("/proc/{pid}/exe")).unwrap().ino();
        let new_program = self.install(built("rdsd"));
        let old = daemon.signal(signal);
        wait_until("another process", || daemon.status().pid != old);
        assert_eq!(program_of(daemon.status().pid), new_program);
        assert_ne!(
            program_of(daemon.process.pid()),
            new_program,
            "the supervisor stays the old one"
        );
    }
}

/// Upgrades `subject` under every kind of traffic with `other`, which may be `subject`.
fn upgrade_under_traffic(
    installation: &Installation,
    subject: &Member,
    other: &Member,
    signal: Signal,
) {
    let load = Load::start(subject, other, Duration::ZERO);
    let mut counterpart = Counterpart::bind(&other.daemon.stack(), other.ip(), subject.ip());
    let clients = Clients::start(&subject.daemon.socket_path(), subject.ip(), other.ip());
    counterpart.exchange_a_third();
    // The regions are made before the upgrade, and used on both sides of it.
    remote::between(subject.bind(4300).rds(), other.bind(4301).rds(), |owner| {
        assert!(owner.transfer(true, 5000));
        load.wait_for_progress();
        thread::scope(|scope| {
            scope.spawn(|| counterpart.exchange_a_third());
            installation.upgrade(&subject.daemon, signal);
        });
        load.wait_for_progress();
        assert!(owner.transfer(true, 5000) && owner.transfer(false, 70_000));
    });

    // What the new daemon lodges with the old supervisor must come back too.
    let late = subject.exchange(other, Plan::endless(1, Sizes::UpTo(4096)).on_ports_from(4200));
    subject.daemon.crash();
    late.wait_for_progress();
    counterpart.finish();
    clients.finish();
    load.wait_for_progress();
    println!("{}; {}", load.finish(), late.finish());
}

fn upgrade_two_hosts_in_turn(signal: Signal, workers: usize) {
    let installations = [(); 2].map(|()| Installation::of_the_release());
    let (_network, hosts) = Network::with_hosts::<2>();
    let mut members = [0, 1].map(|index| {
        Member::start(
            hosts[index].clone(),
            installations[index].supervised_daemon().workers(workers),
        )
    });
    let [a, b] = &members;
    upgrade_under_traffic(&installations[0], a, b, signal);
    upgrade_under_traffic(&installations[1], b, a, signal);
    for member in &mut members {
        assert!(member.daemon.terminate().success());
    }
}

#[test]
fn two_hosts_in_turn_by_sigterm() {
    upgrade_two_hosts_in_turn(Signal::SIGTERM, 1);
}

#[test]
fn two_hosts_in_turn_by_kill_9() {
    upgrade_two_hosts_in_turn(Signal::SIGKILL, 3);
}

#[test]
fn one_host_whose_sockets_talk_to_each_other() {
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let (installation, (_network, [host])) =
            (Installation::of_the_release(), Network::with_hosts());
        let member = Member::start(host, installation.supervised_daemon());
        upgrade_under_traffic(&installation, &member, &member, signal);
    }
}

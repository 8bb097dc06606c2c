//! The release's daemon is replaced in place, under the release's supervisor and with the
//! release's clients attached. `operations::systemd` does the same with packages and systemd.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;
use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;
use rds_tests::rails::{self, Fault, Pair};
use rds_tests::released::{self, Clients, Counterpart};
use rds_tests::traffic::{Plan, Sizes};
use rds_tests::{
    Daemon, DaemonBuilder, Load, Member, Network, Process, built, ip, remote, run, wait_for,
    wait_until,
};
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
fn a_session_that_the_release_began_gains_a_second_rail() {
    let installations = [(); 2].map(|()| Installation::of_the_release());
    let daemons = installations.each_ref().map(|it| it.supervised_daemon().config(rails::BRISK));
    let pair = Pair::start_each(daemons);
    let load = pair.load();
    for (installation, member) in installations.iter().zip(&pair.members) {
        installation.upgrade(&member.daemon, Signal::SIGKILL);
        member.daemon.reload(&rails::settings(""));
        load.wait_for_progress();
    }
    pair.wait_until_settled_on(0);
    pair.rails.while_faulty(Fault::CarrierLost, &pair.members[0], 0, || {
        load.wait_for_progress();
        pair.wait_until_on(1);
    });
    load.finish();
}

/// Starts `supervisor` on the member's socket, to log where its daemon does.
fn start_beside(member: &Member, supervisor: DaemonBuilder) -> Process {
    let log = fs::File::options().append(true).open(member.daemon.directory().join("log")).unwrap();
    let supervisor = supervisor.supervised().on(&member.host).tcp(member.ip());
    let mut command = supervisor.command(&member.daemon.socket_path());
    Process::spawn(command.arg("--config").arg(member.daemon.config_path()).stderr(log))
}

#[test]
fn a_new_supervisor_takes_over_from_the_releases_once_its_child_is_upgraded() {
    let (installation, (_network, [here, there])) =
        (Installation::of_the_release(), Network::with_hosts());
    let mut subject = Member::start(here, installation.supervised_daemon());
    let other = Member::start(there, Daemon::builder());
    let load = Load::start(&subject, &other, Duration::ZERO);
    let mut counterpart = Counterpart::bind(&other.daemon.stack(), other.ip(), subject.ip());
    let clients = Clients::start(&subject.daemon.socket_path(), subject.ip(), other.ip());
    counterpart.exchange_a_third();

    assert!(!start_beside(&subject, Daemon::builder()).wait().success());
    assert!(subject.daemon.log().contains("send it SIGTERM first"), "{}", subject.daemon.log());
    installation.upgrade(&subject.daemon, Signal::SIGTERM);
    // One that fails after it has been given the state, and then one that serves.
    let dying = Daemon::builder().program(built("rdsd-crash-points"));
    assert!(!start_beside(&subject, dying.env("RDSD_CRASH_AFTER_STEPS", "1")).wait().success());
    load.wait_for_progress();
    let newcomer = start_beside(&subject, Daemon::builder());
    counterpart.exchange_a_third();
    assert!(subject.daemon.process.wait().success());
    subject.daemon.process = newcomer;
    load.wait_for_progress();

    // The new supervisor has it all.
    subject.daemon.crash();
    counterpart.finish();
    clients.finish();
    load.wait_for_progress();
    println!("{}", load.finish());
}

#[test]
fn the_releases_daemon_feeds_this_supervisors_watchdog() {
    let installation = Installation::of_the_release();
    installation.install(built("rdsd"));
    let daemon = installation.supervised_daemon().env("WATCHDOG_USEC", "1500000").start();
    installation.install(released::path("rdsd"));
    let released_program = fs::metadata(installation.path()).unwrap().ino();
    daemon.crash();
    let status = wait_for("an age beyond the time-out", || {
        Some(daemon.status()).filter(|status| status.uptime_seconds >= 2)
    });
    assert_eq!(fs::metadata(format!("/proc/{}/exe", status.pid)).unwrap().ino(), released_program);

    let own = (ip("127.0.0.1"), 7).into();
    let (socket, stopped) = (daemon.stack().bind(own), daemon.stop());
    socket.send_to(b"kept", own).unwrap();
    assert_eq!(socket.recv_from(&mut [0; 8]).unwrap().0, 4);
    assert_ne!(daemon.status().pid, stopped);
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

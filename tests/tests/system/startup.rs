//! Flags, the socket file, privileges, listeners and logging.

use std::collections::BTreeSet;
use std::fs;
use std::io::Read;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rds_proto::Transport;
use rds_proto::admin::{Request, Status};
use rds_proto::client::Refusal;
use rds_tests::traffic::{Exchange, Plan};
use rds_tests::{
    Cluster, Daemon, DaemonBuilder, Host, Network, Process, admin, as_user, built, checks, ip, run,
};

use crate::support::NOBODY;

fn serves_loopback(daemon: &Daemon) {
    let end = (&daemon.stack(), ip("127.0.0.1"));
    Exchange::start(end, end, Plan::mixed(1, 20)).finish();
}

fn bind_errno(daemon: &Daemon, address: &str) -> Option<i32> {
    rds_tests::errno(&daemon.stack().try_bind((ip(address), 0).into()).expect_err("a refusal"))
}

/// Runs a daemon that must refuse to start, and gives its reason.
fn refusal(daemon: DaemonBuilder, socket: &Path) -> String {
    let mut process = Process::spawn(daemon.command(socket).stderr(Stdio::piped()));
    assert!(process.wait().code().is_some_and(|code| code != 0));
    let mut reason = String::new();
    process.0.stderr.take().unwrap().read_to_string(&mut reason).unwrap();
    reason
}

#[test]
fn starts_over_a_stale_socket_file() {
    let mut daemon = Daemon::builder().start();
    daemon.process.kill();
    assert!(fs::metadata(daemon.socket_path()).unwrap().file_type().is_socket());
    assert!(daemon.try_status().is_err());
    daemon.restart_from_nothing();
    serves_loopback(&daemon);
}

#[test]
fn refuses_a_path_where_a_daemon_is_live() {
    // One supervisor takes over from another, as `operations::takeover` shows.
    for (live, rivals) in [(Daemon::builder(), 2), (Daemon::builder().supervised(), 1)] {
        let live = live.start();
        let (pid, path) = (live.status().pid, live.socket_path());
        for rival in [Daemon::builder(), Daemon::builder().supervised()].into_iter().take(rivals) {
            let reason = refusal(rival, &path);
            assert!(reason.contains(path.to_str().unwrap()), "{reason}");
        }
        assert_eq!(live.status().pid, pid);
        serves_loopback(&live);
    }
}

#[test]
fn leaves_a_file_that_is_not_a_socket_alone() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("notes");
    fs::write(&path, "precious").unwrap();
    let reason = refusal(Daemon::builder(), &path);
    assert!(reason.contains(path.to_str().unwrap()), "{reason}");
    assert_eq!(fs::read_to_string(&path).unwrap(), "precious");
}

#[test]
fn daemons_on_different_paths_share_nothing() {
    let host = Host::isolated();
    let daemons = [(); 2].map(|()| Daemon::builder().on(&host).start());
    let open_files = |daemon: &Daemon| -> BTreeSet<PathBuf> {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", daemon.status().pid)).unwrap();
        let is_file = |path: &PathBuf| fs::metadata(path).is_ok_and(|file| file.is_file());
        descriptors
            .filter_map(|entry| fs::read_link(entry.ok()?.path()).ok())
            .filter(is_file)
            .collect()
    };
    let [one, other] = daemons.each_ref().map(open_files);
    assert!(!one.is_empty() && one.is_disjoint(&other), "{one:?} and {other:?}");
    // Not even a port space.
    let _sockets =
        daemons.each_ref().map(|daemon| daemon.stack().bind((ip("127.0.0.1"), 7).into()));
}

#[test]
fn needs_no_root() {
    // The checkout may be in a directory that only its owner can enter.
    let directory = tempfile::tempdir().unwrap();
    fs::set_permissions(&directory, fs::Permissions::from_mode(0o755)).unwrap();
    run(Command::new("install").arg(built("rdsd")).arg(directory.path()));
    let daemon = Daemon::builder().program(directory.path().join("rdsd")).supervised();
    let cluster = Cluster::start(daemon.through(&[
        "setpriv",
        "--reuid=65534",
        "--regid=65534",
        "--clear-groups",
    ]));
    let [a, b] = &cluster.members;
    assert_eq!(fs::metadata(a.daemon.socket_path()).unwrap().uid(), NOBODY);
    as_user(NOBODY, NOBODY, || {
        a.exchange(b, Plan::mixed(2, 20)).finish();
        let reset =
            admin::request::<u64>(&a.daemon.socket_path(), &Request::Reset { peer: b.ip() });
        assert_eq!(reset.expect("the daemon's own user may change things"), 1);
    });
}

#[test]
fn raises_its_descriptor_limit() {
    let daemon = Daemon::builder().through(&["prlimit", "--nofile=64:1000"]).start();
    let limits = fs::read_to_string(format!("/proc/{}/limits", daemon.status().pid)).unwrap();
    let line = limits.lines().find_map(|line| line.strip_prefix("Max open files")).unwrap();
    assert_eq!(line.split_whitespace().collect::<Vec<_>>(), ["1000", "1000", "files"]);
    let sockets: Vec<_> =
        (0..100).map(|_| daemon.stack().bind((ip("127.0.0.1"), 0).into())).collect();
    assert_eq!(daemon.status().sockets.len(), sockets.len());
}

#[test]
fn tcp_addresses_in_127_8_make_the_rest_peers() {
    let host = Host::isolated();
    let [a, b] = ["127.0.0.2", "127.0.0.3"].map(|own| Daemon::builder().on(&host).tcp(own).start());
    assert_eq!(bind_errno(&a, "127.0.0.1"), Some(libc::EADDRNOTAVAIL));
    assert_eq!(bind_errno(&a, "127.0.0.3"), Some(libc::EADDRNOTAVAIL));
    Exchange::start(
        (&a.stack(), ip("127.0.0.2")),
        (&b.stack(), ip("127.0.0.3")),
        Plan::mixed(2, 20),
    )
    .finish();
    assert_eq!(a.session(ip("127.0.0.3")).unwrap().transport, Transport::Tcp);
}

#[test]
fn listens_on_the_listed_addresses_only() {
    let (_network, [host]) = Network::with_hosts();
    host.sh("ip addr add 198.18.5.1/24 dev eth0; ip -6 addr flush dev eth0 scope link");
    let cases: [(&[&str], &[&str]); 6] = [
        (&[], &[]),
        (&["198.18.0.1"], &["198.18.0.1"]),
        (&["198.18.5.0/24"], &["198.18.5.1"]),
        (&["0.0.0.0/1", "198.18.5.1"], &["127.0.0.1", "198.18.5.1"]),
        (&["198.18.0.1", "fd00:18::/64"], &["198.18.0.1", "[fd00:18::1]"]),
        (&["eth0"], &["198.18.0.1", "198.18.5.1", "[fd00:18::1]"]),
    ];
    for (selectors, addresses) in cases {
        let _daemon =
            selectors.iter().fold(Daemon::builder().on(&host), DaemonBuilder::tcp).start();
        // No waiting: the daemon answers only once it listens.
        let listeners = host.sh("ss -Hltn | awk '{print $4}' | LC_ALL=C sort");
        let expected: Vec<_> = addresses.iter().map(|address| format!("{address}:16385")).collect();
        assert_eq!(listeners.lines().collect::<Vec<_>>(), expected, "--tcp {selectors:?}");
    }
}

#[test]
fn an_address_without_a_transport_cannot_be_bound() {
    let (_network, [host]) = Network::with_hosts();
    let daemon = Daemon::builder().on(&host).start();
    assert_eq!(bind_errno(&daemon, "198.18.0.1"), Some(libc::EADDRNOTAVAIL));
}

#[test]
fn says_once_that_there_is_no_hca() {
    let (_network, [host]) = Network::with_hosts();
    let daemon = Daemon::builder().on(&host).tcp("eth0").env("RUST_LOG", "info").start();
    // A new address has the daemon look at the system again.
    host.sh("ip addr add 198.18.5.1/24 dev eth0");
    rds_tests::wait_for("the new address", || {
        daemon.stack().try_bind((ip("198.18.5.1"), 0).into()).ok()
    });
    serves_loopback(&daemon);
    let log = daemon.log();
    let said = log.to_lowercase().matches("no hca").count();
    assert_eq!(said, usize::from(daemon.status().devices.is_empty()), "{log}");
}

#[test]
fn rust_log_sets_the_level() {
    let [quiet, talkative] = ["error", "debug"].map(|level| {
        let daemon = Daemon::builder().env("RUST_LOG", level).start();
        checks::ping(&daemon.stack(), ip("127.0.0.1"), ip("127.0.0.1"));
        daemon.log()
    });
    assert_eq!(quiet, "");
    assert!(talkative.contains("INFO"), "{talkative}");
}

#[test]
fn the_socket_admits_its_group_and_only_root_changes_things() {
    let daemon = Daemon::builder().through(&["sh", "-c", r#"umask 0; exec "$@""#, "-"]).start();
    let path = daemon.socket_path();
    let file = fs::metadata(&path).unwrap();
    assert_eq!(file.mode() & 0o7777, 0o660);

    as_user(NOBODY, NOBODY, || assert_eq!(bind_errno(&daemon, "127.0.0.1"), Some(libc::EACCES)));
    let reset = Request::Reset { peer: ip("198.18.0.2") };
    as_user(NOBODY, file.gid(), || {
        serves_loopback(&daemon);
        admin::request::<Status>(&path, &Request::Status).expect("members may look");
        let error = admin::request::<u64>(&path, &reset).expect_err("members may not change");
        assert_eq!(error.downcast::<Refusal>().ok(), Some(Refusal::Permission));
    });
    assert_eq!(admin::request::<u64>(&path, &reset).expect("root may"), 0);
}

#[test]
fn workers_can_be_pinned_and_kept_awake() {
    let allowed_cpus = |status: &str| {
        let line = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
        line.unwrap().trim().to_owned()
    };
    let own = allowed_cpus(&fs::read_to_string("/proc/self/status").unwrap());
    let cpu = own.rsplit([',', '-']).next().unwrap();
    let config = format!("[workers]\nalways_poll = true\ncpus = [{cpu}]");
    let (tuned, plain) = (Daemon::builder().config(&config).start(), Daemon::builder().start());
    [&tuned, &plain].into_iter().for_each(serves_loopback);
    rds_tests::wait_until("the plain worker to sleep", || plain.counter("worker_sleeps") > 0);
    assert_eq!(tuned.counter("worker_sleeps"), 0);

    let threads = fs::read_dir(format!("/proc/{}/task", tuned.status().pid)).unwrap();
    let statuses = threads.map(|task| fs::read_to_string(task.unwrap().path().join("status")));
    let workers = statuses.flatten().filter(|status| status.contains("rdsd-worker"));
    assert_eq!(workers.map(|status| allowed_cpus(&status)).collect::<Vec<_>>(), [cpu]);
}

//! `--check`, bad files, and reloads.

use std::fs;
use std::process::Command;

use rds_tests::traffic::{Exchange, Plan, Sizes};
use rds_tests::{Daemon, Network, built, errno, ip, repository, run};

use crate::support::{assert_fails, outcome, reload};

fn check(text: &str, flags: &[&str]) -> (i32, String) {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("a.toml"), text).unwrap();
    let mut command = Command::new(built("rdsd"));
    command.current_dir(&directory).env_remove("RDSD_SOCKET");
    outcome(command.args(["--check", "--config", "a.toml"]).args(flags))
}

#[test]
fn check_prints_what_the_file_and_the_flags_mean() {
    let text = "\u{feff}tcp = 'LO'\r\n[workers]\r\ncount = 2\r\n[rdma]\r\nsend_pool = 1g\r\n";
    let meaning = "tcp = [\"lo\"]\nworkers.count = 5\nrdma.send_pool = \"1 GiB\"\n";
    assert_eq!(
        check(text, &["--workers", "5"]),
        (0, format!("# The configuration is valid.\n{meaning}"))
    );
}

#[test]
fn the_manuals_example_of_mistakes_is_true() {
    let (status, text) = check("[limits]\nsokets = 100\n[timeouts]\npeer = 10\n", &[]);
    let manual = fs::read_to_string(repository().join("docs/configuration.md")).unwrap();
    assert_eq!((status, text.lines().count()), (78, 2));
    assert!(manual.contains(&text.replace("a.toml", "bad.toml")), "{text}");
}

#[test]
fn a_bad_file_or_flag_keeps_the_daemon_from_starting() {
    for builder in [Daemon::builder(), Daemon::builder().supervised()] {
        let mut daemon = builder.clone().config("\nworker = 3").spawn();
        assert_eq!(daemon.process.wait().code(), Some(78));
        assert!(daemon.log().contains("rdsd.toml:2: unknown key worker"), "{}", daemon.log());

        let (socket, absent) = (daemon.socket_path(), daemon.directory().join("absent.toml"));
        assert_fails(
            builder.command(&socket).arg("--config").arg(absent),
            78,
            "absent.toml: cannot read",
        );
        assert_fails(builder.command(&socket).args(["--workers", "0"]), 2, "1 to 64");
        assert_fails(builder.command(&socket).args(["--tcp", "10.0.0.300"]), 2, "not an address");
        assert!(!socket.exists());
    }
}

#[test]
fn a_reload_applies_what_it_can_and_names_the_rest() {
    let (_network, [host]) = Network::with_hosts();
    // The supervisor is signalled, and must pass that on.
    let daemon = Daemon::builder().on(&host).supervised().config("version = 1").start();
    let (pid, bind) = (daemon.status().pid, |ip| daemon.stack().try_bind((ip, 0).into()));
    let end = (&daemon.stack(), ip("127.0.0.1"));
    let load = Exchange::start(end, end, Plan::endless(1, Sizes::UpTo(4096)));
    assert!(bind(host.ipv4()).is_err());

    let good =
        "tcp = ['eth0']\nallow_peers = ['198.18.0.0/24']\nworkers.count = 2\nlimits.sockets = 3";
    let log = reload(&daemon, good);
    assert!(log.contains("tcp is now [\"eth0\"]"), "{log}");
    assert!(log.contains("workers.count stays 1: 2 needs a restart"), "{log}");
    let third = rds_tests::wait_for("the address", || bind(host.ipv4()).ok());
    assert_eq!(errno(&bind(host.ipv4()).unwrap_err()), Some(libc::ENFILE));

    let log = reload(&daemon, "allow_peers = []\nlimits.sockets = many");
    assert!(log.contains("rdsd.toml:2: limits.sockets") && log.contains("not reloaded"), "{log}");
    let status = daemon.status();
    assert_eq!((status.pid, status.workers), (pid, 1));
    assert_eq!(status.allowed_peers, ["198.18.0.0/24"]);

    drop(third);
    reload(&daemon, "");
    assert!(daemon.status().allowed_peers.is_empty());
    rds_tests::wait_until("the listener to close", || host.sh("ss -Hltn").is_empty());
    load.wait_for_progress();
    load.finish();
}

#[test]
fn the_man_page_has_every_flag() {
    let page =
        fs::read_to_string(repository().join("packaging/man/rdsd.8")).unwrap().replace('\\', "");
    let help = run(Command::new(built("rdsd")).arg("--help"));
    let flags: Vec<_> = help.split_whitespace().filter(|word| word.starts_with("--")).collect();
    assert!(flags.len() >= 6 && flags.iter().all(|flag| page.contains(flag)), "{flags:?}");
}

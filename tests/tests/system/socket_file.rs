//! A socket file that is lost or taken, and the name that tells a namespace which daemon serves it.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use rds_proto::admin::{Request, Status};
use rds_tests::{Daemon, DaemonBuilder, Host, Process, Stack, admin, checks, ip};
use rds_tests::{wait_for, wait_until};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::support::NOBODY;

fn status_at(path: &Path) -> Status {
    wait_for("a daemon at the path", || admin::request(path, &Request::Status).ok())
}

fn start_at(daemon: DaemonBuilder, path: &Path) -> Process {
    let process = Process::spawn(&mut daemon.env("RUST_LOG", "error").command(path));
    status_at(path);
    process
}

fn inode(path: &Path) -> u64 {
    fs::metadata(path).unwrap().ino()
}

fn listen_at(path: &Path) -> Socket {
    let socket = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None).unwrap();
    socket.bind(&SockAddr::unix(path).unwrap()).unwrap();
    socket.listen(4096).unwrap();
    socket
}

/// The abstract names that the daemons on `host` hold. None may be listening.
fn beacons(host: &Host) -> Vec<String> {
    let table = host.sh("cat /proc/net/unix");
    let lines = table.lines().filter_map(|line| line.split_once(" @rdsd-at:"));
    lines
        .inspect(|(fields, _)| assert!(fields.contains(" 00000000 0005 01 "), "{fields}"))
        .map(|(_, name)| name.to_owned())
        .collect()
}

fn beacon_of(path: &Path) -> String {
    let file = fs::metadata(path).unwrap();
    let name = format!("{}:{}:{}", file.dev(), file.ino(), path.display());
    name.chars().take(108 - "\0rdsd-at:".len()).collect()
}

#[test]
fn is_made_again_as_it_was_with_its_directory() {
    let (host, root) = (Host::isolated(), tempfile::tempdir_in("/dev/shm").unwrap());
    // The beacon has no room for all of this.
    let directory = root.path().join("d".repeat(75));
    let path = directory.join("sock");
    fs::create_dir(&directory).unwrap();
    fs::set_permissions(&directory, Permissions::from_mode(0o2750)).unwrap();
    chown(&directory, None, Some(NOBODY)).unwrap();
    let daemon = start_at(Daemon::builder().on(&host), &path);
    let access =
        || [&directory, &path].map(|it| fs::metadata(it).map(|it| (it.mode(), it.gid())).unwrap());
    assert_eq!(beacons(&host), [beacon_of(&path)]);
    let before = access();
    fs::rename(&directory, root.path().join("old")).unwrap();
    assert_eq!(status_at(&path).pid, daemon.pid());
    assert_eq!(access(), before);
    assert_eq!(beacons(&host), [beacon_of(&path)]);
    checks::ping(&Stack::Rdsd(path), ip("127.0.0.1"), ip("127.0.0.1"));
}

#[test]
fn a_reload_makes_it_again_and_the_store_keeps_the_new_one() {
    let daemon = Daemon::builder().config("version = 1").supervised().start();
    let (path, socket) = (daemon.socket_path(), daemon.stack().bind((ip("127.0.0.1"), 0).into()));
    fs::remove_file(&path).unwrap();
    daemon.reload("version = 1");
    let log = daemon.log();
    assert!(log.split_once("reloaded").unwrap().0.contains("is made again"), "{log}");
    // The link keeps a later file from getting the same number.
    let link = daemon.directory().join("link");
    fs::hard_link(&path, &link).unwrap();
    daemon.crash();
    checks::ping_from(&socket, ip("127.0.0.1"));
    assert_eq!(daemon.status().problems, [""; 0]);
    assert_eq!(inode(&path), inode(&link));
}

#[test]
fn a_daemon_that_ends_leaves_the_file_of_another() {
    for first in [Daemon::builder(), Daemon::builder().supervised()] {
        let mut first = first.start();
        let path = first.socket_path();
        let second = first.while_stopped(|| {
            fs::remove_file(&path).unwrap();
            start_at(Daemon::builder(), &path)
        });
        let file = inode(&path);
        assert!(first.terminate().success());
        assert_eq!((inode(&path), status_at(&path).pid), (file, second.pid()));
    }
}

#[test]
fn a_path_that_is_taken_is_a_problem_until_it_is_free() {
    let daemon = Daemon::builder().config("version = 1").supervised().start();
    let (path, socket) = (daemon.socket_path(), daemon.stack().bind((ip("127.0.0.1"), 0).into()));
    let [link, rivals] = ["link", "rival"].map(|name| daemon.directory().join(name));
    fs::hard_link(&path, &link).unwrap();
    // A daemon that has yet to listen must not be taken for a dead one.
    let rival = Socket::new(Domain::UNIX, Type::SEQPACKET, None).unwrap();
    rival.bind(&SockAddr::unix(&rivals).unwrap()).unwrap();
    let rivals_file = inode(&rivals);
    fs::rename(&rivals, &path).unwrap();
    daemon.process.signal(Signal::SIGHUP);
    let warns = |status: &Status| status.problems.concat().contains("another rdsd");
    let pid = wait_for("the warning", || Some(status_at(&link)).filter(warns)).pid;

    // Its stored listener has the path as its name, and the file is not its own.
    rival.listen(16).unwrap();
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid as i32), Signal::SIGKILL).unwrap();
    wait_for("a restart", || Some(status_at(&link)).filter(|it| it.pid != pid && warns(it)));
    checks::ping_from(&socket, ip("127.0.0.1"));
    assert_eq!(inode(&path), rivals_file);

    drop(rival);
    wait_until("the path to be taken back", || daemon.try_status().is_ok());
    assert_eq!(daemon.status().problems, [""; 0]);
}

#[test]
fn a_stored_listener_with_a_full_backlog_is_not_taken_for_another_daemon() {
    let root = tempfile::tempdir_in("/dev/shm").unwrap();
    let path = root.path().join("sock");
    let listener = listen_at(&path);
    let connect = || {
        let client = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)?;
        client.connect(&SockAddr::unix(&path)?)
    };
    while connect().is_ok() {}
    let (file, stored) = (inode(&path), vec![("rdsd-listener".into(), listener.into())]);
    let _daemon = start_at(Daemon::builder().inheriting(stored), &path);
    assert_eq!((inode(&path), status_at(&path).problems), (file, Vec::new()));
}

#[test]
fn a_stored_listener_is_known_by_its_file_and_not_by_its_name() {
    let (host, root) = (Host::isolated(), tempfile::tempdir_in("/dev/shm").unwrap());
    let [old, new]: [PathBuf; 2] = ["old", "new"].map(|name| root.path().join(name));
    let listener = listen_at(&old);
    fs::hard_link(&old, &new).unwrap();
    let stored = vec![("rdsd-listener".into(), listener.into())];
    let _daemon = start_at(Daemon::builder().on(&host).inheriting(stored), &new);
    assert_eq!(inode(&new), inode(&old));
    assert_eq!(status_at(&new).problems, [""; 0]);
    assert_eq!(beacons(&host), [beacon_of(&new)]);
}

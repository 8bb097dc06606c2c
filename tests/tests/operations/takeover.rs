//! A new supervisor takes over from a running one. `release::upgrade` has the release's.

use std::fs::{self, File, Permissions};
use std::io::Read;
use std::net::TcpListener;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rds_tests::traffic::{Exchange, Plan, Sizes};
use rds_tests::{
    Cluster, Daemon, DaemonBuilder, Endpoint, Host, Load, PATIENCE, Process, built, ip,
    uninterrupted, wait_for, wait_until,
};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::supervision::is_stopped;
use crate::support::{Background, assert_fails, public_copy};

const AS_NOBODY: &[&str] = &["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];

fn supervised() -> DaemonBuilder {
    Daemon::builder().supervised().env("RUST_LOG", "info")
}

fn door(daemon: &Daemon) -> PathBuf {
    daemon.directory().join("rdsd.sock.takeover")
}

fn beside(daemon: &Daemon, newcomer: DaemonBuilder) -> Command {
    let mut command = newcomer.command(&daemon.socket_path());
    command.arg("--config").arg(daemon.config_path());
    command
}

/// Starts a newcomer that logs where the daemon does, so that its panics are noticed too.
fn start_beside(daemon: &Daemon, newcomer: DaemonBuilder) -> Process {
    let log = File::options().append(true).open(daemon.directory().join("log")).unwrap();
    Process::spawn(beside(daemon, newcomer).stderr(log))
}

#[track_caller]
fn take_over(daemon: &mut Daemon, newcomer: DaemonBuilder) {
    let mut newcomer = start_beside(daemon, newcomer);
    let status = wait_for("the old supervisor to end", || {
        assert_eq!(newcomer.ended(), None, "the newcomer ended");
        daemon.process.ended()
    });
    assert!(status.success(), "{status}");
    daemon.process = newcomer;
}

fn traffic(daemon: &Daemon) -> Exchange {
    let end = (&daemon.stack(), ip("127.0.0.1"));
    Exchange::start(end, end, Plan::endless(1, Sizes::UpTo(4096)).paced(Duration::from_millis(1)))
}

/// Enough for two batches. Each has a message for itself.
fn many_sockets(daemon: &Daemon) -> Vec<Endpoint> {
    let bind = |_| daemon.stack().bind((ip("127.0.0.1"), 0).into());
    let sockets: Vec<_> = (0..130).map(bind).collect();
    for socket in &sockets {
        socket.send_to(b"old", socket.rds().local_addr().unwrap()).unwrap();
    }
    sockets
}

fn check_sockets(sockets: Vec<Endpoint>) {
    for socket in sockets {
        socket.send_to(b"newer", socket.rds().local_addr().unwrap()).unwrap();
        assert_eq!([(); 2].map(|()| socket.recv_from(&mut [0; 8]).unwrap().0), [3, 5]);
    }
}

/// Waits until the daemon has logged `phrase` since its log had the length `start`.
#[track_caller]
fn wait_for_line(daemon: &Daemon, start: usize, phrase: &str) {
    wait_until(phrase, || daemon.log()[start..].contains(phrase));
}

#[test]
fn traffic_goes_on_through_takeovers_into_and_out_of_a_container() {
    let mut cluster = Cluster::start(supervised());
    let [a, b] = &mut cluster.members;
    let (load, sockets) = (Load::start(a, b, Duration::ZERO), many_sockets(&a.daemon));
    let plain = supervised().on(&a.host).tcp(a.ip());
    let contained = plain.clone().through(&["unshare", "--pid", "--kill-child", "--mount-proc"]);
    for newcomer in [contained.clone(), contained, plain] {
        load.wait_for_progress();
        take_over(&mut a.daemon, newcomer);
    }
    load.wait_for_progress();
    // The last supervisor has it all.
    a.daemon.crash();
    load.wait_for_progress();
    check_sockets(sockets);
    println!("{}", load.finish());
    assert!(a.daemon.terminate().success());
    assert!(!a.daemon.socket_path().exists() && !door(&a.daemon).exists());
}

#[test]
fn the_sockets_directory_may_have_another_path_in_the_new_container() {
    let (mut daemon, inside) = (supervised().start(), tempfile::tempdir().unwrap());
    let (traffic, file) = (traffic(&daemon), fs::metadata(daemon.socket_path()).unwrap().ino());
    let (old, new) = (daemon.directory().display(), inside.path().display());
    let script = format!("mount --bind {old} {new}; mount -t tmpfs none {old}; exec \"$@\"");
    let newcomer = supervised().through(&["unshare", "--mount", "sh", "-ec", &script, "-"]);
    let socket = inside.path().join("rdsd.sock");
    let newcomer = Background::spawn(&mut newcomer.arg("--config=/dev/null").command(&socket));
    assert!(daemon.process.wait().success());
    assert_eq!(newcomer.process.children(), [daemon.status().pid]);
    assert_eq!(fs::metadata(daemon.socket_path()).unwrap().ino(), file);
    // And back, through the same door.
    let _third = start_beside(&daemon, supervised());
    assert_eq!(newcomer.finish().0, 0);
    traffic.wait_for_progress();
    traffic.finish();
}

#[test]
fn a_newcomer_that_cannot_listen_on_tcp_leaves_the_old_one_serving() {
    let host = Host::isolated();
    let daemon = supervised().on(&host).start();
    let _squatter = host.enter(|| TcpListener::bind("127.0.0.2:16385")).unwrap();
    assert_fails(&mut beside(&daemon, supervised().on(&host).tcp("127.0.0.2")), 1, "127.0.0.2");
    assert_eq!([daemon.status().pid], *daemon.process.children());
}

#[test]
fn newcomers_that_come_at_once_take_over_in_turn() {
    let mut daemon = supervised().start();
    let traffic = traffic(&daemon);
    let mut all = Vec::from([(); 3].map(|()| start_beside(&daemon, supervised())));
    assert!(daemon.process.wait().success());
    wait_until("one to be left", || {
        all.retain_mut(|it| it.ended().inspect(|status| assert!(status.success())).is_none());
        all.len() == 1
    });
    daemon.process = all.remove(0);
    assert_eq!(daemon.process.children(), [daemon.status().pid]);
    traffic.wait_for_progress();
    traffic.finish();
}

#[test]
fn a_newcomer_that_cannot_serve_leaves_the_old_one_serving() {
    let mut daemon = supervised().start();
    let (traffic, sockets, first) = (traffic(&daemon), many_sockets(&daemon), daemon.status().pid);
    let with_file = |text| {
        let path = daemon.directory().join("new.toml");
        fs::write(&path, text).unwrap();
        supervised().arg("--config").arg(path).command(&daemon.socket_path())
    };
    assert_fails(&mut with_file("oops"), 78, "new.toml:1");
    assert_eq!(daemon.status().pid, first, "a mistake in the file causes no pause");

    let cramped = supervised().through(&["prlimit", "--nofile=200"]);
    let dying = supervised().program(built("rdsd-crash-points")).env("RDSD_CRASH_AFTER_STEPS", "1");
    for (mut newcomer, status, reason) in [
        (with_file("workers.cpus = [1023]"), 1, "cannot pin"),
        (beside(&daemon, cramped), 1, "ulimit -Hn"),
        (beside(&daemon, dying), 137, "the old supervisor goes on"),
    ] {
        assert_fails(&mut newcomer, status, reason);
        traffic.wait_for_progress();
        assert_eq!(daemon.process.children(), [daemon.status().pid]);
    }
    take_over(&mut daemon, supervised());
    check_sockets(sockets);
    traffic.finish();
}

#[test]
fn a_newcomer_that_cannot_read_the_state_does_not_start_empty() {
    let daemon = supervised().start();
    let sockets = many_sockets(&daemon);
    let stored = fs::read_dir(format!("/proc/{}/fd", daemon.process.pid())).unwrap().flatten();
    let is_state = |path: &PathBuf| {
        fs::read_link(path).is_ok_and(|to| to.to_string_lossy().contains("rdsd-state"))
    };
    let state = stored.map(|entry| entry.path()).find(is_state).unwrap();
    let state = File::options().read(true).write(true).open(state).unwrap();
    let mut version = [0; 8];
    state.read_exact_at(&mut version, 8).unwrap();

    // Only the newcomer sees another layout.
    let (newcomer, start) = held_after_the_handover(&daemon, supervised());
    let waiting = daemon.process.children()[0];
    kill(Pid::from_raw(waiting as i32), Signal::SIGSTOP).unwrap();
    wait_until("the old child to stop", || is_stopped(waiting));
    state.write_all_at(&999_u64.to_ne_bytes(), 8).unwrap();
    newcomer.process.signal(Signal::SIGCONT);
    let (status, text) = newcomer.finish();
    assert!(status == 1 && text.contains("layout is version 999"), "{text}");
    state.write_all_at(&version, 8).unwrap();
    kill(Pid::from_raw(waiting as i32), Signal::SIGCONT).unwrap();
    wait_for_line(&daemon, start, "this one goes on");
    check_sockets(sockets);
}

/// Starts a newcomer whose supervisor is stopped, so that its child has been given the state and
/// is held up in lodging it. The daemon must have [`many_sockets`].
fn held_after_the_handover(daemon: &Daemon, newcomer: DaemonBuilder) -> (Background, usize) {
    // A new network namespace lets only ten notifications wait.
    let (host, mut held) = (Host::isolated(), None);
    let start = daemon.while_stopped(|| {
        let newcomer = held.insert(Background::spawn(&mut beside(daemon, newcomer.on(&host))));
        newcomer.wait_for("to hand over");
        newcomer.process.signal(Signal::SIGSTOP);
        wait_until("the newcomer to stop", || is_stopped(newcomer.process.pid()));
        daemon.log().len()
    });
    wait_for_line(daemon, start, "the new supervisor has the state");
    (held.unwrap(), start)
}

#[test]
fn a_newcomer_that_is_ended_midway_leaves_the_old_one_serving() {
    let mut daemon = supervised().start();
    let (traffic, sockets) = (traffic(&daemon), many_sockets(&daemon));
    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        let (mut newcomer, start) = held_after_the_handover(&daemon, supervised());
        // The old side may die meanwhile too. Its next child must not serve.
        let killed_at = daemon.log().len();
        kill(Pid::from_raw(daemon.process.children()[0] as i32), Signal::SIGKILL).unwrap();
        wait_for_line(&daemon, killed_at, "the new supervisor has the state");
        assert!(!daemon.log()[start..].contains("ready at"), "{}", daemon.log());

        newcomer.process.signal(signal);
        newcomer.process.signal(Signal::SIGCONT);
        newcomer.process.wait();
        wait_for_line(&daemon, start, "this one goes on");
        traffic.wait_for_progress();
        assert_eq!(daemon.process.ended(), None);
    }
    check_sockets(sockets);
    traffic.finish();
}

#[test]
fn a_caller_that_says_something_else_or_breaks_off_changes_nothing() {
    let daemon = supervised().start();
    let (traffic, first) = (traffic(&daemon), daemon.status().pid);
    let say = |text: &str| {
        let mut caller = Socket::new(Domain::UNIX, Type::SEQPACKET, None).unwrap();
        caller.set_read_timeout(Some(PATIENCE)).unwrap();
        caller.connect(&SockAddr::unix(door(&daemon)).unwrap()).unwrap();
        caller.send(text.as_bytes()).unwrap();
        let mut answer = [0; 256];
        let length = uninterrupted(|| caller.read(&mut answer)).unwrap();
        (caller, String::from_utf8_lossy(&answer[..length]).into_owned())
    };
    assert!(say("hello 999").1.starts_with("refused "));
    assert_eq!(daemon.status().pid, first);
    for next in ["more", "nonsense"] {
        let (caller, answer) = say("hello 1");
        assert!(answer.starts_with("total "), "{answer}");
        caller.send(next.as_bytes()).unwrap();
        drop(caller);
        traffic.wait_for_progress();
        daemon.status();
    }
    traffic.finish();
}

#[test]
fn a_supervisor_whose_daemon_no_longer_starts_can_be_replaced() {
    let mut daemon = supervised().config("version = 1").start();
    let sockets = many_sockets(&daemon);
    fs::write(daemon.config_path(), "oops").unwrap();
    daemon.crash();
    wait_for_line(&daemon, 0, "exited with status 1");
    let mut newcomer = supervised().arg("--config").arg("/dev/null").command(&daemon.socket_path());
    let _newcomer = Background::spawn(&mut newcomer);
    assert!(daemon.process.wait().success());
    check_sockets(sockets);
}

#[test]
fn only_root_or_the_daemons_user_may_take_over() {
    let (_directory, program) = public_copy("rdsd");
    let nobody = supervised().program(&program).through(AS_NOBODY);
    let mut daemon = nobody.clone().start();
    let (traffic, first) = (traffic(&daemon), daemon.status().pid);
    assert_eq!(fs::metadata(door(&daemon)).unwrap().permissions().mode() & 0o777, 0o600);
    // A member of the daemon's group is kept out by the file's mode, and failing that by the daemon.
    let launcher = ["setpriv", "--reuid=65533", "--regid=65534", "--clear-groups"];
    for mode in [None, Some(0o666)] {
        mode.inspect(|&mode| {
            fs::set_permissions(door(&daemon), Permissions::from_mode(mode)).unwrap()
        });
        let member = supervised().program(&program).through(&launcher);
        assert_fails(&mut beside(&daemon, member), 1, "only root or its own user");
    }
    assert_eq!(daemon.status().pid, first);
    take_over(&mut daemon, nobody);
    take_over(&mut daemon, supervised());
    traffic.wait_for_progress();
    traffic.finish();
}

#[test]
fn a_daemon_with_no_supervisor_is_not_taken_over_and_takes_over_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let systemd = UnixDatagram::bind(directory.path().join("notify")).unwrap();
    let unit = Daemon::builder()
        .env("NOTIFY_SOCKET", systemd.local_addr().unwrap().as_pathname().unwrap());
    for (running, newcomer, reason) in [
        (Daemon::builder(), supervised(), "running without --supervise"),
        (unit, supervised(), "systemctl restart rdsd"),
        (supervised(), Daemon::builder(), "another rdsd is already running"),
    ] {
        let daemon = running.start();
        let first = daemon.status().pid;
        assert_fails(&mut beside(&daemon, newcomer), 1, reason);
        assert_eq!(daemon.status().pid, first);
    }
}

#[test]
fn the_longest_path_can_be_taken_over_even_after_its_door_was_deleted() {
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    let room = 107 - directory.path().as_os_str().len() - "//s".len();
    let socket = directory.path().join("d".repeat(room)).join("s");
    let door = socket.with_extension("takeover");
    let start = || Background::spawn(&mut supervised().arg("--config=/dev/null").command(&socket));
    let mut old = start();
    old.wait_for("ready at");
    fs::remove_file(&door).unwrap();
    wait_until("a new door", || door.exists());
    let mut new = start();
    new.wait_for("took over");
    assert_eq!(old.finish().0, 0);
}

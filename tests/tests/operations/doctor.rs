//! Each of doctor's findings, by causing it.

use std::fs::{self, Permissions};
use std::io::Read;
use std::net::{IpAddr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::process::Command;

use nix::sys::signal::Signal;
use rds_proto::admin::Status;
use rds_proto::client::{Answer, Opening, Refusal};
use rds_tests::{
    Cluster, Daemon, Member, Network, PATIENCE, admin, built, ip, sh, uninterrupted, wait_until,
};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::support::{
    Background, NOBODY, assert_row, outcome, public_copy, rdsctl, reload, setpriv,
};

/// Runs doctor until it has that finding, with `fix` in the next line. A fault, and only a fault,
/// must make it fail.
#[track_caller]
pub fn expect(command: impl Fn() -> Command, finding: &str, fix: &str) {
    let mut last = String::new();
    wait_until(finding, || {
        let (status, text) = outcome(&mut command());
        assert_eq!(status, i32::from(text.contains("FAIL")), "{text}");
        let squeeze = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
        let lines: Vec<_> = text.lines().map(squeeze).collect();
        let found = lines.windows(2).any(|pair| pair[0].contains(finding) && pair[1].contains(fix));
        if !found && last != text {
            println!("No {finding:?} yet in:\n{text}");
            last = text;
        }
        found
    });
}

pub fn doctor<'a>(daemon: &'a Daemon, arguments: &'a str) -> impl Fn() -> Command + 'a {
    move || {
        let mut command = daemon.rdsctl();
        command.arg("doctor").args(arguments.split_whitespace());
        command
    }
}

#[test]
fn a_healthy_pair_has_no_finding() {
    let cluster = Cluster::start(Daemon::builder().supervised());
    let [a, _] = &cluster.members;
    let text = rdsctl(&a.daemon, "doctor 198.18.0.2 -W 60");
    assert_row(&text, "ok peer 198.18.0.2 answers 198.18.0.1 in");
    assert_row(&text, "by tcp; its RDS is rdsd");
    // The machine's own HCAs and modules are not this test's to judge.
    let is_ours =
        |line: &&str| !["devices", "kernel", "addresses"].iter().any(|topic| line.contains(topic));
    assert!(!text.lines().filter(is_ours).any(|line| line.starts_with("warn")), "{text}");
}

#[test]
fn finds_a_daemon_that_is_absent_dead_or_stuck() {
    let mut daemon = Daemon::builder().start();
    expect(doctor(&daemon, ""), "warn daemon it has no descriptor store", "--supervise");
    daemon.process.signal(Signal::SIGSTOP);
    expect(doctor(&daemon, ""), "no daemon answers", "rdsd --check");
    daemon.process.kill();
    expect(doctor(&daemon, ""), "FAIL daemon no rdsd listens", "systemctl start rdsd");
    fs::remove_file(daemon.socket_path()).unwrap();
    expect(doctor(&daemon, ""), "FAIL daemon there is no", "systemctl start rdsd");
    fs::write(daemon.socket_path(), "").unwrap();
    expect(doctor(&daemon, ""), "is not a socket", "RDSD_SOCKET");
}

/// Runs doctor against a stand-in for the daemon, which gives that answer and status once.
fn doctor_of_a_stand_in(answer: Answer, status: &Status) -> (i32, String) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("rdsd.sock");
    let listener = Socket::new(Domain::UNIX, Type::SEQPACKET, None).unwrap();
    listener.bind(&SockAddr::unix(&path).unwrap()).unwrap();
    listener.listen(1).unwrap();
    listener.set_read_timeout(Some(PATIENCE)).unwrap();
    let doctor =
        Background::spawn(Command::new(built("rdsctl")).env("RDSD_SOCKET", path).arg("doctor"));

    let (connection, _) = uninterrupted(|| listener.accept()).unwrap();
    assert!(uninterrupted(|| (&connection).read(&mut [0; Opening::MAX_BYTES])).unwrap() > 0);
    let reply = tempfile::tempfile().unwrap();
    serde_json::to_writer(&reply, status).unwrap();
    admin::send(&connection, &answer.encode(), &[reply.as_fd()]).unwrap();
    doctor.finish()
}

#[test]
fn finds_a_daemon_of_another_version_and_passes_on_problems_that_it_does_not_know() {
    let problems = vec!["something new is wrong".into()];
    let status =
        Status { version: "99.0.0".into(), problems, ..Daemon::builder().start().status() };
    let (code, text) = doctor_of_a_stand_in(Answer(Ok(())), &status);
    assert_row(&text, "warn daemon it is not of this rdsctl's version");
    assert_row(&text, "FAIL daemon something new is wrong");
    assert_eq!(code, 1);

    let (code, text) = doctor_of_a_stand_in(Answer(Err(Refusal::Version)), &status);
    assert_row(&text, "FAIL daemon rdsd is older than this client; upgrade rdsd");
    assert_eq!(code, 1);
}

#[test]
fn finds_missing_permissions() {
    let (daemon, (_directory, program)) = (Daemon::builder().start(), public_copy("rdsctl"));
    let as_nobody = || {
        let mut command = daemon.client("env");
        command.args(setpriv(NOBODY, NOBODY)).arg(&program).arg("doctor");
        command
    };
    expect(as_nobody, "FAIL permissions nobody may not use", "a group of its own");
    chown(daemon.socket_path(), None, Some(54321)).unwrap();
    expect(as_nobody, "which is for the group 54321", "usermod -aG 54321 nobody");
    fs::set_permissions(daemon.directory(), Permissions::from_mode(0o700)).unwrap();
    expect(as_nobody, "may not enter a directory", "namei");
}

#[test]
fn speaks_of_the_ids_outside_when_it_is_in_a_user_namespace() {
    let (daemon, (_directory, program)) = (Daemon::builder().start(), public_copy("rdsctl"));
    let inside = |gid, flags: &'static str| {
        let (daemon, program) = (&daemon, &program);
        move || {
            let mut command = daemon.client("env");
            command.args(setpriv(1234, gid)).args(["unshare", flags]).arg(program).arg("doctor");
            command
        }
    };
    chown(daemon.socket_path(), None, Some(54321)).unwrap();
    let cases = [
        ("-U", "whoever made this user namespace"),
        ("-Ur", "root of this user namespace (uid 1234 outside)"),
    ];
    for (flags, user) in cases {
        let finding = format!("FAIL permissions {user} may not use");
        expect(inside(1234, flags), &finding, "outside the namespace, see the socket's group");
        expect(inside(1234, flags), "a group that has no id here", "keep-groups");
        assert_row(&outcome(&mut inside(54321, flags)()).1, &format!("{user} may use it"));
    }
    fs::set_permissions(daemon.directory(), Permissions::from_mode(0o700)).unwrap();
    expect(inside(54321, "-Ur"), "may not enter a directory", "outside this user namespace");
    assert!(!daemon.status().in_user_namespace);
    assert!(Daemon::builder().through(&["unshare", "-Ur"]).start().status().in_user_namespace);
}

#[test]
fn finds_a_missing_transport_a_missing_route_and_a_busy_port() {
    let (_network, [host]) = Network::with_hosts();
    let daemon = Daemon::builder().on(&host).config("version = 1").start();
    expect(doctor(&daemon, ""), "warn addresses no address has a transport", "tcp = ");
    expect(doctor(&daemon, "198.18.0.2"), "198.18.0.1, which has no transport", "--tcp 198.18.0.1");
    expect(doctor(&daemon, "198.19.0.1"), "FAIL peer this host has no route", "ip route");

    reload(&daemon, "tcp = ['eht0']");
    expect(doctor(&daemon, ""), "warn addresses there is no interface", "ip link");
    reload(&daemon, "tcp = ['198.18.0.50']");
    expect(doctor(&daemon, ""), "warn addresses TCP address 198.18.0.50 is not", "ip address");

    let rival = host.enter(|| TcpListener::bind((host.ipv4(), 16385)).unwrap());
    reload(&daemon, "tcp = ['198.18.0.1']");
    expect(doctor(&daemon, ""), "FAIL listener", "ss -tlnp");
    drop(rival);
    wait_until("the fix to work", || outcome(&mut doctor(&daemon, "")()).0 == 0);
}

#[test]
fn finds_why_a_peer_does_not_answer() {
    let (network, [a, b, c, _no_daemon, filtered]) = Network::with_hosts();
    let a = Member::start(
        a,
        Daemon::builder().config("allow_peers = ['198.18.0.0/29']\ntimeouts.connect = '300ms'"),
    );
    let _b = Member::start(b, Daemon::builder());
    let c = Member::start(c, Daemon::builder().config("allow_peers = ['198.18.0.2']"));
    network.cut_off(&filtered);
    let a = &a.daemon;
    expect(
        doctor(a, "198.18.0.9"),
        "FAIL peer 198.18.0.9 is outside the allow-list",
        "allow_peers",
    );
    expect(
        doctor(a, "198.18.0.3 -W 300ms"),
        "FAIL peer 198.18.0.3 does not answer",
        "add 198.18.0.1 to allow_peers",
    );
    expect(doctor(&c.daemon, ""), "from outside the allow-list", "allow_peers");
    expect(doctor(a, "198.18.0.4 -W 300ms"), "refused", "--tcp 198.18.0.4");
    expect(
        doctor(a, "198.18.0.5 -W 500ms"),
        "FAIL peer 198.18.0.5 does not answer",
        "TCP port 16385",
    );
}

#[test]
fn finds_why_traffic_is_slow() {
    let cluster = Cluster::start(Daemon::builder().config("limits.sockets_per_user = 1"));
    let [a, b] = &cluster.members;
    let (sender, receiver) = (a.bind(4000), b.bind(4001));
    receiver.set_receive_buffer(2048);
    sender.send_to(&[0; 4096], (b.ip(), 4001).into()).unwrap();
    expect(doctor(&b.daemon, ""), "warn traffic 198.18.0.2:4001 is congested", "does not read");
    expect(doctor(&a.daemon, ""), "198.18.0.2 reports 1 congested port", "on 198.18.0.2");

    sender.send_to(b"stuck", (ip("198.18.0.250"), 7).into()).unwrap();
    expect(
        doctor(&a.daemon, ""),
        "no link to 198.18.0.250, with 1 message waiting",
        "doctor 198.18.0.250",
    );
    assert!(a.daemon.stack().try_bind((a.ip(), 0).into()).is_err());
    expect(doctor(&a.daemon, ""), "1 request met a limit", "[limits]");
}

/// The findings that need an HCA or a kernel of one's own, and that leave both as they were.
pub fn in_a_guest(own: IpAddr, neighbour: IpAddr) {
    let without_ipc_lock = ["prlimit", "--memlock=65536", "setpriv", "--bounding-set=-ipc_lock"];
    let daemon = Daemon::builder().through(&without_ipc_lock).start();
    expect(doctor(&daemon, ""), "warn memlock the limit is 64 KiB", "LimitMEMLOCK");
    expect(doctor(&daemon, &format!("{neighbour} -W 1")), "FAIL peer", "raise the memlock limit");
    expect(doctor(&daemon, ""), "FAIL memlock", "LimitMEMLOCK");
    drop(daemon);

    sh("modprobe -a rds_rdma rds_tcp");
    let daemon = Daemon::builder().start();
    expect(doctor(&daemon, ""), "FAIL kernel rds_rdma is loaded", "rmmod rds_rdma");
    expect(doctor(&daemon, ""), "warn kernel rds_tcp is loaded", "rmmod rds_tcp");
    let on_tcp = Daemon::builder().config("rdma.enabled = false").start();
    expect(doctor(&on_tcp, ""), "warn devices the kernel has rxe0", "rdma.enabled");
    reload(&on_tcp, &format!("rdma.enabled = false\ntcp = '{own}'"));
    expect(doctor(&on_tcp, ""), "FAIL kernel rds_tcp is loaded", "rmmod rds_tcp");
    sh("rmmod rds_rdma rds_tcp");
    for daemon in [&daemon, &on_tcp] {
        wait_until("the fix to work", || outcome(&mut doctor(daemon, "")()).0 == 0);
    }
}

/// Those that leave the guest's HCA unusable. `bare_peer` has an HCA and no RDS.
pub fn last_in_a_guest(bare_peer: IpAddr) {
    let daemon = Daemon::builder().config("rdma.huge_pages = true").start();
    let to_peer = format!("{bare_peer} -W 1");
    expect(doctor(&daemon, &to_peer), "nothing listens", "start rdsd or load rds_rdma");
    expect(doctor(&daemon, ""), "warn memory", "vm.nr_hugepages");
    expect(doctor(&daemon, "198.18.0.250 -W 1"), "198.18.0.250 does not answer", "4791");

    sh("ip address flush dev eth0");
    expect(doctor(&daemon, ""), "warn addresses rxe0 serves no address", "ip address add");
    sh("ip link set eth0 down");
    expect(doctor(&daemon, ""), "FAIL ports rxe0 port 1 is down", "ip link set");
    drop(daemon);

    // Even its owner needs the permission, once it has no capability.
    sh("chmod 0 /dev/infiniband/uverbs0");
    let daemon = Daemon::builder().through(&["setpriv", "--bounding-set=-all"]).start();
    expect(doctor(&daemon, ""), "FAIL devices rxe0: skipped", "/dev/infiniband/uverbs");
    sh("chmod 666 /dev/infiniband/uverbs0");
    wait_until("the fix to work", || daemon.status().devices.len() == 1);
    drop(daemon);

    // The kernel would load the module again on demand.
    sh("echo >/proc/sys/kernel/modprobe; rmmod rdma_ucm");
    let daemon = Daemon::builder().start();
    expect(doctor(&daemon, ""), "FAIL devices cannot open /dev/infiniband/rdma_cm", "rdma_ucm");
    sh("modprobe rdma_ucm");
    wait_until("the fix to work", || daemon.status().problems.is_empty());
}

//! What a client passes or leaves unread, and peers that never answer, hold up nobody else.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::Path;
use std::time::Duration;

use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rds_proto::client::{HANDOVER_BELL, Opening, Refusal, Request, Role};
use rds_tests::raw_client::{RawClient, hide_from_peeks, wait_for_end};
use rds_tests::{
    Cluster, Daemon, DaemonBuilder, Host, PATIENCE, Usage, admin, as_user, checks, ip, sh,
    uninterrupted, wait_for, wait_until,
};
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change, unmount,
};
use socket2::{Domain, SockAddr, SockRef, Socket, Type};

use crate::support::NOBODY;

const DESCRIPTOR_LIMIT: usize = 256;

fn with_few_descriptors() -> DaemonBuilder {
    Daemon::builder().through(&["prlimit", &format!("--nofile={DESCRIPTOR_LIMIT}")])
}

/// A daemon without privileges, to which the limit on descriptors in flight applies too. Those are
/// counted by user, so each test needs its own.
fn start_unprivileged(uid: u32) -> Daemon {
    let without_capabilities = ["setpriv", &format!("--ruid={uid}"), "--bounding-set=-all"];
    with_few_descriptors().through(&without_capabilities).start()
}

fn status_request() -> Vec<u8> {
    [&Opening::prefix(Role::Admin)[..], br#"{"request":"status"}"#].concat()
}

fn connect(daemon: &Daemon) -> Socket {
    admin::connect(&daemon.socket_path()).unwrap()
}

/// Waits until the daemon has answered or hung up, and reads nothing.
fn wait_for_verdict(connection: &Socket) {
    if let Err(error) = uninterrupted(|| connection.peek(&mut [std::mem::MaybeUninit::uninit()])) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
}

/// Both the conductor and the worker must take part in this.
#[track_caller]
fn assert_serves(daemon: &Daemon) {
    checks::ping(&daemon.stack(), ip("127.0.0.1"), ip("127.0.0.1"));
    daemon.status();
}

fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid as i32), signal).unwrap();
}

fn wait_for_state(pid: u32, state: &str) {
    wait_until("the signal to take effect", || {
        fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten().all(|thread| {
            let stat = fs::read_to_string(thread.path().join("stat")).unwrap_or_default();
            stat.rsplit_once(") ").is_none_or(|(_, rest)| rest.starts_with(state))
        })
    });
}

fn while_stopped<T>(pid: u32, work: impl FnOnce() -> T) -> T {
    signal(pid, Signal::SIGSTOP);
    wait_for_state(pid, "T");
    let result = work();
    signal(pid, Signal::SIGCONT);
    result
}

/// Ends the lingering when dropped, even if another test's child has a copy between fork and exec.
struct FarEnd(TcpListener);

impl Drop for FarEnd {
    fn drop(&mut self) {
        rds_tests::close_now(&self.0);
    }
}

/// Lends `pass` a socket whose last close takes an hour, unless the result is dropped sooner. Whoever
/// it is passed to must be stopped, so that the copy in flight is the last.
fn pass_lingering(pass: impl FnOnce(BorrowedFd)) -> FarEnd {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let mut stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    stream.set_nonblocking(true).unwrap();
    while stream.write(&[0; 64 << 10]).is_ok() {}
    SockRef::from(&stream).set_linger(Some(Duration::from_secs(3600))).unwrap();
    pass(stream.as_fd());
    FarEnd(listener)
}

/// Has `pass` give a lingering socket to a daemon, with an attached client and a new connection to
/// choose from. The daemon must go on serving, and end up with nothing more than it had.
fn survives(pass: impl Fn(&Socket, &Socket, BorrowedFd)) {
    for builder in [Daemon::builder(), Daemon::builder().supervised()] {
        let daemon = builder.start();
        let pid = daemon.status().pid;
        let threads = || fs::read_dir(format!("/proc/{pid}/task")).unwrap().count();
        let before = (Usage::of(pid).descriptors, threads());
        let attached = RawClient::attach(&daemon.socket_path());
        let (new, _far_end) = while_stopped(pid, || {
            let new = connect(&daemon);
            let far_end = pass_lingering(|lingering| pass(&attached.connection, &new, lingering));
            (new, far_end)
        });
        assert_serves(&daemon);
        drop((attached, new));
        wait_until("all to be closed", || {
            Usage::of(pid).descriptors <= before.0 && threads() <= before.1
        });
        assert_serves(&daemon);
    }
}

fn send(connection: &Socket, packet: &[u8], descriptors: &[BorrowedFd]) {
    admin::send(connection, packet, descriptors).unwrap();
}

#[test]
fn a_lingering_socket_on_a_bell() {
    survives(|attached, _, lingering| send(attached, &[0], &[lingering]));
}

#[test]
fn a_lingering_socket_on_a_request_for_the_mapping() {
    survives(|attached, _, lingering| send(attached, &HANDOVER_BELL, &[lingering]));
    survives(|attached, _, lingering| {
        let (ours, theirs) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None).unwrap();
        send(&ours, &[0], &[lingering]);
        hide_from_peeks(&theirs);
        send(attached, &HANDOVER_BELL, &[theirs.as_fd()]);
    });
}

#[test]
fn a_lingering_socket_behind_empty_packets() {
    survives(|attached, _, lingering| {
        send(attached, &[], &[]);
        send(attached, &[], &[]);
        send(attached, &[], &[lingering]);
    });
}

#[test]
fn a_lingering_socket_in_an_opening() {
    for opening in [&Opening::prefix(Role::Reattach)[..], &status_request(), b"nonsense", b""] {
        survives(|_, new, lingering| send(new, opening, &[lingering]));
    }
}

#[test]
fn a_lingering_socket_behind_an_opening() {
    survives(|_, new, lingering| {
        send(new, &status_request(), &[]);
        send(new, &[0], &[lingering]);
    });
}

#[test]
fn a_lingering_socket_among_many_descriptors() {
    survives(|_, new, lingering| {
        let mut descriptors = vec![new.as_fd(); 15];
        descriptors.push(lingering);
        send(new, &Opening::prefix(Role::Attach), &descriptors);
    });
}

#[test]
fn a_lingering_socket_inside_the_socket_that_is_shown() {
    survives(|_, new, lingering| {
        let (near, far) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None).unwrap();
        send(&near, &[0], &[lingering]);
        send(new, &Opening::prefix(Role::Attach), &[far.as_fd()]);
    });
}

#[test]
fn a_lingering_socket_in_the_backlog_does_not_hold_up_a_stop() {
    let mut daemon = Daemon::builder().start();
    let _kept = while_stopped(daemon.process.pid(), || {
        // More than the daemon accepts before it sees the signal.
        let ahead: Vec<_> = (0..200).map(|_| connect(&daemon)).collect();
        daemon.process.signal(Signal::SIGTERM);
        (ahead, pass_lingering(|lingering| send(&connect(&daemon), &[0], &[lingering])))
    });
    assert!(daemon.process.wait().success());
}

#[test]
fn a_lingering_socket_left_to_the_supervisor_does_not_hold_up_a_restart() {
    let daemon = Daemon::builder().supervised().start();
    let client = RawClient::attach(&daemon.socket_path());
    let pid = daemon.status().pid;
    let _far_end = while_stopped(daemon.process.pid(), || {
        signal(pid, Signal::SIGKILL);
        wait_for_state(pid, "Z");
        let far_end = pass_lingering(|lingering| send(&client.connection, &[0], &[lingering]));
        drop(client);
        far_end
    });
    assert_serves(&daemon);
}

#[test]
fn a_lingering_socket_in_a_strangers_notification_does_not_hold_up_a_restart() {
    let daemon = Daemon::builder().supervised().start();
    let environment = fs::read_to_string(format!("/proc/{}/environ", daemon.status().pid)).unwrap();
    let name = environment.split('\0').find_map(|entry| entry.strip_prefix("NOTIFY_SOCKET=@"));
    let stranger = Socket::new(Domain::UNIX, Type::DGRAM, None).unwrap();
    stranger.connect(&SockAddr::unix(format!("\0{}", name.unwrap())).unwrap()).unwrap();
    let _far_end = while_stopped(daemon.process.pid(), || {
        pass_lingering(|lingering| send(&stranger, b"FDSTORE=1", &[lingering]))
    });
    daemon.crash();
    assert_serves(&daemon);
}

/// A FUSE file whose server never answers a close by the process `victim`. A write aborts the mount.
fn file_that_never_closes(directory: &Path, victim: u32) -> File {
    const WRITE: u32 = 16;
    const FLUSH: u32 = 25;
    const INIT: u32 = 26;
    let mut device = File::options().read(true).write(true).open("/dev/fuse").unwrap();
    let options = format!("fd={},rootmode=100666,user_id=0,group_id=0", device.as_raw_fd());
    let path = directory.join("fuse");
    File::create(&path).unwrap();
    let open = move || {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        let options = std::ffi::CString::new(options).unwrap();
        mount("test", &path, "fuse", MountFlags::empty(), &*options).unwrap();
        let mounted = path.clone();
        std::thread::spawn(move || {
            let mut request = vec![0; 2 << 20];
            while device.read(&mut request).is_ok() {
                let word = |at: usize| u32::from_ne_bytes(request[at..at + 4].try_into().unwrap());
                let (operation, thread) = (word(4), word(32));
                let is_victim = Path::new(&format!("/proc/{victim}/task/{thread}")).exists();
                let (error, body) = match operation {
                    WRITE => {
                        return unmount(mounted, UnmountFlags::FORCE | UnmountFlags::DETACH)
                            .unwrap();
                    }
                    FLUSH if is_victim => continue,
                    FLUSH => (0, vec![]),
                    INIT => (0, [7u32, 22, 0, 0, 0, 4096].map(u32::to_ne_bytes).concat()),
                    _ => (-libc::ENOSYS, vec![]),
                };
                let head = [16 + body.len() as i32, error].map(i32::to_ne_bytes).concat();
                let _ = device.write(&[&head, &request[8..16], &body].concat());
            }
        });
        File::options().write(true).open(&path).unwrap()
    };
    std::thread::spawn(open).join().unwrap()
}

/// Aborts the file's mount when dropped, since not even SIGKILL ends a close that waits for it.
struct Unclosable(File);

impl Drop for Unclosable {
    fn drop(&mut self) {
        let _ = self.0.write(&[0]);
    }
}

#[test]
fn files_that_never_close_hold_up_only_their_user() {
    let daemon = with_few_descriptors().start();
    let pid = daemon.status().pid;
    let file = Unclosable(file_that_never_closes(daemon.directory(), pid));
    as_user(NOBODY, 0, || {
        for _ in 0..DESCRIPTOR_LIMIT {
            let connection = connect(&daemon);
            send(&connection, &Opening::prefix(Role::Reattach), &[file.0.as_fd()]);
            let refusal = admin::answer(&connection).unwrap_err().downcast().unwrap();
            assert!(matches!(refusal, Refusal::UnknownSocket | Refusal::Resources));
        }
    });
    assert_serves(&daemon);
    wait_until("few threads", || fs::read_dir(format!("/proc/{pid}/task")).unwrap().count() < 16);
    drop(file);
    let stack = daemon.stack();
    wait_for("the user's next socket", || {
        as_user(NOBODY, 0, || stack.try_bind((Ipv4Addr::LOCALHOST, 0).into()).ok())
    });
}

/// Has one user `ask` more often than the daemon has descriptors, and read no answer.
fn others_are_served_beside_unread_answers(daemon: &Daemon, ask: impl Fn(&Socket) + Sync) {
    let ask_and_keep = |_| {
        let connection = connect(daemon);
        ask(&connection);
        wait_for_verdict(&connection);
        connection.shutdown(Shutdown::Both).unwrap();
        connection
    };
    let unread: Vec<_> =
        as_user(NOBODY, 0, || (0..DESCRIPTOR_LIMIT + 8).map(ask_and_keep).collect());
    assert_serves(daemon);
    drop(unread);
    as_user(NOBODY, 0, || assert_serves(daemon));
}

#[test]
fn unread_answers_to_status() {
    others_are_served_beside_unread_answers(&start_unprivileged(61101), |connection| {
        send(connection, &status_request(), &[]);
    });
}

#[test]
fn unread_answers_to_attach() {
    others_are_served_beside_unread_answers(&start_unprivileged(61102), |connection| {
        send(connection, &Opening::prefix(Role::Attach), &[connection.as_fd()]);
    });
}

#[test]
fn unread_answers_to_reattach() {
    let daemon = start_unprivileged(61103);
    let socket = RawClient::attach(&daemon.socket_path());
    others_are_served_beside_unread_answers(&daemon, |connection| {
        send(connection, &Opening::prefix(Role::Reattach), &[socket.connection.as_fd()]);
    });
}

#[test]
fn unread_answers_to_requests_for_the_mapping() {
    let daemon = start_unprivileged(61104);
    let socket = RawClient::attach(&daemon.socket_path());
    let ask = || {
        let (ours, theirs) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None).unwrap();
        send(&socket.connection, &HANDOVER_BELL, &[theirs.as_fd()]);
        wait_for_verdict(&ours);
        ours
    };
    let unread: Vec<_> = as_user(NOBODY, 0, || (0..DESCRIPTOR_LIMIT + 8).map(|_| ask()).collect());
    assert_serves(&daemon);
    assert_eq!(admin::answer(&ask()).unwrap().len(), 2);
    let refusal = admin::answer(unread.last().unwrap()).unwrap_err().downcast();
    assert!(matches!(refusal, Ok(Refusal::Resources)));
    assert_eq!(daemon.counter("client_faults"), 0);
}

#[test]
fn a_tenants_unread_answers_do_not_count_against_the_same_user_on_the_host() {
    let daemon = with_few_descriptors().config("[tenants.web]").start();
    let socket = RawClient::attach(&daemon.directory().join("tenants/web/rdsd.sock"));
    let ask = |_| {
        let (ours, theirs) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None).unwrap();
        send(&socket.connection, &HANDOVER_BELL, &[theirs.as_fd()]);
        wait_for_verdict(&ours);
        ours
    };
    let _unread: Vec<_> = (0..DESCRIPTOR_LIMIT).map(ask).collect();
    assert_serves(&daemon);
}

#[test]
fn a_request_for_the_mapping_is_answered_once_the_daemon_has_descriptors_again() {
    let daemon = with_few_descriptors().start();
    let (socket, pid) = (RawClient::attach(&daemon.socket_path()), daemon.status().pid);
    let limit = |soft: usize| sh(&format!("prlimit --pid {pid} --nofile={soft}:"));
    limit(3);
    let (ours, theirs) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None).unwrap();
    send(&socket.connection, &HANDOVER_BELL, &[theirs.as_fd()]);
    // The worker has seen the packet by the time that it has answered this.
    socket.request(Request::Sync).unwrap();
    limit(DESCRIPTOR_LIMIT);
    ours.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(admin::answer(&ours).unwrap().len(), 2);
}

#[test]
fn a_reply_takes_no_memory_once_its_connection_is_closed() {
    let daemon = Daemon::builder().start();
    let connection = connect(&daemon);
    send(&connection, &status_request(), &[]);
    let reply = admin::answer(&connection).unwrap().pop().unwrap();
    daemon.status();
    assert!(serde_json::from_reader::<_, serde_json::Value>(&reply).is_ok());
    drop(connection);
    wait_until("the reply to be emptied", || reply.metadata().unwrap().len() == 0);
}

#[test]
fn silent_connections_push_out_only_their_own_users() {
    let daemon = with_few_descriptors().start();
    let slow = connect(&daemon);
    let silent: Vec<_> =
        as_user(NOBODY, 0, || (0..DESCRIPTOR_LIMIT + 8).map(|_| connect(&daemon)).collect());
    wait_for_end(&silent[0]);
    assert!(daemon.usage().descriptors < DESCRIPTOR_LIMIT / 2);
    send(&slow, &status_request(), &[]);
    admin::answer(&slow).unwrap();
}

/// Makes `host` send all for 198.19.0.0/16 to a neighbour that does not exist.
fn add_silent_network(host: &Host) {
    host.sh("ip neigh add 198.18.0.250 lladdr 02:00:00:00:00:01 dev eth0
             ip route add 198.19.0.0/16 via 198.18.0.250");
}

#[test]
fn dead_peers_leave_descriptors_for_live_ones() {
    // No dial ends by itself, so only a place that is given up lets another through.
    let cluster = Cluster::start(with_few_descriptors().config("[timeouts]\nconnect = \"1h\""));
    let [lower, a, higher] = &cluster.members;
    add_silent_network(&a.host);
    let pid = a.daemon.status().pid;
    let sender = a.bind(6000);
    for [high, low] in (1..=300u16).map(u16::to_be_bytes) {
        sender.send_to(b"x", (Ipv4Addr::new(198, 19, high, low), 9).into()).unwrap();
    }
    wait_until("every dead peer to be dialled", || {
        assert!(Usage::of(pid).descriptors < DESCRIPTOR_LIMIT / 2);
        a.daemon.try_status().is_ok_and(|status| status.sessions.len() == 300)
    });
    a.ping(higher);
    a.ping(lower);
    assert!(Usage::of(pid).descriptors < DESCRIPTOR_LIMIT / 2);
}

#[test]
fn a_silent_peer_that_comes_back_is_found_among_the_dead() {
    let cluster = Cluster::start(with_few_descriptors().config("[timeouts]\nconnect = \"1h\""));
    let [a, b] = &cluster.members;
    add_silent_network(&a.host);
    // Otherwise ARP would fail, and end the dial.
    b.host.sh("ip link set eth0 address 02:00:00:00:00:02");
    a.host.sh(&format!("ip neigh replace {} lladdr 02:00:00:00:00:02 dev eth0", b.ip()));
    cluster.network.cut_off(&b.host);
    let (sender, receiver) = (a.bind(6000), b.bind(6000));
    sender.send_to(b"x", (b.ip(), 6000).into()).unwrap();
    // The dial that is started last keeps its place, so this one must be under way first.
    wait_until("its dial", || !a.host.sh("ss -Htn state syn-sent").is_empty());
    for last in 1..=16 {
        sender.send_to(b"x", (Ipv4Addr::new(198, 19, 0, last), 9).into()).unwrap();
    }
    wait_until("its dial to be given up", || {
        a.daemon.session(b.ip()).is_some_and(|session| session.last_error.is_some())
    });
    cluster.network.reconnect(&b.host);
    receiver.recv_from(&mut [0]).unwrap();
}

//! Each error has the kernel's errno, and words that name the cause and the cure.

use std::io::{self, Read, Write};
use std::mem;

use rds::{MAX_MESSAGE_BYTES, Transport};
use rds_proto::client::{Answer, Refusal};
use rds_tests::{Process, as_user, built};
use socket2::{Domain, SockAddr, Type};

use super::*;

fn listen(path: &std::path::Path) -> socket2::Socket {
    let listener = socket2::Socket::new(Domain::UNIX, Type::SEQPACKET, None).unwrap();
    listener.bind(&SockAddr::unix(path).unwrap()).unwrap();
    listener.listen(8).unwrap();
    listener
}

fn bind_at(path: &std::path::Path) -> rds::Result<Socket> {
    Socket::options().daemon(path).bind("127.0.0.1:0")
}

#[test]
fn an_absent_or_stale_daemon_is_named_by_its_path() {
    let mut daemon = start();
    daemon.process.kill();
    for path in [daemon.socket_path(), daemon.directory().join("absent")] {
        let words =
            format!("no rdsd is listening at {}; start rdsd, or set RDSD_SOCKET", path.display());
        assert_fails(bind_at(&path), libc::EAFNOSUPPORT, &words);
        assert_fails(rds_client::admin::status(&path), libc::EAFNOSUPPORT, &words);
    }
    let too_long = daemon.directory().join("x".repeat(200));
    assert_fails(bind_at(&too_long), libc::ENAMETOOLONG, "give rdsd a shorter path");
}

#[test]
fn a_user_outside_the_group_is_told_to_join_it() {
    let daemon = start();
    let outcome = as_user(65534, 65534, || bind_at(&daemon.socket_path()));
    assert_fails(outcome, libc::EACCES, "join the group that owns that socket");
}

#[test]
fn a_process_out_of_descriptors_is_told_so() {
    let daemon = start();
    // One is left, for the connection, and none for the files that the answer brings.
    let mut command = daemon.client("prlimit");
    let output = command.arg("--nofile=4").arg(built("examples/hello")).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("raise `ulimit -n`"), "{output:?}");
}

#[test]
fn an_attach_cut_short_is_retried_and_a_strange_answer_is_not() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("mock");
    let listener = listen(&path);
    let refusal = Answer(Err(Refusal::DaemonSockets)).encode();
    let cases: [(&[u8], _, _); 4] = [
        (&refusal, libc::ENFILE, "limits.sockets"),
        (b"220 ready", libc::EPROTO, "check that RDSD_SOCKET"),
        (&Answer(Ok(())).encode(), libc::EPROTO, "did not understand each other"),
        (b"RDSD\x02\0\0\0", libc::EPROTONOSUPPORT, "upgrade rdsd"),
    ];
    for (answer, errno, words) in cases {
        thread::scope(|scope| {
            scope.spawn(|| {
                drop(listener.accept().unwrap());
                assert_eq!(listener.accept().unwrap().0.read(&mut [0; 64]).unwrap(), 8);
                listener.accept().unwrap().0.write_all(answer).unwrap();
            });
            assert_fails(bind_at(&path), errno, words);
        });
    }
}

#[test]
fn a_daemon_that_never_answers_is_given_up_on() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("mock");
    let _listener = listen(&path);
    assert_fails(bind_at(&path), libc::ETIMEDOUT, "did not answer within 10 s");
}

#[test]
fn bad_addresses_to_bind() {
    let (_network, [host]) = Network::with_hosts();
    let daemon = Daemon::builder().on(&host).start();
    let _owner = try_bind(&daemon, "127.0.0.1:4000").unwrap();
    let cases = [
        ("0.0.0.0:0", libc::EINVAL, "cannot bind 0.0.0.0:0: RDS needs a unicast address"),
        ("127.0.0.1:1", libc::EINVAL, "port 1 is reserved"),
        ("[fe80::1]:0", libc::EINVAL, "with a scope if link-local"),
        ("127.0.0.1:4000", libc::EADDRINUSE, "`rdsctl status` shows its owner"),
        ("203.0.113.77:0", libc::EADDRNOTAVAIL, "does not have that address"),
        ("198.18.0.1:0", libc::EADDRNOTAVAIL, "start rdsd with --tcp"),
        ("127.0.0.1", libc::EINVAL, "give a host and a port"),
    ];
    for (address, errno, words) in cases {
        assert_fails(try_bind(&daemon, address), errno, words);
    }
    assert_fails(try_bind(&daemon, &[] as &[SocketAddr]), libc::EINVAL, "no address");
}

#[test]
fn another_transport_than_the_one_asked_for_is_refused() {
    let lonely = Lonely::start("");
    let options = Socket::options().daemon(lonely.member.daemon.socket_path());
    let outcome = options.transport(Transport::Rdma).bind((lonely.member.ip(), 0));
    assert_fails(outcome, libc::EADDRNOTAVAIL, "another transport");
}

#[test]
fn bad_sends_fail_and_send_nothing() {
    let daemon = start();
    let (sender, receiver, to) = pair(&daemon);
    assert_fails(sender.send(b"x"), libc::ENOTCONN, "connect it");
    assert_fails(sender.peer_addr(), libc::ENOTCONN, "connect it");
    assert_fails(sender.connect("0.0.0.0:1"), libc::EINVAL, "unicast");
    assert_fails(sender.send_to(b"x", "224.0.0.1:4000"), libc::EINVAL, "unicast");
    assert_fails(sender.send_to(b"x", "[::1]:4000"), libc::EOPNOTSUPP, "IPv4 and IPv6");
    for nonblocking in [false, true] {
        sender.set_nonblocking(nonblocking).unwrap();
        // A non-blocking send does not wait long for a slow daemon's verdict.
        let error =
            rds_tests::wait_for("a refusal", || sender.send_to(b"x", "192.0.2.1:4000").err());
        assert_fails::<()>(Err(error), libc::ENETUNREACH, "no transport to other hosts");
    }
    assert_fails(sender.reserve_to(MAX_MESSAGE_BYTES + 1, to), libc::EMSGSIZE, "split it");
    sender.set_send_buffer_size(10_000).unwrap();
    assert_fails(sender.send_to(&[0; 10_001], to), libc::EMSGSIZE, "raise the buffer's size");
    sender.send_to(&[0; 10_000], to).unwrap();
    assert_eq!(next(&receiver).len(), 10_000);
    assert_fails(sender.set_tos(1), libc::EINVAL, "set it first");
    assert_fails(sender.set_read_timeout(Some(Duration::ZERO)), libc::EINVAL, "cannot be zero");
    assert_fails(sender.set_write_timeout(Some(Duration::ZERO)), libc::EINVAL, "cannot be zero");
}

#[test]
fn a_link_local_socket_stays_on_its_link() {
    let (_network, [host]) = Network::with_hosts();
    host.sh("ip addr add fe80::5/64 dev eth0 nodad");
    let scope = host.sh("ip -o link show eth0 | cut -d: -f1");
    let scope: u32 = scope.trim().parse().unwrap();
    let daemon = Daemon::builder().on(&host).tcp("fe80::5").start();
    let socket = try_bind(&daemon, format!("[fe80::5%{scope}]:4000")).unwrap();
    let own = socket.local_addr().unwrap();
    socket.send_to(b"", own).unwrap();
    assert_eq!(socket.recv_from(&mut []).unwrap().1.to_string(), format!("[fe80::5%{scope}]:4000"));
    let elsewhere = format!("[fe80::6%{}]:4000", scope + 1);
    assert_fails(socket.send_to(b"", elsewhere), libc::EINVAL, "on another interface");
}

#[test]
fn limits_are_named() {
    let lonely = Lonely::start(
        r#"allow_peers = ["198.18.0.0/24"]
           limits = { sockets_per_user = 1, sessions_per_user = 1, send_bytes_per_user = "256 KiB" }"#,
    );
    let (socket, nowhere) = (lonely.bind(), (lonely.silent.ipv4(), 4000));
    assert_fails(try_bind(&lonely.member.daemon, "127.0.0.1:0"), libc::EMFILE, "sockets_per_user");
    assert_fails(socket.send_to(b"", "198.18.1.1:4000"), libc::EACCES, "allow_peers");
    socket.send_to(b"", nowhere).unwrap();
    assert_fails(socket.send_to(b"", "198.18.0.9:4000"), libc::ENOBUFS, "sessions_per_user");
    let error =
        std::iter::repeat_with(|| socket.send_to(&[0; 4096], nowhere)).find_map(Result::err);
    assert!(!error.as_ref().unwrap().is_congestion());
    assert_fails::<()>(Err(error.unwrap()), libc::ENOBUFS, "send_bytes_per_user");
    socket.cancel(nowhere).unwrap();
    wait_until("the cancel to lift the limit", || socket.send_to(b"", nowhere).is_ok());
}

#[test]
fn a_second_call_under_a_guard_is_refused() {
    let daemon = start();
    let (sender, receiver, to) = pair(&daemon);
    let message = sender.reserve_to(0, to).unwrap();
    assert_fails(sender.send_to(b"x", to), libc::EDEADLK, "finish the in-place message");
    message.send().unwrap();
    let _message = receiver.recv_in_place().unwrap();
    assert_fails(receiver.recv(&mut []), libc::EDEADLK, "finish the in-place message");
}

#[test]
fn a_leaked_guard_never_lets_its_bytes_be_reused() {
    let daemon = start();
    let (sender, receiver, to) = pair(&daemon);
    let leak = || &mut **Box::leak(Box::new(sender.reserve_to(8, to).unwrap()));
    let bytes = thread::scope(|scope| scope.spawn(leak).join().unwrap());
    bytes.fill(7);
    for _ in 0..2 {
        assert_fails(sender.send_to(b"clobber!", to), libc::ENOTRECOVERABLE, "open a new socket");
    }
    assert_eq!(bytes, [7; 8]);

    // libc still links this thread to the forgotten lock when it takes the next one.
    mem::forget(receiver.reserve_to(8, to).unwrap());
    let other = bind(&daemon);
    drop(receiver);
    other.send_to(b"fine", other.local_addr().unwrap()).unwrap();
    assert_eq!(next(&other), b"fine");
}

#[test]
fn a_hang_up_ends_every_call_once_the_queue_is_read() {
    let mut daemon = start();
    let (sender, receiver, to) = pair(&daemon);
    let (waiting, idle) = (bind(&daemon), bind(&daemon));
    let (_full, congested) = congested(&daemon, &waiting);
    sender.send_to(b"last", to).unwrap();
    sender.flush().unwrap();
    let words = "rdsd has stopped";
    thread::scope(|scope| {
        let send = scope.spawn(|| waiting.send_to(b"x", congested));
        let receive =
            blocked_until(|| waiting.recv(&mut []), || Process::kill(&mut daemon.process));
        assert_fails(receive, libc::ECONNRESET, words);
        assert_fails(send.join().unwrap(), libc::ECONNRESET, words);
    });
    assert!(events(&receiver, PollFlags::IN, PATIENCE).contains(PollFlags::HUP));
    receiver.set_nonblocking(true).unwrap();
    assert_eq!(next(&receiver), b"last");
    assert_fails(receiver.recv(&mut []), libc::ECONNRESET, words);
    assert_fails(sender.send_to(b"x", to), libc::ECONNRESET, words);
    assert_fails(idle.cancel(to), libc::ECONNRESET, words);
    assert_fails(idle.set_recv_buffer_size(9999), libc::ECONNRESET, words);
}

#[test]
fn a_hang_up_on_purpose_gives_the_reason() {
    let daemon = start();
    let socket = bind(&daemon);
    rustix::io::write(&socket, b"neither a bell nor a plug").unwrap();
    assert_fails(socket.recv(&mut []), libc::ECONNRESET, "held nonsense");
}

#[test]
fn an_error_keeps_its_kind_and_words_in_an_io_error() {
    let daemon = start();
    let socket = bind(&daemon);
    socket.set_nonblocking(true).unwrap();
    let receive = || -> io::Result<usize> { Ok(socket.recv(&mut [])?) };
    let error = receive().unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::WouldBlock);
    assert!(error.to_string().contains("no message is waiting"));
    assert_eq!(error.downcast::<rds::Error>().unwrap().raw_os_error(), Some(libc::EAGAIN));
}

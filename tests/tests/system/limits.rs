//! Past a limit, a quick error names it, other users carry on, and nothing accepted is lost.

use std::io;
use std::net::Ipv4Addr;

use rds_tests::traffic::{Sizes, Stream};
use rds_tests::{Cluster, Daemon, Endpoint, Member, as_user, checks, errno, wait_for, wait_until};

use crate::support::{ABSENT, NOBODY};

fn with_limits<const N: usize>(limits: &str) -> Cluster<N> {
    Cluster::start(Daemon::builder().config(&format!("[limits]\n{limits}\n")))
}

fn open_as(uid: u32, member: &Member, port: u16) -> io::Result<Endpoint> {
    as_user(uid, 0, || member.daemon.stack().try_bind((member.ip(), port).into()))
}

#[track_caller]
fn assert_names(error: &io::Error, expected: i32, key: &str) {
    assert_eq!(errno(error), Some(expected), "{error}");
    let text = error.to_string();
    assert!(text.split([' ', '(', ')', ',']).any(|word| word == key), "{text}");
}

#[test]
fn sockets() {
    let cluster = with_limits("sockets = 8\nsockets_per_user = 5");
    let [a] = &cluster.members;
    let open = |uid, count| (0..count).map(|_| open_as(uid, a, 0).unwrap()).collect::<Vec<_>>();
    let mut first = open(NOBODY, 5);
    assert_names(&open_as(NOBODY, a, 0).unwrap_err(), libc::EMFILE, "limits.sockets_per_user");
    let second = open(NOBODY - 1, 3);
    assert_names(&open_as(NOBODY - 1, a, 0).unwrap_err(), libc::ENFILE, "limits.sockets");

    assert_eq!(a.daemon.counter("quota_hits"), 2);
    checks::ping_from(&second[0], a.ip());
    first.pop();
    wait_for("the closed socket's place", || open_as(NOBODY, a, 0).ok());
}

#[test]
fn sockets_beyond_the_descriptor_limit() {
    let cluster = Cluster::start(Daemon::builder().through(&["prlimit", "--nofile=300:300"]));
    let [a, b] = &cluster.members;
    let mut sockets = Vec::new();
    let error =
        (0..300).find_map(|_| open_as(NOBODY, a, 0).map(|socket| sockets.push(socket)).err());
    assert_names(&error.expect("a refusal"), libc::ENFILE, "limits.sockets");
    // Enough descriptors are left for links and for status.
    checks::ping_from(&sockets[0], b.ip());
    assert_eq!(a.daemon.status().sockets.len(), sockets.len());
}

#[test]
fn sessions() {
    let cluster = with_limits("sessions = 8\nsessions_per_user = 5");
    let [a] = &cluster.members;
    let send =
        |socket: &Endpoint, last| socket.send_to(b"x", (Ipv4Addr::new(198, 18, 0, last), 9).into());
    let [first, second] = [NOBODY, NOBODY - 1].map(|uid| open_as(uid, a, 0).unwrap());
    (100..105).for_each(|last| assert_eq!(send(&first, last).unwrap(), 1));
    assert_names(&send(&first, 105).unwrap_err(), libc::ENOBUFS, "limits.sessions_per_user");
    (105..108).for_each(|last| assert_eq!(send(&second, last).unwrap(), 1));
    assert_names(&send(&second, 108).unwrap_err(), libc::ENOBUFS, "limits.sessions");

    send(&first, 107).expect("a session that exists costs nothing");
    assert_eq!(a.daemon.status().sessions.len(), 8);
}

#[test]
fn unacknowledged_bytes() {
    let cluster = with_limits("send_bytes = \"3M\"\nsend_bytes_per_user = \"2M\"");
    let [a, b, dead] = &cluster.members;
    cluster.network.cut_off(&dead.host);
    let pile_up = |uid, port, key| {
        let (sender, receiver) = (open_as(uid, a, port).unwrap(), dead.bind(port));
        let stream = Stream::new(Sizes::Fixed(0), (a.ip(), port), (dead.ip(), port));
        let (accepted, error) = stream.send_until_refused(&sender, 0);
        assert_names(&error, libc::ENOBUFS, key);
        (stream, sender, receiver, accepted)
    };
    let first = pile_up(NOBODY, 6000, "limits.send_bytes_per_user");
    a.ping(b);
    let second = pile_up(NOBODY - 1, 6001, "limits.send_bytes");

    cluster.network.reconnect(&dead.host);
    std::thread::scope(|scope| {
        for (stream, sender, receiver, accepted) in [&first, &second] {
            scope.spawn(move || {
                stream.receive(receiver, 0..*accepted);
                wait_until("sends to work again", || {
                    sender.send_to(&[], (ABSENT, 9).into()).is_ok()
                });
            });
        }
    });
}

/// Many senders overshoot a congested port by a send buffer each, which the overflow cannot take.
#[test]
fn unread_bytes() {
    let cluster = with_limits("overflow_bytes_per_user = \"2M\"");
    let [a, b] = &cluster.members;
    let receiver = open_as(NOBODY, b, 6000).unwrap();
    let senders: Vec<_> = (7000..7012).map(|port| (port, a.bind(port))).collect();
    let stream = |port| Stream::new(Sizes::Fixed(1 << 20), (a.ip(), port), (b.ip(), 6000));
    a.ping(b);
    cluster.network.cut_off(&b.host);
    senders.iter().for_each(|(port, socket)| stream(*port).send(socket, 0..1));
    cluster.network.reconnect(&b.host);

    wait_until("the limit", || b.daemon.counter("messages_deferred") > 0);
    let queued = b.daemon.status().sockets[0].receive_queue_bytes;
    assert!(queued <= 8 << 20, "{queued} bytes are queued");
    let mut buffer = vec![0; 1 << 20];
    let mut ports: Vec<_> = (0..senders.len())
        .map(|_| {
            let (length, source) = receiver.recv_from(&mut buffer).unwrap();
            stream(source.port()).check(0, &buffer[..length]);
            source.port()
        })
        .collect();
    ports.sort();
    assert!(ports.into_iter().eq(7000..7012));
    a.ping(b);
    receiver.assert_empty();
}

//! `kill -9`, SIGTERM, and the loss of the state.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::signal::Signal;
use rds_tests::traffic::{Sizes, Stream};
use rds_tests::{Cluster, Daemon, Load, Member, errno, scale, uninterrupted, wait_until};

use crate::support::{ABSENT, random, random_pause};

fn survives_kills(one: &Member, other: &Member, kills: u32, what: &str) {
    let load = Load::start(one, other, Duration::ZERO);
    let mut random = random();
    for _ in 0..kills {
        // Now and then the next kill does not wait for the traffic, and so lands in the redial.
        if random.u8(..4) > 0 {
            load.wait_for_progress();
        }
        random_pause(&mut random, Duration::from_millis(10));
        [one, other][random.usize(..2)].daemon.crash();
    }
    load.wait_for_progress();
    println!("{kills} kills {what}: {}", load.finish());
}

fn kills_on_tcp(workers: usize) {
    let cluster = Cluster::start(Daemon::builder().supervised().workers(workers));
    let [a, b] = &cluster.members;
    survives_kills(a, b, scale(25, 500), &format!("on TCP with {workers} worker(s)"));
}

fn kills_on_one_host(workers: usize) {
    let cluster = Cluster::start(Daemon::builder().supervised().workers(workers));
    let [a] = &cluster.members;
    survives_kills(a, a, scale(25, 500), &format!("on one host with {workers} worker(s)"));
}

#[test]
fn kill_9_on_tcp_with_one_worker() {
    kills_on_tcp(1);
}

#[test]
fn kill_9_on_tcp_with_three_workers() {
    kills_on_tcp(3);
}

#[test]
fn kill_9_on_one_host_with_one_worker() {
    kills_on_one_host(1);
}

#[test]
fn kill_9_on_one_host_with_three_workers() {
    kills_on_one_host(3);
}

#[test]
fn blocked_calls_carry_on() {
    let cluster = Cluster::start(Daemon::builder().supervised());
    let [a, b] = &cluster.members;
    let stream = |size, port| Stream::new(Sizes::Fixed(size), (a.ip(), port), (b.ip(), port));
    let [(to_waiting, waiting), (to_congested, congested), (flushing, flushed)] =
        [4000, 4001, 4002].map(|port| (a.bind(port), b.bind(port)));

    congested.set_receive_buffer(64 << 10);
    to_congested.set_nonblocking(true);
    let mut accepted = 0;
    wait_until("congestion", || {
        let error;
        (accepted, error) = stream(4096, 4001).send_until_refused(&to_congested, accepted);
        errno(&error) == Some(libc::ENOBUFS)
    });
    to_congested.set_nonblocking(false);
    cluster.network.cut_off(&b.host);
    stream(100, 4002).send(&flushing, 0..10);

    thread::scope(|scope| {
        let calls = [
            scope.spawn(|| stream(100, 4000).receive(&waiting, 0..1)),
            scope.spawn(|| stream(4096, 4001).send(&to_congested, accepted..accepted + 1)),
            scope.spawn(|| flushing.rds().flush().expect("flush")),
        ];
        for member in [a, b, a, b] {
            thread::sleep(Duration::from_millis(50));
            member.daemon.crash();
        }
        assert_eq!([a, b].map(|member| member.daemon.status().sockets.len()), [3, 3]);
        assert!(calls.iter().all(|call| !call.is_finished()), "a call returned for no reason");

        cluster.network.reconnect(&b.host);
        stream(100, 4000).send(&to_waiting, 0..1);
        stream(4096, 4001).receive(&congested, 0..accepted + 1);
        stream(100, 4002).receive(&flushed, 0..10);
    });
}

#[test]
fn epoll_registrations_carry_on() {
    let cluster = Cluster::start(Daemon::builder().supervised());
    let [a] = &cluster.members;
    let (sender, receiver) = (a.bind(4000), a.bind(4001));
    let stream = Stream::new(Sizes::Fixed(100), (a.ip(), 4000), (a.ip(), 4001));
    let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).unwrap();
    epoll.add(receiver.rds(), EpollEvent::new(EpollFlags::EPOLLIN, 0)).unwrap();
    let events = |timeout_ms: u16| {
        let mut ready = [EpollEvent::empty()];
        uninterrupted(|| epoll.wait(&mut ready, timeout_ms)).unwrap();
        ready[0].events()
    };

    for index in 0..10 {
        a.daemon.crash();
        a.daemon.status();
        assert_eq!(events(0), EpollFlags::empty(), "an empty socket after a restart");
        stream.send(&sender, index..index + 1);
        if index % 2 == 0 {
            a.daemon.crash();
        }
        assert_eq!(events(60_000), EpollFlags::EPOLLIN);
        stream.receive(&receiver, index..index + 1);
    }
}

#[test]
fn clients_that_attach_during_a_restart_wait_and_succeed() {
    let cluster = Cluster::start(Daemon::builder().supervised());
    let [a] = &cluster.members;
    let mut random = random();
    thread::scope(|scope| {
        let killer = scope.spawn(move || {
            for _ in 0..scale(25, 300) {
                random_pause(&mut random, Duration::from_millis(10));
                a.daemon.crash();
            }
        });
        // The same port every time: each close must be final, wherever the kill lands.
        while !killer.is_finished() {
            rds_tests::checks::ping_from(&a.bind(4000), a.ip());
        }
    });
    wait_until("the sockets to be retired", || a.daemon.status().sockets.is_empty());
}

#[test]
fn sigterm_flushes_but_not_for_ever() {
    let mut cluster = Cluster::start(Daemon::builder().config("[timeouts]\nshutdown = \"3s\"\n"));
    let [a, b] = &mut cluster.members;
    let (sender, receiver) = (a.bind(4000), b.bind(4000));
    sender.send_to(b"never to be acknowledged", (ABSENT, 9).into()).unwrap();
    let stream = Stream::new(Sizes::Fixed(8192), (a.ip(), 4000), (b.ip(), 4000));
    stream.send(&sender, 0..1);
    stream.receive(&receiver, 0..1);

    // These are still in the client's ring when the signal comes.
    a.daemon.process.signal(Signal::SIGSTOP);
    stream.send(&sender, 1..100);
    a.daemon.process.signal(Signal::SIGTERM);
    a.daemon.process.signal(Signal::SIGCONT);
    assert!(a.daemon.process.wait().success());
    stream.receive(&receiver, 1..100);
}

fn assert_every_call_fails(member: &Member, socket: &rds::Socket) {
    let peer = (member.ip(), 9);
    let results = [
        socket.recv(&mut [0; 8]).map(drop),
        socket.peek(&mut [0; 8]).map(drop),
        socket.send_to(b"x", peer).map(drop),
        socket.send_to(b"x", (ABSENT, 9)).map(drop),
        socket.cancel(peer),
    ];
    assert_eq!(
        results.map(|result| result.map_err(|error| error.errno())),
        [Err(libc::ECONNRESET); 5]
    );
}

#[test]
fn the_end_of_the_store_fails_every_call() {
    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        let daemon = Daemon::builder().supervised().config("[timeouts]\nshutdown = \"100ms\"\n");
        let mut cluster = Cluster::start(daemon);
        let [a] = &mut cluster.members;
        let [reading, writing, flushing, idle] = [4000, 4001, 4002, 4003].map(|port| a.bind(port));
        // What was delivered can still be read.
        let stream = Stream::new(Sizes::Fixed(100), (a.ip(), 4003), (a.ip(), 4003));
        stream.send(&idle, 0..3);
        idle.rds().flush().unwrap();
        writing.send_to(&vec![0; 1 << 20], (ABSENT, 9).into()).unwrap();
        flushing.send_to(b"x", (ABSENT, 9).into()).unwrap();

        thread::scope(|scope| {
            let calls = [
                scope.spawn(|| reading.rds().recv(&mut [0; 8]).map(drop)),
                scope.spawn(|| writing.rds().send_to(b"x", (ABSENT, 9)).map(drop)),
                scope.spawn(|| flushing.rds().flush()),
            ];
            thread::sleep(Duration::from_millis(100));
            match signal {
                Signal::SIGKILL => a.daemon.process.kill(),
                _ => assert!(a.daemon.terminate().success()),
            }
            for call in calls {
                assert_eq!(
                    call.join().unwrap().map_err(|error| error.errno()),
                    Err(libc::ECONNRESET)
                );
            }
        });
        stream.receive(&idle, 0..3);
        assert_every_call_fails(a, idle.rds());
        let error = a.daemon.stack().try_bind((a.ip(), 0).into()).unwrap_err();
        assert_eq!(errno(&error), Some(libc::EAFNOSUPPORT));
    }
}

/// The state's memfd, among those that the supervisor holds.
fn stored_state(daemon: &Daemon) -> File {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", daemon.process.pid())).unwrap();
    let is_state = |path: &std::path::PathBuf| {
        fs::read_link(path).is_ok_and(|to| to.to_string_lossy().starts_with("/memfd:rdsd-state"))
    };
    let path =
        descriptors.map(|entry| entry.unwrap().path()).find(is_state).expect("a stored state");
    File::options().write(true).open(path).unwrap()
}

#[test]
fn state_of_an_unknown_layout_is_never_read() {
    let cluster = Cluster::start(Daemon::builder().supervised());
    let [a, b] = &cluster.members;
    let old = a.bind(4000);
    a.ping(b);

    // In every layout, the second word is the version.
    stored_state(&a.daemon).write_all_at(&999u64.to_ne_bytes(), 8).unwrap();
    a.daemon.crash();

    let status = a.daemon.status();
    assert!(status.sockets.is_empty(), "{:#?}", status.sockets);
    assert!(a.daemon.log().contains("layout is version 999"), "{}", a.daemon.log());
    assert_every_call_fails(a, old.rds());

    // The new state is as good as any: it carries traffic, and survives.
    let load = Load::start(a, b, Duration::ZERO);
    load.wait_for_progress();
    a.daemon.crash();
    load.wait_for_progress();
    load.finish();
}

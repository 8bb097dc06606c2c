//! The times and rates that the guarantees name. `make soak` runs this on an otherwise idle
//! machine; `docs/testing.md` and `docs/performance.md` have the results.

mod paths;

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use rds_proto::admin::SessionState;
use rds_tests::incast::{Flood, Incast};
use rds_tests::traffic::{Exchange, Plan, Sizes};
use rds_tests::{Cluster, Daemon, Member, Usage, checks, scale, seed, wait_until};

const MEASUREMENTS: [(&str, fn()); 9] = [
    ("idle", idle_cpu),
    ("system-calls", system_calls),
    ("resume", resume_time),
    ("dead-peer", dead_peer_detection),
    ("neighbours", neighbours_rate),
    ("incast", beside_an_incast),
    ("path-gaps", paths::gaps),
    ("path-rate", paths::busy_rate),
    ("path-idle", paths::idle_peers),
];

/// Makes the measurements whose names begin with an argument, or else all but those of paths. Those
/// have targets of speed, and are meant for a release build.
fn main() {
    let names = MEASUREMENTS.map(|(name, _)| name);
    let wanted: Vec<String> = std::env::args().skip(1).collect();
    let is_known = |start: &String| names.iter().any(|name| name.starts_with(start));
    assert!(wanted.iter().all(is_known), "choose from {names:?}");
    for (name, measure) in MEASUREMENTS {
        if wanted.is_empty() && !name.starts_with("path-")
            || wanted.iter().any(|start| name.starts_with(start))
        {
            measure();
        }
    }
}

fn sorted(mut values: Vec<f64>) -> Vec<f64> {
    values.sort_by(f64::total_cmp);
    values
}

/// The median and the range.
fn spread(values: impl Iterator<Item = f64>) -> String {
    let values = sorted(values.collect());
    let (least, median, most) = (values[0], values[values.len() / 2], values[values.len() - 1]);
    format!("{median:.2} ({least:.2} to {most:.2})")
}

fn idle_cpu() {
    let cluster = Cluster::start(Daemon::builder());
    let [a, b] = &cluster.members;
    let sockets: Vec<_> = (0..200).map(|_| a.bind(0)).collect();
    sockets.iter().for_each(|socket| checks::ping_from(socket, b.ip()));
    let pid = a.daemon.status().pid;
    let (before, start) = (Usage::of(pid).cpu, Instant::now());
    thread::sleep(Duration::from_secs(scale(1, 10)));
    let share = (Usage::of(pid).cpu - before).div_duration_f64(start.elapsed());
    println!("Idle daemon, 200 sockets and a live link: {:.3}% of a core", 100.0 * share);
}

/// Counts the system calls of both clients of a 64-byte stream. Only the calls that match `filter`
/// stop in the tracer, so the others run at full speed.
fn count_calls(from: &Member, to: &Member, messages: u32, filter: &str) -> [f64; 2] {
    let (source, target) = (format!("{}:6000", from.ip()), format!("{}:6001", to.ip()));
    let clients = [(to, "receive", &target, &source), (from, "send", &source, &target)];
    let clients = clients.map(|(member, role, local, remote)| {
        let summary = member.daemon.directory().join(role);
        let output = summary.to_str().expect("a plain path");
        let strace =
            ["strace", "-f", "--seccomp-bpf", "-c", "-U", "calls", "-e", filter, "-o", output];
        (
            member.daemon.test_client(&strace, &format!("{role} {local} {remote} 64 {messages}")),
            summary,
        )
    });
    clients.map(|(mut client, summary)| {
        assert!(client.wait().success());
        // With no calls at all there is no table.
        let table = std::fs::read_to_string(summary).expect("strace's summary");
        let total = table.lines().find_map(|line| line.strip_suffix("total")).unwrap_or("0");
        total.trim().parse::<f64>().expect("a count") / f64::from(messages)
    })
}

fn system_calls() {
    let cluster = Cluster::start(Daemon::builder());
    let [a, b] = &cluster.members;
    for (place, to) in [("TCP", b), ("one host", a)] {
        let [[receiver, sender], [receiver_yields, sender_yields]] =
            ["!sched_yield", "sched_yield"]
                .map(|filter| count_calls(a, to, scale(100_000, 10_000_000), filter));
        println!(
            "System calls per 64-byte message, {place}: sender {sender:.5}, receiver {receiver:.5}; \
             sched_yield apart: {sender_yields:.5} and {receiver_yields:.5}"
        );
    }
}

fn resume_time() {
    let cluster = Cluster::start(Daemon::builder().supervised());
    let [a, b] = &cluster.members;
    let traffic = a.exchange(b, Plan::endless(2, Sizes::UpTo(64 << 10)));
    let pinger = a.bind(0);
    let mut random = fastrand::Rng::with_seed(seed());
    let kill = |turn: usize| {
        traffic.wait_for_progress();
        thread::sleep(Duration::from_micros(random.u64(..50_000)));
        let killed_at = [a, b][turn % 2].daemon.crash();
        checks::ping_from(&pinger, b.ip());
        killed_at.elapsed().as_secs_f64() * 1e3
    };
    let times = sorted((0..scale(4, 200)).map(kill).collect());
    traffic.finish();
    let (count, median, worst) = (times.len(), times[times.len() / 2], times[times.len() - 1]);
    println!(
        "From kill -9 to a round trip on TCP, {count} kills: median {median:.0} ms, worst {worst:.0} ms"
    );
}

fn dead_peer_detection() {
    let cluster = Cluster::<7>::start(Daemon::builder());
    let [a, peers @ ..] = &cluster.members;
    let detect = |(turn, peer): (u32, &Member)| {
        // Each peer dies at another point of the heartbeat's period.
        a.ping(peer);
        thread::sleep(Duration::from_millis(230) * turn);
        match turn % 2 {
            0 => cluster.network.cut_off(&peer.host),
            _ => peer.daemon.process.signal(Signal::SIGSTOP),
        }
        let died_at = Instant::now();
        while a.daemon.session(peer.ip()).is_some_and(|session| session.state == SessionState::Up) {
            assert!(died_at.elapsed() < rds_tests::PATIENCE, "a dead peer went unnoticed");
            thread::sleep(Duration::from_millis(10));
        }
        died_at.elapsed().as_secs_f64()
    };
    let times = sorted(thread::scope(|scope| {
        let threads: Vec<_> =
            (0..).zip(peers).map(|peer| scope.spawn(move || detect(peer))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a time")).collect()
    }));
    println!(
        "A peer cut off or hung is found after {:.2} to {:.2} s",
        times[0],
        times[times.len() - 1]
    );
}

fn rate(traffic: &Exchange) -> f64 {
    rate_over(Duration::from_millis(scale(100, 1000)), traffic)
}

fn rate_over(span: Duration, traffic: &Exchange) -> f64 {
    let (before, start) = (traffic.totals().messages, Instant::now());
    thread::sleep(span);
    (traffic.totals().messages - before) as f64 / start.elapsed().as_secs_f64()
}

/// Measures a busy pair alone and beside each nuisance, in turns.
fn neighbours_rate() {
    let cluster = Cluster::start(Daemon::builder());
    let [a, b] = &cluster.members;
    let traffic = a.exchange(b, Plan::endless(1, Sizes::Fixed(1024)));
    let dead = (Ipv4Addr::new(198, 18, 0, 250), 9);

    let stopped_receiver = || {
        let (source, target) = (format!("{}:6000", a.ip()), format!("{}:6000", b.ip()));
        let receiver = b.daemon.test_client(&[], &format!("receive {target} {source} 4096"));
        receiver.signal(Signal::SIGSTOP);
        let _sender = a.daemon.test_client(&[], &format!("send {source} {target} 4096"));
        let is_congested =
            |socket: &rds_proto::admin::Socket| socket.port == 6000 && socket.congested;
        wait_until("congestion", || b.daemon.status().sockets.iter().any(is_congested));
        rate(&traffic)
    };
    let dead_peer = |cancelling: bool| {
        let (socket, done) = (a.bind(6001), AtomicBool::new(false));
        socket.set_nonblocking(true);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    while socket.rds().send_to(&[0; 4096], dead).is_ok() {}
                    thread::sleep(Duration::from_millis(10));
                    if cancelling || done.load(Relaxed) {
                        socket.rds().cancel(dead).expect("cancel");
                    }
                }
            });
            let rate = rate(&traffic);
            done.store(true, Relaxed);
            rate
        })
    };
    let nuisances: [(&str, &dyn Fn() -> f64); 3] = [
        ("a stopped receiver", &stopped_receiver),
        ("sends to a dead peer", &|| dead_peer(false)),
        ("sends and cancels to a dead peer, 1 MiB every 10 ms", &|| dead_peer(true)),
    ];
    for (name, beside) in nuisances {
        let ratios = spread((0..scale(1, 5)).map(|_| beside() / rate(&traffic)));
        println!("A busy pair's rate beside {name}, over its own: {ratios}");
    }
    traffic.finish();
}

/// The rate and the median round trip of another pair of ports, on one of the flood's links.
fn bystanders(Incast { sending, receiving, peers, .. }: &Incast) -> [f64; 2] {
    let (near, far) = (sending.daemon.stack(), receiving.daemon.stack());
    let (asker, server) = (near.bind((peers[0], 0).into()), receiving.bind(5000));
    let round_trip = |_| {
        let start = Instant::now();
        asker.send_to(b"?", (receiving.ip(), 5000).into()).expect("asking");
        let (_, source) = server.recv_from(&mut [0]).expect("the question");
        server.send_to(b"!", source).expect("answering");
        asker.recv_from(&mut [0]).expect("the answer");
        start.elapsed().as_secs_f64()
    };
    let times = sorted((0..5000).map(round_trip).collect());
    let plan = Plan::endless(1, Sizes::Fixed(1024));
    let traffic = Exchange::start((&near, peers[0]), (&far, receiving.ip()), plan);
    traffic.wait_for_progress();
    let rate = rate(&traffic);
    traffic.finish();
    [rate, times[times.len() / 2]]
}

/// Measures bystanders while a flood waits for its reader, and again once it has been read.
fn beside_an_incast() {
    for (messages, bytes) in [(4000, 8), (3, 50_000), (1, 1 << 20)] {
        let round = |_| {
            let flood = Flood { messages, bytes, ..Flood::crowd() };
            let mut incast = Incast::start([0; 2].map(|_| Daemon::builder()), "", flood);
            let (sending, mut parked) = (&incast.sending.daemon, 0);
            wait_until("the flood to come to rest", || {
                thread::sleep(Duration::from_millis(200));
                let before = std::mem::replace(&mut parked, sending.counter("messages_parked"));
                parked > 0 && parked == before
            });
            let beside = bystanders(&incast);
            incast.assert_within_limits();
            let resident_bytes = Usage::of(incast.receiving.daemon.status().pid).resident_bytes;
            incast.finish();
            let alone = bystanders(&incast);
            [beside[0] / alone[0], beside[1] / alone[1], resident_bytes as f64 / f64::from(1 << 20)]
        };
        let rounds: Vec<_> = (0..scale(1, 7)).map(round).collect();
        let [rate, time, memory] = [0, 1, 2].map(|at| spread(rounds.iter().map(|it| it[at])));
        println!(
            "Beside 1,000 senders of {bytes} bytes onto a stopped reader: rate {rate} and round \
             trip {time} of their own; {memory} MiB resident in the reader's daemon"
        );
    }
}

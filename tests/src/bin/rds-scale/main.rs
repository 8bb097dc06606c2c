//! What idle sockets, idle peers and busy neighbours cost: `rds-scale SECONDS ROUNDS`.
//!
//! `make bench` runs it, and `docs/performance.md` has the results.

mod mesh;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rds::Socket;
use rds_proto::admin::SessionState;
use rds_tests::{Cluster, Daemon, Host, Member, wait_until};

const IDLE_SOCKETS: usize = 8000;
const IDLE_PEERS: usize = 1000;
const SENDERS: usize = 16;
const BULK_BYTES: usize = 64 << 10;
/// The last message of a stream is the only empty one.
const END: &[u8] = &[];

fn bind(daemon: &Daemon, ip: IpAddr) -> Socket {
    Socket::options().daemon(daemon.socket_path()).bind((ip, 0)).expect("a socket")
}

/// Sends messages of `bytes` until `stop`, and returns how many.
fn flood(from: &Socket, to: &Socket, bytes: usize, stop: impl Fn() -> bool) -> u64 {
    let (to, message, mut count) = (to.local_addr().expect("an address"), vec![1; bytes], 0);
    while !stop() {
        (0..16).for_each(|_| _ = from.send_to(&message, to).expect("sending"));
        count += 16;
    }
    from.send_to(END, to).expect("sending");
    count
}

/// Receives until the end of a stream.
fn sink(socket: &Socket) {
    let mut buffer = vec![0; BULK_BYTES];
    while socket.recv(&mut buffer).expect("receiving") != END.len() {}
}

fn rate(from: &Socket, to: &Socket, bytes: usize, time: Duration) -> f64 {
    let start = Instant::now();
    let count = thread::scope(|scope| {
        scope.spawn(|| sink(to));
        flood(from, to, bytes, || start.elapsed() >= time)
    });
    count as f64 / start.elapsed().as_secs_f64()
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Two daemons on loopback addresses, and a busy pair of sockets between them.
struct Pair {
    sender: Socket,
    receiver: Socket,
    near: Daemon,
    far: Daemon,
    host: Host,
}

const NEAR: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 1));
const FAR: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 2));

impl Pair {
    fn start() -> Self {
        let host = Host::isolated();
        let [near, far] = [NEAR, FAR].map(|ip| Daemon::builder().on(&host).tcp(ip).start());
        Self { sender: bind(&near, NEAR), receiver: bind(&far, FAR), near, far, host }
    }

    /// This pair's rate as a share of a bare pair's, measured in turn.
    fn share_of_bare_rate(&self, time: Duration, rounds: usize) -> f64 {
        let bare = Self::start();
        let rate_of = |pair: &Self| rate(&pair.sender, &pair.receiver, 64, time);
        let (loaded, unloaded) = (0..rounds).map(|_| (rate_of(self), rate_of(&bare))).unzip();
        median(loaded) / median(unloaded)
    }
}

fn idle_sockets(time: Duration, rounds: usize) {
    let pair = Pair::start();
    let before = pair.near.usage().resident_bytes;
    let sockets: Vec<_> = (0..IDLE_SOCKETS).map(|_| bind(&pair.near, NEAR)).collect();
    // Each has been busy once: idle memory is what it keeps afterwards.
    let mut message = vec![1; BULK_BYTES];
    for socket in &sockets {
        socket.send_to(&message, socket.local_addr().expect("an address")).expect("sending");
        socket.recv(&mut message).expect("receiving");
    }
    thread::sleep(Duration::from_secs(3));
    let each = (pair.near.usage().resident_bytes - before) / IDLE_SOCKETS as u64;
    println!("| Resident memory of an idle socket | {} KiB | at most 64 KiB |", each >> 10);
    let share = 100.0 * pair.share_of_bare_rate(time, rounds);
    println!("| A busy pair's rate beside 8,000 idle sockets | {share:.0}% | at least 90% |");
}

fn idle_peers(time: Duration, rounds: usize) {
    let pair = Pair::start();
    let networks = (1..=4).map(|third| format!("127.0.{third}.0/24"));
    let crowd =
        networks.fold(Daemon::builder().on(&pair.host), |builder, net| builder.tcp(net)).start();
    for peer in crowd.status().addresses.iter().filter(|a| a.address.is_ipv4()).take(IDLE_PEERS) {
        pair.sender.send_to(&[], (peer.address, 0)).expect("a ping");
        pair.sender.recv(&mut []).expect("its pong");
    }
    wait_until("every link", || {
        pair.near.status().sessions.iter().filter(|s| s.state == SessionState::Up).count()
            == IDLE_PEERS
    });
    // The bare pair shares the machine with those heartbeats too, so it is measured afterwards.
    let loaded =
        median((0..rounds).map(|_| rate(&pair.sender, &pair.receiver, 64, time)).collect());
    drop((crowd, pair.sender, pair.receiver, pair.near, pair.far));
    let bare = Pair::start();
    let unloaded =
        median((0..rounds).map(|_| rate(&bare.sender, &bare.receiver, 64, time)).collect());
    let share = 100.0 * loaded / unloaded;
    println!("| A busy pair's rate beside 1,000 idle peers | {share:.0}% | at least 90% |");
}

fn beside_bulk(time: Duration) {
    let cluster = Cluster::start(Daemon::builder());
    let [a, b, c, d] = &cluster.members;
    let round_trips = |members: [&Member; 4]| {
        let [median, p99] = round_trip_micros(members.map(|m| bind(&m.daemon, m.ip())), time);
        format!("median {median} µs, p99 {p99} µs")
    };
    let shared = round_trips([a, b, a, c]);
    println!(
        "| 64 B round trip beside a bulk stream to another peer | {shared} | p99 under 1 ms |"
    );
    // This shares nothing but the CPUs, so it shows how much of the delay is the scheduler's.
    let apart = round_trips([d, b, a, c]);
    println!("| The same with the stream between two other daemons | {apart} | |");
}

/// The median and the p99 of small round trips, while a bulk stream runs.
fn round_trip_micros([bulk_from, bulk_to, asker, echo]: [Socket; 4], time: Duration) -> [u128; 2] {
    let (done, echo_address) = (AtomicBool::new(false), echo.local_addr().expect("an address"));
    let round_trip = || {
        let sent = Instant::now();
        asker.send_to(&[1; 64], echo_address).expect("asking");
        asker.recv(&mut [0; 64]).expect("the answer");
        sent.elapsed()
    };
    let mut samples = thread::scope(|scope| {
        scope.spawn(|| sink(&bulk_to));
        scope.spawn(|| flood(&bulk_from, &bulk_to, BULK_BYTES, || done.load(Relaxed)));
        scope.spawn(|| {
            let mut message = [0; 64];
            while let (1.., from) = echo.recv_from(&mut message).expect("a question") {
                echo.send_to(&message, from).expect("answering");
            }
        });
        round_trip();
        let start = Instant::now();
        let samples = std::iter::repeat_with(round_trip).take_while(|_| start.elapsed() < time);
        let samples: Vec<_> = samples.collect();
        done.store(true, Relaxed);
        asker.send_to(END, echo_address).expect("ending");
        samples
    });
    samples.sort();
    [50, 99]
        .map(|percent| samples.get(samples.len() * percent / 100).map_or(0, Duration::as_micros))
}

fn equal_senders(time: Duration) {
    let cluster = Cluster::start(Daemon::builder());
    let [a, b] = &cluster.members;
    let pairs: Vec<_> = (0..SENDERS).map(|_| [a, b].map(|m| bind(&m.daemon, m.ip()))).collect();
    let rates: Vec<f64> = thread::scope(|scope| {
        let streams =
            pairs.iter().map(|[from, to]| scope.spawn(move || rate(from, to, 4096, time)));
        streams
            .collect::<Vec<_>>()
            .into_iter()
            .map(|stream| stream.join().expect("a rate"))
            .collect()
    });
    let ratio =
        rates.iter().copied().fold(0.0, f64::max) / rates.iter().copied().fold(f64::MAX, f64::min);
    println!("| Largest share over smallest, of 16 equal senders | {ratio:.2} | at most 2 |");
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (time, rounds) = match arguments.as_slice() {
        [role, host, process] if role == mesh::MEMBER => {
            return Ok(mesh::take_part(host.parse()?, process.parse()?)?);
        }
        [seconds, rounds] => (Duration::from_secs_f64(seconds.parse()?), rounds.parse()?),
        _ => return Err("usage: rds-scale SECONDS ROUNDS".into()),
    };
    let (_, most_descriptors) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_descriptors, most_descriptors)?;
    println!("| Measure | Result | Target |\n| --- | --- | --- |");
    idle_sockets(time, rounds);
    idle_peers(time, rounds);
    beside_bulk(time * rounds as u32);
    equal_senders(time * rounds as u32);
    mesh::run();
    Ok(())
}

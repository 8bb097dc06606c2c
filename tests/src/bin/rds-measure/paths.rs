//! What a switch of paths costs, and what a second path costs while it is not needed.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rds_proto::admin::{PathState, Session, SessionState};
use rds_tests::rails::{self, BOTH_RAILS, Fault, Pair};
use rds_tests::traffic::{Plan, Sizes, Stream};
use rds_tests::{Daemon, Endpoint, Host, Usage, checks, ip, scale, seed, wait_until};

use crate::{rate_over, sorted};

/// How long a busy pair is measured at a time.
const SPELL: Duration = Duration::from_millis(200);
const TICK: Duration = Duration::from_micros(500);
const TICK_BYTES: usize = 1024;

/// A checked message at every tick in one direction, and the longest time between two arrivals.
#[derive(Default)]
struct Ticks {
    sent: AtomicU64,
    received: AtomicU64,
    longest_gap_micros: AtomicU64,
    done: AtomicBool,
}

impl Ticks {
    fn send(&self, stream: Stream, socket: &Endpoint, to: SocketAddr) {
        while !self.done.load(Relaxed) {
            let index = self.sent.fetch_add(1, Relaxed);
            stream.send(socket, index..index + 1);
            thread::sleep(TICK);
        }
        socket.send_to(&[], to).expect("the end");
    }

    fn receive(&self, stream: Stream, socket: &Endpoint) {
        let (mut buffer, mut last) = ([0; TICK_BYTES + 1], Instant::now());
        while let (length @ 1.., _) = socket.recv_from(&mut buffer).expect("a tick") {
            let gap = std::mem::replace(&mut last, Instant::now()).elapsed();
            self.longest_gap_micros.fetch_max(gap.as_micros() as u64, Relaxed);
            stream.check(self.received.fetch_add(1, Relaxed), &buffer[..length]);
        }
        assert_eq!(self.received.load(Relaxed), self.sent.load(Relaxed), "ticks were lost");
    }

    /// In milliseconds, since the last call. It waits for a gap that is still open.
    fn take_longest_gap(&self) -> f64 {
        let sent = self.sent.load(Relaxed);
        wait_until("a new tick", || self.received.load(Relaxed) > sent);
        self.longest_gap_micros.swap(0, Relaxed) as f64 / 1e3
    }
}

/// Ends the ticks, also if the measurement fails.
struct Ticking<'a>(&'a [Ticks; 2]);

impl Ticking<'_> {
    /// The longest gap in either direction while `work` runs, and shortly afterwards.
    fn longest_gap(&self, work: impl FnOnce()) -> f64 {
        let take = || self.0.iter().map(Ticks::take_longest_gap).fold(0.0, f64::max);
        take();
        work();
        thread::sleep(Duration::from_millis(100));
        take()
    }
}

impl Drop for Ticking<'_> {
    fn drop(&mut self) {
        self.0.iter().for_each(|ticks| ticks.done.store(true, Relaxed));
    }
}

fn with_ticks<T>(pair: &Pair, work: impl FnOnce(&Ticking<'_>) -> T) -> T {
    let sockets = pair.members.each_ref().map(|member| member.bind(4000));
    let addresses = pair.members.each_ref().map(|member| SocketAddr::new(member.ip(), 4000));
    let ticks = <[Ticks; 2]>::default();
    thread::scope(|scope| {
        for (from, to) in [(0, 1), (1, 0)] {
            let stream = Stream::new(Sizes::Fixed(TICK_BYTES), addresses[from], addresses[to]);
            let (ticks, sockets) = (&ticks[from], &sockets);
            scope.spawn(move || ticks.send(stream, &sockets[from], addresses[to]));
            scope.spawn(move || ticks.receive(stream, &sockets[to]));
        }
        work(&Ticking(&ticks))
    })
}

fn print_gaps(cause: &str, gaps: Vec<f64>) {
    let gaps = sorted(gaps);
    let (count, median, worst) = (gaps.len(), gaps[gaps.len() / 2], gaps[gaps.len() - 1]);
    println!(
        "Longest gap in delivery, {cause}, {count} times: median {median:.1} ms, worst {worst:.1} ms"
    );
}

/// Each fault strikes either end in turn. Only the wait before a failback is not the default.
pub fn gaps() {
    let pair = Pair::start(&format!("{BOTH_RAILS}\ntimeouts.failback = '20ms'"));
    let (rounds, mut random) = (scale(2, 20), fastrand::Rng::with_seed(seed()));
    with_ticks(&pair, |ticks| {
        pair.wait_until_settled_on(0);
        print_gaps("with no fault", (0..rounds).map(|_| ticks.longest_gap(|| ())).collect());
        let mut failbacks = Vec::new();
        for fault in Fault::ALL {
            let strike = |member| {
                thread::sleep(Duration::from_micros(random.u64(..100_000)));
                let gap = ticks.longest_gap(|| {
                    pair.rails.inflict(fault, member, 0);
                    pair.wait_until_on(1);
                });
                failbacks.push(ticks.longest_gap(|| {
                    pair.rails.repair(fault, member, 0);
                    pair.wait_until_settled_on(0);
                }));
                gap
            };
            let cause = match fault {
                Fault::CarrierLost => "carrier lost",
                Fault::InterfaceDown => "interface set down",
                Fault::SilentOneWay => "silent one way",
                Fault::SilentBothWays => "silent both ways",
                Fault::Drained => "drained",
            };
            print_gaps(cause, pair.members.iter().cycle().take(rounds).map(strike).collect());
        }
        print_gaps("failing back", failbacks);
    });
}

/// The machine's speed drifts by far more than a second path may cost. So one busy pair has its
/// paths turned on and off by reloads, and each short spell is compared with the next.
pub fn busy_rate() {
    for bytes in [64, 64 << 10] {
        let pair = Pair::start(BOTH_RAILS);
        let [a, b] = &pair.members;
        let traffic = a.exchange(b, Plan::endless(1, Sizes::Fixed(bytes)));
        let rate_of = |has_paths| {
            let settings = if has_paths { BOTH_RAILS } else { "" };
            pair.members.iter().for_each(|member| member.daemon.reload(settings));
            pair.wait_for_sessions("its paths", |session| match has_paths {
                true => rails::is_settled(session),
                false => session.paths.is_empty(),
            });
            rate_over(SPELL, &traffic)
        };
        let ratio = |round| {
            let paths_first = round % 2 == 0;
            let [first, second] = [paths_first, !paths_first].map(rate_of);
            if paths_first { first / second } else { second / first }
        };
        let ratios = median_with_confidence((0..scale(10, 400)).map(ratio).collect());
        traffic.finish();
        assert_eq!(pair.counters("path_switches"), [0, 0], "a busy path was taken for dead");
        println!("A busy pair's rate of {bytes}-byte messages with two paths, over none: {ratios}");
    }
}

/// The median, and the ranks on either side between which the true one lies with 95% confidence.
fn median_with_confidence(values: Vec<f64>) -> String {
    let values = sorted(values);
    let (middle, ranks) = (values.len() / 2, (values.len() as f64).sqrt().ceil() as usize);
    let [least, median, most] = [middle - ranks, middle, middle + ranks].map(|at| values[at]);
    format!("{median:.3} (95% confidence: {least:.3} to {most:.3})")
}

const IDLE_PEERS: usize = 1000;

/// The CPU of a daemon whose peers are 1,000 loopback addresses of one other daemon. Each session
/// has its own addresses as one path, and one further address of each daemon as the other.
fn idle_percent(has_paths: bool) -> f64 {
    let host = Host::isolated();
    let daemon = |spare: &str| {
        let settings = if has_paths { format!("paths = ['{spare}']") } else { String::new() };
        Daemon::builder().on(&host).tcp(spare).config(&settings)
    };
    let (own, crowd) = (ip("127.0.0.4"), daemon("127.0.0.3"));
    let near = daemon("127.0.0.2").tcp(own).start();
    let crowd =
        (1..=4).fold(crowd, |crowd, third| crowd.tcp(format!("127.0.{third}.0/24"))).start();

    let socket = near.stack().bind((own, 0).into());
    let served = crowd.status().addresses.into_iter().map(|served| served.address);
    let peers = served.filter(|peer| matches!(peer, IpAddr::V4(peer) if peer.octets()[2] > 0));
    peers.take(IDLE_PEERS).for_each(|peer| checks::ping_from(&socket, peer));
    let is_ready = |session: &&Session| {
        let standbys = session.paths.iter().filter(|it| it.state == PathState::Standby);
        session.state == SessionState::Up && standbys.count() == usize::from(has_paths)
    };
    let all_are_ready = || near.status().sessions.iter().filter(is_ready).count() == IDLE_PEERS;
    wait_until("every link", all_are_ready);

    let pid = near.status().pid;
    thread::sleep(Duration::from_secs(scale(1, 5)));
    let (before, start) = (Usage::of(pid).cpu, Instant::now());
    thread::sleep(Duration::from_secs(scale(5, 30)));
    let share = (Usage::of(pid).cpu - before).div_duration_f64(start.elapsed());
    assert!(all_are_ready() && near.counter("path_failures") == 0, "an idle link failed");
    100.0 * share
}

pub fn idle_peers() {
    let (_, most_descriptors) = getrlimit(Resource::RLIMIT_NOFILE).expect("the limit");
    setrlimit(Resource::RLIMIT_NOFILE, most_descriptors, most_descriptors).expect("raising it");
    let [without, with] = [false, true].map(idle_percent);
    println!(
        "A daemon with 1,000 idle peers: {with:.2}% of a core with two paths each, \
         {without:.2}% without paths"
    );
}

//! Stops the daemon at every step of every commit, and of the recovery that follows.
//!
//! `rdsd-crash-points` is rdsd with the feature `crash-points`. Under one store, its first run
//! kills itself at the first step count in `RDSD_CRASH_AFTER_STEPS`, its second at the second.

use rds_tests::traffic::{LARGEST_BYTES, Plan, Sizes, Stream};
use rds_tests::{Daemon, Member, Network, built, checks, remote, scale, seed};

use crate::support::ABSENT;

/// Takes `subject` through every window: bind and close; ring to log, ring and overflow; link to
/// ring and overflow; overflow to ring; ack; cancel; congestion; both ends of a transfer.
/// `peer` may be `subject`.
fn scenario(subject: &Member, peer: &Member) {
    let few = Plan { sizes: Sizes::UpTo(100_000), ..Plan::mixed(1, 6) };
    subject.exchange(peer, few).finish();

    // More than the ring takes, yet too little to congest the port.
    let (sender, unread) = (peer.bind(4010), subject.bind(4011));
    unread.set_receive_buffer(4 << 20);
    let [large, tiny] = [LARGEST_BYTES - 16, 8]
        .map(|size| Stream::new(Sizes::Fixed(size), (peer.ip(), 4010), (subject.ip(), 4011)));
    large.send(&sender, 0..4);
    tiny.send(&sender, 0..3);
    sender.rds().flush().expect("flush");
    large.receive(&unread, 0..4);
    tiny.receive(&unread, 0..3);

    // Only the cancel's credit makes room for the next message, and lets the flush return.
    let cancelling = subject.bind(4020);
    cancelling.rds().set_send_buffer_size(8192).unwrap();
    cancelling.send_to(&[0; 8192], (ABSENT, 9).into()).expect("sending to a dead peer");
    cancelling.rds().cancel((ABSENT, 9)).expect("cancel");
    cancelling.rds().flush().expect("flush after a cancel");

    // Send, then close at once.
    let receiver = peer.bind(4021);
    let parting = Stream::new(Sizes::Fixed(3000), (subject.ip(), 4020), (peer.ip(), 4021));
    parting.send(&cancelling, 0..2);
    drop(cancelling);
    let successor = subject.bind(4020);
    parting.receive(&receiver, 0..2);

    // A crash may fail any of these. What is checked is that no status is false.
    for (owner, mover) in [(&successor, &receiver), (&receiver, &successor)] {
        remote::between(owner.rds(), mover.rds(), |owner| {
            [false, true].map(|writes| owner.transfer(writes, 5000))
        });
    }

    checks::congestion((&peer.daemon.stack(), peer.ip()), (&subject.daemon.stack(), subject.ip()));
    checks::ping_from(&successor, peer.ip());
    checks::ping_from(&sender, subject.ip());
    [unread, receiver].iter().for_each(|socket| socket.assert_empty());
}

/// Says which steps were being tried, if the scenario fails.
struct Attempt(String);

impl Drop for Attempt {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("failed with RDSD_CRASH_AFTER_STEPS={}", self.0);
        }
    }
}

fn sweep(with_peer: bool) {
    let (_network, [near, far]) = Network::with_hosts();
    // Runs the scenario, and gives the number of crashes.
    let attempt = |steps: String| {
        let attempt = Attempt(steps);
        let daemon = Daemon::builder().program(built("rdsd-crash-points")).supervised();
        let daemon = daemon.env("RDSD_CRASH_AFTER_STEPS", &attempt.0).env("RUST_LOG", "info");
        let subject = Member::start(near.clone(), daemon);
        let peer = with_peer.then(|| Member::start(far.clone(), Daemon::builder()));
        scenario(&subject, peer.as_ref().unwrap_or(&subject));
        let log = subject.daemon.log();
        log.matches("was ended by SIGKILL").count()
    };

    // Batching makes the number of steps vary, so go on until several runs in a row outlive theirs.
    let stride = scale(11, 1);
    let (mut step, mut unscathed, mut crashes, mut runs) = (1 + seed() % stride, 0, 0, 0);
    while unscathed < 5 {
        // The next two runs die in the recovery of what the first left, at steps that vary too.
        let count = attempt(format!("{step},{},{}", 1 + runs % 13, 1 + runs % 47));
        unscathed = if count == 0 { unscathed + 1 } else { 0 };
        (step, crashes, runs) = (step + stride, crashes + count, runs + 1);
    }
    assert!(step > 100, "the scenario has only {step} steps: is this the crash-point build?");
    let place = if with_peer { "on TCP" } else { "on one host" };
    println!("crash points {place}: {runs} runs up to step {step}, {crashes} crashes");
}

#[test]
fn on_one_host() {
    sweep(false);
}

#[test]
fn on_tcp() {
    sweep(true);
}

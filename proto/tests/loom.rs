//! The interleavings of the protocols by which a client and the daemon share a mapping.
//!
//! Run with `make test-loom`. Where a side would go to sleep it returns instead, and the test
//! checks afterwards that something was left to wake it.
#![cfg(loom)]

use std::collections::VecDeque;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use loom::sync::Mutex;
use loom::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};
use rds_proto::Host;
use rds_proto::client::*;
use rds_proto::memory::Span;

/// Runs two sides on a shared value, and checks what they return once both are done.
fn race<S: Sync + 'static, A: 'static, B: 'static>(
    start: fn() -> S,
    one: fn(&S) -> A,
    other: fn(&S) -> B,
    check: fn(&S, A, B),
) {
    loom::model(move || {
        let shared = std::sync::Arc::new(start());
        let copy = shared.clone();
        let thread = loom::thread::spawn(move || one(&copy));
        let second = other(&shared);
        check(&shared, thread.join().unwrap(), second);
    });
}

fn at(position: u64) -> Tail {
    Tail { position, skip_from: 0 }
}

/// Loom does not see the ring's own bytes, so each record also has a word here, which must be
/// visible whenever the record is.
#[derive(Default)]
struct SendRing {
    tail: SendTail,
    read: AtomicU64,
    sent_bytes: Tally,
    payloads: [AtomicU64; 2],
}

/// The first record is long enough for the ring to skip to its next lap, if it is found empty.
const LENGTHS: [u32; 2] = [9000, 8];

fn ring() -> Ring<'static> {
    use std::sync::atomic::AtomicU64;
    static WORDS: LazyLock<Vec<AtomicU64>> =
        LazyLock::new(|| (0..RING_BYTES / 8).map(|_| AtomicU64::new(0)).collect());
    Ring::new(Span::from_words(&WORDS))
}

impl SendRing {
    fn produce(&self) {
        for (length, payload) in LENGTHS.into_iter().zip(&self.payloads) {
            let (tail, read) = (self.tail.load(), self.read.load(Acquire));
            let record = Record::message(Host::default(), 0, length);
            let placed = ring().place(tail, read, &record).unwrap();
            payload.store(length.into(), Relaxed);
            let before = self.sent_bytes.at(tail.position);
            self.sent_bytes.prepare(before, before + u64::from(length), placed.tail.position);
            self.tail.publish(placed.tail);
        }
    }

    /// Takes a record if there is one, and returns how many have been taken.
    fn consume(&self, taken: usize) -> usize {
        let (tail, read) = (self.tail.load(), self.read.load(Relaxed));
        tail.check(read).unwrap();
        let Some(entry) = ring().peek(read, tail).unwrap() else { return taken };
        assert_eq!(entry.record.length, LENGTHS[taken]);
        assert_eq!(self.payloads[taken].load(Relaxed), LENGTHS[taken].into());
        self.read.store(entry.next, Release);
        taken + 1
    }
}

#[test]
fn the_ring_hands_over_whole_records_in_order_across_a_skip() {
    race(
        SendRing::default,
        |ring| ring.consume(ring.consume(0)),
        SendRing::produce,
        |ring, taken, ()| {
            assert_eq!(ring.consume(ring.consume(taken)), 2);
            assert_eq!(ring.sent_bytes.at(ring.tail.load().position), 9008);
        },
    );
}

#[test]
fn a_tally_read_without_the_lock_is_never_behind_its_position() {
    race(
        <(Tally, AtomicU64)>::default,
        |(tally, position)| {
            for step in [1, 2] {
                tally.prepare(10 * (step - 1), 10 * step, step);
                position.store(step, Release);
            }
        },
        |(tally, position)| {
            let position = position.load(Acquire);
            (position, tally.at(position))
        },
        |_, (), (position, total)| assert!((10 * position..=20).contains(&total)),
    );
}

#[test]
fn a_daemon_that_goes_to_sleep_sees_the_change_or_is_rung() {
    race(
        || {
            // The bell of an earlier sleep must not count for this one.
            let (doorbell, changed) = <(Doorbell, AtomicBool)>::default();
            doorbell.sleep();
            doorbell.ring(|| true);
            (doorbell, changed)
        },
        |(doorbell, changed)| {
            changed.store(true, Relaxed);
            let mut rang = false;
            doorbell.ring(|| {
                rang = true;
                true
            });
            rang
        },
        |(doorbell, changed)| {
            doorbell.wake();
            doorbell.sleep();
            changed.load(Relaxed)
        },
        |_, rang, seen| assert!(rang || seen),
    );
}

#[test]
fn a_sleep_is_rung_once_unless_the_packet_failed() {
    loom::model(|| {
        let (doorbell, mut attempts) = (Doorbell::default(), 0);
        doorbell.sleep();
        for _ in 0..4 {
            doorbell.ring(|| {
                attempts += 1;
                attempts == 2
            });
        }
        doorbell.wake();
        doorbell.ring(|| panic!("the daemon is polling"));
        assert_eq!(attempts, 2);
    });
}

/// A futex whose sleepers are only counted.
#[derive(Default)]
struct Futex {
    word: WakeWord,
    progress: AtomicU32,
    sleepers: Mutex<u32>,
}

impl Futex {
    fn wait_for(&self, progress: u32) {
        loop {
            let value = self.word.announce();
            if self.progress.load(Relaxed) >= progress {
                return;
            }
            let mut sleepers = self.sleepers.lock().unwrap();
            if self.word.0.load(Relaxed) == value {
                return *sleepers += 1;
            }
        }
    }

    fn step(&self) {
        self.progress.fetch_add(1, Relaxed);
        if self.word.advance() {
            *self.sleepers.lock().unwrap() = 0;
        }
    }
}

#[test]
fn no_waiter_is_left_asleep_by_two_wakers() {
    loom::model(|| {
        let futex = std::sync::Arc::new(Futex::default());
        // Another waiter has announced itself before, so the wakers race for the word.
        futex.word.announce();
        let wakers = [futex.clone(), futex.clone()].map(|f| loom::thread::spawn(move || f.step()));
        futex.wait_for(2);
        wakers.into_iter().for_each(|waker| waker.join().unwrap());
        assert_eq!(*futex.sleepers.lock().unwrap(), 0);
    });
}

#[test]
fn no_waiter_is_left_asleep_by_one_waker() {
    race(
        Futex::default,
        Futex::step,
        |futex| futex.wait_for(1),
        |futex, (), ()| {
            assert_eq!(*futex.sleepers.lock().unwrap(), 0);
        },
    );
}

/// A receive ring whose records are 8 bytes each, and the connection's queue of tokens.
#[derive(Default)]
struct Connection {
    tail: ReceiveTail,
    tokens: Mutex<VecDeque<Token>>,
    discarded: AtomicU64,
}

impl Connection {
    fn parked() -> Self {
        let connection = Self::default();
        assert!(connection.tail.park(0));
        connection
    }

    fn holding_one_record() -> Self {
        let connection = Self::parked();
        connection.publish(8, false);
        connection
    }

    fn publish(&self, position: u64, edge_triggered: bool) {
        let send = |token| self.tokens.lock().unwrap().push_back(token);
        self.tail.publish(at(position), edge_triggered, send);
    }

    fn is_readable(&self) -> bool {
        !self.tokens.lock().unwrap().is_empty()
    }

    /// Discards stale tokens as the library does, and says whether it saw a newer one.
    fn discard(&self, read: u64) -> bool {
        loop {
            let Some(token) = self.tokens.lock().unwrap().front().copied() else { return false };
            if token.position > read {
                return true;
            }
            self.tokens.lock().unwrap().pop_front();
            self.discarded.store(token.serial, Relaxed);
            if self.tail.latest_serial() == token.serial {
                return false;
            }
        }
    }

    /// Takes what it may, parks if that empties the ring, and returns the read position.
    fn drain(&self, mut read: u64) -> u64 {
        let (tail, readiness) = self.tail.load();
        if tail.position > read && (readiness != Readiness::Signalling || self.discard(read)) {
            read = tail.position;
        }
        if self.tail.park(read) && self.tail.latest_serial() != self.discarded.load(Relaxed) {
            self.discard(read);
        }
        read
    }

    fn assert_truthful(&self, read: u64) {
        let unread = self.tail.load().0.position > read;
        assert_eq!(self.is_readable(), unread, "POLLIN is wrong at {read}");
    }
}

#[test]
fn pollin_is_set_exactly_while_records_are_unread() {
    race(
        Connection::parked,
        |connection| [8, 16].into_iter().for_each(|position| connection.publish(position, false)),
        |connection| connection.drain(connection.drain(0)),
        |connection, (), read| {
            connection.assert_truthful(read);
            assert_eq!(connection.drain(read), 16);
            connection.assert_truthful(16);
        },
    );
}

#[test]
fn parking_does_not_discard_the_token_of_a_newer_record() {
    race(
        Connection::holding_one_record,
        |connection| connection.publish(16, false),
        |connection| connection.drain(connection.drain(0)),
        |connection, (), read| connection.assert_truthful(read),
    );
}

#[test]
fn publishing_nothing_new_raises_nothing() {
    race(
        Connection::holding_one_record,
        |connection| connection.publish(8, true),
        |connection| connection.drain(0),
        |connection, (), read| connection.assert_truthful(read),
    );
}

#[test]
fn an_edge_triggered_reader_gets_a_token_for_what_it_has_not_read() {
    race(
        Connection::holding_one_record,
        |connection| connection.publish(16, true),
        |connection| connection.drain(0),
        |connection, (), read| {
            let last = connection.tokens.lock().unwrap().back().map(|token| token.position);
            assert!(read == 16 || last == Some(16));
            // A token may land after its records were read. The next look clears it.
            connection.assert_truthful(connection.drain(read));
        },
    );
}

#[test]
fn a_reader_passing_a_threshold_is_seen_or_calls() {
    race(
        || (AtomicU64::new(0), AtomicU64::new(u64::MAX), Doorbell::default()),
        |(read, call_at, _)| {
            read.store(8, Release);
            fence(SeqCst);
            call_at.load(Relaxed) <= 8
        },
        |(read, call_at, doorbell)| {
            call_at.store(8, Relaxed);
            doorbell.sleep();
            read.load(Acquire) == 8
        },
        |_, called, seen| assert!(called || seen),
    );
}

#[test]
fn trimming_never_wipes_a_record() {
    race(
        <(TrimGate, SendTail, AtomicU64)>::default,
        |(gate, tail, page)| {
            let entered = gate.enter();
            if entered {
                page.swap(7, Relaxed);
                tail.publish(at(8));
                gate.leave();
            }
            entered
        },
        |(gate, tail, page)| {
            gate.trim(|| {
                if tail.load().position == 0 {
                    page.swap(0, Relaxed);
                }
            });
        },
        |(gate, _, page), entered, ()| {
            assert!(!entered || page.load(Relaxed) == 7);
            assert!(gate.enter());
        },
    );
}

const CLASS: usize = 5;

fn awaited_by_a_blocked_sender() -> Interest {
    let interest = Interest::default();
    interest.register(CLASS, 0, false);
    interest
}

/// The daemon has counted the first relief. Returns the serial that it saw, and whether it nudged.
fn relieve(interest: &Interest) -> (u64, bool) {
    (interest.serial(), interest.is_waiting() && interest.settle(|_| 1))
}

fn refuse(interest: &Interest) {
    interest.register(CLASS, 0, true);
}

/// The daemon looks again only if the serial has moved.
fn assert_nudged(interest: &Interest, (serial, nudged): (u64, bool), (): ()) {
    let nudged_later = interest.serial() != serial && interest.settle(|_| 1);
    assert!(nudged || nudged_later);
    assert_eq!(interest.take_notice(), 1 << CLASS);
    assert!(!interest.is_waiting());
}

#[test]
fn a_refused_sender_is_told_of_a_relief_that_races_with_it() {
    race(Interest::default, relieve, refuse, assert_nudged);
}

#[test]
fn a_refused_sender_is_told_though_a_blocked_one_registered_first() {
    race(awaited_by_a_blocked_sender, relieve, refuse, assert_nudged);
}

#[test]
fn a_sender_refused_after_a_relief_is_told_now_or_at_the_next() {
    race(
        awaited_by_a_blocked_sender,
        relieve,
        |interest| interest.register(CLASS, 1, true),
        |interest, (_, nudged), ()| assert!(nudged || interest.settle(|_| 2)),
    );
}

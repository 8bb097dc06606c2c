//! The interleavings of the protocols by which a client and the daemon share a mapping.
//!
//! Run with `make test-loom`. Both sides run the code of `rds_proto::client` on a real [`Header`].
//! Only the kernel is modelled: its futex, and the connection's queue of tokens. Where a side would
//! go to sleep it returns instead, and the test checks afterwards that something will wake it.
#![cfg(loom)]

mod brief;
mod loans;
mod readers;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use loom::sync::Mutex;
use loom::sync::atomic::AtomicU64;
use rds_proto::Host;
use rds_proto::client::*;
use rds_proto::memory::Span;

const PORT: u16 = 1;
/// The payload of a message whose length does not matter.
const SMALL: u32 = 8;

/// Runs two sides on a socket that `start` has prepared, and checks what they return.
fn race<A: 'static, B: 'static>(
    start: fn(&Socket),
    one: fn(&Socket) -> A,
    other: fn(&Socket) -> B,
    check: fn(&Socket, A, B),
) {
    loom::model(move || {
        let socket = Socket::new();
        start(&socket);
        let copy = socket.clone();
        let thread = loom::thread::spawn(move || one(&copy));
        let second = other(&socket);
        check(&socket, thread.join().unwrap(), second);
    });
}

/// All that a client and the daemon share for one socket.
#[derive(Default)]
struct Socket {
    header: Header,
    board: Board,
    tokens: Mutex<VecDeque<Token>>,
    /// How many threads are asleep on [`Signals::writable`].
    sleepers: Mutex<u32>,
    /// Loom does not see the rings' own bytes, so these words stand for two payloads.
    payloads: [AtomicU64; 2],
    /// The daemon's own copy of the receive ring's tail, which it shares with nobody.
    delivered: std::cell::Cell<Tail>,
}

impl TokenQueue for &Socket {
    type Error = Infallible;

    fn peek(self) -> Result<Queued, Infallible> {
        Ok(self.tokens.lock().unwrap().front().copied().map_or(Queued::Nothing, Queued::Token))
    }

    fn take(self) -> Result<Option<Token>, Infallible> {
        Ok(self.tokens.lock().unwrap().pop_front())
    }

    fn count(self) -> Result<usize, Infallible> {
        Ok(self.tokens.lock().unwrap().len())
    }
}

fn message(length: u32) -> Record {
    Record::message(Host::default(), PORT, length)
}

impl Socket {
    fn new() -> std::rc::Rc<Self> {
        let socket = std::rc::Rc::new(Self::default());
        socket.mapping().initialise();
        socket.board.assign(0, Host::default());
        socket
    }

    fn mapping(&self) -> Mapping<'_> {
        // Loom runs all the threads of a test on that test's own thread.
        thread_local!(static RINGS: [Ring<'static>; 2] = [(); 2].map(|()| {
            let words: Vec<_> = (0..RING_BYTES / 8).map(|_| 0.into()).collect();
            Ring::new(Span::from_words(words.leak()))
        }));
        let [send_ring, receive_ring] = RINGS.with(|rings| *rings);
        Mapping { header: &self.header, send_ring, receive_ring }
    }

    /// Client: sends a message, whose payload is the word `payloads[index]`.
    fn send(&self, index: usize, length: u32) -> Result<(), Obstacle> {
        let mut writer = Writer::new(self.mapping(), &self.board);
        let placed = writer.place(&message(length))?;
        self.payloads[index].swap(length.into(), Relaxed);
        writer.add(&placed);
        writer.commit();
        Ok(())
    }

    /// Client: says whether a bell had to be sent.
    fn ring_doorbell(&self) -> bool {
        let mut rang = false;
        self.header.signals.doorbell.ring(|| {
            rang = true;
            true
        });
        rang
    }

    fn reader(&self) -> Reader<'_, &Self> {
        Reader::new(self.mapping(), self)
    }

    /// Client: takes the messages that are there, and says whether the daemon must be told.
    fn receive(&self, most: usize) -> bool {
        let mut reader = self.reader();
        for _ in 0..most {
            let Some(entry) = reader.next_message().unwrap() else { break };
            reader.pass(&entry);
        }
        reader.finish()
    }

    /// Daemon: adds a record to the receive ring.
    fn deliver(&self, record: Record) {
        let placed = self.mapping().receive_ring.place(self.delivered.get(), 0, &record);
        self.delivered.set(placed.unwrap().tail);
        self.publish();
    }

    fn publish(&self) {
        let edge_triggered = self.header.options.has(option::EDGE_TRIGGERED);
        let send = |token| self.tokens.lock().unwrap().push_back(token);
        self.header.delivered.tail.publish(self.delivered.get(), edge_triggered, send);
    }

    fn has_unread_records(&self) -> bool {
        self.header.receiving.read.load(Relaxed) != self.delivered.get().position
    }

    fn assert_pollin_is_true(&self) {
        assert_eq!(self.count() != Ok(0), self.has_unread_records(), "POLLIN is wrong");
    }
}

fn nothing(_: &Socket) {}

// The send ring.

/// The first message is long enough for the ring to skip to its next lap, if it is found empty.
const LENGTHS: [u32; 2] = [33_000, SMALL];

/// Daemon: takes message number `taken` if it is there, and returns how many have been taken.
fn drain(socket: &Socket, taken: usize) -> usize {
    let Mapping { header, send_ring, .. } = socket.mapping();
    let (tail, read) = (header.sending.tail.load(), header.drained.read.load(Relaxed));
    tail.check(read).unwrap();
    let Some(entry) = send_ring.peek(read, tail).unwrap() else { return taken };
    assert_eq!(entry.record.length, LENGTHS[taken]);
    assert_eq!(socket.payloads[taken].load(Relaxed), LENGTHS[taken].into());
    header.drained.publish(entry.next, 0, None);
    taken + 1
}

fn send_both(socket: &Socket) {
    (0..2).for_each(|index| socket.send(index, LENGTHS[index]).unwrap());
}

#[test]
fn the_ring_hands_over_whole_records_in_order_across_a_skip() {
    race(
        nothing,
        |socket| drain(socket, drain(socket, 0)),
        send_both,
        |socket, taken, ()| {
            assert_eq!(drain(socket, drain(socket, taken)), 2);
            assert_eq!(socket.header.unacknowledged_bytes(), 33_008);
        },
    );
}

#[test]
fn a_tally_read_without_the_lock_is_never_behind_its_position() {
    race(
        nothing,
        send_both,
        |socket| {
            let position = socket.header.sending.tail.load().position;
            (position, socket.header.sending.sent_bytes.at(position))
        },
        |_, (), (position, total)| {
            let least = match position {
                0 => 0,
                33_032 => 33_000,
                _ => 33_008,
            };
            assert!((least..=33_008).contains(&total));
        },
    );
}

#[test]
fn trimming_never_wipes_a_record() {
    race(
        nothing,
        |socket| socket.send(0, SMALL),
        |socket| {
            socket.header.trim_send_ring(|| {
                if socket.header.sending.tail.load().position == 0 {
                    socket.payloads[0].swap(0, Relaxed);
                }
            });
        },
        |socket, sent, ()| {
            assert!(sent.is_err() || socket.payloads[0].load(Relaxed) == SMALL.into());
            assert_eq!(socket.send(1, SMALL), Ok(()));
        },
    );
}

// The doorbell.

#[test]
fn a_daemon_that_goes_to_sleep_sees_the_message_or_is_rung() {
    race(
        // The bell of an earlier sleep must not count for this one.
        |socket| assert!(socket.ring_doorbell()),
        |socket| {
            socket.send(0, LENGTHS[0]).unwrap();
            socket.ring_doorbell()
        },
        |socket| {
            socket.header.signals.doorbell.wake();
            socket.header.signals.doorbell.sleep();
            drain(socket, 0) == 1
        },
        |_, rang, seen| assert!(rang || seen),
    );
}

#[test]
fn a_daemon_that_goes_to_sleep_sees_the_whole_request_or_is_rung() {
    const REQUEST: Request = Request::Revoke { serial: 7 };
    race(
        |socket| socket.header.signals.doorbell.wake(),
        |socket| {
            let mailbox = &socket.header.mailbox;
            mailbox.post(REQUEST);
            let rang = socket.ring_doorbell();
            assert!(!mailbox.is_idle() || mailbox.reply() == Ok([1, 2]));
            rang
        },
        |socket| {
            let mailbox = &socket.header.mailbox;
            socket.header.signals.doorbell.sleep();
            let seen = mailbox.asked() == 1;
            if seen {
                assert_eq!(mailbox.request(), Ok(REQUEST));
                mailbox.answer(1, Ok([1, 2]));
            }
            seen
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

// Blocked calls.

/// Client: waits until `is_done`. Where it would sleep, it counts itself and returns.
fn wait_until(socket: &Socket, is_done: impl Fn() -> bool) {
    let mut sleeper = Sleeper::new(&socket.header.signals.writable);
    while !is_done() {
        if let Some((futex, value)) = sleeper.prepare() {
            let mut sleepers = socket.sleepers.lock().unwrap();
            if futex.load(Relaxed) == value {
                return *sleepers += 1;
            }
        }
    }
}

fn wake_senders(socket: &Socket) {
    if socket.header.signals.writable.advance() {
        *socket.sleepers.lock().unwrap() = 0;
    }
}

fn allow_one_message(socket: &Socket) {
    socket.header.options.send_buffer_bytes.store(SMALL, Relaxed);
}

fn fill_send_buffer(socket: &Socket) {
    allow_one_message(socket);
    socket.send(0, SMALL).unwrap();
}

fn acknowledge(socket: &Socket) {
    let read = message(SMALL).ring_bytes() as u64;
    socket.header.drained.publish(read, SMALL.into(), Some(read));
}

#[test]
fn no_waiter_is_left_asleep_by_one_waker() {
    race(
        fill_send_buffer,
        |socket| {
            acknowledge(socket);
            wake_senders(socket);
        },
        |socket| wait_until(socket, || socket.header.unacknowledged_bytes() == 0),
        |socket, (), ()| assert_eq!(*socket.sleepers.lock().unwrap(), 0),
    );
}

#[test]
fn no_waiter_is_left_asleep_by_two_wakers() {
    loom::model(|| {
        let socket = Socket::new();
        // Another waiter has announced itself before, so the wakers race for the word.
        socket.header.signals.writable.announce();
        let wakers = [socket.clone(), socket.clone()].map(|socket| {
            loom::thread::spawn(move || {
                socket.payloads[0].fetch_add(1, Relaxed);
                wake_senders(&socket);
            })
        });
        wait_until(&socket, || socket.payloads[0].load(Relaxed) == 2);
        wakers.into_iter().for_each(|waker| waker.join().unwrap());
        assert_eq!(*socket.sleepers.lock().unwrap(), 0);
    });
}

// What `poll` reports.

fn watched(socket: &Socket) {
    assert!(!socket.header.watch());
}

fn deliver_one(socket: &Socket) {
    socket.deliver(message(SMALL));
}

fn watched_with_one_message(socket: &Socket) {
    watched(socket);
    deliver_one(socket);
}

fn edge_triggered_with_one_message(socket: &Socket) {
    socket.header.options.flags.fetch_or(option::EDGE_TRIGGERED, Relaxed);
    watched_with_one_message(socket);
}

fn receive_all(socket: &Socket) {
    socket.receive(2);
}

fn receive_twice(socket: &Socket) {
    (0..2).for_each(|_| _ = socket.receive(1));
}

#[test]
fn pollin_is_set_exactly_while_records_are_unread() {
    race(
        watched,
        |socket| (0..2).for_each(|_| deliver_one(socket)),
        receive_twice,
        |socket, (), ()| {
            socket.assert_pollin_is_true();
            receive_all(socket);
            assert!(!socket.has_unread_records());
            socket.assert_pollin_is_true();
        },
    );
}

#[test]
fn parking_does_not_discard_the_token_of_a_newer_record() {
    race(watched_with_one_message, deliver_one, receive_twice, |socket, (), ()| {
        socket.assert_pollin_is_true();
    });
}

#[test]
fn publishing_nothing_new_raises_nothing() {
    race(edge_triggered_with_one_message, Socket::publish, receive_all, |socket, (), ()| {
        socket.assert_pollin_is_true();
    });
}

#[test]
fn an_edge_triggered_reader_gets_a_token_for_what_it_has_not_read() {
    race(edge_triggered_with_one_message, deliver_one, receive_all, |socket, (), ()| {
        let last = socket.tokens.lock().unwrap().back().map(|token| token.position);
        assert!(!socket.has_unread_records() || last == Some(socket.delivered.get().position));
        // A token may land after its records were read. The next look clears it.
        receive_all(socket);
        socket.assert_pollin_is_true();
    });
}

#[test]
fn a_ring_emptied_while_watching_begins_is_parked_by_one_of_the_two() {
    race(
        deliver_one,
        |socket| socket.header.watch(),
        receive_all,
        |socket, must_park, ()| {
            if must_park {
                socket.reader().park_if_empty().unwrap();
            }
            socket.assert_pollin_is_true();
        },
    );
}

#[test]
fn a_buffer_filled_while_watching_begins_is_plugged_by_one_of_the_two() {
    race(
        allow_one_message,
        |socket| {
            watched(socket);
            socket.header.needs_plug()
        },
        |socket| {
            socket.send(0, SMALL).unwrap();
            socket.ring_doorbell();
            socket.header.needs_plug()
        },
        |_, by_watcher, by_sender| assert!(by_watcher || by_sender),
    );
}

#[test]
fn a_completion_gets_its_own_nudge_or_stops_the_reader_at_an_older_one() {
    race(
        |socket| {
            socket.deliver(message(64 << 10));
            socket.deliver(Record { kind: Kind::Nudge, ..message(0) });
        },
        |socket| {
            let tickets = &socket.header.tickets;
            let ticket = tickets.vacancy().unwrap();
            tickets.submit(ticket, 0, Notify::Always);
            assert!(tickets.end(ticket, Status::Success));
            !socket.header.receiving.is_far_behind(socket.delivered.get())
        },
        |socket| {
            let mut reader = socket.reader();
            let entry = reader.next_message().unwrap().unwrap();
            reader.pass(&entry);
            reader.commit();
            assert!(reader.next_message_unless(true).unwrap().is_none());
        },
        |socket, nudges_again, ()| assert!(nudges_again || socket.has_unread_records()),
    );
}

// Watermarks.

fn set_watermarks(socket: &Socket, at_position: u64, at_bytes: u64) -> bool {
    socket.header.delivered.watermarks.set(&socket.header.receiving, 0, at_position, at_bytes)
}

#[test]
fn a_reader_that_makes_room_in_the_ring_is_seen_or_rings() {
    race(
        deliver_one,
        |socket| socket.receive(1),
        |socket| set_watermarks(socket, socket.delivered.get().position, u64::MAX),
        |_, rings, seen| assert!(rings || seen),
    );
}

#[test]
fn a_reader_that_ends_its_congestion_is_seen_or_rings() {
    race(
        deliver_one,
        |socket| socket.receive(1),
        |socket| set_watermarks(socket, u64::MAX, SMALL.into()),
        |_, rings, seen| assert!(rings || seen),
    );
}

// Congestion.

fn congest(socket: &Socket) {
    assert!(socket.board.mark(0, PORT, || ()));
}

#[test]
fn a_sender_that_sees_its_credit_sees_the_congestion_that_it_caused() {
    race(
        fill_send_buffer,
        |socket| {
            congest(socket);
            acknowledge(socket);
        },
        |socket| socket.send(1, SMALL),
        |_, (), sent| assert!(sent.is_err()),
    );
}

#[test]
fn a_sender_never_waits_for_a_relief_that_it_has_already_counted() {
    race(
        congest,
        |socket| socket.board.clear(0, PORT, || ()),
        |socket| socket.board.check(Host::default(), PORT),
        |_, _, verdict| assert_ne!(verdict, Verdict::Congested { reliefs: 1 }),
    );
}

fn register(socket: &Socket, reliefs: u32, wants_notice: bool) {
    socket.header.interest.register(port_class(PORT), reliefs, wants_notice);
}

fn awaited_by_a_blocked_sender(socket: &Socket) {
    register(socket, 0, false);
}

fn refuse(socket: &Socket) {
    register(socket, 0, true);
}

/// Daemon: relieves the port once more, and says whether that calls for a nudge.
fn relieve(socket: &Socket) -> bool {
    congest(socket);
    assert!(socket.board.clear(0, PORT, || ()));
    settle(socket)
}

fn settle(socket: &Socket) -> bool {
    socket.header.interest.settle(|class| socket.board.reliefs[class].load(Acquire)).nudges
}

/// The sender rings after it has registered, so the daemon looks again.
fn assert_nudged(socket: &Socket, nudged: bool, (): ()) {
    let interest = &socket.header.interest;
    let nudged_later = settle(socket);
    assert!(nudged || nudged_later);
    assert_eq!(interest.take_notice(), 1 << port_class(PORT));
    assert!(!interest.is_waiting());
}

#[test]
fn a_refused_sender_is_told_of_a_relief_that_races_with_it() {
    race(nothing, relieve, refuse, assert_nudged);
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
        |socket| register(socket, 1, true),
        |socket, nudged, ()| assert!(nudged || relieve(socket)),
    );
}

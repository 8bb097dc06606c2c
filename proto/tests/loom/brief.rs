//! Brief holders of a lock, whose only fences are those of taking and releasing it.

use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use loom::cell::UnsafeCell;
use loom::sync::atomic::fence;

use super::*;

/// Client: sends a small message, and says whether that leaves it work to do.
fn send(socket: &Socket, thread_id: u32) -> Option<bool> {
    let lock = &socket.header.send_lock;
    let fill = |_| _ = socket.payloads[0].swap(SMALL.into(), Relaxed);
    let to = ((Host::default(), PORT).into(), 0);
    lock.take_briefly(thread_id).then_some(())?;
    let sent = socket.mapping().send_briefly(&socket.board, to, SMALL as usize, fill);
    lock.release_briefly();
    Some(sent?.leaves_work(&socket.header))
}

/// Client: takes a message, and says whether that leaves it work to do.
fn receive(socket: &Socket) -> Option<bool> {
    let lock = &socket.header.receive_lock;
    assert!(lock.take_briefly(1));
    let received = socket.mapping().receive_briefly(|_| ());
    lock.release_briefly();
    Some(received?.leaves_work(&socket.header))
}

fn sent_messages(socket: &Socket) -> u64 {
    socket.header.sending.tail.load().position / message(SMALL).ring_bytes() as u64
}

/// The first message in a ring is sent the long way.
fn stream_to_a_polling_daemon(socket: &Socket) {
    socket.header.signals.doorbell.wake();
    socket.send(1, SMALL).unwrap();
}

#[test]
fn two_senders_never_write_the_same_record() {
    race(
        stream_to_a_polling_daemon,
        |socket| send(socket, 1),
        |socket| send(socket, 2),
        |socket, one, other| {
            let accepted = [one, other].iter().flatten().count() as u64;
            assert!(accepted > 0);
            assert_eq!(sent_messages(socket), 1 + accepted);
            assert_eq!(socket.header.unacknowledged_bytes(), (1 + accepted) * u64::from(SMALL));
        },
    );
}

#[test]
fn a_daemon_that_goes_to_sleep_sees_the_message_or_is_rung() {
    race(
        stream_to_a_polling_daemon,
        |socket| send(socket, 1).unwrap(),
        |socket| {
            socket.header.signals.doorbell.sleep();
            sent_messages(socket) == 2
        },
        |_, rings, seen| assert!(rings || seen),
    );
}

#[test]
fn trimming_never_wipes_a_record() {
    race(
        stream_to_a_polling_daemon,
        |socket| send(socket, 1),
        |socket| {
            socket.header.trim_send_ring(|| {
                if sent_messages(socket) == 1 {
                    socket.payloads[0].swap(0, Relaxed);
                }
            });
        },
        |socket, sent, ()| {
            assert!(sent.is_none() || socket.payloads[0].load(Relaxed) == SMALL.into());
            assert!(send(socket, 1).is_some());
        },
    );
}

#[test]
fn a_buffer_filled_while_watching_begins_is_plugged_by_one_of_the_two() {
    race(
        |socket| {
            socket.header.options.send_buffer_bytes.store(2 * SMALL, Relaxed);
            stream_to_a_polling_daemon(socket);
        },
        |socket| {
            watched(socket);
            socket.header.needs_plug()
        },
        |socket| send(socket, 1).unwrap(),
        |_, by_watcher, by_sender| assert!(by_watcher || by_sender),
    );
}

#[test]
fn a_reader_that_makes_room_is_seen_or_rings() {
    race(
        deliver_one_to_an_open_ring,
        |socket| receive(socket).unwrap(),
        |socket| set_watermarks(socket, socket.delivered.get().position, u64::MAX),
        |_, rings, seen| assert!(rings || seen),
    );
}

/// A new ring is parked, and its first message is read the long way.
fn deliver_one_to_an_open_ring(socket: &Socket) {
    deliver_one(socket);
    socket.receive(1);
    deliver_one(socket);
}

#[test]
fn a_ring_emptied_while_watching_begins_is_parked_by_one_of_the_two() {
    race(
        deliver_one_to_an_open_ring,
        |socket| socket.header.watch(),
        receive,
        |socket, by_watcher, by_reader| {
            if by_watcher || by_reader == Some(true) {
                socket.reader().park_if_empty().unwrap();
            }
            socket.assert_pollin_is_true();
        },
    );
}

#[derive(Default)]
struct Descriptor {
    caller: FirstCaller,
    is_closed: AtomicU64,
    /// Loom fails the test if a call and the close both touch this with no order between them.
    socket: UnsafeCell<()>,
}

#[test]
fn a_close_waits_for_the_first_caller_or_keeps_it_out() {
    const CALLER: u64 = 1;
    const CLOSER: u64 = 2;
    loom::model(|| {
        let descriptor = Rc::new(Descriptor::default());
        let copy = descriptor.clone();
        let caller = loom::thread::spawn(move || {
            copy.caller.claim(CALLER);
            if copy.caller.enter(CALLER, || copy.is_closed.load(Acquire) == 0) {
                copy.socket.with(|_| ());
                copy.caller.leave();
            }
        });
        descriptor.is_closed.swap(1, SeqCst);
        // Loom gives that exchange no order among other `SeqCst` accesses, as C++ does.
        fence(SeqCst);
        assert!(!descriptor.caller.enter(CLOSER, || true));
        if !descriptor.caller.is_foreign_to(CLOSER) || !descriptor.caller.is_inside() {
            descriptor.socket.with_mut(|_| ());
        }
        caller.join().unwrap();
    });
}

#[test]
fn a_reader_that_gives_up_on_the_lock_takes_it_after_all_or_is_remembered() {
    race(
        |socket| assert!(socket.header.receive_lock.take_briefly(1)),
        |socket| {
            // As libc unlocks.
            socket.header.receive_lock.futex.swap(0, std::sync::atomic::Ordering::Release);
            socket.header.receive_lock.end_refusal()
        },
        |socket| {
            socket.header.receive_lock.note_refusal();
            // libc's `trylock` begins with a plain load, and has no fence when it fails.
            socket.header.receive_lock.futex.load(Relaxed) == 0
        },
        |socket, rings, is_free| {
            assert!(is_free || rings && socket.header.receive_lock.take_ended_refusal());
        },
    );
}

//! Readers that are woken one at a time. Here they really sleep, and loom reports it as a deadlock if
//! one is never woken.

use std::rc::Rc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use loom::sync::atomic::AtomicU32;
use loom::sync::{Condvar, Mutex};
use rds_proto::client::{ReaderLine, Sleeper};

#[derive(Default)]
struct Socket {
    line: ReaderLine,
    messages: AtomicU32,
    /// The kernel's side of the futex.
    kernel: (Mutex<()>, Condvar),
}

impl Socket {
    fn receive(&self, polls_first: bool) {
        if !(polls_first && self.line.stand_in()) {
            self.line.join();
        }
        let mut sleeper = Sleeper::new(&self.line.word);
        while self.messages.fetch_update(AcqRel, Acquire, |count| count.checked_sub(1)).is_err() {
            if let Some((futex, value)) = sleeper.prepare() {
                let queue = self.kernel.0.lock().unwrap();
                if futex.load(Relaxed) == value {
                    drop(self.kernel.1.wait(queue));
                }
            }
        }
        if self.line.leave(|| self.messages.load(Acquire) > 0) {
            self.wake(Condvar::notify_one);
        }
    }

    fn deliver(&self, count: u32) {
        self.messages.fetch_add(count, AcqRel);
        if self.line.word.advance() {
            self.wake(Condvar::notify_one);
        }
    }

    fn wake(&self, notify: fn(&Condvar)) {
        let _queue = self.kernel.0.lock().unwrap();
        notify(&self.kernel.1);
    }
}

fn serve_two_readers(one_polls: bool, daemon: fn(&Socket)) {
    let mut model = loom::model::Builder::new();
    // With three threads, every interleaving would take hours.
    model.preemption_bound = model.preemption_bound.or(Some(4));
    model.check(move || {
        let socket = Rc::new(Socket::default());
        let readers = [(socket.clone(), false), (socket.clone(), one_polls)]
            .map(|(socket, polls)| loom::thread::spawn(move || socket.receive(polls)));
        daemon(&socket);
        readers.into_iter().for_each(|reader| reader.join().unwrap());
    });
}

#[test]
fn a_reader_that_leaves_a_message_wakes_the_next() {
    serve_two_readers(false, |socket| socket.deliver(2));
}

#[test]
fn a_wake_up_that_one_reader_has_used_is_not_lost_to_the_next() {
    serve_two_readers(false, |socket| (0..2).for_each(|_| socket.deliver(1)));
}

#[test]
fn a_change_for_all_wakes_all() {
    serve_two_readers(false, |socket| {
        socket.messages.fetch_add(2, AcqRel);
        if socket.line.advance_all() {
            socket.wake(Condvar::notify_all);
        }
    });
}

#[test]
fn a_reader_that_polls_in_place_of_a_sleeper_does_not_strand_it() {
    serve_two_readers(true, |socket| (0..2).for_each(|_| socket.deliver(1)));
}

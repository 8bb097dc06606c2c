//! How one thread leaves a message for another.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use mio::{Events, Poll, Token, Waker};
use parking_lot::Mutex;

/// The token under which an inbox wakes its thread.
pub const INBOX_TOKEN: Token = Token(usize::MAX - 1);

/// The messages for a thread that waits in epoll. Posting makes a system call only if it sleeps.
pub struct Inbox<T> {
    messages: Mutex<Vec<T>>,
    has_mail: AtomicBool,
    sleeping: AtomicBool,
    waker: Waker,
}

impl<T> Inbox<T> {
    /// Makes the inbox of the thread that waits on `poll`.
    pub fn new(poll: &Poll) -> io::Result<Self> {
        Ok(Self {
            messages: Mutex::default(),
            has_mail: AtomicBool::new(false),
            sleeping: AtomicBool::new(false),
            waker: Waker::new(poll.registry(), INBOX_TOKEN)?,
        })
    }

    /// Leaves a message.
    pub fn post(&self, message: T) {
        self.messages.lock().push(message);
        self.wake();
    }

    /// Makes the thread run its loop once more.
    pub fn wake(&self) {
        self.has_mail.store(true, SeqCst);
        if self.sleeping.load(SeqCst) && self.sleeping.swap(false, SeqCst) {
            self.waker.wake().expect("writing to our own eventfd");
        }
    }

    /// Moves all messages to the empty vector `into`, keeping both allocations.
    #[inline]
    pub fn collect(&self, into: &mut Vec<T>) {
        if self.has_mail.load(Relaxed) && self.has_mail.swap(false, SeqCst) {
            std::mem::swap(&mut *self.messages.lock(), into);
        }
    }

    /// Waits on `poll` for at most `timeout`, and not at all if there is mail.
    pub fn wait(&self, poll: &mut Poll, events: &mut Events, timeout: Option<Duration>) {
        self.sleeping.store(timeout != Some(Duration::ZERO), SeqCst);
        let timeout = if self.has_mail.load(SeqCst) { Some(Duration::ZERO) } else { timeout };
        match poll.poll(events, timeout) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => events.clear(),
            result => result.expect("waiting on our own epoll set"),
        }
        self.sleeping.store(false, Relaxed);
    }
}

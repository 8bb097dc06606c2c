//! How a thread that closes a descriptor tells the calls that other threads are making on it.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

const OPEN: u8 = 0;
const WAITS_ENDED: u8 = 1;
const NUMBER_WITHDRAWN: u8 = 2;

/// How far the close of a descriptor has got.
#[derive(Debug, Default)]
pub struct Closing(AtomicU8);

impl Closing {
    /// The state of an open descriptor.
    pub const fn new() -> Self {
        Self(AtomicU8::new(OPEN))
    }

    /// Makes blocked calls end with `EBADF`, once the closing thread has woken them. A call that
    /// need not wait can still finish, and can still ring the doorbell.
    pub fn end_waits(&self) {
        self.0.store(WAITS_ENDED, SeqCst);
    }

    /// The close is about to happen, so no unfinished call may use the descriptor's number again.
    pub fn withdraw_number(&self) {
        self.0.store(NUMBER_WITHDRAWN, SeqCst);
    }

    /// Makes it serve another open descriptor.
    pub fn reset(&self) {
        self.0.store(OPEN, Relaxed);
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.0.load(Relaxed) != OPEN
    }

    pub(crate) fn is_number_withdrawn(&self) -> bool {
        self.0.load(SeqCst) == NUMBER_WITHDRAWN
    }
}

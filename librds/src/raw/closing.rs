//! How a thread that closes a descriptor tells the calls that other threads are making on it.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

const OPEN: u8 = 0;
const WAITS_ENDED: u8 = 1;
const NUMBER_WITHDRAWN: u8 = 2;

/// How far the close of a descriptor has got.
#[derive(Debug)]
pub(crate) struct Closing(AtomicU8);

impl Closing {
    pub const fn new() -> Self {
        Self(AtomicU8::new(OPEN))
    }

    /// Waits end with `EBADF`, once [`Endpoint::wake_sleepers`](super::Endpoint::wake_sleepers) is
    /// called. A call that need not wait can still finish, its doorbell included.
    pub fn end_waits(&self) {
        self.0.store(WAITS_ENDED, SeqCst);
    }

    /// The close goes ahead, so a call that is still inside must not use the number again.
    pub fn withdraw_number(&self) {
        self.0.store(NUMBER_WITHDRAWN, SeqCst);
    }

    pub fn reset(&self) {
        self.0.store(OPEN, Relaxed);
    }

    pub(super) fn has_begun(&self) -> bool {
        self.0.load(Relaxed) != OPEN
    }

    pub(super) fn is_number_withdrawn(&self) -> bool {
        self.0.load(SeqCst) == NUMBER_WITHDRAWN
    }
}

//! Flushing: the wait until what was sent is acknowledged.

use rds_proto::client::{Flush, Flushed};

use crate::error::{self, Result};
use crate::notifier::Notifier;
use crate::options::Options;
use crate::wait::{Mode, Waiter};

/// The part of a socket that flushes.
#[derive(Clone, Copy, Debug)]
pub struct Flusher<'a>(pub(crate) Notifier<'a>);

impl Flusher<'_> {
    /// Starts a flush of all that has been sent, and makes the daemon ask for its acks at once.
    pub fn begin(self) -> Result<Flush> {
        let flush = Flush::begin(self.0.endpoint().header());
        if self.is_pending(&flush) {
            self.0.ring_doorbell()?;
        }
        Ok(flush)
    }

    /// Whether [`Flusher::finish`] would have to wait.
    pub fn is_pending(self, flush: &Flush) -> bool {
        flush.is_pending(self.0.endpoint().header())
    }

    /// Waits until the flush has ended, and fails if any of its messages was dropped.
    pub fn finish(self, flush: &Flush, mode: Mode) -> Result<()> {
        let endpoint = self.0.endpoint();
        let mut waiter = Waiter::new(self.0, &endpoint.header().signals.writable, mode);
        loop {
            match flush.outcome(endpoint.header()) {
                Flushed::Acknowledged => return Ok(()),
                Flushed::Lost => return Err(error::LOST),
                Flushed::Pending if !waiter.may_block()? => {
                    self.0.check_connection()?;
                    return Err(error::NOT_FLUSHED);
                }
                Flushed::Pending if !waiter.pause(Options::of(endpoint).write_timeout())? => {
                    return Err(error::WRITE_TIMED_OUT);
                }
                Flushed::Pending => {}
            }
        }
    }
}

//! Requests through the mailbox: bind, cancel and their like.

use std::time::Duration;

use rds_proto::client::{Refusal, Reply, Request};

use crate::endpoint::Address;
use crate::error::{self, Result};
use crate::notifier::Notifier;
use crate::options::Options;
use crate::sys::Lock;
use crate::wait::Waiter;

/// How long a request may wait.
#[derive(Clone, Copy)]
pub(crate) struct RequestLimits {
    pub timeout: Option<Duration>,
    /// Whether to wait behind a request that somebody else already gave up on.
    pub queues: bool,
}

/// The part of a socket that makes requests of the daemon, one at a time under the control lock.
#[derive(Clone, Copy, Debug)]
pub struct Requester<'a>(Notifier<'a>);

impl<'a> Requester<'a> {
    #[inline]
    pub(crate) fn new(notifier: Notifier<'a>) -> Self {
        Self(notifier)
    }

    /// Binds the socket, on the requested transport if there is one. Port 0 picks a free port.
    pub fn bind(self, (host, port): Address) -> Result<()> {
        self.request(Request::Bind {
            host,
            port,
            transport: Options::of(self.0.endpoint()).requested_transport(),
        })
    }

    /// Drops whatever the socket has queued for one destination.
    pub fn cancel(self, (host, port): Address) -> Result<()> {
        self.0.endpoint().binding().ok_or(error::refused(Refusal::NotBound))?;
        self.request(Request::Cancel { host, port })
    }

    /// Like [`Requester::ask`], for a reply with no values.
    pub(crate) fn request(self, request: Request) -> Result<()> {
        self.ask(request).map(drop)
    }

    /// Asks, and waits for the reply or a hang-up.
    pub(crate) fn ask(self, request: Request) -> Result<Reply> {
        let mut waiter =
            Waiter::uninterruptible(self.0, &self.0.endpoint().header().signals.control);
        let limits = RequestLimits { timeout: None, queues: true };
        self.request_within(request, &mut waiter, limits)?.ok_or(error::DAEMON_TIMED_OUT)
    }

    /// Asks, and gives the reply if it came in time.
    pub(crate) fn request_within(
        self,
        request: Request,
        waiter: &mut Waiter<'a>,
        RequestLimits { timeout, queues }: RequestLimits,
    ) -> Result<Option<Reply>> {
        self.0.check_known_hang_up()?;
        let header = self.0.endpoint().header();
        let lock = Lock(&header.control_lock);
        let locked = match timeout {
            Some(timeout) => lock.take_within(timeout, || false)?,
            None => Some(lock.take(|| false)?),
        };
        if locked.is_none() || !(queues || header.mailbox.is_idle()) {
            return Ok(None);
        }
        let mut becomes_idle = || -> Result<bool> {
            // Whoever posted the request may have died before ringing the doorbell.
            if !header.mailbox.is_idle() {
                self.0.ring_doorbell()?;
            }
            while !header.mailbox.is_idle() {
                if !waiter.pause(timeout)? {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        if !becomes_idle()? {
            return Ok(None);
        }
        header.mailbox.post(request);
        if !becomes_idle()? {
            return Ok(None);
        }
        header.mailbox.reply().map(Some).map_err(error::refused)
    }
}

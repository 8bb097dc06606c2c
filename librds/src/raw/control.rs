//! Requests through the mailbox: bind, cancel and their like.

use std::time::Duration;

use rds_proto::client::{Refusal, Reply, Request};

use super::wait::Waiter;
use super::{Address, Handle};
use crate::sys::Lock;
use crate::{Error, Result};

/// How long a request may wait.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    pub limit: Option<Duration>,
    /// Whether to wait behind a request that somebody else already gave up on.
    pub queues: bool,
}

impl<'a> Handle<'a> {
    /// Binds the socket, to a free port if the port is 0, on the requested transport if any.
    pub fn bind(self, (host, port): Address) -> Result<()> {
        self.request(Request::Bind { host, port, transport: self.requested_transport() })
    }

    /// Drops whatever the socket has queued for one destination.
    pub fn cancel(self, (host, port): Address) -> Result<()> {
        self.binding().ok_or(Error::refused(Refusal::NotBound))?;
        self.request(Request::Cancel { host, port })
    }

    /// Like [`Handle::ask`], for a reply with no values.
    pub(super) fn request(self, request: Request) -> Result<()> {
        self.ask(request).map(drop)
    }

    /// Asks, and waits for the reply or a hang-up.
    pub(super) fn ask(self, request: Request) -> Result<Reply> {
        let mut waiter = Waiter::uninterruptible(self, &self.endpoint.header().signals.control);
        let patience = Patience { limit: None, queues: true };
        self.request_within(request, &mut waiter, patience)?.ok_or(Error::DAEMON_TIMED_OUT)
    }

    /// Asks, and gives the reply if it came in time.
    pub(super) fn request_within(
        self,
        request: Request,
        waiter: &mut Waiter<'a>,
        Patience { limit, queues }: Patience,
    ) -> Result<Option<Reply>> {
        self.check_known_hang_up()?;
        let header = self.header();
        let lock = Lock(&header.control_lock);
        let locked = match limit {
            Some(limit) => lock.take_within(limit, || false)?,
            None => Some(lock.take(|| false)?),
        };
        if locked.is_none() || !(queues || header.mailbox.is_idle()) {
            return Ok(None);
        }
        let mut becomes_idle = || -> Result<bool> {
            // An earlier asker may have died before it rang.
            if !header.mailbox.is_idle() {
                self.ring_doorbell()?;
            }
            while !header.mailbox.is_idle() {
                if !waiter.pause(limit)? {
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
        header.mailbox.reply().map(Some).map_err(Error::refused)
    }
}

//! Remote memory: regions, offers, and messages that bring an offer or follow a transfer.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use rds_proto::client::{
    Cookie, Extent, MAX_REGION_BYTES, Notify, Progress, Refusal, Request, Terms, Ticket, Transfer,
};

use super::wait::Waiter;
use super::{Endpoint, Handle, Host, Mode};
use crate::sys::{self, Arena, Plot};
use crate::{Error, Result, Transport};

/// How long the first offer or transfer to a TCP peer waits to learn what that peer is: in a call
/// that may block, and in one that may not.
const GREETING_PATIENCE: [Duration; 2] = [Duration::from_secs(1), Duration::from_millis(50)];
const GREETING_LOOK: Duration = Duration::from_millis(1);

/// A transfer to go ahead of a message.
#[derive(Clone, Copy, Debug)]
pub struct Submission {
    /// What is to be moved.
    pub transfer: Transfer,
    /// What its completion carries.
    pub token: u64,
    /// When it has one.
    pub notify: Notify,
}

/// An offer that the daemon has made.
#[derive(Clone, Copy, Debug)]
pub struct Offered {
    /// Its name for peers.
    pub cookie: Cookie,
    /// Its name for the daemon. Keys are used again, and these numbers never.
    pub serial: u64,
}

impl Endpoint {
    /// How far a transfer is.
    pub fn progress(&self, ticket: Ticket) -> Progress {
        self.header().tickets.progress(ticket)
    }

    /// Whether this process has the socket through a fork.
    pub fn is_inherited(&self) -> bool {
        self.generation != sys::fork_generation()
    }

    /// What the C layer keeps for the socket in this address space, once it keeps anything.
    #[inline]
    pub fn companion(&self) -> &std::sync::OnceLock<Box<dyn Any + Send + Sync>> {
        &self.companion
    }
}

impl Handle<'_> {
    /// Makes a region of zeros.
    pub fn allocate(self, length: usize) -> Result<Plot> {
        let length = Extent::within(0..length, MAX_REGION_BYTES).ok_or(Error::REGION_SIZE)?.length;
        let granules = &self.header().granules;
        let region = granules.take(length).ok_or(Error::ARENA_FULL)?;
        self.request(Request::Allocate { region }).inspect_err(|_| granules.give_back(region))?;
        if let Some(arena) = self.arena.get() {
            return Ok(Plot::new(Arc::clone(arena), region));
        }
        let arena = Arena::beside(&self.memory).inspect_err(|_| _ = self.release(region))?;
        Ok(Plot::new(Arc::clone(self.arena.get_or_init(|| Arc::new(arena))), region))
    }

    /// Frees a region whose transfers have all ended. It fails if an offer of it has not.
    pub fn release(self, region: Extent) -> Result<()> {
        self.request(Request::Release { region })?;
        self.header().granules.give_back(region);
        Ok(())
    }

    /// Lets peers reach part of a region.
    pub fn offer(self, terms: Terms) -> Result<Offered> {
        let [cookie, serial] = self.ask(Request::Offer(terms))?;
        Ok(Offered { cookie: Cookie::from_bits(cookie), serial })
    }

    /// Ends an offer. Once this succeeds, nothing reaches memory through it.
    pub fn revoke(self, serial: u64) -> Result<()> {
        self.request(Request::Revoke { serial })
    }

    /// Waits until a transfer has ended.
    pub fn await_end(self, ticket: Ticket, mode: Mode) -> Result<()> {
        let mut waiter = Waiter::new(self, &self.endpoint.header().signals.writable, mode);
        while self.progress(ticket) == Progress::UnderWay {
            if !waiter.may_block()? {
                return self.check_connection().and(Err(Error::TRANSFERS_UNDER_WAY));
            }
            if !waiter.pause(self.write_timeout())? {
                return Err(Error::WRITE_TIMED_OUT);
            }
        }
        Ok(())
    }

    /// Fails if `host` is known to have no remote memory.
    pub(super) fn check_reach(self, host: Host, mode: Mode) -> Result<()> {
        let binding = self.binding().ok_or(Error::refused(Refusal::NotBound))?;
        if binding.transport != Transport::Tcp || host == binding.host {
            return Ok(());
        }
        let mut waiter = Waiter::new(self, &self.endpoint.header().signals.control, mode);
        let deadline = sys::now() + GREETING_PATIENCE[usize::from(!waiter.may_block()?)];
        while self.ask(Request::Reach { host, tos: self.tos() })?[0] == 0 && sys::now() < deadline {
            sys::pause(GREETING_LOOK);
        }
        Ok(())
    }
}

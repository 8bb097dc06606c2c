//! Remote memory: regions, offers, and the progress of transfers.

use std::time::Duration;

use rds_proto::client::{
    Cookie, Extent, MAX_REGION_BYTES, Progress, Refusal, Request, Terms, Ticket, ability,
};
use rds_proto::{Host, Transport};

use crate::error::{self, Result};
use crate::notifier::Notifier;
use crate::options::Options;
use crate::requests::Requester;
use crate::sys::{self, RegionMemory};
use crate::wait::{Mode, Waiter};

/// How long an offer or a transfer waits to learn whether a new peer can take it.
const REACH_TIMEOUT: Duration = Duration::from_secs(1);
const NONBLOCKING_REACH_TIMEOUT: Duration = Duration::from_millis(50);
const REACH_POLL_PERIOD: Duration = Duration::from_millis(1);

/// The names of an offer that the daemon has made.
#[derive(Clone, Copy, Debug)]
pub struct OfferId {
    /// Its name for peers.
    pub cookie: Cookie,
    /// Its name for the daemon. A key may be used again, but a serial number never is.
    pub serial: u64,
}

/// The part of a socket that makes regions and offers, and follows its transfers.
#[derive(Clone, Copy, Debug)]
pub struct RemoteMemory<'a>(Notifier<'a>);

impl<'a> RemoteMemory<'a> {
    #[inline]
    pub(crate) fn new(notifier: Notifier<'a>) -> Self {
        Self(notifier)
    }

    /// Makes a region of zeros.
    pub fn allocate(self, length: usize) -> Result<RegionMemory> {
        let length = Extent::within(0..length, MAX_REGION_BYTES).ok_or(error::REGION_SIZE)?.length;
        let granules = &self.0.endpoint().header().granules;
        let region = granules.take(length).ok_or(error::ARENA_FULL)?;
        Requester::new(self.0)
            .request(Request::Allocate { region })
            .inspect_err(|_| granules.give_back(region))?;
        self.0.endpoint().map_region(region).inspect_err(|_| _ = self.release(region))
    }

    /// Frees a region whose transfers have all ended. It fails if the region is still offered.
    pub fn release(self, region: Extent) -> Result<()> {
        Requester::new(self.0).request(Request::Release { region })?;
        self.0.endpoint().header().granules.give_back(region);
        Ok(())
    }

    /// Lets peers reach part of a region.
    pub fn offer(self, terms: Terms) -> Result<OfferId> {
        if terms.atomics {
            self.0.endpoint().require(ability::ATOMICS)?;
        }
        let [cookie, serial] = Requester::new(self.0).ask(Request::Offer(terms))?;
        Ok(OfferId { cookie: Cookie::from_bits(cookie), serial })
    }

    /// Ends an offer. Once this succeeds, nothing reaches memory through it.
    pub fn revoke(self, serial: u64) -> Result<()> {
        Requester::new(self.0).request(Request::Revoke { serial })
    }

    /// Waits until a transfer has ended.
    pub fn await_end(self, ticket: Ticket, mode: Mode) -> Result<()> {
        let mut waiter = Waiter::new(self.0, &self.0.endpoint().header().signals.writable, mode);
        while self.0.endpoint().progress(ticket) == Progress::UnderWay {
            if !waiter.may_block()? {
                return self.0.check_connection().and(Err(error::TRANSFERS_UNDER_WAY));
            }
            if !waiter.pause(Options::of(self.0.endpoint()).write_timeout())? {
                return Err(error::WRITE_TIMED_OUT);
            }
        }
        Ok(())
    }

    /// Fails if `host` is known to have no remote memory, or none with `atomics` if those are needed.
    pub(crate) fn check_reach(self, host: Host, atomics: bool, mode: Mode) -> Result<()> {
        let binding = self.0.endpoint().binding().ok_or(error::refused(Refusal::NotBound))?;
        if atomics {
            self.0.endpoint().require(ability::ATOMICS)?;
        }
        if binding.transport != Transport::Tcp && !atomics || host == binding.host {
            return Ok(());
        }
        let mut waiter = Waiter::new(self.0, &self.0.endpoint().header().signals.control, mode);
        let tos = Options::of(self.0.endpoint()).tos();
        let deadline = sys::now()
            + if waiter.may_block()? { REACH_TIMEOUT } else { NONBLOCKING_REACH_TIMEOUT };
        while Requester::new(self.0).ask(Request::Reach { host, tos, atomics })?[0] == 0
            && sys::now() < deadline
        {
            sys::pause(REACH_POLL_PERIOD);
        }
        Ok(())
    }
}

//! Regions, which are memory that the daemon shares and registers, and the offers made of them.

use std::fmt;
use std::ops::{Bound, RangeBounds};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use rds_proto::client::{Access, Cookie, Extent, Progress, Terms, Ticket};

use super::Socket;
use crate::raw::{Endpoint, Handle, Offered};
use crate::sys::{self, Plot};
use crate::{Error, Result};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// How regions reach their socket without keeping it open. Its clones share one.
#[derive(Default)]
pub(super) struct Home {
    descriptors: Mutex<Vec<Weak<OwnedFd>>>,
    abandoned: Mutex<Vec<Abandoned>>,
}

/// A region that was dropped while a transfer had it.
struct Abandoned {
    extent: Extent,
    tickets: Vec<Ticket>,
    generation: u32,
}

impl Home {
    pub(super) fn add_descriptor(&self, fd: &Arc<OwnedFd>) {
        let mut descriptors = lock(&self.descriptors);
        descriptors.retain(|known| known.strong_count() > 0);
        descriptors.push(Arc::downgrade(fd));
    }
}

/// What a region and its offers share. The last of them frees the memory.
struct Claim {
    endpoint: Arc<Endpoint>,
    home: Arc<Home>,
    extent: Extent,
    /// The offers that are not known to have ended.
    offers: AtomicUsize,
    /// The transfers that are not known to have ended.
    tickets: Mutex<Vec<Ticket>>,
    /// A forked child must not undo its parent's regions and offers by dropping its copies.
    generation: u32,
}

fn forget_ended(tickets: &mut Vec<Ticket>, endpoint: &Endpoint) -> bool {
    tickets.retain(|&ticket| endpoint.progress(ticket) == Progress::UnderWay);
    tickets.is_empty()
}

impl Claim {
    fn on_socket<T>(&self, call: impl FnOnce(Handle<'_>) -> Result<T>) -> Result<T> {
        if self.generation != sys::fork_generation() {
            return Err(Error::FOREIGN_REGION);
        }
        let fd = lock(&self.home.descriptors).iter().find_map(Weak::upgrade);
        call(self.endpoint.on(fd.ok_or(Error::SOCKET_DROPPED)?.as_fd()))
    }

    fn is_idle(&self) -> bool {
        self.generation == sys::fork_generation()
            && self.offers.load(Acquire) == 0
            && forget_ended(&mut lock(&self.tickets), &self.endpoint)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // A socket that is closed has its regions freed by the daemon.
        let _ = self.on_socket(|socket| {
            if self.is_idle() {
                return socket.release(self.extent);
            }
            let tickets = std::mem::take(&mut *lock(&self.tickets));
            lock(&self.home.abandoned).push(Abandoned {
                extent: self.extent,
                tickets,
                generation: self.generation,
            });
            Ok(())
        });
    }
}

impl Socket {
    /// Makes a region of 1 byte to 16 MiB, filled with zeros, for this socket's offers and
    /// transfers. On RDMA the HCA reads and writes it directly.
    ///
    /// # Errors
    ///
    /// `ENOBUFS` at one of the daemon's limits, and `ENOMEM` if the HCA cannot register it.
    pub fn allocate_region(&self, length: usize) -> Result<Region> {
        let mut abandoned = std::mem::take(&mut *lock(&self.home.abandoned));
        abandoned.retain(|region| region.generation == sys::fork_generation());
        abandoned.retain_mut(|Abandoned { extent, tickets, .. }| {
            !forget_ended(tickets, &self.endpoint) || self.handle().release(*extent).is_err()
        });
        lock(&self.home.abandoned).append(&mut abandoned);
        let plot = self.handle().allocate(length)?;
        let claim = Claim {
            endpoint: Arc::clone(&self.endpoint),
            home: Arc::clone(&self.home),
            extent: plot.extent(),
            offers: AtomicUsize::new(0),
            tickets: Mutex::default(),
            generation: sys::fork_generation(),
        };
        Ok(Region { plot, claim: Arc::new(claim) })
    }
}

/// Memory that a peer may be offered, and that a [`Transfer`](crate::Transfer) reads into or writes
/// from.
///
/// While an [`Offer`] of it lives or a transfer is under way, its bytes can change at any time. They
/// can then be copied in and out, but not borrowed. Dropping it frees the memory only once all of
/// those have ended.
pub struct Region {
    plot: Plot,
    claim: Arc<Claim>,
}

#[allow(clippy::len_without_is_empty, reason = "a region is never empty")]
impl Region {
    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.plot.span().len()
    }

    /// Its bytes, unless an offer of it lives, a transfer is under way, or this is a forked copy.
    ///
    /// Neither can begin during the borrow:
    ///
    /// ```compile_fail,E0502
    /// # fn misuse(mut region: rds::Region) {
    /// let bytes = region.get_mut().unwrap();
    /// let offer = region.offer(.., rds::Access::Write);
    /// bytes[0] = 1;
    /// # }
    /// ```
    pub fn get_mut(&mut self) -> Option<&mut [u8]> {
        self.plot.idle_bytes(|| self.claim.is_idle())
    }

    /// Copies `bytes` to `offset`, whoever else is using the region.
    ///
    /// # Panics
    ///
    /// If they do not fit.
    pub fn copy_in(&self, offset: usize, bytes: &[u8]) {
        self.plot.span().slice(offset, bytes.len()).copy_from(bytes);
    }

    /// Fills `bytes` from `offset`, whoever else is using the region.
    ///
    /// # Panics
    ///
    /// If the region ends before they do.
    pub fn copy_out(&self, offset: usize, bytes: &mut [u8]) {
        self.plot.span().slice(offset, bytes.len()).view().copy_to(bytes);
    }

    /// Lets peers reach exactly `range` until the offer is revoked or dropped, the socket closes or
    /// the daemon restarts. Send it with [`Socket::send_offer`].
    ///
    /// Whoever has or guesses the cookie can use it, not only the peer that it was sent to.
    pub fn offer(&self, range: impl RangeBounds<usize>, access: Access) -> Result<Offer> {
        self.make_offer(self.part(range)?, access, false)
    }

    /// Like [`offer`](Self::offer), but it also ends with the first message that follows a transfer.
    pub fn offer_once(&self, range: impl RangeBounds<usize>, access: Access) -> Result<Offer> {
        self.make_offer(self.part(range)?, access, true)
    }

    fn make_offer(&self, part: Extent, access: Access, once: bool) -> Result<Offer> {
        let terms = Terms { region: self.claim.extent, part, access, once };
        let offered = self.claim.on_socket(|socket| socket.offer(terms))?;
        self.claim.offers.fetch_add(1, Relaxed);
        Ok(Offer { claim: Some(Arc::clone(&self.claim)), offered })
    }

    pub(super) fn part(&self, range: impl RangeBounds<usize>) -> Result<Extent> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        };
        Extent::within(start..end, self.len()).ok_or(Error::OUTSIDE_REGION)
    }

    /// Where it lies in the arena of `socket`, if it is that socket's.
    pub(super) fn extent_for(&self, socket: &Socket) -> Result<Extent> {
        let is_own = Arc::ptr_eq(&self.claim.endpoint, &socket.endpoint)
            && self.claim.generation == sys::fork_generation();
        if is_own { Ok(self.claim.extent) } else { Err(Error::FOREIGN_REGION) }
    }

    pub(super) fn note_transfer(&self, ticket: Ticket) {
        let mut tickets = lock(&self.claim.tickets);
        if tickets.len() == tickets.capacity() {
            forget_ended(&mut tickets, &self.claim.endpoint);
        }
        tickets.push(ticket);
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("length", &self.len()).finish()
    }
}

/// Leave for peers to reach part of a [`Region`]. Dropping it revokes it.
#[must_use = "dropping an offer revokes it"]
pub struct Offer {
    /// None once revoked.
    claim: Option<Arc<Claim>>,
    offered: Offered,
}

impl Offer {
    /// What a peer needs to use it.
    pub fn cookie(&self) -> Cookie {
        self.offered.cookie
    }

    /// Ends the offer, if nothing else has, and waits until no peer can touch the memory through it.
    ///
    /// # Errors
    ///
    /// If the socket or its daemon is gone, nothing can confirm that. The region can then never be
    /// borrowed again, though its bytes can still be copied out.
    pub fn revoke(mut self) -> Result<()> {
        self.end()
    }

    fn end(&mut self) -> Result<()> {
        let Some(claim) = self.claim.take() else { return Ok(()) };
        claim.on_socket(|socket| socket.revoke(self.offered.serial))?;
        claim.offers.fetch_sub(1, Release);
        Ok(())
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        let _ = self.end();
    }
}

impl fmt::Debug for Offer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Offer").field("cookie", &self.cookie()).finish()
    }
}

//! What one process has of a socket's remote memory: its regions, its offers, and its transfers
//! under way, with the staging copies of those that name ordinary memory.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use libc::{EBUSY, EINVAL, EMSGSIZE};
use rds_proto::client::{
    Access, Cookie, Extent, GRANULE_BYTES, MAX_TRANSFER_BYTES, Progress, Status, Terms, Ticket,
};

use super::errno::{Errno, Result};
use super::mirror::Mirror;
use super::user;
use crate::raw::{Endpoint, Handle, Offered, Plot};

/// How much staging is kept for the next offer or transfer.
const SPARE_BYTES: usize = 8 << 20;
/// With this much staging in transfers, the next one waits for the oldest.
const MOVING_BYTES: usize = 64 << 20;

/// Addresses of the application's.
pub type Stretch = Range<usize>;

struct Offer {
    offered: Offered,
    once: bool,
    mirror: Option<Mirror>,
    /// It is for one use and has gone out with a message, so its bytes are final.
    sealed: bool,
}

/// The local memory of a transfer.
pub struct Local {
    pub region: Extent,
    pub part: Extent,
    staging: Option<Plot>,
    /// Where the bytes of a staged READ go.
    targets: Vec<Stretch>,
}

/// See the module's description.
#[derive(Default)]
pub struct Ledger {
    regions: Vec<Plot>,
    spare: Vec<Plot>,
    offers: Vec<Offer>,
    moving: VecDeque<(Ticket, Local)>,
}

/// A forked child starts a ledger of its own, and leaves its parent's alone, locked or not.
struct PerProcess {
    generation: u32,
    ledger: Mutex<Ledger>,
    child: OnceLock<Box<Self>>,
}

impl PerProcess {
    fn new() -> Box<Self> {
        let generation = crate::sys::fork_generation();
        Box::new(Self { generation, ledger: Mutex::default(), child: OnceLock::new() })
    }
}

fn staging_bytes<'a>(plots: impl Iterator<Item = &'a Plot>) -> usize {
    plots.map(|plot| plot.span().len()).sum()
}

impl Ledger {
    /// This process's ledger of a socket.
    pub fn of(socket: &Endpoint) -> MutexGuard<'_, Self> {
        let first = socket.companion().get_or_init(|| PerProcess::new());
        let mut process = first.downcast_ref::<PerProcess>().expect("only this sets it");
        while process.generation != crate::sys::fork_generation() {
            process = process.child.get_or_init(PerProcess::new);
        }
        process.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the socket has ever used remote memory in this address space.
    #[inline(always)]
    pub fn exists(socket: &Endpoint) -> bool {
        socket.companion().get().is_some()
    }

    /// `rds_alloc_region`.
    pub fn allocate(&mut self, socket: Handle<'_>, length: usize) -> Result<usize> {
        let plot = socket.allocate(length)?;
        let address = plot.span().as_ptr().expose_provenance();
        self.regions.push(plot);
        Ok(address)
    }

    /// `rds_free_region`.
    pub fn free(&mut self, socket: Handle<'_>, address: usize) -> Result<()> {
        let index = self.regions.iter().position(|plot| plot.span().as_ptr().addr() == address);
        let index = index.ok_or(Errno(EINVAL))?;
        let region = self.regions[index].extent();
        self.settle_transfers(socket);
        if self.moving.iter().any(|(_, local)| local.region == region) {
            return Err(Errno(EBUSY));
        }
        socket.release(region)?;
        self.regions.swap_remove(index);
        Ok(())
    }

    /// The region that holds all of `bytes`, and their place in it.
    fn find_region(&self, bytes: &Stretch) -> Option<(Extent, Extent)> {
        self.regions.iter().find_map(|plot| {
            let start = bytes.start.checked_sub(plot.span().as_ptr().addr())?;
            Some((plot.extent(), Extent::within(start..start + bytes.len(), plot.span().len())?))
        })
    }

    fn take_staging(&mut self, socket: Handle<'_>, length: usize) -> Result<Plot> {
        if length > MAX_TRANSFER_BYTES {
            return Err(Errno(EMSGSIZE));
        }
        let length = length.next_power_of_two().max(GRANULE_BYTES / 16);
        match self.spare.iter().position(|plot| plot.span().len() == length) {
            Some(index) => Ok(self.spare.remove(index)),
            None => Ok(socket.allocate(length)?),
        }
    }

    fn give_staging(&mut self, socket: Handle<'_>, staging: Option<Plot>) {
        self.spare.extend(staging);
        // The socket may outlive a forked child, and nobody else would free its spares.
        let kept_bytes = if socket.is_inherited() { 0 } else { SPARE_BYTES };
        while staging_bytes(self.spare.iter()) > kept_bytes {
            // This fails only if the socket is gone, and its regions with it.
            let _ = socket.release(self.spare.remove(0).extent());
        }
    }

    /// Offers `bytes`, which are not empty.
    ///
    /// # Safety
    ///
    /// They must stay writable for as long as peers write to them.
    pub unsafe fn offer(
        &mut self,
        socket: Handle<'_>,
        bytes: Stretch,
        access: Access,
        once: bool,
    ) -> Result<Cookie> {
        let (mut mirror, mut copied) = (None, Ok(()));
        let (region, part) = match self.find_region(&bytes) {
            Some(found) => found,
            None => {
                let staging = self.take_staging(socket, bytes.len())?;
                let region = staging.extent();
                // SAFETY: the caller's promise.
                let (made, outcome) = unsafe { Mirror::new(staging, bytes.start, bytes.len()) };
                (mirror, copied) = (Some(made), outcome);
                (region, Extent { start: 0, length: bytes.len() as u32 })
            }
        };
        match copied.and_then(|()| Ok(socket.offer(Terms { region, part, access, once })?)) {
            Ok(offered) => {
                self.offers.push(Offer { offered, once, mirror, sealed: false });
                Ok(offered.cookie)
            }
            Err(fault) => {
                self.give_staging(socket, mirror.map(|mirror| mirror.staging));
                Err(fault)
            }
        }
    }

    /// Where the newest offer with the cookie's key is listed.
    fn find_offer(&self, cookie: Cookie) -> Result<usize> {
        let found = self.offers.iter().rposition(|it| it.offered.cookie.key() == cookie.key());
        found.ok_or(Errno(EINVAL))
    }

    /// Fails unless this process has made the offer and it has not ended.
    pub fn check_offer(&self, cookie: Cookie) -> Result<()> {
        self.find_offer(cookie).map(drop)
    }

    /// The offer has gone out with a message.
    pub fn note_sent(&mut self, cookie: Cookie) {
        if let Ok(index) = self.find_offer(cookie) {
            self.offers[index].sealed = self.offers[index].once;
        }
    }

    /// `RDS_FREE_MR`.
    pub fn revoke(&mut self, socket: Handle<'_>, cookie: Cookie) -> Result<()> {
        let index = self.find_offer(cookie)?;
        socket.revoke(self.offers[index].offered.serial)?;
        self.forget_offer(socket, index);
        Ok(())
    }

    fn forget_offer(&mut self, socket: Handle<'_>, index: usize) {
        let mut mirror = self.offers.remove(index).mirror;
        mirror.iter_mut().for_each(Mirror::collect);
        self.give_staging(socket, mirror.map(|mirror| mirror.staging));
    }

    /// The transfer that a staged one must wait for, if too much is staged already.
    pub fn backlog(&self) -> Option<Ticket> {
        let staged = self.moving.iter().filter(|(_, local)| local.staging.is_some());
        let bytes = staging_bytes(staged.clone().filter_map(|(_, local)| local.staging.as_ref()));
        staged.map(|(ticket, _)| *ticket).next().filter(|_| bytes >= MOVING_BYTES)
    }

    /// Finds or stages the memory of a transfer. Its `pieces` are not empty, and fit in one.
    ///
    /// # Safety
    ///
    /// Those of a READ must stay writable until it has ended.
    pub unsafe fn prepare(
        &mut self,
        socket: Handle<'_>,
        pieces: &[Stretch],
        writes: bool,
    ) -> Result<Local> {
        if let [only] = pieces
            && let Some((region, part)) = self.find_region(only)
        {
            return Ok(Local { region, part, staging: None, targets: Vec::new() });
        }
        let length = pieces.iter().map(Stretch::len).sum();
        let staging = self.take_staging(socket, length)?;
        let mut offset = 0;
        for piece in pieces.iter().filter(|_| writes) {
            let target = staging.span().slice(offset, piece.len()).as_ptr();
            // SAFETY: the caller's promise, and `slice` has checked the target.
            unsafe { target.copy_from(user::pointer(piece.start).cast(), piece.len()) };
            offset += piece.len();
        }
        let (region, part) = (staging.extent(), Extent { start: 0, length: length as u32 });
        let targets = if writes { Vec::new() } else { pieces.to_vec() };
        Ok(Local { region, part, staging: Some(staging), targets })
    }

    /// Keeps a transfer's memory until it has ended.
    pub fn note_submitted(&mut self, ticket: Ticket, local: Local) {
        self.moving.push_back((ticket, local));
    }

    /// Takes back what [`Ledger::prepare`] gave, for a transfer that was not sent.
    pub fn withdraw(&mut self, socket: Handle<'_>, local: Local) {
        self.give_staging(socket, local.staging);
    }

    /// Gives the application what its READs have brought, and frees the staging of ended transfers.
    pub fn settle_transfers(&mut self, socket: Handle<'_>) {
        for (ticket, local) in std::mem::take(&mut self.moving) {
            let Progress::Ended(status) = socket.progress(ticket) else {
                self.moving.push_back((ticket, local));
                continue;
            };
            let has_data = status.is_none_or(|status| status == Status::Success);
            if let Some(staging) = local.staging.as_ref().filter(|_| has_data) {
                let mut offset = 0;
                for target in &local.targets {
                    let source = staging.span().slice(offset, target.len()).as_ptr();
                    // SAFETY: the promise made to `prepare`, and `slice` has checked the source.
                    unsafe { source.copy_to(user::pointer(target.start).cast(), target.len()) };
                    offset += target.len();
                }
            }
            self.give_staging(socket, local.staging);
        }
    }

    /// Before a message goes out: what it tells a peer to read must be there.
    pub fn before_send(&mut self, socket: Handle<'_>) {
        self.settle_transfers(socket);
        let open = self.offers.iter_mut().filter(|offer| !offer.sealed);
        open.filter_map(|offer| offer.mirror.as_mut()).for_each(Mirror::publish);
    }

    /// Before a receive returns: what it tells of must be in the application's memory.
    pub fn after_receive(&mut self, socket: Handle<'_>, used_serial: u64) {
        self.settle_transfers(socket);
        if let Some(index) = self.offers.iter().position(|it| it.offered.serial == used_serial) {
            self.forget_offer(socket, index);
        }
        self.offers.iter_mut().filter_map(|offer| offer.mirror.as_mut()).for_each(Mirror::collect);
    }
}

//! Keeps track of the remote memory that a C program uses. Peers can reach only regions, so an
//! offer or a transfer of ordinary memory goes through a staging copy in a region.
//!
//! The state is never locked while the daemon is waited for, since that would hold up the non-blocking
//! calls of other threads.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use libc::{EBUSY, EINVAL, EMSGSIZE};
use rds_client::{Handle, Mode, OfferId, Patience, RegionMemory};
use rds_proto::Transport;
use rds_proto::client::{
    Access, Cookie, Extent, GRANULE_BYTES, MAX_TRANSFER_BYTES, Progress, Status, Terms, Ticket,
    UNFENCED_READ_TIME,
};

use crate::errno::{Errno, Result};
use crate::spares::Spares;
use crate::staged_offer::StagedOffer;
use crate::user;

/// How much unused staging memory is kept for later offers and transfers.
const SPARE_BYTES: usize = 8 << 20;
/// How long the staging copy of a use-once offer is left alone, since the HCA may still know it.
const REST_TIME: Duration = UNFENCED_READ_TIME.saturating_mul(2);
/// Once unfinished transfers hold this much staging memory, the next one waits for the oldest.
const MAX_STAGED_BYTES: usize = 64 << 20;

/// A range of addresses in the application's memory.
pub type AddressRange = Range<usize>;

struct Offer {
    id: OfferId,
    once: bool,
    staged: Option<StagedOffer>,
    /// It is for one use and has gone out with a message, so its bytes are final.
    sealed: bool,
}

/// The local memory of a transfer.
pub struct LocalMemory {
    pub region: Extent,
    pub part: Extent,
    staging: Option<RegionMemory>,
    /// Where the bytes of a staged READ go.
    targets: Vec<AddressRange>,
}

/// The regions, offers and unfinished transfers that one process has on one socket.
#[derive(Default)]
pub struct RdmaState {
    regions: Vec<RegionMemory>,
    spares: Spares<RegionMemory>,
    offers: Vec<Offer>,
    /// Offers whose message was not sent, and that the daemon has yet to be told to end.
    retracted: Vec<(OfferId, Option<RegionMemory>)>,
    transfers: VecDeque<(Ticket, LocalMemory)>,
}

/// A forked child starts with state of its own, and leaves its parent's alone, locked or not.
struct PerProcess {
    generation: u32,
    state: Mutex<RdmaState>,
    child: OnceLock<Box<Self>>,
}

impl PerProcess {
    fn new() -> Box<Self> {
        let generation = rds_client::fork_generation();
        Box::new(Self { generation, state: Mutex::default(), child: OnceLock::new() })
    }
}

fn staging_bytes<'a>(regions: impl Iterator<Item = &'a RegionMemory>) -> usize {
    regions.map(|memory| memory.length()).sum()
}

impl RdmaState {
    /// This process's state for a socket.
    pub fn of(socket: Handle<'_>) -> MutexGuard<'_, Self> {
        let first = socket.endpoint().c_state().get_or_init(|| PerProcess::new());
        let mut process = first.downcast_ref::<PerProcess>().expect("only this sets it");
        while process.generation != rds_client::fork_generation() {
            process = process.child.get_or_init(PerProcess::new);
        }
        process.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the socket has ever used remote memory in this address space.
    #[inline(always)]
    pub fn exists(socket: Handle<'_>) -> bool {
        socket.endpoint().c_state().get().is_some()
    }

    /// `rds_alloc_region`.
    pub fn allocate(socket: Handle<'_>, length: usize) -> Result<usize> {
        let memory = socket.remote_memory().allocate(length, Patience::Endless)?;
        let address = memory.as_ptr().expose_provenance();
        Self::of(socket).regions.push(memory);
        Ok(address)
    }

    /// `rds_free_region`.
    pub fn free(socket: Handle<'_>, address: usize) -> Result<()> {
        Self::tidy(socket, Mode::Wait);
        let memory = Self::of(socket).take_idle_region(socket, address)?;
        let released = socket.remote_memory().release(memory.extent());
        Ok(released.inspect_err(|_| Self::of(socket).regions.push(memory))?)
    }

    fn take_idle_region(&mut self, socket: Handle<'_>, address: usize) -> Result<RegionMemory> {
        let index = self.regions.iter().position(|memory| memory.as_ptr().addr() == address);
        let index = index.ok_or(Errno(EINVAL))?;
        self.settle_transfers(socket);
        if self.transfers.iter().any(|(_, local)| local.region == self.regions[index].extent()) {
            return Err(Errno(EBUSY));
        }
        Ok(self.regions.swap_remove(index))
    }

    /// The region that holds all of `bytes`, and their place in it.
    fn find_region(&self, bytes: &AddressRange) -> Option<(Extent, Extent)> {
        self.regions.iter().find_map(|memory| {
            let start = bytes.start.checked_sub(memory.as_ptr().addr())?;
            Some((memory.extent(), Extent::within(start..start + bytes.len(), memory.length())?))
        })
    }

    fn take_staging(socket: Handle<'_>, length: usize, patience: Patience) -> Result<RegionMemory> {
        if length > MAX_TRANSFER_BYTES {
            return Err(Errno(EMSGSIZE));
        }
        let length = length.next_power_of_two().max(GRANULE_BYTES / 16);
        let spare = |wait| Self::of(socket).spares.take(length, rds_client::now() + wait);
        match spare(Duration::ZERO) {
            Some(spare) => Ok(spare),
            None => socket.remote_memory().allocate(length, patience).or_else(|error| {
                // At a limit, it is better to wait for one that is resting.
                let resting = spare(REST_TIME).ok_or(error)?;
                rds_client::pause(REST_TIME);
                Ok(resting)
            }),
        }
    }

    fn rest_staging(&mut self, staging: Option<RegionMemory>, rest: Duration) {
        if let Some(staging) = staging {
            let length = staging.length();
            self.spares.add(staging, length, rds_client::now() + rest);
        }
    }

    /// A send that is made again finds the same memory, and so asks the daemon for the same offer.
    fn put_back_staging(&mut self, staging: Option<RegionMemory>) {
        if let Some(staging) = staging {
            let length = staging.length();
            self.spares.put_back(staging, length);
        }
    }

    /// Ends the retracted offers and frees surplus staging memory, as far as `mode` lets it wait.
    fn tidy(socket: Handle<'_>, mode: Mode) {
        let take_retracted = || Self::of(socket).retracted.pop();
        while let Some((id, staging)) = take_retracted() {
            if !socket.remote_memory().revoke_soon(id.serial, mode) {
                return Self::of(socket).retracted.push((id, staging));
            }
            Self::of(socket).put_back_staging(staging);
        }
        // The socket may outlive a forked child, and nobody else would free its spares.
        let (kept_bytes, wait) = match socket.endpoint().is_inherited() {
            true => (0, REST_TIME),
            false => (SPARE_BYTES, Duration::ZERO),
        };
        let take_surplus =
            || Self::of(socket).spares.take_surplus(kept_bytes, rds_client::now() + wait);
        while let Some(surplus) = take_surplus() {
            if !socket.remote_memory().release_soon(surplus.extent(), mode) {
                return Self::of(socket).rest_staging(Some(surplus), wait);
            }
        }
    }

    /// Offers `bytes`, which are not empty. With `atomics` they must lie in a region, since a staging
    /// copy would be merged with the application's memory byte by byte.
    ///
    /// # Safety
    ///
    /// They must stay writable for as long as peers write to them.
    pub unsafe fn offer(
        socket: Handle<'_>,
        bytes: AddressRange,
        (access, (once, atomics)): (Access, (bool, bool)),
        patience: Patience,
    ) -> Result<Cookie> {
        let (mut staged, mut copied) = (None, Ok(()));
        let in_region = Self::of(socket).find_region(&bytes);
        let (region, part) = match in_region {
            Some(found) => found,
            None if atomics => return Err(Errno(EINVAL)),
            None => {
                let staging = Self::take_staging(socket, bytes.len(), patience)?;
                let region = staging.extent();
                // SAFETY: the caller's promise.
                let (made, outcome) =
                    unsafe { StagedOffer::new(staging, bytes.start, bytes.len()) };
                (staged, copied) = (Some(made), outcome);
                (region, Extent { start: 0, length: bytes.len() as u32 })
            }
        };
        let terms = Terms { region, part, access, once, atomics };
        match copied.and_then(|()| Ok(socket.remote_memory().offer(terms, patience)?)) {
            Ok(id) => {
                Self::of(socket).offers.push(Offer { id, once, staged, sealed: false });
                Ok(id.cookie)
            }
            Err(fault) => {
                Self::of(socket).put_back_staging(staged.map(|staged| staged.staging));
                Err(fault)
            }
        }
    }

    /// Where the newest offer with the cookie's key is listed.
    fn find_offer(&self, cookie: Cookie) -> Result<usize> {
        let found = self.offers.iter().rposition(|it| it.id.cookie.key() == cookie.key());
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
    pub fn revoke(socket: Handle<'_>, cookie: Cookie) -> Result<()> {
        let serial = {
            let state = Self::of(socket);
            state.offers[state.find_offer(cookie)?].id.serial
        };
        socket.remote_memory().revoke(serial)?;
        Self::of(socket).forget_offer(serial, Duration::ZERO);
        Self::tidy(socket, Mode::Wait);
        Ok(())
    }

    /// Ends an offer that was made for a message which was then not sent.
    pub fn retract(socket: Handle<'_>, cookie: Cookie, mode: Mode) {
        let mut state = Self::of(socket);
        if let Ok(index) = state.find_offer(cookie) {
            let Offer { id, staged, .. } = state.offers.remove(index);
            state.retracted.push((id, staged.map(|staged| staged.staging)));
        }
        drop(state);
        Self::tidy(socket, mode);
    }

    fn forget_offer(&mut self, serial: u64, rest: Duration) {
        let Some(index) = self.offers.iter().position(|it| it.id.serial == serial) else { return };
        let mut staged = self.offers.remove(index).staged;
        staged.iter_mut().for_each(StagedOffer::collect);
        self.rest_staging(staged.map(|staged| staged.staging), rest);
    }

    /// The transfer that a staged one must wait for, if too much is staged already.
    pub fn backlog(&self) -> Option<Ticket> {
        let staged = self.transfers.iter().filter(|(_, local)| local.staging.is_some());
        let bytes = staging_bytes(staged.clone().filter_map(|(_, local)| local.staging.as_ref()));
        staged.map(|(ticket, _)| *ticket).next().filter(|_| bytes >= MAX_STAGED_BYTES)
    }

    /// Finds or stages the memory of a transfer. Its `pieces` are not empty, and together are
    /// no longer than a transfer may be.
    ///
    /// # Safety
    ///
    /// Those of a READ must stay writable until it has ended.
    pub unsafe fn prepare(
        socket: Handle<'_>,
        pieces: &[AddressRange],
        writes: bool,
        mode: Mode,
    ) -> Result<LocalMemory> {
        if let [only] = pieces
            && let Some((region, part)) = Self::of(socket).find_region(only)
        {
            return Ok(LocalMemory { region, part, staging: None, targets: Vec::new() });
        }
        let length = pieces.iter().map(AddressRange::len).sum();
        let staging = Self::take_staging(socket, length, Patience::OfSend(mode))?;
        let mut offset = 0;
        for piece in pieces.iter().filter(|_| writes) {
            let target = staging.pointer_to(offset, piece.len());
            // SAFETY: the caller's promise, and `pointer_to` has checked the target.
            unsafe { target.copy_from(user::pointer(piece.start).cast(), piece.len()) };
            offset += piece.len();
        }
        let (region, part) = (staging.extent(), Extent { start: 0, length: length as u32 });
        let targets = if writes { Vec::new() } else { pieces.to_vec() };
        Ok(LocalMemory { region, part, staging: Some(staging), targets })
    }

    /// Keeps a transfer's memory until it has ended.
    pub fn note_submitted(&mut self, ticket: Ticket, local: LocalMemory) {
        self.transfers.push_back((ticket, local));
    }

    /// Takes back what [`RdmaState::prepare`] gave, for a transfer that was not sent.
    pub fn withdraw(&mut self, local: LocalMemory) {
        self.rest_staging(local.staging, Duration::ZERO);
    }

    /// Gives the application what its READs have brought, and frees the staging of ended transfers.
    fn settle_transfers(&mut self, socket: Handle<'_>) {
        for (ticket, local) in std::mem::take(&mut self.transfers) {
            let Progress::Ended(status) = socket.endpoint().progress(ticket) else {
                self.transfers.push_back((ticket, local));
                continue;
            };
            let has_data = status.is_none_or(|status| status == Status::Success);
            if let Some(staging) = local.staging.as_ref().filter(|_| has_data) {
                let mut offset = 0;
                for target in &local.targets {
                    let source = staging.pointer_to(offset, target.len());
                    // SAFETY: the promise made to `prepare`, and `pointer_to` has checked the
                    // source.
                    unsafe { source.copy_to(user::pointer(target.start).cast(), target.len()) };
                    offset += target.len();
                }
            }
            self.rest_staging(local.staging, Duration::ZERO);
        }
    }

    /// Updates the staging copies before a message goes out, since it may tell a peer to read them.
    pub fn before_send(socket: Handle<'_>, mode: Mode) {
        let mut state = Self::of(socket);
        state.settle_transfers(socket);
        let open = state.offers.iter_mut().filter(|offer| !offer.sealed);
        open.filter_map(|offer| offer.staged.as_mut()).for_each(StagedOffer::publish);
        drop(state);
        Self::tidy(socket, mode);
    }

    /// Updates the application's memory before a receive returns, since the message or completion
    /// may say that data has arrived.
    pub fn after_receive(socket: Handle<'_>, used_serial: u64, mode: Mode) {
        let mut state = Self::of(socket);
        state.settle_transfers(socket);
        let has_hca = socket.binding().is_some_and(|it| it.transport == Transport::Rdma);
        state.forget_offer(used_serial, if has_hca { REST_TIME } else { Duration::ZERO });
        state
            .offers
            .iter_mut()
            .filter_map(|offer| offer.staged.as_mut())
            .for_each(StagedOffer::collect);
        drop(state);
        Self::tidy(socket, mode);
    }
}

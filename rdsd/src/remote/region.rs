//! The regions of one socket's arena.

use std::collections::HashMap;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use rds_proto::client::{ARENA_BYTES, Extent, MAPPING_BYTES, Refusal};
use rds_proto::memory::Span;
use rds_verbs::{MemoryRegion, RemoteAccess};

use super::quota::Charge;
use crate::rdma::{Registrar, Registration};
use crate::shared::Shared;
use crate::sys::Mapped;

/// Memory that a client shares for transfers. Whatever may touch it holds an `Arc` of this.
pub struct Region {
    arena: Arc<Mapped>,
    extent: Extent,
    /// For the socket's own READs and WRITEs. It gives peers no access.
    local: Mutex<Option<Registration>>,
    _charge: Charge,
}

impl Region {
    /// The bytes of a part. Panics unless it lies within the region.
    pub fn bytes(&self, part: Extent) -> Span<'_> {
        let whole = self.arena.bytes().slice(self.extent.start as usize, self.length());
        whole.slice(part.start as usize, part.length as usize)
    }

    fn length(&self) -> usize {
        self.extent.length as usize
    }

    /// Registers a part, and no byte more.
    pub fn register(
        &self,
        registrar: &Arc<Registrar>,
        part: Extent,
        access: RemoteAccess,
    ) -> Result<Registration, String> {
        let start = self.extent.start as usize + part.start as usize;
        registrar.register(&self.arena, start..start + self.bytes(part).len(), access)
    }

    /// The whole region as the HCA of `registrar` knows it.
    pub fn registered_with(&self, registrar: &Arc<Registrar>) -> Result<Arc<MemoryRegion>, String> {
        let mut local = self.local.lock();
        if local.as_ref().is_none_or(|known| !known.is_with(registrar)) {
            *local = None;
            let whole = Extent { start: 0, length: self.extent.length };
            *local = Some(self.register(registrar, whole, RemoteAccess::default())?);
        }
        local.as_ref().and_then(Registration::memory).ok_or_else(|| "the HCA is gone".to_owned())
    }
}

/// See the module's description.
#[derive(Default)]
pub struct Regions {
    /// Mapped for the first region.
    arena: Option<Arc<Mapped>>,
    known: HashMap<Extent, Arc<Region>>,
}

impl Regions {
    /// The region at `extent` of the arena in `file`. A new one counts against the limits of `uid`.
    pub fn open(
        &mut self,
        extent: Extent,
        file: BorrowedFd<'_>,
        uid: u32,
        shared: &Shared,
    ) -> Result<Arc<Region>, Refusal> {
        if let Some(region) = self.known.get(&extent) {
            return Ok(Arc::clone(region));
        }
        let limits = &shared.settings().limits;
        let charge = shared.remote.quota.charge(uid, extent.length as usize, limits)?;
        let arena = match &self.arena {
            Some(arena) => Arc::clone(arena),
            None => Arc::new(Mapped::new(file, MAPPING_BYTES, ARENA_BYTES).map_err(|error| {
                tracing::warn!("cannot map a socket's regions: {error}");
                Refusal::Resources
            })?),
        };
        self.arena = Some(Arc::clone(&arena));
        let region = Arc::new(Region { arena, extent, local: Mutex::new(None), _charge: charge });
        self.known.insert(extent, Arc::clone(&region));
        Ok(region)
    }

    /// Forgets a region, unless an offer or a transfer has it.
    pub fn close(&mut self, extent: Extent) -> Result<(), Refusal> {
        if self.known.get(&extent).is_some_and(|region| Arc::strong_count(region) > 1) {
            return Err(Refusal::RegionBusy);
        }
        self.known.remove(&extent);
        Ok(())
    }
}

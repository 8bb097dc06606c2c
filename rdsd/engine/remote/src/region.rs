//! The regions of one socket's arena.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use rds_proto::client::{Access, Extent, GRANULE_BYTES, Refusal};
use rds_proto::memory::Span;
use rdsd_base::{
    Connection, LocalKey, Pinning, RegionMemory, Registrar, Registration, RegistrationError,
};
use rdsd_store::Memory;

use crate::Error;
use crate::quota::{Charge, Payer};

/// Memory that a client shares for transfers. Whatever may touch it holds an `Arc` of this.
pub struct Region {
    arena: Memory,
    extent: Extent,
    /// For the socket's own READs and WRITEs. It gives peers no access.
    local: Arc<Mutex<Option<LocalRegistration>>>,
    _charge: Charge,
}

struct LocalRegistration {
    registrar: Arc<dyn Registrar>,
    registration: Box<dyn Registration>,
}

impl Region {
    /// Registers a part for peers, and not a byte more.
    pub(crate) fn register(
        &self,
        registrar: &Arc<dyn Registrar>,
        part: Extent,
        access: Access,
    ) -> Result<Box<dyn Registration>, RegistrationError> {
        Arc::clone(registrar).register(&self.arena, self.in_arena(part), Some(access))
    }

    fn in_arena(&self, part: Extent) -> Range<usize> {
        let start = self.extent.start as usize + part.start as usize;
        start..start + self.bytes(part).len()
    }
}

impl RegionMemory for Region {
    fn bytes(&self, part: Extent) -> Span<'_> {
        let Extent { start, length } = self.extent;
        let whole = self.arena.bytes().slice(start as usize, length as usize);
        whole.slice(part.start as usize, part.length as usize)
    }

    fn local_key(&self, registrar: &Arc<dyn Registrar>) -> Result<LocalKey, Pinning> {
        let local = self.local.lock();
        let known = local.as_ref().filter(|known| Arc::ptr_eq(&known.registrar, registrar));
        if let Some(Ok(key)) = known.map(|known| known.registration.local_key()) {
            return Ok(key);
        }
        let (local, arena, registrar) =
            (Arc::downgrade(&self.local), self.arena.clone(), registrar.clone());
        let whole = self.in_arena(Extent { start: 0, length: self.extent.length });
        Err(Box::new(move || {
            let Some(local) = local.upgrade() else { return Ok(()) };
            let registration = Arc::clone(&registrar).register(&arena, whole, None)?;
            // This fails if the HCA has been closed meanwhile.
            registration.local_key()?;
            *local.lock() = Some(LocalRegistration { registrar, registration });
            Ok(())
        }))
    }
}

/// The regions that a socket has used since this daemon started.
#[derive(Default)]
pub struct Regions {
    /// It is mapped for the first region.
    arena: Option<Memory>,
    /// By start and length.
    known: BTreeMap<(u32, u32), Arc<Region>>,
}

impl Regions {
    /// The region at `extent` of the arena of `connection`. If it is new, `payer` pays for it.
    pub fn open(
        &mut self,
        extent: Extent,
        connection: &dyn Connection,
        payer: Payer<'_>,
    ) -> Result<Arc<Region>, Error> {
        let key = (extent.start, extent.length);
        if let Some(region) = self.known.get(&key) {
            return Ok(Arc::clone(region));
        }
        let _charge = payer.charge(extent)?;
        let arena = match &self.arena {
            Some(arena) => arena.clone(),
            None => self.arena.insert(connection.map_arena().map_err(Error::Arena)?).clone(),
        };
        let region = Arc::new(Region { arena, extent, local: Arc::default(), _charge });
        self.known.insert(key, Arc::clone(&region));
        Ok(region)
    }

    /// Forgets a region and gives its pages back, unless an offer or a transfer is using it.
    pub fn release(&mut self, extent: Extent, connection: &dyn Connection) -> Result<(), Refusal> {
        let key = (extent.start, extent.length);
        if self.known.get(&key).is_some_and(|region| Arc::strong_count(region) > 1) {
            return Err(Refusal::RegionBusy);
        }
        self.known.remove(&key);
        let range = extent.range();
        connection.discard_arena(range.start..range.end.next_multiple_of(GRANULE_BYTES));
        Ok(())
    }
}

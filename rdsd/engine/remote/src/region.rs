//! The regions of one socket's arena.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rds_proto::client::{Access, Extent, GRANULE_BYTES, Refusal};
use rds_proto::memory::Span;
use rdsd_base::{Connection, LocalKey, RegionMemory, Registrar, Registration, RegistrationError};
use rdsd_store::Memory;

use crate::Error;
use crate::quota::{Charge, Payer};

/// Memory that a client shares for transfers. Whatever may touch it holds an `Arc` of this.
pub struct Region {
    arena: Memory,
    extent: Extent,
    /// For the socket's own READs and WRITEs. It gives peers no access.
    local: Mutex<Option<LocalRegistration>>,
    _charge: Charge,
}

struct LocalRegistration {
    registrar: Arc<dyn Registrar>,
    registration: Box<dyn Registration>,
}

impl Region {
    /// Registers a part, and not a byte more.
    pub(crate) fn register(
        &self,
        registrar: &Arc<dyn Registrar>,
        part: Extent,
        remote: Option<Access>,
    ) -> Result<Box<dyn Registration>, RegistrationError> {
        let start = self.extent.start as usize + part.start as usize;
        Arc::clone(registrar).register(&self.arena, start..start + self.bytes(part).len(), remote)
    }
}

impl RegionMemory for Region {
    fn bytes(&self, part: Extent) -> Span<'_> {
        let Extent { start, length } = self.extent;
        let whole = self.arena.bytes().slice(start as usize, length as usize);
        whole.slice(part.start as usize, part.length as usize)
    }

    fn local_key(&self, registrar: &Arc<dyn Registrar>) -> Result<LocalKey, RegistrationError> {
        let mut local = self.local.lock();
        // A registration with another HCA goes first, so that the memory is not pinned twice.
        local.take_if(|known| !Arc::ptr_eq(&known.registrar, registrar));
        if let Some(known) = &*local {
            return known.registration.local_key();
        }
        let whole = Extent { start: 0, length: self.extent.length };
        let registration = self.register(registrar, whole, None)?;
        let registrar = Arc::clone(registrar);
        local.insert(LocalRegistration { registrar, registration }).registration.local_key()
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
        let _charge = payer.charge(extent.length)?;
        let arena = match &self.arena {
            Some(arena) => arena.clone(),
            None => self.arena.insert(connection.map_arena().map_err(Error::Arena)?).clone(),
        };
        let region = Arc::new(Region { arena, extent, local: Mutex::new(None), _charge });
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

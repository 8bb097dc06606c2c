//! Registers clients' memory with one HCA.
//!
//! It owns every such registration, so that an HCA can be closed even while clients have offers on
//! it.

use std::borrow::Borrow;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rds_proto::client::{Access, Cookie, Direction};
use rds_verbs::{MemoryRegion, ProtectionDomain, RemoteAccess};
use rdsd_base::{LocalKey, Registrar, Registration, RegistrationError};
use rdsd_store::Memory;
use slab::Slab;

use super::memlock;
use crate::Errands;

/// A client's memory as the HCA knows it, and so what a [`LocalKey`] holds.
pub struct LocalMemory {
    /// None only while it is being dropped.
    region: Option<MemoryRegion>,
    /// Where it is deregistered, if a worker may be the last to hold it.
    thread: Option<Errands>,
}

impl LocalMemory {
    pub fn region(&self) -> &MemoryRegion {
        self.region.as_ref().expect("it has its region until it is dropped")
    }
}

impl Borrow<MemoryRegion> for LocalMemory {
    fn borrow(&self) -> &MemoryRegion {
        self.region()
    }
}

impl Drop for LocalMemory {
    fn drop(&mut self) {
        if let (Some(thread), region) = (&self.thread, self.region.take()) {
            thread.add(Duration::ZERO, Box::new(move || drop(region)));
        }
    }
}

struct Open {
    registered: Slab<Arc<LocalMemory>>,
    domain: Arc<ProtectionDomain>,
}

/// The registrations of clients' memory with one HCA.
pub struct HcaRegistrar {
    /// None once the HCA has been closed.
    open: Mutex<Option<Open>>,
    thread: Errands,
}

/// Memory that is registered until this is dropped or the HCA is closed.
struct HcaRegistration {
    registrar: Arc<HcaRegistrar>,
    index: usize,
    cookie: Cookie,
}

impl HcaRegistrar {
    pub(super) fn new(domain: &Arc<ProtectionDomain>, thread: &Errands) -> Arc<Self> {
        let open = Open { registered: Slab::new(), domain: Arc::clone(domain) };
        Arc::new(Self { open: Mutex::new(Some(open)), thread: thread.clone() })
    }

    /// Undoes every registration, and refuses new ones.
    pub(super) fn close(&self) {
        *self.open.lock() = None;
    }

    pub(super) fn registered_bytes(&self) -> u64 {
        let open = self.open.lock();
        let regions = open.iter().flat_map(|open| open.registered.iter());
        regions.map(|(_, memory)| memory.region().size_bytes() as u64).sum()
    }
}

impl Registrar for HcaRegistrar {
    fn register(
        self: Arc<Self>,
        memory: &Memory,
        range: Range<usize>,
        remote: Option<Access>,
    ) -> Result<Box<dyn Registration>, RegistrationError> {
        let allows = |direction| remote.is_some_and(|access| access.allows(direction));
        let access =
            RemoteAccess { read: allows(Direction::Read), write: allows(Direction::Write) };
        // Workers need the lock for their keys, so it is not held while the pages are pinned.
        let domain = self.open.lock().as_ref().map(|open| Arc::clone(&open.domain));
        let domain = &domain.ok_or(RegistrationError::DeviceGone)?;
        let bytes = range.len() as u64;
        memlock::check_spare(bytes).map_err(|error| RegistrationError::Refused(error.into()))?;
        let region = rdsd_sys::register_memory(domain, memory, range, access)
            .map_err(|error| RegistrationError::Refused(memlock::explain(error, bytes).into()))?;
        let cookie = Cookie::new(region.remote_key(), region.remote_address() as u32);
        let thread = remote.is_none().then(|| self.thread.clone());
        let memory = Arc::new(LocalMemory { region: Some(region), thread });
        let index = self.open.lock().as_mut().map(|open| open.registered.insert(memory));
        let index = index.ok_or(RegistrationError::DeviceGone)?;
        Ok(Box::new(HcaRegistration { registrar: self, index, cookie }))
    }

    fn can_spare(&self, bytes: u64) -> bool {
        memlock::check_spare(bytes).is_ok()
    }
}

impl Registration for HcaRegistration {
    fn cookie(&self) -> Cookie {
        self.cookie
    }

    fn local_key(&self) -> Result<LocalKey, RegistrationError> {
        let open = self.registrar.open.lock();
        let region = open.as_ref().and_then(|open| open.registered.get(self.index));
        Ok(region.ok_or(RegistrationError::DeviceGone)?.clone())
    }
}

impl Drop for HcaRegistration {
    fn drop(&mut self) {
        let region =
            self.registrar.open.lock().as_mut().map(|open| open.registered.remove(self.index));
        drop(region);
    }
}

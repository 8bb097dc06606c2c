//! Registers clients' memory with one HCA.
//!
//! It owns every such registration, so that the HCA can be let go of whatever clients still hold.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use rds_proto::client::Cookie;
use rds_verbs::{MemoryRegion, ProtectionDomain, RemoteAccess};
use slab::Slab;

use super::memlock;
use crate::sys::Mapped;

struct Open {
    registered: Slab<Arc<MemoryRegion>>,
    domain: Arc<ProtectionDomain>,
}

/// See the module's description.
pub struct Registrar(Mutex<Option<Open>>);

/// Memory that is registered until this is dropped or the HCA is closed.
pub struct Registration {
    registrar: Arc<Registrar>,
    index: usize,
    cookie: Cookie,
}

impl Registrar {
    pub(super) fn new(domain: &Arc<ProtectionDomain>) -> Arc<Self> {
        let open = Open { registered: Slab::new(), domain: Arc::clone(domain) };
        Arc::new(Self(Mutex::new(Some(open))))
    }

    /// Registers `range` of `memory`, or says in words why not.
    pub fn register(
        self: &Arc<Self>,
        memory: &Arc<Mapped>,
        range: Range<usize>,
        access: RemoteAccess,
    ) -> Result<Registration, String> {
        let mut open = self.0.lock();
        let Open { registered, domain } = open.as_mut().ok_or("the HCA is gone")?;
        let bytes = range.len() as u64;
        memlock::check_spare(bytes)?;
        let region = memory
            .register(domain, range, access)
            .map_err(|error| memlock::explain(&error, bytes))?;
        let cookie = Cookie::new(region.remote_key(), region.remote_address() as u32);
        let index = registered.insert(Arc::new(region));
        Ok(Registration { registrar: Arc::clone(self), index, cookie })
    }

    /// Undoes every registration, and refuses new ones.
    pub(super) fn close(&self) {
        *self.0.lock() = None;
    }

    pub(super) fn registered_bytes(&self) -> u64 {
        let open = self.0.lock();
        let regions = open.iter().flat_map(|open| open.registered.iter());
        regions.map(|(_, region)| region.size_bytes() as u64).sum()
    }
}

impl Registration {
    /// How a peer names its first byte.
    pub fn cookie(&self) -> Cookie {
        self.cookie
    }

    /// Whether `registrar` made it.
    pub fn is_with(&self, registrar: &Arc<Registrar>) -> bool {
        Arc::ptr_eq(&self.registrar, registrar)
    }

    /// The registered memory, unless the HCA is closed.
    pub fn memory(&self) -> Option<Arc<MemoryRegion>> {
        self.registrar.0.lock().as_ref()?.registered.get(self.index).cloned()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(open) = &mut *self.registrar.0.lock() {
            open.registered.remove(self.index);
        }
    }
}

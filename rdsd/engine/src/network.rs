//! What the engine has been told of its settings and of the host.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::{Arc, OnceLock};

use parking_lot::{RwLock, RwLockReadGuard};
use rds_proto::client::{Binding, Refusal};
use rds_proto::{Host, Transport};
use rdsd_base::{Policy, Registrar};
use rdsd_store::SessionKey;

use crate::{Addresses, Lookout};

/// The policy, addresses and HCAs in force. The conductor changes them, and workers read them.
#[derive(Default)]
pub(crate) struct Network {
    policy: RwLock<Arc<Policy>>,
    addresses: RwLock<Addresses>,
    registrars: RwLock<BTreeMap<Host, Arc<dyn Registrar>>>,
    /// The sessions of RDMA addresses whose last link carried every type of service.
    shared: RwLock<BTreeSet<SessionKey>>,
    routing_version: AtomicU64,
    lookout: OnceLock<Arc<dyn Lookout>>,
}

impl Network {
    pub fn policy(&self) -> Arc<Policy> {
        Arc::clone(&self.policy.read())
    }

    pub fn set_policy(&self, policy: Policy) {
        *self.policy.write() = Arc::new(policy);
        self.invalidate_routes();
    }

    pub fn addresses(&self) -> RwLockReadGuard<'_, Addresses> {
        self.addresses.read()
    }

    pub fn set_addresses(&self, addresses: Addresses) {
        *self.addresses.write() = addresses;
        self.invalidate_routes();
    }

    /// Whether the messages between the addresses of `key` all go in the session of ToS 0, although
    /// the local one has RDMA.
    pub fn is_shared(&self, key: SessionKey) -> bool {
        self.shared.read().contains(&key.with_tos(0))
    }

    /// Says whether that is a change.
    pub fn set_shared(&self, key: SessionKey, is_shared: bool) -> bool {
        let mut shared = self.shared.write();
        let has_changed = if is_shared { shared.insert(key) } else { shared.remove(&key) };
        if has_changed {
            self.invalidate_routes();
        }
        has_changed
    }

    pub fn lookout(&self) -> Option<&dyn Lookout> {
        self.lookout.get().map(Arc::as_ref)
    }

    pub fn set_lookout(&self, lookout: Arc<dyn Lookout>) {
        self.lookout.get_or_init(|| lookout);
    }

    pub fn set_registrars(&self, registrars: BTreeMap<Host, Arc<dyn Registrar>>) {
        *self.registrars.write() = registrars;
    }

    /// The transport of a socket's address. While the address is away, it is what it was.
    pub fn transport_of(&self, binding: Binding) -> Transport {
        self.addresses().transport(binding.host).unwrap_or(binding.transport)
    }

    /// The HCA that a socket's memory is registered with, if it uses RDMA.
    pub fn registrar_of(&self, binding: Binding) -> Result<Option<Arc<dyn Registrar>>, Refusal> {
        if self.transport_of(binding) != Transport::Rdma {
            return Ok(None);
        }
        let registrar = self.registrars.read().get(&binding.host).cloned();
        // While the HCA is away, any link that the address has makes its transfers by copying.
        let has_other_way = self.addresses().outlets.contains_key(&binding.host);
        if registrar.is_some() || has_other_way { Ok(registrar) } else { Err(Refusal::NoDevice) }
    }

    /// A route that was found under an earlier version may be wrong.
    #[inline]
    pub fn routing_version(&self) -> u64 {
        self.routing_version.load(Acquire)
    }

    pub fn invalidate_routes(&self) {
        self.routing_version.fetch_add(1, SeqCst);
    }
}

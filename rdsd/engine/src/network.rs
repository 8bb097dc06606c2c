//! What the engine has been told of its settings and of the host.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::{Arc, OnceLock};

use parking_lot::{RwLock, RwLockReadGuard};
use rds_proto::client::{Binding, Refusal};
use rds_proto::{Host, Transport};
use rdsd_base::{Policy, Registrar};

use crate::{Addresses, Lookout};

/// The policy, addresses and HCAs in force. The conductor changes them, and workers read them.
#[derive(Default)]
pub(crate) struct Network {
    policy: RwLock<Arc<Policy>>,
    addresses: RwLock<Addresses>,
    registrars: RwLock<BTreeMap<Host, Arc<dyn Registrar>>>,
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
        let find = || self.registrars.read().get(&binding.host).cloned().ok_or(Refusal::NoDevice);
        (self.transport_of(binding) == Transport::Rdma).then(find).transpose()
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

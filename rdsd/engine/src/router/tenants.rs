//! What keeps tenants apart on the way of a message.
//!
//! Within the daemon, an address of a tenant's loopback carries the tenant's id. So the tables of
//! ports, offers and congestion need know nothing of tenants.

use std::collections::BTreeSet;

use parking_lot::RwLock;
use rds_proto::client::Binding;
use rds_proto::{Host, Transport};
use rdsd_remote::OfferGuard;
use rdsd_socket::Endpoint;
use rdsd_store::{SessionKey, TenantId};

use super::Router;
use super::routes::scoped;

/// The sessions that each tenant's sockets have sent or received in, with ToS 0. They are the only
/// ones that it is shown.
#[derive(Default)]
pub(crate) struct Contacts(RwLock<BTreeSet<(TenantId, SessionKey)>>);

impl Contacts {
    #[inline]
    pub fn note(&self, tenant: Option<TenantId>, key: SessionKey) {
        if let Some(tenant) = tenant.filter(|&tenant| !self.has(tenant, key)) {
            self.0.write().insert((tenant, key.with_tos(0)));
        }
    }

    pub fn has(&self, tenant: TenantId, key: SessionKey) -> bool {
        self.0.read().contains(&(tenant, key.with_tos(0)))
    }

    /// Forgets those that no longer `exist`.
    pub fn prune(&self, exist: impl Fn(SessionKey) -> bool) {
        let all = self.0.read().clone();
        let gone: BTreeSet<_> = all.into_iter().filter(|&(_, key)| !exist(key)).collect();
        if !gone.is_empty() {
            self.0.write().retain(|contact| !gone.contains(contact));
        }
    }
}

impl Router {
    /// What a socket with this `binding` means by `host`.
    #[inline]
    pub(super) fn meant_by(&self, (endpoint, binding): (&Endpoint, Binding), host: Host) -> Host {
        let is_private = || {
            binding.transport == Transport::Local
                || self.network.addresses().transport(host) == Some(Transport::Local)
        };
        match endpoint.owner.tenant {
            Some(tenant) if host.ip().is_loopback() && is_private() => tenant.loopback(host),
            _ => scoped(host, binding),
        }
    }

    /// Whether a socket of this host may use an offer. An HCA's keys are easy to guess, so a tenant
    /// reaches only its own.
    pub(super) fn may_reach(&self, user: &Endpoint, offer: &OfferGuard<'_>) -> bool {
        let owners_tenant = || self.sockets.get(offer.id().socket)?.endpoint.owner.tenant;
        let is_allowed = user.owner.tenant.is_none_or(|tenant| owners_tenant() == Some(tenant));
        if !is_allowed {
            user.warn("transfer refused: on this host a tenant reaches only its own offers");
        }
        is_allowed
    }
}

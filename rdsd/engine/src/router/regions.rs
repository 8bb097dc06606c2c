//! A socket's regions and offers, with the limits and the HCA that apply to them.

use std::sync::Arc;

use rds_proto::client::{Binding, Cookie, Extent, Refusal, Terms};
use rds_proto::counters::Counter;
use rdsd_base::{OfferId, RegionMemory};
use rdsd_remote::{Error, Payer, Place, Region, Regions};
use rdsd_socket::Socket;

use super::Router;

/// The remote memory of one socket.
pub(super) struct SocketRegions<'a> {
    pub router: &'a Router,
    pub socket: &'a Socket,
    pub regions: &'a mut Regions,
}

impl SocketRegions<'_> {
    /// The region at `extent`, which is made if it is new to this daemon.
    pub fn open(&mut self, extent: Extent) -> Result<Arc<Region>, Refusal> {
        let (endpoint, policy) = (&self.socket.endpoint, self.router.network.policy());
        let payer =
            Payer { quota: &self.router.quota, user: endpoint.owner.uid, limits: &policy.limits };
        let opened = self.regions.open(extent, endpoint.notifier.connection(), payer);
        opened.map_err(|error| self.refuse("region", error))
    }

    /// Makes a region, and registers it for the socket's own transfers.
    pub fn allocate(&mut self, binding: Binding, extent: Extent) -> Result<(), Refusal> {
        let region = self.open(extent)?;
        // If its HCA is away, the region is registered for its first transfer instead.
        if let Ok(Some(registrar)) = self.router.network.registrar_of(binding)
            && let Err(error) = region.local_key(&registrar)
        {
            drop(region);
            let refusal = self.refuse("region", error.into());
            return self.release(extent).and(Err(refusal));
        }
        Ok(())
    }

    pub fn release(&mut self, extent: Extent) -> Result<(), Refusal> {
        self.regions.release(extent, self.socket.endpoint.notifier.connection())
    }

    pub fn offer(
        &mut self,
        id: OfferId,
        binding: Binding,
        terms: Terms,
    ) -> Result<Cookie, Refusal> {
        let Self { router, socket, .. } = *self;
        let random_key = &|| router.runtime.random() as u32;
        let registrar = router.network.registrar_of(binding)?;
        let place = Place { host: binding.host, registrar, random_key };
        let (region, policy) = (self.open(terms.region)?, router.network.policy());
        let payer =
            Payer { quota: &router.quota, user: socket.endpoint.owner.uid, limits: &policy.limits };
        let is_closed = || socket.receive.is_closed();
        let made = router.offers.make(id, (region, terms), place, payer, is_closed);
        let cookie = made.map_err(|error| self.refuse("offer", error))?;
        socket.endpoint.counters.add(Counter::Offers, 1);
        Ok(cookie)
    }

    /// Tells the operator whatever the refusal that the client gets does not say.
    fn refuse(&self, what: &str, error: Error) -> Refusal {
        let endpoint = &self.socket.endpoint;
        match &error {
            Error::Refused(Refusal::UserRegionBytes | Refusal::DaemonRegionBytes) => {
                endpoint.counters.add(Counter::QuotaHits, 1);
            }
            Error::Refused(_) => {}
            _ => endpoint.warn(format_args!("no {what} made: {error}")),
        }
        error.refusal()
    }
}

//! How the router reaches offers, and how it ends them without waiting for an HCA.

use std::sync::Arc;
use std::time::Duration;

use rds_proto::Host;
use rds_proto::client::{Direction, UNFENCED_READ_TIME};
use rdsd_base::OfferId;
use rdsd_remote::OfferGuard;
use rdsd_socket::Delivery;
use rdsd_store::SocketId;

use super::Router;

impl Router {
    /// Checks a transfer that is to be made by copying.
    pub(super) fn open_offer(
        &self,
        name: (Host, u32),
        direction: Direction,
        (address, length): (u64, u32),
    ) -> Option<OfferGuard<'_>> {
        self.offers.open(name, direction, address, length).filter(|offer| self.is_standing(offer))
    }

    /// Checks an atomic.
    pub(super) fn open_word(&self, name: (Host, u32), address: u64) -> Option<OfferGuard<'_>> {
        self.offers.open_word(name, address).filter(|offer| self.is_standing(offer))
    }

    /// An offer ends the moment that `close` returns, before any worker has seen the hang-up.
    fn is_standing(&self, offer: &OfferGuard<'_>) -> bool {
        self.sockets.get(offer.id().socket).is_some_and(|socket| !socket.has_hung_up())
    }

    /// Ends an offer that was for one use. The message that says so is the last in `delivery`, and is
    /// withheld until the HCA has let go too.
    pub(super) fn end_used_offer(&self, offer: OfferId, delivery: Option<&mut Delivery>) {
        if self.offers.end(offer) {
            let withheld = delivery.map(Delivery::withhold);
            self.deregister(vec![offer], Duration::ZERO, || {
                withheld.into_iter().for_each(|it| it.release())
            });
        }
    }

    /// The same if a kernel has used it. The HCA lets go later, and the message does not wait.
    pub(super) fn end_offer_used_by_kernel(&self, offer: OfferId) {
        if self.offers.end(offer) {
            self.deregister(vec![offer], UNFENCED_READ_TIME, || ());
        }
    }

    pub(super) fn end_offers_of(&self, socket: SocketId) {
        let registered = self.offers.end_all(socket);
        if !registered.is_empty() {
            self.deregister(registered, Duration::ZERO, || ());
        }
    }

    fn deregister(
        &self,
        ended: Vec<OfferId>,
        delay: Duration,
        then: impl FnOnce() + Send + 'static,
    ) {
        let offers = Arc::clone(&self.offers);
        let errand = move || {
            offers.deregister(&ended);
            then();
        };
        self.runtime.defer(delay, Box::new(errand));
    }
}

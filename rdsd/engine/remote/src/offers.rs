//! All the memory that peers may reach.
//!
//! Where an HCA serves the address, each offer is a registration of its own, so that the HCA
//! enforces its range and its access. For transfers that are made by copying, [`Offers::open`] does.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard};
use rds_proto::Host;
use rds_proto::client::{Cookie, Direction, Extent, Refusal, Terms};
use rds_proto::memory::Span;
use rdsd_base::{OfferId, RegionMemory, Registrar, Registration};
use rdsd_store::SocketId;

use crate::quota::{Charge, Payer};
use crate::{Error, Region};

/// How many keys are tried for one offer. A key can clash with that of an offer which an earlier
/// HCA of the same address made.
const KEY_ATTEMPTS: usize = 8;

/// How a peer names an offer: by our address and the R_Key.
type Name = (Host, u32);

struct Offer {
    /// It comes first, so that it is dropped before the region counts as unused.
    _registration: Option<Box<dyn Registration>>,
    region: Arc<Region>,
    terms: Terms,
    cookie: Cookie,
    id: OfferId,
    _charge: Charge,
}

/// Offers are dropped under the lock of this, so whoever finds one gone knows that the HCA has let
/// go of it too.
#[derive(Default)]
struct Table {
    by_name: BTreeMap<Name, Offer>,
    by_id: BTreeMap<OfferId, Name>,
}

impl Table {
    fn remove(&mut self, id: OfferId) {
        if let Some(name) = self.by_id.remove(&id) {
            self.by_name.remove(&name);
        }
    }
}

/// Where an offer is made.
pub struct Place<'a> {
    /// The socket's address.
    pub host: Host,
    /// The HCA that serves it, if one does. That chooses the key.
    pub registrar: Option<Arc<dyn Registrar>>,
    /// Otherwise the key comes from here, and must be hard to guess.
    pub random_key: &'a dyn Fn() -> u32,
}

/// The offers of all sockets.
#[derive(Default)]
pub struct Offers(RwLock<Table>);

/// Access to a part of an offer. No offer ends while this lives.
pub struct OfferGuard<'a> {
    offer: MappedRwLockReadGuard<'a, Offer>,
    part: Extent,
}

impl OfferGuard<'_> {
    /// The bytes that were asked for.
    pub fn bytes(&self) -> Span<'_> {
        self.offer.region.bytes(self.part)
    }

    /// The offer.
    pub fn id(&self) -> OfferId {
        self.offer.id
    }

    /// Whether the message that follows the transfer ends the offer.
    pub fn is_for_one_use(&self) -> bool {
        self.offer.terms.once
    }
}

impl Offers {
    /// Offers a part of `region`. `is_closed` is asked under the lock, so that no offer can slip in
    /// after [`Offers::revoke_all`].
    pub fn make(
        &self,
        id: OfferId,
        (region, terms): (Arc<Region>, Terms),
        place: Place<'_>,
        payer: Payer<'_>,
        is_closed: impl Fn() -> bool,
    ) -> Result<Cookie, Error> {
        let _charge = payer.charge(terms.part.length)?;
        // They are held until the end, so that the HCA cannot give out their keys again.
        let mut clashes = Vec::new();
        while clashes.len() < KEY_ATTEMPTS {
            let register = |hca| region.register(hca, terms.part, Some(terms.access));
            let registration = place.registrar.as_ref().map(register).transpose()?;
            let cookie = match &registration {
                Some(registration) => registration.cookie(),
                None => Cookie::new((place.random_key)(), 0),
            };
            let name = (place.host, cookie.key());
            let mut table = self.0.write();
            if is_closed() {
                break;
            }
            if cookie.key() == 0 || table.by_name.contains_key(&name) {
                clashes.push(registration);
                continue;
            }
            // Only a client that scribbles on its mailbox repeats a serial number.
            table.remove(id);
            let offer = Offer { _registration: registration, region, terms, cookie, id, _charge };
            table.by_name.insert(name, offer);
            table.by_id.insert(id, name);
            return Ok(cookie);
        }
        Err(Refusal::Resources.into())
    }

    /// Ends an offer, unless it has ended already.
    pub fn revoke(&self, id: OfferId) {
        self.0.write().remove(id);
    }

    /// Ends every offer of a socket that has closed.
    pub fn revoke_all(&self, socket: SocketId) {
        let all = OfferId { socket, serial: 0 }..=OfferId { socket, serial: u64::MAX };
        let mut table = self.0.write();
        while let Some((&id, _)) = table.by_id.range(all.clone()).next() {
            table.remove(id);
        }
    }

    /// The offer with this key at `host`, if it is for one use.
    pub fn find_use_once(&self, host: Host, key: u32) -> Option<OfferId> {
        Some(self.0.read().by_name.get(&(host, key)).filter(|offer| offer.terms.once)?.id)
    }

    /// The `length` bytes at `address` of the offer with this name, if it allows that transfer.
    pub fn open(
        &self,
        name: Name,
        direction: Direction,
        address: u64,
        length: u32,
    ) -> Option<OfferGuard<'_>> {
        let offer =
            RwLockReadGuard::try_map(self.0.read(), |table| table.by_name.get(&name)).ok()?;
        let Terms { part: offered, access, .. } = offer.terms;
        let start = address.checked_sub(offer.cookie.address().into())?.try_into().ok()?;
        let is_allowed =
            access.allows(direction) && Extent { start, length }.fits(offered.length as usize);
        is_allowed
            .then(|| OfferGuard { offer, part: Extent { start: offered.start + start, length } })
    }
}

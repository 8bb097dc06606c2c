//! All the memory that peers may reach.
//!
//! Where an HCA serves the address, each offer is a registration of its own, so that the HCA
//! enforces its range and its access. For transfers that are made by copying, [`Offers::open`] does.
//!
//! Deregistering is slow. So an offer *ends* at once, as far as copies are concerned, and the HCA lets
//! go of it at [`Offers::deregister`].

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard};
use rds_proto::Host;
use rds_proto::client::{Atomic, Cookie, Direction, Extent, Refusal, Terms};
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
    registration: Option<Box<dyn Registration>>,
    region: Arc<Region>,
    terms: Terms,
    cookie: Cookie,
    id: OfferId,
    is_networked: bool,
    _charge: Charge,
}

fn all_of(socket: SocketId) -> RangeInclusive<OfferId> {
    OfferId { socket, serial: 0 }..=OfferId { socket, serial: u64::MAX }
}

#[derive(Default)]
struct Table {
    by_name: BTreeMap<Name, Offer>,
    by_id: BTreeMap<OfferId, Name>,
    /// The address of each offer that allows atomics, by its key.
    for_atomics: BTreeMap<u32, Host>,
    /// The offers that have ended and that the HCA still knows. They keep their regions and their
    /// charges until it has let go.
    ended: BTreeMap<OfferId, Offer>,
}

impl Table {
    fn end(&mut self, id: OfferId) -> bool {
        if let Some(offer) = self.by_id.remove(&id).and_then(|name| self.by_name.remove(&name)) {
            if offer.terms.atomics {
                self.for_atomics.remove(&offer.cookie.key());
            }
            self.ended.extend(offer.registration.is_some().then_some((id, offer)));
        }
        self.ended.contains_key(&id)
    }
}

/// Where an offer is made.
pub struct Place<'a> {
    /// The socket's address.
    pub host: Host,
    /// Whether other hosts can reach that.
    pub is_networked: bool,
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

impl<'a> OfferGuard<'a> {
    fn new(offer: MappedRwLockReadGuard<'a, Offer>, address: u64, length: u32) -> Option<Self> {
        let offered = offer.terms.part;
        let start = address.checked_sub(offer.cookie.address().into())?.try_into().ok()?;
        let fits = Extent { start, length }.fits(offered.length as usize);
        fits.then(|| Self { offer, part: Extent { start: offered.start + start, length } })
    }

    /// The bytes that were asked for.
    pub fn bytes(&self) -> Span<'_> {
        self.offer.region.bytes(self.part)
    }

    /// The word of an [`Offers::open_word`].
    pub fn word(&self) -> &AtomicU64 {
        self.bytes().overlay(0)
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
    /// Offers a part of `region`, which is slow if the place has an HCA. `is_closed` is asked under the
    /// lock, so that no offer can slip in after [`Offers::end_all`].
    pub fn make(
        &self,
        id: OfferId,
        (region, terms): (Arc<Region>, Terms),
        place: Place<'_>,
        payer: Payer<'_>,
        is_closed: impl Fn() -> bool,
    ) -> Result<Cookie, Error> {
        let _charge = payer.charge(terms.part)?;
        // They are held until the end, so that the HCA cannot give out their keys again.
        let mut clashes = Vec::new();
        while clashes.len() < KEY_ATTEMPTS {
            let register = |hca| region.register(hca, terms.part, terms.access);
            let registration = place.registrar.as_ref().map(register).transpose()?;
            let cookie = match &registration {
                Some(registration) => registration.cookie(),
                None => Cookie::new((place.random_key)(), 0),
            };
            let name = (place.host, cookie.key());
            let mut table = self.0.write();
            // Only a client that scribbles on its mailbox repeats a serial number.
            if is_closed() || table.by_id.contains_key(&id) || table.ended.contains_key(&id) {
                break;
            }
            if cookie.key() == 0
                || table.by_name.contains_key(&name)
                || terms.atomics && table.for_atomics.contains_key(&cookie.key())
            {
                clashes.push(registration);
                continue;
            }
            let is_networked = place.is_networked;
            let offer = Offer { registration, region, terms, cookie, id, is_networked, _charge };
            table.for_atomics.extend(terms.atomics.then_some((cookie.key(), place.host)));
            table.by_name.insert(name, offer);
            table.by_id.insert(id, name);
            return Ok(cookie);
        }
        Err(Refusal::Resources.into())
    }

    /// Ends an offer, unless it has ended already, and says whether an HCA still knows it.
    #[must_use = "it must then be deregistered"]
    pub fn end(&self, id: OfferId) -> bool {
        self.0.write().end(id)
    }

    /// Ends every offer of a socket that has closed, and gives those that an HCA still knows.
    #[must_use = "they must be deregistered"]
    pub fn end_all(&self, socket: SocketId) -> Vec<OfferId> {
        let mut table = self.0.write();
        let mut ids: Vec<_> = table.by_id.range(all_of(socket)).map(|(&id, _)| id).collect();
        ids.retain(|&id| table.end(id));
        ids
    }

    /// The offers of a socket's `region` that have ended, and that an HCA still knows.
    pub fn ended_in(&self, socket: SocketId, region: Extent) -> Vec<OfferId> {
        let table = self.0.read();
        let ended = table.ended.range(all_of(socket)).filter(|(_, it)| it.terms.region == region);
        ended.map(|(&id, _)| id).collect()
    }

    /// Makes the HCA let go of offers that have ended, unless it has. Only one thread may call this.
    pub fn deregister(&self, ended: &[OfferId]) {
        for id in ended {
            let registration =
                self.0.write().ended.get_mut(id).and_then(|it| it.registration.take());
            drop(registration);
            self.0.write().ended.remove(id);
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
        let offer = RwLockReadGuard::try_map(self.0.read(), |table| {
            table.by_name.get(&name).filter(|offer| offer.terms.access.allows(direction))
        });
        OfferGuard::new(offer.ok()?, address, length)
    }

    /// The word at `address` of the offer with this key, if that allows atomics.
    ///
    /// An address has only one transport. So that peers on all of them can share a word, an offer at
    /// an address that has one is found through any other address too.
    pub fn open_word(&self, (host, key): Name, address: u64) -> Option<OfferGuard<'_>> {
        let offer = RwLockReadGuard::try_map(self.0.read(), |table| {
            let &home = table.for_atomics.get(&key)?;
            table.by_name.get(&(home, key)).filter(|offer| home == host || offer.is_networked)
        });
        OfferGuard::new(offer.ok()?, address, Atomic::WORD_BYTES)
            .filter(|guard| guard.part.start.is_multiple_of(Atomic::WORD_BYTES))
    }
}

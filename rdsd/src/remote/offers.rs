//! All that peers may reach, by local address and key.
//!
//! On RDMA each offer is a registration of its own, so the HCA enforces its range and access. On
//! TCP and within the host, [`Grant`] does.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard};
use rds_proto::Host;
use rds_proto::client::{Cookie, Direction, Extent, Refusal, Terms};
use rds_proto::memory::Span;
use rds_verbs::RemoteAccess;

use super::Region;
use super::quota::Charge;
use crate::events::Topic;
use crate::rdma::{Registrar, Registration};
use crate::shared::Shared;
use crate::socket::{Socket, SocketId};

/// A key can be in use still by an offer that an earlier HCA of the address made.
const KEY_ATTEMPTS: usize = 8;

type Name = (Host, u32);

struct Offer {
    /// First, so that it is undone before the region counts as unused.
    _registration: Option<Registration>,
    region: Arc<Region>,
    terms: Terms,
    cookie: Cookie,
    socket: Weak<Socket>,
    owner: (SocketId, u64),
    _charge: Charge,
}

/// Offers are dropped under its lock, so whoever finds one gone knows that the HCA is done with it.
#[derive(Default)]
struct Table {
    by_name: HashMap<Name, Offer>,
    /// By socket and serial number.
    by_owner: BTreeMap<(SocketId, u64), Name>,
}

impl Table {
    fn remove(&mut self, owner: (SocketId, u64)) {
        if let Some(name) = self.by_owner.remove(&owner) {
            self.by_name.remove(&name);
        }
    }
}

/// See the module's description.
#[derive(Default)]
pub struct Offers(RwLock<Table>);

/// Leave to copy from or to part of an offer. No offer ends while this lives.
pub struct Grant<'a> {
    offer: MappedRwLockReadGuard<'a, Offer>,
    part: Extent,
}

impl Grant<'_> {
    /// The bytes asked for.
    pub fn bytes(&self) -> Span<'_> {
        self.offer.region.bytes(self.part)
    }

    /// The socket and serial number of the offer, if it is for one use.
    pub fn used_once(&self) -> Option<(SocketId, u64)> {
        self.offer.terms.once.then_some(self.offer.owner)
    }
}

impl Offers {
    /// Makes an offer at the socket's address `host`, through its HCA if it has one.
    pub fn make(
        &self,
        (socket, serial): (&Arc<Socket>, u64),
        (host, registrar): (Host, Option<Arc<Registrar>>),
        region: Arc<Region>,
        terms: Terms,
        shared: &Shared,
    ) -> Result<Cookie, Refusal> {
        let limits = &shared.settings().limits;
        let charge =
            shared.remote.quota.charge(socket.owner.uid, terms.part.length as usize, limits)?;
        let access = RemoteAccess {
            read: terms.access.allows(Direction::Read),
            write: terms.access.allows(Direction::Write),
        };
        let mut clashes = Vec::new();
        while clashes.len() < KEY_ATTEMPTS {
            let registration =
                registrar.as_ref().map(|hca| region.register(hca, terms.part, access));
            let registration = registration.transpose().map_err(|why| {
                shared.events.warn(Topic::Socket, socket, format_args!("no offer made: {why}"));
                Refusal::Registration
            })?;
            let cookie = registration.as_ref().map_or_else(random_cookie, Registration::cookie);
            let (name, owner) = ((host, cookie.key()), (socket.id, serial));
            let mut table = self.0.write();
            if socket.is_closed() {
                break;
            }
            if cookie.key() == 0 || table.by_name.contains_key(&name) {
                clashes.push(registration);
                continue;
            }
            // Only a client that scribbles on its mailbox repeats a serial number.
            table.remove(owner);
            let (socket, _registration, _charge) = (Arc::downgrade(socket), registration, charge);
            let offer = Offer { _registration, region, terms, cookie, socket, owner, _charge };
            table.by_name.insert(name, offer);
            table.by_owner.insert(owner, name);
            return Ok(cookie);
        }
        Err(Refusal::Resources)
    }

    /// Ends an offer, unless it has ended.
    pub fn revoke(&self, socket: SocketId, serial: u64) {
        self.0.write().remove((socket, serial));
    }

    /// Ends every offer of a socket that is closed.
    pub fn revoke_all(&self, socket: SocketId) {
        let mut table = self.0.write();
        while let Some((&owner, _)) = table.by_owner.range((socket, 0)..=(socket, u64::MAX)).next()
        {
            table.remove(owner);
        }
    }

    /// The socket and serial number of the offer with this key, if it is for one use.
    pub fn find_use_once(&self, name: Name) -> Option<(SocketId, u64)> {
        Some(self.0.read().by_name.get(&name).filter(|offer| offer.terms.once)?.owner)
    }

    /// Checks a transfer that is made by copying.
    pub fn grant(
        &self,
        name: Name,
        direction: Direction,
        address: u64,
        length: u32,
    ) -> Option<Grant<'_>> {
        let offer =
            RwLockReadGuard::try_map(self.0.read(), |table| table.by_name.get(&name)).ok()?;
        let Terms { part: offered, access, .. } = offer.terms;
        let start = address.checked_sub(offer.cookie.address().into())?.try_into().ok()?;
        let is_granted = access.allows(direction)
            && Extent { start, length }.fits(offered.length as usize)
            // The offer ends the moment that close returns, though no worker has seen the hang-up.
            && offer.socket.upgrade().is_some_and(|socket| !socket.has_hung_up());
        is_granted.then(|| Grant { offer, part: Extent { start: offered.start + start, length } })
    }
}

fn random_cookie() -> Cookie {
    let mut key = [0; 4];
    // A failure leaves 0, which is no key.
    let _ = rustix::rand::getrandom(&mut key, rustix::rand::GetRandomFlags::empty());
    Cookie::new(u32::from_ne_bytes(key), 0)
}

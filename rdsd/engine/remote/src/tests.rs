use std::cell::Cell;
use std::sync::Arc;

use rds_proto::client::{Access, Cookie, Direction, Extent, Terms};
use rdsd_base::{Limits, OfferId, RegionMemory, Registrar};
use rdsd_fakes::{FakeConnection, FakeHca, host};
use rdsd_store::{Principal, Slot, SocketId, SocketSlot, Uid};

use super::*;

const PAGE: u32 = 4096;
const REGION: Extent = Extent { start: 0, length: 4 * PAGE };
const TERMS: Terms = Terms {
    region: REGION,
    part: Extent { start: 100, length: 200 },
    access: Access::Read,
    once: false,
    atomics: false,
};

/// One socket's regions, and all that offers of them need.
struct Rig {
    regions: Regions,
    offers: Offers,
    connection: Arc<FakeConnection>,
    quota: Arc<Quota>,
    limits: Limits,
    hca: Option<Arc<FakeHca>>,
    is_networked: bool,
}

fn id(socket: usize, serial: u64) -> OfferId {
    OfferId { socket: SocketId::new(1, SocketSlot::new(socket).unwrap()), serial }
}

impl Rig {
    fn new(hca: Option<Arc<FakeHca>>) -> Self {
        let ((regions, offers, limits), quota) = (Default::default(), Quota::new(PAGE as usize));
        Self {
            regions,
            offers,
            connection: FakeConnection::new(),
            quota,
            limits,
            hca,
            is_networked: true,
        }
    }

    fn region(&mut self, user: u32, extent: Extent) -> Result<Arc<Region>, Refusal> {
        let payer =
            Payer { quota: &self.quota, user: Principal::User(Uid(user)), limits: &self.limits };
        self.regions.open(extent, &*self.connection, payer).map_err(|error| error.refusal())
    }

    /// Makes an offer. Without an HCA, its key is the first of `keys` that will do.
    fn offer(&mut self, id: OfferId, terms: Terms, keys: &[u32]) -> Result<Cookie, Refusal> {
        let (region, tried) = (self.region(1, terms.region)?, Cell::new(0));
        let place = Place {
            host: host(1),
            is_networked: self.is_networked,
            registrar: self.hca.clone().map(|hca| hca as Arc<dyn Registrar>),
            random_key: &|| keys[tried.replace(tried.get() + 1) % keys.len()],
        };
        let payer =
            Payer { quota: &self.quota, user: Principal::User(Uid(1)), limits: &self.limits };
        let made = self.offers.make(id, (region, terms), place, payer, || false);
        made.map_err(|error| error.refusal())
    }

    fn is_offered(&self, key: u32) -> bool {
        self.offers.open((host(1), key), Direction::Read, 0, 1).is_some()
    }
}

#[test]
fn an_offer_opens_its_own_bytes_in_its_own_direction_and_nothing_else() {
    let mut rig = Rig::new(None);
    rig.connection.arena().bytes().slice(290, 10).copy_from(b"0123456789".as_slice());
    let key = rig.offer(id(0, 1), TERMS, &[77]).unwrap().key();
    let open = |host, direction, address, length| {
        let (guard, mut bytes) =
            (rig.offers.open((host, key), direction, address, length)?, vec![]);
        guard.bytes().view().append_to(&mut bytes);
        Some(bytes)
    };
    assert_eq!(open(host(1), Direction::Read, 190, 10).unwrap(), b"0123456789");
    assert_eq!(open(host(1), Direction::Write, 190, 10), None);
    assert_eq!(open(host(2), Direction::Read, 190, 10), None);
    for (address, length) in [(190, 11), (200, 1), (1 << 32, 1), (u64::MAX, 2), (1, u32::MAX)] {
        assert_eq!(open(host(1), Direction::Read, address, length), None, "{address}+{length}");
    }
}

#[test]
fn a_key_is_never_zero_nor_that_of_another_offer() {
    let mut rig = Rig::new(None);
    assert_eq!(rig.offer(id(0, 1), TERMS, &[0, 5]).unwrap().key(), 5);
    assert_eq!(rig.offer(id(0, 2), TERMS, &[5, 6]).unwrap().key(), 6);
    assert_eq!(rig.offer(id(0, 3), TERMS, &[5, 6]), Err(Refusal::Resources));
}

#[test]
fn revoking_ends_the_registration_and_spares_other_sockets() {
    let hca = FakeHca::new(10, true);
    let mut rig = Rig::new(Some(hca.clone()));
    let once = Terms { once: true, ..TERMS };
    let keys = [(id(0, 1), once), (id(0, 2), TERMS), (id(1, 1), TERMS)]
        .map(|(id, terms)| rig.offer(id, terms, &[]).unwrap().key());
    assert_eq!(
        keys.map(|key| rig.offers.find_use_once(host(1), key)),
        [Some(id(0, 1)), None, None]
    );

    assert_eq!(rig.offers.end_all(id(0, 0).socket), [id(0, 1), id(0, 2)]);
    assert_eq!(hca.registrations(), 3);
    rig.offers.deregister(&[id(0, 1), id(0, 2)]);
    assert_eq!(
        (keys.map(|key| rig.is_offered(key)), hca.registrations()),
        ([false, false, true], 1)
    );
    assert!(rig.offers.end(id(1, 1)) && rig.offers.end(id(1, 1)), "the HCA still knows it");
    rig.offers.deregister(&[id(1, 1)]);
    assert!(!rig.offers.end(id(1, 1)));
    assert_eq!((rig.is_offered(keys[2]), hca.registrations()), (false, 0));
}

#[test]
fn a_region_is_released_only_when_nothing_uses_it_and_its_quota_comes_back() {
    let mut rig = Rig::new(None);
    rig.offer(id(0, 1), TERMS, &[5]).unwrap();
    assert_eq!(rig.quota.used_bytes(), u64::from(REGION.length + PAGE));
    assert_eq!(rig.regions.release(REGION, &*rig.connection), Err(Refusal::RegionBusy));
    assert!(!rig.offers.end(id(0, 1)));
    assert_eq!(rig.regions.release(REGION, &*rig.connection), Ok(()));
    assert_eq!(rig.quota.used_bytes(), 0);
}

#[test]
fn an_offer_that_has_ended_keeps_its_region_and_its_charge_until_the_hca_lets_go() {
    let mut rig = Rig::new(Some(FakeHca::new(1, true)));
    rig.offer(id(0, 1), TERMS, &[0]).unwrap();
    assert!(rig.offers.end(id(0, 1)));
    assert_eq!(rig.offers.ended_in(id(0, 0).socket, REGION), [id(0, 1)]);
    assert_eq!(rig.quota.used_bytes(), u64::from(REGION.length + PAGE));
    assert_eq!(rig.regions.release(REGION, &*rig.connection), Err(Refusal::RegionBusy));
    rig.offers.deregister(&[id(0, 1)]);
    assert_eq!(rig.regions.release(REGION, &*rig.connection), Ok(()));
    assert_eq!(rig.quota.used_bytes(), 0);
}

#[test]
fn only_a_region_holds_its_registration() {
    let (mut rig, hca) = (Rig::new(None), FakeHca::new(1, true));
    let (region, registrar) = (rig.region(1, REGION).unwrap(), hca.clone() as Arc<dyn Registrar>);
    let [early, late] = [(); 2].map(|()| region.local_key(&registrar).err().unwrap());
    early().unwrap();
    assert_eq!(hca.registrations(), 1);
    drop(region);
    rig.regions.release(REGION, &*rig.connection).unwrap();
    assert_eq!(hca.registrations(), 0);
    late().unwrap();
    assert_eq!(hca.registrations(), 0);
}

#[test]
fn a_refusal_names_the_limit_that_was_reached() {
    let mut rig = Rig::new(None);
    (rig.limits.region_bytes_per_user, rig.limits.region_bytes) = (8192, 12_288);
    // Each region has one byte, and pays for a page.
    let mut starts = (0..).map(|n| Extent { start: n << 16, length: 1 });
    let refusals = [1, 1, 1, 2, 2].map(|user| rig.region(user, starts.next().unwrap()).err());
    let (user, daemon) = (Some(Refusal::UserRegionBytes), Some(Refusal::DaemonRegionBytes));
    assert_eq!(refusals, [None, None, user, None, daemon]);
}

#[test]
fn a_charge_covers_every_page_that_is_touched_whatever_its_size() {
    let mut rig = Rig::new(None);
    rig.offer(id(0, 1), Terms { part: Extent { start: PAGE - 1, length: 2 }, ..TERMS }, &[5])
        .unwrap();
    assert_eq!(rig.quota.used_bytes(), u64::from(REGION.length + 2 * PAGE));
    let mut rig = Rig { quota: Quota::new(64 << 10), ..Rig::new(None) };
    rig.offer(id(0, 1), TERMS, &[5]).unwrap();
    assert_eq!(rig.quota.used_bytes(), 128 << 10);
}

#[test]
fn an_atomic_needs_an_aligned_word_of_an_offer_that_allows_it() {
    let (mut rig, atomics) = (Rig::new(None), Terms { atomics: true, ..TERMS });
    rig.offer(id(0, 1), TERMS, &[5]).unwrap();
    rig.offer(id(0, 2), atomics, &[6]).unwrap();
    rig.is_networked = false;
    rig.offer(id(0, 3), atomics, &[7]).unwrap();
    let opens = |rig: &Rig, (number, key, address)| {
        rig.offers.open_word((host(number), key), address).is_some()
    };
    // The offers start 100 bytes into their region.
    for allowed in [(1, 6, 4), (1, 6, 188), (2, 6, 4), (1, 7, 4)] {
        assert!(opens(&rig, allowed), "{allowed:?}");
    }
    for refused in [(1, 5, 4), (1, 6, 0), (1, 6, 196), (2, 7, 4), (1, 8, 4)] {
        assert!(!opens(&rig, refused), "{refused:?}");
    }
    assert!(!rig.offers.end(id(0, 2)) && !opens(&rig, (1, 6, 4)));
}

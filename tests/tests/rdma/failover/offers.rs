//! An offer in each guest that stands through the faults, and the other guest's transfers with it.

use std::net::SocketAddr;

use rds::{Access, Cookie, Offer, Region, Status, Transfer};
use rds_tests::{Endpoint, Node};

use super::pair::Pair;

const PORT: u16 = 4300;
/// Several packets, and several fragments when it is copied.
const BYTES: usize = 20_000;
const MOVED: &[u8] = b"moved";
const DONE: &[u8] = b"done";

/// One guest's half. Both guests make the same calls in the same order.
pub struct Offers<'a> {
    node: &'a Node,
    peer: SocketAddr,
    own_offer: Option<Offer>,
    peers_offer: Cookie,
    offered: Region,
    scratch: Region,
    /// Seeds the bytes that are written.
    round: u64,
    socket: Endpoint,
}

impl<'a> Offers<'a> {
    pub fn exchange(pair: &Pair<'a>) -> Self {
        let socket = pair.daemon.stack().bind((pair.local, PORT).into());
        let [offered, scratch] = [(); 2].map(|()| socket.rds().allocate_region(BYTES).unwrap());
        let (node, peer, peers_offer) = (pair.node, (pair.remote, PORT).into(), Cookie::new(0, 0));
        let mut offers =
            Self { node, peer, own_offer: None, peers_offer, offered, scratch, round: 0, socket };
        node.barrier("bound for offers");
        offers.renew();
        offers
    }

    /// Replaces both offers.
    pub fn renew(&mut self) {
        let offer = self.offered.offer(.., Access::ReadWrite).expect("an offer");
        self.socket.rds().send_offer(&[], &offer, self.peer).expect("sending an offer");
        self.own_offer = Some(offer);
        let received = self.socket.rds().recv_in_place().expect("the peer's offer");
        self.peers_offer = received.offer().expect("an offer");
    }

    /// Each guest WRITEs new bytes to the other's offer, and READs them back.
    #[track_caller]
    pub fn work(&mut self) {
        let bytes = self.new_bytes();
        self.start(true, MOVED);
        assert_eq!(self.outcome(), Status::Success, "a WRITE");
        self.expect(MOVED);
        assert!(contents(&self.offered) == bytes, "the peer's WRITE brought wrong bytes");
        self.scratch.get_mut().expect("an idle region").fill(0);
        self.start(false, DONE);
        assert_eq!(self.outcome(), Status::Success, "a READ");
        assert!(contents(&self.scratch) == bytes, "a READ brought wrong bytes");
        self.expect(DONE);
    }

    /// Has the other guest start a WRITE or a READ on `owner`'s offer, which must end with `status`
    /// once `meanwhile` has run. It must move nothing, then or later, and bring no message.
    #[track_caller]
    pub fn fail(&mut self, owner: u8, writes: bool, status: Status, meanwhile: impl FnOnce()) {
        let is_owner = self.node.number() == owner;
        self.new_bytes();
        let before = [&self.offered, &self.scratch].map(contents);
        self.node.barrier("a transfer is to fail");
        if !is_owner {
            self.start(writes, MOVED);
        }
        meanwhile();
        if !is_owner {
            assert_eq!(self.outcome(), status);
        }
        self.socket.send_to(DONE, self.peer).expect("sending");
        self.expect(DONE);
        assert!([&self.offered, &self.scratch].map(contents) == before, "it has moved bytes");
    }

    fn new_bytes(&mut self) -> Vec<u8> {
        self.round += 1;
        let bytes = self.scratch.get_mut().expect("an idle region");
        fastrand::Rng::with_seed(self.round).fill(bytes);
        bytes.to_vec()
    }

    fn start(&self, writes: bool, message: &[u8]) {
        let transfer = if writes { Transfer::write } else { Transfer::read };
        let transfer = transfer(&self.scratch, 0..BYTES, self.peers_offer);
        self.socket.rds().send_transfer(message, transfer, self.peer).expect("a transfer");
    }

    fn outcome(&self) -> Status {
        self.socket.rds().recv_completion().expect("a completion").status
    }

    #[track_caller]
    fn expect(&self, message: &[u8]) {
        assert_eq!(&*self.socket.rds().recv_in_place().expect("word from the peer"), message);
    }
}

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; BYTES];
    region.copy_out(0, &mut bytes);
    bytes
}

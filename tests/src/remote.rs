//! Checked use of remote memory, as two roles that meet only through their sockets.
//!
//! The owner offers memory for each round. The mover makes the round's transfer, whose message says
//! `moved`, and then reports the status in an ordinary message.

use std::net::SocketAddr;
use std::ops::Range;

use rds::{Access, Cookie, Offer, Region, Socket, Status, Transfer};

/// From 1 byte to 1 MiB, on both sides of a page and of a fragment.
pub const LENGTHS: [usize; 10] =
    [1, 2, 63, 4095, 4096, 4097, 65_537, 300_001, (1 << 20) - 1, 1 << 20];

/// Lies on both sides of whatever is moved, and must stay as it is.
const MARGIN_BYTES: usize = 8192;
const REGION_BYTES: usize = (1 << 20) + 3 * MARGIN_BYTES;
const UNTOUCHED: u8 = 0xa5;
const MOVED: &[u8] = b"moved";
const SUCCESS: &[u8] = b"Success";

/// What the owner asks of the mover.
#[derive(Clone, Copy, Debug)]
struct Order {
    round: u64,
    writes: bool,
    length: usize,
    /// How far into the offer the transfer starts.
    lead: u64,
    /// Bits of the cookie to be flipped.
    damage: u64,
}

impl Order {
    fn encode(self) -> Vec<u8> {
        let Self { round, writes, length, lead, damage } = self;
        [round, writes.into(), length as u64, lead, damage].map(u64::to_le_bytes).concat()
    }

    fn decode(bytes: &[u8]) -> Self {
        let words: [[u8; 8]; 5] = bytes.as_chunks().0.try_into().expect("an order");
        let [round, writes, length, lead, damage] = words.map(u64::from_le_bytes);
        Self { round, writes: writes != 0, length: length as usize, lead, damage }
    }

    /// Where its bytes lie in a region. Each `side` has other misalignments.
    fn place(self, side: usize) -> Range<usize> {
        let start = MARGIN_BYTES + (self.round as usize * (37 + 1000 * side)) % 4099;
        start..start + self.length
    }

    /// What a region must hold around `place`: the margins, and the round's bytes if `is_there`.
    fn image(self, is_there: bool) -> Vec<u8> {
        let mut image = vec![UNTOUCHED; self.length + 2 * MARGIN_BYTES];
        if is_there {
            fastrand::Rng::with_seed(self.round).fill(&mut image[MARGIN_BYTES..][..self.length]);
        }
        image
    }

    fn lay_out(self, region: &mut Region, side: usize, is_there: bool) {
        let (image, start) = (self.image(is_there), self.place(side).start - MARGIN_BYTES);
        region.get_mut().expect("an idle region")[start..][..image.len()].copy_from_slice(&image);
    }

    #[track_caller]
    fn check(self, region: &Region, side: usize, is_there: bool) {
        let image = self.image(is_there);
        let mut found = vec![0; image.len()];
        region.copy_out(self.place(side).start - MARGIN_BYTES, &mut found);
        assert!(found == image, "{self:?}: the region of side {side} has wrong bytes");
    }
}

const OWNER: usize = 0;
const MOVER: usize = 1;

/// Makes the transfers that an [`Owner`] asks for, until that is dropped.
pub fn serve(socket: &Socket) {
    let mut region = socket.allocate_region(REGION_BYTES).expect("a region");
    loop {
        let mut buffer = [0; 64];
        let request =
            socket.recv_vectored(&mut [std::io::IoSliceMut::new(&mut buffer)]).expect("an order");
        let Some(offer) = request.offer else { return };
        let order = Order::decode(&buffer[..request.length]);
        order.lay_out(&mut region, MOVER, order.writes);
        let cookie = Cookie::from_bits(offer.to_bits() ^ order.damage);
        let transfer = if order.writes { Transfer::write } else { Transfer::read };
        let transfer =
            transfer(&region, order.place(MOVER), cookie).at(order.lead).token(order.round);
        socket.send_transfer(MOVED, transfer, request.source).expect("a transfer");
        let completion = socket.recv_completion().expect("a completion");
        assert_eq!(completion.token, order.round);
        match completion.status {
            Status::Success => order.check(&region, MOVER, true),
            Status::RemoteError => order.check(&region, MOVER, order.writes),
            _ => {}
        }
        let status = format!("{:?}", completion.status);
        socket.send_to(status.as_bytes(), request.source).expect("a report");
    }
}

/// The end that offers memory, and checks all that follows.
#[derive(Debug)]
pub struct Owner<'a> {
    socket: &'a Socket,
    mover: SocketAddr,
    region: Region,
    round: u64,
}

impl<'a> Owner<'a> {
    /// Works with the socket at `mover`, on which [`serve`] runs.
    pub fn new(socket: &'a Socket, mover: SocketAddr) -> Self {
        Self {
            socket,
            mover,
            region: socket.allocate_region(REGION_BYTES).expect("a region"),
            round: 0,
        }
    }

    fn order(&mut self, writes: bool, length: usize) -> Order {
        self.round += 1;
        let order = Order { round: self.round, writes, length, lead: 0, damage: 0 };
        order.lay_out(&mut self.region, OWNER, !writes);
        order
    }

    fn receive(&self) -> Vec<u8> {
        self.socket.recv_in_place().expect("word from the mover").to_vec()
    }

    /// Has the mover use `offer`, and gives the status that it reports.
    fn carry_out(&self, order: Order, offer: &Offer) -> String {
        self.socket.send_offer(&order.encode(), offer, self.mover).expect("an offer");
        let mut message = self.receive();
        let was_moved = message == MOVED;
        if was_moved {
            order.check(&self.region, OWNER, true);
            message = self.receive();
        }
        assert_ne!(message, MOVED, "{order:?} was repeated");
        assert!(was_moved || message != SUCCESS, "{order:?} succeeded, but its message was lost");
        assert!(
            !was_moved || message != b"RemoteError",
            "{order:?} was refused, yet had its message"
        );
        String::from_utf8(message).expect("a status")
    }

    /// One READ or WRITE of a use-once offer. Says whether it succeeded.
    pub fn transfer(&mut self, writes: bool, length: usize) -> bool {
        let order = self.order(writes, length);
        let (place, lead) = (order.place(OWNER), order.round % 3);
        let access = if writes { Access::Write } else { Access::Read };
        let offer = self.region.offer_once(place.start - lead as usize..place.end, access);
        let offer = offer.expect("an offer");
        assert!(self.region.get_mut().is_none(), "an offered region was lent");
        self.carry_out(Order { lead, ..order }, &offer).as_bytes() == SUCCESS
    }

    /// The offer, READ, offer, WRITE cycle at each of [`LENGTHS`].
    pub fn cycles(&mut self) {
        for length in LENGTHS {
            assert!(self.transfer(false, length), "a READ of {length} bytes failed");
            assert!(self.transfer(true, length), "a WRITE of {length} bytes failed");
        }
    }

    #[track_caller]
    fn expect_refusal(&self, why: &str, order: Order, offer: &Offer) {
        assert_eq!(self.carry_out(order, offer), "RemoteError", "{why}: {order:?}");
        order.check(&self.region, OWNER, !order.writes);
    }

    /// Has the mover try all that an offer does not allow. `bind` gives a socket of this host at a
    /// port that is otherwise unused.
    pub fn refusals(&mut self, bind: impl Fn() -> crate::Endpoint) {
        for writes in [false, true] {
            let order = self.order(writes, 1000);
            let place = order.place(OWNER);
            let offer = self.region.offer(place.clone(), Access::ReadWrite).expect("an offer");
            self.expect_refusal("a wrong key", Order { damage: 0x0040_0000, ..order }, &offer);
            self.expect_refusal("one byte too far", Order { lead: 1, ..order }, &offer);
            self.expect_refusal("far too far", Order { lead: 1 << 40, ..order }, &offer);
            let other = if writes { Access::Read } else { Access::Write };
            let narrow = self.region.offer(place.clone(), other).expect("an offer");
            self.expect_refusal("the wrong access", order, &narrow);

            // A revoked offer cannot be sent, so the mover is led to it from a live one.
            let towards =
                |dead: Cookie| Order { damage: dead.to_bits() ^ offer.cookie().to_bits(), ..order };
            let revoked = self.region.offer(place.clone(), Access::ReadWrite).expect("an offer");
            let cookie = revoked.cookie();
            revoked.revoke().expect("revoking");
            self.expect_refusal("a revoked offer", towards(cookie), &offer);

            let closing = bind();
            let region = closing.rds().allocate_region(1000).expect("a region");
            let orphan = region.offer(.., Access::ReadWrite).expect("an offer");
            drop(closing);
            // The port is given out again only once the daemon has closed its last socket.
            drop(bind());
            self.expect_refusal("a closed socket", towards(orphan.cookie()), &offer);

            let once = self.region.offer_once(place, Access::ReadWrite).expect("an offer");
            assert_eq!(self.carry_out(order, &once), "Success");
            assert_eq!(self.carry_out(order, &once), "RemoteError", "a second use");
            for _ in 0..2 {
                assert_eq!(self.carry_out(order, &offer), "Success", "an offer that stands");
            }
        }
    }
}

impl Drop for Owner<'_> {
    fn drop(&mut self) {
        let _ = self.socket.send_to(&[], self.mover);
    }
}

/// Runs `work` as the owner, with the mover on a thread.
pub fn between<T>(owner: &Socket, mover: &Socket, work: impl FnOnce(&mut Owner<'_>) -> T) -> T {
    std::thread::scope(|scope| {
        scope.spawn(|| serve(mover));
        work(&mut Owner::new(owner, mover.local_addr().expect("an address")))
    })
}

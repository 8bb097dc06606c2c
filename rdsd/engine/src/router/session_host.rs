//! The way of incoming messages: what a session finds at its local address.

use rds_proto::Host;
use rds_proto::client::{Direction, Incoming, Status, Verdict};
use rds_proto::wire::{MAP_BYTES, TransferRequest};
use rdsd_base::{Load, OfferId, Operation, StallSerial};
use rdsd_session::{Maps, Offers, Session, Sockets};
use rdsd_store::{Exhausted, Journal, SocketId};

use super::Router;
use crate::backpressure::Backpressure;

/// The sockets, congestion maps and offers that one session may reach.
pub(crate) struct SessionHost<'a> {
    router: &'a Router,
    session: &'a Session,
}

impl<'a> SessionHost<'a> {
    #[inline]
    pub fn new(router: &'a Router, session: &'a Session) -> Self {
        Self { router, session }
    }
}

/// A run of messages from a peer to one socket.
pub(crate) struct PeerDelivery<'a> {
    delivery: rdsd_socket::Delivery,
    from: Host,
    backpressure: &'a Backpressure,
}

impl rdsd_session::Delivery for PeerDelivery<'_> {
    fn socket(&self) -> SocketId {
        self.delivery.socket()
    }

    #[inline(always)]
    fn push(&mut self, port: u16, incoming: Incoming, payload: &[u8]) -> Result<(), Exhausted> {
        self.delivery.push((self.from, port), incoming, payload.into())
    }

    #[inline]
    fn commit(self, journal: &mut Journal) -> Option<StallSerial> {
        self.delivery.commit(self.backpressure, journal)
    }
}

impl<'a> Sockets for SessionHost<'a> {
    type Delivery = PeerDelivery<'a>;

    fn bound_to(&self, port: u16) -> Option<SocketId> {
        self.router.sockets.bound_to(self.session.key.local, port).map(|socket| socket.id())
    }

    #[inline]
    fn open_delivery(&self, port: u16) -> Option<PeerDelivery<'a>> {
        let (router, key) = (self.router, self.session.key);
        let delivery = router.open_delivery(key.local, port)?;
        Some(PeerDelivery { delivery, from: key.remote, backpressure: &router.backpressure })
    }

    fn has_room(&self, socket: SocketId) -> bool {
        self.router.sockets.get(socket).is_none_or(|socket| socket.receive.has_room())
    }

    fn credit(&self, socket: SocketId, load: Load) {
        if let Some(socket) = self.router.sockets.get(socket) {
            socket.send.buffer.credit(load);
        }
    }

    fn end_transfer(&self, operation: Operation, status: Status) {
        let Operation { socket, ticket, transfer, region } = operation;
        // The client may release the region as soon as it hears.
        drop(region);
        if let Some(socket) = self.router.sockets.get(socket) {
            socket.send.transfers.end(ticket, status, transfer.part.length);
        }
    }
}

impl Maps for SessionHost<'_> {
    fn write_local(&self, out: &mut Vec<u8>) -> StallSerial {
        let Session { key, slot, .. } = self.session;
        self.router.backpressure.congestion.write_map(key.local, *slot, out)
    }

    fn replace_remote(&self, map: &[u8; MAP_BYTES]) {
        self.router.backpressure.replace(self.session.key.remote, map);
    }

    fn is_remote_congested(&self, port: u16) -> bool {
        self.router.backpressure.board().check(self.session.key.remote, port) != Verdict::Clear
    }
}

impl Offers for SessionHost<'_> {
    fn serve(&self, request: TransferRequest, written: &[u8]) -> Option<Vec<u8>> {
        let TransferRequest { writes, key, address, length } = request;
        let direction = if writes { Direction::Write } else { Direction::Read };
        let name = (self.session.key.local, key);
        let offer = self.router.open_offer(name, direction, (address.into(), length))?;
        let mut read = Vec::new();
        match direction {
            Direction::Write => offer.bytes().copy_from(written),
            Direction::Read => offer.bytes().view().append_to(&mut read),
        }
        Some(read)
    }

    fn find_use_once(&self, key: u32) -> Option<OfferId> {
        self.router.offers.find_use_once(self.session.key.local, key)
    }

    fn revoke(&self, offer: OfferId) {
        self.router.offers.revoke(offer);
    }
}

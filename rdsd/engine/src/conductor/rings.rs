//! The send rings that are registered with an HCA, so that it can send from them.

use std::collections::BTreeMap;
use std::sync::Arc;

use rds_proto::client::RING_BYTES;
use rds_proto::counters::Counter;
use rdsd_base::Registrar;
use rdsd_socket::Socket;
use rdsd_store::SocketId;

/// Each pins a whole ring. Further sockets have their messages copied.
const MAX_RINGS: usize = 64;
/// Regions, offers and links cannot do without their registrations, so a ring must leave them this.
const RESERVE_BYTES: u64 = 64 << 20;
/// A ring is given back once less than this has been sent between two ticks.
const BUSY_BYTES_PER_TICK: u64 = RING_BYTES as u64 / 4;

struct Ring {
    socket: Arc<Socket>,
    /// What the socket had sent at the last tick, if there has been one.
    sent_bytes: Option<u64>,
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.socket.endpoint.lender.deregister();
    }
}

#[derive(Default)]
pub(super) struct RegisteredRings(BTreeMap<SocketId, Ring>);

impl RegisteredRings {
    /// Registers a busy socket's ring, if there is room. If not, the socket asks again later.
    pub fn add(&mut self, socket: Arc<Socket>, registrar: Arc<dyn Registrar>) {
        let lender = &socket.endpoint.lender;
        if (self.0.len() < MAX_RINGS || self.0.contains_key(&socket.id()))
            && lender.key_for(&registrar).is_none()
            && registrar.can_spare(RESERVE_BYTES + RING_BYTES as u64)
            && lender.register(registrar).is_ok()
        {
            self.0.entry(socket.id()).or_insert_with(|| Ring { socket, sent_bytes: None });
        }
    }

    pub fn remove(&mut self, socket: SocketId) {
        self.0.remove(&socket);
    }

    /// Gives back the rings that are no longer busy.
    pub fn tick(&mut self) {
        self.0.retain(|_, ring| {
            let sent_bytes = ring.socket.endpoint.counters.get(Counter::SocketBytesSent);
            ring.sent_bytes
                .replace(sent_bytes)
                .is_none_or(|it| sent_bytes - it >= BUSY_BYTES_PER_TICK)
        });
    }
}

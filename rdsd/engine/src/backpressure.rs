//! Passes changes of congestion on to the sockets and sessions that they concern.

use std::sync::Arc;

use rds_proto::Host;
use rds_proto::client::Board;
use rds_proto::wire::MAP_BYTES;
use rdsd_base::StallSerial;
use rdsd_congestion::{Congestion, Relief};
use rdsd_socket::{SocketTable, Stalls};

use crate::sessions::SessionTable;

/// The congestion board, together with whom it wakes. It may be used under any lock but a leaf.
pub(crate) struct Backpressure {
    pub congestion: Congestion,
    sockets: Arc<SocketTable>,
    sessions: Arc<SessionTable>,
}

impl Backpressure {
    pub fn new(
        congestion: Congestion,
        sockets: Arc<SocketTable>,
        sessions: Arc<SessionTable>,
    ) -> Self {
        Self { congestion, sockets, sessions }
    }

    #[inline]
    pub fn board(&self) -> &Board {
        self.congestion.board()
    }

    /// Takes a peer's map.
    pub fn replace(&self, host: Host, map: &[u8; MAP_BYTES]) {
        self.announce(self.congestion.replace(host, map));
    }

    /// A slot may have changed hands since it was noted. That costs its new owner a needless look.
    fn announce(&self, Relief { sockets, sessions }: Relief) {
        let sockets = sockets.into_iter().filter_map(|slot| self.sockets.in_slot(slot));
        sockets.for_each(|socket| socket.reliefs.announce());
        let sessions = sessions.into_iter().filter_map(|slot| self.sessions.in_slot(slot));
        sessions.for_each(|session| session.send_map());
    }
}

impl Stalls for Backpressure {
    fn stall(&self, host: Host, port: u16) -> StallSerial {
        self.congestion.stall(host, port)
    }

    fn relieve(&self, host: Host, port: u16) {
        self.announce(self.congestion.relieve(host, port));
    }
}

//! Passes changes of congestion on to the sockets and sessions that they concern.

use std::sync::Arc;

use rds_proto::Host;
use rds_proto::client::Board;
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

    /// Makes a change to the board, and wakes those whom it concerns.
    pub fn change(&self, change: impl FnOnce(&Congestion) -> Relief) {
        let Relief { sockets, sessions } = change(&self.congestion);
        // A slot may have changed hands since it was noted. That costs its new owner a needless look.
        let sockets = sockets.into_iter().filter_map(|slot| self.sockets.in_slot(slot));
        sockets.for_each(|socket| socket.endpoint.notifier.wake_worker());
        let sessions = sessions.into_iter().filter_map(|slot| self.sessions.in_slot(slot));
        sessions.for_each(|session| session.send_map());
    }
}

impl Stalls for Backpressure {
    fn stall(&self, host: Host, port: u16) -> StallSerial {
        self.congestion.stall(host, port)
    }

    fn relieve(&self, host: Host, port: u16) {
        self.change(|congestion| congestion.relieve(host, port));
    }
}

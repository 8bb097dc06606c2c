//! Holds back a client that writes to its ring whatever the board says.
//!
//! The library refuses sends to a congested port. A client that went ahead regardless could fill the
//! receiver's overflow budget, which other ports need.

use std::collections::BTreeMap;

use rds_proto::Host;
use rds_proto::client::{Board, RING_BYTES, Verdict};

/// A correct client may have a full ring for a port when that becomes congested, and no more.
const TOLERATED_BYTES: u64 = RING_BYTES as u64 * 5 / 4;
const MAX_DESTINATIONS: usize = 1024;

#[derive(Default)]
pub(crate) struct Overshoot {
    /// For each congested destination: how often its class of ports had been relieved when it was
    /// found congested, and the bytes taken for it since.
    taken: BTreeMap<(Host, u16), (u32, u64)>,
    /// The destination of the run being taken, if it is congested.
    current: Option<(Host, u16)>,
}

impl Overshoot {
    /// Before a run: whether it must wait for its destination to be relieved.
    #[inline]
    pub(crate) fn is_excessive(&mut self, board: &Board, host: Host, port: u16) -> bool {
        self.current = None;
        let Verdict::Congested { reliefs } = board.check(host, port) else { return false };
        if self.taken.len() >= MAX_DESTINATIONS {
            self.taken.clear();
        }
        let (since, bytes) = self.taken.entry((host, port)).or_insert((reliefs, 0));
        if *since != reliefs {
            (*since, *bytes) = (reliefs, 0);
        }
        self.current = Some((host, port));
        *bytes > TOLERATED_BYTES
    }

    /// After the run.
    #[inline]
    pub(crate) fn charge(&mut self, real_bytes: u64) {
        if let Some((_, bytes)) = self.current.take().and_then(|key| self.taken.get_mut(&key)) {
            *bytes += real_bytes;
        }
    }
}

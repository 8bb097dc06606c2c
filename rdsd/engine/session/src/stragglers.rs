//! Messages with a ToS that were given up in the session without one, after a link had them.
//!
//! Such a message may still arrive. Its socket's later ones must follow it through this session,
//! since they could overtake it on the link of their own ToS.

use std::collections::BTreeMap;

use rdsd_store::SocketId;

use crate::message::Message;

/// Or a peer that never acknowledges could make the list grow with every new socket.
const MAX_STRAGGLERS: usize = 1024;

/// The number of the last one, for each socket and ToS.
#[derive(Default)]
pub struct Stragglers(BTreeMap<(SocketId, u8), u64>);

impl Stragglers {
    /// Notes a message that a link has had and that is being given up, if it has a ToS.
    pub fn note(&mut self, message: &Message) {
        if let (Some(owner), tos @ 1..) = (message.envelope.owner, message.envelope.tos)
            && (self.0.len() < MAX_STRAGGLERS || self.has(owner, tos))
        {
            let last = self.0.entry((owner, tos)).or_default();
            *last = message.last().max(*last);
        }
    }

    pub fn has(&self, socket: SocketId, tos: u8) -> bool {
        self.0.contains_key(&(socket, tos))
    }

    /// The peer takes nothing more up to number `acknowledged`.
    #[inline]
    pub fn forget_through(&mut self, acknowledged: u64) {
        if !self.0.is_empty() {
            self.0.retain(|_, last| *last > acknowledged);
        }
    }
}

//! The receiving end of flow control: which local ports the peer has been told to hold back.
//!
//! Nothing is granted in advance. Only when a message finds no room is its port held, so flow
//! control costs nothing while readers keep up.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rds_proto::wire::Extension;
use rdsd_store::SocketId;

use crate::Sockets;

/// Room may come from any reader of the same budget, so it is looked for, at growing intervals.
const FIRST_CHECK_INTERVAL: Duration = Duration::from_millis(1);
const MAX_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// The holds of one link.
#[derive(Default)]
pub struct Holds {
    /// The port of a hold that has yet to be sent.
    due: Option<u16>,
    held: BTreeMap<u16, SocketId>,
    /// When to look for room next, and the interval that leads up to then.
    check: Option<(Instant, Duration)>,
}

impl Holds {
    /// A message for `port`, which `socket` has, found no room.
    pub fn hold(&mut self, port: u16, socket: SocketId) {
        self.due = Some(port);
        self.held.insert(port, socket);
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.held.is_empty()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.check.map(|(at, _)| at)
    }

    /// The frames that are due. If `was_relieved`, some local port has been, so room is likely.
    pub fn poll(
        &mut self,
        sockets: &impl Sockets,
        was_relieved: bool,
        now: Instant,
    ) -> Vec<Extension> {
        if let Some(port) = self.due.take() {
            self.check = Some((now + FIRST_CHECK_INTERVAL, FIRST_CHECK_INTERVAL));
            return vec![Extension::Hold { port }];
        }
        let Some((_, interval)) = self.check.filter(|(at, _)| was_relieved || now >= *at) else {
            return Vec::new();
        };
        let mut frames = Vec::new();
        self.held.retain(|&port, socket| {
            let has_room = sockets.has_room(*socket, true);
            frames.extend(has_room.then_some(Extension::Release { port }));
            !has_room
        });
        let interval = MAX_CHECK_INTERVAL.min(2 * interval);
        self.check = (!self.is_idle()).then(|| (now + interval, interval));
        frames
    }
}

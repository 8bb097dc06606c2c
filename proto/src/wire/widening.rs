//! Between rdsd ends on RDMA: which SENDs may be longer than a kernel's.
//!
//! Wide receives would cost an idle link, or one that carries small messages, too much memory. So a
//! receiver posts them only during a stream of large messages, and tells the sender which they are.
//! Each direction's SENDs are numbered from 0, and SEND number n lands in receive number n.

use std::ops::Range;

use super::{
    Extension, Extensions, FEATURE_WIDE_SENDS, FRAGMENT_BYTES, FRAME_BYTES, Header, WideGrant,
};

/// The size of our wide receives: 64 KiB of payload, and room for the headers among it.
pub const WIDE_BYTES: usize = (64 << 10) + 256;
/// After this many SENDs, the receiver decides whether they carried enough large messages for a
/// grant. One such run is an epoch.
const EPOCH_SENDS: u64 = 64;
/// How many SENDs a grant covers. It must last until the next grant reaches the sender, who may
/// have a whole send queue under way by then.
const GRANT_SENDS: u64 = 4 * EPOCH_SENDS;
/// The least payload that counts as large. That of a packed frame counts as one.
const LARGE_BYTES: u64 = FRAGMENT_BYTES as u64 / 2;

impl WideGrant {
    /// The most bytes that SEND `number` may hold.
    #[inline]
    pub fn room_bytes(self, number: u64) -> usize {
        let covered = number.checked_sub(self.first).is_some_and(|index| index < self.count.into());
        if covered { FRAME_BYTES.max(self.bytes as usize) } else { FRAME_BYTES }
    }

    /// The ack frame that carries it, and acknowledges nothing.
    pub fn header(self) -> Header {
        Header { extensions: Extensions::of([Extension::Wide(self)]), ..Header::default() }
    }
}

/// Watches what one link receives. It decides when to grant the peer wide SENDs, and remembers the
/// last grant that the peer gave us.
#[derive(Debug, Default)]
pub struct Widening {
    peer_understands: bool,
    peers_grant: WideGrant,
    /// The receives that we have promised to make wide.
    promised: Range<u64>,
    received_sends: u64,
    /// The payload of the large messages received in this epoch.
    large_bytes: u64,
}

impl Widening {
    /// Takes the header of each whole frame.
    #[inline]
    pub fn handle_frame(&mut self, header: &Header) {
        if u64::from(header.length) >= LARGE_BYTES {
            self.large_bytes += u64::from(header.length);
        }
        if !header.extensions.is_empty() {
            match header.extensions.iter().next() {
                Some(Extension::Hello(hello)) => {
                    self.peer_understands = hello.features & FEATURE_WIDE_SENDS != 0;
                }
                Some(Extension::Wide(grant)) => self.peers_grant = grant,
                _ => {}
            }
        }
    }

    /// Counts a SEND whose frames have all been handled, and says whether it is time for a grant.
    #[inline]
    pub fn handle_send(&mut self) -> bool {
        self.received_sends += 1;
        self.received_sends.is_multiple_of(EPOCH_SENDS)
            && std::mem::take(&mut self.large_bytes) >= EPOCH_SENDS * LARGE_BYTES
            && self.peer_understands
    }

    /// Promises wide receives from number `next` on, which is the first that has yet to be posted.
    pub fn grant(&mut self, next: u64) -> WideGrant {
        let end = next + GRANT_SENDS;
        // A grant replaces the last, so it repeats what is left of that.
        let start = if self.promised.end >= next { self.promised.start } else { next };
        self.promised = start..end;
        let first = start.max(self.received_sends);
        let count = u16::try_from(end - first).unwrap_or(u16::MAX);
        WideGrant { first, count, bytes: WIDE_BYTES as u32 }
    }

    /// Whether receive number `next`, the first that has yet to be posted, must be wide.
    #[inline]
    pub fn is_promised(&self, next: u64) -> bool {
        self.promised.contains(&next)
    }

    /// What the peer has promised us.
    #[inline]
    pub fn peers_grant(&self) -> WideGrant {
        self.peers_grant
    }
}

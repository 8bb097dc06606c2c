//! The board: which ports are congested, written by the daemon for all clients to read.
//!
//! Clients map it read-only, where only relaxed loads are sound, so readers order by fences.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, fence};

use crate::Host;
use crate::wire::MAP_BYTES;

/// The first word of a board: "rdsdbrd" and the layout's version.
pub const BOARD_MAGIC: u64 = u64::from_le_bytes(*b"rdsdbrd\x01");
/// How many addresses can have a congested port at one time.
pub const BOARD_HOSTS: usize = 16384;
/// Ports are awaited by class, as in Linux's congestion monitor.
pub const PORT_CLASSES: usize = 64;

/// The class of a port.
#[inline]
pub fn port_class(port: u16) -> usize {
    usize::from(port) % PORT_CLASSES
}

/// The whole of the board's memfd. Its pages exist only once touched.
#[repr(C, align(4096))]
pub struct Board {
    /// [`BOARD_MAGIC`].
    pub magic: AtomicU64,
    /// Congested ports in all, so that 0 saves any look-up.
    pub congested_ports: AtomicU32,
    /// No entry of `hosts` from this index on has ever been used.
    pub hosts_used: AtomicU32,
    /// For each class, how often one of its ports was relieved. It grows after the bit clears.
    pub reliefs: [AtomicU32; PORT_CLASSES],
    /// For each port, on how many hosts it is congested.
    pub hosts_by_port: [AtomicU16; 1 << 16],
    /// The owner of each map, in the form of [`Host::to_words`].
    pub hosts: [[AtomicU64; 3]; BOARD_HOSTS],
    /// Port `p` is bit `p % 64` of word `p / 64`.
    pub maps: [[AtomicU64; MAP_BYTES / 8]; BOARD_HOSTS],
}

/// What the board says of a destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Send.
    Clear,
    /// Do not send.
    Congested {
        /// The count to pass to [`Interest::register`](super::Interest::register).
        reliefs: u32,
    },
}

impl Board {
    /// Looks up a destination.
    #[inline]
    pub fn check(&self, host: Host, port: u16) -> Verdict {
        if self.congested_ports.load(Relaxed) == 0
            || self.hosts_by_port[usize::from(port)].load(Relaxed) == 0
        {
            return Verdict::Clear;
        }
        self.search(host.to_words(), port)
    }

    fn search(&self, wanted: [u64; 3], port: u16) -> Verdict {
        // The count is read before the bit: a relief that the bit misses then shows in the count.
        let reliefs = self.reliefs[port_class(port)].load(Relaxed);
        fence(Acquire);
        let used = self.hosts_used.load(Relaxed) as usize;
        let congested = self.hosts.iter().zip(&self.maps).take(used).any(|(owner, map)| {
            owner.each_ref().map(|word| word.load(Relaxed)) == wanted
                && map[usize::from(port / 64)].load(Relaxed) & 1 << (port % 64) != 0
        });
        if congested { Verdict::Congested { reliefs } } else { Verdict::Clear }
    }
}

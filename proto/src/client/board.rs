//! The board: which ports are congested, written by the daemon for all clients to read.
//!
//! Clients map it read-only. Only relaxed loads are sound on such memory, so readers use a fence
//! where they need an order.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::atomic::{AtomicU16, AtomicU32, AtomicU64, fence};
use super::length;
use crate::Host;
use crate::wire::MAP_BYTES;

/// The first word of a board: "rdsdbrd" and the layout's version.
pub const BOARD_MAGIC: u64 = u64::from_le_bytes(*b"rdsdbrd\x01");
/// How many addresses can have a congested port at one time.
pub const BOARD_HOSTS: usize = length(16384, 1);
/// A sender waits for a class of ports, not for one port, as in Linux's congestion monitor.
pub const PORT_CLASSES: usize = length(64, 2);

/// The class of a port.
#[inline]
pub fn port_class(port: u16) -> usize {
    usize::from(port) % PORT_CLASSES
}

/// The congested ports of one host. Port `p` is bit `p % 64` of word `p / 64`.
pub type PortMap = [AtomicU64; length(MAP_BYTES / 8, 1)];

/// The start of a board, with as many of its maps as a client has mapped.
pub type BoardPrefix = Board<[PortMap]>;

/// The whole of the board's memfd. Its pages exist only once touched.
#[repr(C)]
#[cfg_attr(not(loom), repr(align(4096)))]
#[cfg_attr(loom, derive(Default))]
pub struct Board<Maps: ?Sized = [PortMap; BOARD_HOSTS]> {
    /// [`BOARD_MAGIC`].
    pub magic: AtomicU64,
    /// How many ports are congested in all. While it is 0, a sender need look no further.
    pub congested_ports: AtomicU32,
    /// No entry of `hosts` from this index on has ever been used.
    pub hosts_used: AtomicU32,
    /// For each class, how often one of its ports was relieved. It grows after the bit clears.
    pub reliefs: [AtomicU32; PORT_CLASSES],
    /// For each port, on how many hosts it is congested.
    pub hosts_by_port: [AtomicU16; length(1 << 16, 2)],
    /// The owner of each map, in the form of [`Host::to_words`].
    pub hosts: [[AtomicU64; 3]; BOARD_HOSTS],
    /// A [`PortMap`] for each of those.
    pub maps: Maps,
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

impl<Maps: ?Sized + AsRef<[PortMap]>> Board<Maps> {
    /// Whether it has every map that is in use. If not, [`Board::check`] can miss a congested port.
    #[inline]
    pub fn is_whole(&self) -> bool {
        self.hosts_used.load(Relaxed) as usize <= self.maps.as_ref().len()
    }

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
        // The count is read before the bit. If the port is relieved just after we see its bit, the
        // count that we return is then out of date, and the daemon ends our wait at once.
        let reliefs = self.reliefs[port_class(port)].load(Relaxed);
        fence(Acquire);
        let used = self.hosts_used.load(Relaxed) as usize;
        let congested = self.hosts.iter().zip(self.maps.as_ref()).take(used).any(|(owner, map)| {
            owner.each_ref().map(|word| word.load(Relaxed)) == wanted
                && map[usize::from(port / 64)].load(Relaxed) & 1 << (port % 64) != 0
        });
        if congested { Verdict::Congested { reliefs } } else { Verdict::Clear }
    }
}

impl Board {
    /// Daemon: gives the map at `index`, which must have no congested port, to `host`.
    pub fn assign(&self, index: usize, host: Host) {
        let words = self.hosts[index].iter().zip(host.to_words());
        words.for_each(|(word, value)| word.store(value, Release));
        self.hosts_used.fetch_max(index as u32 + 1, Release);
    }

    /// Daemon: marks a port congested in the map at `index`, and returns false if it already was.
    /// `between` runs after the bit is set and before the counts follow, for tests of a crash.
    pub fn mark(&self, index: usize, port: u16, between: impl FnOnce()) -> bool {
        let bit = 1 << (port % 64);
        let is_new = self.maps[index][usize::from(port / 64)].fetch_or(bit, Release) & bit == 0;
        if is_new {
            between();
            self.hosts_by_port[usize::from(port)].fetch_add(1, Release);
            self.congested_ports.fetch_add(1, Release);
        }
        is_new
    }

    /// Daemon: undoes [`Board::mark`] and counts the relief. Returns false if the port was clear.
    pub fn clear(&self, index: usize, port: u16, between: impl FnOnce()) -> bool {
        let bit = 1 << (port % 64);
        let was_set = self.maps[index][usize::from(port / 64)].fetch_and(!bit, Release) & bit != 0;
        if was_set {
            between();
            self.hosts_by_port[usize::from(port)].fetch_sub(1, Release);
            self.congested_ports.fetch_sub(1, Release);
            self.reliefs[port_class(port)].fetch_add(1, Release);
        }
        was_set
    }
}

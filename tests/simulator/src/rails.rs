//! A host's two interfaces, and what its daemon's settings make of them.

use std::collections::BTreeSet;

use rds_proto::wire::{PathAddress, path_flag};
use rds_proto::{Host, Transport};
use rdsd_engine::{Addresses, Outlet};
use rdsd_fakes::host;

/// The last byte of an address on the second rail is this much above that of the host's first.
const SECOND_RAIL_OFFSET: u8 = 100;
/// This prefix tells the two rails apart.
const PREFIX_BITS: u8 = 25;

/// What a daemon's `paths` names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PathsSetting {
    /// Nothing.
    #[default]
    Off,
    /// The first rail, and then the second.
    InOrder,
    /// The second rail, and then the first.
    Reversed,
    /// Both in one item.
    Equal,
}

/// The settings that give a daemon's sessions other ways.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Multipath {
    /// Its `paths`.
    pub paths: PathsSetting,
    /// Its `tcp_fallback`.
    pub tcp_fallback: bool,
}

/// The rail that an address is on: 0 for all that programs bind, and 1 for the other.
pub fn rail_of(address: Host) -> usize {
    (address >= host(128)).into()
}

/// The address on the second rail of the host whose first is `first`.
pub fn second_rail_host(first: Host) -> Host {
    host(first.to_words()[1].to_ne_bytes()[7] + SECOND_RAIL_OFFSET)
}

impl Multipath {
    pub(crate) fn is_on(self) -> bool {
        self != Self::default()
    }

    /// What the daemon's runtime would tell the engine. `first` is the host's first address, and
    /// `on_host` all of those on the first rail.
    pub(crate) fn addresses(
        self,
        (first, mut on_host): (Host, BTreeSet<Host>),
        (transport, has_device): (Transport, bool),
        carriers: [bool; 2],
    ) -> Addresses {
        let second = second_rail_host(first);
        on_host.extend((self.paths != PathsSetting::Off).then_some(second));
        let is_rdma = transport == Transport::Rdma;
        let served = on_host.iter().filter(|_| has_device || is_rdma && self.is_on());
        let networked = served.map(|&host| (host, (transport, None))).collect();
        let mut addresses = Addresses { networked, on_host, ..Addresses::default() };
        let preferences = match self.paths {
            PathsSetting::Off => None,
            PathsSetting::InOrder => Some([1, 2]),
            PathsSetting::Reversed => Some([2, 1]),
            PathsSetting::Equal => Some([1, 1]),
        };
        for &host in addresses.networked.keys().filter(|_| self.is_on()) {
            let rail = rail_of(host);
            let flags = [
                (path_flag::RDMA, is_rdma),
                (path_flag::TCP, !is_rdma || self.tcp_fallback),
                (path_flag::NO_HCA, !has_device),
                (path_flag::DOWN, !carriers[rail]),
            ];
            let flags = flags.into_iter().filter(|(_, is_set)| *is_set).map(|(flag, _)| flag).sum();
            let preference = preferences.map_or(0, |it| it[rail]);
            let address = PathAddress { host, prefix_bits: PREFIX_BITS, preference, flags };
            let listed_as = preferences.map(|_| [first, second][rail]);
            addresses.outlets.insert(host, Outlet { address, interface: rail as u32, listed_as });
            addresses.paths.extend(listed_as.filter(|&it| it == host));
        }
        addresses
    }
}

//! What `paths` and `tcp_fallback` make of the host's addresses.

use std::collections::{BTreeMap, BTreeSet};

use rds_proto::Host;
use rds_proto::wire::{PathAddress, path_flag};
use rdsd_engine::{Addresses, Outlet};

use crate::netlink::{Configured, Kernel};
use crate::settings::Selector;

/// The addresses that one item of `paths` names.
pub(super) struct Item {
    pub selector: Selector,
    pub hosts: Vec<Host>,
}

/// Fills in the outlets and the paths of `addresses`. `flags` says what each outlet can carry.
pub(super) fn describe(
    addresses: &mut Addresses,
    flags: BTreeMap<Host, u8>,
    (items, configured): (&[Item], &[Configured]),
    kernel: &mut Kernel,
) {
    let by_host: BTreeMap<_, _> = configured.iter().map(|it| (it.host, it)).collect();
    // Every address in 127/8 is the host's, though only one is configured.
    let loopback = configured.iter().find(|it| it.host.is_ipv4() && it.host.ip().is_loopback());
    let mut carriers = BTreeMap::new();
    for (host, flags) in flags {
        let Some(&Configured { interface, prefix_bits, .. }) =
            by_host.get(&host).copied().or(loopback)
        else {
            continue;
        };
        let is_up = *carriers.entry(interface).or_insert_with(|| kernel.has_carrier(interface));
        let flags = if is_up { flags } else { flags | path_flag::DOWN };
        let address = PathAddress { host, prefix_bits, preference: 0, flags };
        addresses.outlets.insert(host, Outlet { address, interface, listed_as: None });
    }
    for (Item { selector, hosts }, preference) in items.iter().zip(1..=u8::MAX) {
        let mut firsts = BTreeMap::new();
        for &host in hosts {
            let outlet = addresses.outlets.get_mut(&host).filter(|it| it.listed_as.is_none());
            let Some(outlet) = outlet else { continue };
            let first = match selector {
                Selector::Address(_) => host,
                _ => *firsts.entry((outlet.interface, outlet.address.subnet())).or_insert(host),
            };
            (outlet.listed_as, outlet.address.preference) = (Some(first), preference);
            addresses.paths.extend((first == host).then_some(host));
        }
    }
}

/// Whether each outlet's interface has a carrier, as `addresses` have it.
pub(super) fn carriers(addresses: &Addresses) -> BTreeSet<(u32, bool)> {
    addresses.outlets.values().map(|it| (it.interface, !it.address.has(path_flag::DOWN))).collect()
}

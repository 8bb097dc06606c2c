//! Which addresses this daemon serves, and by which transport.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv6Addr;

use rds_proto::client::Refusal;
use rds_proto::wire::{MAX_PATH_ADDRESSES, PathAddress, path_flag};
use rds_proto::{Host, Transport};

/// An address at which a path can start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outlet {
    /// As it is listed for peers, unless it is drained.
    pub address: PathAddress,
    /// The index of its interface.
    pub interface: u32,
    /// If `paths` names it: the address that stands for it there. That is itself, or an earlier one
    /// of the same item, interface and subnet.
    pub listed_as: Option<Host>,
}

/// The host's addresses at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Addresses {
    /// Those that have a transport to other hosts, each with the name of its HCA if it has one.
    pub networked: BTreeMap<Host, (Transport, Option<String>)>,
    /// Those on the host's interfaces, whether they are served or not.
    pub on_host: BTreeSet<Host>,
    /// Whether TCP was asked for on a part of 127/8. The rest of 127/8 then belongs to peers.
    pub loopback_is_split: bool,
    /// Those that take calls for paths. There are none while `paths` and `tcp_fallback` are off.
    pub outlets: BTreeMap<Host, Outlet>,
    /// Those of them that `paths` names and that stand for themselves, best first.
    pub paths: Vec<Host>,
}

impl Addresses {
    /// The transport of an address that this daemon serves.
    pub fn transport(&self, host: Host) -> Option<Transport> {
        let ip = host.ip();
        let is_local = ip == Ipv6Addr::LOCALHOST || ip.is_loopback() && !self.loopback_is_split;
        let networked = self.networked.get(&host).map(|(transport, _)| *transport);
        networked.or(is_local.then_some(Transport::Local))
    }

    /// Whether sessions may have more than their one direct link.
    pub(crate) fn has_paths(&self) -> bool {
        !self.outlets.is_empty()
    }

    /// Whether a link over `transport` may start at `host`.
    pub(crate) fn carries(&self, host: Host, transport: Transport) -> bool {
        let flag = if transport == Transport::Rdma { path_flag::RDMA } else { path_flag::TCP };
        self.transport(host) == Some(transport)
            || self.outlets.get(&host).is_some_and(|outlet| outlet.address.has(flag))
    }

    /// Whether `host` has RDMA, and may use TCP instead.
    pub(crate) fn falls_back(&self, host: Host) -> bool {
        self.transport(host) == Some(Transport::Rdma) && self.carries(host, Transport::Tcp)
    }

    /// The addresses to list for the peer of a session at `home`.
    pub(crate) fn path_list(&self, home: Host, drained: &BTreeSet<Host>) -> Vec<PathAddress> {
        let is_served = self.networked.contains_key(&home);
        let own =
            self.outlets.get(&home).filter(|it| is_served && it.address.can_stand_beside(home));
        let Some(own) = own else { return Vec::new() };
        let named = || {
            let named = self.paths.iter().filter_map(|host| self.outlets.get(host));
            named.filter(|it| it.address.can_stand_beside(home))
        };
        let is_same_family = |it: &Outlet| it.address.host.is_ipv4() == home.is_ipv4();
        // One family is enough for each interface.
        let is_needed = |it: &&Outlet| {
            let mut neighbours =
                named().chain([own]).filter(|other| other.interface == it.interface);
            Some(it.address.host) != own.listed_as
                && (is_same_family(it) || !neighbours.any(is_same_family))
        };
        let listed = [own].into_iter().chain(named().filter(is_needed)).take(MAX_PATH_ADDRESSES);
        let with_drain = |&Outlet { address, .. }| match drained.contains(&address.host) {
            true => PathAddress { flags: address.flags | path_flag::DRAINED, ..address },
            false => address,
        };
        listed.map(with_drain).collect()
    }

    /// Whether `host` is this host's just now, even if it has no transport.
    pub fn is_here(&self, host: Host) -> bool {
        self.transport(host).is_some() || self.on_host.contains(&host)
    }

    /// The transport that a socket gets by binding `host`, having perhaps asked for one.
    pub fn bindable(&self, host: Host, wanted: Option<Transport>) -> Result<Transport, Refusal> {
        match self.transport(host) {
            // Delivery within the host behaves as any transport would.
            Some(Transport::Local) => Ok(Transport::Local),
            Some(transport) if wanted.is_none_or(|wanted| wanted == transport) => Ok(transport),
            Some(_) => Err(Refusal::OtherTransport),
            None if self.on_host.contains(&host) && !host.ip().is_loopback() => {
                Err(Refusal::NoTransport)
            }
            None => Err(Refusal::NotLocal),
        }
    }
}

#[cfg(test)]
mod tests {
    use rdsd_fakes::host;

    use super::*;

    #[test]
    fn a_bind_gets_the_transport_of_its_address_or_the_reason_why_not() {
        let loopback = Host::from(std::net::IpAddr::from([127, 0, 0, 9]));
        let mut addresses = Addresses {
            networked: [(host(1), (Transport::Tcp, None))].into(),
            on_host: [host(1), host(2)].into(),
            ..Addresses::default()
        };
        let rdma = Some(Transport::Rdma);
        assert_eq!(addresses.bindable(host(1), None), Ok(Transport::Tcp));
        assert_eq!(addresses.bindable(host(1), rdma), Err(Refusal::OtherTransport));
        assert_eq!(addresses.bindable(host(2), None), Err(Refusal::NoTransport));
        assert_eq!(addresses.bindable(host(3), None), Err(Refusal::NotLocal));
        assert_eq!(addresses.bindable(loopback, rdma), Ok(Transport::Local));
        addresses.loopback_is_split = true;
        assert_eq!(addresses.bindable(loopback, None), Err(Refusal::NotLocal));
    }
}

//! Which addresses this daemon serves, and by which transport.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use rds_proto::client::Refusal;
use rds_proto::{Host, Transport};

use crate::settings::Selector;

/// A loopback network up to this size stands for all its addresses, since all are this host's.
const MIN_EXPANDED_PREFIX: u8 = 24;

/// An address of one of this host's interfaces.
#[derive(Clone, Debug)]
pub struct Configured {
    /// The interface's name.
    pub interface: String,
    /// The address, or none for the entry that only names the interface.
    pub host: Option<Host>,
}

/// Reads the host's interfaces.
pub fn scan() -> nix::Result<Vec<Configured>> {
    let entries = nix::ifaddrs::getifaddrs()?.map(|entry| {
        let host = entry.address.and_then(|address| {
            let v4 = address.as_sockaddr_in().map(|v4| Host::new(v4.ip().into(), 0));
            v4.or(address.as_sockaddr_in6().map(|v6| Host::new(v6.ip().into(), v6.scope_id())))
        });
        Configured { interface: entry.interface_name, host }
    });
    Ok(entries.collect())
}

fn is_loopback_v4(ip: IpAddr) -> bool {
    ip.is_ipv4() && ip.is_loopback()
}

/// The addresses that `selector` names, or why it names nothing that exists.
pub fn select(selector: &Selector, configured: &[Configured]) -> Result<Vec<Host>, String> {
    let matching = |wanted: &dyn Fn(&Configured, Host) -> bool| -> Vec<Host> {
        let hosts = configured.iter().filter_map(|c| c.host.filter(|&host| wanted(c, host)));
        hosts.collect()
    };
    match selector {
        Selector::Address(ip) if is_loopback_v4(*ip) => Ok(vec![Host::from(*ip)]),
        Selector::Address(ip) => Some(matching(&|_, host| host.ip() == *ip))
            .filter(|hosts| !hosts.is_empty())
            .ok_or_else(|| format!("TCP address {ip} is not on any interface of this host")),
        Selector::Network(net @ IpNet::V4(_))
            if is_loopback_v4(net.network()) && net.prefix_len() >= MIN_EXPANDED_PREFIX =>
        {
            Ok(net.hosts().map(Host::from).collect())
        }
        Selector::Network(net) => Ok(matching(&|_, host| net.contains(&host.ip()))),
        Selector::Interface(name) if configured.iter().any(|c| c.interface == *name) => {
            Ok(matching(&|c, _| c.interface == *name))
        }
        Selector::Interface(name) => Err(format!("there is no interface {name:?} to serve by TCP")),
    }
}

/// The addresses at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Addresses {
    /// Those with a transport to other hosts, and the HCA of each that has one.
    pub networked: BTreeMap<Host, (Transport, Option<String>)>,
    /// Those on the host's interfaces, served or not.
    pub on_host: BTreeSet<Host>,
    /// Whether TCP was asked for on part of 127/8, which makes the rest of it peers.
    pub loopback_is_split: bool,
}

impl Addresses {
    /// Whether asking for TCP on `hosts` splits 127/8.
    pub fn splits_loopback(hosts: &[Host]) -> bool {
        hosts.iter().any(|host| is_loopback_v4(host.ip()))
    }

    /// The transport of an address that this daemon serves.
    pub fn transport(&self, host: Host) -> Option<Transport> {
        let ip = host.ip();
        let is_local = ip == Ipv6Addr::LOCALHOST || is_loopback_v4(ip) && !self.loopback_is_split;
        let networked = self.networked.get(&host).map(|(transport, _)| *transport);
        networked.or(is_local.then_some(Transport::Local))
    }

    /// The transport that a socket gets by binding `host`, having perhaps asked for one.
    pub fn bindable(&self, host: Host, wanted: Option<Transport>) -> Result<Transport, Refusal> {
        match self.transport(host) {
            // Direct delivery behaves as any transport would.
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

//! The host's interfaces, and which of their addresses a setting names.

use std::net::IpAddr;

use ipnet::IpNet;
use rds_proto::Host;

use crate::settings::Selector;

/// A loopback network up to this size stands for every address in it, since all are this host's.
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

/// Whether `ip` is in 127/8.
pub fn is_loopback_v4(ip: IpAddr) -> bool {
    ip.is_ipv4() && ip.is_loopback()
}

/// Something that a selector names and the host lacks.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Missing {
    #[error("TCP address {0} is not on any interface of this host")]
    Address(IpAddr),
    #[error("there is no interface {0:?} to serve by TCP")]
    Interface(String),
}

/// The addresses that `selector` names, or why it names nothing that exists.
pub fn select(selector: &Selector, configured: &[Configured]) -> Result<Vec<Host>, Missing> {
    let matching = |wanted: &dyn Fn(&Configured, Host) -> bool| -> Vec<Host> {
        let hosts = configured.iter().filter_map(|c| c.host.filter(|&host| wanted(c, host)));
        hosts.collect()
    };
    match selector {
        Selector::Address(ip) if is_loopback_v4(*ip) => Ok(vec![Host::from(*ip)]),
        Selector::Address(ip) => Some(matching(&|_, host| host.ip() == *ip))
            .filter(|hosts| !hosts.is_empty())
            .ok_or(Missing::Address(*ip)),
        Selector::Network(net @ IpNet::V4(_))
            if is_loopback_v4(net.network()) && net.prefix_len() >= MIN_EXPANDED_PREFIX =>
        {
            Ok(net.hosts().map(Host::from).collect())
        }
        Selector::Network(net) => Ok(matching(&|_, host| net.contains(&host.ip()))),
        Selector::Interface(name) if configured.iter().any(|c| c.interface == *name) => {
            Ok(matching(&|c, _| c.interface == *name))
        }
        Selector::Interface(name) => Err(Missing::Interface(name.clone())),
    }
}

//! The host's interfaces, and which of their addresses a setting names.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use rds_proto::Host;

use crate::netlink::{Configured, Kernel, Listing};
use crate::settings::Selector;

/// A loopback network up to this size stands for every address in it, since all are this host's.
const MIN_EXPANDED_PREFIX: u8 = 24;
/// A list that is torn this often is taken together with the last one.
const SCAN_ATTEMPTS: usize = 4;

/// Reads the host's addresses. `known` are those of the last scan.
pub fn scan(kernel: &mut Kernel, known: &[Configured]) -> io::Result<Vec<Configured>> {
    let mut seen = Vec::new();
    for _ in 0..SCAN_ATTEMPTS {
        let Listing { addresses, is_torn } = kernel.list_addresses()?;
        if !is_torn {
            return Ok(addresses);
        }
        seen = addresses;
    }
    // An address that was only skipped must not lose its links. The change brings another scan.
    let hosts: BTreeSet<Host> = seen.iter().map(|it| it.host).collect();
    seen.extend(known.iter().filter(|it| !hosts.contains(&it.host)).cloned());
    Ok(seen)
}

/// Whether `ip` is in 127/8.
pub fn is_loopback_v4(ip: IpAddr) -> bool {
    ip.is_ipv4() && ip.is_loopback()
}

/// The setting that a selector belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Tcp,
    Paths,
}

impl Purpose {
    fn of_address(self) -> &'static str {
        if self == Self::Tcp { "TCP" } else { "path" }
    }

    fn of_interface(self) -> &'static str {
        if self == Self::Tcp { "to serve by TCP" } else { "for paths" }
    }
}

/// Something that a selector names and the host lacks for now. `rdsctl doctor` knows the words after
/// the semicolon.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Missing {
    #[error("{} address {} is not on any interface of this host; it is served when it comes", .1.of_address(), .0)]
    Address(IpAddr, Purpose),
    #[error("{} address {} is tentative or a duplicate; it is served when it comes into use", .1.of_address(), .0)]
    Tentative(IpAddr, Purpose),
    #[error("there is no interface {:?} {}; it is served when it comes", .0, .1.of_interface())]
    Interface(String, Purpose),
}

/// The usable addresses that `selector` names, or why it names nothing that exists.
pub fn select(
    (selector, purpose): (&Selector, Purpose),
    configured: &[Configured],
    kernel: &Kernel,
) -> Result<Vec<Host>, Missing> {
    let matching = |wanted: &dyn Fn(&Configured) -> bool| -> Vec<Host> {
        configured.iter().filter(|it| !it.is_tentative && wanted(it)).map(|it| it.host).collect()
    };
    match selector {
        Selector::Address(ip) if is_loopback_v4(*ip) => Ok(vec![Host::from(*ip)]),
        Selector::Address(ip) => match matching(&|it| it.host.ip() == *ip) {
            hosts if !hosts.is_empty() => Ok(hosts),
            _ if configured.iter().any(|it| it.host.ip() == *ip) => {
                Err(Missing::Tentative(*ip, purpose))
            }
            _ => Err(Missing::Address(*ip, purpose)),
        },
        Selector::Network(net @ IpNet::V4(_))
            if is_loopback_v4(net.network()) && net.prefix_len() >= MIN_EXPANDED_PREFIX =>
        {
            Ok(net.hosts().map(Host::from).collect())
        }
        Selector::Network(net) => Ok(matching(&|it| net.contains(&it.host.ip()))),
        Selector::Interface(name) => {
            let index = kernel.interface_index(name);
            Some(matching(&|it| Some(it.interface) == index || it.label.as_ref() == Some(name)))
                .filter(|hosts| index.is_some() || !hosts.is_empty())
                .ok_or_else(|| Missing::Interface(name.clone(), purpose))
        }
    }
}

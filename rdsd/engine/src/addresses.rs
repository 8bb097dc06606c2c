//! Which addresses this daemon serves, and by which transport.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv6Addr;

use rds_proto::client::Refusal;
use rds_proto::{Host, Transport};

/// The host's addresses at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Addresses {
    /// Those that have a transport to other hosts, each with the name of its HCA if it has one.
    pub networked: BTreeMap<Host, (Transport, Option<String>)>,
    /// Those on the host's interfaces, whether they are served or not.
    pub on_host: BTreeSet<Host>,
    /// Whether TCP was asked for on a part of 127/8. The rest of 127/8 then belongs to peers.
    pub loopback_is_split: bool,
}

impl Addresses {
    /// The transport of an address that this daemon serves.
    pub fn transport(&self, host: Host) -> Option<Transport> {
        let ip = host.ip();
        let is_local = ip == Ipv6Addr::LOCALHOST || ip.is_loopback() && !self.loopback_is_split;
        let networked = self.networked.get(&host).map(|(transport, _)| *transport);
        networked.or(is_local.then_some(Transport::Local))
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
            loopback_is_split: false,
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

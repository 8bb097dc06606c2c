//! Addresses and the transports that serve them.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};

use serde::{Deserialize, Serialize};

/// An IP address, with the interface that a link-local one needs.
///
/// Hosts of one family compare numerically, which decides who dials on TCP.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Host {
    /// IPv6, or IPv4 in its mapped form.
    octets: [u8; 16],
    scope: u32,
}

impl Host {
    /// Makes a host. `scope` is an interface index, kept only for an IPv6 link-local address.
    #[inline]
    pub fn new(ip: IpAddr, scope: u32) -> Self {
        let ip = match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Self { octets: ip.octets(), scope: if ip.is_unicast_link_local() { scope } else { 0 } }
    }

    /// The address, as IPv4 where it is one.
    #[inline]
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.octets).to_canonical()
    }

    /// The interface index of a link-local address, otherwise 0.
    pub fn scope(self) -> u32 {
        self.scope
    }

    /// Whether this is an IPv6 link-local address.
    #[inline]
    pub fn is_link_local(self) -> bool {
        Ipv6Addr::from(self.octets).is_unicast_link_local()
    }

    /// Whether the address names exactly one host, as RDS requires.
    pub fn is_unicast(self) -> bool {
        let ip = self.ip();
        let broadcast = matches!(ip, IpAddr::V4(ip) if ip.is_broadcast());
        let lacks_scope = self.is_link_local() && self.scope == 0;
        !(ip.is_unspecified() || ip.is_multicast() || broadcast || lacks_scope)
    }

    /// This host with a port.
    #[inline]
    pub fn with_port(self, port: u16) -> SocketAddr {
        match self.ip() {
            IpAddr::V4(ip) => SocketAddr::new(ip.into(), port),
            IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, self.scope).into(),
        }
    }

    /// The form kept in shared memory: the address's bytes, then the scope.
    #[inline]
    pub fn to_words(self) -> [u64; 3] {
        let [first, second]: [u64; 2] = zerocopy::transmute!(self.octets);
        [first, second, self.scope.into()]
    }

    /// The inverse of [`Host::to_words`]. Any words give some host.
    #[inline]
    pub fn from_words([first, second, scope]: [u64; 3]) -> Self {
        let octets: [u8; 16] = zerocopy::transmute!([first, second]);
        Self::new(IpAddr::V6(octets.into()), scope as u32)
    }
}

impl From<IpAddr> for Host {
    fn from(ip: IpAddr) -> Self {
        Self::new(ip, 0)
    }
}

impl From<SocketAddr> for Host {
    #[inline]
    fn from(address: SocketAddr) -> Self {
        match address {
            SocketAddr::V4(address) => Self::new((*address.ip()).into(), 0),
            SocketAddr::V6(address) => Self::new((*address.ip()).into(), address.scope_id()),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.scope {
            0 => write!(f, "{}", self.ip()),
            scope => write!(f, "{}%{scope}", self.ip()),
        }
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// How messages leave an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// An RC queue pair.
    Rdma = 1,
    /// A TCP stream.
    Tcp = 2,
    /// Direct delivery between addresses that one daemon serves.
    Local = 3,
}

impl Transport {
    /// The inverse of `transport as u8`.
    #[inline]
    pub fn from_code(code: u8) -> Option<Self> {
        [Self::Rdma, Self::Tcp, Self::Local].into_iter().find(|known| *known as u8 == code)
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Rdma => "rdma",
            Self::Tcp => "tcp",
            Self::Local => "local",
        })
    }
}

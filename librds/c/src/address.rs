//! `struct sockaddr` in and out, with the kernel's checks.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use libc::{AF_INET, AF_INET6, EAFNOSUPPORT, EDESTADDRREQ, EINVAL, EPROTOTYPE, c_int};
use rds_proto::Host;
use rds_proto::client::Destination;

use crate::errno::{Errno, Result};

/// `sizeof (struct sockaddr_in)`.
pub const V4_BYTES: usize = 16;
/// `sizeof (struct sockaddr_in6)`.
pub const V6_BYTES: usize = 28;
/// `sizeof (struct sockaddr_storage)`.
pub const MAX_BYTES: usize = 128;

fn family(bytes: &[u8]) -> Result<c_int> {
    Ok(u16::from_ne_bytes(*bytes.first_chunk().ok_or(Errno(EINVAL))?).into())
}

#[inline(always)]
fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    *bytes[offset..].first_chunk().expect("the length was checked")
}

#[inline(always)]
fn read(family: c_int, bytes: &[u8]) -> Result<(Host, u16)> {
    let host = match family {
        AF_INET if bytes.len() >= V4_BYTES => IpAddr::from(field::<4>(bytes, 4)).into(),
        AF_INET6 if bytes.len() >= V6_BYTES => {
            Host::new(field::<16>(bytes, 8).into(), u32::from_ne_bytes(field(bytes, 24)))
        }
        _ => return Err(Errno(EINVAL)),
    };
    Ok((host, u16::from_be_bytes(field(bytes, 2))))
}

/// Any address of either family.
#[inline]
pub fn any(bytes: &[u8]) -> Result<(Host, u16)> {
    read(family(bytes)?, bytes)
}

/// The same, in a ring's form.
#[inline(always)]
pub fn destination(bytes: &[u8]) -> Option<Destination> {
    // Each family has a call of its own, so that neither goes through memory.
    match family(bytes).ok()? {
        AF_INET => Some(read(AF_INET, bytes).ok()?.into()),
        AF_INET6 => Some(read(AF_INET6, bytes).ok()?.into()),
        _ => None,
    }
}

/// An address to bind.
pub fn unicast(bytes: &[u8]) -> Result<(Host, u16)> {
    let (host, port) = any(bytes)?;
    if host.is_unicast() { Ok((host, port)) } else { Err(Errno(EINVAL)) }
}

/// An address to connect to, where each fault has an errno of its own.
pub fn peer(bytes: &[u8]) -> Result<(Host, u16)> {
    let family = family(bytes)?;
    if family != AF_INET && family != AF_INET6 {
        return Err(Errno(EAFNOSUPPORT));
    }
    let (host, port) = read(family, bytes)?;
    match family {
        _ if host.is_unicast() => Ok((host, port)),
        AF_INET if host.ip().is_unspecified() => Err(Errno(EDESTADDRREQ)),
        AF_INET6 if !host.is_link_local() => Err(Errno(EPROTOTYPE)),
        _ => Err(Errno(EINVAL)),
    }
}

/// The argument of `RDS_CANCEL_SENT_TO`, whose family need not be filled in.
pub fn cancelled(bytes: &[u8]) -> Result<(Host, u16)> {
    let is_v4 = bytes.len() < V6_BYTES || family(bytes)? == AF_INET;
    read(if is_v4 { AF_INET } else { AF_INET6 }, bytes)
}

/// A `struct sockaddr_in` or `struct sockaddr_in6`.
pub struct Name {
    bytes: [u8; V6_BYTES],
    length: usize,
}

impl Name {
    /// An IPv4 address has the short form, however the application wrote it.
    #[inline]
    pub fn new(host: Host, port: u16) -> Self {
        let mut bytes = [0; V6_BYTES];
        let (family, length) = match host.ip() {
            IpAddr::V4(ip) => {
                bytes[4..8].copy_from_slice(&ip.octets());
                (AF_INET, V4_BYTES)
            }
            IpAddr::V6(ip) => {
                bytes[8..24].copy_from_slice(&ip.octets());
                bytes[24..].copy_from_slice(&host.scope().to_ne_bytes());
                (AF_INET6, V6_BYTES)
            }
        };
        bytes[..2].copy_from_slice(&(family as u16).to_ne_bytes());
        bytes[2..4].copy_from_slice(&port.to_be_bytes());
        Self { bytes, length }
    }

    /// The name of a socket that is not bound: zeros, in its peer's family if it has one.
    pub fn unbound(peer: Option<Host>) -> Self {
        match peer.map(Host::ip) {
            None => Self { bytes: [0; V6_BYTES], length: V4_BYTES },
            Some(IpAddr::V4(_)) => Self::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED).into(), 0),
            Some(IpAddr::V6(_)) => Self::new(IpAddr::V6(Ipv6Addr::UNSPECIFIED).into(), 0),
        }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}

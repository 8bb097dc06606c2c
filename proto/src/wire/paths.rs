//! How two rdsd ends tell each other of their addresses, and ask for links between those.

use ipnet::IpNet;

use super::Violation;
use super::handshake::{host_octets, put, read_fields};
use crate::Host;

const ADDRESS: u8 = 1;
const CALL_MAGIC: [u8; 4] = *b"rdsp";
const CALL_IS_SHARED: u8 = 1;

/// The most addresses that an end lists for one session.
pub const MAX_PATH_ADDRESSES: usize = 8;

/// The bits of [`PathAddress::flags`]. Unknown ones are ignored.
pub mod path_flag {
    /// It takes calls by RDMA.
    pub const RDMA: u8 = 1 << 0;
    /// It takes calls by TCP.
    pub const TCP: u8 = 1 << 1;
    /// Its HCA is away.
    pub const NO_HCA: u8 = 1 << 2;
    /// Its interface is down, or has no carrier.
    pub const DOWN: u8 = 1 << 3;
    /// The operator wants no traffic on it.
    pub const DRAINED: u8 = 1 << 4;
}

/// One end of a path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PathAddress {
    /// The address.
    pub host: Host,
    /// The length of its subnet's prefix.
    pub prefix_bits: u8,
    /// Lower is better.
    pub preference: u8,
    /// See [`path_flag`].
    pub flags: u8,
}

impl PathAddress {
    /// Whether it has this one of the [`path_flag`]s.
    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// Its subnet, unless the prefix is too long for its family.
    pub fn subnet(&self) -> Option<IpNet> {
        IpNet::new(self.host.ip(), self.prefix_bits).ok().map(|net| net.trunc())
    }

    /// Whether it may be listed for a session at `home`. A peer would find itself at a loopback
    /// address, and a link-local one means nothing without its interface.
    pub fn can_stand_beside(&self, home: Host) -> bool {
        self.host.is_unicast()
            && !self.host.is_link_local()
            && self.host.ip().is_loopback() == home.ip().is_loopback()
    }

    /// The payload of a list. The session's own address comes first.
    pub fn encode_list(list: &[Self]) -> Vec<u8> {
        let mut payload = Vec::new();
        for &Self { host, prefix_bits, preference, flags } in list {
            let body = [&host_octets(host)[..], &[prefix_bits, preference, flags]].concat();
            put(&mut payload, ADDRESS, &body);
        }
        payload
    }

    /// Reads that payload.
    pub fn decode_list(payload: &[u8]) -> Result<Vec<Self>, Violation> {
        let mut list = Vec::<Self>::new();
        let take = |kind, body: &[u8]| {
            if kind != ADDRESS {
                return Some(());
            }
            let (&octets, rest) = body.split_first_chunk()?;
            let &[prefix_bits, preference, flags] = rest.first_chunk()?;
            let address = Self { host: host_of(octets), prefix_bits, preference, flags };
            let is_sound = list.len() < MAX_PATH_ADDRESSES
                && address.subnet().is_some()
                && address.can_stand_beside(list.first().unwrap_or(&address).host)
                && list.iter().all(|listed| listed.host != address.host);
            is_sound.then(|| list.push(address))
        };
        read_fields(payload, take).ok_or(Violation::Paths)?;
        Ok(list)
    }
}

fn host_of(octets: [u8; 16]) -> Host {
    Host::from(std::net::IpAddr::from(octets))
}

/// Asks for a standby link. It is the private data of an RDMA request and of its reply, and the
/// first bytes of a TCP stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PathCall {
    /// The session's addresses, the caller's first.
    pub addresses: [Host; 2],
    /// The two daemons' incarnations, in the same order.
    pub incarnations: [u64; 2],
    /// The session's type of service.
    pub tos: u8,
    /// Whether the session carries every type of service.
    pub is_shared: bool,
}

impl PathCall {
    /// Its size, which is the most that an RDMA request can carry.
    pub const BYTES: usize = 56;

    /// Its bytes.
    pub fn encode(&self) -> Vec<u8> {
        let flags = if self.is_shared { CALL_IS_SHARED } else { 0 };
        let (incarnations, addresses) =
            (self.incarnations.map(u64::to_be_bytes), self.addresses.map(host_octets));
        let start = [self.tos, flags, 0, 0];
        [&CALL_MAGIC, &start, incarnations.as_flattened(), addresses.as_flattened()].concat()
    }

    /// Reads `bytes`, which the connection manager may have padded.
    pub fn decode(bytes: &[u8]) -> Result<Self, Violation> {
        let read = || {
            let (&[tos, flags, _, _], rest) =
                bytes.strip_prefix(&CALL_MAGIC)?.split_first_chunk()?;
            let (incarnations, addresses) = rest.split_at_checked(16)?;
            Some(Self {
                addresses: addresses.as_chunks().0.first_chunk()?.map(host_of),
                incarnations: incarnations.as_chunks().0.first_chunk()?.map(u64::from_be_bytes),
                tos,
                is_shared: flags & CALL_IS_SHARED != 0,
            })
        };
        read().ok_or(Violation::Call)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(text: &str, prefix_bits: u8) -> PathAddress {
        let host = Host::new(text.parse().unwrap(), 0);
        PathAddress { host, prefix_bits, preference: 2, flags: path_flag::TCP }
    }

    #[test]
    fn a_list_keeps_its_bytes_and_unknown_parts_are_passed_over() {
        let list = [address("198.18.0.1", 24)];
        let bytes = [&[1, 0, 19][..], &[0; 10], &[255, 255, 198, 18, 0, 1], &[24, 2, 2]].concat();
        assert_eq!(PathAddress::encode_list(&list), bytes);
        let later = [&[99, 0, 1, 7, 1, 0, 20][..], &bytes[3..], &[7]].concat();
        assert_eq!(PathAddress::decode_list(&later), Ok(list.into()));
    }

    #[test]
    fn a_list_that_no_daemon_would_send_is_a_violation() {
        let home = address("198.18.0.1", 24);
        let too_many = (1..=8).map(|number| address(&format!("198.18.{number}.1"), 24)).collect();
        let odd = ["0.0.0.0", "224.0.0.1", "127.0.0.1", "::1", "fe80::1", "198.18.0.1"];
        let odd = odd.map(|text| vec![address(text, 24)]);
        for others in odd.into_iter().chain([too_many, vec![address("198.18.1.1", 33)]]) {
            let payload = PathAddress::encode_list(&[&[home], &others[..]].concat());
            assert_eq!(PathAddress::decode_list(&payload), Err(Violation::Paths), "{others:?}");
        }
        assert_eq!(PathAddress::decode_list(&[1, 0, 1, 0]), Err(Violation::Paths));
    }

    #[test]
    fn a_call_keeps_its_bytes() {
        let addresses = [address("198.18.0.1", 0).host, host_of([7; 16])];
        let call = PathCall { addresses, incarnations: [2, 3], tos: 5, is_shared: true };
        let numbers = [&[0; 7][..], &[2], &[0; 7], &[3]].concat();
        let hosts = [&[0; 10][..], &[255, 255, 198, 18, 0, 1], &[7; 16]].concat();
        let bytes = [&b"rdsp\x05\x01\0\0"[..], &numbers, &hosts].concat();
        assert_eq!((call.encode(), bytes.len()), (bytes.clone(), PathCall::BYTES));
        assert_eq!(PathCall::decode(&[&bytes[..], &[0; 40]].concat()), Ok(call));
        assert_eq!(PathCall::decode(&bytes[..55]), Err(Violation::Call));
        assert_eq!(PathCall::decode(&[0; PathCall::BYTES]), Err(Violation::Call));
    }
}

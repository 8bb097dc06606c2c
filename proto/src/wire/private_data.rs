//! What RDMA CM requests and replies carry.

use std::net::IpAddr;

use super::Violation;

/// Minor versions 0 and 1.
const MINOR_MASK: u16 = 0x0003;
const TAIL_BYTES: usize = 24;

/// The private data of a connection request or of its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PrivateData {
    /// Whoever sends this.
    pub source: IpAddr,
    /// The other end.
    pub destination: IpAddr,
    /// The major version.
    pub major: u8,
    /// The minor version.
    pub minor: u8,
    /// A bit for each minor version that the sender speaks.
    pub minor_mask: u16,
    /// The session's type of service.
    pub tos: u8,
    /// Unused by kernels and by rdsd.
    pub ack: u64,
    /// Flow-control credits on offer. rdsd offers none and ignores any.
    pub credits: u32,
}

impl PrivateData {
    /// A request for version 3.1, which is what the kernel proposes.
    pub fn request(source: IpAddr, destination: IpAddr, tos: u8) -> Self {
        let minor_mask = MINOR_MASK;
        Self { source, destination, major: 3, minor: 1, minor_mask, tos, ack: 0, credits: 0 }
    }

    /// The reply that accepts this request, if its version is one that rdsd speaks.
    pub fn reply(&self) -> Result<Self, Violation> {
        let (major, minor) = match (self.major, self.minor) {
            (3, 1) => (3, 1),
            (4, _) if self.minor_mask & 2 != 0 => (4, 1),
            (4, _) if self.minor_mask & 1 != 0 => (4, 0),
            (0, _) => (4, 0),
            (major, minor) => return Err(Violation::Version { major, minor }),
        };
        Ok(Self { major, minor, ..Self::request(self.destination, self.source, self.tos) })
    }

    /// Checks that this reply names a version that rdsd speaks.
    pub fn check_reply_version(&self) -> Result<(), Violation> {
        match (self.major, self.minor) {
            (3, 1) | (4, 0 | 1) => Ok(()),
            (major, minor) => Err(Violation::Version { major, minor }),
        }
    }

    /// Checks the addresses against those that the connection manager resolved.
    pub fn check_addresses(&self, remote: IpAddr, local: IpAddr) -> Result<(), Violation> {
        [(self.source, remote), (self.destination, local)]
            .into_iter()
            .find(|(named, actual)| named != actual)
            .map_or(Ok(()), |(named, actual)| Err(Violation::Address { named, actual }))
    }

    /// Decodes `bytes`, which the connection manager may have padded.
    pub fn decode(bytes: &[u8], ipv6: bool) -> Result<Self, Violation> {
        let decoded = if ipv6 { Self::decode_as::<16>(bytes) } else { Self::decode_as::<4>(bytes) };
        decoded.ok_or(Violation::ShortPrivateData(bytes.len()))
    }

    fn decode_as<const ADDRESS_BYTES: usize>(bytes: &[u8]) -> Option<Self>
    where
        IpAddr: From<[u8; ADDRESS_BYTES]>,
    {
        let (source, rest) = bytes.split_first_chunk()?;
        let (destination, rest) = rest.split_first_chunk()?;
        let tail: &[u8; TAIL_BYTES] = rest.first_chunk()?;
        Some(Self {
            source: (*source).into(),
            destination: (*destination).into(),
            major: tail[0],
            minor: tail[1],
            minor_mask: u16::from_be_bytes([tail[2], tail[3]]),
            tos: tail[4],
            ack: u64::from_be_bytes(*tail[8..].first_chunk()?),
            credits: u32::from_be_bytes(*tail[16..].first_chunk()?),
        })
    }

    /// 32 bytes for IPv4, 56 for IPv6.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for address in [self.source, self.destination] {
            match address {
                IpAddr::V4(address) => bytes.extend(address.octets()),
                IpAddr::V6(address) => bytes.extend(address.octets()),
            }
        }
        bytes.extend([self.major, self.minor]);
        bytes.extend(self.minor_mask.to_be_bytes());
        bytes.extend([self.tos, 0, 0, 0]);
        bytes.extend(self.ack.to_be_bytes());
        bytes.extend(self.credits.to_be_bytes());
        bytes.extend([0; 4]);
        bytes
    }
}

/// What a kernel's CM reject carries. rdsd rejects without data, since any reason above 1 leaves a
/// kernel connecting for ever.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RejectData {
    /// 1 for a conflict of versions or of states; 0 if there was no data.
    pub reason: u32,
}

impl RejectData {
    /// Decodes `bytes`. The kernel writes its own byte order, taken here to be little-endian.
    pub fn decode(bytes: &[u8]) -> Self {
        Self { reason: bytes.first_chunk().copied().map_or(0, u32::from_le_bytes) }
    }

    /// The bytes, without the connection manager's padding.
    pub fn encode(self) -> [u8; 4] {
        self.reason.to_le_bytes()
    }
}

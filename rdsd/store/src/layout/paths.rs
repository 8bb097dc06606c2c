//! What is stored of paths.

use std::sync::atomic::AtomicU64;

use rds_proto::Host;
use rds_proto::wire::{MAX_PATH_ADDRESSES, PathAddress};

use super::{Encoding, Field};

const ADDRESS_WORDS: usize = 3;
const PEER_PATHS_WORDS: usize = 2 + ADDRESS_WORDS * MAX_PATH_ADDRESSES;

/// The addresses that a session's peer last listed. A slot's record is not cleared when its session
/// ends, so it counts only while its incarnation is that of the slot's peer.
#[repr(C)]
pub struct PathsRecord {
    /// The list.
    pub peer: Field<PeerPaths, PEER_PATHS_WORDS>,
    _spare: [AtomicU64; 6],
}

/// A daemon, and the addresses that it has listed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PeerPaths {
    /// The daemon's incarnation.
    pub incarnation: u64,
    /// The session's own address comes first. There are none if the daemon has no paths.
    pub addresses: Vec<PathAddress>,
}

impl Encoding<PEER_PATHS_WORDS> for PeerPaths {
    fn to_words(self) -> [u64; PEER_PATHS_WORDS] {
        let mut words = [0; PEER_PATHS_WORDS];
        let [incarnation, count, rest @ ..] = &mut words;
        (*incarnation, *count) = (self.incarnation, self.addresses.len() as u64);
        for (words, address) in rest.as_chunks_mut().0.iter_mut().zip(self.addresses) {
            let PathAddress { host, prefix_bits, preference, flags } = address;
            let [first, second, _] = host.to_words();
            *words =
                [first, second, u32::from_le_bytes([prefix_bits, preference, flags, 0]).into()];
        }
        words
    }

    fn from_words([incarnation, count, rest @ ..]: [u64; PEER_PATHS_WORDS]) -> Self {
        let address = |&[first, second, facts]: &[u64; ADDRESS_WORDS]| {
            let [prefix_bits, preference, flags, ..] = facts.to_le_bytes();
            PathAddress {
                host: Host::from_words([first, second, 0]),
                prefix_bits,
                preference,
                flags,
            }
        };
        let addresses = rest.as_chunks().0.iter().take(count as usize).map(address).collect();
        Self { incarnation, addresses }
    }
}

/// A local address that the operator has drained.
#[repr(C)]
pub struct DrainRecord {
    pub(crate) is_used: Field<bool, 1>,
    pub(crate) host: Field<Host, 3>,
}

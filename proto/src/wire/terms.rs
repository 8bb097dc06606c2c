//! What two daemons with cluster keys tell each other in the clear, before TLS begins.
//!
//! The payload is a list of fields, as in the handshake. All of it is bound into TLS afterwards.

use std::fmt;
use std::net::IpAddr;

use super::handshake::{put, read_fields};
use super::{Introduction, Violation};

const INCARNATION: u8 = 4;
const KEY: u8 = 5;
const KEY_TROUBLE: u8 = 6;
const AUTHENTICATES_ONLY: u8 = 7;

/// The most keys that a daemon may have at once.
pub const MAX_KEYS: usize = 8;

/// Names a key and gives nothing of it away: the start of a hash of its public half.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyId(pub [u8; 8]);

impl fmt::Display for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", u64::from_be_bytes(self.0))
    }
}

/// Why a daemon has no key, although it was given a file. It completes "its key file …".
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum KeyTrouble {
    #[error("cannot be read")]
    Unreadable = 1,
    #[error("is missing")]
    Missing = 2,
    #[error("is malformed")]
    Malformed = 3,
    #[error("is readable or writable by other users")]
    Exposed = 4,
}

/// One end's terms for a link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Terms {
    /// Its address and the peer's, as its own sockets know them. Behind NAT the peer sees others.
    pub addresses: [IpAddr; 2],
    /// As in its hello.
    pub incarnation: u64,
    /// The keys that it has, best first.
    pub keys: Vec<KeyId>,
    /// Why those are none.
    pub trouble: Option<KeyTrouble>,
    /// Whether it is content to send in the clear once the peer is proved.
    pub authenticates_only: bool,
}

impl Terms {
    /// The payload of its frame.
    pub fn encode(&self) -> Vec<u8> {
        let mut payload = Introduction { addresses: self.addresses }.encode();
        put(&mut payload, INCARNATION, &self.incarnation.to_be_bytes());
        self.keys.iter().for_each(|KeyId(id)| put(&mut payload, KEY, id));
        self.trouble.inspect(|&trouble| put(&mut payload, KEY_TROUBLE, &[trouble as u8]));
        if self.authenticates_only {
            put(&mut payload, AUTHENTICATES_ONLY, &[]);
        }
        payload
    }

    /// Reads that payload.
    pub fn decode(payload: &[u8]) -> Result<Self, Violation> {
        use KeyTrouble::{Exposed, Malformed, Missing, Unreadable};
        let (mut incarnation, mut keys, mut trouble, mut authenticates_only) =
            (None, Vec::new(), None, false);
        read_fields(payload, |kind, body| {
            match kind {
                INCARNATION => incarnation = Some(u64::from_be_bytes(body.try_into().ok()?)),
                KEY => keys.push(KeyId(body.try_into().ok()?)),
                KEY_TROUBLE => {
                    let mut known = [Missing, Malformed, Exposed].into_iter();
                    trouble = known.find(|&it| body == [it as u8]).or(Some(Unreadable));
                }
                AUTHENTICATES_ONLY => authenticates_only = true,
                _ => {}
            }
            (keys.len() <= MAX_KEYS).then_some(())
        })
        .ok_or(Violation::Handshake)?;
        let incarnation = incarnation.ok_or(Violation::Handshake)?;
        let addresses = Introduction::decode(payload)?.addresses;
        Ok(Self { addresses, incarnation, keys, trouble, authenticates_only })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terms_keep_their_bytes_and_name_no_more_keys_than_a_daemon_can_have() {
        let mut terms = Terms {
            addresses: [[6_u8; 16].into(), [7_u8; 16].into()],
            incarnation: 9,
            keys: vec![KeyId([8; 8])],
            trouble: Some(KeyTrouble::Exposed),
            authenticates_only: true,
        };
        let fields: [&[u8]; 8] = [
            &[1, 0, 32],
            &[6; 16],
            &[7; 16],
            &[4, 0, 8, 0, 0, 0, 0, 0, 0, 0, 9],
            &[5, 0, 8],
            &[8; 8],
            &[6, 0, 1, 4],
            &[7, 0, 0],
        ];
        assert_eq!(terms.encode(), fields.concat());
        assert_eq!(Terms::decode(&[&[99, 0, 0][..], &fields.concat()].concat()), Ok(terms.clone()));
        assert_eq!(Terms::decode(&fields[..3].concat()), Err(Violation::Handshake));
        terms.keys = vec![KeyId([8; 8]); MAX_KEYS + 1];
        assert_eq!(Terms::decode(&terms.encode()), Err(Violation::Handshake));
    }
}

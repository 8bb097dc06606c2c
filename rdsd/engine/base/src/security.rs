//! Who may have a link, and what the engine needs of a cluster key.

use std::fmt;
use std::sync::Arc;

use rds_proto::Transport;
use rds_proto::admin::{LinkSecurity, SecurityMode};
use rds_proto::wire::{KeyId, KeyTrouble};

use crate::{Decision, KeyFault};

/// Which end has asked for a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Dialler {
    We,
    Peer,
}

/// A cluster key.
pub trait Key: Send + Sync {
    /// Its name.
    fn id(&self) -> KeyId;

    /// Starts TLS with a peer that must prove the same key. The handshake succeeds only if both ends
    /// give the same `prologue`.
    fn start(&self, dialler: Dialler, prologue: &[u8]) -> Result<Box<dyn Cipher>, KeyFault>;
}

impl PartialEq for dyn Key {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for dyn Key {}

impl fmt::Debug for dyn Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "key {}", self.id())
    }
}

/// One end of a TLS connection. It does no I/O.
pub trait Cipher: Send {
    /// Whether the peer has proved the key, so that plaintext can pass.
    fn is_proved(&self) -> bool;

    /// Takes the peer's `records`, and gives the plaintext in them to `take`.
    fn open(&mut self, records: &[u8], take: &mut dyn FnMut(&[u8])) -> Result<(), KeyFault>;

    /// Appends to `records` those that TLS itself has to send, and then those that hold `plaintext`.
    fn seal(&mut self, plaintext: &[u8], records: &mut Vec<u8>) -> Result<(), KeyFault>;
}

/// What has been proved of a link's peer, and by which key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Proof {
    /// The key that both ends have.
    pub key: KeyId,
    /// If not, its frames go in the clear.
    pub is_encrypted: bool,
    /// Whether the peer knows the session by other addresses.
    pub is_translated: bool,
}

impl From<Proof> for LinkSecurity {
    fn from(proof: Proof) -> Self {
        if proof.is_encrypted { Self::Encrypted } else { Self::Authenticated }
    }
}

/// The settings for links, with the keys.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Security {
    /// Whether peers are asked for a key, and must have one.
    pub mode: SecurityMode,
    /// Best first.
    pub keys: Vec<Arc<dyn Key>>,
    /// Why there are none, although the mode is not off.
    pub trouble: Option<KeyTrouble>,
    /// Whether RDMA links send in the clear once the peer is proved, if the peer agrees.
    pub rdma_authenticates_only: bool,
    /// Whether a proved peer must know the session by the same addresses.
    pub refuses_nat: bool,
    /// How many streams of unproved peers there are descriptors for.
    pub max_unproved_streams: usize,
}

impl Security {
    /// Whether only peers with a key get a link.
    pub fn is_required(&self) -> bool {
        self.mode == SecurityMode::Require
    }

    /// Whether a proved link over `transport` need not be encrypted.
    pub fn authenticates_only(&self, transport: Transport) -> bool {
        self.rdma_authenticates_only && transport == Transport::Rdma
    }

    /// The key of this name.
    pub fn key(&self, id: KeyId) -> Option<&dyn Key> {
        self.keys.iter().map(Arc::as_ref).find(|key| key.id() == id)
    }

    /// Why a link must end, now that these settings have replaced those `before`. It may also be
    /// that the two ends could now agree on better terms, if the peer `is_rdsd`.
    pub fn objection(
        &self,
        before: &Self,
        (transport, proof): (Transport, Option<Proof>),
        is_rdsd: bool,
    ) -> Option<Decision> {
        let is_outdated = match proof {
            Some(Proof { key, .. }) if self.key(key).is_none() => {
                return Some(Decision::KeyRetired);
            }
            Some(Proof { is_translated: true, .. }) if self.refuses_nat => true,
            Some(Proof { is_encrypted, .. }) => {
                let is_wanted_clear = self.authenticates_only(transport);
                is_wanted_clear != before.authenticates_only(transport)
                    && is_wanted_clear == is_encrypted
            }
            None => {
                self.is_required() || is_rdsd && before.keys.is_empty() && !self.keys.is_empty()
            }
        };
        is_outdated.then_some(Decision::SecurityChanged)
    }
}

//! Cluster keys. Each is an Ed25519 signing key that every member has, and that both ends of a link
//! prove in TLS 1.3 as a raw public key (RFC 7250). All cryptography is that of rustls and ring.
#![forbid(unsafe_code)]

pub mod file;
mod tls;

use std::sync::Arc;

use rds_proto::wire::KeyId;
use rdsd_base::{Cipher, Dialler, Key, KeyFault};
use ring::digest::{SHA256, digest};

/// All that is secret of a key.
pub type Seed = [u8; 32];

/// A key that is ready for use.
pub struct ClusterKey {
    id: KeyId,
    ends: tls::Ends,
}

impl ClusterKey {
    /// The key that grows from `seed`.
    pub fn new(seed: &Seed) -> Arc<Self> {
        let ends = tls::Ends::new(seed, tls::provider());
        let hash = digest(&SHA256, &ends.public_key);
        Arc::new(Self { id: KeyId(*hash.as_ref().first_chunk().expect("it has 32 bytes")), ends })
    }
}

impl Key for ClusterKey {
    fn id(&self) -> KeyId {
        self.id
    }

    fn start(&self, dialler: Dialler, prologue: &[u8]) -> Result<Box<dyn Cipher>, KeyFault> {
        self.ends.start(dialler, prologue)
    }
}

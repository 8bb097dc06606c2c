//! Address translation. Only a daemon and its sockets see a private address: programs, cables and
//! the oracle all use the public one.

use rds_proto::Host;
use rdsd_store::SessionKey;

/// A host's public address and its private one. They are equal if nothing is translated.
#[derive(Clone, Copy, Debug)]
pub struct Nat {
    pub public: Host,
    pub private: Host,
}

impl Nat {
    pub fn inward(self, host: Host) -> Host {
        if host == self.public { self.private } else { host }
    }

    pub fn outward(self, host: Host) -> Host {
        if host == self.private { self.public } else { host }
    }

    pub fn inward_key(self, key: SessionKey) -> SessionKey {
        SessionKey { local: self.inward(key.local), ..key }
    }

    pub fn outward_key(self, key: SessionKey) -> SessionKey {
        SessionKey { local: self.outward(key.local), ..key }
    }
}

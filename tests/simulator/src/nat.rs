//! Address translation. Only a daemon and its sockets see a private address: programs, cables and
//! the oracle all use the public one.

use rds_proto::Host;
use rdsd_base::{LinkKey, Path};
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

    pub fn inward_link(self, link: LinkKey) -> LinkKey {
        let path = Path { local: self.inward(link.path.local), ..link.path };
        LinkKey { session: self.inward_key(link.session), path, ..link }
    }

    pub fn outward_link(self, link: LinkKey) -> LinkKey {
        Self { public: self.private, private: self.public }.inward_link(link)
    }
}

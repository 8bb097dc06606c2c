//! Where a link runs, and what it is made for.

use std::fmt;

use rds_proto::wire::PathCall;
use rds_proto::{Host, Transport};
use rdsd_store::SessionKey;

use crate::{Capabilities, Link};

/// A pair of addresses and a transport between two daemons.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Path {
    /// Our end.
    pub local: Host,
    /// The peer's end.
    pub remote: Host,
    /// It is never [`Transport::Local`].
    pub transport: Transport,
}

impl Path {
    /// Whether it runs between a session's own addresses.
    pub fn is_home_of(self, session: SessionKey) -> bool {
        (self.local, self.remote) == (session.local, session.remote)
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} -> {} over {}", self.local, self.remote, self.transport)
    }
}

/// Names a link that is being made. A transport makes one at a time for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkKey {
    /// The session that it is for.
    pub session: SessionKey,
    /// Where it runs.
    pub path: Path,
    /// What asked for it, if it begins as a standby. Otherwise it is *direct*: it is made as a
    /// kernel would make it, and leads to whoever has the session's remote address.
    pub call: Option<PathCall>,
}

impl LinkKey {
    /// That of a direct link.
    pub fn direct(session: SessionKey, transport: Transport) -> Self {
        let path = Path { local: session.local, remote: session.remote, transport };
        Self { session, path, call: None }
    }

    /// That of a link which a peer has asked for on `path`.
    pub fn of_call(path: Path, call: PathCall) -> Self {
        let [remote, local] = call.addresses;
        Self { session: SessionKey { local, remote, tos: call.tos }, path, call: Some(call) }
    }

    /// Whether it runs between the session's own addresses.
    pub fn is_home(&self) -> bool {
        self.path.is_home_of(self.session)
    }

    /// Whether it carries every type of service.
    pub fn is_shared(&self) -> bool {
        self.call.map_or(self.path.transport == Transport::Tcp, |call| call.is_shared)
    }

    /// The incarnation of the daemon that it must lead to, unless it is direct.
    pub fn peer_incarnation(&self) -> Option<u64> {
        let PathCall { addresses: [caller, _], incarnations, .. } = self.call?;
        Some(incarnations[usize::from(caller == self.session.local)])
    }

    /// What a `link` that was made under this key can do for its session.
    pub fn capabilities(&self, link: &dyn Link) -> Capabilities {
        let own = link.capabilities();
        // Only the HCA of a socket's own address knows the keys of its offers.
        let registrar = own.registrar.filter(|_| self.is_home());
        Capabilities { registrar, is_shared: self.is_shared(), ..own }
    }
}

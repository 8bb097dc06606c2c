//! Where a socket's messages go: to a session, or straight to another socket.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use rds_proto::client::{Binding, Refusal};
use rds_proto::counters::Counters;
use rds_proto::{Host, Transport};
use rdsd_session::Session;
use rdsd_store::{SessionKey, SessionSlot, Uid};

use super::Router;

/// The way to one host.
#[derive(Clone)]
pub(super) enum Route {
    /// This daemon serves it. The counters are those that status shows for the pair of addresses.
    Local(Arc<Counters>),
    Remote(Arc<Session>),
}

/// The routes that a socket has used.
#[derive(Default)]
pub(super) struct Routes {
    /// The latest, with its host and ToS, and the routing version under which it was found.
    latest: Option<((Host, u8, u64), Route)>,
    /// Every session that may hold messages of the socket.
    sessions: BTreeMap<SessionSlot, Weak<Session>>,
}

impl Routes {
    /// Finds the way from a socket of `user` to `host`, opening a session if need be.
    #[inline]
    pub fn find(
        &mut self,
        router: &Router,
        (binding, user): (Binding, Uid),
        host: Host,
        tos: u8,
    ) -> Result<Route, Refusal> {
        let wanted = (host, tos, router.network.routing_version());
        if let Some((_, route)) = self.latest.as_ref().filter(|(known, _)| *known == wanted) {
            return Ok(route.clone());
        }
        let route = resolve(router, (binding, user), scoped(host, binding), tos)?;
        if let Route::Remote(session) = &route {
            self.remember(session);
        }
        self.latest = Some((wanted, route.clone()));
        Ok(route)
    }

    /// Drops the latest route, which led to a session that has been reaped.
    pub fn forget_latest(&mut self) {
        self.latest = None;
    }

    pub fn remember(&mut self, session: &Arc<Session>) {
        self.sessions.insert(session.slot, Arc::downgrade(session));
    }

    /// The sessions that may hold messages of the socket.
    pub fn sessions(&self) -> impl Iterator<Item = Arc<Session>> {
        self.sessions.values().filter_map(Weak::upgrade)
    }
}

/// A link-local destination is on the socket's own link, unless the sender says otherwise.
pub(super) fn scoped(host: Host, binding: Binding) -> Host {
    Host::new(host.ip(), if host.scope() == 0 { binding.host.scope() } else { host.scope() })
}

fn resolve(
    router: &Router,
    (binding, user): (Binding, Uid),
    host: Host,
    tos: u8,
) -> Result<Route, Refusal> {
    if !host.is_unicast() {
        return Err(Refusal::InvalidAddress);
    }
    if host.is_ipv4() != binding.host.is_ipv4() {
        return Err(Refusal::MixedFamilies);
    }
    let is_served = router.network.addresses().transport(host).is_some();
    // Sockets stay bound, and still reach each other, while their address or its HCA is away.
    if is_served || host == binding.host || router.sockets.has_host(host) {
        return Ok(Route::Local(router.local_pairs.counters(binding.host, host)));
    }
    let transport = router.network.transport_of(binding);
    if transport == Transport::Local {
        return Err(Refusal::Unreachable);
    }
    let tos = if transport == Transport::Rdma { tos } else { 0 };
    let key = SessionKey { local: binding.host, remote: host, tos };
    router.sessions.open(key, transport, Some(user)).map(Route::Remote)
}

//! Where a socket's messages go: to a session, or straight to another socket.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Weak};

use rds_proto::client::{Binding, Refusal};
use rds_proto::counters::Counters;
use rds_proto::{Host, Transport};

use super::Socket;
use crate::link::SessionKey;
use crate::session::Session;
use crate::shared::Shared;

/// The way to one host.
#[derive(Clone)]
pub(super) enum Route {
    /// This daemon serves it. The counters are those that status shows for the pair.
    Local(Arc<Counters>),
    Remote(Arc<Session>),
}

/// The routes that a socket has used.
#[derive(Default)]
pub(super) struct Routes {
    /// The latest, with its host and ToS and the routing version that it was found under.
    latest: Option<((Host, u8, u64), Route)>,
    /// By slot, every session that may hold messages of the socket.
    sessions: HashMap<usize, Weak<Session>>,
}

impl Routes {
    /// Finds the way to `host`, opening a session if need be.
    pub(super) fn find(
        &mut self,
        socket: &Socket,
        binding: Binding,
        host: Host,
        tos: u8,
        shared: &Shared,
    ) -> Result<Route, Refusal> {
        let wanted = (host, tos, shared.routing_version.load(Acquire));
        if let Some((_, route)) = self.latest.as_ref().filter(|(known, _)| *known == wanted) {
            return Ok(route.clone());
        }
        let route = resolve(socket, binding, host, tos, shared)?;
        if let Route::Remote(session) = &route {
            self.remember(session);
        }
        self.latest = Some((wanted, route.clone()));
        Ok(route)
    }

    /// Drops the latest route, which led to a session that has been reaped.
    pub(super) fn forget_latest(&mut self) {
        self.latest = None;
    }

    pub(super) fn remember(&mut self, session: &Arc<Session>) {
        self.sessions.insert(session.slot, Arc::downgrade(session));
    }

    /// The sessions that may hold messages of the socket.
    pub(super) fn sessions(&self) -> impl Iterator<Item = Arc<Session>> {
        self.sessions.values().filter_map(Weak::upgrade)
    }
}

fn resolve(
    socket: &Socket,
    binding: Binding,
    host: Host,
    tos: u8,
    shared: &Shared,
) -> Result<Route, Refusal> {
    // A link-local peer is on the link of a link-local socket, unless the sender says otherwise.
    let scope = if host.scope() == 0 { binding.host.scope() } else { host.scope() };
    let host = Host::new(host.ip(), scope);
    if !host.is_unicast() {
        return Err(Refusal::InvalidAddress);
    }
    if host.ip().is_ipv4() != binding.host.ip().is_ipv4() {
        return Err(Refusal::MixedFamilies);
    }
    let (local_transport, is_served) = {
        let addresses = shared.addresses.read();
        (addresses.transport(binding.host), addresses.transport(host).is_some())
    };
    // Sockets stay bound, and reach each other, while their address or its HCA is away.
    if is_served || host == binding.host || shared.sockets.has_host(host) {
        return Ok(Route::Local(shared.sessions.local_pair(binding.host, host)));
    }
    let transport = local_transport.unwrap_or(binding.transport);
    if transport == Transport::Local {
        return Err(Refusal::Unreachable);
    }
    let tos = if transport == Transport::Rdma { tos } else { 0 };
    let key = SessionKey { local: binding.host, remote: host, tos };
    shared.sessions.open(shared, key, transport, Some(socket.owner.uid)).map(Route::Remote)
}

//! Where a socket's messages go: to a session, or straight to another socket.

use std::collections::BTreeSet;
use std::sync::Arc;

use rds_proto::client::{Binding, Refusal};
use rds_proto::counters::Counters;
use rds_proto::{Host, Transport};
use rdsd_session::Session;
use rdsd_socket::Socket;
use rdsd_store::SessionKey;

use super::Router;

/// The way to one host.
#[derive(Clone)]
pub(super) enum Route {
    /// It is this host. The counters are those that status shows for the pair of addresses.
    Local(Arc<Counters>),
    Remote(Arc<Session>),
    /// The way has changed, but this session still has messages of the socket. Later ones follow
    /// them for as long as it has, so that none is overtaken.
    Former(Arc<Session>),
}

/// The routes that a socket has used.
#[derive(Default)]
pub(super) struct Routes {
    /// The latest, with its host and ToS, and the routing version under which it was found.
    latest: Option<((Host, u8, u64), Route)>,
    /// Names, with ToS 0, every pair of addresses whose sessions may hold messages of the socket.
    pairs: BTreeSet<SessionKey>,
    /// How many of them had sessions when that was last checked.
    live_pairs: usize,
    /// Set if a limit on sessions has refused the client a route, and may not have eased since. It
    /// holds how many sessions had passed their trial before that.
    pub awaits_vacancy: Option<u64>,
}

impl Routes {
    /// Finds the way from a bound socket to `host`, opening a session if need be.
    #[inline]
    pub fn find(
        &mut self,
        router: &Router,
        (socket, binding): (&Socket, Binding),
        host: Host,
        tos: u8,
    ) -> Result<Route, Refusal> {
        let wanted = (host, tos, router.network.routing_version());
        if let Some((_, route)) = self.latest.as_ref().filter(|(known, _)| *known == wanted) {
            return Ok(route.clone());
        }
        let key = SessionKey { local: binding.host, remote: scoped(host, binding), tos };
        let route = self.resolve(router, (socket, binding), key)?;
        self.latest = Some((wanted, route.clone()));
        Ok(route)
    }

    /// Drops the latest route, which led to a session that has been reaped or left behind.
    pub fn forget_latest(&mut self) {
        self.latest = None;
    }

    pub fn remember(&mut self, router: &Router, key: SessionKey) {
        if self.pairs.insert(key.with_tos(0)) && self.pairs.len() > 2 * self.live_pairs {
            self.pairs.retain(|&pair| !router.sessions.siblings(pair).is_empty());
            self.live_pairs = self.pairs.len();
        }
    }

    /// The sessions that may hold messages of the socket.
    pub fn sessions(&self, router: &Router) -> impl Iterator<Item = Arc<Session>> {
        self.pairs.iter().flat_map(|&pair| router.sessions.siblings(pair))
    }

    fn resolve(
        &mut self,
        router: &Router,
        (socket, binding): (&Socket, Binding),
        key: SessionKey,
    ) -> Result<Route, Refusal> {
        if !key.remote.is_unicast() {
            return Err(Refusal::InvalidAddress);
        }
        if key.remote.is_ipv4() != key.local.is_ipv4() {
            return Err(Refusal::MixedFamilies);
        }
        let tenant = socket.endpoint.owner.tenant;
        if router.stays_here((socket, binding), key.remote) {
            let former = self.former(router, (socket, key.tos), [key, key.with_tos(0)]);
            return Ok(former.unwrap_or_else(|| {
                Route::Local(router.local_pairs.counters(tenant, (key.local, key.remote)))
            }));
        }
        let transport = router.network.transport_of(binding);
        let (present, other) = match transport {
            _ if socket.endpoint.own_host(binding) != binding.host => {
                return Err(Refusal::Unreachable);
            }
            Transport::Local => return Err(Refusal::Unreachable),
            Transport::Rdma if key.tos == 0 || !router.network.is_shared(key) => {
                (key, key.with_tos(0))
            }
            Transport::Rdma | Transport::Tcp => (key.with_tos(0), key),
        };
        if other != present
            && router.network.policy().allows(key.remote.ip())
            && let Some(former) = self.former(router, (socket, key.tos), [other])
        {
            return Ok(former);
        }
        let session =
            router.sessions.open(present, transport, Some(socket.endpoint.owner.principal()))?;
        self.remember(router, present);
        router.contacts.note(tenant, present);
        Ok(Route::Remote(session))
    }

    /// The first of these sessions by which messages of the socket with this ToS may yet arrive.
    fn former<const N: usize>(
        &self,
        router: &Router,
        (socket, tos): (&Socket, u8),
        keys: [SessionKey; N],
    ) -> Option<Route> {
        let used = keys.into_iter().filter(|key| self.pairs.contains(&key.with_tos(0)));
        let has_messages = |session: &Arc<Session>| {
            let (id, has_logged) = (socket.id(), socket.send.buffer.logged().messages > 0);
            (has_logged || tos != 0)
                && session.appender().is_some_and(|it| {
                    it.has_straggler_of(id, tos) || has_logged && it.has_messages_of(id, tos)
                })
        };
        used.filter_map(|key| router.sessions.get(key)).find(has_messages).map(Route::Former)
    }
}

/// A link-local destination is on the socket's own link, unless the sender says otherwise.
pub(super) fn scoped(host: Host, binding: Binding) -> Host {
    Host::new(host.ip(), if host.scope() == 0 { binding.host.scope() } else { host.scope() })
}

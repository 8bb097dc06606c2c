//! The logic of the conductor, which sees to the beginnings and ends of sockets and sessions.

mod peers;
mod recovery;
mod rerouting;
mod rings;
mod status;
mod tenant_status;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

pub use peers::{Dial, Peers};
use rds_proto::client::Refusal;
use rds_proto::counters::{Counter, Counters};
use rds_proto::{Host, Transport, admin};
use rdsd_base::{Client, EventLog, Policy, Registrar, Task, Tenant, Topic, Waker};
use rdsd_congestion::Congestion;
use rdsd_session::Session;
use rdsd_socket::{Services, Socket};
use rdsd_store::layout::{Account, MAX_DRAINS, Owner, Purpose};
use rdsd_store::{
    Budget, Journal, Memory, Pool, Principal, Slot, SocketSlot, State, Storage, TenantId, Unusable,
    WorkerId, crash,
};

use self::rerouting::Rerouting;
use self::rings::RegisteredRings;
use crate::router::{Router, SessionHost};
use crate::runtime::{CommandKind, ReportKind};
use crate::{Addresses, Command, Lookout, Report, Runtime, Tracers, Worker};

/// What the pings and pongs of all sessions may take, and those of one.
const CONTROL_BUDGET: Budget = Budget { total_bytes: 256 << 20, account_bytes: 1 << 20 };

/// How an engine is set up.
#[derive(Clone, Debug)]
pub struct Options {
    /// How many workers there will be.
    pub workers: usize,
    /// How much of the pool of blocks is set aside for HCAs to register.
    pub registered_log_bytes: usize,
    /// The size of the host's pages, which are what is pinned.
    pub page_bytes: usize,
    /// The policy to start with.
    pub policy: Policy,
}

/// The stored state has no room for more drained addresses.
#[derive(Debug, thiserror::Error)]
#[error("at most {MAX_DRAINS} addresses can be drained at a time")]
pub struct TooManyDrains;

/// A socket that has a slot, and whose client has yet to be answered.
#[must_use = "it must be adopted or abandoned"]
pub struct NewSocket(Arc<Socket>);

/// Makes and retires sockets, keeps sessions linked, and does whatever is due once a second.
pub struct Conductor {
    /// What the transports talk to.
    pub peers: Peers,
    /// What serves `rdsctl trace`.
    pub tracers: Tracers,
    rerouting: Rerouting,
    rings: RegisteredRings,
    router: Arc<Router>,
    storage: Storage,
    journal: Journal,
    workers: usize,
    /// The daemon's own counters, and those of the sockets that are gone.
    counters: Counters,
}

impl Conductor {
    /// Starts on an empty `state`, and on a `board` that is all zeros.
    pub fn create(
        runtime: Arc<dyn Runtime>,
        options: Options,
        state: State,
        board: Memory,
    ) -> Self {
        Self::new(runtime, options, state, Congestion::create(board))
    }

    /// Starts on a stored `state` and `board`, with the boards of `tenants`. A restart, an upgrade
    /// and a crash are all this.
    ///
    /// `client_in` gives what was kept of the socket in a slot. If that is nothing, the last daemon
    /// died before it answered the client, and the slot is freed.
    pub fn recover(
        runtime: Arc<dyn Runtime>,
        options: Options,
        (state, board, tenants): (State, Memory, BTreeMap<TenantId, Memory>),
        client_in: impl FnMut(SocketSlot) -> Result<Option<Client>, Unusable>,
        now: Instant,
    ) -> Result<Self, Unusable> {
        let mut conductor =
            Self::new(runtime, options, state, Congestion::recover(board, tenants)?);
        let load = |slot, client| {
            let tenant = conductor.storage.state.socket(slot).owner().tenant;
            Socket::recover(conductor.services(slot, tenant), slot, client)
        };
        let recovered = recovery::run(&conductor.router, &conductor.storage, client_in, load, now)?;
        let (sockets, sessions) = (recovered.len(), conductor.router.sessions.all().len());
        for (socket, sessions) in recovered {
            socket.republish();
            conductor.enforce_linger(&socket, &sessions, now);
            crash::step();
            conductor.hand_to_worker(socket, sessions);
        }
        conductor.evict_former_tenants();
        let text = format_args!("recovered {sockets} sockets and {sessions} sessions");
        conductor.events().note(Topic::Daemon, "rdsd", text);
        Ok(conductor)
    }

    /// Recovery: a socket's own linger time may have ended, and then no link must find its messages.
    fn enforce_linger(&mut self, socket: &Socket, sessions: &[Arc<Session>], now: Instant) {
        let (router, clock) = (&*self.router, || self.router.runtime.clock());
        let end = socket.has_hung_up().then(|| socket.own_linger_end(clock)).flatten();
        if end.is_some_and(|end| end.has_passed(clock())) {
            router.withdraw(socket, sessions.iter().cloned(), &mut self.journal, now);
        }
    }

    fn new(
        runtime: Arc<dyn Runtime>,
        options: Options,
        state: State,
        congestion: Congestion,
    ) -> Self {
        let Options { workers, registered_log_bytes, page_bytes, policy } = options;
        let storage = Storage::new(state, registered_log_bytes).with_page_bytes(page_bytes);
        let router = Arc::new(Router::new(runtime, &storage, congestion, (workers, page_bytes)));
        let peers = Peers::new(&router, &storage.state);
        let (journal, counters) = (storage.state.conductor_journal(), Counters::default());
        let (rerouting, rings) = Default::default();
        let tracers = Tracers::new(Arc::clone(&router.tracing), Arc::clone(&router.runtime));
        let conductor =
            Self { peers, tracers, rerouting, rings, router, storage, journal, workers, counters };
        conductor.apply(policy);
        conductor
    }

    /// The daemon has shown that it can run on the recovered state.
    pub fn note_recovery_succeeded(&self) {
        let failures = &self.storage.state.root().failed_recoveries;
        if failures.load() != 0 {
            failures.store(0);
        }
    }

    /// Makes one of the workers. Each must be made once, and run from then on.
    pub fn worker(&self, id: WorkerId, now: Instant) -> Worker {
        Worker::new(id, Arc::clone(&self.router), self.storage.state.worker_journal(id), now)
    }

    /// The pool that payload is sent from.
    pub fn pool(&self) -> &Arc<Pool> {
        &self.storage.pool
    }

    fn events(&self) -> &dyn EventLog {
        &*self.router.runtime
    }

    /// Acts on what a worker has said. If that ends a socket, returns the slot that has become free.
    pub fn handle(&mut self, Report(report): Report, now: Instant) -> Option<SocketSlot> {
        match report {
            ReportKind::SessionOpened(session) => self.peers.session_opened(session, now),
            ReportKind::Greeted { key, id, peer } => {
                if self.peers.greeted(key, id, peer, now) {
                    self.rerouting.survey_siblings(key, &self.router, now);
                }
                self.reroute(now);
            }
            ReportKind::VettingDue(id) => self.peers.vet(id, now),
            ReportKind::PathsTold(key) => self.peers.paths_told(key, now),
            ReportKind::StandbyReady { key, id } => self.peers.standby_ready(key, id, now),
            ReportKind::Promoted { key, id } => self.peers.promoted(key, id),
            ReportKind::ReroutingDue => self.reroute(now),
            ReportKind::LinkEnded { key, id, link, reason } => {
                drop(link);
                self.peers.link_ended(key, id, reason, now);
                self.reroute(now);
            }
            ReportKind::RingBusy { socket, registrar } => {
                if let Some(socket) = self.router.sockets.get(socket) {
                    self.rings.add(socket, registrar);
                }
            }
            ReportKind::SocketFinished { socket, regions } => {
                drop(regions);
                self.rings.remove(socket.id());
                return Some(self.retire(&socket));
            }
        }
        None
    }

    fn reroute(&mut self, now: Instant) {
        self.rerouting.advance((&self.router, &self.peers), &mut self.journal, now);
    }

    /// Does what is due about once a second.
    pub fn tick(&mut self, now: Instant) {
        self.rerouting.survey(&self.router, now);
        self.reroute(now);
        self.peers.reap_idle(now);
        let (router, timeouts) = (&*self.router, self.router.network.policy().timeouts);
        let lasting_stalls = router.backpressure.congestion.lasting_stalls();
        for session in router.sessions.all() {
            session.expire(&SessionHost::new(router, &session), &mut self.journal, now);
            // The peers that send to a congested port were told at once. This tells the rest.
            if let Some(&stall) = lasting_stalls.get(&session.key.local) {
                session.send_map_with(stall);
            }
        }
        router.contacts.prune(|key| !router.sessions.siblings(key).is_empty());
        router.local_pairs.expire(now, timeouts.idle_session);
        router.unbound.expire(now);
        self.tracers.expire(now);
        self.rings.tick();
        router.sockets.all().iter().for_each(|socket| socket.trim());
        self.storage.pool.trim();
    }

    // Settings and addresses.

    /// Takes the policy of a reload.
    pub fn set_policy(&mut self, policy: Policy, now: Instant) {
        let (timeouts, before) = (policy.timeouts, self.router.network.policy());
        self.apply(policy);
        self.evict_former_tenants();
        self.peers.review_security(&before.security, now);
        for session in self.router.sessions.all() {
            session.set_timeouts(timeouts);
            // Messages that wait for a reader get the new linger time now, not at the next tick.
            session.expire(&SessionHost::new(&self.router, &session), &mut self.journal, now);
        }
        self.peers.review_links(now);
        self.router.review_all_watches();
    }

    fn apply(&self, policy: Policy) {
        let (pool, limits) = (&self.storage.pool, &policy.limits);
        let budget = |total_bytes, account_bytes| Budget { total_bytes, account_bytes };
        pool.set_budget(Purpose::Send, budget(limits.send_bytes, limits.send_bytes_per_user));
        let overflow = budget(limits.overflow_bytes, limits.overflow_bytes_per_user);
        pool.set_budget(Purpose::Overflow, overflow);
        pool.set_budget(Purpose::Control, CONTROL_BUDGET);
        let own_budgets = policy.tenants.iter().flat_map(|(&id, Tenant { limits, .. })| {
            let tenant = Principal::Tenant(id);
            [
                (Account::Send(tenant), limits.send_bytes_per_user),
                (Account::Overflow(tenant), limits.overflow_bytes_per_user),
            ]
        });
        pool.set_own_budgets(own_budgets.collect());
        self.router.network.set_policy(policy);
    }

    fn evict_former_tenants(&self) {
        let policy = self.router.network.policy();
        for socket in self.router.sockets.all() {
            if socket.endpoint.owner.tenant.is_some_and(|id| !policy.tenants.contains_key(&id)) {
                socket.endpoint.evict(Refusal::TenantRemoved);
            }
        }
    }

    /// Takes the board for a tenant's first socket. It must be all zeros.
    pub fn add_board(&self, tenant: TenantId, board: Memory) {
        self.router.backpressure.change(|it| it.add_board(tenant, board));
    }

    /// Gives up the board of a tenant that the policy no longer has.
    pub fn remove_board(&self, tenant: TenantId) {
        self.router.backpressure.change(|it| it.remove_board(tenant));
    }

    /// The addresses that are served.
    pub fn addresses(&self) -> Addresses {
        self.router.network.addresses().clone()
    }

    /// Whether `host` has a transport.
    pub fn serves(&self, host: Host) -> bool {
        self.router.network.addresses().transport(host).is_some()
    }

    /// Takes the host's addresses as they are now. It is cheap if nothing has changed.
    pub fn set_addresses(&mut self, addresses: Addresses, now: Instant) {
        let before = self.addresses();
        if before == addresses {
            return;
        }
        for host in before.networked.keys().filter(|host| !addresses.networked.contains_key(host)) {
            self.events().note(Topic::Device, host, "no longer served");
        }
        for (host, served @ (transport, device)) in &addresses.networked {
            if before.networked.get(host) != Some(served) {
                let on = device.as_ref().map(|device| format!(" on {device}")).unwrap_or_default();
                self.events().note(Topic::Device, host, format_args!("served by {transport}{on}"));
            }
        }
        self.router.backpressure.change(|it| it.redraw_tenants(addresses.loopback_is_split));
        self.router.network.set_addresses(addresses);
        self.peers.review_links(now);
        self.rerouting.survey(&self.router, now);
        self.reroute(now);
        self.router.review_all_watches();
    }

    /// Gives up all that sockets have queued for `peer`, and tells them.
    pub fn purge(&mut self, peer: IpAddr) -> admin::Purged {
        let (router, mut purged) = (&*self.router, admin::Purged::default());
        // First what a limit holds up in the rings, since it would take the room that is freed next.
        for socket in router.sockets.all() {
            let _ = socket.send.cancel_untaken(peer.into(), None);
        }
        for session in router.sessions.all().iter().filter(|it| it.key.remote.ip() == peer) {
            let count = session.purge(&SessionHost::new(router, session), &mut self.journal);
            self.events().warn(
                Topic::Link,
                session.key,
                format_args!("{count} messages purged by the administrator"),
            );
            (purged.sessions, purged.messages) = (purged.sessions + 1, purged.messages + count);
        }
        purged
    }

    /// Has sessions leave the paths that start at these addresses, or lets them return.
    pub fn drain(
        &mut self,
        hosts: &[Host],
        is_drained: bool,
        now: Instant,
    ) -> Result<(), TooManyDrains> {
        let all: BTreeSet<_> = self.peers.drained.iter().chain(hosts).collect();
        if is_drained && all.len() > MAX_DRAINS {
            return Err(TooManyDrains);
        }
        for &host in hosts {
            self.storage.state.set_drained(host, is_drained);
            self.events().note(
                Topic::Device,
                host,
                if is_drained { "drained" } else { "no longer drained" },
            );
        }
        self.peers.drained = self.storage.state.drained().collect();
        self.peers.review_links(now);
        Ok(())
    }

    /// The addresses that are drained.
    pub fn drained(&self) -> &BTreeSet<Host> {
        &self.peers.drained
    }

    /// The addresses that had RDMA when one of the present sockets was bound to them.
    pub fn former_rdma_hosts(&self) -> BTreeSet<Host> {
        let bindings = self.router.sockets.all().into_iter().filter_map(|it| it.endpoint.binding());
        bindings.filter(|it| it.transport == Transport::Rdma).map(|it| it.host).collect()
    }

    /// Takes, once, what watches the host's addresses. Without it, those last given are taken as true.
    pub fn set_lookout(&self, lookout: Arc<dyn Lookout>) {
        self.router.network.set_lookout(lookout);
    }

    /// Takes the HCA of each address that one serves.
    pub fn set_registrars(&self, registrars: BTreeMap<Host, Arc<dyn Registrar>>) {
        self.router.network.set_registrars(registrars);
    }

    // Sockets.

    /// The slot for a new socket of `user`, if the limits admit one and fewer than `room` exist.
    pub fn socket_vacancy(&self, user: Principal, room: usize) -> Result<SocketSlot, Refusal> {
        let policy = self.router.network.policy();
        let limits = policy.limits_of(user);
        self.router.sockets.vacancy(user, limits.sockets.min(room), limits.sockets_per_user)
    }

    /// Whether `user` has a socket whose slot will be free as soon as its worker has seen to it.
    pub fn has_closing_socket(&self, user: Principal) -> bool {
        self.router.sockets.all().iter().any(|socket| {
            socket.endpoint.owner.principal() == user
                && socket.has_hung_up()
                && !socket.is_lingering()
                && (socket.send.is_drained() || socket.send.is_given_up())
        })
    }

    /// Drops what is left in the ring of one of `user`'s closed sockets, so that its slot is soon
    /// free for a new one. Those that wait for a dead peer go first. Says whether there was one.
    pub fn evict_closed_socket(&self, user: Principal) -> bool {
        let sockets = self
            .router
            .sockets
            .all()
            .into_iter()
            .filter(|it| it.endpoint.owner.principal() == user);
        let held_up = sockets.filter_map(|it| {
            Some((it.send.is_left_throttled().or(it.is_lingering().then_some(false))?, it))
        });
        let chosen = held_up.min_by_key(|(is_throttled, socket)| (!is_throttled, socket.id()));
        chosen.inspect(|(_, socket)| {
            let text = "it is closed, and what a limit has held up in its ring, or its own linger time \
                        has kept, is dropped to make room for a new socket";
            socket.endpoint.warn(text);
            socket.send.give_up();
        })
        .is_some()
    }

    /// Records that a limit has refused a process a socket.
    pub fn note_refused_socket(&self, pid: u32, refusal: Refusal) {
        self.counters.add(Counter::QuotaHits, 1);
        self.events().warn(Topic::Socket, format_args!("pid {pid}"), refusal);
    }

    /// Makes a socket in a vacant slot. The client's mapping must be all zeros.
    pub fn create_socket(&self, slot: SocketSlot, owner: Owner, client: Client) -> NewSocket {
        let socket =
            Arc::new(Socket::create(self.services(slot, owner.tenant), slot, owner, client));
        self.router.sockets.insert(&socket);
        NewSocket(socket)
    }

    /// Gives a new socket to its worker. If its client could not be `answered`, it is closed there.
    pub fn adopt(&self, NewSocket(socket): NewSocket, answered: bool) {
        if answered {
            crash::step();
            socket.note_answered();
        } else {
            socket.endpoint.notifier.hang_up();
        }
        self.counters.add(Counter::SocketsOpened, 1);
        self.hand_to_worker(socket, Vec::new());
    }

    /// Frees the slot of a new socket that could not be kept for the next daemon.
    pub fn abandon(&self, NewSocket(socket): NewSocket) {
        self.retire(&socket);
    }

    /// The open socket whose client's end has this inode and cookie.
    pub fn find_socket(&self, inode: u64, cookie: u64) -> Option<SocketSlot> {
        let mut open = self.router.sockets.all().into_iter().filter(|it| !it.receive.is_closed());
        let is_it = |owner: &Owner| (owner.inode, owner.cookie) == (inode, cookie);
        open.find(|socket| is_it(&socket.endpoint.owner)).map(|socket| socket.id().slot())
    }

    fn services(&self, slot: SocketSlot, tenant: Option<TenantId>) -> Services<'_> {
        let runtime = &self.router.runtime;
        Services {
            storage: &self.storage,
            board: self.router.backpressure.congestion.board_of(tenant),
            worker: Waker::new(runtime.clone(), slot.worker(self.workers), Task::Socket(slot)),
            events: runtime.clone(),
        }
    }

    fn hand_to_worker(&self, socket: Arc<Socket>, sessions: Vec<Arc<Session>>) {
        let worker = socket.id().slot().worker(self.workers);
        self.router.runtime.command(worker, Command(CommandKind::Adopt { socket, sessions }));
    }

    fn retire(&self, socket: &Socket) -> SocketSlot {
        socket.erase();
        self.router.sockets.remove(socket.id());
        self.router.watchers.remove(socket.id());
        self.counters.absorb(&socket.all_counters());
        socket.id().slot()
    }

    // Status.

    /// Adds the engine's pools, sessions, sockets and counters to `status`. The totals include
    /// what the runtime has counted.
    pub fn report(&self, runtime_counters: &Counters, status: &mut admin::Status, now: Instant) {
        let totals = Counters::default();
        [runtime_counters, &self.counters].into_iter().for_each(|counters| totals.absorb(counters));
        status::report(&self.router, &self.peers, &self.storage.pool, (totals, now), status);
    }

    /// Adds only what is a `tenant`'s own, and removes the addresses that it may not bind.
    pub fn report_to(&self, tenant: TenantId, status: &mut admin::Status, now: Instant) {
        tenant_status::report((&self.router, &self.peers, &self.storage.pool), tenant, status, now);
    }

    /// The oldest messages in one kind of queue: all of them, or those of one `tenant`.
    pub fn messages(&self, queue: admin::Queue, tenant: Option<TenantId>) -> Vec<admin::Message> {
        status::messages(&self.router, queue, tenant)
    }

    // Stopping.

    /// Leaves messages in their rings from now on, for the next daemon to take.
    pub fn close_intake(&self) {
        self.router.intake_closed.store(true, Relaxed);
    }

    /// Whether stopping now would leave nothing waiting that could have been sent. Once the intake
    /// is closed, what is in a ring or has no link is the next daemon's to send.
    pub fn is_flushed(&self) -> bool {
        let Router { sockets, sessions, intake_closed, .. } = &*self.router;
        let has_successor = intake_closed.load(Relaxed);
        (has_successor || sockets.all().iter().all(|socket| socket.send.is_drained()))
            && sessions
                .all()
                .iter()
                .all(|it| !it.has_messages() || has_successor && it.peer().is_none())
    }
}

#[cfg(test)]
mod tests;

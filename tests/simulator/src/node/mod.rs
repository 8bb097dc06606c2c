//! A host that runs rdsd: the real engine, and what the daemon's runtime and its service manager
//! would do around it.

mod threads;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, Release};

use fastrand::Rng;
use rds_proto::client::Board;
use rds_proto::counters::Counters;
use rds_proto::{Host, Transport, admin};
use rdsd_base::{Dialler, Link, LinkId, LinkKey, Outbox, Part, Policy, Registrar};
use rdsd_engine::{Conductor, MIN_INCARNATION, Options};
use rdsd_fakes::crash::kill_after;
use rdsd_fakes::{FakeConnection, FakeHca, state_memory, zeroed};
use rdsd_queues::{Pools, Wake};
use rdsd_store::layout::Owner;
use rdsd_store::{
    BlockIndex, Memory, SessionKey, SocketSlot, State, TenantId, Uid, WorkerId, crash,
};

use self::threads::WorkerThread;
use crate::cable::CableFault;
use crate::clock::{MILLISECOND, Micros};
use crate::keys::tapped;
use crate::link::{Observer, Tap, TcpLink};
use crate::nat::Nat;
use crate::pace::Pace;
use crate::post::Post;
use crate::queue_pair::Chunks;
use crate::rails::{Multipath, PathsSetting, rail_of, second_rail_host};
use crate::rdma_link::RdmaLink;
use crate::{CableEnd, Clock};

/// What a daemon has left in its descriptor store.
pub(crate) struct Stored {
    pub state: State,
    state_memory: Memory,
    board: Memory,
    tenants_boards: BTreeMap<TenantId, Memory>,
    pub sockets: BTreeMap<SocketSlot, Arc<FakeConnection>>,
}

/// How far a daemon is with a SIGTERM.
#[derive(Clone, Copy)]
enum Stopping {
    Flushing { until: Micros },
    ClosingLinks,
}

/// A running process.
pub(crate) struct Daemon {
    pub engine: Conductor,
    workers: Vec<WorkerThread>,
    post: Arc<Post>,
    hca: Arc<FakeHca>,
    pools: Pools<Chunks>,
    /// Set by a worker that wants more frames.
    wants_frames: Arc<AtomicBool>,
    /// When the conductor will have registered them.
    refill_at: Option<Micros>,
    pace: Pace,
    next_tick: Micros,
    stopping: Option<Stopping>,
}

impl Daemon {
    /// The blocks that its outboxes refer to.
    pub fn outbox_blocks(&self) -> impl Iterator<Item = BlockIndex> {
        let outboxes = self.workers.iter().flat_map(|worker| worker.engine.outboxes());
        outboxes.flat_map(Outbox::parts).filter_map(|part| match part {
            Part::Logged(block, _) => Some(block.index()),
            Part::Staged(_) | Part::Lent(..) => None,
        })
    }

    /// When the device will have answered the first errand.
    fn errand_ends_at(&self) -> Option<Micros> {
        self.post.errands.lock().front().map(|(due, _)| due + self.pace.registration)
    }
}

/// A host with one daemon, which is started again whenever it ends.
pub struct Node {
    /// The address that it starts with, and keeps.
    pub host: Host,
    /// All its addresses. The daemon learns of a change from [`Node::announce_addresses`].
    pub(crate) hosts: BTreeSet<Host>,
    /// How its daemon knows the first of them.
    pub(crate) nat: Nat,
    /// The transport of all of them.
    pub(crate) transport: Transport,
    /// If not, the addresses are still on the host, but none is served.
    pub(crate) has_device: bool,
    pub(crate) multipath: Multipath,
    /// Whether each of its two rails has a carrier.
    pub(crate) carriers: [bool; 2],
    /// Whether it can only dial, because connections to its address reach another host.
    pub(crate) is_second_daemon: bool,
    /// If set, the daemon is killed once it has passed this many more crash points.
    pub fatal_step: Option<u64>,
    /// How many crash points its daemons have passed. While this stays the same, so does the state.
    pub(crate) steps: u64,
    /// The ends of cables that it has not closed.
    pub(crate) ends: Vec<CableEnd>,
    /// The last queue pair that a daemon was given.
    latest_rdma_link: Option<(SessionKey, LinkId)>,
    pub(crate) tap: Tap,
    pub(crate) stored: Stored,
    pub(crate) daemon: Option<Daemon>,
    /// Nothing of the daemon runs before this, because it is stopped or has yet to start.
    pub(crate) resumes_at: Micros,
    /// The conductor alone does nothing before this.
    pub(crate) conductor_resumes_at: Micros,
    pub(crate) policy: Policy,
    /// The sums of the counters of its daemons that have ended.
    pub(crate) past_counters: BTreeMap<String, u64>,
    pub(crate) crashes: u64,
    /// That of its next daemon, unless the seed is to choose.
    pub(crate) pace: Option<Pace>,
    is_new: bool,
    links_made: u64,
    clock: Clock,
    rng: Rng,
}

impl Stored {
    fn new(rng: &mut Rng) -> Self {
        let (state_memory, board) = (state_memory(), zeroed(size_of::<Board>()));
        let state = State::create(state_memory.clone(), rng.u64(MIN_INCARNATION..));
        Self {
            state,
            state_memory,
            board,
            tenants_boards: BTreeMap::new(),
            sockets: BTreeMap::new(),
        }
    }
}

impl Node {
    /// A host whose daemon has just started from nothing.
    pub fn new(
        host: Host,
        transport: Transport,
        policy: Policy,
        clock: &Clock,
        mut rng: Rng,
    ) -> Self {
        let mut node = Self {
            host,
            hosts: [host].into(),
            nat: Nat { public: host, private: host },
            transport,
            has_device: true,
            multipath: Multipath::default(),
            carriers: [true; 2],
            is_second_daemon: false,
            fatal_step: None,
            steps: 0,
            ends: Vec::new(),
            latest_rdma_link: None,
            tap: Tap::default(),
            stored: Stored::new(&mut rng),
            daemon: None,
            resumes_at: 0,
            conductor_resumes_at: 0,
            policy,
            past_counters: BTreeMap::new(),
            crashes: 0,
            pace: None,
            is_new: true,
            links_made: 0,
            clock: clock.clone(),
            rng,
        };
        node.start();
        node
    }

    /// The board that its clients have.
    pub fn board(&self) -> &Memory {
        let tenants = self.tenant().and_then(|id| self.stored.tenants_boards.get(&id));
        tenants.unwrap_or(&self.stored.board)
    }

    /// If its policy has a tenant, all its programs are that one's.
    fn tenant(&self) -> Option<TenantId> {
        self.policy.tenants.keys().next().copied()
    }

    /// Whether the daemon is there and is not stopped.
    pub fn is_running(&self) -> bool {
        self.daemon.is_some() && self.resumes_at <= self.clock.now()
    }

    /// Runs `code` in the daemon. Gives none if there is no daemon, or if it is killed meanwhile.
    pub(crate) fn call<T>(
        &mut self,
        code: impl FnOnce(&mut Daemon, &mut Stored) -> T,
    ) -> Option<T> {
        let mut daemon = self.daemon.take()?;
        let result = self.killable(|stored| code(&mut daemon, stored));
        self.daemon = Some(daemon);
        if result.is_none() {
            self.kill();
        }
        result
    }

    fn killable<T>(&mut self, code: impl FnOnce(&mut Stored) -> T) -> Option<T> {
        let allowed = self.fatal_step.unwrap_or(u64::MAX);
        let mut left = Some(allowed);
        let result = kill_after(&mut left, || code(&mut self.stored));
        self.steps += allowed - left.unwrap_or(0);
        self.fatal_step = self.fatal_step.and(left);
        if result.is_err() {
            self.clock.trace(format_args!("{} dies at a crash point", self.host));
            (self.steps, self.crashes) = (self.steps + 1, self.crashes + 1);
        }
        result.ok()
    }

    /// Ends the daemon as `kill -9` does. Another starts soon, and sometimes dies in its recovery.
    pub fn kill(&mut self) {
        self.ends.iter().for_each(|end| end.own().disturbed = true);
        self.exit();
        self.fatal_step = (self.rng.u8(..4) == 0).then(|| self.rng.u64(..30));
    }

    /// Breaks all its cables. Their other ends find out after `span`.
    pub(crate) fn cut_links(&self, span: Micros) {
        self.ends.iter().filter(|end| !end.own().closed).for_each(|end| end.cut(0, span));
    }

    /// Has the connection manager report that the peer has disconnected the latest queue pair, which
    /// itself shows nothing of that. Says whether there has been one.
    pub(crate) fn report_disconnect(&mut self) -> bool {
        let Some((key, id)) = self.latest_rdma_link.take() else { return false };
        let (fault, now) = (CableFault::Closed.into(), self.clock.instant());
        self.call(|daemon, _| daemon.engine.peers.lost(key, id, fault, now)).is_some()
    }

    fn exit(&mut self) {
        for (name, count) in self.status().counters {
            // Clients keep some of the counters, and a fuzzer makes those huge.
            let sum = self.past_counters.entry(name).or_default();
            *sum = sum.saturating_add(count);
        }
        if let Some(daemon) = self.daemon.take() {
            daemon.post.clear();
        }
        self.stored.sockets.values().for_each(|socket| socket.wire().watcher = None);
        self.resumes_at = self.clock.now() + self.rng.u64(..30 * MILLISECOND);
    }

    /// Sends the daemon SIGTERM.
    pub(crate) fn restart(&mut self) {
        let until = self.clock.now() + self.policy.timeouts.shutdown.as_micros() as Micros;
        self.call(|daemon, _| {
            daemon.engine.close_intake();
            daemon.stopping.get_or_insert(Stopping::Flushing { until });
        });
    }

    /// Ends the daemon together with its descriptor store, which hangs up on every client.
    pub(crate) fn lose_store(&mut self) {
        self.kill();
        self.stored.sockets.values().for_each(|socket| socket.close());
        (self.stored, self.is_new) = (Stored::new(&mut self.rng), true);
        self.steps += 1;
    }

    fn start(&mut self) {
        let pace = self.pace.clone().unwrap_or_else(|| Pace::any(&mut self.rng));
        let (workers, now) = (pace.workers, self.clock.instant());
        let post = Arc::new(Post::new(self.host, workers, self.clock.clone(), self.rng.fork()));
        let registered_log_bytes = pace.rdma.registered_log_bytes as usize;
        let options = Options {
            workers,
            registered_log_bytes,
            page_bytes: 4096,
            policy: tapped(self.policy.clone(), &self.tap),
        };
        let engine = if std::mem::take(&mut self.is_new) {
            let Stored { state, board, .. } = &self.stored;
            Some(Conductor::create(post.clone(), options, state.clone(), board.clone()))
        } else {
            self.killable(|Stored { state_memory, board, tenants_boards, sockets, .. }| {
                let state = State::open(state_memory.clone()).expect("the state opens");
                let client_in = |slot| Ok(sockets.get(&slot).map(FakeConnection::client));
                let stored = (state.clone(), board.clone(), tenants_boards.clone());
                let engine = Conductor::recover(post.clone(), options, stored, client_in, now);
                sockets.retain(|&slot, _| state.socket(slot).id.load().is_some());
                engine.expect("the state can be recovered")
            })
        };
        let Some(engine) = engine else {
            post.clear();
            return self.kill();
        };
        let wants_frames = Arc::<AtomicBool>::default();
        let flag = Arc::clone(&wants_frames);
        let wake: Wake = Arc::new(move || flag.store(true, Relaxed));
        let thread = |id| WorkerThread::new(engine.worker(WorkerId(id), now));
        self.daemon = Some(Daemon {
            workers: (0..workers).map(thread).collect(),
            engine,
            post,
            hca: FakeHca::new(self.rng.u32(1..1 << 31), pace.has_memlock_to_spare),
            pools: Pools::new(&pace.rdma, Chunks::default, &wake),
            wants_frames,
            refill_at: None,
            pace,
            next_tick: self.clock.now(),
            stopping: None,
        });
        self.announce_addresses();
    }

    /// Tells the daemon which addresses the host has, and how they are served.
    pub(crate) fn announce_addresses(&mut self) {
        let on_host: BTreeSet<_> = self.hosts.iter().map(|&host| self.nat.inward(host)).collect();
        let (transport, now) = (self.transport, self.clock.instant());
        let (has_device, first) = (self.has_device, self.nat.inward(self.host));
        let addresses =
            self.multipath.addresses((first, on_host), (transport, has_device), self.carriers);
        self.call(|Daemon { engine, hca, .. }, _| {
            let on_hca =
                addresses.networked.keys().filter(|_| transport == Transport::Rdma && has_device);
            let registrar: Arc<dyn Registrar> = hca.clone();
            engine.set_registrars(on_hca.map(|&host| (host, registrar.clone())).collect());
            engine.set_addresses(addresses, now);
        });
    }

    /// Whether a connection to `host` reaches it.
    pub(crate) fn owns(&self, host: Host) -> bool {
        !self.is_second_daemon && self.has(host)
    }

    pub(crate) fn has(&self, host: Host) -> bool {
        self.hosts.contains(&host)
            || self.multipath.paths != PathsSetting::Off && host == self.rail_host(1)
    }

    /// Its first address on a rail.
    pub fn rail_host(&self, rail: usize) -> Host {
        [self.host, second_rail_host(self.nat.inward(self.host))][rail]
    }

    /// Whether packets pass the interface that has `host`.
    pub(crate) fn has_carrier(&self, host: Host) -> bool {
        self.carriers[rail_of(host)]
    }

    /// Has the operator drain all its addresses on a rail, or undo that.
    pub(crate) fn drain(&mut self, rail: usize, is_drained: bool) {
        let all = self.hosts.iter().map(|&host| self.nat.inward(host)).chain([self.rail_host(1)]);
        let (hosts, now) =
            (all.filter(|&host| rail_of(host) == rail).collect::<Vec<_>>(), self.clock.instant());
        self.call(|daemon, _| daemon.engine.drain(&hosts, is_drained, now).expect("there is room"));
    }

    /// Whether its daemon is there but stopped, and so cannot be told anything.
    pub(crate) fn is_paused(&self) -> bool {
        self.daemon.is_some() && !self.is_running()
    }

    /// Whether a peer's request for a link would get an answer.
    pub(crate) fn is_listening(&self, link: LinkKey) -> bool {
        let falls_back = self.multipath.tcp_fallback && self.transport == Transport::Rdma;
        let is_served = self.has_device && self.transport == link.path.transport
            || falls_back && link.path.transport == Transport::Tcp;
        self.is_running() && is_served && (link.call.is_none() || self.multipath.is_on())
    }

    /// Changes the policy, and has the daemon reload it.
    pub fn reload(&mut self, mut policy: Policy) {
        policy.tenants.values_mut().for_each(|tenant| tenant.limits = policy.limits.clone());
        self.policy = policy.clone();
        let (now, policy) = (self.clock.instant(), tapped(policy, &self.tap));
        self.call(|daemon, _| daemon.engine.set_policy(policy, now));
    }

    /// What `rdsctl status` would show of the engine.
    pub fn status(&self) -> admin::Status {
        let mut status = admin::Status::default();
        self.daemon.iter().for_each(|it| {
            it.engine.report(&Counters::default(), &mut status, self.clock.instant())
        });
        status
    }

    /// Opens a socket for a program of `user`, unless the daemon refuses or dies before it answers.
    pub fn attach(&mut self, user: Uid) -> Option<Arc<FakeConnection>> {
        let (connection, mut answered) = (FakeConnection::new(), false);
        connection.is_released.store(self.steps.is_multiple_of(3), Release);
        let tenant = self.tenant();
        self.call(|Daemon { engine, .. }, stored| {
            if let Some(id) = tenant.filter(|id| !stored.tenants_boards.contains_key(id)) {
                let board = zeroed(size_of::<Board>());
                engine.add_board(id, board.clone());
                stored.tenants_boards.insert(id, board);
            }
            let owner = Owner { uid: user, tenant, pid: 1, inode: 0, cookie: 0, command: [0; 16] };
            let Ok(slot) = engine.socket_vacancy(owner.principal(), usize::MAX) else { return };
            let socket = engine.create_socket(slot, owner, connection.client());
            stored.sockets.insert(slot, connection.clone());
            crash::step();
            connection.mapping().header.signals.attached.store(1, Release);
            answered = true;
            engine.adopt(socket, true);
        });
        answered.then_some(connection)
    }

    /// Has the engine admit a peer's request for a link, and gives it this end of the cable.
    pub fn accept(&mut self, key: SessionKey, end: CableEnd) {
        let key = LinkKey::direct(key, end.transport());
        let (own_key, now) = (self.nat.inward_link(key), self.clock.instant());
        self.call(|daemon, _| daemon.engine.peers.admit(own_key, now));
        self.establish((key, Dialler::Peer), None, end);
    }

    /// Tells the engine that a link has been made on this end of a cable.
    pub(crate) fn establish(
        &mut self,
        (key, dialler): (LinkKey, Dialler),
        worker: Option<WorkerId>,
        end: CableEnd,
    ) {
        self.links_made += 1;
        self.ends.push(end.clone());
        let (id, now) = (LinkId(self.links_made), self.clock.instant());
        let key = self.nat.inward_link(key);
        if end.transport() == Transport::Rdma {
            self.latest_rdma_link = Some((key.session, id));
        }
        let observer = Observer { key: key.session, end: end.clone(), tap: self.tap.clone() };
        let given = self.call(|Daemon { engine, hca, pools, pace, .. }, _| {
            let link: Box<dyn Link> = if end.transport() == Transport::Rdma {
                let memory = (hca.clone(), engine.pool().clone());
                let first = pools.first_frames().expect("the pools have room");
                pools.refill();
                Box::new(RdmaLink::new(observer, memory, first, &pace.rdma, worker))
            } else {
                Box::new(TcpLink(observer, Default::default()))
            };
            engine.peers.established((key, dialler), id, link, now);
        });
        if given.is_none() {
            end.close();
        }
    }

    /// The memory of the frames that its links hold.
    pub(crate) fn frame_bytes(&self) -> u64 {
        let pools =
            self.daemon.iter().flat_map(|it| [&it.pools.send, &it.pools.receive, &it.pools.wide]);
        pools.map(|pool| pool.used_bytes()).sum()
    }

    /// How many regions are registered with its HCA.
    pub fn registrations(&self) -> usize {
        self.daemon.as_ref().map_or(0, |daemon| daemon.hca.registrations())
    }

    /// Whether the daemon has been told to stop, and so takes no new clients or links.
    pub(crate) fn is_stopping(&self) -> bool {
        self.daemon.as_ref().is_some_and(|it| matches!(it.stopping, Some(Stopping::ClosingLinks)))
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.daemon.iter().for_each(|daemon| daemon.post.clear());
    }
}

//! The conductor: the main thread, which owns lifecycles and makes every slow call.

mod clients;
mod listener;
mod network;
mod peers;
mod recovery;
mod status;
mod store;

use std::collections::HashMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Context;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rds_proto::Host;
use rds_proto::session::ACK_DELAY;

use self::clients::Clients;
use self::listener::Listener;
use self::network::Network;
use self::peers::Peers;
use self::store::Inherited;
use crate::events::Topic;
use crate::inbox::{INBOX_TOKEN, Inbox};
use crate::pool::{Budget, Purpose};
use crate::service::Manager;
use crate::session::patience;
use crate::settings::Settings;
use crate::shared::Shared;
use crate::state::Journal;
use crate::worker::{self, Command, Report};

const SIGNALS: Token = Token(0);
const LISTENER: Token = Token(1);
const ADDRESSES: Token = Token(2);
const TCP: Token = Token(3);
const RDMA: Token = Token(4);
/// Connections that have yet to say what they want have this token and those above.
const FIRST_CLIENT: usize = 5;

const TICK: Duration = Duration::from_secs(1);
/// A recovery counts as a success after this long, or once it has answered for status.
const PROBATION: Duration = Duration::from_secs(10);
const FLUSH_CHECK: Duration = Duration::from_millis(2);
/// What one session's pings and pongs may take, and all sessions'.
const CONTROL_BUDGET: Budget = Budget { total_bytes: 256 << 20, user_bytes: 1 << 20 };

/// The running daemon.
pub struct Conductor {
    shared: Arc<Shared>,
    manager: Manager,
    poll: Poll,
    events: Events,
    signals: SignalFd,
    journal: Journal,
    listener: Listener,
    clients: Clients,
    peers: Peers,
    network: Network,
    workers: Vec<JoinHandle<()>>,
    /// Set by each worker when asked, for the watchdog.
    signs_of_life: Vec<Arc<AtomicBool>>,
    /// Each congested host's latest stall, as of the last tick.
    last_stalls: HashMap<Host, u64>,
    started: Instant,
    next_tick: Instant,
    next_network_deadline: Option<Instant>,
}

/// One thread's death must not leave the rest serving: the process goes, and recovery takes over.
fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

fn apply_budgets(shared: &Shared) {
    let (pool, limits) = (&shared.storage.pool, &shared.settings().limits);
    let budget = |total_bytes, user_bytes| Budget { total_bytes, user_bytes };
    pool.set_budget(Purpose::Send, budget(limits.send_bytes, limits.send_bytes_per_user));
    pool.set_budget(
        Purpose::Overflow,
        budget(limits.overflow_bytes, limits.overflow_bytes_per_user),
    );
    pool.set_budget(Purpose::Control, CONTROL_BUDGET);
}

impl Conductor {
    /// Recovers whatever the store kept, opens devices and listeners, and starts the workers.
    ///
    /// It blocks the signals that the daemon handles, so no thread may have been started before.
    pub fn start(
        settings: Settings,
        manager: Manager,
        inherited: Vec<(String, OwnedFd)>,
    ) -> anyhow::Result<Self> {
        abort_on_panic();
        let handled: SigSet =
            [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP].into_iter().collect();
        handled.thread_block()?;
        let signals =
            SignalFd::with_flags(&handled, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        let poll = Poll::new()?;
        poll.registry().register(
            &mut SourceFd(&signals.as_raw_fd()),
            SIGNALS,
            Interest::READABLE,
        )?;

        let mut inherited = Inherited::sort(inherited);
        let listener = Listener::open(&settings.socket, inherited.listener.take(), &manager)?;
        let worker_polls = (0..settings.workers.count).map(|_| Poll::new());
        let worker_polls = worker_polls.collect::<Result<Vec<_>, _>>()?;
        let inboxes = recovery::Inboxes {
            conductor: Arc::new(Inbox::new(&poll)?),
            workers: worker_polls
                .iter()
                .map(|p| Inbox::new(p).map(Arc::new))
                .collect::<Result<_, _>>()?,
        };
        let (shared, recovered) = recovery::open(settings, &inboxes, &manager, inherited)
            .context("cannot make the daemon's state")?;
        let shared = Arc::new(shared);
        apply_budgets(&shared);
        if shared.settings().rdma.huge_pages {
            shared.storage.pool.prefer_huge_pages().context("cannot ask for huge pages")?;
        }

        let mut peers = Peers::new(&shared);
        let network = Network::open(&shared, poll.registry(), &mut peers)?;
        // A mistake is best told at once. But with clients to serve, any service beats none.
        if !recovered {
            if let Some(problem) = network.tcp_problems().into_iter().next() {
                anyhow::bail!(problem);
            }
            store::lodge_state(&manager, &shared)?;
        }
        let listener = listener.keep(&manager, poll.registry())?;
        let workers = worker_polls.into_iter().enumerate();
        let workers = workers.map(|(index, poll)| worker::spawn(&shared, index, poll));
        let workers = workers.collect::<Result<Vec<_>, _>>()?;
        Ok(Self {
            journal: Journal::for_conductor(&shared.storage.state),
            clients: Clients::default(),
            signs_of_life: workers.iter().map(|_| Arc::new(AtomicBool::new(true))).collect(),
            events: Events::with_capacity(256),
            last_stalls: HashMap::new(),
            started: Instant::now(),
            next_tick: Instant::now(),
            next_network_deadline: None,
            shared,
            manager,
            poll,
            signals,
            listener,
            peers,
            network,
            workers,
        })
    }

    /// Serves until SIGTERM or SIGINT. On SIGHUP, `reload` may return new settings.
    pub fn run(
        mut self,
        mut reload: impl FnMut(&Settings) -> Option<Settings>,
    ) -> anyhow::Result<()> {
        let socket = self.shared.settings().socket.clone();
        self.shared.events.note(
            Topic::Daemon,
            "rdsd",
            format_args!("ready at {}", socket.display()),
        );
        self.manager.ready();
        loop {
            if !self.turn(None) {
                continue;
            }
            while let Some(signal) = self.signals.read_signal()? {
                if signal.ssi_signo != Signal::SIGHUP as u32 {
                    self.stop();
                    return Ok(());
                }
                self.manager.reloading();
                if let Some(settings) = reload(&self.shared.settings()) {
                    self.reconfigure(settings);
                }
                self.manager.ready();
            }
        }
    }

    /// Waits for something to happen, until `limit` at most, and deals with it. Says whether a
    /// signal has come.
    fn turn(&mut self, limit: Option<Instant>) -> bool {
        let deadlines = [
            Some(self.next_tick),
            self.next_network_deadline,
            self.peers.next_dial(),
            self.clients.backlog_at,
            limit,
        ];
        let earliest = deadlines.into_iter().flatten().min();
        let timeout = earliest.map(|at| at.saturating_duration_since(Instant::now()));
        self.shared.conductor.wait(&mut self.poll, &mut self.events, timeout);

        let now = Instant::now();
        self.read_reports(now);
        let mut signalled = false;
        let tokens: Vec<Token> = self.events.iter().map(|event| event.token()).collect();
        for token in tokens {
            match token {
                SIGNALS => signalled = true,
                LISTENER => self.clients.backlog_at = Some(now),
                ADDRESSES => self.network.rescan(&mut self.peers),
                TCP | RDMA | INBOX_TOKEN => {}
                Token(client) => self.hear_client(client - FIRST_CLIENT),
            }
        }
        if self.clients.backlog_at.is_some_and(|at| at <= now) {
            self.accept_clients(now);
        }
        if now >= self.next_tick {
            self.tick(now);
        }
        self.next_network_deadline = self.network.poll(now, &mut self.peers);
        signalled
    }

    fn read_reports(&mut self, now: Instant) {
        let mut reports = Vec::new();
        self.shared.conductor.collect(&mut reports);
        for report in reports {
            match report {
                Report::SessionOpened(session) => self.peers.session_opened(session, now),
                Report::Greeted { key, id, peer } => self.peers.greeted(key, id, peer, now),
                Report::LinkEnded { key, id, link, reason } => {
                    drop(link);
                    self.peers.link_ended(key, id, reason, now);
                }
                Report::SocketFinished(socket) => self.forget_socket(&socket),
            }
        }
    }

    fn tick(&mut self, now: Instant) {
        let watchdog = self.manager.watchdog_interval();
        self.next_tick = now + watchdog.map_or(TICK, |interval| TICK.min(interval));
        if watchdog.is_some() {
            self.feed_watchdog();
        }
        if now - self.started >= PROBATION {
            recovery::succeeded(&self.shared);
        }
        self.network.serve(&mut self.peers);
        self.peers.reap_idle(now);
        self.clients.expire(now);
        let (shared, connect_timeout) = (&self.shared, self.shared.settings().timeouts.connect);
        // Those who send to a congested port are told at once, and the rest once it has lasted.
        let stalls = shared.congestion.last_stalls();
        for session in shared.sessions.all() {
            session.end_lingering(shared, &mut self.journal, now);
            session.expire_transfers(now, connect_timeout);
            let stall = stalls.get(&session.key.local);
            if let Some(&stall) =
                stall.filter(|_| stall == self.last_stalls.get(&session.key.local))
            {
                session.send_map_with(stall);
            }
        }
        self.last_stalls = stalls;
        shared.sessions.expire_local_pairs(now, shared.settings().timeouts.idle_session);
        shared.sockets.all().iter().for_each(|socket| socket.trim());
        shared.storage.pool.trim();
    }

    fn feed_watchdog(&self) {
        if self.signs_of_life.iter().all(|alive| alive.load(Relaxed)) {
            self.manager.feed_watchdog();
            for (alive, worker) in self.signs_of_life.iter().zip(&self.shared.workers) {
                alive.store(false, Relaxed);
                worker.post(Command::ShowLife(Arc::clone(alive)));
            }
        }
    }

    fn reconfigure(&mut self, settings: Settings) {
        let shared = &self.shared;
        let patience = patience(&settings.timeouts);
        *shared.settings.write() = Arc::new(settings);
        shared.routing_version.fetch_add(1, Release);
        apply_budgets(shared);
        for session in shared.sessions.all() {
            session.lock().machine.set_patience(patience);
            session.kick();
        }
        self.network.reconfigure(&mut self.peers);
        self.peers.review_links(Instant::now());
        shared.events.note(Topic::Daemon, "rdsd", "settings reloaded");
    }

    /// Whether stopping now would leave nothing waiting that could have been sent.
    fn is_flushed(&self) -> bool {
        let shared = &self.shared;
        // With a store, what cannot leave now is the next daemon's to send.
        let carried_over = self.manager.has_store();
        let sessions = shared.sessions.all();
        (carried_over || shared.sockets.all().iter().all(|socket| socket.is_drained()))
            && sessions
                .iter()
                .map(|session| session.lock())
                .all(|core| !core.has_messages() || carried_over && core.machine.peer().is_none())
    }

    /// Flushes for a bounded time and frees everything. Clients are not hung up on: that happens
    /// when the last copy of their connection closes, which is the store's if there is one.
    fn stop(mut self) {
        self.manager.stopping();
        self.shared.intake_closed.store(self.manager.has_store(), Relaxed);
        let deadline = Instant::now() + self.shared.settings().timeouts.shutdown;
        while !self.is_flushed() && Instant::now() < deadline {
            self.turn(Some(Instant::now() + FLUSH_CHECK));
        }
        if !self.is_flushed() && !self.manager.has_store() {
            tracing::warn!("stopping with messages unacknowledged, and no store to keep them in");
        }
        // The acks that we owe leave meanwhile.
        std::thread::sleep(2 * ACK_DELAY);
        self.shared.workers.iter().for_each(|worker| worker.post(Command::Stop));
        for worker in self.workers.drain(..) {
            worker.join().expect("a panic aborts");
        }
        // Links go before the connectors that own their devices.
        self.shared.conductor.collect(&mut Vec::new());
        drop(self.network);
        tracing::info!("stopped");
    }
}

//! The conductor's thread, which is the main one: it starts the daemon, serves and stops it.

mod clients;
mod descriptors;
mod listener;
mod network;
mod openings;
mod recovery;

use std::fs::File;
use std::io::{self, ErrorKind, Seek, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Context;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rds_proto::admin::{Request, STATUS_FORMAT, Status};
use rds_proto::client::{Opening, Refusal, Role};
use rdsd_engine::{ACK_DELAY, Conductor, Options};
use rdsd_store::WorkerId;
use rdsd_store::layout::{BLOCKS_OFFSET, STATE_BYTES};

use self::clients::{Clients, short_of_resources};
use self::descriptors::Inherited;
use self::listener::Listener;
use self::network::Network;
use self::openings::{Caller, Openings, answer};
use self::recovery::Started;
use crate::inbox::INBOX_TOKEN;
use crate::post::{Mail, Post};
use crate::settings::Settings;
use crate::{ServiceManager, worker};

const SIGNALS: Token = Token(0);
const LISTENER: Token = Token(1);
const ADDRESSES: Token = Token(2);
const TCP: Token = Token(3);
const RDMA: Token = Token(4);
/// Connections that have yet to say what they want have this token and those above it.
const FIRST_CLIENT: usize = 5;

const TICK: Duration = Duration::from_secs(1);
/// A recovery counts as a success after this long, or once the daemon has given its status.
const PROBATION: Duration = Duration::from_secs(10);
const FLUSH_CHECK_INTERVAL: Duration = Duration::from_millis(2);
const ACCEPTS_PER_TURN: usize = 64;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

struct WorkerThread {
    handle: JoinHandle<()>,
    /// The worker sets this when it is asked to, for the watchdog.
    is_alive: Arc<AtomicBool>,
}

/// The running daemon.
pub struct Daemon {
    engine: Conductor,
    settings: Settings,
    manager: Arc<dyn ServiceManager>,
    post: Arc<Post>,
    poll: Poll,
    events: Events,
    signals: SignalFd,
    listener: Listener,
    openings: Openings,
    clients: Clients,
    network: Network,
    workers: Vec<WorkerThread>,
    started: Instant,
    next_tick: Instant,
    next_network_deadline: Option<Instant>,
    /// When to take more connections from the listener's backlog.
    next_accept: Option<Instant>,
}

/// If one thread dies the others must not go on serving. The process ends, and recovery takes over.
fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

fn watch_signals(poll: &Poll) -> io::Result<SignalFd> {
    let handled: SigSet = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP].into_iter().collect();
    handled.thread_block()?;
    let signals = SignalFd::with_flags(&handled, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    poll.registry().register(&mut SourceFd(&signals.as_raw_fd()), SIGNALS, Interest::READABLE)?;
    Ok(signals)
}

fn sealed_file(contents: &[u8]) -> io::Result<File> {
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let mut file = File::from(memfd_create("rdsd-reply", flags)?);
    file.write_all(contents)?;
    file.rewind()?;
    let seals = SealFlag::F_SEAL_WRITE | SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
    Ok(file)
}

impl Daemon {
    /// Recovers whatever the descriptor store kept, opens devices and listeners, and starts the
    /// workers.
    ///
    /// It blocks the signals that the daemon handles, so no thread may have been started before.
    pub fn start(
        settings: Settings,
        manager: Arc<dyn ServiceManager>,
        inherited: Vec<(String, OwnedFd)>,
    ) -> anyhow::Result<Self> {
        abort_on_panic();
        let poll = Poll::new()?;
        let signals = watch_signals(&poll)?;
        let mut inherited = Inherited::sort(inherited);
        let listener = Listener::open(&settings.socket, inherited.listener.take(), &*manager)?;
        let worker_polls = (0..settings.workers.count).map(|_| Poll::new());
        let worker_polls = worker_polls.collect::<Result<Vec<_>, _>>()?;
        let post = Arc::new(Post::new(&poll, &worker_polls)?);
        let options = Options {
            workers: settings.workers.count,
            registered_log_bytes: settings.rdma.registered_log_bytes as usize,
            policy: settings.policy(),
        };
        let Started { mut engine, state, board, connections, recovered } =
            recovery::start(&post, options, &*manager, inherited)
                .context("cannot make the daemon's state")?;
        let clients_board =
            recovery::read_only(&board).context("cannot make the daemon's state")?;
        if settings.rdma.huge_pages {
            state
                .prefer_huge_pages(BLOCKS_OFFSET..STATE_BYTES)
                .context("cannot ask for huge pages")?;
        }

        let network = Network::open(&settings, &post, poll.registry(), &mut engine)?;
        // A mistake in the settings should stop a first start, so that it is noticed. After a
        // recovery there are clients to serve, and any service is better than none.
        if !recovered {
            if let Some(problem) = network.tcp_problems().into_iter().next() {
                anyhow::bail!(problem);
            }
            descriptors::lodge_state(&*manager, state.as_fd(), board.as_fd())?;
        }
        let listener = listener.keep(&*manager, poll.registry())?;
        let start_worker = |(id, poll)| {
            let worker = engine.worker(id, Instant::now());
            let handle = worker::spawn(id, worker, poll, post.clone(), &settings.workers)?;
            anyhow::Ok(WorkerThread { handle, is_alive: Arc::new(AtomicBool::new(true)) })
        };
        let workers = (0..).map(WorkerId).zip(worker_polls).map(start_worker);
        Ok(Self {
            workers: workers.collect::<Result<_, _>>()?,
            clients: Clients::new(connections, clients_board, manager.clone(), post.clone()),
            openings: Openings::default(),
            events: Events::with_capacity(256),
            started: Instant::now(),
            next_tick: Instant::now(),
            next_network_deadline: None,
            next_accept: None,
            engine,
            settings,
            manager,
            post,
            poll,
            signals,
            listener,
            network,
        })
    }

    /// Serves until SIGTERM or SIGINT. On SIGHUP, `reload` may return new settings.
    pub fn run(
        mut self,
        mut reload: impl FnMut(&Settings) -> Option<Settings>,
    ) -> anyhow::Result<()> {
        self.post.note(format_args!("ready at {}", self.settings.socket.display()));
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
                if let Some(settings) = reload(&self.settings) {
                    self.engine.set_policy(settings.policy(), Instant::now());
                    self.network.reconfigure(&settings, &mut self.engine);
                    self.settings = settings;
                    self.post.note("settings reloaded");
                }
                self.manager.ready();
            }
        }
    }

    /// Waits for something to happen, until `limit` at most, and deals with it. Says whether a
    /// signal has come.
    fn turn(&mut self, limit: Option<Instant>) -> bool {
        let dial = self.engine.peers.next_dial();
        let deadlines =
            [Some(self.next_tick), self.next_network_deadline, self.next_accept, dial, limit];
        let earliest = deadlines.into_iter().flatten().min();
        let timeout = earliest.map(|at| at.saturating_duration_since(Instant::now()));
        self.post.conductor.wait(&mut self.poll, &mut self.events, timeout);

        let now = Instant::now();
        self.clients.read_reports(&mut self.engine, now);
        let mut signalled = false;
        let tokens: Vec<Token> = self.events.iter().map(|event| event.token()).collect();
        for token in tokens {
            match token {
                SIGNALS => signalled = true,
                LISTENER => self.next_accept = Some(now),
                ADDRESSES => self.network.rescan(&mut self.engine),
                TCP | RDMA | INBOX_TOKEN => {}
                client => self.serve_opening(client),
            }
        }
        if self.next_accept.is_some_and(|at| at <= now) {
            self.next_accept = self.accept_clients(now);
        }
        if now >= self.next_tick {
            self.tick(now);
        }
        self.next_network_deadline = self.network.poll(now, &mut self.engine.peers);
        signalled
    }

    /// Takes a batch of connections, and says when to take more.
    fn accept_clients(&mut self, now: Instant) -> Option<Instant> {
        for _ in 0..ACCEPTS_PER_TURN {
            match self.listener.accept() {
                Ok(connection) => {
                    if let Some(token) = self.openings.add(connection, self.poll.registry(), now) {
                        self.serve_opening(token);
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                Err(error) => {
                    self.post.warn(format_args!("cannot accept a client: {error}"));
                    return Some(now + ACCEPT_RETRY);
                }
            }
        }
        Some(now)
    }

    fn serve_opening(&mut self, token: Token) {
        let Some(mut caller) = self.openings.take(token, self.poll.registry()) else { return };
        let packet = std::mem::take(&mut caller.packet);
        let result = Opening::decode(&packet).and_then(|opening| match opening.role {
            Role::Attach => self.clients.attach(&mut caller, &mut self.engine),
            Role::Reattach => self.clients.reattach(&mut caller, &self.engine),
            Role::Admin => self.administer(&caller, opening.body),
        });
        if let Err(refusal) = result {
            answer(caller.connection.as_fd(), Err(refusal));
        }
    }

    fn administer(&mut self, caller: &Caller, body: &[u8]) -> Result<(), Refusal> {
        let request = serde_json::from_slice(body)
            .map_err(|error| if error.is_data() { Refusal::Version } else { Refusal::Malformed })?;
        let is_privileged =
            [0, nix::unistd::geteuid().as_raw()].contains(&caller.credentials.uid());
        let reply = match request {
            Request::Status => {
                self.end_probation();
                serde_json::to_vec(&self.status())
            }
            Request::Messages { queue } => serde_json::to_vec(&self.engine.messages(queue)),
            Request::Events { after } => serde_json::to_vec(&self.post.events.after(after)),
            Request::Reset { peer } if is_privileged => {
                serde_json::to_vec(&self.engine.peers.reset(peer, Instant::now()))
            }
            Request::Reset { .. } => return Err(Refusal::Permission),
            _ => return Err(Refusal::Version),
        };
        let file = reply.map_err(io::Error::from).and_then(|reply| sealed_file(&reply));
        let file = file.map_err(|error| short_of_resources(&self.post, error))?;
        answer(caller.connection.as_fd(), Ok(&[file.as_fd()]));
        Ok(())
    }

    fn status(&self) -> Status {
        let memlock = getrlimit(Resource::RLIMIT_MEMLOCK).map(|(soft, _)| soft);
        let mut status = Status {
            format: STATUS_FORMAT,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            pid: std::process::id(),
            uptime_seconds: self.started.elapsed().as_secs(),
            workers: self.settings.workers.count,
            has_store: self.manager.has_store(),
            memlock_limit_bytes: memlock.ok().filter(|&limit| limit != RLIM_INFINITY),
            ..Status::default()
        };
        self.engine.report(&self.post.counters, &mut status);
        self.network.report(self.engine.addresses(), &mut status);
        status
    }

    fn end_probation(&self) {
        rdsd_sys::stop_counting_fatal_signals();
        self.engine.note_recovery_succeeded();
    }

    fn tick(&mut self, now: Instant) {
        let watchdog = self.manager.watchdog_interval();
        self.next_tick = now + watchdog.map_or(TICK, |interval| TICK.min(interval));
        if watchdog.is_some() {
            self.feed_watchdog();
        }
        if now - self.started >= PROBATION {
            self.end_probation();
        }
        self.network.serve(&mut self.engine);
        self.openings.expire(now);
        self.engine.tick(now);
    }

    fn feed_watchdog(&self) {
        if self.workers.iter().all(|worker| worker.is_alive.load(Relaxed)) {
            self.manager.feed_watchdog();
            for (worker, inbox) in self.workers.iter().zip(&self.post.workers) {
                worker.is_alive.store(false, Relaxed);
                inbox.post(Mail::ShowLife(Arc::clone(&worker.is_alive)));
            }
        }
    }

    /// Flushes for a bounded time and frees everything. It does not hang up on clients. That happens
    /// when the last copy of their connection closes, which is the descriptor store's if there is one.
    fn stop(mut self) {
        self.manager.stopping();
        if self.manager.has_store() {
            self.engine.close_intake();
        }
        let deadline = Instant::now() + self.settings.timeouts.shutdown;
        while !self.engine.is_flushed() && Instant::now() < deadline {
            self.turn(Some(Instant::now() + FLUSH_CHECK_INTERVAL));
        }
        if !self.engine.is_flushed() && !self.manager.has_store() {
            tracing::warn!("stopping with messages unacknowledged, and no store to keep them in");
        }
        // The acks that we owe leave meanwhile.
        std::thread::sleep(2 * ACK_DELAY);
        self.post.workers.iter().for_each(|inbox| inbox.post(Mail::Stop));
        for worker in self.workers.drain(..) {
            worker.handle.join().expect("a panic aborts");
        }
        // The links go before the connectors that own their devices.
        self.post.clear();
        drop(self.network);
        tracing::info!("stopped");
    }
}

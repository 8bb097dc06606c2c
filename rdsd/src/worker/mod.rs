//! A worker: the thread that carries traffic for its share of the sockets and sessions.
//!
//! It polls whatever has been busy lately, yielding the CPU between rounds. What falls quiet
//! is armed and left alone, and with nothing left to poll the worker sleeps.

mod links;
mod placement;
mod roster;
mod sockets;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use mio::{Events, Poll, Registry, Token};
use rds_proto::counters::Counter;
use rds_proto::session::Peer;
use rds_proto::yielding::Yielding;
use slab::Slab;

use self::links::Links;
use self::placement::{Placement, pin_to};
use self::sockets::Sockets;
use crate::inbox::{INBOX_TOKEN, Inbox};
use crate::link::{Link, LinkError, LinkId, Notifier, NotifierId, SessionKey};
use crate::session::Session;
use crate::shared::Shared;
use crate::socket::{Socket, SocketId};
use crate::state::Journal;

/// While polling, how often the worker also asks the kernel about everything that is armed.
const EVENT_INTERVAL: Duration = Duration::from_micros(20);
/// A busy worker yields this often. Whoever polls on its CPU would otherwise wait out a whole time
/// slice for a message that has arrived.
const LONGEST_TURN: Duration = Duration::from_micros(100);
/// With `always_poll`, quiet sockets and links are still armed in the end, or thousands of them
/// would slow every round.
const ALWAYS_POLL_FOR: Duration = Duration::from_secs(1);

/// What a worker is told.
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Command {
    /// Look after this socket.
    Adopt(Arc<Socket>),
    /// This socket needs a visit.
    Visit(SocketId),
    /// The session in this slot has something to send.
    Kick(usize),
    /// Drive this link, in place of any that the session has.
    Attach { session: Arc<Session>, id: LinkId, link: Box<dyn Link> },
    /// Give up this link of the session in this slot.
    Detach { slot: usize, id: LinkId, reason: LinkError },
    /// Watch this notifier.
    AddNotifier(NotifierId, Box<dyn Notifier>),
    /// Drop this notifier.
    RemoveNotifier(NotifierId),
    /// Set this flag, to show the watchdog that the worker is alive.
    ShowLife(Arc<AtomicBool>),
    /// Give up every link and return.
    Stop,
}

/// What the conductor is told.
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Report {
    /// A new session needs a link.
    SessionOpened(Arc<Session>),
    /// A link's first frame has come.
    Greeted { key: SessionKey, id: LinkId, peer: Peer },
    /// A link is out of use, and is to be dropped.
    LinkEnded { key: SessionKey, id: LinkId, link: Box<dyn Link>, reason: LinkError },
    /// A socket is closed and drained.
    SocketFinished(Arc<Socket>),
}

/// What a token stands for. The rest of the token is a slab index.
#[derive(Clone, Copy)]
enum Source {
    Socket = 0,
    Link = 1,
    Notifier = 2,
}

impl Source {
    fn token(self, index: usize) -> Token {
        Token(index << 2 | self as usize)
    }

    fn of(token: Token) -> (Self, usize) {
        let source = match token.0 & 3 {
            0 => Self::Socket,
            1 => Self::Link,
            _ => Self::Notifier,
        };
        (source, token.0 >> 2)
    }
}

/// What every part of a worker needs.
struct Context {
    shared: Arc<Shared>,
    journal: Journal,
    registry: Registry,
    /// The time at the start of this round.
    now: Instant,
    poll_for: Duration,
}

struct Worker {
    context: Context,
    poll: Poll,
    inbox: Arc<Inbox<Command>>,
    mail: Vec<Command>,
    sockets: Sockets,
    links: Links,
    notifiers: Slab<(NotifierId, Box<dyn Notifier>)>,
    always_poll: bool,
    stopping: bool,
}

/// Starts worker number `index`, whose inbox wakes `poll`.
pub fn spawn(shared: &Arc<Shared>, index: usize, poll: Poll) -> anyhow::Result<JoinHandle<()>> {
    let settings = shared.settings().workers.clone();
    let poll_for = if settings.always_poll { ALWAYS_POLL_FOR } else { settings.poll_for };
    let worker = Worker {
        context: Context {
            shared: Arc::clone(shared),
            journal: Journal::for_worker(&shared.storage.state, index),
            registry: poll.registry().try_clone()?,
            now: Instant::now(),
            poll_for,
        },
        poll,
        inbox: Arc::clone(&shared.workers[index]),
        mail: Vec::new(),
        sockets: Sockets::default(),
        links: Links::default(),
        notifiers: Slab::new(),
        always_poll: settings.always_poll,
        stopping: false,
    };
    let (pinned, outcome) = std::sync::mpsc::channel();
    let cpu = settings.cpus.iter().cycle().nth(index).copied();
    let thread =
        std::thread::Builder::new().name(format!("rdsd-worker-{index}")).spawn(move || {
            let _ = pinned.send(cpu.map_or(Ok(()), pin_to));
            worker.run();
        })?;
    outcome
        .recv()?
        .with_context(|| format!("cannot pin worker {index} to CPU {}", cpu.unwrap_or(0)))?;
    Ok(thread)
}

impl Worker {
    fn run(mut self) {
        let mut events = Events::with_capacity(256);
        let (started, poll_for, yielding) =
            (Instant::now(), self.context.poll_for, Yielding::new());
        let (mut events_due, mut busy_rounds, mut placement) =
            (started, 0, Placement::new(started));
        let mut yielded = started;
        loop {
            self.context.now = Instant::now();
            let yields = self.always_poll || yielding.pays(self.context.now - started);
            self.context.poll_for = if yields { poll_for } else { Duration::ZERO };
            busy_rounds = if self.round() { busy_rounds + 1 } else { 0u64 };
            if self.stopping && self.links.is_empty() {
                return;
            }
            let now = self.context.now;
            let polling = self.always_poll || self.sockets.any_active() || self.links.any_active();
            let timeout = if polling {
                // Whoever brings work, or takes a lone message, may need this very CPU.
                if yields {
                    placement.review(now, || self.sockets.sole_client_cpu());
                }
                if yields && (busy_rounds <= 1 || yielded.elapsed() >= LONGEST_TURN) {
                    let before = started.elapsed();
                    std::thread::yield_now();
                    yielded = Instant::now();
                    yielding.note(before, yielded - started);
                }
                if now < events_due {
                    continue;
                }
                Some(Duration::ZERO)
            } else {
                self.context.shared.counters.add(Counter::WorkerSleeps, 1);
                let deadlines = [self.sockets.next_deadline(), self.links.next_deadline()];
                deadlines.into_iter().flatten().min().map(|at| at.saturating_duration_since(now))
            };
            events_due = now + EVENT_INTERVAL;
            self.inbox.wait(&mut self.poll, &mut events, timeout);
            self.dispatch(&events);
        }
    }

    /// Serves everything that is active once, and says whether more is likely at once. After a ring
    /// that was emptied it is not: looking again would only take its cache lines from the client.
    fn round(&mut self) -> bool {
        self.read_mail();
        let behind = self.sockets.serve(&mut self.context);
        // What was just logged leaves in this round.
        self.read_mail();
        let carried = self.links.serve(&mut self.context);
        // Bells have done their job by now, so reading them delays no message.
        self.sockets.read_connections(&self.context);
        behind || carried
    }

    fn dispatch(&mut self, events: &Events) {
        for event in events.iter().filter(|event| event.token() != INBOX_TOKEN) {
            match Source::of(event.token()) {
                (Source::Socket, index) => {
                    self.sockets.handle_event(index, event, &mut self.context)
                }
                (Source::Link, index) => self.links.activate(index),
                (Source::Notifier, index) => {
                    if let Some((_, notifier)) = self.notifiers.get_mut(index) {
                        notifier.drain(&mut |token| self.links.activate(Source::of(token).1));
                    }
                }
            }
        }
    }

    fn read_mail(&mut self) {
        self.inbox.collect(&mut self.mail);
        let context = &mut self.context;
        for command in self.mail.drain(..) {
            match command {
                Command::Adopt(socket) => self.sockets.adopt(socket, context),
                Command::Visit(id) => self.sockets.visit(id),
                Command::Kick(slot) => self.links.kick(slot),
                Command::Attach { session, id, link } => {
                    self.links.attach(session, id, link, context)
                }
                Command::Detach { slot, id, reason } => {
                    self.links.detach(slot, id, reason, context)
                }
                Command::AddNotifier(id, mut notifier) => {
                    let entry = self.notifiers.vacant_entry();
                    match notifier.register(&context.registry, Source::Notifier.token(entry.key()))
                    {
                        Ok(()) => _ = entry.insert((id, notifier)),
                        Err(error) => tracing::error!("cannot watch a completion channel: {error}"),
                    }
                }
                Command::RemoveNotifier(id) => self.notifiers.retain(|_, (known, notifier)| {
                    if *known == id {
                        notifier.deregister(&context.registry);
                    }
                    *known != id
                }),
                Command::ShowLife(alive) => alive.store(true, Relaxed),
                Command::Stop => {
                    self.stopping = true;
                    self.links.detach_all(context);
                }
            }
        }
    }
}

//! Listens and dials on TCP.
//!
//! Only a connection from the lower address to the higher carries traffic, so dials never cross.
//! The higher end asks to be dialled by knocking: it connects and closes without a byte.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use rds_proto::wire::TCP_PORT;
use rds_proto::{Host, admin};
use rdsd_base::{Admission, Fault, FaultKind, LinkId, Peer, Topic};
use rdsd_store::{SessionKey, WorkerId};
use slab::Slab;

use super::fault::{ListenError, TcpFault};
use super::link::TcpLink;
use super::sockets;
use super::turns::{Turn, Turns};
use crate::{Conductor, Connector, Context, Served, Settings};

const LISTENERS: Token = Token(usize::MAX - 1);
const ACCEPTS_PER_POLL: usize = 256;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// How long we wait to be dialled back after a knock, and how long a second connection waits for
/// the first to end.
const SHORT_WAIT: Duration = Duration::from_secs(1);
/// Keeps link ids apart from those of other transports.
const FIRST_LINK_ID: u64 = 1 << 63;

/// What an attempt is waiting for.
enum Step {
    /// Its turn to connect.
    Queued,
    Connecting(TcpStream),
    /// We have knocked, and wait for the peer to dial.
    Knocked,
    /// The peer connected while the session had a link. Anyone can connect, and a kernel may open
    /// more paths. So this replaces the link only if that dies, or if the peer is an rdsd and sends
    /// something on the new connection.
    SecondConnection(TcpStream),
}

/// A link that is being made. There is at most one for each session.
struct Attempt {
    key: SessionKey,
    step: Step,
    deadline: Instant,
}

/// Makes TCP links. Its listeners and unfinished connections are in an epoll set of its own, which
/// is one descriptor in the conductor's.
pub struct TcpConnector {
    context: Context,
    poll: Poll,
    events: Events,
    listeners: BTreeMap<Host, TcpListener>,
    problems: BTreeMap<Host, ListenError>,
    /// When to accept next, if a listener may have connections waiting.
    accept_at: Option<Instant>,
    attempts: Slab<Attempt>,
    attempt_by_key: HashMap<SessionKey, usize>,
    deadlines: BTreeSet<(Instant, usize)>,
    /// These attempts are looked at in every poll, since no event says that the first link died.
    second_connections: BTreeSet<usize>,
    turns: Turns,
    next_id: u64,
}

impl TcpConnector {
    /// Makes a connector that listens nowhere yet.
    pub fn new(context: Context) -> io::Result<Self> {
        let poll = Poll::new()?;
        let source = &mut SourceFd(&poll.as_raw_fd());
        context.registry.register(source, context.token, Interest::READABLE)?;
        Ok(Self {
            context,
            poll,
            events: Events::with_capacity(256),
            listeners: BTreeMap::new(),
            problems: BTreeMap::new(),
            accept_at: None,
            attempts: Slab::new(),
            attempt_by_key: HashMap::new(),
            deadlines: BTreeSet::new(),
            second_connections: BTreeSet::new(),
            turns: Turns::default(),
            next_id: FIRST_LINK_ID,
        })
    }

    fn listen(&self, host: Host) -> io::Result<TcpListener> {
        let mut listener = sockets::listen(host, &self.context.settings)?;
        self.poll.registry().register(&mut listener, LISTENERS, Interest::READABLE)?;
        Ok(listener)
    }

    fn begin(&mut self, key: SessionKey, mut step: Step, deadline: Instant) -> io::Result<()> {
        let index = self.attempts.vacant_key();
        let registry = self.poll.registry();
        match &mut step {
            Step::Connecting(stream) => {
                registry.register(stream, Token(index), Interest::WRITABLE)?
            }
            Step::SecondConnection(stream) => {
                registry.register(stream, Token(index), Interest::READABLE)?;
                self.second_connections.insert(index);
            }
            Step::Queued | Step::Knocked => {}
        }
        self.attempts.insert(Attempt { key, step, deadline });
        self.attempt_by_key.insert(key, index);
        self.deadlines.insert((deadline, index));
        Ok(())
    }

    fn finish(&mut self, index: usize) -> Attempt {
        self.turns.leave(self.attempts[index].key);
        self.remove(index)
    }

    fn remove(&mut self, index: usize) -> Attempt {
        let mut attempt = self.attempts.remove(index);
        self.attempt_by_key.remove(&attempt.key);
        self.deadlines.remove(&(attempt.deadline, index));
        self.second_connections.remove(&index);
        if let Step::Connecting(stream) | Step::SecondConnection(stream) = &mut attempt.step {
            let _ = self.poll.registry().deregister(stream);
        }
        attempt
    }

    fn establish(&mut self, key: SessionKey, stream: TcpStream, conductor: &mut dyn Conductor) {
        self.next_id += 1;
        match sockets::tune(&stream) {
            Ok(()) => {
                let link = TcpLink::new(stream, self.context.worker_registries.clone());
                conductor.established(key, LinkId(self.next_id), Box::new(link));
            }
            Err(error) => conductor.failed(key, TcpFault::Socket(error).into()),
        }
    }

    fn accept(&mut self, now: Instant, conductor: &mut dyn Conductor) {
        self.accept_at = None;
        let mut accepted = Vec::new();
        for (&local, listener) in &self.listeners {
            loop {
                match listener.accept() {
                    Ok((stream, remote)) => {
                        accepted
                            .push((SessionKey { local, remote: remote.into(), tos: 0 }, stream));
                    }
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    Err(error) => {
                        let text = format_args!("cannot accept a TCP connection: {error}");
                        self.context.events.warn(Topic::Link, local, text);
                        self.accept_at = Some(now + ACCEPT_RETRY);
                        break;
                    }
                }
                if accepted.len() >= ACCEPTS_PER_POLL {
                    self.accept_at = Some(now);
                    break;
                }
            }
        }
        for (key, stream) in accepted {
            if conductor.admit(key) != Admission::Refused {
                self.handle_accepted(key, stream, now, conductor);
            }
        }
    }

    fn handle_accepted(
        &mut self,
        key: SessionKey,
        stream: TcpStream,
        now: Instant,
        conductor: &mut dyn Conductor,
    ) {
        self.turns.note_answer(key, now);
        if key.local < key.remote {
            return conductor.knocked(key);
        }
        if let Some(&index) = self.attempt_by_key.get(&key) {
            self.finish(index);
        }
        if conductor.peer(key).is_none() {
            return self.establish(key, stream, conductor);
        }
        conductor.knocked(key);
        if let Err(error) = self.begin(key, Step::SecondConnection(stream), now + SHORT_WAIT) {
            conductor.failed(key, TcpFault::Socket(error).into());
        }
    }

    /// Moves an attempt on if its connection is ready for that.
    fn advance(&mut self, index: usize, now: Instant, conductor: &mut dyn Conductor) {
        let Some(Attempt { key, step, .. }) = self.attempts.get(index) else { return };
        let key = *key;
        let outcome = match step {
            Step::Connecting(stream) => match stream.take_error() {
                Ok(Some(error)) | Err(error) => Err(error),
                Ok(None) if stream.peer_addr().is_ok() => Ok(()),
                Ok(None) => return,
            },
            Step::SecondConnection(stream) => match conductor.peer(key) {
                None => Ok(()),
                Some(Peer::Rdsd { .. }) if matches!(stream.peek(&mut [0]), Ok(1)) => Ok(()),
                Some(_) => return,
            },
            Step::Queued | Step::Knocked => return,
        };
        let outcome = outcome.map_err(TcpFault::of_dial);
        match &outcome {
            Err(fault) if fault.kind() == FaultKind::Path => self.turns.note_silence(key, now),
            _ => self.turns.note_answer(key, now),
        }
        let outcome = match (outcome, self.finish(index).step) {
            (Ok(()), Step::Connecting(_)) if key.local > key.remote => {
                self.begin(key, Step::Knocked, now + SHORT_WAIT).map_err(TcpFault::of_dial)
            }
            (Ok(()), Step::Connecting(stream) | Step::SecondConnection(stream)) => {
                return self.establish(key, stream, conductor);
            }
            (outcome, _) => outcome,
        };
        if let Err(fault) = outcome {
            conductor.failed(key, fault.into());
        }
    }

    /// Starts the dials whose turn has come, in the places of those whose turn is over.
    fn take_turns(&mut self, now: Instant, conductor: &mut dyn Conductor) {
        while let Some(turn) = self.turns.next(self.context.settings.max_tcp_dials, now) {
            match turn {
                Turn::Start(key) => self.connect(key, now, conductor),
                Turn::GiveUp(key) => self.time_out(self.attempt_by_key[&key], now, conductor),
            }
        }
    }

    fn connect(&mut self, key: SessionKey, now: Instant, conductor: &mut dyn Conductor) {
        self.remove(self.attempt_by_key[&key]);
        let deadline = now + self.context.settings.connect_timeout;
        let begun = sockets::connect(key, &self.context.settings)
            .and_then(|stream| self.begin(key, Step::Connecting(stream), deadline));
        if let Err(error) = begun {
            self.turns.leave(key);
            conductor.failed(key, TcpFault::of_dial(error).into());
        }
    }

    fn time_out(&mut self, index: usize, now: Instant, conductor: &mut dyn Conductor) {
        let Attempt { key, step, .. } = self.finish(index);
        let fault = match step {
            Step::Queued if self.turns.is_silent(key) => TcpFault::ConnectTimeout,
            Step::Queued => TcpFault::NoTurn,
            Step::Connecting(_) => {
                self.turns.note_silence(key, now);
                TcpFault::ConnectTimeout
            }
            Step::Knocked => TcpFault::NoDialBack,
            Step::SecondConnection(_) => TcpFault::SecondConnection,
        };
        conductor.failed(key, fault.into());
    }
}

impl Connector for TcpConnector {
    fn serve(&mut self, candidates: &[Host], _: &mut dyn Conductor) -> Vec<Served> {
        self.listeners.retain(|host, _| candidates.contains(host));
        self.problems.retain(|host, _| candidates.contains(host));
        for &host in candidates {
            if self.listeners.contains_key(&host) {
                continue;
            }
            match self.listen(host) {
                Ok(listener) => {
                    self.problems.remove(&host);
                    self.listeners.insert(host, listener);
                }
                Err(error) => {
                    let problem = ListenError { address: host.with_port(TCP_PORT), error };
                    if !self.problems.contains_key(&host) {
                        self.context.events.warn(Topic::Device, host, &problem);
                    }
                    self.problems.insert(host, problem);
                }
            }
        }
        self.listeners.keys().map(|&host| (host, None)).collect()
    }

    fn dial(&mut self, key: SessionKey, _: WorkerId, now: Instant, conductor: &mut dyn Conductor) {
        if self.attempt_by_key.contains_key(&key) {
            return;
        }
        let deadline = now + self.context.settings.connect_timeout;
        match self.begin(key, Step::Queued, deadline) {
            Ok(()) => self.turns.wait(key, now),
            Err(error) => conductor.failed(key, TcpFault::of_dial(error).into()),
        }
    }

    fn poll(&mut self, now: Instant, conductor: &mut dyn Conductor) -> Option<Instant> {
        let mut ready: Vec<usize> = self.second_connections.iter().copied().collect();
        // The conductor watches our epoll set edge-triggered, so every event must be taken now.
        while self.poll.poll(&mut self.events, Some(Duration::ZERO)).is_ok()
            && !self.events.is_empty()
        {
            for event in &self.events {
                match event.token() {
                    LISTENERS => self.accept_at = Some(now),
                    Token(index) => ready.push(index),
                }
            }
        }
        ready.into_iter().for_each(|index| self.advance(index, now, conductor));
        if self.accept_at.is_some_and(|at| at <= now) {
            self.accept(now, conductor);
        }
        while let Some(&(_, index)) = self.deadlines.first().filter(|(due, _)| *due <= now) {
            self.time_out(index, now, conductor);
        }
        self.take_turns(now, conductor);
        let deadline = self.deadlines.first().map(|(due, _)| *due);
        [deadline, self.turns.deadline(), self.accept_at].into_iter().flatten().min()
    }

    fn reconfigure(&mut self, settings: Arc<Settings>) {
        self.context.settings = settings;
    }

    fn report(&self, status: &mut admin::Status) {
        status.problems.extend(self.problems.values().map(ToString::to_string));
    }
}

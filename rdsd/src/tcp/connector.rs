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
use rds_proto::session::Peer;
use rds_proto::wire::TCP_PORT;
use rds_proto::{Host, admin};
use slab::Slab;

use super::link::TcpLink;
use super::sockets;
use crate::events::Topic;
use crate::link::{Admission, Connector, LinkError, LinkId, SessionKey, Surroundings, Switchboard};
use crate::settings::Settings;

const LISTENERS: Token = Token(usize::MAX - 1);
const ACCEPTS_PER_POLL: usize = 256;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// How long a knock waits to be dialled back, and a second connection for the first to end.
const SHORT_WAIT: Duration = Duration::from_secs(1);
/// Keeps link ids apart from those of other transports.
const FIRST_LINK_ID: u64 = 1 << 63;

enum Step {
    Connecting(TcpStream),
    /// We have knocked, and wait for the peer to dial.
    Knocked,
    /// The peer connected while the session had a link. Anyone can connect, and a kernel may open
    /// more paths, so this takes over only from a dead link or by speaking for an rdsd.
    Standing(TcpStream),
}

struct Attempt {
    key: SessionKey,
    step: Step,
    deadline: Instant,
}

/// See the module's description.
pub struct TcpConnector {
    surroundings: Surroundings,
    poll: Poll,
    events: Events,
    listeners: BTreeMap<Host, TcpListener>,
    problems: BTreeMap<Host, String>,
    accept_at: Option<Instant>,
    attempts: Slab<Attempt>,
    attempt_by_key: HashMap<SessionKey, usize>,
    deadlines: BTreeSet<(Instant, usize)>,
    standing: BTreeSet<usize>,
    next_id: u64,
}

impl TcpConnector {
    /// Makes a connector that listens nowhere yet.
    pub fn new(surroundings: Surroundings) -> io::Result<Self> {
        let poll = Poll::new()?;
        let source = &mut SourceFd(&poll.as_raw_fd());
        surroundings.registry.register(source, surroundings.token, Interest::READABLE)?;
        Ok(Self {
            surroundings,
            poll,
            events: Events::with_capacity(256),
            listeners: BTreeMap::new(),
            problems: BTreeMap::new(),
            accept_at: None,
            attempts: Slab::new(),
            attempt_by_key: HashMap::new(),
            deadlines: BTreeSet::new(),
            standing: BTreeSet::new(),
            next_id: FIRST_LINK_ID,
        })
    }

    fn listen(&self, host: Host) -> io::Result<TcpListener> {
        let mut listener = sockets::listen(host, &self.surroundings.settings)?;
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
            Step::Standing(stream) => {
                registry.register(stream, Token(index), Interest::READABLE)?;
                self.standing.insert(index);
            }
            Step::Knocked => {}
        }
        self.attempts.insert(Attempt { key, step, deadline });
        self.attempt_by_key.insert(key, index);
        self.deadlines.insert((deadline, index));
        Ok(())
    }

    fn finish(&mut self, index: usize) -> Attempt {
        let mut attempt = self.attempts.remove(index);
        self.attempt_by_key.remove(&attempt.key);
        self.deadlines.remove(&(attempt.deadline, index));
        self.standing.remove(&index);
        if let Step::Connecting(stream) | Step::Standing(stream) = &mut attempt.step {
            let _ = self.poll.registry().deregister(stream);
        }
        attempt
    }

    fn establish(&mut self, key: SessionKey, stream: TcpStream, board: &mut dyn Switchboard) {
        self.next_id += 1;
        match sockets::tune(&stream) {
            Ok(()) => board.established(key, LinkId(self.next_id), Box::new(TcpLink::new(stream))),
            Err(error) => board.failed(key, LinkError::lost(error)),
        }
    }

    fn accept(&mut self, now: Instant, board: &mut dyn Switchboard) {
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
                        self.surroundings.events.warn(Topic::Link, local, text);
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
            if board.admit(key) != Admission::Refused {
                self.welcome(key, stream, now, board);
            }
        }
    }

    fn welcome(
        &mut self,
        key: SessionKey,
        stream: TcpStream,
        now: Instant,
        board: &mut dyn Switchboard,
    ) {
        if key.local < key.remote {
            return board.knocked(key);
        }
        if let Some(&index) = self.attempt_by_key.get(&key) {
            self.finish(index);
        }
        if board.peer(key).is_none() {
            return self.establish(key, stream, board);
        }
        board.knocked(key);
        if let Err(error) = self.begin(key, Step::Standing(stream), now + SHORT_WAIT) {
            board.failed(key, LinkError::lost(error));
        }
    }

    /// Moves an attempt on if its connection is ready for that.
    fn advance(&mut self, index: usize, now: Instant, board: &mut dyn Switchboard) {
        let Some(Attempt { key, step, .. }) = self.attempts.get(index) else { return };
        let key = *key;
        let outcome = match step {
            Step::Connecting(stream) => match stream.take_error() {
                Ok(Some(error)) | Err(error) => Err(error),
                Ok(None) if stream.peer_addr().is_ok() => Ok(()),
                Ok(None) => return,
            },
            Step::Standing(stream) => match board.peer(key) {
                None => Ok(()),
                Some(Peer::Rdsd { .. }) if matches!(stream.peek(&mut [0]), Ok(1)) => Ok(()),
                Some(_) => return,
            },
            Step::Knocked => return,
        };
        let outcome = match (outcome, self.finish(index).step) {
            (Ok(()), Step::Connecting(_)) if key.local > key.remote => {
                self.begin(key, Step::Knocked, now + SHORT_WAIT)
            }
            (Ok(()), Step::Connecting(stream) | Step::Standing(stream)) => {
                return self.establish(key, stream, board);
            }
            (outcome, _) => outcome,
        };
        if let Err(error) = outcome {
            board.failed(key, cannot_connect(&error));
        }
    }
}

fn cannot_connect(error: &io::Error) -> LinkError {
    match error.kind() {
        ErrorKind::ConnectionRefused => LinkError::lost(format_args!(
            "connection refused: nothing listens on the peer's TCP port {TCP_PORT}"
        )),
        _ => LinkError::lost(format_args!("cannot connect: {error}")),
    }
}

impl Connector for TcpConnector {
    fn serve(
        &mut self,
        candidates: &[Host],
        _: &mut dyn Switchboard,
    ) -> Vec<(Host, Option<String>)> {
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
                    let hint = match error.kind() {
                        ErrorKind::AddrInUse => {
                            "; another rdsd or the rds_tcp module holds the port"
                        }
                        _ => "",
                    };
                    let address = host.with_port(TCP_PORT);
                    let problem = format!("cannot listen on TCP {address}: {error}{hint}");
                    if self.problems.insert(host, problem.clone()).is_none() {
                        self.surroundings.events.warn(Topic::Device, host, problem);
                    }
                }
            }
        }
        self.listeners.keys().map(|&host| (host, None)).collect()
    }

    fn dial(&mut self, key: SessionKey, _worker: usize, now: Instant, board: &mut dyn Switchboard) {
        if self.attempt_by_key.contains_key(&key) {
            return;
        }
        let deadline = now + self.surroundings.settings.timeouts.connect;
        let begun = sockets::connect(key, &self.surroundings.settings)
            .and_then(|stream| self.begin(key, Step::Connecting(stream), deadline));
        if let Err(error) = begun {
            board.failed(key, cannot_connect(&error));
        }
    }

    fn poll(&mut self, now: Instant, board: &mut dyn Switchboard) -> Option<Instant> {
        let mut ready: Vec<usize> = self.standing.iter().copied().collect();
        // Our epoll set signals the conductor's by edge, so it must be emptied.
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
        ready.into_iter().for_each(|index| self.advance(index, now, board));
        if self.accept_at.is_some_and(|at| at <= now) {
            self.accept(now, board);
        }
        while let Some(&(_, index)) = self.deadlines.first().filter(|(due, _)| *due <= now) {
            let Attempt { key, step, .. } = self.finish(index);
            let reason = match step {
                Step::Connecting(_) => "the peer did not answer: check the route and any firewall",
                Step::Knocked => "the peer, whose address is the lower, did not dial back",
                Step::Standing(_) => "the peer opened a second connection beside a live one",
            };
            board.failed(key, LinkError::lost(reason));
        }
        [self.deadlines.first().map(|(due, _)| *due), self.accept_at].into_iter().flatten().min()
    }

    fn reconfigure(&mut self, settings: Arc<Settings>) {
        self.surroundings.settings = settings;
    }

    fn report(&self, status: &mut admin::Status) {
        status.problems.extend(self.problems.values().cloned());
    }
}

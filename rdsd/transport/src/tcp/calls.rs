//! Makes standby links on TCP. Either end may dial one, and opens it with a [`PathCall`].

use std::collections::{BTreeMap, HashSet};
use std::io::{self, ErrorKind, Read, Write};
use std::sync::Arc;
use std::time::Instant;

use mio::net::TcpStream;
use mio::{Interest, Token};
use rds_proto::wire::{PATH_PORT, PathCall};
use rds_proto::{Host, admin};
use rdsd_base::{Admission, Dialler, LinkId, LinkKey, Path, Topic};
use rdsd_store::WorkerId;

use super::fault::TcpFault;
use super::link::TcpLink;
use super::listeners::Listeners;
use super::sockets;
use super::watch::Watch;
use crate::{Conductor, Connector, Context, Served, Settings};

/// Keeps link ids apart from those of other connectors.
const FIRST_LINK_ID: u64 = 3 << 59;

enum Purpose {
    /// We are connecting.
    Dial(LinkKey),
    /// Someone has connected, and has said this much.
    Answer(Path, Vec<u8>),
}

struct Attempt {
    purpose: Purpose,
    stream: TcpStream,
    deadline: Instant,
}

/// Makes the TCP links of [`LinkKey`]s that have a call.
pub struct TcpCalls {
    context: Context,
    watch: Watch,
    listeners: Listeners,
    /// By token, which is the order in which they began.
    attempts: BTreeMap<usize, Attempt>,
    /// Those of them that are ours, by local address.
    dials: BTreeMap<Host, HashSet<LinkKey>>,
    next_token: usize,
}

impl TcpCalls {
    /// Makes a connector that listens nowhere yet.
    pub fn new(context: Context) -> io::Result<Self> {
        let (watch, listeners) = (Watch::new(&context)?, Listeners::new(PATH_PORT));
        let (attempts, dials, next_token) = Default::default();
        Ok(Self { context, watch, listeners, attempts, dials, next_token })
    }

    fn begin(
        &mut self,
        purpose: Purpose,
        mut stream: TcpStream,
        now: Instant,
    ) -> io::Result<usize> {
        let interest = match purpose {
            Purpose::Dial(_) => Interest::WRITABLE,
            Purpose::Answer(..) => Interest::READABLE,
        };
        self.next_token += 1;
        self.watch.registry().register(&mut stream, Token(self.next_token), interest)?;
        let deadline = now + self.context.settings.connect_timeout;
        self.attempts.insert(self.next_token, Attempt { purpose, stream, deadline });
        Ok(self.next_token)
    }

    fn finish(&mut self, token: usize) -> Option<Attempt> {
        let mut attempt = self.attempts.remove(&token)?;
        let _ = self.watch.registry().deregister(&mut attempt.stream);
        if let Purpose::Dial(link) = &attempt.purpose {
            self.dials.entry(link.path.local).and_modify(|dials| _ = dials.remove(link));
            self.dials.retain(|_, dials| !dials.is_empty());
        }
        Some(attempt)
    }

    fn dial_count(&self) -> usize {
        self.dials.values().map(HashSet::len).sum()
    }

    /// Moves an attempt on if its connection is ready for that.
    fn advance(&mut self, token: usize, conductor: &mut dyn Conductor) {
        let Some(Attempt { purpose, stream, .. }) = self.attempts.get_mut(&token) else { return };
        let link = match purpose {
            Purpose::Dial(link) => {
                let Some(connected) = sockets::connected(stream) else { return };
                // A new connection has room for this much.
                let call = link.call.iter().flat_map(PathCall::encode).collect::<Vec<_>>();
                match connected.and_then(|()| stream.write_all(&call)) {
                    Ok(()) => Some(*link),
                    Err(error) => {
                        conductor.failed(*link, TcpFault::of_dial(error, PATH_PORT).into());
                        None
                    }
                }
            }
            Purpose::Answer(path, said) => {
                let missing_bytes = (PathCall::BYTES - said.len()) as u64;
                match stream.take(missing_bytes).read_to_end(said) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                    _ if said.is_empty() => None,
                    _ => {
                        let call = PathCall::decode(said)
                            .map_err(|it| conductor.violation(path.remote, it));
                        let link = call.ok().map(|call| LinkKey::of_call(*path, call));
                        link.filter(|&link| conductor.admit(link) != Admission::Refused)
                    }
                }
            }
        };
        if let (Some(Attempt { stream, purpose, .. }), Some(link)) = (self.finish(token), link) {
            let dialler = if let Purpose::Dial(_) = purpose { Dialler::We } else { Dialler::Peer };
            let id = LinkId(FIRST_LINK_ID + token as u64);
            TcpLink::establish((link, dialler), id, stream, &self.context, conductor);
        }
    }

    fn accept(&mut self, now: Instant, conductor: &mut dyn Conductor) {
        for (path, stream) in self.listeners.accept(now, &self.context) {
            if let Ok(token) = self.begin(Purpose::Answer(path, Vec::new()), stream, now) {
                self.advance(token, conductor);
            }
            // A daemon speaks at once, so the oldest of those that have not is the one to go.
            if self.attempts.len() - self.dial_count() > self.context.settings.max_silent_calls {
                let is_silent = |(_, it): &(_, &Attempt)| matches!(it.purpose, Purpose::Answer(..));
                let oldest = self.attempts.iter().find(is_silent).map(|(&token, _)| token);
                oldest.and_then(|token| self.finish(token));
                let text = format_args!(
                    "too many connections to port {PATH_PORT} have said nothing; the oldest is closed"
                );
                self.context.events.warn(Topic::Link, path.local, text);
            }
        }
    }
}

impl Connector for TcpCalls {
    fn serve(&mut self, candidates: &[Host], _: &mut dyn Conductor) -> Vec<Served> {
        self.listeners.serve(candidates, self.watch.registry(), &self.context)
    }

    fn dial(&mut self, link: LinkKey, _: WorkerId, now: Instant, conductor: &mut dyn Conductor) {
        let beside = self.dials.get(&link.path.local);
        if beside.is_some_and(|dials| dials.contains(&link)) {
            return;
        }
        // The dials on a dead rail take long, and must leave room for those on the others.
        let most = self.context.settings.max_tcp_dials;
        if beside.map_or(0, HashSet::len) >= most / 2 || self.dial_count() >= 2 * most {
            return conductor.failed(link, TcpFault::NoTurn.into());
        }
        let begun = sockets::call(link.path, &self.context.settings)
            .and_then(|stream| self.begin(Purpose::Dial(link), stream, now));
        match begun {
            Ok(_) => _ = self.dials.entry(link.path.local).or_default().insert(link),
            Err(error) => conductor.failed(link, TcpFault::of_dial(error, PATH_PORT).into()),
        }
    }

    fn poll(&mut self, now: Instant, conductor: &mut dyn Conductor) -> Option<Instant> {
        for token in self.watch.take_ready(&mut self.listeners, now) {
            self.advance(token, conductor);
        }
        self.accept(now, conductor);
        while let Some((&token, _)) =
            self.attempts.first_key_value().filter(|(_, it)| it.deadline <= now)
        {
            if let Some(Attempt { purpose: Purpose::Dial(link), .. }) = self.finish(token) {
                conductor.failed(link, TcpFault::ConnectTimeout.into());
            }
        }
        let deadline = self.attempts.first_key_value().map(|(_, attempt)| attempt.deadline);
        deadline.into_iter().chain(self.listeners.accept_at).min()
    }

    fn reconfigure(&mut self, settings: Arc<Settings>) {
        self.context.settings = settings;
    }

    fn report(&self, status: &mut admin::Status) {
        status.problems.extend(self.listeners.problems());
    }
}

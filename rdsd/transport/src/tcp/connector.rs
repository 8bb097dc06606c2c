//! Makes direct links on TCP.
//!
//! Only a connection from the lower address to the higher carries traffic, so dials never cross.
//! The higher end asks to be dialled by knocking: it connects and closes without a byte. With keys,
//! the engine is given that connection too, so that a knock can be proved.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::Shutdown;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::net::TcpStream;
use mio::{Interest, Token};
use rds_proto::admin::SecurityMode;
use rds_proto::wire::{Extension, FEATURE_KEYS, HEADER_BYTES, Header, TCP_PORT};
use rds_proto::{Host, Transport, admin};
use rdsd_base::{
    Admission, Decision, Dialler, Fault, FaultKind, LinkId, LinkKey, Path, Peer, Silence,
};
use rdsd_store::{SessionKey, WorkerId};
use slab::Slab;

use super::fault::TcpFault;
use super::link::TcpLink;
use super::listeners::Listeners;
use super::sockets;
use super::turns::{Turn, Turns};
use super::watch::Watch;
use crate::{Conductor, Connector, Context, Served, Settings};

/// How long we wait to be dialled back after a knock, and how long a second connection waits for
/// the first to end.
const SHORT_WAIT: Duration = Duration::from_secs(1);
/// Keeps link ids apart from those of other transports.
const FIRST_LINK_ID: u64 = 1 << 60;

/// What an attempt is waiting for.
enum Step {
    /// Its turn to connect.
    Queued,
    Connecting(TcpStream),
    /// We have knocked, and wait for the peer to dial. Until it has closed the connection, it may still
    /// answer there that it requires a key.
    Knocked(Option<TcpStream>),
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

fn direct(key: SessionKey) -> LinkKey {
    LinkKey::direct(key, Transport::Tcp)
}

fn dial_fault(error: io::Error) -> TcpFault {
    TcpFault::of_dial(error, TCP_PORT)
}

/// Makes direct TCP links.
pub struct TcpConnector {
    context: Context,
    watch: Watch,
    listeners: Listeners,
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
        Ok(Self {
            watch: Watch::new(&context)?,
            context,
            listeners: Listeners::new(TCP_PORT),
            attempts: Slab::new(),
            attempt_by_key: HashMap::new(),
            deadlines: BTreeSet::new(),
            second_connections: BTreeSet::new(),
            turns: Turns::default(),
            next_id: FIRST_LINK_ID,
        })
    }

    fn begin(&mut self, key: SessionKey, mut step: Step, deadline: Instant) -> io::Result<()> {
        let index = self.attempts.vacant_key();
        let registry = self.watch.registry();
        match &mut step {
            Step::Connecting(stream) => {
                registry.register(stream, Token(index), Interest::WRITABLE)?
            }
            Step::SecondConnection(stream) => {
                registry.register(stream, Token(index), Interest::READABLE)?;
                self.second_connections.insert(index);
            }
            Step::Knocked(Some(stream)) => {
                registry.register(stream, Token(index), Interest::READABLE)?
            }
            Step::Queued | Step::Knocked(None) => {}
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
            let _ = self.watch.registry().deregister(stream);
        }
        attempt
    }

    fn establish(
        &mut self,
        (key, dialler): (SessionKey, Dialler),
        stream: TcpStream,
        conductor: &mut dyn Conductor,
    ) {
        self.next_id += 1;
        let id = LinkId(self.next_id);
        TcpLink::establish((direct(key), dialler), id, stream, &self.context, conductor);
    }

    fn accept(&mut self, now: Instant, conductor: &mut dyn Conductor) {
        for (Path { local, remote, .. }, stream) in self.listeners.accept(now, &self.context) {
            let key = SessionKey { local, remote, tos: 0 };
            if conductor.admit(direct(key)) != Admission::Refused {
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
        if self.context.settings.requires_key() {
            // Anyone may have made it, so it must displace nothing.
            return self.establish((key, Dialler::Peer), stream, conductor);
        }
        self.turns.note_answer(key, now);
        if key.local < key.remote {
            return conductor.knocked(key);
        }
        if let Some(&index) = self.attempt_by_key.get(&key) {
            self.finish(index);
        }
        if conductor.peer(key).is_none() {
            return self.establish((key, Dialler::Peer), stream, conductor);
        }
        conductor.knocked(key);
        if let Err(error) = self.begin(key, Step::SecondConnection(stream), now + SHORT_WAIT) {
            conductor.failed(direct(key), TcpFault::Socket(error).into());
        }
    }

    /// Moves an attempt on if its connection is ready for that.
    fn advance(&mut self, index: usize, now: Instant, conductor: &mut dyn Conductor) {
        let Some(Attempt { key, step, .. }) = self.attempts.get(index) else { return };
        let key = *key;
        let outcome = match step {
            Step::Connecting(stream) => match sockets::connected(stream) {
                Some(outcome) => outcome,
                None => return,
            },
            Step::SecondConnection(stream) => match conductor.peer(key) {
                None => Ok(()),
                Some(Peer::Rdsd { .. }) if matches!(stream.peek(&mut [0]), Ok(1)) => Ok(()),
                Some(_) => return,
            },
            Step::Knocked(Some(_)) => return self.read_answer_to_knock(index, conductor),
            Step::Queued | Step::Knocked(None) => return,
        };
        let outcome = outcome.map_err(dial_fault);
        match &outcome {
            Err(fault) if fault.kind() == FaultKind::Path => self.turns.note_silence(key, now),
            _ => self.turns.note_answer(key, now),
        }
        let has_keys = self.context.settings.security_mode != SecurityMode::Off;
        let outcome = match (outcome, self.finish(index).step) {
            (Ok(()), Step::Connecting(stream)) if key.local > key.remote && !has_keys => {
                let stream = stream.shutdown(Shutdown::Write).is_ok().then_some(stream);
                self.begin(key, Step::Knocked(stream), now + SHORT_WAIT).map_err(dial_fault)
            }
            (Ok(()), Step::Connecting(stream)) => {
                return self.establish((key, Dialler::We), stream, conductor);
            }
            (Ok(()), Step::SecondConnection(stream)) => {
                return self.establish((key, Dialler::Peer), stream, conductor);
            }
            (outcome, _) => outcome,
        };
        if let Err(fault) = outcome {
            conductor.failed(direct(key), fault.into());
        }
    }

    fn read_answer_to_knock(&mut self, index: usize, conductor: &mut dyn Conductor) {
        let Step::Knocked(Some(stream)) = &self.attempts[index].step else { return };
        let mut bytes = [0; HEADER_BYTES];
        let peeked = stream.peek(&mut bytes);
        let extension = Header::decode(&bytes).ok().and_then(|header| header.extensions.first());
        if matches!(extension, Some(Extension::Hello(hello)) if hello.features & FEATURE_KEYS != 0)
        {
            conductor.failed(direct(self.finish(index).key), Decision::KeyWanted.into());
        } else if !peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            self.attempts[index].step = Step::Knocked(None);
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
            conductor.failed(direct(key), dial_fault(error).into());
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
            Step::Knocked(_) => return conductor.failed(direct(key), Silence::NoDialBack.into()),
            Step::SecondConnection(_) => TcpFault::SecondConnection,
        };
        conductor.failed(direct(key), fault.into());
    }
}

impl Connector for TcpConnector {
    fn serve(&mut self, candidates: &[Host], _: &mut dyn Conductor) -> Vec<Served> {
        self.listeners.serve(candidates, self.watch.registry(), &self.context)
    }

    fn dial(&mut self, link: LinkKey, _: WorkerId, now: Instant, conductor: &mut dyn Conductor) {
        let key = link.session;
        if self.attempt_by_key.contains_key(&key) {
            return;
        }
        let deadline = now + self.context.settings.connect_timeout;
        match self.begin(key, Step::Queued, deadline) {
            Ok(()) => self.turns.wait(key, now),
            Err(error) => conductor.failed(direct(key), dial_fault(error).into()),
        }
    }

    fn poll(&mut self, now: Instant, conductor: &mut dyn Conductor) -> Option<Instant> {
        let mut ready: Vec<usize> = self.second_connections.iter().copied().collect();
        ready.extend(self.watch.take_ready(&mut self.listeners, now));
        ready.into_iter().for_each(|index| self.advance(index, now, conductor));
        self.accept(now, conductor);
        while let Some(&(_, index)) = self.deadlines.first().filter(|(due, _)| *due <= now) {
            self.time_out(index, now, conductor);
        }
        self.take_turns(now, conductor);
        let deadline = self.deadlines.first().map(|(due, _)| *due);
        [deadline, self.turns.deadline(), self.listeners.accept_at].into_iter().flatten().min()
    }

    fn reconfigure(&mut self, settings: Arc<Settings>) {
        self.context.settings = settings;
    }

    fn report(&self, status: &mut admin::Status) {
        status.problems.extend(self.listeners.problems());
    }
}

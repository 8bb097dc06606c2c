//! A program with one socket, a thread that sends and a thread that reads. It uses the real code
//! for the rings, and each thread sleeps until the daemon wakes it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use rds_proto::Host;
use rds_proto::client::{
    Completion, Cookie, Deadline, Direction, Notify, PeerChange, PeerEvent, Record, Refusal, Reply,
    Request, Status, Transfer, Verdict, option,
};
use rds_proto::wire::PING_PORT;
use rdsd_store::Uid;

use crate::clock::{MILLISECOND, Micros, SECOND};
use crate::oracle::{
    Address, Destination, Flow, MIN_PAYLOAD_BYTES, MessageId, Oracle, Party, Reader, payload,
};
use crate::scenario::{Scenario, any_magnitude, once_in, pick};
use crate::socket::{Refused, Socket, Wait};
use crate::transfers::{self, Advertised, CELLS, Moved};
use crate::{Clock, Node};

/// How long a program waits after a call has failed.
const RETRY_PAUSE: Micros = 100 * MILLISECOND;

/// What programs share, apart from the daemons.
pub struct Commons<'a> {
    pub scenario: &'a Scenario,
    pub rng: &'a mut Rng,
    pub clock: &'a Clock,
    pub oracle: &'a mut Oracle,
    /// The latest offer at each address. Its socket or its daemon may be gone.
    pub offers: &'a mut BTreeMap<Address, Advertised>,
    pub transfers: &'a mut BTreeMap<MessageId, Moved>,
    /// Where messages may be sent just now.
    pub destinations: &'a [Destination],
}

impl Commons<'_> {
    fn destination(&self, address: Address) -> Destination {
        *self.destinations.iter().find(|it| it.address == address).expect("it may be sent to")
    }
}

/// Something that a program has decided to do, or that a test has told it to.
#[derive(Clone, Copy, Debug)]
pub enum Cue {
    /// Send a message of this length.
    Send(Address, usize),
    /// Send a short message after a transfer that gives no completion.
    SendAfterTransfer(Address),
    /// Ask for a transfer that the offer at this address does not allow.
    TransferOutOfRange(Address),
    /// Ask for a route, as before a first send, until that is granted.
    LookUp(Address),
    /// Offer its region.
    Offer,
    /// The same, for one use.
    OfferOnce,
    /// Wait for the acks of all that it has sent.
    Flush,
    /// The same for one destination.
    FlushTo(Address),
    /// Watch a host, unless that is refused.
    Watch(Host),
}

/// The options of a socket that let its program act on the failure of a peer.
#[derive(Clone, Copy, Debug, Default)]
pub struct PeerOptions {
    /// Whether it wants events.
    pub events: bool,
    /// That of each destination, or 0.
    pub budget_bytes: u32,
    /// That of each message.
    pub lifetime: Option<Micros>,
    /// Its own linger time.
    pub linger: Option<Micros>,
}

impl PeerOptions {
    fn any(rng: &mut Rng) -> Self {
        Self {
            events: !once_in(rng, 4),
            budget_bytes: pick(rng, &[0, 1, 20_000, 1 << 20]),
            lifetime: rng.bool().then(|| any_magnitude(rng, 5 * SECOND)),
            linger: rng.bool().then(|| pick(rng, &[0, 100 * MILLISECOND, 3 * SECOND])),
        }
    }
}

/// What a program has read, apart from pongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Heard {
    /// A message from this address.
    Message(Address),
    /// An event, with its count.
    Event(Address, PeerChange, u64),
}

pub struct Program {
    pub node: usize,
    pub address: Address,
    user: Uid,
    socket: Option<Socket>,
    /// Neither thread runs before its time.
    sender_resumes_at: Micros,
    pub reader_resumes_at: Micros,
    /// The destinations that it is to cancel at its next chance.
    pub cancels: Vec<Address>,
    /// How many messages it is still to send.
    pub quota: u64,
    /// What it is to do before anything of its own choice.
    pub script: VecDeque<Cue>,
    /// Whether it has asked for a nudge since a limit last refused it a route.
    awaits_route: bool,
    /// Whether the reading thread has been woken meanwhile, which is all that a nudge does.
    was_nudged: bool,
    /// The size of its buffers, unless it is to choose.
    pub buffer_bytes: Option<u32>,
    /// How many messages it has read from each address.
    pub reads_from: BTreeMap<Address, usize>,
    /// Whether it opens a socket when it has none.
    pub is_wanted: bool,
    /// Those of its socket.
    pub options: PeerOptions,
    /// All that it has read, if it wants events.
    pub heard: Vec<Heard>,
    /// That of the last completion that it has read.
    pub last_status: Option<Status>,
}

impl Program {
    pub fn new(node: usize, address: Address, user: Uid) -> Self {
        let (sender_resumes_at, reader_resumes_at, cancels, quota) = Default::default();
        let (script, awaits_route, buffer_bytes, reads_from) = Default::default();
        let (socket, is_wanted) = (None, true);
        Self {
            node,
            address,
            user,
            socket,
            sender_resumes_at,
            reader_resumes_at,
            cancels,
            quota,
            script,
            awaits_route,
            was_nudged: false,
            buffer_bytes,
            reads_from,
            is_wanted,
            options: PeerOptions::default(),
            heard: Vec::new(),
            last_status: None,
        }
    }

    pub fn is_bound(&self) -> bool {
        self.socket.as_ref().is_some_and(|socket| socket.is_bound)
    }

    /// That of its socket, if it has one.
    pub fn socket_number(&self) -> Option<u64> {
        self.socket.as_ref().map(|socket| socket.number)
    }

    pub fn is_congested(&self, to: Address) -> bool {
        self.socket.as_ref().is_some_and(|it| it.verdict(to) != Verdict::Clear)
    }

    pub fn is_throttled(&self) -> bool {
        self.socket.as_ref().is_some_and(Socket::is_throttled)
    }

    /// Has the reader wait for edges alone, and find that a stopped process has the lock.
    pub fn lock_reader_out(&mut self) {
        let socket = self.socket.as_mut().expect("it is open");
        socket.polls = true;
        socket.header().options.flags.fetch_or(option::EDGE_TRIGGERED | option::WATCHED, Relaxed);
        socket.connection.stop_a_reader();
        socket.header().receive_lock.note_refusal();
        socket.locked_out_at = Some(socket.header().delivered.tail.latest_serial());
    }

    /// Lets that process go on, or kills it.
    pub fn end_stopped_reader(&self, is_killed: bool) {
        self.socket.as_ref().expect("it is open").connection.end_stopped_reader(is_killed);
    }

    /// Closes its socket, and returns the socket's number. It opens another after `pause`.
    pub fn close(&mut self, clock: &Clock, pause: Micros) -> Option<u64> {
        let socket = self.socket.take()?;
        socket.connection.close();
        self.cancels.clear();
        self.script.clear();
        self.awaits_route = false;
        self.sender_resumes_at = clock.now() + pause;
        Some(socket.number)
    }

    /// What it is still waiting for, if anything.
    pub fn unfinished(&self) -> Option<String> {
        let Some(socket) = self.socket.as_ref().filter(|socket| socket.is_bound) else {
            return Some("a socket".to_owned());
        };
        let (header, quota) = (socket.header(), self.quota);
        let unacknowledged = header.unacknowledged_bytes();
        let is_idle = socket.wait.is_none() && self.cancels.is_empty() && self.script.is_empty();
        let receipts = socket.awaited_receipts;
        let is_done = quota == 0 && unacknowledged == 0 && receipts == 0 && is_idle;
        (!is_done).then(|| {
            format!("{:?}, with {quota} to send, {unacknowledged} bytes out and {receipts} receipts due", socket.wait)
        })
    }

    pub fn next_deadline(&self, now: Micros) -> Option<Micros> {
        [self.sender_resumes_at, self.reader_resumes_at].into_iter().filter(|&at| at > now).min()
    }

    pub fn is_sender_awake(&self, node: &Node, clock: &Clock) -> bool {
        if self.sender_resumes_at > clock.now() {
            return false;
        }
        let Some(socket) = &self.socket else {
            let can_bind = node.hosts.contains(&self.address.0);
            return self.is_wanted && can_bind && node.is_running() && !node.is_stopping();
        };
        match socket.wait {
            Some(wait @ Wait::Reply(_)) => socket.has_woken(wait),
            // A signal interrupts any other call.
            _ if !self.cancels.is_empty() => true,
            Some(wait) => socket.has_woken(wait),
            None => self.quota > 0 || !self.script.is_empty(),
        }
    }

    pub fn is_reader_awake(&self, clock: &Clock) -> bool {
        let socket = self.socket.as_ref().filter(|_| self.reader_resumes_at <= clock.now());
        socket.is_some_and(|socket| match socket.polls {
            true if socket.locked_out_at
                == Some(socket.header().delivered.tail.latest_serial()) =>
            {
                false
            }
            true => !socket.connection.wire().tokens.is_empty(),
            false => !socket.connection.is_asleep_on(&socket.header().signals.readers.word),
        })
    }

    /// Lets the sending thread, which is awake, take a step.
    pub fn step_sender(&mut self, node: &mut Node, commons: &mut Commons<'_>) {
        let Some(socket) = &mut self.socket else { return self.open(node, commons) };
        match socket.wait.take() {
            Some(Wait::Reply(request)) => self.take_reply(request, commons),
            _ if !self.cancels.is_empty() => {
                let (host, port) = self.cancels.remove(0);
                commons.oracle.cancelled(socket.number, (host, port));
                socket.ask(Request::Cancel { host: socket.nat.inward(host), port });
            }
            Some(Wait::Flush(flush)) => socket.flush(flush, commons.oracle),
            Some(Wait::FlushTo(to, flush)) => socket.flush_to(to, flush, commons.oracle),
            _ if !self.script.is_empty() => self.follow_script(commons),
            Some(Wait::Wake(to) | Wait::Writable(to) | Wait::Readable(to) | Wait::Nudged(to)) => {
                self.send_burst(Some(to), commons);
            }
            None => self.choose(commons),
        }
    }

    fn open(&mut self, node: &mut Node, commons: &mut Commons<'_>) {
        let Commons { scenario, rng, clock, oracle, .. } = commons;
        let Some(connection) = node.attach(self.user) else {
            self.sender_resumes_at = clock.now() + RETRY_PAUSE;
            return;
        };
        let (header, polls) = (connection.mapping().header, rng.bool());
        for buffer in [&header.options.send_buffer_bytes, &header.options.receive_buffer_bytes] {
            buffer.store(self.buffer_bytes.unwrap_or_else(|| scenario.buffer_bytes(rng)), Relaxed);
        }
        header.options.flags.store(option::LONG_MESSAGES, Relaxed);
        if scenario.has_peer_options {
            self.options = PeerOptions::any(rng);
        }
        let PeerOptions { events, budget_bytes, linger, .. } = self.options;
        header.options.flags.fetch_or(if events { option::PEER_EVENTS } else { 0 }, Relaxed);
        header
            .options
            .flags
            .fetch_or(if budget_bytes > 0 { option::HAS_HAD_BUDGETS } else { 0 }, Relaxed);
        header.options.budget_bytes.store(budget_bytes, Relaxed);
        header.options.set_linger(linger.map(Duration::from_micros));
        if polls {
            header.options.flags.fetch_or(pick(rng, &[0, option::EDGE_TRIGGERED]), Relaxed);
            let _ = header.watch();
        }
        let socket = self.socket.insert(Socket {
            number: rng.u64(..),
            board: node.board().clone(),
            connection,
            nat: node.nat,
            polls,
            expects_nudges: rng.bool(),
            tos: pick(rng, scenario.types_of_service),
            is_bound: false,
            wait: None,
            false_alarms: 0,
            locked_out_at: None,
            used_cells: 0,
            used_offered_cells: Default::default(),
            awaited_receipts: 0,
        });
        oracle.news.listeners.extend(events.then_some(socket.number));
        let (host, port) = (node.nat.inward(self.address.0), self.address.1);
        socket.ask(Request::Bind { host, port, transport: None });
    }

    fn take_reply(&mut self, request: Request, commons: &mut Commons<'_>) {
        let socket = self.socket.as_mut().expect("it has asked");
        let mailbox = &socket.connection.mapping().header.mailbox;
        if !mailbox.is_idle() {
            return socket.sleep(Wait::Reply(request), |header| &header.signals.control);
        }
        let reply: Result<Reply, _> = mailbox.reply();
        commons.clock.trace(format_args!("{:?} asked {request:?}: {reply:?}", self.address));
        match (request, reply) {
            (Request::Bind { .. }, Ok(_)) => socket.is_bound = true,
            (Request::Bind { .. }, Err(_)) => _ = self.close(commons.clock, RETRY_PAUSE),
            (Request::Route { .. }, reply) => self.take_route(reply, commons.clock),
            (Request::Watch { host, .. }, Ok(_)) => {
                commons.oracle.news.watches.insert((socket.number, socket.nat.outward(host)));
            }
            (Request::Offer(_), Ok([cookie, _])) => {
                let arena = socket.connection.arena().clone();
                let used_cells = socket.used_offered_cells.clone();
                let cookie = Cookie::from_bits(cookie);
                commons.offers.insert(self.address, Advertised { cookie, arena, used_cells });
            }
            _ => {}
        }
    }

    fn take_route(&mut self, reply: Result<Reply, Refusal>, clock: &Clock) {
        let socket = self.socket.as_mut().expect("it has asked");
        let Some(&Cue::LookUp(to)) = self.script.front() else { panic!("it has not asked") };
        let has_asked_for_nudge = std::mem::take(&mut self.awaits_route);
        if !matches!(reply, Err(Refusal::UserSessions | Refusal::DaemonSessions)) {
            self.script.pop_front();
        } else if !socket.polls {
            self.sender_resumes_at = clock.now() + RETRY_PAUSE;
        } else if has_asked_for_nudge {
            socket.wait = Some(if self.was_nudged { Wait::Nudged(to) } else { Wait::Readable(to) });
        } else {
            // It looks again, since the limit may have ended just now.
            socket.await_end_of_limit(to.1);
            (self.awaits_route, self.was_nudged) = (true, false);
        }
    }

    /// Decides what to do next, and does it.
    fn choose(&mut self, commons: &mut Commons<'_>) {
        let socket = self.socket.as_mut().expect("it is open");
        let destination = pick(commons.rng, commons.destinations);
        match commons.rng.u8(..40) {
            0 => self.script.push_back(Cue::LookUp(destination.address)),
            1 | 9 | 10 if !commons.scenario.has_absent_host => self.script.push_back(Cue::Flush),
            2 => {
                // Nobody reads a ping, but a flush waits for it.
                let ping = destination.for_ping();
                if socket.send((ping.address, Deadline::NEVER), &[], None).is_ok() {
                    commons.oracle.sent(self.flow(ping.address), 0, ping, false);
                }
            }
            3..6 if commons.scenario.has_transfers => {
                socket.ask(Request::Offer(transfers::terms(once_in(commons.rng, 4))));
            }
            11 | 12 if self.options.events => {
                self.script.push_back(Cue::Watch(destination.address.0))
            }
            13 | 14 if socket.has_budgets() && !commons.scenario.has_absent_host => {
                self.script.push_back(Cue::FlushTo(destination.address));
            }
            6..9 => {
                self.sender_resumes_at = commons.clock.now() + any_magnitude(commons.rng, 1 << 21)
            }
            _ => self.send_burst(None, commons),
        }
    }

    fn follow_script(&mut self, commons: &mut Commons<'_>) {
        for _ in 0..=any_magnitude(commons.rng, 16) {
            let socket = self.socket.as_mut().expect("it is open");
            let is_done = match self.script.front() {
                Some(&Cue::Send(to, length)) => {
                    self.send(commons.destination(to), length, None, commons)
                }
                Some(&Cue::SendAfterTransfer(to)) => {
                    let transfer = Some((Some(commons.offers[&to].peek()), Notify::Never));
                    self.send(commons.destination(to), MIN_PAYLOAD_BYTES, transfer, commons)
                }
                Some(&Cue::TransferOutOfRange(to)) => {
                    let local = (socket.connection.arena(), socket.used_cells);
                    let id = commons.oracle.next_id();
                    let (transfer, moved) = commons.offers[&to].plan(local, Direction::Read, id);
                    let transfer = Transfer { address: u32::MAX.into(), ..transfer };
                    let submission = Some((Some(transfer), Notify::Always));
                    let destination = commons.destination(to);
                    let is_sent = self.send(destination, MIN_PAYLOAD_BYTES, submission, commons);
                    commons.transfers.extend(is_sent.then_some((id, moved)));
                    is_sent
                }
                Some(&Cue::LookUp((host, _))) => {
                    socket.ask(Request::Route { host: socket.nat.inward(host), tos: socket.tos });
                    false
                }
                Some(Cue::Offer | Cue::OfferOnce) => {
                    let once = matches!(self.script.pop_front(), Some(Cue::OfferOnce));
                    return socket.ask(Request::Offer(transfers::terms(once)));
                }
                Some(Cue::Flush) => {
                    self.script.pop_front();
                    return socket.begin_flush(commons.oracle);
                }
                Some(&Cue::FlushTo(to)) => {
                    self.script.pop_front();
                    return socket.begin_flush_to(to, commons.oracle);
                }
                Some(&Cue::Watch(host)) => {
                    self.script.pop_front();
                    let (host, tos) = (socket.nat.inward(host), socket.tos);
                    return socket.ask(Request::Watch { host, tos, on: true });
                }
                None => false,
            };
            if !is_done {
                return;
            }
            self.script.pop_front();
        }
    }

    fn send_burst(&mut self, retried: Option<Address>, commons: &mut Commons<'_>) {
        let known = commons.destinations.iter().find(|it| Some(it.address) == retried);
        let to = known.copied().unwrap_or_else(|| pick(commons.rng, commons.destinations));
        for _ in 0..self.quota.min(1 + any_magnitude(commons.rng, 16)) {
            let (id, length) = (commons.oracle.next_id(), commons.scenario.length(commons.rng));
            let planned = self.plan_transfer(to.address, id, commons);
            let transfer = planned.as_ref().map(|(transfer, _)| *transfer);
            let wants_receipt = commons.scenario.has_receipts && once_in(commons.rng, 4);
            let submission =
                (transfer.is_some() || wants_receipt).then_some((transfer, Notify::Always));
            if !self.send(to, length, submission, commons) {
                return;
            }
            if let Some((_, moved)) = planned {
                commons.offers[&to.address].used_cells.update(|cells| cells + 1);
                self.socket.as_mut().expect("it is open").used_cells += 1;
                commons.transfers.insert(id, moved);
            }
            self.quota -= 1;
        }
    }

    /// Sometimes plans a transfer to go before a message.
    fn plan_transfer(
        &self,
        to: Address,
        id: MessageId,
        commons: &mut Commons<'_>,
    ) -> Option<(Transfer, Moved)> {
        let socket = self.socket.as_ref().filter(|it| it.used_cells < CELLS)?;
        let offer = commons.offers.get(&to).filter(|it| it.used_cells.get() < CELLS)?;
        let local = (socket.connection.arena(), socket.used_cells);
        match commons.rng.u8(..15) {
            0 => Some(offer.plan(local, Direction::Read, id)),
            1 => Some(offer.plan(local, Direction::Write, id)),
            2 => Some(offer.plan_atomic(local, commons.rng.bool(), id)),
            _ => None,
        }
    }

    /// Says whether the message was accepted. If not, the thread waits.
    fn send(
        &mut self,
        to: Destination,
        length: usize,
        submission: Option<(Option<Transfer>, Notify)>,
        commons: &mut Commons<'_>,
    ) -> bool {
        let socket = self.socket.as_mut().expect("it is open");
        let buffer_bytes = socket.header().options.send_buffer_bytes.load(Relaxed) as usize;
        let (id, length) = (commons.oracle.next_id(), length.min(buffer_bytes));
        let submitted = submission.map(|(transfer, notify)| (transfer, id, notify));
        let end = self.options.lifetime.map(|lifetime| commons.clock.now() + lifetime);
        let deadline = end.map_or(Deadline::NEVER, |end| Deadline::at(Duration::from_micros(end)));
        let outcome = socket.send((to.address, deadline), &payload(id, length), submitted);
        commons.clock.trace(format_args!(
            "{:?} sends {id} to {:?}: {length} bytes, {submission:?}: {outcome:?}",
            self.address, to.address
        ));
        match outcome {
            Ok(()) => {
                let is_reported = matches!(submission, Some((Some(_), Notify::Always)));
                commons.oracle.sent(self.flow(to.address), length, to, is_reported);
                end.into_iter().for_each(|end| commons.oracle.set_deadline(end));
            }
            // A blocking call fails too, and is promised no wake-up.
            Err(Refused::Throttled) if !socket.polls => {
                self.sender_resumes_at = commons.clock.now() + RETRY_PAUSE;
            }
            Err(refused) => socket.wait_out(refused, to.address),
        }
        outcome.is_ok()
    }

    fn flow(&self, to: Address) -> Flow {
        let Socket { number, tos, .. } = *self.socket.as_ref().expect("it is open");
        Flow { socket: number, sender: Party::Node(self.node), from: self.address, to, tos }
    }

    /// Lets the reading thread, which is awake, take a step. `is_owner` is as in [`Reader`].
    pub fn step_reader(&mut self, is_owner: bool, commons: &mut Commons<'_>) {
        let socket = self.socket.as_mut().expect("it is awake");
        self.was_nudged = true;
        if let Some(Wait::Readable(to)) = socket.wait {
            socket.wait = Some(Wait::Nudged(to));
        }
        let reader = Reader { party: Party::Node(self.node), address: self.address, is_owner };
        let connection = &*socket.connection;
        let header = connection.mapping().header;
        for _ in 0..=any_magnitude(commons.rng, 32) {
            let received = connection.receive();
            let events = std::mem::take(&mut connection.wire().events);
            for PeerEvent { peer, change, count, .. } in events {
                let peer = (socket.nat.outward(peer.into()), peer.port());
                commons.clock.trace(format_args!(
                    "{:?} hears of {peer:?}: {count} {change:?}",
                    self.address
                ));
                commons.oracle.news.read(socket.number, peer, change, count);
                self.heard.push(Heard::Event(peer, change, count));
            }
            while let Some(completion) = header.tickets.take_completion() {
                commons.clock.trace(format_args!("{:?} hears of {completion:?}", self.address));
                let Completion { token: id, status, .. } = completion;
                self.last_status = Some(status);
                let Some(moved) = commons.transfers.get(&id) else {
                    socket.awaited_receipts -= 1;
                    commons.oracle.receipt_came(id, status);
                    continue;
                };
                commons.oracle.transfer_ended(id, status);
                if status == Status::Success {
                    moved.check(id);
                }
            }
            match received {
                Some((Record { port: PING_PORT, .. }, bytes)) => assert_eq!(bytes, [], "a pong"),
                Some((Record { host, port, .. }, bytes)) => {
                    let host = socket.nat.outward(host);
                    let id = commons.oracle.arrived((host, port), reader, &bytes);
                    *self.reads_from.entry((host, port)).or_default() += 1;
                    self.heard.extend(self.options.events.then_some(Heard::Message((host, port))));
                    commons.clock.trace(format_args!("{:?} reads {id}", self.address));
                    commons.transfers.get(&id).into_iter().for_each(|moved| moved.check(id));
                }
                None if socket.polls => {
                    assert_eq!(
                        connection.wire().tokens,
                        [],
                        "`poll` calls an empty socket readable"
                    );
                    break;
                }
                None => {
                    connection.sleep_on(&header.signals.readers.word);
                    break;
                }
            }
        }
    }
}

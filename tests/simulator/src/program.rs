//! A program with one socket, a thread that sends and a thread that reads. It uses the real code
//! for the rings, and each thread sleeps until the daemon wakes it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use fastrand::Rng;
use rds_proto::client::{
    Access, Board, Cookie, Direction, Extent, Header, Notify, Obstacle, Outgoing, PLUG_BYTES,
    Record, Reply, Request, Status, Terms, Transfer, Verdict, WakeWord, option, port_class,
};
use rds_proto::memory::Span;
use rds_proto::wire::PING_PORT;
use rdsd_fakes::FakeConnection;
use rdsd_store::{Memory, Uid};

use crate::clock::{MILLISECOND, Micros};
use crate::oracle::{Address, Excuses, Flow, MessageId, Oracle, Party, Reader, payload};
use crate::scenario::{Scenario, any_magnitude, once_in, pick};
use crate::{Clock, Node};

/// A region is cut into cells of this size, each for one transfer.
const CELL_BYTES: u32 = 5000;
const CELLS: u32 = 16;
/// The first half of a region is offered, and the second is for the program's own transfers.
const REGION: Extent = Extent { start: 0, length: 2 * CELLS * CELL_BYTES };
const OFFERED: Extent = Extent { start: 0, length: CELLS * CELL_BYTES };

/// `poll` spins if this many sends in a row are refused, though it said that there was room.
const MAX_FALSE_ALARMS: u32 = 20;

/// A transfer that a program has asked for.
#[derive(Clone)]
pub struct Moved {
    direction: Direction,
    /// The cell at each end.
    local: Cell,
    remote: Cell,
}

#[derive(Clone)]
struct Cell(Memory, u32);

impl Cell {
    fn bytes(&self) -> Span<'_> {
        self.0.bytes().slice((self.1 * CELL_BYTES) as usize, CELL_BYTES as usize)
    }

    fn holds(&self, id: MessageId) -> bool {
        let mut bytes = Vec::new();
        self.bytes().view().append_to(&mut bytes);
        bytes == payload(id, CELL_BYTES as usize)
    }
}

impl Moved {
    fn check(&self, id: MessageId) {
        let target = if self.direction == Direction::Read { &self.local } else { &self.remote };
        assert!(target.holds(id), "the transfer before message {id} has not moved its bytes");
    }
}

/// An offer, as other programs have heard of it.
pub struct Advertised {
    cookie: Cookie,
    arena: Memory,
    used_cells: u32,
}

/// What programs share, apart from the daemons.
pub struct Commons<'a> {
    pub scenario: &'a Scenario,
    pub rng: &'a mut Rng,
    pub clock: &'a Clock,
    pub oracle: &'a mut Oracle,
    /// The latest offer at each address. Its socket or its daemon may be gone.
    pub offers: &'a mut BTreeMap<Address, Advertised>,
    pub transfers: &'a mut BTreeMap<MessageId, Moved>,
    /// Where messages may be sent just now, and what may become of one that is sent there.
    pub destinations: &'a [(Address, Excuses)],
}

/// What the sending thread is waiting for.
#[derive(Clone, Copy, Debug)]
enum Wait {
    Reply(Request),
    /// A wake-up of its futex, to send to this address again.
    Wake(Address),
    /// `POLLOUT`, to do the same.
    Writable(Address),
    /// `POLLIN`, to do the same. The reading thread passes it on.
    Readable(Address),
    /// Nothing any more: it has been passed on.
    Nudged(Address),
    /// The acks of all before this position.
    Flush(u64),
}

struct Socket {
    number: u64,
    connection: Arc<FakeConnection>,
    board: Memory,
    /// Whether it waits in `poll` rather than in its calls.
    polls: bool,
    tos: u8,
    is_bound: bool,
    wait: Option<Wait>,
    false_alarms: u32,
    used_cells: u32,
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
    /// The destinations and lengths of messages that it is to send before any of its own choice.
    pub script: VecDeque<(Address, usize)>,
    /// The size of its buffers, unless it is to choose.
    pub buffer_bytes: Option<u32>,
    /// How many messages it has read from each address.
    pub reads_from: BTreeMap<Address, usize>,
    /// Whether it opens a socket when it has none.
    pub is_wanted: bool,
}

impl Program {
    pub fn new(node: usize, address: Address, user: Uid) -> Self {
        let (sender_resumes_at, reader_resumes_at, cancels, quota) = Default::default();
        let (script, buffer_bytes, reads_from) = Default::default();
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
            buffer_bytes,
            reads_from,
            is_wanted,
        }
    }

    pub fn is_bound(&self) -> bool {
        self.socket.as_ref().is_some_and(|socket| socket.is_bound)
    }

    pub fn is_congested(&self, (host, port): Address) -> bool {
        self.socket.as_ref().is_some_and(|it| it.board().check(host, port) != Verdict::Clear)
    }

    pub fn is_throttled(&self) -> bool {
        self.socket.as_ref().is_some_and(|it| it.header().identity.throttle().is_err())
    }

    /// Closes its socket, and returns the socket's number. It opens another after `pause`.
    pub fn close(&mut self, clock: &Clock, pause: Micros) -> Option<u64> {
        let socket = self.socket.take()?;
        socket.connection.close();
        self.cancels.clear();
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
        let is_done =
            quota == 0 && unacknowledged == 0 && socket.wait.is_none() && self.cancels.is_empty();
        (!is_done).then(|| {
            format!("{:?}, with {quota} to send and {unacknowledged} bytes out", socket.wait)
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
        let (connection, signals) = (&socket.connection, &socket.header().signals);
        match socket.wait {
            Some(Wait::Reply(_)) => !connection.is_asleep_on(&signals.control),
            // A signal interrupts any other call.
            _ if !self.cancels.is_empty() => true,
            Some(Wait::Wake(_) | Wait::Flush(_)) => !connection.is_asleep_on(&signals.writable),
            Some(Wait::Writable(_)) => !connection.wire().packets.contains(&PLUG_BYTES),
            Some(Wait::Readable(_)) => false,
            Some(Wait::Nudged(_)) => true,
            None => self.quota > 0 || !self.script.is_empty(),
        }
    }

    pub fn is_reader_awake(&self, clock: &Clock) -> bool {
        let socket = self.socket.as_ref().filter(|_| self.reader_resumes_at <= clock.now());
        socket.is_some_and(|socket| match socket.polls {
            true => !socket.connection.wire().tokens.is_empty(),
            false => !socket.connection.is_asleep_on(&socket.header().signals.readable),
        })
    }

    /// Lets the sending thread, which is awake, take a step.
    pub fn step_sender(&mut self, node: &mut Node, commons: &mut Commons<'_>) {
        let Some(socket) = &mut self.socket else { return self.open(node, commons) };
        match socket.wait.take() {
            Some(Wait::Reply(request)) => self.take_reply(request, commons),
            _ if !self.cancels.is_empty() => {
                let (host, port) = self.cancels.remove(0);
                let is_doomed =
                    |flow: Flow| flow.socket == socket.number && flow.to == (host, port);
                commons.oracle.excuse(Excuses::UNREAD, |message| is_doomed(message.flow));
                socket.ask(Request::Cancel { host, port });
            }
            Some(Wait::Flush(position)) => socket.flush(position, commons.oracle),
            Some(Wait::Wake(to) | Wait::Writable(to) | Wait::Readable(to) | Wait::Nudged(to)) => {
                self.send_burst(Some(to), commons);
            }
            None if self.script.is_empty() => self.choose(commons),
            None => self.send_burst(None, commons),
        }
    }

    fn open(&mut self, node: &mut Node, commons: &mut Commons<'_>) {
        let Commons { scenario, rng, clock, .. } = commons;
        let Some(connection) = node.attach(self.user) else {
            self.sender_resumes_at = clock.now() + 100 * MILLISECOND;
            return;
        };
        let (header, polls) = (connection.mapping().header, rng.bool());
        for buffer in [&header.options.send_buffer_bytes, &header.options.receive_buffer_bytes] {
            buffer.store(self.buffer_bytes.unwrap_or_else(|| scenario.buffer_bytes(rng)), Relaxed);
        }
        if polls {
            header.options.flags.store(pick(rng, &[0, option::EDGE_TRIGGERED]), Relaxed);
            let _ = header.watch();
        }
        let socket = self.socket.insert(Socket {
            number: rng.u64(..),
            board: node.board().clone(),
            connection,
            polls,
            tos: pick(rng, scenario.types_of_service),
            is_bound: false,
            wait: None,
            false_alarms: 0,
            used_cells: 0,
        });
        socket.ask(Request::Bind { host: self.address.0, port: self.address.1, transport: None });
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
            (Request::Bind { .. }, Err(_)) => _ = self.close(commons.clock, 100 * MILLISECOND),
            (Request::Offer(_), Ok([cookie, _])) => {
                let arena = socket.connection.arena().clone();
                let earlier = commons.offers.get(&self.address);
                let is_same =
                    |it: &&Advertised| it.arena.bytes().as_ptr() == arena.bytes().as_ptr();
                let used_cells = earlier.filter(is_same).map_or(0, |it| it.used_cells);
                let cookie = Cookie::from_bits(cookie);
                commons.offers.insert(self.address, Advertised { cookie, arena, used_cells });
            }
            _ => {}
        }
    }

    /// Decides what to do next, and does it.
    fn choose(&mut self, commons: &mut Commons<'_>) {
        let socket = self.socket.as_mut().expect("it is open");
        let ((host, _), excuses) = pick(commons.rng, commons.destinations);
        match commons.rng.u8(..40) {
            0 => socket.ask(Request::Route { host, tos: socket.tos }),
            1 | 9 | 10 if !commons.scenario.has_absent_host => {
                socket.flush(socket.header().sending.tail.load().position, commons.oracle);
            }
            2 => {
                // Nobody reads a ping, but a flush waits for it.
                if socket.send(Record::message(host, PING_PORT, 0), &[], None).is_ok() {
                    let (sender, from, to) =
                        (Party::Node(self.node), self.address, (host, PING_PORT));
                    let flow = Flow { socket: socket.number, sender, from, to, tos: 0 };
                    commons.oracle.sent(flow, 0, excuses | Excuses::UNREAD, false);
                }
            }
            3..6 if commons.scenario.has_transfers => {
                let (part, access, once) = (OFFERED, Access::ReadWrite, once_in(commons.rng, 4));
                socket.ask(Request::Offer(Terms { region: REGION, part, access, once }));
            }
            6..9 => {
                self.sender_resumes_at = commons.clock.now() + any_magnitude(commons.rng, 1 << 21)
            }
            _ => self.send_burst(None, commons),
        }
    }

    fn send_burst(&mut self, retried: Option<Address>, commons: &mut Commons<'_>) {
        let socket = self.socket.as_mut().expect("it is open");
        let retried = self.script.front().map(|it| it.0).or(retried);
        let known = retried.and_then(|to| commons.destinations.iter().find(|it| it.0 == to));
        let (to, excuses) =
            known.copied().unwrap_or_else(|| pick(commons.rng, commons.destinations));
        for _ in 0..=any_magnitude(commons.rng, 16) {
            let length = match self.script.front() {
                Some(&(next, length)) if next == to => length,
                None if self.quota > 0 => commons.scenario.length(commons.rng),
                _ => return,
            };
            // The library refuses a send while a limit has throttled the socket.
            if socket.header().identity.throttle().is_err() {
                self.sender_resumes_at = commons.clock.now() + 100 * MILLISECOND;
                return;
            }
            let buffer_bytes = socket.header().options.send_buffer_bytes.load(Relaxed) as usize;
            let (id, length) = (commons.oracle.next_id(), length.min(buffer_bytes));
            let record = Record { tos: socket.tos, ..Record::message(to.0, to.1, length as u32) };
            let wants_transfer = socket.used_cells < CELLS && once_in(commons.rng, 5);
            let offer =
                commons.offers.get_mut(&to).filter(|it| wants_transfer && it.used_cells < CELLS);
            let planned =
                offer.as_deref().map(|offer| socket.plan_transfer(offer, id, commons.rng));
            let transfer = planned.as_ref().map(|(transfer, _)| (*transfer, id));
            if let Err(obstacle) = socket.send(record, &payload(id, length), transfer) {
                return socket.wait_out(obstacle, to);
            }
            socket.false_alarms = 0;
            commons.clock.trace(format_args!(
                "{:?} sends {id} to {to:?}: {length} bytes, {transfer:?}",
                self.address
            ));
            let (sender, from) = (Party::Node(self.node), self.address);
            let flow = Flow { socket: socket.number, sender, from, to, tos: socket.tos };
            commons.oracle.sent(flow, length, excuses, planned.is_some());
            if let (Some(offer), Some((_, moved))) = (offer, planned) {
                (offer.used_cells, socket.used_cells) =
                    (offer.used_cells + 1, socket.used_cells + 1);
                commons.transfers.insert(id, moved);
            }
            self.quota -= u64::from(self.script.pop_front().is_none());
        }
    }

    /// Lets the reading thread, which is awake, take a step. `is_owner` is as in [`Reader`].
    pub fn step_reader(&mut self, is_owner: bool, commons: &mut Commons<'_>) {
        let socket = self.socket.as_mut().expect("it is awake");
        if let Some(Wait::Readable(to)) = socket.wait {
            socket.wait = Some(Wait::Nudged(to));
        }
        let reader = Reader { party: Party::Node(self.node), address: self.address, is_owner };
        let (connection, header) = (&*socket.connection, socket.header());
        for _ in 0..=any_magnitude(commons.rng, 32) {
            let received = connection.receive();
            while let Some(completion) = header.tickets.take_completion() {
                commons.clock.trace(format_args!("{:?} hears of {completion:?}", self.address));
                commons.oracle.transfer_ended(completion.token, completion.status);
                if completion.status == Status::Success {
                    commons.transfers[&completion.token].check(completion.token);
                }
            }
            match received {
                Some((Record { port: PING_PORT, .. }, bytes)) => assert_eq!(bytes, [], "a pong"),
                Some((Record { host, port, .. }, bytes)) => {
                    let id = commons.oracle.arrived((host, port), reader, &bytes);
                    *self.reads_from.entry((host, port)).or_default() += 1;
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
                    connection.sleep_on(&header.signals.readable);
                    break;
                }
            }
        }
    }
}

impl Socket {
    fn header(&self) -> &Header {
        self.connection.mapping().header
    }

    fn board(&self) -> &Board {
        self.board.bytes().overlay(0)
    }

    fn sleep(&mut self, wait: Wait, word: fn(&Header) -> &WakeWord) {
        self.connection.sleep_on(word(self.header()));
        self.wait = Some(wait);
    }

    fn ask(&mut self, request: Request) {
        self.connection.post(request);
        self.sleep(Wait::Reply(request), |header| &header.signals.control);
    }

    fn flush(&mut self, position: u64, oracle: &mut Oracle) {
        let header = self.header();
        if header.drained.settled.load(Acquire) < position {
            header.sending.flushing.fetch_max(position, Release);
            self.connection.ring();
            self.sleep(Wait::Flush(position), |header| &header.signals.writable);
        } else {
            oracle.flushed(self.number, true);
        }
    }

    /// Chooses the next cell at each end, and fills the one that is to be copied.
    fn plan_transfer(&self, offer: &Advertised, id: MessageId, rng: &mut Rng) -> (Transfer, Moved) {
        let direction = pick(rng, &[Direction::Read, Direction::Write]);
        let local = Cell(self.connection.arena().clone(), CELLS + self.used_cells);
        let remote = Cell(offer.arena.clone(), offer.used_cells);
        let source = if direction == Direction::Read { &remote } else { &local };
        source.bytes().copy_from(&payload(id, CELL_BYTES as usize)[..]);
        let transfer = Transfer {
            direction,
            region: REGION,
            part: Extent { start: local.1 * CELL_BYTES, length: CELL_BYTES },
            key: offer.cookie.key(),
            address: u64::from(offer.cookie.address() + remote.1 * CELL_BYTES),
            silent: false,
        };
        (transfer, Moved { direction, local, remote })
    }

    fn send(
        &self,
        record: Record,
        bytes: &[u8],
        transfer: Option<(Transfer, u64)>,
    ) -> Result<(), Obstacle> {
        let record =
            Record { attachment_words: Outgoing::words(false, transfer.is_some()), ..record };
        self.connection.send(self.board(), &record, bytes, || {
            let tickets = &self.header().tickets;
            let submit = |(transfer, token)| {
                let ticket = tickets.vacancy().expect("there are more tickets than cells");
                tickets.submit(ticket, token, Notify::Always);
                (transfer, ticket)
            };
            Outgoing { offer: None, transfer: transfer.map(submit) }
        })
    }

    fn wait_out(&mut self, obstacle: Obstacle, to: Address) {
        if let Verdict::Congested { reliefs } = self.board().check(to.0, to.1) {
            self.header().interest.register(port_class(to.1), reliefs, self.polls);
        }
        self.connection.ring();
        if !self.polls {
            self.sleep(Wait::Wake(to), |header| &header.signals.writable);
        } else if obstacle == Obstacle::Congestion {
            self.wait = Some(Wait::Readable(to));
        } else {
            self.false_alarms += 1;
            assert!(self.false_alarms < MAX_FALSE_ALARMS, "`poll` spins after {obstacle:?}");
            self.connection.plug();
            self.wait = Some(Wait::Writable(to));
        }
    }
}

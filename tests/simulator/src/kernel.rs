//! A model of Linux's RDS as a peer, upstream's or Oracle's, with one socket. `docs/protocols.md` describes its habits.
//!
//! It shares no logic with rdsd's sessions, so that the two cannot agree on a mistake.

use std::collections::{BTreeMap, VecDeque};

use rds_proto::wire::{
    CongestionMap, Extension, Extensions, FRAGMENT_BYTES, Header, MAP_BYTES, PING_PORT, PROBE_PORT,
    Reassembler, flag,
};
use rds_proto::{Host, Transport};
use rdsd_base::{Frames, LinkError, StreamReader};

use crate::clock::{MILLISECOND, Micros};
use crate::link::{Stream, trace_frame};
use crate::oracle::{
    Address, Destination, Excuses, Flow, MessageId, Oracle, Party, Reader, payload,
};
use crate::{CableEnd, Clock};

/// The port of the kernel's socket.
const PORT: u16 = 4000;
/// It asks for an ack with every ninth message.
const MESSAGES_PER_ACK: u64 = 9;
const RNR_TIMER_NANOS: u64 = 320_000;
/// The most SENDs that it takes in one step.
const RECEIVE_BATCH: usize = 8;
const REDIAL_PAUSE: Micros = 300 * MILLISECOND;

/// What names one of its connections: the peer, the type of service and the transport.
pub type Path = (Host, u8, Transport);

struct Queued {
    header: Header,
    /// None for a ping or a pong.
    id: Option<MessageId>,
    /// Whether it has been given to some link.
    started: bool,
    /// Where it ends in the stream of the present link, once it has been given to that.
    ends_at: Option<u64>,
}

/// What lasts as long as one link.
struct Link {
    end: CableEnd,
    stream: StreamReader,
    fragments: Reassembler,
    sent_bytes: u64,
    /// The last message received, which every header acknowledges.
    received: u64,
    owes_ack: bool,
    owes_map: bool,
}

#[derive(Default)]
struct Connection {
    link: Option<Link>,
    last_sequence: u64,
    expected: u64,
    unacknowledged: VecDeque<Queued>,
    /// For each stream that the daemon may still be reading, the messages that it has carried.
    forgotten: Vec<(CableEnd, Vec<MessageId>)>,
    has_probed: bool,
    /// When to dial, unless there is a link or a dial is under way.
    dial_at: Option<Micros>,
}

pub struct Kernel {
    pub address: Address,
    /// How many messages it is still to send.
    pub quota: u64,
    pub is_oracles: bool,
    pub answered_heartbeats: u64,
    /// How many messages its socket has read.
    pub reads: usize,
    /// Whether it also takes links on the transport that its socket does not use.
    pub has_both_transports: bool,
    transport: Transport,
    connections: BTreeMap<Path, Connection>,
    /// The last map of each peer. It outlasts links.
    maps: BTreeMap<Host, CongestionMap>,
    /// Its own port is congested until this time.
    congested_until: Option<Micros>,
    has_work: bool,
    clock: Clock,
}

impl Kernel {
    pub fn new(host: Host, transport: Transport, quota: u64, clock: &Clock) -> Self {
        let (connections, maps, congested_until, has_work) = Default::default();
        let (address, clock) = ((host, PORT), clock.clone());
        let (is_oracles, answered_heartbeats, reads, has_both_transports) = Default::default();
        Self {
            address,
            quota,
            is_oracles,
            answered_heartbeats,
            reads,
            has_both_transports,
            transport,
            connections,
            maps,
            congested_until,
            has_work,
            clock,
        }
    }

    pub fn has_transport(&self, transport: Transport) -> bool {
        self.has_both_transports || self.transport == transport
    }

    pub fn has_link(&self, path: Path) -> bool {
        self.connections.get(&path).is_some_and(|connection| connection.link.is_some())
    }

    pub fn ends(&self) -> impl Iterator<Item = &CableEnd> {
        self.connections.values().filter_map(|it| Some(&it.link.as_ref()?.end))
    }

    /// Gives up a link if it has one, and dials after `pause`.
    pub fn drop_link(&mut self, path: Path, pause: Micros) {
        self.connections.entry(path).or_default().drop_link(self.clock.now() + pause);
    }

    pub fn establish(&mut self, path: Path, end: CableEnd) {
        self.drop_link(path, 0);
        let connection = self.connections.entry(path).or_default();
        end.own().armed = true;
        end.own().rnr_timer_nanos = RNR_TIMER_NANOS;
        end.post_receives(end.quality().receives);
        connection.forgotten.push((end.clone(), Vec::new()));
        connection.link = Some(Link {
            end,
            stream: StreamReader::default(),
            fragments: Reassembler::default(),
            sent_bytes: 0,
            received: 0,
            owes_ack: false,
            owes_map: true,
        });
        connection.dial_at = None;
        if path.2 == Transport::Tcp && !std::mem::replace(&mut connection.has_probed, true) {
            connection.queue((PROBE_PORT, PING_PORT), 0, None).extensions =
                Extensions::of([Extension::Paths(8)]);
        }
        if path.2 == Transport::Rdma && self.is_oracles {
            let heartbeat = connection.queue((0, 0), 0, None);
            heartbeat.flags = flag::HEARTBEAT_PING | flag::ACK_REQUIRED;
            heartbeat.extensions = Extensions::of([Extension::Capabilities(1)]);
        }
        self.has_work = true;
    }

    /// A dial has come to nothing.
    pub fn dial_failed(&mut self, path: Path) {
        let connection = self.connections.entry(path).or_default();
        connection.dial_at = connection.link.is_none().then(|| self.clock.now() + REDIAL_PAUSE);
    }

    /// The connections that are to be dialled now.
    pub fn take_dials(&mut self) -> Vec<Path> {
        let now = self.clock.now();
        let is_due = |it: &mut Connection| it.dial_at.take_if(|at| *at <= now).is_some();
        self.connections.iter_mut().filter_map(|(&path, it)| is_due(it).then_some(path)).collect()
    }

    /// Its reader falls behind for `span`.
    pub fn congest(&mut self, span: Micros) {
        self.set_congested_until(Some(self.clock.now() + span));
    }

    fn set_congested_until(&mut self, until: Option<Micros>) {
        self.congested_until = until;
        let links = self.connections.values_mut().filter_map(|connection| connection.link.as_mut());
        links.for_each(|link| link.owes_map = true);
        self.has_work = true;
    }

    /// Whether a peer has said that a port is congested.
    pub fn is_congested(&self, (host, port): Address) -> bool {
        is_marked(self.maps.get(&host), port)
    }

    /// Its socket sends a message.
    pub fn send(&mut self, destination: Destination, length: usize, oracle: &mut Oracle) {
        let to = destination.address;
        let connection = self
            .connections
            .entry((to.0, 0, self.transport))
            .or_insert_with(|| Connection { dial_at: Some(0), ..Connection::default() });
        let id = oracle.next_id();
        self.clock.trace(format_args!("the kernel sends {id} to {to:?}: {length} bytes"));
        connection.queue((PORT, to.1), length, Some(id));
        let flow = Flow { socket: 0, sender: Party::Kernel, from: self.address, to, tos: 0 };
        oracle.sent(flow, length, destination, false);
        (self.quota, self.has_work) = (self.quota - 1, true);
    }

    /// Marks its last message to `peer` as one that follows a transfer with this `key`.
    pub fn name_key(&mut self, peer: Host, key: u32) {
        let last = self
            .connections
            .get_mut(&(peer, 0, self.transport))
            .and_then(|it| it.unacknowledged.back_mut());
        last.expect("it has sent").header.extensions = Extensions::of([Extension::Rdma { key }]);
    }

    /// How much it has yet to hand to its links.
    pub fn unsent_bytes(&self) -> usize {
        let queued = self
            .connections
            .values()
            .flat_map(|it| it.unacknowledged.iter().rev().take_while(|it| it.ends_at.is_none()));
        queued.map(|it| it.header.length as usize).sum()
    }

    /// Excuses the messages that it has forgotten, and that a daemon may have lost through a fault.
    pub fn excuse_unread(&mut self, oracle: &mut Oracle) {
        for connection in self.connections.values_mut() {
            connection.forget_carried();
            for (end, ids) in &mut connection.forgotten {
                if end.other().disturbed && !ids.is_empty() {
                    let ids = std::mem::take(ids);
                    oracle.excuse(Excuses::DROPPED, |message| ids.contains(&message.id));
                }
            }
            connection.forgotten.retain(|(end, _)| !end.own().closed || !end.other().closed);
        }
    }

    /// Receives and sends if there is cause to, and says whether there was.
    pub fn step(&mut self, oracle: &mut Oracle) -> bool {
        let now = self.clock.now();
        if self.congested_until.is_some_and(|until| until <= now) {
            self.set_congested_until(None);
        }
        let has_event = |end: &CableEnd| std::mem::take(&mut end.own().has_event);
        if self.ends().filter(|end| has_event(end)).count() == 0 && !self.has_work {
            return false;
        }
        self.has_work = false;
        let reader = Reader { party: Party::Kernel, address: self.address, is_owner: true };
        let mut map = CongestionMap::default();
        self.congested_until.iter().for_each(|_| map.set(PORT));
        for (&(peer, ..), connection) in &mut self.connections {
            let Some(link) = &mut connection.link else { continue };
            link.end.own().armed = true;
            let mut frames = Frames::default();
            let received = link.receive(&mut frames);
            frames
                .0
                .iter()
                .for_each(|(header, _)| trace_frame(&link.end, self.address.0, peer, header));
            for (header, payload) in frames.0 {
                self.answered_heartbeats += u64::from(header.has(flag::HEARTBEAT_PONG));
                if header.flags == flag::CONGESTION_MAP {
                    self.maps.insert(peer, CongestionMap(payload.try_into().expect("a whole map")));
                    connection.take_ack(header.ack);
                } else if connection.take(&header, self.maps.get(&peer))
                    && header.destination_port == PORT
                {
                    let id = oracle.arrived((peer, header.source_port), reader, &payload);
                    self.clock.trace(format_args!("the kernel reads {id}"));
                    self.reads += 1;
                }
            }
            match received {
                Ok(more) => {
                    self.has_work |= more;
                    connection.transmit(&map);
                }
                Err(LinkError::Violation(violation)) => panic!("rdsd sent the kernel: {violation}"),
                Err(_) => connection.drop_link(now),
            }
        }
        true
    }

    pub fn next_deadline(&self) -> Option<Micros> {
        let dials = self.connections.values().filter_map(|connection| connection.dial_at);
        dials.chain(self.ends().filter_map(CableEnd::next_change)).chain(self.congested_until).min()
    }
}

fn is_marked(map: Option<&CongestionMap>, port: u16) -> bool {
    map.is_some_and(|map| map.0[usize::from(port / 8)] & 1 << (port % 8) != 0)
}

impl Connection {
    fn queue(&mut self, ports: (u16, u16), length: usize, id: Option<MessageId>) -> &mut Header {
        self.last_sequence += 1;
        let (sequence, length, (source_port, destination_port)) =
            (self.last_sequence, length as u32, ports);
        let header =
            Header { sequence, length, source_port, destination_port, ..Header::default() };
        self.unacknowledged.push_back(Queued { header, id, started: false, ends_at: None });
        &mut self.unacknowledged.back_mut().expect("just added").header
    }

    fn is_stream(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.end.transport() == Transport::Tcp)
    }

    fn take_ack(&mut self, ack: u64) {
        let is_acknowledged = |it: &Queued| it.started && it.header.sequence <= ack;
        while !self.is_stream() && self.unacknowledged.front().is_some_and(is_acknowledged) {
            self.unacknowledged.pop_front();
        }
    }

    /// Takes a frame that is not a map, and says whether it is a message for a socket.
    fn take(&mut self, header: &Header, peers_map: Option<&CongestionMap>) -> bool {
        assert!(!header.has(flag::PACKED), "a kernel cannot unpack {header:?}");
        self.take_ack(header.ack);
        let is_stream = self.is_stream();
        let link = self.link.as_mut().expect("a frame came on it");
        // On a stream it does not know ack frames, and takes one for message number 0.
        // Oracle's does the same on RDMA if the frame has any flag.
        if header.is_ack_only() && !is_stream && !header.has(flag::HEARTBEAT_PONG) {
            assert_eq!(header.flags, 0, "Oracle's kernel would take this for a message");
            return false;
        }
        link.received = header.sequence;
        link.owes_ack |= header.has(flag::ACK_REQUIRED) && !is_stream;
        if header.sequence < self.expected && header.has(flag::RETRANSMITTED) {
            return false;
        }
        self.expected = header.sequence + 1;
        let Header { source_port, destination_port, .. } = *header;
        if destination_port == PING_PORT
            && source_port != PING_PORT
            && !is_marked(peers_map, source_port)
        {
            self.queue((PING_PORT, source_port), 0, None);
        }
        source_port != PING_PORT
    }

    fn transmit(&mut self, map: &CongestionMap) {
        let Some(link) = &mut self.link else { return };
        if std::mem::take(&mut link.owes_map) {
            let (length, flags) = (MAP_BYTES as u32, flag::CONGESTION_MAP);
            link.send(Header { length, flags, ..Header::default() }, &map.0);
        }
        for queued in self.unacknowledged.iter_mut().filter(|queued| queued.ends_at.is_none()) {
            if link.end.room_bytes() == 0 {
                break;
            }
            let (mut header, is_resend) =
                (queued.header, std::mem::replace(&mut queued.started, true));
            header.flags |= if is_resend { flag::RETRANSMITTED } else { 0 };
            let asks = is_resend || header.sequence % MESSAGES_PER_ACK == 1;
            header.flags |= if asks && link.end.transport() == Transport::Rdma {
                flag::ACK_REQUIRED
            } else {
                0
            };
            link.send(header, &payload(queued.id.unwrap_or(0), header.length as usize));
            queued.ends_at = Some(link.sent_bytes);
        }
        if link.owes_ack {
            link.send(Header::default(), &[]);
        }
    }

    /// On a stream, it forgets a message once TCP has acknowledged its last byte.
    fn forget_carried(&mut self) {
        let Some(link) = self.link.as_ref().filter(|_| self.is_stream()) else { return };
        let carried_bytes = link.end.other().total_arrived_bytes;
        let is_carried = |it: &Queued| it.ends_at.is_some_and(|end| end <= carried_bytes);
        while self.unacknowledged.front().is_some_and(is_carried) {
            let id = self.unacknowledged.pop_front().and_then(|queued| queued.id);
            self.forgotten.last_mut().expect("each stream has its list").1.extend(id);
        }
    }

    fn drop_link(&mut self, dial_at: Micros) {
        self.forget_carried();
        self.link.take().iter().for_each(|link| link.end.close());
        self.unacknowledged.iter_mut().for_each(|queued| queued.ends_at = None);
        self.dial_at = Some(dial_at);
    }
}

impl Link {
    /// Takes a batch of frames, and says whether anything arrived.
    fn receive(&mut self, frames: &mut Frames) -> Result<bool, LinkError> {
        if self.end.transport() == Transport::Tcp {
            return self.stream.receive(&mut Stream(&self.end), frames);
        }
        for count in 0..RECEIVE_BATCH {
            let Some(send) = self.end.receive(usize::MAX)? else { return Ok(count > 0) };
            self.end.post_receives(1);
            let frame = self.fragments.push(&send)?;
            frames.0.extend(frame.map(|(header, payload)| (header, payload.to_vec())));
        }
        Ok(true)
    }

    fn send(&mut self, mut header: Header, payload: &[u8]) {
        if self.end.transport() == Transport::Tcp {
            self.sent_bytes += (header.encode().len() + payload.len()) as u64;
            self.end.send(header.encode().into());
            return payload.chunks(1 << 16).for_each(|segment| self.end.send(segment.into()));
        }
        (header.ack, self.owes_ack) = (self.received, false);
        let fragments = payload.chunks(FRAGMENT_BYTES).chain(payload.is_empty().then_some(payload));
        fragments.for_each(|it| self.end.send([&header.encode_with_checksum()[..], it].concat()));
    }
}

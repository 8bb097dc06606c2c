//! A connection between two hosts: a TCP stream or an RC queue pair, with delay, bandwidth, a
//! bounded receiver and ways to fail.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use rds_proto::Transport;
use rdsd_base::{Fault, FaultKind, WorkRequest};
use rdsd_fakes::FakeHca;
use rdsd_store::{BlockIndex, SessionSlot, WorkerId};

use crate::clock::{Clock, Micros, SECOND};

/// How long a queue pair waits before it tries again a SEND that found no receive.
const RNR_PAUSE: Micros = 320;
/// After this long without an answer, a transport gives up by itself.
const TRANSPORT_TIMEOUT: Micros = 8 * SECOND;

/// How good a cable is.
#[derive(Clone, Copy, Debug)]
pub struct Quality {
    /// The time that a byte takes from one end to the other.
    pub delay: Micros,
    /// The bandwidth.
    pub bytes_per_micro: u64,
    /// How much may be on its way in each direction. A stream's receiver holds as much again.
    pub window_bytes: usize,
    /// How many SENDs a queue pair's receiver holds.
    pub receives: usize,
}

/// How a simulated link fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum CableFault {
    #[error("the peer closed the connection")]
    Closed,
    #[error("the connection is broken")]
    Broken,
    #[error("the peer did not answer")]
    Unanswered,
    #[error("the peer refused the connection")]
    Refused,
}

impl Fault for CableFault {
    fn kind(&self) -> FaultKind {
        match self {
            Self::Closed | Self::Refused => FaultKind::Peer,
            Self::Broken | Self::Unanswered => FaultKind::Path,
        }
    }
}

enum Packet {
    /// A segment of a stream, or a SEND.
    Bytes(Vec<u8>),
    /// A READ or WRITE.
    Work(WorkRequest),
    /// The sender has closed its side.
    End,
}

/// One end's view: what is coming to it, and how it is being used.
#[derive(Default)]
pub(crate) struct Side {
    /// Each with the time at which it arrives.
    in_flight: VecDeque<(Micros, Packet)>,
    in_flight_bytes: usize,
    /// When the last packet has been put on the wire.
    busy_until: Micros,
    /// Nothing arrives before this.
    frozen_until: Micros,
    arrived: VecDeque<Vec<u8>>,
    pub arrived_bytes: usize,
    /// All the bytes that have ever arrived. On a stream, TCP has acknowledged these.
    pub total_arrived_bytes: u64,
    /// How many segments or SENDs they came in.
    pub total_arrivals: u64,
    /// Why nothing more will arrive.
    ended: Option<CableFault>,
    /// When this end learns that the connection is broken.
    breaks_at: Option<Micros>,
    pub hca: Option<Arc<FakeHca>>,
    /// This end's READs and WRITEs that have succeeded, and that it has not been told of.
    pub transferred: usize,
    /// Whether the other end has refused one.
    pub refused: bool,
    pub watcher: Option<(WorkerId, SessionSlot)>,
    /// Whether a change is to raise an event. On a queue pair, raising one disarms.
    pub armed: bool,
    /// Whether this end is to hear when the next of its packets arrives, as when the window is full.
    pub awaits_room: bool,
    pub has_event: bool,
    /// The blocks that the link's outbox refers to.
    pub held_blocks: Vec<BlockIndex>,
    pub half_closed: bool,
    pub closed: bool,
    /// Whether this end has read all that came, and then the other's close.
    has_read_to_end: bool,
    /// Whether what had arrived here may have been lost through no fault of this end's: it was
    /// killed, the connection broke, or the other end did not close in time when asked.
    pub disturbed: bool,
}

impl Side {
    pub fn is_broken(&self) -> bool {
        self.ended == Some(CableFault::Broken)
    }
}

/// Both directions of a connection.
pub struct Cable {
    transport: Transport,
    quality: Quality,
    sides: [Side; 2],
}

impl Cable {
    /// Connects two hosts, and returns the end of each.
    pub fn connect(clock: &Clock, transport: Transport, quality: Quality) -> [CableEnd; 2] {
        let side = || Side { armed: transport == Transport::Tcp, ..Side::default() };
        let cable = Arc::new(Mutex::new(Self { transport, quality, sides: [side(), side()] }));
        [0, 1].map(|side| CableEnd { cable: cable.clone(), side, clock: clock.clone(), transport })
    }

    fn notify(&mut self, side: usize) {
        let side = &mut self.sides[side];
        side.has_event |= side.armed;
        side.armed &= self.transport == Transport::Tcp;
    }

    fn is_full(&self, side: usize) -> bool {
        let Side { arrived, arrived_bytes, .. } = &self.sides[side];
        match self.transport {
            Transport::Rdma => arrived.len() >= self.quality.receives,
            _ => *arrived_bytes >= self.quality.window_bytes,
        }
    }

    /// When the next packet reaches `side`, unless that has no room for it.
    fn next_arrival(&self, side: usize) -> Option<Micros> {
        let (at, packet) = self.sides[side].in_flight.front()?;
        let is_held = matches!(packet, Packet::Bytes(_)) && self.is_full(side);
        (!is_held).then_some(self.sides[side].frozen_until.max(*at))
    }

    /// Does what the network and the adapters would have done by `now`.
    fn progress(&mut self, now: Micros) {
        for side in 0..2 {
            let limit = self.sides[side].breaks_at.unwrap_or(now).min(now);
            while self.next_arrival(side).is_some_and(|at| at <= limit) {
                self.arrive(side, now);
            }
            if self.sides[side].breaks_at.take_if(|at| *at <= now).is_some() {
                self.sides[side].in_flight.clear();
                self.sides[side].ended = Some(CableFault::Broken);
                self.sides[side].disturbed = true;
                self.notify(side);
            }
        }
    }

    fn arrive(&mut self, side: usize, now: Micros) {
        let (receiver, sender) = (&mut self.sides[side], 1 - side);
        match receiver.in_flight.pop_front().expect("one is due").1 {
            Packet::Bytes(bytes) => {
                receiver.in_flight_bytes -= bytes.len();
                receiver.arrived_bytes += bytes.len();
                receiver.total_arrived_bytes += bytes.len() as u64;
                receiver.total_arrivals += 1;
                receiver.arrived.push_back(bytes);
                self.notify(side);
                if std::mem::take(&mut self.sides[sender].awaits_room) {
                    self.notify(sender);
                }
            }
            Packet::Work(request) => {
                if receiver.hca.as_ref().is_some_and(|hca| hca.serve(&request)) {
                    self.sides[sender].transferred += 1;
                    self.notify(sender);
                } else {
                    self.sides[sender].refused = true;
                    self.sever([now, now]);
                }
            }
            Packet::End => {
                receiver.ended.get_or_insert(CableFault::Closed);
                self.notify(side);
            }
        }
    }

    /// Loses all that is on its way. Each end finds out at its time in `learnt_at`.
    fn sever(&mut self, learnt_at: [Micros; 2]) {
        for (side, at) in self.sides.iter_mut().zip(learnt_at) {
            side.in_flight.clear();
            (side.frozen_until, side.disturbed) = (Micros::MAX, true);
            side.breaks_at = Some(side.breaks_at.unwrap_or(at).min(at));
        }
    }
}

/// One host's end of a [`Cable`]. Clones are the same end.
#[derive(Clone)]
pub struct CableEnd {
    cable: Arc<Mutex<Cable>>,
    side: usize,
    clock: Clock,
    transport: Transport,
}

impl CableEnd {
    /// Which kind of cable it is.
    pub fn transport(&self) -> Transport {
        self.transport
    }

    fn cable(&self) -> MutexGuard<'_, Cable> {
        let mut cable = self.cable.lock();
        cable.progress(self.clock.now());
        cable
    }

    pub(crate) fn own(&self) -> MappedMutexGuard<'_, Side> {
        MutexGuard::map(self.cable(), |cable| &mut cable.sides[self.side])
    }

    pub(crate) fn other(&self) -> MappedMutexGuard<'_, Side> {
        MutexGuard::map(self.cable(), |cable| &mut cable.sides[1 - self.side])
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.clock
    }

    /// How many more bytes may be sent. If that is none, an event will say when there is room.
    pub fn room_bytes(&self) -> usize {
        let mut cable = self.cable();
        let used_bytes = cable.sides[1 - self.side].in_flight_bytes;
        let room_bytes = cable.quality.window_bytes.saturating_sub(used_bytes);
        cable.sides[self.side].awaits_room = room_bytes == 0;
        room_bytes
    }

    /// Sends a segment of a stream, or one SEND.
    pub fn send(&self, bytes: Vec<u8>) {
        self.push(bytes.len(), Packet::Bytes(bytes));
    }

    pub(crate) fn post(&self, request: WorkRequest) {
        self.push(request.range.len(), Packet::Work(request));
    }

    fn push(&self, bytes: usize, packet: Packet) {
        let (cable, now) = (&mut *self.cable(), self.clock.now());
        let (Quality { delay, bytes_per_micro, .. }, to) = (cable.quality, 1 - self.side);
        let receiver = &mut cable.sides[to];
        if receiver.closed {
            // Its host answers with a reset.
            let sender = &mut cable.sides[self.side];
            sender.breaks_at.get_or_insert(now + 2 * delay);
            return;
        }
        receiver.busy_until = receiver.busy_until.max(now) + bytes as u64 / bytes_per_micro;
        receiver.in_flight_bytes += if matches!(packet, Packet::Bytes(_)) { bytes } else { 0 };
        receiver.in_flight.push_back((receiver.busy_until + delay, packet));
    }

    /// The next segment or SEND that has arrived, cut to `most_bytes`. After the last one, it is
    /// why the connection has ended, if it has.
    pub fn receive(&self, most_bytes: usize) -> Result<Option<Vec<u8>>, CableFault> {
        let (cable, now) = (&mut *self.cable(), self.clock.now());
        let was_full = cable.is_full(self.side);
        let side = &mut cable.sides[self.side];
        let Some(mut bytes) = side.arrived.pop_front() else {
            side.has_read_to_end = side.ended == Some(CableFault::Closed);
            return side.ended.map_or(Ok(None), Err);
        };
        if bytes.len() > most_bytes {
            side.arrived.push_front(bytes.split_off(most_bytes));
        }
        side.arrived_bytes -= bytes.len();
        // A SEND that has found no receive was refused, and is tried again only after a pause.
        if let Some((at, _)) = side.in_flight.front_mut().filter(|(at, _)| was_full && *at <= now) {
            *at = now + if self.transport == Transport::Rdma { RNR_PAUSE } else { 0 };
        }
        Ok(Some(bytes))
    }

    /// Sends no more.
    pub(crate) fn half_close(&self) {
        if !std::mem::replace(&mut self.own().half_closed, true) {
            self.push(0, Packet::End);
        }
    }

    /// Stops this end's READs and WRITEs, and with them all that it has sent after the first.
    pub(crate) fn stop_transfers(&self) {
        let (in_flight, now) = (&mut self.other().in_flight, self.clock.now());
        if let Some(first) = in_flight.iter().position(|(_, it)| matches!(it, Packet::Work(_))) {
            in_flight.truncate(first);
            in_flight.push_back((now, Packet::End));
        }
    }

    /// Gives the connection up. What this end has sent may still arrive.
    pub fn close(&self) {
        {
            let mut side = self.own();
            if side.closed {
                return;
            }
            side.disturbed |= side.half_closed && !side.has_read_to_end;
        }
        self.stop_transfers();
        self.half_close();
        let delay = {
            let cable = &mut *self.cable();
            let side = &mut cable.sides[self.side];
            (side.closed, side.watcher, side.hca) = (true, None, None);
            side.held_blocks.clear();
            (!std::mem::take(&mut side.in_flight).is_empty()).then_some(cable.quality.delay)
        };
        // What was on its way here is answered with a reset.
        if let Some(delay) = delay {
            self.other().breaks_at.get_or_insert(self.clock.now() + 2 * delay);
        }
    }

    /// Loses all that is on its way. This end finds out after `here`, and the other after `there`.
    pub(crate) fn cut(&self, here: Micros, there: Micros) {
        let mut learnt_at = [here, there].map(|delay| self.clock.now() + delay);
        learnt_at.rotate_left(self.side);
        self.cable().sever(learnt_at);
    }

    /// Lets nothing reach this end for `span`.
    pub(crate) fn freeze(&self, span: Micros) {
        if span >= TRANSPORT_TIMEOUT {
            return self.cut(TRANSPORT_TIMEOUT, TRANSPORT_TIMEOUT);
        }
        let mut side = self.own();
        side.frozen_until = side.frozen_until.max(self.clock.now() + span);
    }

    /// Lets nothing reach either end for `span`.
    pub(crate) fn freeze_both_ways(&self, span: Micros) {
        self.freeze(span);
        Self { side: 1 - self.side, ..self.clone() }.freeze(span);
    }

    /// When something next happens at this end without anybody's doing.
    pub fn next_change(&self) -> Option<Micros> {
        let cable = self.cable();
        let arrival = cable.next_arrival(self.side).filter(|&at| at != Micros::MAX);
        [arrival, cable.sides[self.side].breaks_at].into_iter().flatten().min()
    }
}

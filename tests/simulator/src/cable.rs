//! A connection between two hosts: a TCP stream or an RC queue pair, with delay, bandwidth, a
//! bounded receiver and ways to fail.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use rds_proto::Transport;
use rdsd_base::{Fault, FaultKind, Task, WorkRequest};
use rdsd_fakes::FakeHca;
use rdsd_store::{BlockIndex, WorkerId};

use crate::clock::{Clock, Micros, Nanos, SECOND};

/// After this long without an answer, a transport gives up by itself.
const TRANSPORT_TIMEOUT: Micros = 8 * SECOND;

/// How good a cable is.
#[derive(Clone, Copy, Debug)]
pub struct Quality {
    /// The time that a byte takes to the other end and back.
    pub round_trip: Micros,
    /// The bandwidth.
    pub bytes_per_micro: u64,
    /// How much a stream, or a kernel, may have on its way. A stream's receiver holds as much again.
    pub window_bytes: usize,
    /// How many receives a kernel has posted.
    pub receives: usize,
}

impl Quality {
    fn delay_nanos(self) -> Nanos {
        self.round_trip * 500
    }

    /// How long it takes to put `bytes` on the wire.
    fn wire_nanos(self, bytes: u64) -> Nanos {
        (bytes * 1000).div_ceil(self.bytes_per_micro)
    }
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

impl Packet {
    fn bytes(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Work(request) => request.range.len(),
            Self::End => 0,
        }
    }
}

/// One end's view: what is coming to it, and how it is being used.
#[derive(Default)]
pub(crate) struct Side {
    /// Each with the time at which it was handed to the other end's adapter.
    in_flight: VecDeque<(Nanos, Packet)>,
    in_flight_bytes: usize,
    /// The first of those does not go on the wire before this.
    line_free_at: Nanos,
    /// When the last packet arrived, and how long all that have arrived were on the wire.
    pub last_arrival: Nanos,
    pub busy_nanos: Nanos,
    /// Nothing arrives before this.
    frozen_until: Micros,
    arrived: VecDeque<Vec<u8>>,
    pub arrived_bytes: usize,
    /// All the bytes that have ever arrived. On a stream, TCP has acknowledged these.
    pub total_arrived_bytes: u64,
    /// How many segments or SENDs they came in.
    pub total_arrivals: u64,
    /// How many receives this end of a queue pair has ever posted.
    total_receives: u64,
    /// How long the other end pauses when a SEND has found none, and how often that has happened.
    pub rnr_timer_nanos: Nanos,
    pub rnr_pauses: u64,
    /// When the ack of each of this end's work requests comes back, for those that have arrived.
    acks: VecDeque<Nanos>,
    /// How many of its work requests have been acknowledged.
    pub completed: u64,
    /// The value of `completed` that is to raise an event.
    pub awaited_completion: Option<u64>,
    /// Why nothing more will arrive.
    ended: Option<CableFault>,
    /// When this end learns that the connection is broken.
    breaks_at: Option<Micros>,
    pub hca: Option<Arc<FakeHca>>,
    /// Whether the other end has refused a READ or WRITE.
    pub refused: bool,
    /// How long this end then takes to find out.
    pub refusal_delay: Micros,
    pub watcher: Option<(WorkerId, Task)>,
    /// Whether a change is to raise an event. On a queue pair, raising one disarms.
    pub armed: bool,
    /// Whether this end is to hear when the next of its packets arrives, as when the window is full.
    pub awaits_room: bool,
    pub has_event: bool,
    /// The blocks that the queue pair may be reading.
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

    fn take_acks(&mut self, now: Nanos) {
        let count = self.acks.partition_point(|&at| at <= now);
        self.completed += self.acks.drain(..count).len() as u64;
        self.has_event |= self.awaited_completion.take_if(|it| *it <= self.completed).is_some();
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
        let Side { arrived_bytes, total_arrivals, total_receives, .. } = &self.sides[side];
        match self.transport {
            Transport::Rdma => total_arrivals >= total_receives,
            _ => *arrived_bytes >= self.quality.window_bytes,
        }
    }

    /// When the next packet reaches `side`, and how long it is on the wire.
    fn next_attempt(&self, side: usize) -> Option<(Nanos, Nanos)> {
        let Side { in_flight, line_free_at, frozen_until, .. } = &self.sides[side];
        let (posted_at, packet) = in_flight.front()?;
        let wire_nanos = self.quality.wire_nanos(packet.bytes() as u64);
        let at = posted_at.max(line_free_at) + wire_nanos + self.quality.delay_nanos();
        Some((at.max(frozen_until.saturating_mul(1000)), wire_nanos))
    }

    fn is_held(&self, side: usize) -> bool {
        matches!(self.sides[side].in_flight.front(), Some((_, Packet::Bytes(_))))
            && self.is_full(side)
    }

    /// When the next packet is taken at `side`, unless that has no room for it.
    fn next_arrival(&self, side: usize) -> Option<Nanos> {
        self.next_attempt(side).filter(|_| !self.is_held(side)).map(|(at, _)| at)
    }

    /// `side` is about to have room again. A SEND that has found no receive is tried again after each
    /// RNR pause, and all that followed it is sent again too.
    fn resume(&mut self, side: usize, now: Nanos) {
        let refused = self.next_attempt(side).filter(|&(at, _)| at <= now && self.is_held(side));
        let Some((refused_at, wire_nanos)) = refused else { return };
        let (delay_nanos, receiver) = (self.quality.delay_nanos(), &mut self.sides[side]);
        let mut arrival = now;
        if self.transport == Transport::Rdma {
            let period = 2 * delay_nanos + receiver.rnr_timer_nanos + wire_nanos;
            let pauses = (now - refused_at) / period + 1;
            receiver.rnr_pauses += pauses;
            arrival = refused_at + pauses * period;
        }
        receiver.line_free_at = arrival - delay_nanos - wire_nanos;
    }

    /// Does what the network and the adapters would have done by `now`.
    fn progress(&mut self, now: Micros) {
        for side in 0..2 {
            let limit = self.sides[side].breaks_at.unwrap_or(now).min(now);
            while let Some(at) = self.next_arrival(side).filter(|&at| at <= limit * 1000) {
                self.arrive(side, at, now);
            }
            if self.sides[side].breaks_at.take_if(|at| *at <= now).is_some() {
                self.sides[side].in_flight.clear();
                self.sides[side].ended = Some(CableFault::Broken);
                self.sides[side].disturbed = true;
                self.notify(side);
            }
        }
        self.sides.iter_mut().for_each(|side| side.take_acks(now * 1000));
    }

    fn arrive(&mut self, side: usize, at: Nanos, now: Micros) {
        let (receiver, sender) = (&mut self.sides[side], 1 - side);
        let delay_nanos = self.quality.delay_nanos();
        (receiver.line_free_at, receiver.last_arrival) = (at - delay_nanos, at);
        let (_, packet) = receiver.in_flight.pop_front().expect("one is due");
        receiver.busy_nanos += self.quality.wire_nanos(packet.bytes() as u64);
        match packet {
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
                if !receiver.hca.as_ref().is_some_and(|hca| hca.serve(&request)) {
                    self.sides[sender].take_acks(Nanos::MAX);
                    self.sides[sender].refused = true;
                    let mut learnt_at = [now; 2];
                    learnt_at[sender] += self.sides[sender].refusal_delay;
                    return self.sever(learnt_at);
                }
            }
            Packet::End => {
                receiver.ended.get_or_insert(CableFault::Closed);
                return self.notify(side);
            }
        }
        if self.transport == Transport::Rdma {
            self.sides[sender].acks.push_back(at + delay_nanos);
        }
    }

    /// Loses all that is on its way. Each end finds out at its time in `learnt_at`.
    fn sever(&mut self, learnt_at: [Micros; 2]) {
        for (side, at) in self.sides.iter_mut().zip(learnt_at) {
            side.in_flight.clear();
            side.acks.clear();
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
        self.push(Packet::Bytes(bytes));
    }

    pub(crate) fn post(&self, request: WorkRequest) {
        self.push(Packet::Work(request));
    }

    fn push(&self, packet: Packet) {
        let (cable, now) = (&mut *self.cable(), self.clock.now());
        let receiver = &mut cable.sides[1 - self.side];
        if receiver.closed {
            // Its host answers with a reset.
            let sender = &mut cable.sides[self.side];
            sender.breaks_at.get_or_insert(now + cable.quality.round_trip);
            return;
        }
        receiver.in_flight_bytes +=
            if let Packet::Bytes(bytes) = &packet { bytes.len() } else { 0 };
        receiver.in_flight.push_back((now * 1000, packet));
    }

    /// Lets this end of a queue pair take `count` more SENDs.
    pub fn post_receives(&self, count: usize) {
        let mut cable = self.cable();
        if count > 0 {
            cable.resume(self.side, self.clock.nanos());
            cable.sides[self.side].total_receives += count as u64;
        }
    }

    /// Asks for an event at the next arrival. That takes time, and what comes meanwhile raises none.
    pub(crate) fn arm(&self) {
        self.clock.advance(2);
        self.own().armed = true;
    }

    pub(crate) fn quality(&self) -> Quality {
        self.cable.lock().quality
    }

    /// The next segment or SEND that has arrived, cut to `most_bytes`. After the last one, it is
    /// why the connection has ended, if it has.
    pub fn receive(&self, most_bytes: usize) -> Result<Option<Vec<u8>>, CableFault> {
        let cable = &mut *self.cable();
        if self.transport == Transport::Tcp {
            cable.resume(self.side, self.clock.nanos());
        }
        let side = &mut cable.sides[self.side];
        let Some(mut bytes) = side.arrived.pop_front() else {
            side.has_read_to_end = side.ended == Some(CableFault::Closed);
            return side.ended.map_or(Ok(None), Err);
        };
        if bytes.len() > most_bytes {
            side.arrived.push_front(bytes.split_off(most_bytes));
        }
        side.arrived_bytes -= bytes.len();
        Ok(Some(bytes))
    }

    /// Sends no more.
    pub(crate) fn half_close(&self) {
        if !std::mem::replace(&mut self.own().half_closed, true) {
            self.push(Packet::End);
        }
    }

    /// Stops this end's READs and WRITEs, and with them all that it has sent after the first.
    pub(crate) fn stop_transfers(&self) {
        let (in_flight, now) = (&mut self.other().in_flight, self.clock.nanos());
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
        let round_trip = {
            let cable = &mut *self.cable();
            let side = &mut cable.sides[self.side];
            (side.closed, side.watcher, side.hca) = (true, None, None);
            side.held_blocks.clear();
            (!std::mem::take(&mut side.in_flight).is_empty()).then_some(cable.quality.round_trip)
        };
        // What was on its way here is answered with a reset.
        if let Some(round_trip) = round_trip {
            self.other().breaks_at.get_or_insert(self.clock.now() + round_trip);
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
        let Side { acks, awaited_completion, breaks_at, .. } = &cable.sides[self.side];
        let ack = acks.front().copied().filter(|_| awaited_completion.is_some());
        let times = [cable.next_arrival(self.side).filter(|&at| at != Nanos::MAX), ack];
        times.into_iter().flatten().map(|at| at.div_ceil(1000)).chain(*breaks_at).min()
    }
}

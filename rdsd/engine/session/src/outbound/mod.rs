//! Turns a session's log into frames: first the map, then messages, then an ack if none of the
//! messages carried it.

mod framing;

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rds_proto::client::{Atomic, DropCause, Status};
use rds_proto::counters::Counter;
use rds_proto::wire::{
    Extension, Extensions, FEATURE_TRAINS, HEADER_BYTES, Header, PING_PORT, PathAddress, flag,
};
use rdsd_base::{Load, Outbox, Topic};
use rdsd_store::Journal;
use rdsd_store::layout::Origin;

use crate::core::{Answer, Core};
use crate::dropping::Shelf;
use crate::message::Message;
use crate::parking::Parking;
use crate::send_log::SendLog;
use crate::transfers::{Methods, Turn};
use crate::{LocalHost, Session};

/// How much a link is given at a time. Acks and maps overtake all that it has not been given yet.
const BATCH_BYTES: usize = 256 << 10;
/// How much is parked or unparked at a time, so that the worker's other links are not kept waiting.
const MOVE_BYTES: u64 = 1 << 20;
/// A payload up to this size is cheaper to copy than to point at, and is packed where it can be.
pub const SMALL_BYTES: usize = 2000;

/// See [`Session::fill`].
pub fn fill(
    session: &Session,
    host: &impl LocalHost,
    journal: &mut Journal,
    outbox: &mut Outbox,
    now: Instant,
) -> bool {
    let core = &mut *session.core.lock();
    let Some(link) = &core.link else { return false };
    let mut batch = Batch {
        checksums: link.capabilities.checksums_headers,
        sends_trains: link.capabilities.carries_trains
            && core.machine.peer().is_some_and(|peer| peer.has(FEATURE_TRAINS)),
        tally: Tally { started: core.machine.numbering().started, ..Tally::default() },
        clock: core.deadlines.read_clock(host),
        session,
        core,
        host,
        journal,
        outbox,
        now,
        moved_bytes: 0,
        frames: 0,
        transferred: false,
    };
    let map_due = session.map_due.load(SeqCst) && session.map_due.swap(false, SeqCst);
    if map_due || batch.core.machine.owes_hello() {
        let header = batch.core.machine.map_header();
        batch.header(&header);
        batch.core.told_stall = batch.outbox.stage(|out| host.write_local(out));
        session.counters.add(Counter::MapsSent, 1);
    }
    batch.handshake();
    if batch.core.machine.peer().is_some() {
        batch.paths();
        batch.log_ack_ping();
        batch.answer();
        batch.unbound_notices();
        batch.holds(map_due);
        if batch.rewind() {
            batch.unpark();
            batch.messages();
        }
        batch.ack();
    }
    let Batch { core, journal, frames, tally, transferred, moved_bytes, .. } = batch;
    let Tally { resent, sent, .. } = tally;
    if transferred || moved_bytes > 0 {
        core.tidy(journal);
        core.settle(host);
    }
    if moved_bytes > 0 {
        // There may be more to move, although no frame has come of it.
        session.waker.wake();
    }
    if frames > 0 {
        core.commit(journal);
        session.counters.add(Counter::FramesSent, frames);
        session.counters.add(Counter::MessagesResent, resent);
        session.counters.add(Counter::MessagesSent, sent.messages);
        session.counters.add(Counter::BytesSent, sent.bytes);
    }
    resent + sent.messages + moved_bytes > 0 || transferred
}

/// One filling of an outbox.
struct Batch<'a, H> {
    session: &'a Session,
    core: &'a mut Core,
    host: &'a H,
    journal: &'a mut Journal,
    outbox: &'a mut Outbox,
    now: Instant,
    /// What messages' deadlines are compared with.
    clock: Duration,
    checksums: bool,
    sends_trains: bool,
    /// What has been parked or unparked.
    moved_bytes: u64,
    frames: u64,
    tally: Tally,
    /// Whether a transfer was started, ended or answered, or a message dropped.
    transferred: bool,
}

/// Counts the messages of a batch.
#[derive(Clone, Copy, Default)]
struct Tally {
    /// Messages up to this number have been sent before.
    started: u64,
    resent: u64,
    sent: Load,
}

impl Tally {
    #[inline(always)]
    fn count(&mut self, message: &Message) {
        if message.sequence <= self.started {
            self.resent += message.load().messages;
        } else {
            self.sent += message.load();
        }
    }

    /// Notes `message` as sent, and returns the one after it.
    #[inline(always)]
    fn advance(&mut self, log: &mut SendLog, message: &Message) -> Option<Message> {
        self.count(message);
        log.mark_sent_until(message.record.next, message.load());
        log.next_unsent()
    }
}

fn is_small(message: &Message) -> bool {
    message.record.length <= SMALL_BYTES
}

fn is_packable(message: &Message) -> bool {
    is_small(message) && message.envelope.extensions.is_empty()
}

#[inline(always)]
fn may_join_train(message: &Message) -> bool {
    !is_small(message) && message.bundle_start().is_none() && message.envelope.extensions.is_empty()
}

/// Whether the message is to be parked instead of sent.
#[inline(always)]
fn is_diverted(parking: &Parking, message: &Message) -> bool {
    parking.diverts(message.envelope.destination_port) && message.origin != Origin::ParkedLog
}

#[inline(always)]
fn plain_header(Message { record, sequence, envelope, .. }: &Message) -> Header {
    Header {
        sequence: *sequence,
        length: record.length as u32,
        source_port: envelope.source_port,
        destination_port: envelope.destination_port,
        flags: if envelope.wants_ack { flag::ACK_REQUIRED } else { 0 },
        extensions: envelope.extensions,
        ..Header::default()
    }
}

/// A header as a link wants it.
pub fn encode_header(header: &Header, with_checksum: bool) -> [u8; HEADER_BYTES] {
    if with_checksum { header.encode_with_checksum() } else { header.encode() }
}

impl<H: LocalHost> Batch<'_, H> {
    fn header(&mut self, header: &Header) {
        let bytes = encode_header(header, self.checksums);
        self.outbox.stage(|out| out.extend_from_slice(&bytes));
        self.frames += 1;
    }

    /// Where the peer sends no acks: follows the logged messages with a ping, whose pong frees them.
    #[inline]
    fn log_ack_ping(&mut self) {
        let is_bound = |port| self.host.bound_to(port).is_some();
        if !self.core.log.is_empty()
            && let Some(port) = self.core.machine.poll_ack_ping(self.now, is_bound)
        {
            let sequence = self.core.machine.numbering().next_sequence;
            if self.core.append_control((port, PING_PORT), Extensions::default()).is_err() {
                self.core.machine.withdraw_ack_ping();
            } else if let Some(link) = &mut self.core.link {
                link.last_to_send = link.last_to_send.map(|last| last.min(sequence));
            }
        }
    }

    /// Tells the peer of our addresses, at the start of a link and whenever they change.
    #[inline]
    fn paths(&mut self) {
        if self.core.link.as_mut().is_some_and(|link| std::mem::take(&mut link.owes_paths))
            && self.core.machine.peer_knows_paths()
        {
            let payload = PathAddress::encode_list(&self.core.own_paths);
            self.control_header(Extension::PathList, payload.len() as u32);
            self.outbox.stage(|out| out.extend_from_slice(&payload));
            self.core.machine.confirm_path();
        }
    }

    /// Sends the answer that the peer's request for a transfer is waiting for.
    #[inline]
    fn answer(&mut self) {
        if let Some(Answer(read)) = self.core.link.as_mut().and_then(|link| link.answer.take()) {
            let (allowed, read) = (read.is_some(), read.unwrap_or_default());
            self.transfer_header(Extension::TransferAnswer { allowed }, read.len() as u32);
            self.outbox.stage(|out| out.extend_from_slice(&read));
        }
    }

    #[inline]
    fn unbound_notices(&mut self) {
        let Some(link) = self.core.link.as_mut().filter(|it| !it.unbound.is_empty()) else {
            return;
        };
        for ((source_port, destination_port), count) in std::mem::take(&mut link.unbound) {
            self.control_header(Extension::Unbound { source_port, destination_port, count }, 0);
        }
    }

    fn control_header(&mut self, extension: Extension, payload_bytes: u32) {
        let header = self.core.machine.control_header(extension, payload_bytes, self.now);
        self.header(&header);
    }

    fn transfer_header(&mut self, extension: Extension, payload_bytes: u32) {
        self.control_header(extension, payload_bytes);
        self.transferred = true;
    }

    #[inline]
    fn handshake(&mut self) {
        let Some(link) = self.core.link.as_mut().filter(|it| !it.handshake.due.is_empty()) else {
            return;
        };
        for (extension, payload) in std::mem::take(&mut link.handshake.due) {
            self.control_header(extension, payload.len() as u32);
            self.outbox.stage(|out| out.extend_from_slice(&payload));
        }
    }

    /// Tells the peer of the local ports that are full, and of those that have room again.
    #[inline]
    fn holds(&mut self, was_relieved: bool) {
        let Some(link) = self.core.link.as_mut().filter(|it| !it.holds.is_idle()) else { return };
        for extension in link.holds.poll(self.host, was_relieved, self.now) {
            let is_hold = matches!(extension, Extension::Hold { .. });
            self.session.counters.add(Counter::HoldsSent, is_hold.into());
            self.control_header(extension, 0);
            self.core.machine.confirm_path();
        }
    }

    /// Answers the peer's hold by starting over. Says whether messages may be sent.
    #[inline]
    fn rewind(&mut self) -> bool {
        let Some(port) = self.core.link.as_ref().and_then(|link| link.rewind_for) else {
            return true;
        };
        // A message whose transfer is under way could be neither sent again nor parked.
        if self.core.transfers.any_under_way() {
            return false;
        }
        let goes_back =
            |it: &Message| it.origin == Origin::ParkedLog && it.envelope.destination_port == port;
        let unparked: Vec<Message> = self.core.log.messages().filter(goes_back).collect();
        let are_parked = unparked.iter().rev().all(|message| self.park(message));
        self.core.commit(self.journal);
        if let Some(link) = self.core.link.as_mut().filter(|_| are_parked) {
            link.rewind_for = None;
            self.core.log.rewind();
            self.control_header(Extension::Rewound, 0);
        }
        are_parked
    }

    /// Says whether the pool had room for it.
    #[cold]
    fn park(&mut self, message: &Message) -> bool {
        self.core.commit_if_full(self.journal);
        let Core { parking, log, storage, .. } = &mut *self.core;
        // The send log's blocks may be paid for by other users, whose messages go on.
        let sender = message.envelope.owner.and_then(|owner| self.host.user_of(owner));
        let is_parked = parking.park((storage, self.journal), log, (message, sender)).is_ok();
        if is_parked {
            self.moved_bytes += message.load().real_bytes();
            if message.origin != Origin::ParkedLog {
                self.session.counters.add(Counter::Parked, message.load().messages);
            }
        }
        is_parked
    }

    /// Brings back the parked messages whose turn has come.
    #[inline]
    fn unpark(&mut self) {
        if self.core.parking.is_idle() {
            return;
        }
        for port in self.core.parking.review(&self.core.log, self.host) {
            // Only half, so that parking is never starved.
            while self.moved_bytes < MOVE_BYTES / 2 {
                self.core.commit_if_full(self.journal);
                let Core { parking, log, machine, storage, .. } = &mut *self.core;
                let Some(bytes) = parking.unpark((storage, self.journal), (log, machine), port)
                else {
                    break;
                };
                self.moved_bytes += bytes;
            }
        }
    }

    #[inline]
    fn ack(&mut self) {
        let Core { machine, log, .. } = &mut *self.core;
        let oldest = || log.oldest();
        if let Some(header) = machine.poll_ack(self.now, oldest) {
            self.header(&header);
            self.session.counters.add(Counter::AcksSent, 1);
        }
    }

    fn messages(&mut self) {
        let may_pack = self.core.machine.may_pack();
        let mut next = self.core.log.next_unsent();
        let last = self.core.link.as_ref().and_then(|link| link.last_to_send).unwrap_or(u64::MAX);
        while let Some(message) =
            next.filter(|it| self.outbox.len() < BATCH_BYTES && it.sequence <= last)
        {
            if message.envelope.deadline.has_passed(self.clock) {
                self.drop_overdue(&message);
                next = self.core.log.next_unsent();
                continue;
            }
            if message.follows_transfer() {
                match self.start_transfer(&message) {
                    Gate::Open => {}
                    Gate::Closed => break,
                    Gate::LookAgain => {
                        next = self.core.log.next_unsent();
                        continue;
                    }
                }
            }
            if is_diverted(&self.core.parking, &message) {
                if self.moved_bytes >= MOVE_BYTES || !self.park(&message) {
                    break;
                }
                self.core.log.skip(&message);
                next = self.core.log.next_unsent();
                continue;
            }
            // Only messages that are in the log already are packed. None waits for others to come.
            next = if may_pack && self.core.log.has_more_after(&message) && is_packable(&message) {
                self.pack(message)
            } else if !may_pack && message.bundle_start().is_some() {
                self.unbundled(message)
            } else if self.sends_trains
                && may_join_train(&message)
                && self.core.log.has_more_after(&message)
            {
                self.train(message)
            } else {
                self.single(message)
            };
        }
    }

    /// Drops the messages from `first` on, for as long as they are overdue.
    #[cold]
    fn drop_overdue(&mut self, first: &Message) {
        let (clock, start) = (self.clock, (Shelf::SendLog, first.record.position));
        self.core.transfers.end_waiting(Status::Dropped, |it| it.deadline.has_passed(clock));
        let overdue =
            |it: &Message| it.envelope.deadline.has_passed(clock).then(|| it.load().messages);
        let within = (self.session, self.host, &mut *self.journal);
        self.core.drop_from(within, start, DropCause::Deadline, overdue);
        self.transferred = true;
    }

    #[cold]
    fn start_transfer(&mut self, message: &Message) -> Gate {
        let Core { link, machine, transfers, parking, .. } = &mut *self.core;
        // A message is parked only once its transfer has succeeded.
        let after_post = if is_diverted(parking, message) { Gate::Closed } else { Gate::Open };
        let methods = Methods {
            registrar: link.as_ref().and_then(|link| link.capabilities.registrar.as_ref()),
            asks_for_transfers: machine.answers_requests(false) == Some(true),
            asks_for_atomics: machine.answers_requests(true) == Some(true),
        };
        let turn = transfers.start(message, methods);
        let is_left_out = transfers.newest().is_some_and(|started| started.transfer.silent)
            && message.is_only_a_transfer();
        let is_lost = matches!(turn, Turn::Drop | Turn::Fail(_));
        let (gate, is_dropped) = match turn {
            Turn::Send => (Gate::Open, false),
            Turn::Wait => (Gate::Closed, false),
            Turn::Register(errand) => {
                self.host.register(errand);
                (Gate::Closed, false)
            }
            Turn::Drop => (Gate::LookAgain, true),
            Turn::Post(request) => {
                self.outbox.push_transfer(request);
                (after_post, is_left_out)
            }
            Turn::Ask(request) => {
                let payload_bytes = if request.writes { request.length } else { 0 };
                self.transfer_header(Extension::TransferRequest(request), payload_bytes);
                if let Some(write) = self.core.transfers.newest().filter(|_| request.writes) {
                    self.outbox.stage(|out| write.bytes().view().append_to(out));
                }
                (Gate::Closed, is_left_out)
            }
            Turn::AskForAtomic(request, atomic) => {
                self.transfer_header(
                    request,
                    atomic.operands().count() as u32 * Atomic::WORD_BYTES,
                );
                self.outbox.stage(|out| out.extend(atomic.operands().flat_map(u64::to_be_bytes)));
                (Gate::Closed, is_left_out)
            }
            Turn::Fail(why) => {
                let text = format_args!("transfer not made: {why}");
                self.core.events.warn(Topic::Link, self.session.key, text);
                (Gate::LookAgain, true)
            }
        };
        if !is_dropped {
            return gate;
        }
        if is_lost {
            let (position, cause) = (message.record.position, DropCause::TransferFailed);
            let only_it = |it: &Message| it.count_if_at(position);
            let within = (self.session, self.host, &mut *self.journal);
            self.core.drop_from(within, (Shelf::SendLog, position), cause, only_it);
        } else {
            self.core.log.kill(message);
        }
        self.transferred = true;
        Gate::LookAgain
    }
}

/// Whether a message that follows a transfer may be sent.
enum Gate {
    Open,
    /// Not yet, and nor may any behind it.
    Closed,
    /// It has been dropped, so another is next.
    LookAgain,
}

//! Turns a session's log into frames: the map first, then messages, then an ack if none rode along.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use rds_proto::Transport;
use rds_proto::counters::Counter;
use rds_proto::wire::{
    Extension, Extensions, FRAGMENT_BYTES, HEADER_BYTES, Header, PACKED_PREFIX_BYTES, PING_PORT,
    Packed, flag,
};

use super::send_log::Message;
use super::transfers::Turn;
use super::{Core, Session};
use crate::events::Topic;
use crate::outbox::Outbox;
use crate::shared::Shared;
use crate::socket::Load;
use crate::state::Journal;

/// How much a link is given at a time. Acks and maps overtake all that is not yet given.
const BATCH_BYTES: usize = 256 << 10;
/// A payload up to this size is cheaper to copy than to point at, and is packed where it can be.
const SMALL_BYTES: usize = 2000;
const TCP_PACK_BYTES: usize = 32 << 10;

/// One filling of an outbox.
struct Batch<'a> {
    core: &'a mut Core,
    outbox: &'a mut Outbox,
    now: Instant,
    /// Messages up to this number have been sent before.
    started: u64,
    frames: u64,
    resent: u64,
    sent: Load,
    /// Whether a transfer was started, ended or answered.
    transferred: bool,
}

impl Session {
    /// Puts the frames that are due into the empty `outbox`, and says whether any is a message
    /// or belongs to a transfer.
    pub fn fill(
        self: &Arc<Self>,
        shared: &Shared,
        journal: &mut Journal,
        outbox: &mut Outbox,
        now: Instant,
    ) -> bool {
        let mut core = self.lock();
        let started = core.machine.durable().started;
        let sent = Load::default();
        let mut batch = Batch {
            core: &mut core,
            outbox,
            now,
            started,
            frames: 0,
            resent: 0,
            sent,
            transferred: false,
        };
        let map_due = self.map_due.load(SeqCst) && self.map_due.swap(false, SeqCst);
        if map_due || batch.core.machine.owes_hello() {
            let header = batch.core.machine.map_header();
            batch.header(&header);
            batch.core.told_serial =
                batch.outbox.stage(|out| shared.congestion.write_map(self, out));
            self.counters.add(Counter::MapsSent, 1);
        }
        if batch.core.machine.peer().is_some() {
            self.fence(batch.core, shared, now);
            batch.answer();
            while let Err(why) = batch.messages() {
                shared.events.warn(Topic::Link, self.key, format_args!("transfer not made: {why}"));
            }
            let Core { machine, log, .. } = &mut *batch.core;
            if let Some(header) =
                machine.poll_ack(now, || log.messages().next().map(|m| m.sequence))
            {
                batch.header(&header);
                self.counters.add(Counter::AcksSent, 1);
            }
        }
        let Batch { frames, resent, sent, transferred, .. } = batch;
        if transferred {
            let Core { log, credits, .. } = &mut *core;
            log.remove_through(0, credits);
            core.commit(journal);
            core.settle_with_sockets(shared);
        }
        if frames > 0 {
            core.commit(journal);
            self.counters.add(Counter::FramesSent, frames);
            self.counters.add(Counter::MessagesResent, resent);
            self.counters.add(Counter::MessagesSent, sent.messages);
            self.counters.add(Counter::BytesSent, sent.bytes);
        }
        resent + sent.messages > 0 || transferred
    }

    /// Towards a kernel on TCP: follows the logged messages with a ping, whose pong frees them.
    fn fence(&self, core: &mut Core, shared: &Shared, now: Instant) {
        let is_bound = |port| shared.sockets.bound_to(self.key.local, port).is_some();
        if !core.is_settled()
            && let Some(port) = core.machine.poll_fence(now, is_bound)
        {
            let (account, ports) = (self.control_account(), (port, PING_PORT));
            if core.append_control(&shared.storage, account, ports, Extensions::default()).is_err()
            {
                core.machine.withdraw_fence();
            }
        }
    }
}

fn is_small(message: &Message) -> bool {
    message.record.length <= SMALL_BYTES
}

fn is_packable(message: &Message) -> bool {
    is_small(message) && message.envelope.extensions.is_empty()
}

fn encode(header: &Header, transport: Transport) -> [u8; HEADER_BYTES] {
    if transport == Transport::Rdma { header.encode_with_checksum() } else { header.encode() }
}

impl Batch<'_> {
    fn header(&mut self, header: &Header) {
        let bytes = encode(header, self.core.transport);
        self.outbox.stage(|out| out.extend_from_slice(&bytes));
        self.frames += 1;
    }

    /// On TCP: the answer that the peer's READ or WRITE waits for.
    fn answer(&mut self) {
        if let Some((granted, bytes)) = self.core.transfers.answer.take() {
            self.transfer_header(Extension::TransferAnswer { granted }, bytes.len() as u32);
            self.outbox.stage(|out| out.extend_from_slice(&bytes));
        }
    }

    fn transfer_header(&mut self, extension: Extension, payload_bytes: u32) {
        let header = self.core.machine.transfer_header(extension, payload_bytes, self.now);
        self.header(&header);
        self.transferred = true;
    }

    /// Stops early if a transfer cannot be made, and says why. Its message is gone by then.
    fn messages(&mut self) -> Result<(), String> {
        let may_pack = self.core.machine.may_pack();
        let mut next = self.core.log.next_unsent();
        while let Some(message) = next.filter(|_| self.outbox.len() < BATCH_BYTES) {
            if message.names_transfer() {
                match self.start_transfer(&message)? {
                    Turn::Send => {}
                    Turn::Wait => break,
                    Turn::Drop | Turn::Ask(_) => {
                        next = self.core.log.next_unsent();
                        continue;
                    }
                }
            }
            // Only what is waiting already is packed. No message waits for company.
            let has_company = message.record.next != self.core.log.log.tail();
            next = if may_pack && has_company && is_packable(&message) {
                self.pack(message)
            } else {
                self.single(message)
            };
        }
        Ok(())
    }

    #[cold]
    fn start_transfer(&mut self, message: &Message) -> Result<Turn, String> {
        let turn = self.core.start_transfer(message, self.outbox);
        match turn {
            Ok(Turn::Send | Turn::Wait) => {}
            Ok(Turn::Ask(request)) => {
                let payload_bytes = if request.writes { request.length } else { 0 };
                self.transfer_header(Extension::TransferRequest(request), payload_bytes);
                self.outbox.stage(|out| self.core.transfers.append_written(out));
            }
            Ok(Turn::Drop) | Err(_) => {
                self.core.log.kill(message, &mut self.core.credits);
                self.transferred = true;
            }
        }
        turn
    }

    /// Notes `message` as sent, and returns the one after it.
    #[inline(always)]
    fn advance(
        core: &mut Core,
        message: &Message,
        started: u64,
        counts: (&mut u64, &mut Load),
    ) -> Option<Message> {
        if message.sequence <= started {
            *counts.0 += 1;
        } else {
            *counts.1 += Load::of(message.record.length);
        }
        core.log.mark_sent(message);
        core.log.next_unsent()
    }

    fn single(&mut self, message: Message) -> Option<Message> {
        let next =
            Self::advance(self.core, &message, self.started, (&mut self.resent, &mut self.sent));
        let Message { record, sequence, envelope } = message;
        let mut header = Header {
            sequence,
            length: record.length as u32,
            source_port: envelope.source_port,
            destination_port: envelope.destination_port,
            flags: if envelope.wants_ack { flag::ACK_REQUIRED } else { 0 },
            extensions: envelope.extensions,
            ..Header::default()
        };
        // What waits behind a full batch may yet be cancelled, and a transfer may fail.
        let ends_burst = next.is_none_or(|next| next.names_transfer())
            || self.outbox.len() + HEADER_BYTES + record.length >= BATCH_BYTES;
        self.core.machine.stamp(&mut header, sequence, ends_burst, self.now);
        self.header(&header);
        let log = &self.core.log.log;
        if is_small(&message) {
            self.outbox
                .stage(|out| log.payload(&record).for_each(|(_, p)| p.view().append_to(out)));
        } else {
            log.pieces(&record).for_each(|(block, range)| self.outbox.refer(block, range));
        }
        next
    }

    fn pack(&mut self, first: Message) -> Option<Message> {
        let Self { core, outbox, started, resent, sent, .. } = self;
        let room_bytes =
            if core.transport == Transport::Rdma { FRAGMENT_BYTES } else { TCP_PACK_BYTES };
        self.frames += 1;
        outbox.stage(|out| {
            let header_start = out.len();
            let payload_start = header_start + HEADER_BYTES;
            out.resize(payload_start, 0);
            let mut header =
                Header { sequence: first.sequence, flags: flag::PACKED, ..Header::default() };
            let mut message = first;
            let next = loop {
                let Message { record, envelope, .. } = message;
                let (source, destination) = (envelope.source_port, envelope.destination_port);
                out.extend_from_slice(&Packed::prefix(record.length as u16, source, destination));
                core.log.log.payload(&record).for_each(|(_, piece)| piece.view().append_to(out));
                if envelope.wants_ack {
                    header.flags |= flag::ACK_REQUIRED;
                }
                let used_bytes = out.len() - payload_start + PACKED_PREFIX_BYTES;
                match Self::advance(core, &message, *started, (resent, sent)) {
                    Some(next)
                        if next.sequence == message.sequence + 1
                            && is_packable(&next)
                            && used_bytes + next.record.length <= room_bytes =>
                    {
                        message = next;
                    }
                    next => break next,
                }
            };
            header.length = (out.len() - payload_start) as u32;
            core.machine.stamp(&mut header, message.sequence, next.is_none(), self.now);
            out[header_start..payload_start].copy_from_slice(&encode(&header, core.transport));
            next
        })
    }
}

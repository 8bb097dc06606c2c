//! Sending: admission to the send ring, and the wait for it.

use std::io::IoSlice;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rds_proto::MAX_MESSAGE_BYTES;
use rds_proto::client::{
    self, Cookie, MAX_TRANSFER_BYTES, Outgoing, Placed, Record, Refusal, Ticket, Verdict,
    port_class,
};
use rds_proto::memory::Span;

use super::routes::fingerprint;
use super::wait::{MOMENT, Waiter};
use super::{Address, Endpoint, Handle, Host, Mode, Side, Submission, Word};
use crate::sys::{Lent, Locked};
use crate::{Error, Result};

/// [`Word::RefusedDestination`] when sends to more than one were refused.
const SEVERAL_DESTINATIONS: u64 = 0;

/// Why a send must wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Obstacle {
    Ring(client::Obstacle),
    /// Every ticket is in use, until a transfer ends.
    NoTicket,
}

/// The send ring, locked.
#[derive(Debug)]
struct Writer<'a> {
    /// It comes first so that it is dropped while the lock is still held.
    ring: client::Writer<'a>,
    locked: Locked<'a>,
}

impl<'a> Writer<'a> {
    #[inline(always)]
    fn new(endpoint: &'a Endpoint, locked: Locked<'a>) -> Self {
        Self { ring: client::Writer::new(endpoint.mapping(), endpoint.board()), locked }
    }
}

/// Room for one message in the send ring. It holds the send lock, and dropping it sends nothing.
#[derive(Debug)]
pub struct Reservation<'a> {
    lent: Lent<'a>,
    record: Record,
    placed: Placed<'a>,
    writer: Writer<'a>,
    handle: Handle<'a>,
}

impl Reservation<'_> {
    /// The payload.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.lent.bytes()[..self.record.length as usize]
    }

    /// The payload, to be filled. It starts with whatever this socket sent there before.
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.lent.bytes_mut()[..self.record.length as usize]
    }

    /// Shortens the message. A greater length changes nothing.
    #[inline]
    pub fn truncate(&mut self, length: usize) {
        self.record.length = length.min(self.record.length as usize) as u32;
    }

    /// Sends the message, and returns its length.
    #[inline]
    pub fn commit(self) -> Result<usize> {
        let Self { lent, record, placed, mut writer, handle } = self;
        drop(lent);
        writer.ring.add(&handle.endpoint.mapping().send_ring.shorten(&placed, &record));
        writer.ring.commit();
        drop(writer);
        handle.announce_send().map(|()| record.length as usize)
    }
}

impl Endpoint {
    /// Whether a send to `address` would be held back by congestion.
    #[inline]
    pub fn is_congested(&self, (host, port): Address) -> bool {
        self.board().check(host, port) != Verdict::Clear
    }

    /// The payload bytes that are sent and neither acknowledged nor cancelled.
    #[inline]
    pub fn unacknowledged_bytes(&self) -> u64 {
        self.header().unacknowledged_bytes()
    }

    /// A mark for all that has been sent so far.
    #[inline]
    pub fn send_position(&self) -> u64 {
        self.header().sending.tail.load().position
    }

    /// Whether all that was sent before a [`Endpoint::send_position`] is acknowledged or cancelled.
    pub fn is_settled(&self, position: u64) -> bool {
        self.header().drained.settled.load(Acquire) >= position
    }
}

impl<'a> Handle<'a> {
    /// Sends the parts as one message, to the default destination if `to` is `None`.
    #[inline]
    pub fn send(self, parts: &[IoSlice<'_>], to: Option<Address>, mode: Mode) -> Result<usize> {
        let length = parts.iter().fold(0usize, |sum, part| sum.saturating_add(part.len()));
        self.send_with(length, to, mode, |payload| {
            let mut offset = 0;
            for part in parts {
                payload.slice(offset, part.len()).copy_from(&**part);
                offset += part.len();
            }
            Ok(())
        })
    }

    /// Sends a message that `fill` writes, under the send lock. If that fails, nothing is sent.
    #[inline(always)]
    pub fn send_with<E: From<Error>>(
        self,
        length: usize,
        to: Option<Address>,
        mode: Mode,
        fill: impl FnOnce(Span<'_>) -> std::result::Result<(), E>,
    ) -> std::result::Result<usize, E> {
        let record = self.prepare(length, to, mode)?;
        // This is `admit` with the writer left where it is made: moving it through the stack costs
        // a small send much of its time.
        let mut waiter = None;
        loop {
            let obstacle = {
                let mut writer =
                    Writer::new(self.endpoint, self.lock_during(&mut waiter, Side::Send)?);
                match writer.ring.place(&record) {
                    Ok(placed) => {
                        self.before_closure(&mut waiter);
                        fill(placed.payload)?;
                        writer.ring.add(&placed);
                        break writer.ring.commit();
                    }
                    Err(obstacle) => Obstacle::Ring(obstacle),
                }
            };
            self.wait_out(obstacle, (record.host, record.port), mode, &mut waiter)?;
        }
        self.announce_send()?;
        Ok(length)
    }

    /// Like [`Handle::send_with`], with an offer, a transfer or both. `fill` is also given the
    /// transfer's ticket.
    pub fn send_attached(
        self,
        length: usize,
        to: Option<Address>,
        mode: Mode,
        (offer, submission): (Option<Cookie>, Option<Submission>),
        fill: impl FnOnce(Span<'_>, Option<Ticket>),
    ) -> Result<usize> {
        if submission.is_some_and(|it| it.transfer.part.length as usize > MAX_TRANSFER_BYTES) {
            return Err(Error::OVER_TRANSFER_LIMIT);
        }
        let attachment_words = Outgoing::words(offer.is_some(), submission.is_some());
        let record = Record { attachment_words, ..self.prepare(length, to, mode)? };
        self.check_reach(record.host, mode)?;
        let (tickets, mut waiter) = (&self.endpoint.header().tickets, None);
        let (mut writer, placed, ticket) = loop {
            let writer = Writer::new(self.endpoint, self.lock_during(&mut waiter, Side::Send)?);
            let ticket = submission.and_then(|_| tickets.vacancy());
            let obstacle = match writer.ring.place(&record) {
                Ok(placed) if ticket.is_some() == submission.is_some() => {
                    break (writer, placed, ticket);
                }
                Ok(_) if tickets.expects_vacancy() => Obstacle::NoTicket,
                Ok(_) => return Err(Error::no_ticket()),
                Err(obstacle) => Obstacle::Ring(obstacle),
            };
            drop(writer);
            self.wait_out(obstacle, (record.host, record.port), mode, &mut waiter)?;
        };
        // First, so that whoever `fill` tells of the ticket finds it under way.
        let transfer =
            submission.zip(ticket).map(|(Submission { transfer, token, notify }, ticket)| {
                tickets.submit(ticket, token, notify);
                (transfer, ticket)
            });
        fill(placed.payload, ticket);
        Outgoing { offer, transfer }.store(placed.attachment);
        writer.ring.add(&placed);
        writer.ring.commit();
        drop(writer);
        self.announce_send()?;
        Ok(length)
    }

    /// Sends the first message as [`Handle::send`] does, and as many of the rest as can go at once.
    /// Returns how many went.
    #[inline]
    pub fn send_batch<'m>(
        self,
        messages: impl IntoIterator<Item = (&'m [u8], Address)>,
        mode: Mode,
    ) -> Result<usize> {
        let mut messages = messages.into_iter();
        let Some((mut payload, to)) = messages.next() else { return Ok(0) };
        let first = self.prepare(payload.len(), Some(to), mode)?;
        let (local, longest) =
            (self.local_host()?, self.send_buffer_bytes().min(MAX_MESSAGE_BYTES));
        let (mut writer, mut placed) = self.admit(&first, mode)?;
        let mut count = 0;
        loop {
            placed.payload.copy_from(payload);
            writer.ring.add(&placed);
            count += 1;
            let Some((next, (host, port))) = messages.next() else { break };
            if next.len() > longest || !self.knows_route(local, host, first.tos) {
                break;
            }
            let Ok(room) =
                writer.ring.place(&Record { host, port, length: next.len() as u32, ..first })
            else {
                break;
            };
            (payload, placed) = (next, room);
        }
        writer.ring.commit();
        drop(writer);
        self.announce_send().map(|()| count)
    }

    /// Waits as [`Handle::send`] does, and gives room to write the message in place.
    #[inline]
    pub fn reserve(
        self,
        length: usize,
        to: Option<Address>,
        mode: Mode,
    ) -> Result<Reservation<'a>> {
        let record = self.prepare(length, to, mode)?;
        let (writer, placed) = self.admit(&record, mode)?;
        let lent = self.endpoint.memory.lend(Side::Send as usize, placed.payload, &writer.locked);
        Ok(Reservation { lent, record, placed, writer, handle: self })
    }

    /// Waits until all that was sent before this call is acknowledged or cancelled.
    pub fn flush(self, mode: Mode) -> Result<()> {
        self.flush_to(self.send_position(), mode)
    }

    /// The same for all that was sent before a [`Endpoint::send_position`].
    pub fn flush_to(self, position: u64, mode: Mode) -> Result<()> {
        let mut waiter = Waiter::new(self, &self.endpoint.header().signals.writable, mode);
        self.begin_flush(position)?;
        while !self.is_settled(position) {
            if !waiter.may_block()? {
                self.check_connection()?;
                return Err(Error::NOT_FLUSHED);
            }
            if !waiter.pause(self.write_timeout())? {
                return Err(Error::WRITE_TIMED_OUT);
            }
        }
        Ok(())
    }

    /// Has the daemon ask at once for the acks of all before a [`Endpoint::send_position`].
    pub fn begin_flush(self, position: u64) -> Result<()> {
        if self.is_settled(position) {
            return Ok(());
        }
        self.header().sending.flushing.fetch_max(position, Release);
        self.ring_doorbell()
    }

    #[inline(always)]
    fn local_host(self) -> Result<Host> {
        match self.binding() {
            Some(binding) => Ok(binding.host),
            None => Err(Error::refused(Refusal::NotBound)),
        }
    }

    /// Makes every check that waiting cannot change, and gives the message's header.
    #[inline(always)]
    fn prepare(self, length: usize, to: Option<Address>, mode: Mode) -> Result<Record> {
        // As words the address stays in registers where the two cases meet.
        let (words, port) = match to {
            Some((host, port)) => (host.to_words(), port),
            None => match self.peer() {
                Some((host, port)) => (host.to_words(), port),
                None => return Err(Error::NOT_CONNECTED),
            },
        };
        let host = Host::from_words(words);
        let (local, tos) = (self.local_host()?, self.tos());
        if length > MAX_MESSAGE_BYTES {
            return Err(Error::OVER_LIMIT);
        }
        if length > self.send_buffer_bytes() {
            return Err(Error::OVER_SEND_BUFFER);
        }
        self.probe_connection()?;
        self.header().identity.stall().map_err(Error::refused)?;
        if !self.knows_route(local, host, tos) {
            self.find_route(local, host, tos, mode)?;
        }
        if self.header().interest.notice() != 0 {
            self.forget_nudge_about((host, port));
        }
        Ok(Record { tos, ..Record::message(host, port, length as u32) })
    }

    #[inline(always)]
    fn announce_send(self) -> Result<()> {
        self.ring_doorbell()?;
        self.plug_if_full()
    }

    #[inline(always)]
    fn admit(self, record: &Record, mode: Mode) -> Result<(Writer<'a>, Placed<'a>)> {
        let mut waiter = None;
        loop {
            let writer = Writer::new(self.endpoint, self.lock_during(&mut waiter, Side::Send)?);
            let obstacle = match writer.ring.place(record) {
                Ok(placed) => return Ok((writer, placed)),
                Err(obstacle) => Obstacle::Ring(obstacle),
            };
            drop(writer);
            self.wait_out(obstacle, (record.host, record.port), mode, &mut waiter)?;
        }
    }

    /// Returns when it is time to try again, or gives the send's error.
    #[cold]
    fn wait_out(
        self,
        obstacle: Obstacle,
        to: Address,
        mode: Mode,
        waiter: &mut Option<Waiter<'a>>,
    ) -> Result<()> {
        let header = self.endpoint.header();
        let waiter =
            waiter.get_or_insert_with(|| Waiter::new(self, &header.signals.writable, mode));
        let blocks = waiter.may_block()?;
        let congested = obstacle == Obstacle::Ring(client::Obstacle::Congestion);
        if !blocks || waiter.is_about_to_sleep() {
            if congested && !self.await_relief(to, !blocks, waiter)? {
                return Ok(());
            }
            self.ring_doorbell()?;
        }
        header.identity.stall().map_err(Error::refused)?;
        if blocks {
            if !waiter.pause(self.write_timeout())? {
                return Err(if congested {
                    Error::CONGESTION_TIMED_OUT
                } else {
                    Error::WRITE_TIMED_OUT
                });
            }
        } else if congested {
            header.options.enobufs.fetch_add(1, Relaxed);
            return Err(Error::CONGESTED);
        } else if obstacle == Obstacle::NoTicket {
            return Err(Error::TRANSFERS_UNDER_WAY);
        } else if obstacle == Obstacle::Ring(client::Obstacle::FullBuffer)
            || !waiter.pause(Some(MOMENT))?
        {
            header.options.ewouldblock.fetch_add(1, Relaxed);
            self.plug_for_certain()?;
            return Err(Error::SEND_BUFFER_FULL);
        }
        Ok(())
    }

    /// Asks to be woken, and perhaps nudged, when the destination is relieved. Returns false if it
    /// already is.
    fn await_relief(
        self,
        (host, port): Address,
        wants_notice: bool,
        waiter: &mut Waiter<'a>,
    ) -> Result<bool> {
        let _locked = waiter.lock(Side::Send)?;
        let Verdict::Congested { reliefs } = self.board().check(host, port) else {
            return Ok(false);
        };
        let interest = &self.header().interest;
        if wants_notice {
            let (refused, this) = (self.word(Word::RefusedDestination), fingerprint(host, port));
            let is_first = !interest.is_waiting() && interest.notice() == 0;
            let is_only = is_first || refused.load(Relaxed) == this;
            refused.store(if is_only { this } else { SEVERAL_DESTINATIONS }, Relaxed);
        }
        interest.register(port_class(port), reliefs, wants_notice);
        Ok(true)
    }

    /// A nudge has done its work once the refused destination is tried again. A send elsewhere must
    /// leave it, since the application may not have polled yet.
    #[cold]
    fn forget_nudge_about(self, (host, port): Address) {
        let refused = self.word(Word::RefusedDestination).load(Relaxed);
        if !self.congestion_monitor() && refused == fingerprint(host, port) {
            self.forget_nudges();
        }
    }
}

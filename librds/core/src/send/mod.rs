//! Sending: admission to the send ring.

mod waiting;

use std::io::IoSlice;
use std::time::Duration;

use rds_proto::client::{
    self, BudgetKey, Cookie, Deadline, Destination, MAX_TRANSFER_BYTES, Mapping, Notify, Outgoing,
    Placed, Record, Refusal, Standing, Ticket, Transfer, Verdict, ability,
};
use rds_proto::memory::Span;
use rds_proto::{Host, MAX_MESSAGE_BYTES};

use crate::endpoint::{Address, Endpoint, Side, flag};
use crate::error::{self, Error, Result};
use crate::flush::Flusher;
use crate::footprint::Footprint;
use crate::notifier::Notifier;
use crate::options::Options;
use crate::remote::RemoteMemory;
use crate::routes::Routes;
use crate::sys::{self, BorrowedPayload, Locked, Thread};
use crate::wait::{Mode, Waiter, lock_during};

/// Whether a destination is known to have remote memory. Finding out can mean waiting for its link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    Known,
    Unknown,
}

/// What a message's completion is to be about.
#[derive(Clone, Copy, Debug)]
pub struct Submission {
    /// A transfer to go ahead of the message. With none, it is about the message itself.
    pub transfer: Option<Transfer>,
    /// What its completion carries.
    pub token: u64,
    /// When it has one.
    pub notify: Notify,
}

/// Why a send must wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Obstacle {
    Ring(client::Obstacle),
    /// Every ticket is in use, until a transfer ends.
    NoTicket,
}

/// The send ring, locked.
#[derive(Debug)]
struct LockedWriter<'a> {
    /// It comes first so that it is dropped while the lock is still held.
    ring: client::Writer<'a>,
    locked: Locked<'a>,
}

impl<'a> LockedWriter<'a> {
    #[inline(always)]
    fn new(endpoint: &'a Endpoint, locked: Locked<'a>) -> Self {
        Self { ring: client::Writer::new(endpoint.mapping(), endpoint.board()), locked }
    }
}

/// Room for one message in the send ring. It holds the send lock, and dropping it sends nothing.
#[derive(Debug)]
pub struct Reservation<'a> {
    borrowed: BorrowedPayload<'a>,
    record: Record,
    placed: Placed<'a>,
    writer: LockedWriter<'a>,
    sender: Sender<'a>,
}

impl Reservation<'_> {
    /// The payload.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.borrowed.bytes()[..self.record.length as usize]
    }

    /// The payload, to be filled. It starts with whatever this socket sent there before.
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.borrowed.bytes_mut()[..self.record.length as usize]
    }

    /// Shortens the message. A greater length changes nothing.
    #[inline]
    pub fn truncate(&mut self, length: usize) {
        self.record.length = length.min(self.record.length as usize) as u32;
    }

    /// Sends the message, and returns its length.
    #[inline]
    pub fn commit(self) -> Result<usize> {
        let Self { borrowed, record, placed, mut writer, sender } = self;
        drop(borrowed);
        writer.ring.add(&sender.endpoint().mapping().send_ring.shorten(&placed, &record));
        writer.ring.commit();
        drop(writer);
        sender.announce_send().map(|()| record.length as usize)
    }
}

/// The part of a socket that sends. Only it writes the send ring, and it does so under the send
/// lock.
#[derive(Clone, Copy, Debug)]
pub struct Sender<'a> {
    notifier: Notifier<'a>,
    runs_callback: bool,
    deadline: Deadline,
}

impl<'a> Sender<'a> {
    #[inline]
    pub(crate) fn new(notifier: Notifier<'a>) -> Self {
        Self { notifier, runs_callback: false, deadline: Deadline::NEVER }
    }

    /// For a [`Sender::send_with`] whose closure runs the application's code, which must see the
    /// application's own signal mask. Otherwise signals that a wait has blocked stay blocked, so
    /// that their handlers find the ring unlocked.
    #[inline]
    pub fn with_callback(self) -> Self {
        Self { runs_callback: true, ..self }
    }

    /// For messages that are not to be sent once [`now`](crate::now) has reached `time`. That takes the
    /// place of the socket's lifetime for messages.
    pub fn with_deadline(self, time: Duration) -> Result<Self> {
        self.endpoint().require(ability::PEERS)?;
        Ok(Self { deadline: Deadline::at(time), ..self })
    }

    /// The part of the socket that waits for what was sent to be acknowledged.
    pub fn flusher(self) -> Flusher<'a> {
        Flusher(self.notifier)
    }

    #[inline(always)]
    fn endpoint(self) -> &'a Endpoint {
        self.notifier.endpoint()
    }

    #[inline(always)]
    fn options(self) -> Options<'a> {
        Options::of(self.endpoint())
    }

    fn waiter(self, mode: Mode) -> Waiter<'a> {
        Waiter::new(self.notifier, &self.endpoint().header().signals.writable, mode)
    }

    #[inline(always)]
    pub(crate) fn lock(self, mode: Mode, waiter: &mut Option<Waiter<'a>>) -> Result<Locked<'a>> {
        lock_during((self.notifier, Side::Send), waiter, || self.waiter(mode))
    }

    /// Whether a send to `address` would be held back by congestion, or by its budget.
    #[inline]
    pub fn is_congested(self, (host, port): Address) -> bool {
        Footprint(self.notifier, Mode::DontWait).cover_board();
        let (header, key) = (self.endpoint().header(), BudgetKey::of(host, port));
        let account = self.options().budget_bytes().and_then(|_| header.budgets.find(key));
        let tail = header.sending.tail.load().position;
        self.endpoint().board().check(host, port) != Verdict::Clear
            || account.is_some_and(|account| account.standing(header, tail) == Standing::Full)
    }

    /// Sends the parts as one message, to the default destination if `to` is `None`.
    #[inline]
    pub fn send(self, parts: &[IoSlice<'_>], to: Option<Address>, mode: Mode) -> Result<usize> {
        let length = parts.iter().fold(0usize, |sum, part| sum.saturating_add(part.len()));
        let fill = |payload: Span<'_>| {
            let mut offset = 0;
            for part in parts {
                payload.slice(offset, part.len()).copy_from(&**part);
                offset += part.len();
            }
        };
        match Thread::current()
            .and_then(|thread| self.send_briefly(thread, length, to.map(Destination::from), fill))
        {
            Some(sent) => sent.map(|()| length),
            None => self.send_with(length, to, mode, |payload| {
                fill(payload);
                Ok(())
            }),
        }
    }

    /// The usual send: the way is known, the lock is free and there is room. In any other case it
    /// does nothing, and [`Sender::send_with`] must follow. `fill` may only copy.
    #[inline(always)]
    pub fn send_briefly(
        self,
        thread: Thread,
        length: usize,
        to: Option<Destination>,
        fill: impl FnOnce(Span<'_>),
    ) -> Option<Result<()>> {
        let (endpoint, options) = (self.endpoint(), self.options());
        let mapping @ Mapping { header, .. } = endpoint.mapping();
        if length > options.send_buffer_bytes().min(MAX_MESSAGE_BYTES)
            || header.options.has(flag::HUNG_UP | flag::BUDGETS | flag::LIFETIME)
            || self.deadline != Deadline::NEVER
            || header.identity.is_throttled()
            || header.interest.notice() != 0
        {
            return None;
        }
        let locked = endpoint.lock_briefly(Side::Send, thread)?;
        // `connect` takes the same lock.
        let to = match to {
            Some(to) => to,
            None => header.options.destination()?,
        };
        let tos = options.tos();
        if !Routes(self.notifier).is_known(to.host, tos) {
            return None;
        }
        let sent = mapping.send_briefly(endpoint.board(), (to, tos), length, fill)?;
        drop(locked);
        Some(if sent.leaves_work(header) { self.follow_up() } else { Ok(()) })
    }

    #[inline(never)]
    fn follow_up(self) -> Result<()> {
        self.announce_send().and_then(|()| self.notifier.probe_connection())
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
        // This repeats `admit`, because returning the writer from there copies it on the stack, and
        // that copy is a large part of the cost of a small send.
        let mut waiter = None;
        loop {
            let obstacle = {
                let mut writer = LockedWriter::new(self.endpoint(), self.lock(mode, &mut waiter)?);
                match writer.ring.place(&record) {
                    Ok(placed) => {
                        if self.runs_callback {
                            drop(waiter.take());
                        }
                        fill(placed.payload)?;
                        writer.ring.add(&placed);
                        break writer.ring.commit();
                    }
                    Err(obstacle) => Obstacle::Ring(obstacle),
                }
            };
            self.wait_out(obstacle, &record, mode, &mut waiter)?;
        }
        self.announce_send()?;
        Ok(length)
    }

    /// Like [`Sender::send_with`], with an offer, a submission or both. `fill` is also given the
    /// submission's ticket.
    pub fn send_attached(
        self,
        length: usize,
        to: Option<Address>,
        mode: Mode,
        attached: (Option<Cookie>, Option<Submission>),
        fill: impl FnOnce(Span<'_>, Option<Ticket>),
    ) -> Result<usize> {
        self.send_reaching(length, to, Reach::Unknown, mode, attached, fill)
    }

    /// The same, for a caller that may know the destination's `reach` already.
    pub(crate) fn send_reaching(
        self,
        length: usize,
        to: Option<Address>,
        reach: Reach,
        mode: Mode,
        (offer, submission): (Option<Cookie>, Option<Submission>),
        fill: impl FnOnce(Span<'_>, Option<Ticket>),
    ) -> Result<usize> {
        let transfer = submission.and_then(|it| it.transfer);
        if transfer.is_some_and(|it| it.part.length as usize > MAX_TRANSFER_BYTES) {
            return Err(error::OVER_TRANSFER_LIMIT);
        }
        if submission.is_some() && transfer.is_none() {
            self.endpoint().require(ability::RECEIPTS)?;
        }
        let attachment_words =
            Outgoing::words(offer.is_some(), submission.is_some(), transfer.as_ref());
        let record = Record { attachment_words, ..self.prepare(length, to, mode)? };
        if reach == Reach::Unknown && (offer.is_some() || transfer.is_some()) {
            let is_atomic = transfer.is_some_and(|it| it.atomic.is_some());
            RemoteMemory::new(self.notifier).check_reach(record.host, is_atomic, mode)?;
        }
        let (tickets, mut waiter) = (&self.endpoint().header().tickets, None);
        let (mut writer, placed, ticket) = loop {
            let writer = LockedWriter::new(self.endpoint(), self.lock(mode, &mut waiter)?);
            let ticket = submission.and_then(|_| tickets.vacancy());
            let obstacle = match writer.ring.place(&record) {
                Ok(placed) if ticket.is_some() == submission.is_some() => {
                    break (writer, placed, ticket);
                }
                Ok(_) if tickets.expects_vacancy() => Obstacle::NoTicket,
                Ok(_) => return Err(error::no_ticket()),
                Err(obstacle) => Obstacle::Ring(obstacle),
            };
            drop(writer);
            self.wait_out(obstacle, &record, mode, &mut waiter)?;
        };
        // The ticket is submitted before `fill` sees it, so that it already reads as under way.
        if let Some((Submission { token, notify, .. }, ticket)) = submission.zip(ticket) {
            tickets.submit(ticket, token, notify);
        }
        fill(placed.payload, ticket);
        let receipt = ticket.filter(|_| transfer.is_none());
        Outgoing { offer, transfer: transfer.zip(ticket), receipt }.store(placed.attachment);
        writer.ring.add(&placed);
        writer.ring.commit();
        drop(writer);
        self.announce_send()?;
        Ok(length)
    }

    /// Sends the first message as [`Sender::send`] does, and as many of the rest as can go at once.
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
            (self.local_host()?, self.options().send_buffer_bytes().min(MAX_MESSAGE_BYTES));
        let (mut writer, mut placed) = self.admit(&first, mode)?;
        let mut count = 0;
        loop {
            placed.payload.copy_from(payload);
            writer.ring.add(&placed);
            count += 1;
            let Some((next, (host, port))) = messages.next() else { break };
            if next.len() > longest || !Routes(self.notifier).contains(local, host, first.tos) {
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

    /// Waits as [`Sender::send`] does, and gives room to write the message in place.
    #[inline]
    pub fn reserve(
        self,
        length: usize,
        to: Option<Address>,
        mode: Mode,
    ) -> Result<Reservation<'a>> {
        let record = self.prepare(length, to, mode)?;
        let (writer, placed) = self.admit(&record, mode)?;
        let borrowed = self.endpoint().borrow_payload(Side::Send, placed.payload, &writer.locked);
        Ok(Reservation { borrowed, record, placed, writer, sender: self })
    }

    #[inline(always)]
    fn local_host(self) -> Result<Host> {
        match self.endpoint().binding() {
            Some(binding) => Ok(binding.host),
            None => Err(error::refused(Refusal::NotBound)),
        }
    }

    /// Makes every check that waiting cannot change, and gives the message's header.
    #[inline(always)]
    fn prepare(self, length: usize, to: Option<Address>, mode: Mode) -> Result<Record> {
        // Taking the address as words lets the compiler keep it in registers in both cases.
        let (words, port) = match to {
            Some((host, port)) => (host.to_words(), port),
            None => match self.options().peer() {
                Some((host, port)) => (host.to_words(), port),
                None => return Err(error::NOT_CONNECTED),
            },
        };
        let host = Host::from_words(words);
        let (local, tos) = (self.local_host()?, self.options().tos());
        if length > MAX_MESSAGE_BYTES {
            return Err(error::OVER_LIMIT);
        }
        if length > self.options().send_buffer_bytes() {
            return Err(error::OVER_SEND_BUFFER);
        }
        self.notifier.probe_connection()?;
        Footprint(self.notifier, Mode::DontWait).cover_board();
        self.check_not_throttled((host, port), mode)?;
        if !Routes(self.notifier).contains(local, host, tos) {
            self.look_up(local, (host, port), tos, mode)?;
        }
        if self.endpoint().header().interest.notice() != 0 {
            self.forget_nudge_about((host, port));
        }
        let deadline = match self.deadline {
            Deadline::NEVER if self.endpoint().has(flag::LIFETIME) => self.end_of_lifetime(),
            deadline => deadline,
        };
        Ok(Record {
            tos,
            time_micros: deadline.to_word(),
            ..Record::message(host, port, length as u32)
        })
    }

    #[inline(never)]
    fn end_of_lifetime(self) -> Deadline {
        self.options().lifetime().map_or(Deadline::NEVER, |time| Deadline::at(sys::now() + time))
    }

    #[inline(always)]
    fn announce_send(self) -> Result<()> {
        // A sender that gave up on the lock has plugged, and gets its event that way.
        self.endpoint().header().send_lock.end_refusal();
        self.notifier.ring_doorbell()?;
        self.notifier.plug_if_full()
    }

    #[inline(always)]
    fn admit(self, record: &Record, mode: Mode) -> Result<(LockedWriter<'a>, Placed<'a>)> {
        let mut waiter = None;
        loop {
            let writer = LockedWriter::new(self.endpoint(), self.lock(mode, &mut waiter)?);
            let obstacle = match writer.ring.place(record) {
                Ok(placed) => return Ok((writer, placed)),
                Err(obstacle) => Obstacle::Ring(obstacle),
            };
            drop(writer);
            self.wait_out(obstacle, record, mode, &mut waiter)?;
        }
    }
}

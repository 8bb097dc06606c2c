//! Receiving: messages, congestion notices, completions, and the wait for them.

use std::io::IoSliceMut;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use rds_proto::client::{self, Completion, Entry, Incoming, Kind, ReadError};
use rds_proto::memory::View;

use super::wait::{MOMENT, Waiter};
use super::{Address, Endpoint, Handle, Host, Mode, Side};
use crate::sys::{Lent, Locked};
use crate::{Error, Result};

/// How to receive.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReceiveFlags {
    /// Whether the call may block.
    pub mode: Mode,
    /// Leave the message queued.
    pub peek: bool,
    /// Before any message, tell of completions, and give a congestion notice if the monitor is on.
    pub notices: bool,
}

/// All about a message but its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The whole payload's length, however much of it was copied.
    pub length: usize,
    /// The sender.
    pub source: Address,
    /// The time of arrival in Unix microseconds, or 0 if timestamps were off then.
    pub arrived_micros: u64,
    /// What came with it.
    pub attached: Incoming,
}

impl Envelope {
    /// The sender.
    #[inline]
    pub fn source_address(&self) -> SocketAddr {
        self.source.0.with_port(self.source.1)
    }

    /// The time of arrival, if timestamps were on then.
    #[inline]
    pub fn arrived(&self) -> Option<SystemTime> {
        (self.arrived_micros != 0)
            .then(|| SystemTime::UNIX_EPOCH + Duration::from_micros(self.arrived_micros))
    }
}

/// What a receive gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    /// A message, of which as much was copied as there was room for.
    Message(Envelope),
    /// The classes of ports (the port modulo 64) that are no longer congested.
    Notice(u64),
    /// A completion waits for [`Handle::take_completion`].
    Completion,
}

/// The receive ring, locked.
#[derive(Debug)]
struct Reader<'a> {
    ring: client::Reader<'a, Handle<'a>>,
    locked: Locked<'a>,
}

impl<'a> Reader<'a> {
    #[inline(always)]
    fn new(handle: Handle<'a>, locked: Locked<'a>) -> Self {
        Self { ring: client::Reader::new(handle.endpoint.mapping(), handle), locked }
    }

    /// The message is already the caller's, so a failure here is left for the next call to meet.
    #[inline(always)]
    fn finish(&mut self) {
        if self.ring.finish() {
            let _ = self.ring.tokens().ring_doorbell();
        }
    }
}

fn read_error(error: ReadError<Error>) -> Error {
    match error {
        ReadError::Ring(_) => Error::DAMAGED,
        ReadError::Connection(error) => error,
    }
}

/// A message in the receive ring. It holds the receive lock, and dropping it consumes the message.
#[derive(Debug)]
pub struct Loan<'a> {
    lent: Lent<'a>,
    envelope: Envelope,
    reader: Reader<'a>,
}

impl Loan<'_> {
    /// The payload.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.lent.bytes()
    }

    /// The rest of the message.
    #[inline]
    pub fn envelope(&self) -> &Envelope {
        &self.envelope
    }
}

impl Drop for Loan<'_> {
    #[inline]
    fn drop(&mut self) {
        self.reader.finish();
    }
}

impl Endpoint {
    #[inline(always)]
    fn envelope(&self, Entry { record, attachment, .. }: &Entry<'_>) -> Envelope {
        let mut host = record.host;
        if host.is_link_local() {
            host = Host::new(host.ip(), self.binding().map_or(0, |binding| binding.host.scope()));
        }
        let (length, arrived_micros) = (record.length as usize, record.arrived_micros);
        Envelope {
            length,
            source: (host, record.port),
            arrived_micros,
            attached: Incoming::load(attachment),
        }
    }
}

impl<'a> Handle<'a> {
    /// Receives one message into `parts`. What does not fit is dropped, unless peeking.
    #[inline]
    pub fn receive(self, parts: &mut [IoSliceMut<'_>], flags: ReceiveFlags) -> Result<Arrival> {
        self.receive_with(flags, |mut rest| {
            for part in parts {
                let length = part.len().min(rest.len());
                rest.slice(0, length).copy_to(&mut part[..length]);
                rest = rest.slice(length, rest.len() - length);
            }
            Ok(())
        })
    }

    /// Receives one message through `read`, under the receive lock. If that fails, it stays queued.
    #[inline(always)]
    pub fn receive_with<E: From<Error>>(
        self,
        flags: ReceiveFlags,
        read: impl FnOnce(View<'_>) -> std::result::Result<(), E>,
    ) -> std::result::Result<Arrival, E> {
        let mut waiter = None;
        loop {
            // The reader is never moved: that would cost a small receive much of its time.
            {
                let mut reader = Reader::new(self, self.lock_during(&mut waiter, Side::Receive)?);
                // Nudges go first. The daemon sets a notice before its nudge, so none is missed.
                let message = reader.ring.next_message_unless(flags.notices).map_err(read_error)?;
                if flags.notices && self.header().tickets.has_completion() {
                    reader.finish();
                    return Ok(Arrival::Completion);
                }
                let interest = &self.header().interest;
                if flags.notices && self.congestion_monitor() && interest.notice() != 0 {
                    let classes = interest.take_notice();
                    reader.finish();
                    return Ok(Arrival::Notice(classes));
                }
                if let Some(entry) = message {
                    self.before_closure(&mut waiter);
                    read(entry.payload.view())?;
                    if !flags.peek {
                        reader.ring.pass(&entry);
                    }
                    let envelope = self.envelope(&entry);
                    reader.finish();
                    return Ok(Arrival::Message(envelope));
                }
                reader.finish();
            }
            self.wait_for_more(flags.mode, &mut waiter)?;
        }
    }

    /// Waits for one message, and takes as many more as are there, one to a buffer. Calls `report`
    /// with each one's index, envelope and bytes copied, and returns how many there were.
    #[inline]
    pub fn receive_batch(
        self,
        buffers: &mut [impl AsMut<[u8]>],
        mode: Mode,
        mut report: impl FnMut(usize, Envelope, usize),
    ) -> Result<usize> {
        if buffers.is_empty() {
            return Ok(0);
        }
        let (mut reader, mut entry) = self.find_message(mode)?;
        let mut count = 0;
        loop {
            let buffer = buffers[count].as_mut();
            let copied = buffer.len().min(entry.payload.len());
            entry.payload.view().slice(0, copied).copy_to(&mut buffer[..copied]);
            report(count, self.envelope(&entry), copied);
            reader.ring.pass(&entry);
            count += 1;
            match (count < buffers.len()).then(|| reader.ring.next_record()) {
                Some(Ok(Some(next))) if next.record.kind == Kind::Message => entry = next,
                _ => break,
            }
        }
        reader.finish();
        Ok(count)
    }

    /// Waits as [`Handle::receive`] does, and gives the message in place.
    #[inline]
    pub fn borrow(self, mode: Mode) -> Result<Loan<'a>> {
        let (mut reader, entry) = self.find_message(mode)?;
        let lent = self.endpoint.memory.lend(Side::Receive as usize, entry.payload, &reader.locked);
        reader.ring.pass(&entry);
        Ok(Loan { lent, envelope: self.envelope(&entry), reader })
    }

    /// Takes the oldest completion, if there is one.
    pub fn take_completion(self) -> Result<Option<Completion>> {
        self.take_completion_during(&mut None)
    }

    fn take_completion_during(self, waiter: &mut Option<Waiter<'a>>) -> Result<Option<Completion>> {
        let mut reader = Reader::new(self, self.lock_during(waiter, Side::Receive)?);
        let tickets = &self.endpoint.header().tickets;
        let completion = tickets.has_completion().then(|| tickets.take_completion()).flatten();
        // The completion is already the caller's, so a failure here is left for the next call.
        let _ = reader.ring.next_message_unless(true);
        reader.finish();
        Ok(completion)
    }

    /// Waits as [`Handle::receive`] does, but only for a completion.
    pub fn receive_completion(self, mode: Mode) -> Result<Completion> {
        let (readable, mut waiter) = (&self.endpoint.header().signals.readable, None);
        loop {
            if let Some(completion) = self.take_completion_during(&mut waiter)? {
                return Ok(completion);
            }
            let waiter = waiter.get_or_insert_with(|| Waiter::new(self, readable, mode));
            if !waiter.may_block()? {
                return self.check_connection().and(Err(Error::NO_COMPLETION));
            }
            if !waiter.pause(self.read_timeout())? {
                return Err(Error::READ_TIMED_OUT);
            }
        }
    }

    /// Drops the nudges at the head of the ring, unless a completion waits.
    pub(super) fn forget_nudges(self) {
        // A first look without the lock, which can at worst see a record that is being replaced.
        let mapping = self.endpoint.mapping();
        let read = mapping.header.receiving.read.load(Relaxed);
        let (tail, _) = mapping.header.delivered.tail.load();
        if let Ok(Some(head)) =
            tail.check(read).and_then(|()| mapping.receive_ring.peek(read, tail))
            && head.record.kind == Kind::Nudge
            && let Some(locked) = self.lock_receiving_within(Duration::ZERO)
        {
            let mut reader = Reader::new(self, locked);
            if reader.ring.next_message_unless(true).is_ok() {
                reader.finish();
            }
        }
    }

    #[inline(always)]
    fn find_message(self, mode: Mode) -> Result<(Reader<'a>, Entry<'a>)> {
        let mut waiter = None;
        loop {
            let mut reader = Reader::new(self, self.lock_during(&mut waiter, Side::Receive)?);
            if let Some(entry) = reader.ring.next_message().map_err(read_error)? {
                return Ok((reader, entry));
            }
            reader.finish();
            drop(reader);
            self.wait_for_more(mode, &mut waiter)?;
        }
    }

    /// Returns when it is time to look again, or gives the receive's error.
    #[cold]
    fn wait_for_more(self, mode: Mode, waiter: &mut Option<Waiter<'a>>) -> Result<()> {
        let readable = &self.endpoint.header().signals.readable;
        let waiter = waiter.get_or_insert_with(|| Waiter::new(self, readable, mode));
        if waiter.may_block()? {
            if !waiter.pause(self.read_timeout())? {
                return Err(Error::READ_TIMED_OUT);
            }
        } else if !(self.has_backlog() && waiter.pause(Some(MOMENT))?) && self.gives_up()? {
            return Err(Error::NO_MESSAGE);
        }
        Ok(())
    }

    /// Whether the daemon holds messages that did not fit in the ring.
    fn has_backlog(self) -> bool {
        self.header().delivered.watermarks.awaits_room()
    }

    /// Leaves the descriptor such that the next message raises `POLLIN`, or returns false if one has
    /// come meanwhile.
    fn gives_up(self) -> Result<bool> {
        // The hang-up is looked for first, so that it hides nothing that was delivered before it.
        let connection = self.check_connection();
        let reader = Reader::new(self, self.endpoint.lock(Side::Receive)?);
        if !reader.ring.park_if_empty()? && reader.ring.next_record().map_err(read_error)?.is_some()
        {
            return Ok(false);
        }
        connection?;
        if reader.ring.renew_nudge() {
            self.ring_doorbell()?;
        }
        Ok(true)
    }
}

//! Gives up messages that a send has accepted, and tells their sockets in the same commit.

use std::time::{Duration, Instant};

use rds_proto::client::{Deadline, DropCause, PeerChange, Status};
use rds_proto::counters::Counter;
use rds_proto::wire::Welcome;
use rdsd_base::{Peer, Silence, Topic};
use rdsd_store::layout::Envelope;
use rdsd_store::{Journal, SocketId};

use crate::core::{COMMIT_WORDS, Core};
use crate::message::Message;
use crate::{LocalHost, Session, Sockets};

/// What telling a socket adds to a commit.
const EVENT_WORDS: usize = 6;
/// How long a link may be silent while it carries a message that should no longer arrive. TCP would
/// otherwise go on resending that until `timeouts.peer`.
const LATE_SILENCE: Duration = Duration::from_millis(500);
/// The logs are searched for overdue messages at most this often, and less often if they are long.
const SEARCH_INTERVAL: Duration = Duration::from_millis(2);
const SEARCH_INTERVAL_PER_MESSAGE: Duration = Duration::from_nanos(500);

/// One of a session's two logs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shelf {
    SendLog,
    Parked,
}

/// When the logs are next to be searched for overdue messages.
#[derive(Clone, Copy, Default)]
pub struct Deadlines {
    /// No message has an earlier one.
    pub earliest: Deadline,
    rest_until: Duration,
}

impl Deadlines {
    /// A message with this `deadline` has been logged.
    #[inline(always)]
    pub fn note(&mut self, deadline: Deadline) {
        self.earliest = self.earliest.min(deadline);
    }

    /// What the clock reads, unless no message has a deadline.
    #[inline]
    pub fn read_clock(&self, sockets: &impl Sockets) -> Duration {
        if self.earliest == Deadline::NEVER { Duration::ZERO } else { sockets.clock() }
    }
}

/// A message on the link that should no longer arrive.
#[derive(Clone, Copy)]
pub struct Late {
    pub sequence: u64,
    since: Instant,
}

impl Core {
    /// Drops messages from `position` on, and counts them. `lost` says how many of each record's
    /// first messages to drop, or none to stop there. [`Core::tidy`] and [`Core::settle`] must follow.
    pub fn drop_from(
        &mut self,
        (session, sockets, journal): (&Session, &impl Sockets, &mut Journal),
        (shelf, mut position): (Shelf, u64),
        cause: DropCause,
        lost: impl Fn(&Message) -> Option<u64>,
    ) -> u64 {
        self.commit(journal);
        let (started, mut total) = (self.machine.numbering().started, 0);
        loop {
            let log = if shelf == Shelf::Parked { &mut self.parking.log } else { &mut self.log };
            // One commit tells one socket of one destination.
            let (mut group, mut told) = (None, 0);
            while journal.room_words() > COMMIT_WORDS + EVENT_WORDS
                && let Some(message) = log.first_from(position)
                && let Some(count) = lost(&message)
            {
                if count > 0 {
                    let Envelope { owner, destination_port, .. } = message.envelope;
                    let may_have_arrived = shelf == Shelf::SendLog && message.sequence <= started;
                    let this = (owner, destination_port, may_have_arrived);
                    if *group.get_or_insert(this) != this {
                        break;
                    }
                    // A program that hears of the loss may look at the counters at once.
                    if let Some(counter) = counter_of(cause) {
                        session.counters.add(counter, count);
                    }
                    if may_have_arrived && session.key.tos == 0 {
                        self.stragglers.note(&message);
                    }
                    note_loss(sockets, &message);
                    log.kill_first(journal, &message, count);
                    total += count;
                    told += if message.is_only_a_transfer() { 0 } else { count };
                }
                position = message.record.next;
            }
            match group {
                Some((Some(owner), port, may_have_arrived)) if told > 0 => {
                    let event = (PeerChange::Dropped { cause, may_have_arrived }, told);
                    self.commit_by(journal, |it| sockets.commit_drop((owner, port), event, it));
                }
                Some(_) => self.commit(journal),
                None => return total,
            }
        }
    }

    /// The same for the `lost` messages of both logs.
    pub fn drop_where(
        &mut self,
        (session, sockets, journal): (&Session, &impl Sockets, &mut Journal),
        cause: DropCause,
        lost: impl Fn(Shelf, &Message) -> bool,
    ) -> u64 {
        let counts = [Shelf::Parked, Shelf::SendLog].map(|shelf| {
            let whole = |it: &Message| Some(if lost(shelf, it) { it.load().messages } else { 0 });
            self.drop_from((session, sockets, &mut *journal), (shelf, 0), cause, whole)
        });
        if counts[0] > 0 {
            self.parking.reindex();
        }
        counts.iter().sum()
    }

    /// Gives up the messages up to number `last`. They may have arrived, and nobody is left who could
    /// tell if they came again.
    pub fn abandon(
        &mut self,
        (session, sockets, journal): (&Session, &impl Sockets, &mut Journal),
        last: u64,
        why: &str,
    ) {
        let lost = |it: &Message| Some(it.last().min(last).checked_sub(it.sequence)? + 1);
        let start = (Shelf::SendLog, 0);
        let dropped = self.drop_from((session, sockets, journal), start, DropCause::PeerLost, lost);
        self.log.remove_dead();
        let text = format_args!(
            "{why}; {dropped} messages that it had not acknowledged are not sent again, since they \
             may have arrived"
        );
        self.events.warn(Topic::Link, session.key, text);
    }

    /// The same for all that has been given to a link, if that is anything.
    pub fn abandon_started(&mut self, within: (&Session, &impl Sockets, &mut Journal), why: &str) {
        let started = self.machine.numbering().started;
        if self.log.oldest().is_some_and(|oldest| oldest <= started) {
            self.abandon(within, started, why);
        }
    }

    /// The same for what the peer may have delivered before it forgot this session.
    pub fn abandon_forgotten(
        &mut self,
        within: (&Session, &impl Sockets, &mut Journal),
        welcome: &Welcome,
    ) {
        let last = self.machine.numbering().started.min(welcome.forgotten_below.saturating_sub(1));
        if self.log.oldest().is_some_and(|oldest| oldest <= last) {
            self.abandon(within, last, "the peer has forgotten this daemon");
        }
    }

    /// Gives up the messages that cannot go to whoever has the peer's address now.
    pub fn abandon_where(
        &mut self,
        within: (&Session, &impl Sockets, &mut Journal),
        lost: impl Fn(&Message) -> bool,
    ) {
        self.drop_where(within, DropCause::PeerLost, |_, it| lost(it));
    }

    /// Drops the messages that are overdue when the `clock` reads this. Those on a link are left, since
    /// their ack is likely on its way.
    pub fn drop_overdue(
        &mut self,
        within: (&Session, &impl Sockets, &mut Journal),
        clock: Duration,
    ) -> u64 {
        let sent_until = self.machine.peer().map_or(0, |_| self.log.sent_until());
        self.transfers.end_waiting(Status::Dropped, |it| it.deadline.has_passed(clock));
        self.drop_where(within, DropCause::Deadline, |shelf, it| {
            it.envelope.deadline.has_passed(clock)
                && (shelf == Shelf::Parked || it.record.position >= sent_until)
        })
    }

    /// If the link carries a message that `is_late`, asks for its ack, and says so. Only an rdsd
    /// answers that promptly, and loses nothing when its link is reset.
    fn hurry_late(&mut self, is_late: impl Fn(&Envelope) -> bool, now: Instant) -> bool {
        let last = self.log.messages_where(true).filter(|it| is_late(&it.envelope)).last();
        let link =
            self.link.as_mut().filter(|_| self.machine.peer().is_some_and(|it| it != Peer::Kernel));
        let Some((sequence, link)) = last.map(|message| message.last()).zip(link) else {
            return false;
        };
        let known =
            link.late.replace(Late { sequence, since: link.late.map_or(now, |it| it.since) });
        if known.is_none() {
            self.machine.probe();
        }
        known.is_none()
    }

    /// Fails if such a link has fallen silent, and otherwise says when to look again.
    pub fn check_late(&self, now: Instant) -> Result<Option<Instant>, Silence> {
        let Some(late) = self.link.as_ref().and_then(|link| link.late) else { return Ok(None) };
        let end =
            self.machine.heard_at().map_or(late.since, |at| at.max(late.since)) + LATE_SILENCE;
        if now < end { Ok(Some(end)) } else { Err(Silence::Overdue) }
    }
}

impl Session {
    /// Drops the messages whose deadline has passed, and says how soon to call again.
    pub fn drop_overdue(
        &self,
        host: &impl LocalHost,
        journal: &mut Journal,
        now: Instant,
    ) -> Option<Duration> {
        let core = &mut *self.core.lock();
        let clock = core.deadlines.read_clock(host);
        if core.deadlines.earliest.has_passed(clock) && clock >= core.deadlines.rest_until {
            let has_dropped = core.drop_overdue((self, host, journal), clock) > 0;
            core.finish_removal(host, journal);
            if core.hurry_late(|it| it.deadline.has_passed(clock), now) || has_dropped {
                self.waker.wake();
            }
            let (mut earliest, mut rest) = (Deadline::NEVER, SEARCH_INTERVAL);
            for message in core.log.messages().chain(core.parking.log.messages()) {
                earliest = earliest.min(message.envelope.deadline);
                rest += SEARCH_INTERVAL_PER_MESSAGE;
            }
            core.deadlines = Deadlines { earliest, rest_until: clock + rest };
        }
        let Deadlines { earliest, rest_until } = core.deadlines;
        (earliest != Deadline::NEVER)
            .then(|| earliest.left(clock).max(rest_until.saturating_sub(clock)))
    }

    /// Cancels the messages of a socket whose own linger time has ended, and counts them.
    pub fn withdraw(
        &self,
        (host, journal): (&impl LocalHost, &mut Journal),
        socket: SocketId,
        now: Instant,
    ) -> u64 {
        self.core.lock().hurry_late(|it| it.owner == Some(socket), now);
        self.cancel(host, journal, |owner| owner == socket, None)
    }

    /// Gives up every message of a socket, and counts them.
    pub fn purge(&self, host: &impl LocalHost, journal: &mut Journal) -> u64 {
        let core = &mut *self.core.lock();
        if core.is_erased() {
            return 0;
        }
        core.transfers.end_waiting(Status::Dropped, |_| true);
        let has_owner = |_, it: &Message| it.envelope.owner.is_some();
        let dropped = core.drop_where((self, host, &mut *journal), DropCause::Purged, has_owner);
        core.finish_removal(host, journal);
        self.waker.wake();
        dropped
    }
}

fn counter_of(cause: DropCause) -> Option<Counter> {
    match cause {
        DropCause::Deadline => Some(Counter::Expired),
        DropCause::PeerLost => Some(Counter::Abandoned),
        DropCause::Purged => Some(Counter::Purged),
        DropCause::Unbound => Some(Counter::Unbound),
        _ => None,
    }
}

/// Makes the flush of a message's socket fail, and its receipt.
fn note_loss(sockets: &impl Sockets, message: &Message) {
    if let Some(owner) = message.envelope.owner {
        sockets.note_loss(owner, message.envelope.destination_port);
    }
    if let Some((socket, receipt)) = message.receipt() {
        sockets.end_receipt(socket, receipt, Status::Dropped);
    }
}

//! Where the ends of transfers are reported: a table in the mapping, with a slot for each.
//!
//! A slot goes from free to *submitted* by the sender, to *taken* by the daemon before it commits
//! the transfer, and then to *ended* until a reader takes the completion, or straight to free if
//! none is wanted. A recovered daemon ends whatever it finds taken, so nothing is done twice.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::atomic::AtomicU64;
use super::length;

/// How many transfers of a socket may be under way or have unread completions.
pub const TICKETS: usize = length(1024, 2);

const PHASE: u64 = 0xf;
const FREE: u64 = 0;
const SUBMITTED: u64 = 1;
const TAKEN: u64 = 2;
const ENDED: u64 = 3;
const STATUS_SHIFT: u32 = 4;
const NOTIFY_SHIFT: u32 = 8;
const SERIAL_SHIFT: u32 = 16;

/// How a transfer ended. The numbers are Linux's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Status {
    /// Every byte was moved, and the message follows.
    #[error("the transfer succeeded")]
    Success = 0,
    /// The peer refused the key, the range or the access.
    #[error("the peer refused the transfer: its offer has ended, or does not cover it")]
    RemoteError = 1,
    /// It was cancelled before it began.
    #[error("the transfer was cancelled")]
    Cancelled = 2,
    /// The link was lost or the daemon restarted. Any part of the bytes may have been moved.
    #[error("the transfer was cut short: the link was lost, or rdsd restarted")]
    Dropped = 3,
    /// It could not be started.
    #[error("rdsd could not start the transfer; `rdsctl events` says why")]
    OtherError = 4,
}

impl Status {
    fn of_state(state: u64) -> Self {
        match state >> STATUS_SHIFT & 0xf {
            0 => Self::Success,
            1 => Self::RemoteError,
            2 => Self::Cancelled,
            3 => Self::Dropped,
            _ => Self::OtherError,
        }
    }
}

/// Which ends of a transfer give a [`Completion`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Notify {
    Never = 0,
    OnFailure = 1,
    Always = 2,
}

/// The end of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// What the caller gave with the transfer.
    pub token: u64,
    /// How it ended.
    pub status: Status,
}

/// Names one transfer: its slot, and its serial number, which no other of the socket has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(u64);

impl Ticket {
    pub(super) fn to_word(self) -> u64 {
        self.0
    }

    pub(super) fn from_word(word: u64) -> Option<Self> {
        Some(Self(word)).filter(|ticket| ticket.slot() < TICKETS)
    }

    /// Its short name.
    pub fn receipt(self) -> Receipt {
        Receipt(*self.0.to_le_bytes().first_chunk().expect("a word is longer"))
    }

    fn slot(self) -> usize {
        self.0 as u16 as usize
    }

    fn is_of(self, state: u64) -> bool {
        state >> SERIAL_SHIFT == self.0 >> SERIAL_SHIFT
    }
}

/// Names the ticket of a message that has no transfer, and ends when the message is acknowledged. It
/// is the ticket's low bytes, so that it fits beside an offer in the message's extensions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt(pub [u8; 6]);

/// How far a transfer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Its memory may yet be touched.
    UnderWay,
    /// It has ended: with this status, unless its slot has been used again.
    Ended(Option<Status>),
}

#[derive(Debug, Default)]
#[repr(C)]
struct Slot {
    state: AtomicU64,
    token: AtomicU64,
}

/// The table of a socket's transfers that are under way or have an unread completion.
#[derive(Debug)]
#[repr(C, align(64))]
pub struct Tickets {
    /// No slot from this one on has ever been used.
    slots_used: AtomicU64,
    last_serial: AtomicU64,
    /// Grows after each completion.
    completions: AtomicU64,
    /// The value of `completions` when a reader last found none.
    seen_completions: AtomicU64,
    /// Set by a reader that has passed the nudge of a completion and left the completion.
    wants_nudge: AtomicU64,
    _spare: AtomicU64,
    slots: [Slot; TICKETS],
}

impl Default for Tickets {
    fn default() -> Self {
        let [slots_used, last_serial, completions, seen_completions, wants_nudge, _spare] =
            Default::default();
        let slots = std::array::from_fn(|_| Slot::default());
        Self { slots_used, last_serial, completions, seen_completions, wants_nudge, _spare, slots }
    }
}

impl Tickets {
    fn states(&self) -> impl Iterator<Item = (usize, u64)> {
        let used = (self.slots_used.load(Acquire) as usize).min(TICKETS);
        self.slots[..used].iter().map(|slot| slot.state.load(Acquire)).enumerate()
    }

    /// Sender, under the send lock: a ticket for a free slot, unless every slot is in use.
    pub fn vacancy(&self) -> Option<Ticket> {
        let slot = self.slots.iter().position(|slot| slot.state.load(Acquire) & PHASE == FREE)?;
        Some(Ticket(self.last_serial.load(Relaxed).wrapping_add(1) << SERIAL_SHIFT | slot as u64))
    }

    /// Sender, under the same lock and before it publishes the message: fills the free slot.
    pub fn submit(&self, ticket: Ticket, token: u64, notify: Notify) {
        let (slot, serial) = (&self.slots[ticket.slot()], ticket.0 >> SERIAL_SHIFT);
        self.last_serial.store(serial, Relaxed);
        self.slots_used.fetch_max(ticket.slot() as u64 + 1, Release);
        slot.token.store(token, Relaxed);
        let state = serial << SERIAL_SHIFT | (notify as u64) << NOTIFY_SHIFT | SUBMITTED;
        slot.state.store(state, Release);
    }

    /// Client: how far a transfer is.
    pub fn progress(&self, ticket: Ticket) -> Progress {
        let state = self.slots[ticket.slot()].state.load(Acquire);
        match state & PHASE {
            _ if !ticket.is_of(state) => Progress::Ended(None),
            SUBMITTED | TAKEN => Progress::UnderWay,
            _ => Progress::Ended(Some(Status::of_state(state))),
        }
    }

    /// Client: whether a slot will become free without anybody reading a completion.
    pub fn expects_vacancy(&self) -> bool {
        let is_quiet = |state: u64| (state >> NOTIFY_SHIFT) as u8 != Notify::Always as u8;
        self.states().any(|(_, state)| state & PHASE != ENDED && is_quiet(state))
    }

    /// Daemon: whether every slot is in use, and the daemon is the one to free the next.
    pub fn awaits_vacancy(&self) -> bool {
        self.vacancy().is_none() && self.expects_vacancy()
    }

    /// Reader, under the receive lock: whether a completion waits.
    #[inline]
    pub fn has_completion(&self) -> bool {
        let completions = self.completions.load(SeqCst);
        completions != self.seen_completions.load(Relaxed) && self.confirm_completion(completions)
    }

    /// Like [`Tickets::has_completion`], but it may be true when none waits.
    #[inline(always)]
    pub(super) fn may_have_completion(&self) -> bool {
        self.completions.load(SeqCst) != self.seen_completions.load(Relaxed)
    }

    #[cold]
    fn confirm_completion(&self, completions: u64) -> bool {
        let found = self.any_ended();
        if !found {
            self.seen_completions.store(completions, Relaxed);
        }
        found
    }

    /// Whether a completion waits, found out without the receive lock.
    pub fn any_ended(&self) -> bool {
        self.states().any(|(_, state)| state & PHASE == ENDED)
    }

    /// Reader, under the receive lock: takes the completion of the oldest transfer that has one.
    pub fn take_completion(&self) -> Option<Completion> {
        let oldest = || {
            let ended = self.states().filter(|(_, state)| state & PHASE == ENDED);
            ended.min_by_key(|(_, state)| state >> SERIAL_SHIFT)
        };
        // It looks twice, because an older transfer may have ended in a slot that the first look
        // had already passed.
        let (index, state) = oldest().and_then(|_| oldest())?;
        let token = self.slots[index].token.load(Relaxed);
        self.slots[index].state.store(state & !PHASE, Release);
        Some(Completion { token, status: Status::of_state(state) })
    }

    /// Reader, then ringing the doorbell: asks for another nudge.
    pub fn ask_for_nudge(&self) {
        self.wants_nudge.store(1, Release);
    }

    /// Daemon: whether a reader has asked since the last call.
    #[inline]
    pub fn take_nudge_request(&self) -> bool {
        self.wants_nudge.load(Relaxed) != 0 && self.wants_nudge.swap(0, Acquire) != 0
    }

    /// Daemon: whether the transfer is still to be made. If not, a recovery has ended it.
    pub fn is_submitted(&self, ticket: Ticket) -> bool {
        let state = self.slots[ticket.slot()].state.load(Acquire);
        ticket.is_of(state) && state & PHASE == SUBMITTED
    }

    /// Daemon, before it commits or moves anything of a submitted transfer.
    pub fn mark_taken(&self, ticket: Ticket) {
        let state = &self.slots[ticket.slot()].state;
        state.store(state.load(Relaxed) & !PHASE | TAKEN, SeqCst);
    }

    /// Daemon: the ticket with this receipt, if it is taken and has not ended.
    pub fn find_taken(&self, receipt @ Receipt([low, high, ..]): Receipt) -> Option<Ticket> {
        let slot = u16::from_le_bytes([low, high]);
        let state = self.slots.get(usize::from(slot))?.state.load(Acquire);
        let ticket = Ticket(state >> SERIAL_SHIFT << SERIAL_SHIFT | u64::from(slot));
        (state & PHASE == TAKEN && ticket.receipt() == receipt).then_some(ticket)
    }

    /// Daemon: ends a transfer, and says whether that gives a completion.
    pub fn end(&self, ticket: Ticket, status: Status) -> bool {
        let slot = &self.slots[ticket.slot()];
        let state = slot.state.load(Relaxed);
        let least = if status == Status::Success { Notify::Always } else { Notify::OnFailure };
        let notifies = (state >> NOTIFY_SHIFT) as u8 >= least as u8;
        let phase = if notifies { ENDED } else { FREE };
        slot.state.store(state & !0xff | (status as u64) << STATUS_SHIFT | phase, SeqCst);
        self.completions.fetch_add(notifies.into(), SeqCst);
        notifies
    }

    /// Recovery: ends the transfers that the last daemon took, and counts them.
    pub fn recover(&self) -> u64 {
        let taken = self.states().filter(|(_, state)| state & PHASE == TAKEN);
        let mut dropped = 0;
        for (slot, _) in taken {
            self.end(Ticket(slot as u64), Status::Dropped);
            dropped += 1;
        }
        // The crash may have fallen between a completion and its count.
        self.completions.fetch_add(self.any_ended().into(), SeqCst);
        dropped
    }
}

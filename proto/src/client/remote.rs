//! Remote memory as a client and the daemon name it: regions, offers and transfers.
//!
//! Regions lie in the arena, which follows the mapping in the socket's memfd. The client allocates
//! them and names each one in full whenever it uses it, so a restarted daemon needs no record.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, SeqCst};
use std::time::Duration;

use super::{MAPPING_BYTES, RingError, Ticket};

/// The size of the arena. Its pages exist only once touched.
pub const ARENA_BYTES: usize = 1 << 30;
/// The size of a socket's memfd: the mapping, then the arena.
pub const FILE_BYTES: usize = MAPPING_BYTES + ARENA_BYTES;
/// Regions start at multiples of this, which is a multiple of every page size.
pub const GRANULE_BYTES: usize = 64 << 10;
/// The largest region.
pub const MAX_REGION_BYTES: usize = 16 << 20;
/// The most that one READ or WRITE moves.
pub const MAX_TRANSFER_BYTES: usize = 1 << 20;

const GRANULES: usize = ARENA_BYTES / GRANULE_BYTES;

/// A range of bytes: a region within the arena, or a part within a region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Extent {
    /// The offset of the first byte.
    pub start: u32,
    /// The number of bytes.
    pub length: u32,
}

impl Extent {
    /// The extent of `range`, if that is not empty and lies within `room_bytes`.
    pub fn within(range: Range<usize>, room_bytes: usize) -> Option<Self> {
        let (start, length) = (range.start.try_into().ok()?, range.len().try_into().ok()?);
        (length > 0 && range.end <= room_bytes).then_some(Self { start, length })
    }

    /// The offsets.
    pub fn range(self) -> Range<usize> {
        self.start as usize..(self.start as usize).saturating_add(self.length as usize)
    }

    /// Whether it is not empty and lies within `room_bytes`.
    pub fn fits(self, room_bytes: usize) -> bool {
        self.length > 0 && self.range().end <= room_bytes
    }

    /// Whether a region can lie there.
    pub fn is_region(self) -> bool {
        self.fits(ARENA_BYTES)
            && (self.start as usize).is_multiple_of(GRANULE_BYTES)
            && self.length as usize <= MAX_REGION_BYTES
    }

    pub(super) fn to_word(self) -> u64 {
        u64::from(self.start) | u64::from(self.length) << 32
    }

    pub(super) fn from_word(word: u64) -> Self {
        Self { start: word as u32, length: (word >> 32) as u32 }
    }
}

/// The name by which a peer uses an offer. It is Linux's `rds_rdma_cookie_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cookie(u64);

impl Cookie {
    /// The cookie for an R_Key and the address of the offer's first byte.
    pub fn new(key: u32, address: u32) -> Self {
        Self(u64::from(key) | u64::from(address) << 32)
    }

    /// The R_Key.
    pub fn key(self) -> u32 {
        self.0 as u32
    }

    /// The address by which a transfer names the offer's first byte.
    pub fn address(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// The cookie as a number, to be put in a payload.
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// The inverse of [`Cookie::to_bits`].
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

/// What peers may do to an offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Read from it.
    Read = 1,
    /// Write to it.
    Write = 2,
    /// Both.
    ReadWrite = 3,
}

impl Access {
    /// Whether a peer may make a transfer of this kind.
    pub fn allows(self, direction: Direction) -> bool {
        self as u8 & direction as u8 != 0
    }

    pub(super) fn from_code(code: u8) -> Option<Self> {
        [Self::Read, Self::Write, Self::ReadWrite].into_iter().find(|&access| access as u8 == code)
    }
}

/// Which way a transfer moves bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the peer's offer.
    Read = 1,
    /// To the peer's offer.
    Write = 2,
}

/// What is offered, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// The region.
    pub region: Extent,
    /// The part of it that peers reach.
    pub part: Extent,
    /// What they may do.
    pub access: Access,
    /// Whether the message that follows a transfer ends the offer.
    pub once: bool,
    /// Whether peers may make an [`Atomic`] on its aligned words.
    pub atomics: bool,
}

/// How long an HCA keeps an offer that a kernel's message has ended. Unless its sender asked for a
/// fence, that message may overtake the READ that it follows, which would then fail, and the link with
/// it. This is enough for 12 MiB at 10 Gb/s.
pub const UNFENCED_READ_TIME: Duration = Duration::from_millis(10);

/// A change to one word of an offer. The daemon that has the offer makes every one with its CPU,
/// since an HCA's atomics are not atomic against those.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Atomic {
    /// Adds this, wrapping round.
    FetchAdd(u64),
    /// Stores `new` if the word is `expected`.
    CompareSwap { expected: u64, new: u64 },
}

impl Atomic {
    /// The size of the word.
    pub const WORD_BYTES: u32 = 8;

    /// Makes the change, and returns what the word was before.
    pub fn apply(self, word: &AtomicU64) -> u64 {
        match self {
            Self::FetchAdd(addend) => word.fetch_add(addend, SeqCst),
            Self::CompareSwap { expected, new } => {
                word.compare_exchange(expected, new, SeqCst, SeqCst).unwrap_or_else(|found| found)
            }
        }
    }

    /// Its one or two operands.
    pub fn operands(self) -> impl Iterator<Item = u64> {
        let (first, second) = match self {
            Self::FetchAdd(addend) => (addend, None),
            Self::CompareSwap { expected, new } => (expected, Some(new)),
        };
        std::iter::once(first).chain(second)
    }

    /// The inverse of [`Atomic::operands`].
    pub fn from_operands(mut operands: impl Iterator<Item = u64>) -> Option<Self> {
        match [operands.next(), operands.next(), operands.next()] {
            [Some(addend), None, _] => Some(Self::FetchAdd(addend)),
            [Some(expected), Some(new), None] => Some(Self::CompareSwap { expected, new }),
            _ => None,
        }
    }
}

/// A READ or WRITE that goes ahead of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// Which it is.
    pub direction: Direction,
    /// The local region.
    pub region: Extent,
    /// The part of it that is read or written.
    pub part: Extent,
    /// The peer's R_Key.
    pub key: u32,
    /// The address of the first byte there.
    pub address: u64,
    /// Whether the message is left out if it has no payload and no offer.
    pub silent: bool,
    /// If set, it is a READ of one word that also changes the word.
    pub atomic: Option<Atomic>,
}

impl Transfer {
    fn operands(&self) -> impl Iterator<Item = u64> {
        self.atomic.into_iter().flat_map(Atomic::operands)
    }
}

/// What travels with a message in the send ring. It takes no word if it is empty, one word for an
/// offer alone, two with a ticket, six with a transfer, and one more for each operand of an atomic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outgoing {
    /// An offer for the receiver.
    pub offer: Option<Cookie>,
    /// A transfer, and where its end is to be reported.
    pub transfer: Option<(Transfer, Ticket)>,
    /// Without a transfer: where the message's own fate is to be reported.
    pub receipt: Option<Ticket>,
}

const TRANSFER_WORDS: usize = 6;
const WRITES: u64 = 1 << 32;
const SILENT: u64 = 1 << 33;

fn cookie_in(word: u64) -> Option<Cookie> {
    (word != 0).then_some(Cookie(word))
}

impl Outgoing {
    /// The length of an attachment that has these.
    pub fn words(has_offer: bool, has_ticket: bool, transfer: Option<&Transfer>) -> u8 {
        match transfer {
            Some(transfer) => (TRANSFER_WORDS + transfer.operands().count()) as u8,
            None if has_ticket => 2,
            None => has_offer.into(),
        }
    }

    /// Fills an attachment of [`Outgoing::words`].
    pub fn store(&self, attachment: &[AtomicU64]) {
        let mut words = [0; TRANSFER_WORDS + 2];
        words[0] = self.offer.map_or(0, Cookie::to_bits);
        words[1] = self.receipt.map_or(0, Ticket::to_word);
        if let Some((transfer, ticket)) = self.transfer {
            let Transfer { direction, region, part, key, address, silent, .. } = transfer;
            let fields = u64::from(key)
                | if direction == Direction::Write { WRITES } else { 0 }
                | if silent { SILENT } else { 0 };
            let rest = [ticket.to_word(), region.to_word(), part.to_word(), fields, address];
            let values = rest.into_iter().chain(transfer.operands());
            words[1..].iter_mut().zip(values).for_each(|(word, value)| *word = value);
        }
        attachment.iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
    }

    /// Reads and checks an attachment. Each word is loaded once.
    pub fn load(attachment: &[AtomicU64]) -> Result<Self, RingError> {
        let unsound = RingError::Attachment(attachment.len() as u8);
        let word = |index: usize| attachment.get(index).map_or(0, |word| word.load(Relaxed));
        let [offer, ticket, region, part, fields, address] = std::array::from_fn(word);
        let plain = Self { offer: cookie_in(offer), ..Self::default() };
        let atomic = match attachment.len() {
            0 | 1 => return Ok(plain),
            2 => {
                return Ok(Self {
                    receipt: Some(Ticket::from_word(ticket).ok_or(unsound)?),
                    ..plain
                });
            }
            TRANSFER_WORDS => None,
            length => {
                Some(Atomic::from_operands((TRANSFER_WORDS..length).map(word)).ok_or(unsound)?)
            }
        };
        let (region, part) = (Extent::from_word(region), Extent::from_word(part));
        let is_sound = region.is_region()
            && part.fits(region.length as usize)
            && part.length as usize <= MAX_TRANSFER_BYTES
            && (atomic.is_none() || part.length == Atomic::WORD_BYTES && fields & WRITES == 0);
        let ticket = Ticket::from_word(ticket).filter(|_| is_sound).ok_or(unsound)?;
        let direction = if fields & WRITES == 0 { Direction::Read } else { Direction::Write };
        let (key, silent) = (fields as u32, fields & SILENT != 0);
        let transfer = Transfer { direction, region, part, key, address, silent, atomic };
        Ok(Self { transfer: Some((transfer, ticket)), ..plain })
    }
}

/// What travels with a message in the receive ring. It takes no word if it is empty, and otherwise
/// two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Incoming {
    /// The sender's offer.
    pub offer: Option<Cookie>,
    /// The serial number of this socket's use-once offer that the message has ended, or 0.
    pub used_serial: u64,
}

impl Incoming {
    /// The attachment.
    pub fn encode(self) -> [u64; 2] {
        [self.offer.map_or(0, Cookie::to_bits), self.used_serial]
    }

    /// Reads an attachment.
    #[inline]
    pub fn load(attachment: &[AtomicU64]) -> Self {
        let Some([offer, used_serial]) = attachment.first_chunk() else { return Self::default() };
        Self { offer: cookie_in(offer.load(Relaxed)), used_serial: used_serial.load(Relaxed) }
    }
}

/// Which granules of the arena are taken. Only clients use it, and they need no lock.
#[derive(Debug)]
#[repr(C)]
pub struct Granules([AtomicU64; GRANULES / 64]);

impl Default for Granules {
    fn default() -> Self {
        Self(std::array::from_fn(|_| AtomicU64::new(0)))
    }
}

impl Granules {
    /// Finds room for a region of `length` bytes, at most [`MAX_REGION_BYTES`].
    pub fn take(&self, length: u32) -> Option<Extent> {
        let count = (length as usize).div_ceil(GRANULE_BYTES);
        let mut first = 0;
        while first + count <= GRANULES {
            let Some(taken) = (first..first + count).find(|&index| !self.claim(index)) else {
                return Some(Extent { start: (first * GRANULE_BYTES) as u32, length });
            };
            (first..taken).for_each(|index| self.free(index));
            first = taken + 1;
        }
        None
    }

    /// Frees what [`Granules::take`] gave.
    pub fn give_back(&self, region: Extent) {
        let Range { start, end } = region.range();
        (start / GRANULE_BYTES..end.div_ceil(GRANULE_BYTES)).for_each(|index| self.free(index));
    }

    fn claim(&self, index: usize) -> bool {
        let (word, bit) = (&self.0[index / 64], 1 << (index % 64));
        word.load(Relaxed) & bit == 0 && word.fetch_or(bit, AcqRel) & bit == 0
    }

    fn free(&self, index: usize) {
        self.0[index / 64].fetch_and(!(1 << (index % 64)), AcqRel);
    }
}

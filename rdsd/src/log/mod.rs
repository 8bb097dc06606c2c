//! A queue of records in a chain of pool blocks. Send logs and overflow logs are made of it.
//!
//! A record is a word of lengths, a few head words, and the payload. Positions count bytes from
//! the log's beginning. A payload that does not fit its block is cut at a multiple of the RDMA
//! fragment size and goes on in the next, so that no fragment straddles two blocks.
//!
//! Changes take effect in the state only when the owner commits [`Log::root`].

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use rds_proto::MAX_MESSAGE_BYTES;
use rds_proto::memory::{Span, View};
use rds_proto::wire::FRAGMENT_BYTES;

use crate::pool::{Account, BLOCK_BYTES, Block, Exhausted, Pool, Purpose};
use crate::state::{State, Unusable, Word, crash};

/// The most head words of a record.
pub const MAX_HEAD_WORDS: usize = 16;
/// The most blocks that one record adds.
pub const MAX_RECORD_BLOCKS: usize = MAX_MESSAGE_BYTES / BLOCK_BYTES + 1;

const BLOCK: u64 = BLOCK_BYTES as u64;
const DEAD: u64 = 1 << 63;
const NEXT_BLOCK_MASK: u64 = (1 << 24) - 1;

/// Where logs get their blocks and record their chains.
#[derive(Clone, Debug)]
pub struct Storage {
    /// The blocks.
    pub pool: Arc<Pool>,
    /// Their links.
    pub state: State,
}

/// A record's place and shape.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    /// Where it starts.
    pub position: u64,
    /// Where the next one starts.
    pub next: u64,
    /// Payload bytes.
    pub length: usize,
    /// Whether it was cancelled.
    pub dead: bool,
    head_words: usize,
    /// The payload bytes that share a block with the head.
    first_piece_bytes: usize,
}

impl Record {
    #[inline]
    fn shape(position: u64, head_words: usize, length: usize, dead: bool) -> Self {
        let payload_offset = (position % BLOCK) as usize + 8 * (1 + head_words);
        let room = BLOCK_BYTES - payload_offset;
        let (first_piece_bytes, end_offset) = if length <= room {
            (length, payload_offset + length)
        } else {
            let first = room - room % FRAGMENT_BYTES;
            (first, BLOCK_BYTES + length - first)
        };
        let end = position - position % BLOCK + end_offset.next_multiple_of(8) as u64;
        let longest_head_fits = BLOCK - end % BLOCK >= 8 * (1 + MAX_HEAD_WORDS) as u64;
        let next = if longest_head_fits { end } else { end.next_multiple_of(BLOCK) };
        Self { position, next, length, dead, head_words, first_piece_bytes }
    }
}

/// See the module's description.
#[derive(Debug, Default)]
pub struct Log {
    blocks: VecDeque<Block>,
    /// The position of the first block.
    base: u64,
    head: u64,
    tail: u64,
}

impl Log {
    /// Recovery: follows a stored root and checks every record.
    pub fn recover(storage: &Storage, [head, tail, first]: [u64; 3]) -> Result<Self, Unusable> {
        let damaged = || Unusable::Damaged("a log is broken");
        if head > tail || tail >= 1 << 62 {
            return Err(damaged());
        }
        if head == tail {
            return Ok(Self::default());
        }
        let mut log = Self { blocks: VecDeque::new(), base: head - head % BLOCK, head, tail };
        let mut index = first as u32;
        while log.capacity() < tail {
            let link = storage.state.load(Word::block_link(index).ok_or_else(damaged)?);
            let purposes = [Purpose::Send, Purpose::Overflow, Purpose::Control];
            let purpose = *purposes.get((link >> 24) as u8 as usize).ok_or_else(damaged)?;
            let account = Account { purpose, uid: (link >> 32) as u32 };
            log.blocks.push_back(storage.pool.claim(index, account).ok_or_else(damaged)?);
            index = (link & NEXT_BLOCK_MASK) as u32;
        }
        let mut position = head;
        while position < tail {
            let room = BLOCK - position % BLOCK;
            if !position.is_multiple_of(8) || room < 8 * (1 + MAX_HEAD_WORDS) as u64 {
                return Err(damaged());
            }
            let lengths = log.lengths_word(position).load(Relaxed);
            if lengths as u32 as usize > MAX_MESSAGE_BYTES
                || (lengths >> 32) as u8 as usize > MAX_HEAD_WORDS
            {
                return Err(damaged());
            }
            position = log.get(position).ok_or_else(damaged)?.next;
        }
        if position == tail { Ok(log) } else { Err(damaged()) }
    }

    /// What the owner stores: the head, the tail and the head's block.
    #[inline]
    pub fn root(&self) -> [u64; 3] {
        if self.is_empty() {
            return [0; 3];
        }
        [self.head, self.tail, self.block_at(self.head).index().into()]
    }

    /// The position of the oldest record.
    #[inline]
    pub fn head(&self) -> u64 {
        self.head
    }

    /// The position of the next record to be appended.
    #[inline]
    pub fn tail(&self) -> u64 {
        self.tail
    }

    /// Whether there is no record.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    #[inline]
    fn capacity(&self) -> u64 {
        self.base + self.blocks.len() as u64 * BLOCK
    }

    #[inline]
    fn block_at(&self, position: u64) -> &Block {
        &self.blocks[((position - self.base) / BLOCK) as usize]
    }

    #[inline(always)]
    fn words_at(&self, position: u64, count: usize) -> &[AtomicU64] {
        self.block_at(position).bytes().words((position % BLOCK) as usize, count)
    }

    #[inline(always)]
    fn lengths_word(&self, position: u64) -> &AtomicU64 {
        &self.words_at(position, 1)[0]
    }

    /// The record at `position`, or `None` at the tail.
    #[inline(always)]
    pub fn get(&self, position: u64) -> Option<Record> {
        if position >= self.tail {
            return None;
        }
        let lengths = self.lengths_word(position).load(Relaxed);
        let (length, head_words) = (lengths as u32 as usize, (lengths >> 32) as u8 as usize);
        Some(Record::shape(position, head_words, length, lengths & DEAD != 0))
    }

    /// The records from the oldest on.
    pub fn records(&self) -> impl Iterator<Item = Record> {
        std::iter::successors(self.get(self.head), |record| self.get(record.next))
    }

    /// A record's head words.
    #[inline(always)]
    pub fn head_words(&self, record: &Record) -> &[AtomicU64] {
        self.words_at(record.position + 8, record.head_words)
    }

    /// A record's payload, as ranges of blocks. One of at most a fragment's size has one piece.
    #[inline]
    pub fn pieces(&self, record: &Record) -> impl Iterator<Item = (&Block, Range<usize>)> {
        let (mut position, mut remaining) = (record.position, record.length);
        let mut offset = (position % BLOCK) as usize + 8 * (1 + record.head_words);
        let mut bytes = record.first_piece_bytes;
        std::iter::from_fn(move || {
            if remaining == 0 {
                return None;
            }
            if bytes == 0 {
                (position, offset, bytes) = (position + BLOCK, 0, remaining.min(BLOCK_BYTES));
            }
            remaining -= bytes;
            Some((self.block_at(position), offset..offset + std::mem::take(&mut bytes)))
        })
    }

    /// A record's payload, each piece with its offset in the payload.
    #[inline]
    pub fn payload(&self, record: &Record) -> impl Iterator<Item = (usize, Span<'_>)> {
        self.pieces(record).scan(0, |offset, (block, range)| {
            *offset += range.len();
            Some((*offset - range.len(), block.bytes().slice(range.start, range.len())))
        })
    }

    /// Adds a record, if `account` can pay for any blocks that it needs.
    #[inline(always)]
    pub fn append(
        &mut self,
        storage: &Storage,
        account: Account,
        head: &[u64],
        payload: View<'_>,
    ) -> Result<(), Exhausted> {
        let record = Record::shape(self.tail, head.len(), payload.len(), false);
        if record.next > self.capacity() {
            storage
                .pool
                .check(account, (record.next - self.capacity()).div_ceil(BLOCK) as usize)?;
            self.grow(storage, account, record.next)?;
        }
        self.write_head(&record, head.iter().copied());
        for (offset, piece) in self.payload(&record) {
            piece.copy_from(payload.slice(offset, piece.len()));
        }
        Ok(())
    }

    /// Adds a copy of another log's record. Whoever paid for that pays for this, budget or not,
    /// since the other log is about to be freed.
    pub fn append_copy(
        &mut self,
        storage: &Storage,
        source: &Self,
        original: &Record,
    ) -> Result<(), Exhausted> {
        let record = Record::shape(self.tail, original.head_words, original.length, false);
        let payer = source.block_at(original.position).payer();
        self.grow(storage, payer, record.next)?;
        self.write_head(&record, source.head_words(original).iter().map(|word| word.load(Relaxed)));
        for (to_offset, to) in self.payload(&record) {
            for (from_offset, from) in source.payload(original) {
                let start = to_offset.max(from_offset);
                let end = (to_offset + to.len()).min(from_offset + from.len());
                if start < end {
                    let part = from.slice(start - from_offset, end - start);
                    to.slice(start - to_offset, end - start).copy_from(part);
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn write_head(&mut self, record: &Record, head: impl Iterator<Item = u64>) {
        debug_assert!(record.head_words <= MAX_HEAD_WORDS);
        let words = self.words_at(record.position, 1 + record.head_words);
        words[0].store(record.length as u64 | (record.head_words as u64) << 32, Relaxed);
        words[1..].iter().zip(head).for_each(|(word, value)| word.store(value, Relaxed));
        self.tail = record.next;
    }

    fn grow(&mut self, storage: &Storage, account: Account, end: u64) -> Result<(), Exhausted> {
        let link_of = |block: &Block| Word::block_link(block.index()).expect("a pool's block");
        let state = &storage.state;
        while self.capacity() < end {
            let block = storage.pool.allocate(account)?;
            // These links lie beyond the committed tail, so they need no redo record.
            let payer = (account.purpose as u64) << 24 | u64::from(account.uid) << 32;
            state.store(link_of(&block), payer);
            if let Some(last) = self.blocks.back().map(link_of) {
                state.store(last, state.load(last) & !NEXT_BLOCK_MASK | u64::from(block.index()));
            }
            self.blocks.push_back(block);
        }
        Ok(())
    }

    /// Marks a record dead. That one store is its own commit.
    pub fn kill(&self, record: &Record) {
        self.lengths_word(record.position).fetch_or(DEAD, Release);
        crash::step();
    }

    /// Removes the records before `position`. Their blocks are kept until [`Log::release`].
    #[inline]
    pub fn advance_head(&mut self, position: u64) {
        self.head = position;
    }

    /// Frees the blocks that hold no record. Call it only once the root is committed.
    #[inline]
    pub fn release(&mut self) {
        if self.is_empty() {
            let start = self.tail.next_multiple_of(BLOCK);
            self.blocks.clear();
            (self.base, self.head, self.tail) = (start, start, start);
        }
        while self.base + BLOCK <= self.head {
            self.blocks.pop_front();
            self.base += BLOCK;
        }
    }
}

#[cfg(test)]
mod tests;

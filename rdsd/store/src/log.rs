//! A queue of messages in a chain of blocks. Send logs and overflow logs are made of it.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use rds_proto::MAX_MESSAGE_BYTES;
use rds_proto::memory::{Span, View};

use crate::layout::{
    Account, BLOCK_BYTES, BlockLink, Encoding, LogRoot, MAX_METADATA_WORDS, Metadata, RecordPrefix,
};
use crate::{Block, BlockIndex, Damage, Exhausted, Pool, State, crash};

/// The most blocks that one record adds to a log.
pub const MAX_RECORD_BLOCKS: usize = MAX_MESSAGE_BYTES / BLOCK_BYTES + 1;

const BLOCK: u64 = BLOCK_BYTES as u64;

/// A state, with the pool of its blocks. Clones refer to the same ones.
#[derive(Clone, Debug)]
pub struct Storage {
    /// The tables.
    pub state: State,
    /// The blocks.
    pub pool: Arc<Pool>,
}

impl Storage {
    /// Takes all of `state`'s blocks for free, until logs are recovered from it. The first
    /// `registered_bytes` of them are for HCAs to register.
    pub fn new(state: State, registered_bytes: usize) -> Self {
        Self { pool: Pool::new(state.memory(), registered_bytes), state }
    }
}

/// Where a message lies in a log.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    /// Where it starts.
    pub position: u64,
    /// Where the next one starts.
    pub next: u64,
    /// The length of its payload.
    pub length: usize,
    /// Whether it has been cancelled.
    pub dead: bool,
    metadata_words: usize,
    /// How much of the payload lies in the record's first block.
    first_piece_bytes: usize,
}

impl Record {
    #[inline(always)]
    fn new(position: u64, prefix: RecordPrefix) -> Self {
        let (first_piece_bytes, next) = prefix.extent(position);
        let RecordPrefix { payload_bytes: length, metadata_words, dead } = prefix;
        Self { position, next, length, dead, metadata_words, first_piece_bytes }
    }

    #[inline(always)]
    fn prefix(&self) -> RecordPrefix {
        let Self { length: payload_bytes, metadata_words, dead, .. } = *self;
        RecordPrefix { payload_bytes, metadata_words, dead }
    }
}

/// A queue of payloads, each with an `M`.
///
/// A change takes effect in the state only when the log's owner commits its [`Log::root`].
#[derive(Debug)]
pub struct Log<M> {
    blocks: VecDeque<Block>,
    /// The position at which the first block starts.
    base: u64,
    head: u64,
    tail: u64,
    metadata: PhantomData<fn() -> M>,
}

impl<M> Default for Log<M> {
    fn default() -> Self {
        Self { blocks: VecDeque::new(), base: 0, head: 0, tail: 0, metadata: PhantomData }
    }
}

impl<M: Metadata> Log<M> {
    /// Recovery: follows a stored root, claims its blocks and checks every record.
    pub fn recover(storage: &Storage, root: LogRoot) -> Result<Self, Damage> {
        Self::follow(storage, root).filter(Self::is_sound).ok_or(Damage::Log)
    }

    fn follow(storage: &Storage, LogRoot { head, tail, first_block }: LogRoot) -> Option<Self> {
        if head > tail || tail >= 1 << 62 {
            return None;
        }
        if head == tail {
            return Some(Self::default());
        }
        let mut log = Self { base: head - head % BLOCK, head, tail, ..Self::default() };
        let mut index = first_block;
        while log.capacity() < tail {
            let link = storage.state.block_link(index)?.load();
            log.blocks.push_back(storage.pool.claim(index, link.payer?)?);
            index = link.next;
        }
        Some(log)
    }

    fn is_sound(&self) -> bool {
        let next_after = |position| {
            let prefix = RecordPrefix::may_start_at(position).then(|| self.prefix_at(position))?;
            let is_possible = prefix.payload_bytes <= MAX_MESSAGE_BYTES
                && prefix.metadata_words <= MAX_METADATA_WORDS;
            let record = is_possible.then(|| Record::new(position, prefix))?;
            M::from_words(self.metadata_words(&record), record.length).map(|_| record.next)
        };
        let mut position = Some(self.head);
        while let Some(start) = position.filter(|&start| start < self.tail) {
            position = next_after(start);
        }
        position == Some(self.tail)
    }

    /// What the owner stores.
    #[inline]
    pub fn root(&self) -> LogRoot {
        if self.is_empty() {
            return LogRoot::default();
        }
        LogRoot { head: self.head, tail: self.tail, first_block: self.block_at(self.head).index() }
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
    fn prefix_at(&self, position: u64) -> RecordPrefix {
        RecordPrefix::from_words([self.words_at(position, 1)[0].load(Relaxed)])
    }

    #[inline(always)]
    fn metadata_words(&self, record: &Record) -> &[AtomicU64] {
        self.words_at(record.position + 8, record.metadata_words)
    }

    /// The record at `position`, or `None` at the tail.
    #[inline(always)]
    pub fn get(&self, position: u64) -> Option<Record> {
        if position >= self.tail {
            return None;
        }
        Some(Record::new(position, self.prefix_at(position)))
    }

    /// The records from `position` on.
    #[inline]
    pub fn records_from(&self, position: u64) -> impl Iterator<Item = Record> {
        std::iter::successors(self.get(position), |record| self.get(record.next))
    }

    /// All records, oldest first.
    #[inline]
    pub fn records(&self) -> impl Iterator<Item = Record> {
        self.records_from(self.head)
    }

    /// What was logged with a record's payload.
    #[inline(always)]
    pub fn metadata(&self, record: &Record) -> M {
        M::from_words(self.metadata_words(record), record.length).expect("recovery checked it")
    }

    /// A record's payload, as ranges of blocks. A payload no longer than a fragment has one.
    #[inline]
    pub fn pieces(&self, record: &Record) -> impl Iterator<Item = (&Block, Range<usize>)> {
        let (mut position, mut remaining) = (record.position, record.length);
        let mut offset = (position % BLOCK) as usize + 8 * (1 + record.metadata_words);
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

    /// A record's payload in pieces, each with its offset in the payload.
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
        metadata: &M,
        payload: View<'_>,
    ) -> Result<(), Exhausted> {
        let (words, metadata_words) = metadata.to_words();
        let prefix = RecordPrefix { payload_bytes: payload.len(), metadata_words, dead: false };
        let record = Record::new(self.tail, prefix);
        if record.next > self.capacity() {
            let blocks = (record.next - self.capacity()).div_ceil(BLOCK);
            storage.pool.check(account, blocks as usize)?;
            self.grow(storage, account, record.next)?;
        }
        self.begin_record(&record, words.as_ref().iter().copied());
        for (offset, piece) in self.payload(&record) {
            piece.copy_from(payload.slice(offset, piece.len()));
        }
        Ok(())
    }

    /// Adds a copy of a record of `source`. Whoever paid for the original pays for the copy, even
    /// beyond their budget, since `source` is about to be freed.
    pub fn append_copy(
        &mut self,
        storage: &Storage,
        source: &Self,
        original: &Record,
    ) -> Result<(), Exhausted> {
        let record = Record::new(self.tail, original.prefix());
        self.grow(storage, source.block_at(original.position).payer(), record.next)?;
        let words = source.metadata_words(original).iter().map(|word| word.load(Relaxed));
        self.begin_record(&record, words);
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

    /// Writes all of a record but its payload.
    #[inline(always)]
    fn begin_record(&mut self, record: &Record, metadata: impl Iterator<Item = u64>) {
        debug_assert!(record.metadata_words <= MAX_METADATA_WORDS);
        let words = self.words_at(record.position, 1 + record.metadata_words);
        words[0].store(record.prefix().to_words()[0], Relaxed);
        words[1..].iter().zip(metadata).for_each(|(word, value)| word.store(value, Relaxed));
        self.tail = record.next;
    }

    fn grow(&mut self, storage: &Storage, account: Account, end: u64) -> Result<(), Exhausted> {
        let link_of = |block: &Block| storage.state.block_link(block.index()).expect("in the pool");
        while self.capacity() < end {
            let block = storage.pool.allocate(account)?;
            // Recovery follows no link beyond the committed tail, so these need no journal.
            link_of(&block).store(BlockLink { next: BlockIndex::default(), payer: Some(account) });
            if let Some(last) = self.blocks.back().map(link_of) {
                last.store(BlockLink { next: block.index(), ..last.load() });
            }
            self.blocks.push_back(block);
        }
        Ok(())
    }

    /// Marks a record dead. That is a single store, so it takes effect at once.
    pub fn kill(&self, record: &Record) {
        let [word] = RecordPrefix { dead: true, ..record.prefix() }.to_words();
        self.words_at(record.position, 1)[0].store(word, Release);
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

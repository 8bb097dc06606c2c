//! The pool of blocks that send logs and overflow logs are made of.
//!
//! The blocks lie in the state and so outlive the process. Which of them are free is not stored:
//! recovery claims those that the logs reach, and the rest are free.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use parking_lot::Mutex;
use rds_proto::memory::Span;

use crate::layout::{Account, BLOCK_BYTES, BLOCKS_OFFSET, MAX_BLOCKS, Purpose};
use crate::{BlockIndex, Memory};

/// The limits of one [`Purpose`].
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// For all accounts together.
    pub total_bytes: u64,
    /// For each account.
    pub account_bytes: u64,
}

/// Which limit refused a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exhausted {
    /// [`Budget::account_bytes`].
    Account,
    /// [`Budget::total_bytes`], or the pool itself.
    Total,
}

#[derive(Debug, Default)]
struct Ledger {
    /// Free blocks of the part that HCAs register. They are used first, and keep their pages.
    registered: Vec<BlockIndex>,
    /// Other free blocks that still have their pages.
    warm: Vec<BlockIndex>,
    /// The shortest that `warm` has been since the last trim. That many were never needed.
    warm_low_water: usize,
    /// Free blocks without pages.
    cold: Vec<BlockIndex>,
    /// The payer of each block that has ever been used, or none if it is free.
    payers: Vec<Option<Account>>,
    blocks_by_account: BTreeMap<Account, u64>,
    blocks_by_purpose: [u64; 3],
    budgets: [Option<Budget>; 3],
}

impl Ledger {
    fn charge(&mut self, index: BlockIndex, account: Account) {
        self.payers[index.0 as usize] = Some(account);
        *self.blocks_by_account.entry(account).or_default() += 1;
        self.blocks_by_purpose[account.purpose() as usize] += 1;
    }

    fn check(&self, account: Account, more_blocks: u64) -> Result<(), Exhausted> {
        let purpose = account.purpose() as usize;
        let Some(budget) = self.budgets[purpose] else { return Ok(()) };
        // Whoever holds nothing may take one message, so that no limit is too low to make progress.
        let over = |held: u64, limit| held > 0 && (held + more_blocks) * BLOCK_BYTES as u64 > limit;
        if over(self.blocks_by_account.get(&account).copied().unwrap_or(0), budget.account_bytes) {
            Err(Exhausted::Account)
        } else if over(self.blocks_by_purpose[purpose], budget.total_bytes) {
            Err(Exhausted::Total)
        } else {
            Ok(())
        }
    }
}

/// Hands out blocks, and keeps account of who has them.
#[derive(Debug)]
pub struct Pool {
    state: Memory,
    registered_blocks: u32,
    references: Box<[AtomicU32]>,
    ledger: Mutex<Ledger>,
}

#[inline(always)]
fn offset_of(block: usize) -> usize {
    BLOCKS_OFFSET + block * BLOCK_BYTES
}

impl Pool {
    /// All blocks start free. The first `registered_bytes` keep their pages, for HCAs to register.
    pub(crate) fn new(state: &Memory, registered_bytes: usize) -> Arc<Self> {
        let blocks = ((state.bytes().len() - BLOCKS_OFFSET) / BLOCK_BYTES).min(MAX_BLOCKS);
        Arc::new(Self {
            state: state.clone(),
            registered_blocks: (registered_bytes / BLOCK_BYTES).min(blocks) as u32,
            references: (0..blocks).map(|_| AtomicU32::new(0)).collect(),
            ledger: Mutex::default(),
        })
    }

    /// The part of the pool that HCAs may register. Its pages are never replaced.
    pub fn registrable(&self) -> Span<'_> {
        self.state.bytes().slice(BLOCKS_OFFSET, self.registered_blocks as usize * BLOCK_BYTES)
    }

    /// Limits a purpose from now on.
    pub fn set_budget(&self, purpose: Purpose, budget: Budget) {
        self.ledger.lock().budgets[purpose as usize] = Some(budget);
    }

    /// The bytes held for a purpose.
    pub fn used_bytes(&self, purpose: Purpose) -> u64 {
        self.ledger.lock().blocks_by_purpose[purpose as usize] * BLOCK_BYTES as u64
    }

    /// The blocks that a log or a link holds.
    pub fn blocks_in_use(&self) -> Vec<BlockIndex> {
        let ledger = self.ledger.lock();
        let payers = (0..).map(BlockIndex).zip(&ledger.payers);
        payers.filter_map(|(index, payer)| payer.map(|_| index)).collect()
    }

    /// Whether `account` could take `blocks` more.
    pub fn check(&self, account: Account, blocks: usize) -> Result<(), Exhausted> {
        self.ledger.lock().check(account, blocks as u64)
    }

    /// Takes a block, whatever the budgets say. [`Pool::check`] is for asking them first.
    pub(crate) fn allocate(self: &Arc<Self>, account: Account) -> Result<Block, Exhausted> {
        let mut ledger = self.ledger.lock();
        let reused =
            ledger.registered.pop().or_else(|| ledger.warm.pop()).or_else(|| ledger.cold.pop());
        ledger.warm_low_water = ledger.warm_low_water.min(ledger.warm.len());
        let index = match reused {
            Some(index) => index,
            None if ledger.payers.len() == self.references.len() => return Err(Exhausted::Total),
            None => {
                ledger.payers.push(None);
                BlockIndex(ledger.payers.len() as u32 - 1)
            }
        };
        ledger.charge(index, account);
        Ok(self.hand_out(index))
    }

    /// Recovery: takes the block that a log names, unless it does not exist or is taken already.
    pub(crate) fn claim(self: &Arc<Self>, index: BlockIndex, account: Account) -> Option<Block> {
        self.references.get(index.0 as usize).filter(|count| count.load(Relaxed) == 0)?;
        let mut ledger = self.ledger.lock();
        let known = ledger.payers.len().max(index.0 as usize + 1);
        ledger.payers.resize(known, None);
        ledger.charge(index, account);
        Some(self.hand_out(index))
    }

    /// Recovery, once every log has been opened: frees the blocks that none of them claimed.
    pub fn finish_recovery(&self) {
        let ledger = &mut *self.ledger.lock();
        let free = (0..ledger.payers.len() as u32).filter(|&i| ledger.payers[i as usize].is_none());
        (ledger.registered, ledger.warm) =
            free.rev().map(BlockIndex).partition(|index| index.0 < self.registered_blocks);
        let unused_from = ledger.payers.len().max(self.registered_blocks as usize);
        self.state.discard(offset_of(unused_from)..offset_of(self.references.len()));
    }

    /// Gives back the pages of blocks that have lain free since the last call.
    pub fn trim(&self) {
        let idle: Vec<BlockIndex> = {
            let mut ledger = self.ledger.lock();
            let count = ledger.warm_low_water;
            ledger.warm_low_water = ledger.warm.len() - count;
            ledger.blocks_by_account.retain(|_, blocks| *blocks > 0);
            ledger.warm.drain(..count).collect()
        };
        for index in idle.iter().map(|index| index.0 as usize) {
            self.state.discard(offset_of(index)..offset_of(index + 1));
        }
        self.ledger.lock().cold.extend(idle);
    }

    fn hand_out(self: &Arc<Self>, index: BlockIndex) -> Block {
        self.references[index.0 as usize].store(1, Relaxed);
        Block { pool: Arc::clone(self), index }
    }

    fn free(&self, index: BlockIndex) {
        let ledger = &mut *self.ledger.lock();
        if let Some(account) = ledger.payers[index.0 as usize].take() {
            ledger.blocks_by_account.entry(account).and_modify(|blocks| *blocks -= 1);
            ledger.blocks_by_purpose[account.purpose() as usize] -= 1;
        }
        let is_registered = index.0 < self.registered_blocks;
        if is_registered { &mut ledger.registered } else { &mut ledger.warm }.push(index);
    }
}

/// A counted reference to a block. The block is free once its log has let go of it, and so has
/// every link that was still sending from it.
pub struct Block {
    pool: Arc<Pool>,
    index: BlockIndex,
}

impl Block {
    /// The block's number in the pool.
    #[inline]
    pub fn index(&self) -> BlockIndex {
        self.index
    }

    /// The block's bytes.
    #[inline]
    pub fn bytes(&self) -> Span<'_> {
        self.pool.state.bytes().slice(offset_of(self.index.0 as usize), BLOCK_BYTES)
    }

    pub(crate) fn payer(&self) -> Account {
        self.pool.ledger.lock().payers[self.index.0 as usize].expect("a block in use has a payer")
    }

    /// Where the block starts within [`Pool::registrable`], if it lies there.
    #[inline]
    pub fn registrable_offset(&self) -> Option<usize> {
        (self.index.0 < self.pool.registered_blocks).then_some(self.index.0 as usize * BLOCK_BYTES)
    }
}

impl Clone for Block {
    #[inline]
    fn clone(&self) -> Self {
        self.pool.references[self.index.0 as usize].fetch_add(1, Relaxed);
        Self { pool: Arc::clone(&self.pool), index: self.index }
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        if self.pool.references[self.index.0 as usize].fetch_sub(1, AcqRel) == 1 {
            self.pool.free(self.index);
        }
    }
}

impl std::fmt::Debug for Block {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Block({})", self.index.0)
    }
}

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
use crate::{BlockIndex, MAX_RECORD_BYTES, Memory};

/// The limits of one [`Purpose`].
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// For all accounts together.
    pub total_bytes: u64,
    /// For each account.
    pub account_bytes: u64,
}

/// How much of a budget may be in use once a request has been granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allowance {
    /// All of it.
    Whole,
    /// For what may wait for ever. The rest is kept for queues that move.
    ThreeQuarters,
    /// For going on after a refusal, so that the next is some way off.
    Half,
    /// For a queue that moves: as much must stay free as the queue holds. So busy queues come to
    /// equal shares and leave one more unused. An empty queue may go beyond the budget for one
    /// message, until twice the budget is in use.
    Fair,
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
    /// Who pays how many bytes for each block that has ever been used, or none if it is free.
    charges: Vec<Option<(Account, u64)>>,
    bytes_by_account: BTreeMap<Account, u64>,
    bytes_by_purpose: [u64; 3],
    budgets: [Option<Budget>; 3],
    /// These replace [`Budget::account_bytes`].
    own_budgets: BTreeMap<Account, u64>,
}

impl Ledger {
    /// Replaces whatever is paid for a block.
    fn set_charge(&mut self, index: BlockIndex, charge: Option<(Account, u64)>) {
        let before = std::mem::replace(&mut self.charges[index.0 as usize], charge);
        if let Some((account, bytes)) = before {
            self.bytes_by_account.entry(account).and_modify(|held| *held -= bytes);
            self.bytes_by_purpose[account.purpose() as usize] -= bytes;
        }
        if let Some((account, bytes)) = charge {
            *self.bytes_by_account.entry(account).or_default() += bytes;
            self.bytes_by_purpose[account.purpose() as usize] += bytes;
        }
    }

    fn check(
        &self,
        (account, allowance): (Account, Allowance),
        queue_bytes: u64,
        more_bytes: u64,
    ) -> Result<(), Exhausted> {
        let purpose = account.purpose() as usize;
        let Some(budget) = self.budgets[purpose] else { return Ok(()) };
        let over = |held: u64, limit: u64| {
            let most = match allowance {
                Allowance::Whole => limit,
                Allowance::ThreeQuarters => limit / 4 * 3,
                Allowance::Half => limit / 2,
                Allowance::Fair if queue_bytes == 0 => {
                    limit.max(MAX_RECORD_BYTES).saturating_mul(2)
                }
                Allowance::Fair => limit.saturating_sub(queue_bytes.min(held)),
            };
            // Whoever holds nothing may take one message, so that no limit is too low for progress.
            held > 0 && held + more_bytes > most
        };
        let account_bytes = self.own_budgets.get(&account).copied().unwrap_or(budget.account_bytes);
        if over(self.bytes_by_account.get(&account).copied().unwrap_or(0), account_bytes) {
            Err(Exhausted::Account)
        } else if over(self.bytes_by_purpose[purpose], budget.total_bytes) {
            Err(Exhausted::Total)
        } else {
            Ok(())
        }
    }

    /// A free block that has its pages, but is not registered.
    fn take_warm(&mut self) -> Option<BlockIndex> {
        let reused = self.warm.pop();
        self.warm_low_water = self.warm_low_water.min(self.warm.len());
        reused
    }

    /// A free block without pages, if a pool of this many `blocks` has one.
    fn take_cold(&mut self, blocks: usize) -> Option<BlockIndex> {
        self.cold.pop().or_else(|| {
            let index = (self.charges.len() < blocks).then_some(self.charges.len() as u32)?;
            self.charges.push(None);
            Some(BlockIndex(index))
        })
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
        let registered_blocks = (registered_bytes / BLOCK_BYTES).min(blocks) as u32;
        let ledger = Ledger {
            registered: (0..registered_blocks).rev().map(BlockIndex).collect(),
            charges: vec![None; registered_blocks as usize],
            ..Ledger::default()
        };
        Arc::new(Self {
            state: state.clone(),
            registered_blocks,
            references: (0..blocks).map(|_| AtomicU32::new(0)).collect(),
            ledger: Mutex::new(ledger),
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

    /// Gives these accounts, and no others, a limit of their own.
    pub fn set_own_budgets(&self, bytes_by_account: BTreeMap<Account, u64>) {
        self.ledger.lock().own_budgets = bytes_by_account;
    }

    /// The bytes that an account holds.
    pub fn held_bytes(&self, account: Account) -> u64 {
        self.ledger.lock().bytes_by_account.get(&account).copied().unwrap_or(0)
    }

    /// The bytes held for a purpose.
    pub fn used_bytes(&self, purpose: Purpose) -> u64 {
        self.ledger.lock().bytes_by_purpose[purpose as usize]
    }

    /// The blocks that a log or a link holds.
    pub fn blocks_in_use(&self) -> Vec<BlockIndex> {
        let ledger = self.ledger.lock();
        let charges = (0..).map(BlockIndex).zip(&ledger.charges);
        charges.filter_map(|(index, charge)| charge.map(|_| index)).collect()
    }

    /// Whether `payer` could add `more_bytes` to a queue that holds `queue_bytes`.
    pub fn check(
        &self,
        payer: (Account, Allowance),
        queue_bytes: u64,
        more_bytes: u64,
    ) -> Result<(), Exhausted> {
        self.ledger.lock().check(payer, queue_bytes, more_bytes)
    }

    /// Takes a block and charges `bytes` for it, whatever the budgets say. [`Pool::check`] is for
    /// asking them first.
    ///
    /// What may wait for ever leaves the registered blocks to queues that move, and keeps no more
    /// pages than it pays for.
    pub(crate) fn allocate(
        self: &Arc<Self>,
        (account, allowance): (Account, Allowance),
        bytes: u64,
    ) -> Result<Block, Exhausted> {
        let (mut ledger, blocks) = (self.ledger.lock(), self.references.len());
        let may_wait = allowance == Allowance::ThreeQuarters;
        let registered = if may_wait { None } else { ledger.registered.pop() };
        let reused = registered.or_else(|| ledger.take_warm());
        let index = reused.or_else(|| ledger.take_cold(blocks)).or_else(|| ledger.registered.pop());
        let index = index.ok_or(Exhausted::Total)?;
        ledger.set_charge(index, Some((account, bytes)));
        drop(ledger);
        if may_wait && reused.is_some() && bytes < BLOCK_BYTES as u64 {
            self.discard(index);
        }
        Ok(self.hand_out(index))
    }

    /// Has `account` pay `bytes` for a block, in place of what was paid for it.
    pub(crate) fn recharge(&self, block: &Block, account: Account, bytes: u64) {
        self.ledger.lock().set_charge(block.index, Some((account, bytes)));
    }

    /// Recovery: takes the block that a log names, unless it does not exist or is taken already.
    pub(crate) fn claim(
        self: &Arc<Self>,
        index: BlockIndex,
        account: Account,
        bytes: u64,
    ) -> Option<Block> {
        self.references.get(index.0 as usize).filter(|count| count.load(Relaxed) == 0)?;
        let mut ledger = self.ledger.lock();
        let known = ledger.charges.len().max(index.0 as usize + 1);
        ledger.charges.resize(known, None);
        ledger.set_charge(index, Some((account, bytes)));
        Some(self.hand_out(index))
    }

    /// Recovery, once every log has been opened: frees the blocks that none of them claimed.
    pub fn finish_recovery(&self) {
        let ledger = &mut *self.ledger.lock();
        let free =
            (0..ledger.charges.len() as u32).filter(|&i| ledger.charges[i as usize].is_none());
        (ledger.registered, ledger.warm) =
            free.rev().map(BlockIndex).partition(|index| index.0 < self.registered_blocks);
        self.state.discard(offset_of(ledger.charges.len())..offset_of(self.references.len()));
    }

    /// Gives back the pages of blocks that have lain free since the last call.
    pub fn trim(&self) {
        let idle: Vec<BlockIndex> = {
            let mut ledger = self.ledger.lock();
            let count = ledger.warm_low_water;
            ledger.warm_low_water = ledger.warm.len() - count;
            ledger.bytes_by_account.retain(|_, bytes| *bytes > 0);
            ledger.warm.drain(..count).collect()
        };
        idle.iter().for_each(|&index| self.discard(index));
        self.ledger.lock().cold.extend(idle);
    }

    fn discard(&self, BlockIndex(index): BlockIndex) {
        self.state.discard(offset_of(index as usize)..offset_of(index as usize + 1));
    }

    fn hand_out(self: &Arc<Self>, index: BlockIndex) -> Block {
        self.references[index.0 as usize].store(1, Relaxed);
        Block { pool: Arc::clone(self), index }
    }

    fn free(&self, index: BlockIndex) {
        let ledger = &mut *self.ledger.lock();
        ledger.set_charge(index, None);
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

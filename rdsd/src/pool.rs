//! The log pool: the blocks that send logs and overflow logs are made of.
//!
//! The blocks lie in the state memfd and so outlive the process. Which of them are free is not
//! stored: recovery claims those that the logs reach, and the rest are free.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use parking_lot::Mutex;
use rds_proto::memory::Span;

use crate::sys::SharedFile;

/// The size of a block.
pub const BLOCK_BYTES: usize = 64 << 10;

/// The budget that a block counts against.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    /// Unacknowledged messages.
    Send = 0,
    /// Messages that a receive ring could not take.
    Overflow = 1,
    /// The daemon's own pings and pongs, whose account's `uid` is the session's slot.
    Control = 2,
}

/// Who pays for a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Account {
    /// Which budget.
    pub purpose: Purpose,
    /// Whose share of it.
    pub uid: u32,
}

/// The limits of one [`Purpose`].
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// For everyone together.
    pub total_bytes: u64,
    /// For each user.
    pub user_bytes: u64,
}

/// Which limit refused a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exhausted {
    /// [`Budget::user_bytes`].
    User,
    /// [`Budget::total_bytes`], or the pool itself.
    Total,
}

#[derive(Debug, Default)]
struct Ledger {
    /// Free blocks of the registered part, which are preferred and never given back.
    registered: Vec<u32>,
    /// Free blocks that hold pages.
    warm: Vec<u32>,
    /// The fewest that `warm` has held since the last trim: so many were never needed.
    warm_low_water: usize,
    /// Free blocks without pages.
    cold: Vec<u32>,
    /// The payer of each block that has ever been used; none if it is free.
    payers: Vec<Option<Account>>,
    blocks_by_account: HashMap<Account, u64>,
    blocks_by_purpose: [u64; 3],
    budgets: [Option<Budget>; 3],
}

impl Ledger {
    fn charge(&mut self, index: u32, account: Account) {
        self.payers[index as usize] = Some(account);
        *self.blocks_by_account.entry(account).or_default() += 1;
        self.blocks_by_purpose[account.purpose as usize] += 1;
    }

    fn check(&self, account: Account, more_blocks: u64) -> Result<(), Exhausted> {
        let Some(budget) = self.budgets[account.purpose as usize] else { return Ok(()) };
        // Whoever holds nothing may take one message, so that no limit is too low to make progress.
        let over = |held: u64, limit| held > 0 && (held + more_blocks) * BLOCK_BYTES as u64 > limit;
        if over(self.blocks_by_account.get(&account).copied().unwrap_or(0), budget.user_bytes) {
            Err(Exhausted::User)
        } else if over(self.blocks_by_purpose[account.purpose as usize], budget.total_bytes) {
            Err(Exhausted::Total)
        } else {
            Ok(())
        }
    }
}

/// The allocator of blocks.
#[derive(Debug)]
pub struct Pool {
    file: Arc<SharedFile>,
    /// Where the blocks lie in the file.
    area: Range<usize>,
    registered_blocks: u32,
    references: Box<[AtomicU32]>,
    ledger: Mutex<Ledger>,
}

impl Pool {
    /// Makes a pool of the blocks in `area`, all free, of which the first `registered_bytes` stay
    /// in memory so that HCAs can register them.
    pub fn new(file: Arc<SharedFile>, area: Range<usize>, registered_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            file,
            registered_blocks: (registered_bytes.min(area.len()) / BLOCK_BYTES) as u32,
            references: (0..area.len() / BLOCK_BYTES).map(|_| AtomicU32::new(0)).collect(),
            area,
            ledger: Mutex::default(),
        })
    }

    /// The part of the pool that HCAs may register. Its pages are never replaced.
    pub fn registrable(&self) -> Span<'_> {
        self.file.bytes().slice(self.area.start, self.registered_blocks as usize * BLOCK_BYTES)
    }

    /// Asks for huge pages.
    pub fn prefer_huge_pages(&self) -> std::io::Result<()> {
        self.file.prefer_huge_pages(self.area.clone())
    }

    /// Limits a purpose from now on.
    pub fn set_budget(&self, purpose: Purpose, budget: Budget) {
        self.ledger.lock().budgets[purpose as usize] = Some(budget);
    }

    /// The bytes held for a purpose.
    pub fn used_bytes(&self, purpose: Purpose) -> u64 {
        self.ledger.lock().blocks_by_purpose[purpose as usize] * BLOCK_BYTES as u64
    }

    /// Whether `account` could take `blocks` more.
    pub fn check(&self, account: Account, blocks: usize) -> Result<(), Exhausted> {
        self.ledger.lock().check(account, blocks as u64)
    }

    /// Takes a block whatever the budgets say; see [`Pool::check`].
    pub fn allocate(self: &Arc<Self>, account: Account) -> Result<Block, Exhausted> {
        let mut ledger = self.ledger.lock();
        let reused =
            ledger.registered.pop().or_else(|| ledger.warm.pop()).or_else(|| ledger.cold.pop());
        ledger.warm_low_water = ledger.warm_low_water.min(ledger.warm.len());
        let index = match reused {
            Some(index) => index,
            None if ledger.payers.len() == self.references.len() => return Err(Exhausted::Total),
            None => {
                ledger.payers.push(None);
                ledger.payers.len() as u32 - 1
            }
        };
        ledger.charge(index, account);
        Ok(self.hand_out(index))
    }

    /// Recovery: takes the block that a log names, unless it does not exist or is taken.
    pub fn claim(self: &Arc<Self>, index: u32, account: Account) -> Option<Block> {
        self.references.get(index as usize).filter(|count| count.load(Relaxed) == 0)?;
        let mut ledger = self.ledger.lock();
        let known = ledger.payers.len().max(index as usize + 1);
        ledger.payers.resize(known, None);
        ledger.charge(index, account);
        Some(self.hand_out(index))
    }

    /// Recovery: frees every block that was not claimed.
    pub fn finish_recovery(&self) {
        let ledger = &mut *self.ledger.lock();
        let free = (0..ledger.payers.len() as u32).filter(|&i| ledger.payers[i as usize].is_none());
        (ledger.registered, ledger.warm) = free.rev().partition(|&i| i < self.registered_blocks);
        let unused_from = ledger.payers.len().max(self.registered_blocks as usize);
        self.file.discard(self.area.start + unused_from * BLOCK_BYTES..self.area.end);
    }

    /// Gives back the pages of blocks that have lain free since the last call.
    pub fn trim(&self) {
        let idle: Vec<u32> = {
            let mut ledger = self.ledger.lock();
            let count = ledger.warm_low_water;
            ledger.warm_low_water = ledger.warm.len() - count;
            ledger.blocks_by_account.retain(|_, blocks| *blocks > 0);
            ledger.warm.drain(..count).collect()
        };
        for &index in &idle {
            let start = self.area.start + index as usize * BLOCK_BYTES;
            self.file.discard(start..start + BLOCK_BYTES);
        }
        self.ledger.lock().cold.extend(idle);
    }

    fn hand_out(self: &Arc<Self>, index: u32) -> Block {
        self.references[index as usize].store(1, Relaxed);
        Block { pool: Arc::clone(self), index }
    }

    fn free(&self, index: u32) {
        let ledger = &mut *self.ledger.lock();
        if let Some(account) = ledger.payers[index as usize].take() {
            ledger.blocks_by_account.entry(account).and_modify(|blocks| *blocks -= 1);
            ledger.blocks_by_purpose[account.purpose as usize] -= 1;
        }
        let is_registered = index < self.registered_blocks;
        if is_registered { &mut ledger.registered } else { &mut ledger.warm }.push(index);
    }
}

/// A counted reference to a block. The block is free once its log and every link that is still
/// sending from it have let go: acknowledged and completed.
pub struct Block {
    pool: Arc<Pool>,
    index: u32,
}

impl Block {
    /// The block's number in the pool.
    #[inline]
    pub fn index(&self) -> u32 {
        self.index
    }

    /// The block's bytes.
    #[inline]
    pub fn bytes(&self) -> Span<'_> {
        let offset = self.pool.area.start + self.index as usize * BLOCK_BYTES;
        self.pool.file.bytes().slice(offset, BLOCK_BYTES)
    }

    /// Who pays for the block.
    pub fn payer(&self) -> Account {
        self.pool.ledger.lock().payers[self.index as usize].expect("a block in use has a payer")
    }

    /// Where the block starts within [`Pool::registrable`], if it lies there.
    pub fn registrable_offset(&self) -> Option<usize> {
        (self.index < self.pool.registered_blocks).then_some(self.index as usize * BLOCK_BYTES)
    }
}

impl Clone for Block {
    fn clone(&self) -> Self {
        self.pool.references[self.index as usize].fetch_add(1, Relaxed);
        Self { pool: Arc::clone(&self.pool), index: self.index }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.pool.references[self.index as usize].fetch_sub(1, AcqRel) == 1 {
            self.pool.free(self.index);
        }
    }
}

impl std::fmt::Debug for Block {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Block({})", self.index)
    }
}

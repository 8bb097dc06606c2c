//! Brings a stored state from an older layout to the present one, in place.
//!
//! The daemon may be killed at any instruction of this too. So a migration is a series of numbered
//! steps, and each step commits its changes through the journal together with the number of the
//! next. That number is kept in the version word, beside a bit that marks the state as being between
//! two layouts. A daemon that finds the bit replays the journal and carries on from that step. One
//! that is too old to know the migration sees an unknown version, and reads nothing.
//!
//! To make a new layout, raise [`VERSION`](crate::layout::VERSION) and add a [`Migration`] to
//! [`MIGRATIONS`]. The magic word, the version word and the redo records must stay where they are.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use crate::layout::{MAGIC, Root, SOCKETS_OFFSET};
use crate::{Damage, Journal, Memory, Unusable};

/// The way from each released layout to the next.
pub const MIGRATIONS: &[Migration] = &[
    // All that layout 2 adds lies where layout 1 has zeros, and zeros there mean "none". It has a
    // number of its own because an older daemon would overlook parked messages, and lose them.
    Migration { from: 1, step: |_| Ok(Progress::Finished) },
];

/// The way from one layout to the next.
#[derive(Clone, Copy)]
pub struct Migration {
    /// The version that it starts from. It ends at the next.
    pub from: u64,
    /// Makes the changes of one step. A step that was cut short is called again, and sees the
    /// state just as it did the first time.
    pub step: fn(&mut Step<'_>) -> Result<Progress, Damage>,
}

/// Whether a migration has more steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Progress {
    Continue,
    Finished,
}

/// One step of a migration. It names words by their offset, since the old layout has no types.
pub struct Step<'a> {
    /// Counts the migration's steps from 0.
    pub number: u64,
    memory: &'a Memory,
    journal: &'a mut Journal,
}

impl Step<'_> {
    /// The word at byte `offset`, as it was when this step began.
    pub fn read(&self, offset: usize) -> u64 {
        self.memory.bytes().overlay::<AtomicU64>(offset).load(Acquire)
    }

    /// Changes the word at byte `offset` when this step ends. A step may change 62 words, which is
    /// more than a socket's or a session's record has.
    pub fn write(&mut self, offset: usize, value: u64) {
        self.journal.set_word(self.memory.bytes().overlay(offset), value);
    }
}

/// What the version word says.
#[derive(Clone, Copy)]
enum Stage {
    /// The state is wholly in this layout.
    At(u64),
    /// The migration from layout `from` has done all steps before `next_step`.
    Migrating { from: u64, next_step: u64 },
    /// The migration from layout `from` has done all its steps.
    Migrated { from: u64 },
}

impl Stage {
    const BETWEEN_LAYOUTS: u64 = 1 << 63;
    const ALL_STEPS_DONE: u64 = 1 << 62;

    fn decode(word: u64) -> Self {
        let (from, next_step) = (word & 0xffff, word << 2 >> 18);
        match (word & Self::BETWEEN_LAYOUTS != 0, word & Self::ALL_STEPS_DONE != 0) {
            (false, _) => Self::At(word),
            (true, false) => Self::Migrating { from, next_step },
            (true, true) => Self::Migrated { from },
        }
    }

    fn encode(self) -> u64 {
        match self {
            Self::At(version) => version,
            Self::Migrating { from, next_step } => Self::BETWEEN_LAYOUTS | next_step << 16 | from,
            Self::Migrated { from } => Self::BETWEEN_LAYOUTS | Self::ALL_STEPS_DONE | from,
        }
    }
}

/// The migrations that a daemon has, and the layout that they lead to.
#[derive(Clone, Copy)]
pub struct Plan<'a> {
    /// The layout that the daemon uses.
    pub target: u64,
    /// The way there from each older one.
    pub migrations: &'a [Migration],
}

impl Plan<'_> {
    fn migration_from(&self, version: u64) -> Result<&Migration, Unusable> {
        let found = self.migrations.iter().find(|migration| migration.from == version);
        found.ok_or(Unusable::Version(version))
    }

    /// Whether a state with these first two words can be brought to the target.
    pub fn check(&self, [magic, version]: [u64; 2]) -> Result<(), Unusable> {
        if magic != MAGIC {
            return Err(Damage::Magic.into());
        }
        match Stage::decode(version) {
            Stage::At(version) if version == self.target => Ok(()),
            Stage::At(version) => self.migration_from(version).map(drop),
            Stage::Migrating { from, .. } | Stage::Migrated { from } => {
                self.migration_from(from).map(drop).map_err(|_| Unusable::Version(from + 1))
            }
        }
    }

    /// Finishes whatever commit or migration was cut short, and migrates on to the target.
    pub fn run(&self, memory: &Memory) -> Result<(), Unusable> {
        let root: &Root = memory.bytes().overlay(0);
        self.check([root.magic.load(), root.version.load()])?;
        let journalled = match Stage::decode(root.version.load()) {
            Stage::At(_) => SOCKETS_OFFSET..memory.bytes().len(),
            _ => 0..memory.bytes().len(),
        };
        Journal::replay(memory, journalled)?;
        let mut journal = Journal::for_conductor(memory);
        loop {
            match Stage::decode(root.version.load()) {
                Stage::At(version) if version == self.target => return Ok(()),
                Stage::At(from) => {
                    self.migration_from(from)?;
                    root.version.store(Stage::Migrating { from, next_step: 0 }.encode());
                }
                Stage::Migrating { from, next_step: number } => {
                    let step = &mut Step { number, memory, journal: &mut journal };
                    let reached = match (self.migration_from(from)?.step)(step)? {
                        Progress::Continue => Stage::Migrating { from, next_step: number + 1 },
                        Progress::Finished => Stage::Migrated { from },
                    };
                    journal.set(&root.version, reached.encode());
                    journal.commit();
                }
                // A store of its own, so that a state in the new layout never has a redo record
                // that a migration left.
                Stage::Migrated { from } => root.version.store(Stage::At(from + 1).encode()),
            }
        }
    }
}

//! The memory that programs offer each other, and the check of what a transfer has moved.

use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rds_proto::client::{Access, Atomic, Cookie, Direction, Extent, Terms, Transfer};
use rds_proto::memory::Span;
use rdsd_store::Memory;

use crate::oracle::{MessageId, payload};

/// A region is cut into cells of this size, each for one transfer.
const CELL_BYTES: u32 = 5000;
pub const CELLS: u32 = 16;
/// The first half of a region is offered, and the second is for the program's own transfers.
const REGION: Extent = Extent { start: 0, length: 2 * CELLS * CELL_BYTES };
const OFFERED: Extent = Extent { start: 0, length: CELLS * CELL_BYTES };

/// What a program offers.
pub fn terms(once: bool) -> Terms {
    Terms { region: REGION, part: OFFERED, access: Access::ReadWrite, once, atomics: true }
}

/// An offer, as other programs have heard of it.
pub struct Advertised {
    pub cookie: Cookie,
    pub arena: Memory,
    /// All offers of the arena share it.
    pub used_cells: Rc<std::cell::Cell<u32>>,
}

impl Advertised {
    /// Pairs its next cell with `cell` of `arena`, and fills the one that is to be copied.
    pub fn plan(
        &self,
        (arena, cell): (&Memory, u32),
        direction: Direction,
        id: MessageId,
    ) -> (Transfer, Moved) {
        let local = Cell(arena.clone(), CELLS + cell);
        let remote = Cell(self.arena.clone(), self.used_cells.get());
        let transfer = Transfer {
            direction,
            part: Extent { start: local.1 * CELL_BYTES, length: CELL_BYTES },
            address: u64::from(self.cookie.address() + remote.1 * CELL_BYTES),
            ..self.peek()
        };
        let (source, target) =
            if direction == Direction::Read { (remote, local) } else { (local, remote) };
        source.bytes().copy_from(&payload(id, CELL_BYTES as usize)[..]);
        (transfer, Moved::Bytes { target })
    }

    /// The same for an atomic on the first word of the cell, which starts as `id` and is to grow by 1.
    pub fn plan_atomic(
        &self,
        (arena, cell): (&Memory, u32),
        swaps: bool,
        id: MessageId,
    ) -> (Transfer, Moved) {
        let (read, _) = self.plan((arena, cell), Direction::Read, id);
        let (found, word) =
            (Cell(arena.clone(), CELLS + cell), Cell(self.arena.clone(), self.used_cells.get()));
        word.first_word().store(id, Relaxed);
        found.first_word().store(u64::MAX, Relaxed);
        let atomic = if swaps {
            Atomic::CompareSwap { expected: id, new: id + 1 }
        } else {
            Atomic::FetchAdd(1)
        };
        let part = Extent { length: Atomic::WORD_BYTES, ..read.part };
        (Transfer { part, atomic: Some(atomic), ..read }, Moved::Word { word, found })
    }

    /// A READ of one byte, which uses up no cell and is not checked.
    pub fn peek(&self) -> Transfer {
        Transfer {
            direction: Direction::Read,
            region: REGION,
            part: Extent { start: OFFERED.length, length: 1 },
            key: self.cookie.key(),
            address: self.cookie.address().into(),
            silent: false,
            atomic: None,
        }
    }
}

/// A transfer that a program has asked for.
pub enum Moved {
    Bytes { target: Cell },
    Word { word: Cell, found: Cell },
}

impl Moved {
    /// Checks one that has succeeded.
    pub fn check(&self, id: MessageId) {
        match self {
            Self::Bytes { target } => {
                let mut bytes = Vec::new();
                target.bytes().view().append_to(&mut bytes);
                let has_moved = bytes == payload(id, CELL_BYTES as usize);
                assert!(has_moved, "the transfer before message {id} has not moved its bytes");
            }
            Self::Word { word, found } => {
                let values = [found, word].map(|cell| cell.first_word().load(Relaxed));
                assert_eq!(values, [id, id + 1], "the atomic before message {id}");
            }
        }
    }

    /// Checks one that has ended in any way.
    pub fn check_not_repeated(&self, id: MessageId) {
        if let Self::Word { word, .. } = self {
            let is_repeated = word.first_word().load(Relaxed) > id + 1;
            assert!(!is_repeated, "the atomic before message {id} was executed twice");
        }
    }
}

pub struct Cell(Memory, u32);

impl Cell {
    fn first_word(&self) -> &AtomicU64 {
        self.bytes().overlay(0)
    }

    fn bytes(&self) -> Span<'_> {
        self.0.bytes().slice((self.1 * CELL_BYTES) as usize, CELL_BYTES as usize)
    }
}

//! The memory that programs offer each other, and the check of what a transfer has moved.

use rds_proto::client::{Access, Cookie, Direction, Extent, Terms, Transfer};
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
    Terms { region: REGION, part: OFFERED, access: Access::ReadWrite, once }
}

/// An offer, as other programs have heard of it.
pub struct Advertised {
    pub cookie: Cookie,
    pub arena: Memory,
    pub used_cells: u32,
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
        let remote = Cell(self.arena.clone(), self.used_cells);
        let transfer = Transfer {
            direction,
            part: Extent { start: local.1 * CELL_BYTES, length: CELL_BYTES },
            address: u64::from(self.cookie.address() + remote.1 * CELL_BYTES),
            ..self.peek()
        };
        let (source, target) =
            if direction == Direction::Read { (remote, local) } else { (local, remote) };
        source.bytes().copy_from(&payload(id, CELL_BYTES as usize)[..]);
        (transfer, Moved { target })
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
        }
    }
}

/// A transfer that a program has asked for.
pub struct Moved {
    target: Cell,
}

impl Moved {
    pub fn check(&self, id: MessageId) {
        let mut bytes = Vec::new();
        self.target.bytes().view().append_to(&mut bytes);
        let has_moved = bytes == payload(id, CELL_BYTES as usize);
        assert!(has_moved, "the transfer before message {id} has not moved its bytes");
    }
}

struct Cell(Memory, u32);

impl Cell {
    fn bytes(&self) -> Span<'_> {
        self.0.bytes().slice((self.1 * CELL_BYTES) as usize, CELL_BYTES as usize)
    }
}

//! Layout 2 of the state: where every stored field lies, and how it is encoded.
//!
//! The state is a sparse file of native 64-bit words:
//!
//! | Part | Holds |
//! |---|---|
//! | [`Root`] | The magic number and version, the incarnation, high-water marks, and the drained addresses |
//! | [`RedoRecord`]s | One for each thread |
//! | [`SocketRecord`]s | The owner, the binding, the rings' cursors and the overflow log's root |
//! | [`SessionRecord`]s | The addresses, the sequence numbers, and the roots of the send log and the parked log |
//! | [`FormerPeer`]s | What was expected of peers that no session talks to any more |
//! | [`BlockLink`]s | For each block, its successor in its log and who pays for it |
//! | [`PathsRecord`]s | For each session, its peer's other addresses |
//! | Blocks | The records of the logs: a [`RecordPrefix`], [`Metadata`], and the payload |
//!
//! This is a released format. Any change to it needs a new [`VERSION`] and a
//! [migration](crate::migration). The file cannot grow, so each part is followed by spare room.

mod field;
mod logs;
mod paths;
mod records;

use std::sync::atomic::AtomicU64;

pub use field::{Encoding, Field};
pub use logs::*;
pub use paths::*;
pub use records::*;

use crate::{MAX_SESSIONS, MAX_SOCKETS, MAX_WORKERS};

/// The version of the layout. It is the file's second word in every version.
pub const VERSION: u64 = 2;
/// The file's first word in every version.
pub const MAGIC: u64 = u64::from_le_bytes(*b"rdsdstat");

/// The size of a block.
pub const BLOCK_BYTES: usize = 64 << 10;
/// The most blocks. It is twice what the largest budgets need, which leaves room to rewrite a log.
pub const MAX_BLOCKS: usize = 1 << 18;

/// The most former peers that are remembered.
pub const MAX_FORMER_PEERS: usize = 1 << 14;
/// The most addresses that can be drained.
pub const MAX_DRAINS: usize = 64;

pub(crate) const REDO_OFFSET: usize = 8 << 10;
pub(crate) const SOCKETS_OFFSET: usize = 1 << 20;
pub(crate) const SESSIONS_OFFSET: usize = 8 << 20;
pub(crate) const FORMER_PEERS_OFFSET: usize = 24 << 20;
pub(crate) const BLOCK_LINKS_OFFSET: usize = 32 << 20;
pub(crate) const PATHS_OFFSET: usize = 40 << 20;
/// Where the blocks start. All the tables lie before it.
pub const BLOCKS_OFFSET: usize = 64 << 20;
/// The size of the daemon's state. Tests use less, and then have fewer blocks.
pub const STATE_BYTES: usize = BLOCKS_OFFSET + MAX_BLOCKS * BLOCK_BYTES;

/// One for each worker, and the last for the conductor.
pub(crate) type RedoRecords = [RedoRecord; MAX_WORKERS + 1];
pub(crate) type SocketRecords = [SocketRecord; MAX_SOCKETS];
pub(crate) type SessionRecords = [SessionRecord; MAX_SESSIONS];
pub(crate) type FormerPeerRecords = [FormerPeer; MAX_FORMER_PEERS];
pub(crate) type BlockLinks = [Field<BlockLink, 1>; MAX_BLOCKS];
pub(crate) type PathsRecords = [PathsRecord; MAX_SESSIONS];
/// The words of a socket's or a session's record.
pub(crate) type RecordWords = [AtomicU64; 32];

const _: () = {
    assert!(size_of::<Root>() <= REDO_OFFSET);
    assert!(REDO_OFFSET + size_of::<RedoRecords>() <= SOCKETS_OFFSET);
    assert!(SOCKETS_OFFSET + size_of::<SocketRecords>() <= SESSIONS_OFFSET);
    assert!(SESSIONS_OFFSET + size_of::<SessionRecords>() <= FORMER_PEERS_OFFSET);
    assert!(FORMER_PEERS_OFFSET + size_of::<FormerPeerRecords>() <= BLOCK_LINKS_OFFSET);
    assert!(BLOCK_LINKS_OFFSET + size_of::<BlockLinks>() <= PATHS_OFFSET);
    assert!(PATHS_OFFSET + size_of::<PathsRecords>() <= BLOCKS_OFFSET);
    assert!(size_of::<SocketRecord>() == size_of::<RecordWords>());
    assert!(size_of::<SessionRecord>() == size_of::<RecordWords>());
};

#[cfg(test)]
mod tests;

//! The state: all that the daemon has promised, kept in memory that outlives its process.
//!
//! [`layout`] says where each field lies, a [`Journal`] changes several fields as one, and a
//! [`Log`] queues messages in blocks from the [`Pool`]. Whatever can be worked out again (free
//! lists, credits and counts) is not stored. This crate is given its memory, and makes no system
//! call.

#[forbid(unsafe_code)]
pub mod crash;
#[forbid(unsafe_code)]
mod former_peers;
#[forbid(unsafe_code)]
mod ids;
#[forbid(unsafe_code)]
mod journal;
#[forbid(unsafe_code)]
pub mod layout;
#[forbid(unsafe_code)]
mod log;
mod memory;
#[forbid(unsafe_code)]
pub mod migration;
#[forbid(unsafe_code)]
mod pool;
#[forbid(unsafe_code)]
mod state;
#[forbid(unsafe_code)]
mod unusable;

pub use former_peers::FormerPeers;
pub use ids::*;
pub use journal::Journal;
pub use log::{Log, MAX_RECORD_BYTES, Record, Storage};
pub use memory::{Backing, Memory};
pub use pool::{Allowance, Block, Budget, Exhausted, Pool};
pub use state::State;
pub use unusable::{Damage, Unusable};

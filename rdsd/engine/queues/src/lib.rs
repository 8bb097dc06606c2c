//! The data path of an RDMA link: which receives are posted, which SENDs are made, and the pools of
//! frames for both.
//!
//! It reaches the HCA through the traits in `adapter`. The daemon implements them with verbs, and the
//! simulator with a model that is as fast as a real line.
#![forbid(unsafe_code)]

mod adapter;
mod data_path;
mod demand;
mod fragmenter;
mod frames;
mod pools;
mod receiver;
mod sender;
mod settings;

use rds_proto::wire::Violation;
use rdsd_base::{Fault, FaultKind};

pub use adapter::{Frame, FrameSource, ReceiveQueue, Retired, SendFlags, SendQueue};
pub use data_path::{DataPath, Remains};
pub use demand::IDLE_RECEIVES;
pub use frames::{FramePool, MIN_CHUNK_BYTES, PoolError, Wake};
pub use pools::{FirstFrames, Pools};
pub use settings::Rdma;

/// Room for a header and a small message inline. More would make every send queue entry larger.
pub const INLINE_BYTES: u32 = 160;
/// The scatter/gather entries of a SEND: as many as fit in the room that inline data takes anyway.
pub const SEND_SEGMENTS: u32 = INLINE_BYTES / 16;
/// The most completions that one poll takes.
pub const POLL_BATCH: usize = 32;

/// Why the data path gives up a link.
#[derive(Debug, thiserror::Error)]
enum QueueFault {
    #[error("there was no room for what the peer sent")]
    FrameRefused,
    /// A mistake of this daemon, which costs it one link and not the process.
    #[error(transparent)]
    OwnHeader(Violation),
}

impl Fault for QueueFault {
    fn kind(&self) -> FaultKind {
        FaultKind::Local
    }
}

//! Bulk transfer: a buffer of any size, moved in chunks of 1 MiB.
//!
//! The sender announces it in a message from the application's socket. All else goes between two
//! *side sockets*, so the application's queues never see it, and closing those ends every offer and
//! transfer at once. The sender copies chunks into a window that it offers, and the receiver reads them.
//! A READ that goes astray harms nobody, as a WRITE with a stale key could, and a checksum finds it.
//!
//! Without an HCA the daemons would make each READ with two more copies. There the sender *streams* the
//! chunks as messages instead.

mod frame;
mod receiving;
mod sending;
mod side;

pub use frame::Announcement;
use rds_proto::client::MAX_TRANSFER_BYTES;
pub use receiving::BulkReceiver;
pub use sending::BulkSender;
pub use side::Side;

const CHUNK_BYTES: usize = MAX_TRANSFER_BYTES;
/// How many chunks the sender may be ahead.
const WINDOW_CHUNKS: u64 = 7;
/// The same if it streams. They fit the largest buffers, so no port is congested.
const STREAM_WINDOW_CHUNKS: u64 = 3;
/// How many READs are under way at once.
const READS: u64 = 3;
/// What one message of a stream holds. Smaller ones would wake its reader too often.
const PIECE_BYTES: usize = 512 << 10;
/// Bytes are copied and summed in slices that stay in the core's first cache between the two.
const SLICE_BYTES: usize = 16 << 10;

fn chunk_count(length: usize) -> u64 {
    length.div_ceil(CHUNK_BYTES) as u64
}

/// Where the chunk with this `index` lies in a buffer of `length` bytes.
fn chunk_range(index: u64, length: usize) -> std::ops::Range<usize> {
    let start = index as usize * CHUNK_BYTES;
    start..length.min(start + CHUNK_BYTES)
}

/// Where it lies in a region with room for this many chunks.
fn slot_start(index: u64, slots: u64) -> usize {
    (index % slots) as usize * CHUNK_BYTES
}

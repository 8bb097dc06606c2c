//! The daemon's few unsafe system interfaces, each behind a safe type.

mod fatal_signals;
mod heap;
#[forbid(unsafe_code)]
mod limit;
mod lingering;
mod mapped;
mod registration;
#[forbid(unsafe_code)]
mod shared_file;
mod socket;

pub use fatal_signals::{
    count_fatal_signals, ignore_file_size_signal, stop_counting_fatal_signals,
};
pub use heap::{Heap, share_one_heap};
pub use limit::{Limit, RESERVE_BYTES, Shortfall, check_room_to_map};
pub use lingering::without_lingering;
pub use mapped::Mapped;
pub use registration::register_memory;
pub use shared_file::SharedFile;
pub use socket::{has_unread_output, receive_scattered, send_gathered};

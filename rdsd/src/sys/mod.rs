//! The daemon's few unsafe system interfaces, each behind a safe type.

mod last_words;
mod mapped;
#[forbid(unsafe_code)]
mod shared_file;
mod socket;

pub use last_words::{count_fatal_signals, stop_counting_fatal_signals};
pub use mapped::Mapped;
pub use shared_file::SharedFile;
pub use socket::{has_unread_output, send_gathered};

//! The daemon's few unsafe system interfaces, each behind a safe type.

mod shared_file;

pub use shared_file::SharedFile;

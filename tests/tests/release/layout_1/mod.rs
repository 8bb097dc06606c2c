//! State of layout 1, as the release left it when it was killed in the middle of a commit.

mod maker;
pub mod on_rdma;
mod recovery;
pub mod scene;

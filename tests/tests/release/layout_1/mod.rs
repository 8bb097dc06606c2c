//! State of layout 1, as the release left it when it was killed in the middle of a commit.

mod maker;
mod recovery;
mod scene;

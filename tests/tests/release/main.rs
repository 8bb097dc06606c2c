//! What the last release promised, checked against the release itself and the state that it stored.
//!
//! These tests start programs and use none of the daemon's crates.

mod image;
mod layout_1;

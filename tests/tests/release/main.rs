//! What the last release promised, checked against the release itself and the state that it stored.
//!
//! These tests start programs and use none of the daemon's crates.

mod configuration;
mod image;
mod incast;
mod json;
mod layout_1;
mod libraries;
mod peers;
mod upgrade;

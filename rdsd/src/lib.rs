//! What surrounds the running daemon: its flags and file, and its life as a service.
//! `docs/architecture.md` has a map of the code.
//!
//! This library exists for the `rdsd` binary and its tests; it is no stable interface.

#[forbid(unsafe_code)]
pub mod config;
pub mod service;

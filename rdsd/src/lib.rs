//! The RDS daemon. `docs/architecture.md` has a map of the code.
//!
//! This library exists for the `rdsd` binary and its tests; it is no stable interface.

#[forbid(unsafe_code)]
pub mod config;
#[forbid(unsafe_code)]
pub mod events;
#[forbid(unsafe_code)]
pub mod link;
#[forbid(unsafe_code)]
pub mod outbox;
#[forbid(unsafe_code)]
pub mod pool;
#[forbid(unsafe_code)]
pub mod rdma;
pub mod service;
#[forbid(unsafe_code)]
pub mod settings;
pub mod sys;

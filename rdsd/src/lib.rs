//! The RDS daemon. `docs/architecture.md` has a map of the code.
//!
//! This library exists for the `rdsd` binary and its tests; it is no stable interface.

#[forbid(unsafe_code)]
pub mod addresses;
#[forbid(unsafe_code)]
pub mod conductor;
#[forbid(unsafe_code)]
pub mod config;
#[forbid(unsafe_code)]
pub mod congestion;
#[forbid(unsafe_code)]
pub mod events;
#[forbid(unsafe_code)]
pub mod inbox;
#[forbid(unsafe_code)]
pub mod link;
#[forbid(unsafe_code)]
pub mod log;
#[forbid(unsafe_code)]
pub mod outbox;
#[forbid(unsafe_code)]
pub mod pool;
#[forbid(unsafe_code)]
pub mod rdma;
#[forbid(unsafe_code)]
pub mod remote;
pub mod service;
#[forbid(unsafe_code)]
pub mod session;
#[forbid(unsafe_code)]
pub mod settings;
#[forbid(unsafe_code)]
pub mod shared;
#[forbid(unsafe_code)]
pub mod slots;
#[forbid(unsafe_code)]
pub mod socket;
#[forbid(unsafe_code)]
pub mod state;
pub mod sys;
#[forbid(unsafe_code)]
pub mod tcp;
#[forbid(unsafe_code)]
pub mod worker;

//! The socket calls as C sees them, shared by `librds.h` and the preload library. It is not a
//! stable Rust interface.
//!
//! Each call takes the C arguments and a closure, `next`, that makes the same call on a descriptor
//! that is not an RDS socket. It returns what C expects, and sets errno. The unsafe ones ask what
//! the C function asks: that each pointer is null or valid.
#![allow(unsafe_code)]
#![allow(missing_docs, clippy::missing_safety_doc, reason = "each is the C function of its name")]

#[forbid(unsafe_code)]
mod address;
mod call;
mod control;
pub mod descriptors;
mod errno;
mod exports;
mod extensions;
#[forbid(unsafe_code)]
mod info;
mod ledger;
#[forbid(unsafe_code)]
mod linux;
mod mirror;
pub mod naming;
pub mod options;
mod owner;
pub mod readiness;
pub mod receive;
mod remote;
pub mod send;
#[forbid(unsafe_code)]
mod settings;
#[forbid(unsafe_code)]
mod socket;
mod sys;
mod table;
mod user;

pub use extensions::Extensions;

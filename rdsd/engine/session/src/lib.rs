//! Sessions. A session is all that must outlive a link between one local and one remote address.
//!
//! `machine` makes the protocol's decisions, and `send_log` holds what is unacknowledged.
//! `outbound` turns the log into frames, and `inbound` takes frames from the link. What lies beyond
//! the session (sockets, congestion maps and offers) it reaches only through the traits of `host`.
#![forbid(unsafe_code)]

mod core;
mod host;
mod inbound;
mod machine;
mod outbound;
mod send_log;
mod session;
mod transfers;

pub use host::{Delivery, LocalHost, Maps, Offers, Sockets};
pub use inbound::{Inbound, Outcome};
pub use machine::{ACK_DELAY, MIN_INCARNATION};
pub use session::{Appender, Session};

#[cfg(test)]
mod tests;

//! Sessions. A session is all that must outlive a link between one local and one remote address.
//!
//! `machine` makes the protocol's decisions, and `send_log` holds what is unacknowledged.
//! `outbound` turns the log into frames, and `inbound` takes frames from the link, starting with the
//! `handshake`. When a port is full, `holds` tells the sender, whose `parking` sets its messages
//! aside. `rerouting` moves messages whose way has changed, and `paths` keeps the peer's other
//! addresses. `dropping` gives messages up, and `reach` says whether the peer is down. What lies beyond the session (sockets, congestion maps and offers) it reaches only
//! through the traits of `host`.
#![forbid(unsafe_code)]

mod appender;
mod core;
mod dropping;
mod handshake;
mod holds;
mod host;
mod inbound;
mod machine;
mod message;
mod outbound;
mod parking;
mod paths;
mod probing;
mod reach;
mod rerouting;
mod send_log;
mod session;
mod stopwatch;
mod stragglers;
mod transfers;
mod turns;

pub use appender::{Appender, Payload, Shortage};
pub use handshake::{Caller, MIN_INCARNATION};
pub use host::{Delivery, LocalHost, Maps, Offers, Sockets};
pub use inbound::{Inbound, Outcome};
pub use machine::{ACK_DELAY, hello_header};
pub use outbound::{SMALL_BYTES, encode_header};
pub use probing::Probing;
pub use reach::Reach;
pub use session::Session;

#[cfg(test)]
mod tests;

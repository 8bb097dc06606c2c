//! Reliable Datagram Sockets through rdsd.
//!
//! A [`Socket`] is used like [`std::net::UdpSocket`], but its messages, of 0 bytes to 1 MiB, arrive
//! once and in order. They travel over RDMA or TCP, as the daemon is set up, to programs on this
//! host or another, which may run rdsd or Linux's own RDS.
//!
//! ```no_run
//! fn main() -> std::io::Result<()> {
//!     let server = rds::Socket::bind("127.0.0.1:4000")?;
//!     let client = rds::Socket::bind("127.0.0.1:0")?;
//!     client.send_to(b"hello", "127.0.0.1:4000")?;
//!
//!     let mut buffer = [0; 64];
//!     let (length, sender) = server.recv_from(&mut buffer)?;
//!     assert_eq!((&buffer[..length], sender), (&b"hello"[..], client.local_addr()?));
//!     Ok(())
//! }
//! ```
//!
//! The library finds the daemon at [`daemon_path`]. It links no RDMA library and starts no thread.
//! Payloads move through memory shared with the daemon, so a busy socket makes no system calls.
//! For bulk data, a peer can read or write a [`Region`] directly.
//! The `tokio` feature adds an asynchronous socket, `rds::tokio::Socket`.

#[doc(hidden)]
#[forbid(unsafe_code)]
pub mod admin;
#[doc(hidden)]
pub mod c;
#[forbid(unsafe_code)]
mod error;
#[doc(hidden)]
#[forbid(unsafe_code)]
pub mod raw;
#[forbid(unsafe_code)]
mod socket;
mod sys;
#[cfg(feature = "tokio")]
#[forbid(unsafe_code)]
pub mod tokio;

use std::path::PathBuf;

pub use error::{Error, Result};
pub use rds_proto::client::{
    Access, Completion, Cookie, MAX_REGION_BYTES, MAX_TRANSFER_BYTES, Status,
};
use rds_proto::client::{DEFAULT_SOCKET_PATH, SOCKET_PATH_VARIABLE};
pub use rds_proto::{MAX_MESSAGE_BYTES, Transport};
pub use socket::{
    Event, Offer, PortSet, ReadGuard, Received, Region, Socket, SocketOptions, Transfer, WriteGuard,
};

/// Where the daemon is expected: `$RDSD_SOCKET`, or else `/run/rdsd/rdsd.sock`.
pub fn daemon_path() -> PathBuf {
    let named = std::env::var_os(SOCKET_PATH_VARIABLE).filter(|path| !path.is_empty());
    named.map_or_else(|| DEFAULT_SOCKET_PATH.into(), PathBuf::from)
}

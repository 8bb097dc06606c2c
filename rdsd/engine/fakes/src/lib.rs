//! Stand-ins for what the operating system gives the engine, for unit tests and the simulator.

#[forbid(unsafe_code)]
mod connection;
#[forbid(unsafe_code)]
pub mod crash;
mod memory;
#[forbid(unsafe_code)]
mod recorder;
#[forbid(unsafe_code)]
mod registrar;

pub use connection::{FakeConnection, Wire};
pub use memory::{state_memory, storage, zeroed};
pub use recorder::Recorder;
pub use registrar::FakeHca;

/// A time for a test to start at. An `Instant` can only be made from the clock or from another.
#[allow(clippy::disallowed_methods)]
pub fn start_time() -> std::time::Instant {
    std::time::Instant::now()
}

/// The host 192.0.2.`number`.
pub fn host(number: u8) -> rds_proto::Host {
    std::net::IpAddr::from([192, 0, 2, number]).into()
}

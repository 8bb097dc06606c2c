//! The daemon as a service: both ends of systemd's notification protocol, a supervisor for hosts
//! where systemd does not run it, logs and metrics.

#[cfg(feature = "crash-points")]
#[forbid(unsafe_code)]
mod crash_points;
#[forbid(unsafe_code)]
mod descriptor_store;
#[forbid(unsafe_code)]
mod exporter;
mod handover;
#[forbid(unsafe_code)]
mod logging;
#[forbid(unsafe_code)]
mod manager;
#[forbid(unsafe_code)]
mod notification;
#[forbid(unsafe_code)]
mod supervisor;

#[cfg(feature = "crash-points")]
pub use crash_points::die_at_chosen_step;
pub use exporter::serve_metrics;
pub use logging::start_logging;
pub use manager::Manager;
pub use supervisor::{RUN_VARIABLE, supervise};

/// The capacity of the supervisor's descriptor store. `rdsd.service` gives systemd's the same, in
/// `FileDescriptorStoreMax`.
pub const STORE_CAPACITY: usize = 30_000;

const NOTIFY_VARIABLE: &str = "NOTIFY_SOCKET";
/// systemd sets this from version 254 on. For older ones, the unit does.
const CAPACITY_VARIABLE: &str = "FDSTORE";
const WATCHDOG_VARIABLE: &str = "WATCHDOG_USEC";
const WATCHDOG_PID_VARIABLE: &str = "WATCHDOG_PID";

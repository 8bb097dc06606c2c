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
mod socket_files;
#[forbid(unsafe_code)]
mod supervisor;
#[forbid(unsafe_code)]
mod takeover;
#[forbid(unsafe_code)]
mod watchdog;

#[cfg(feature = "crash-points")]
pub use crash_points::die_at_chosen_step;
pub use exporter::serve_metrics;
pub use logging::{flush_log, start_logging};
pub use manager::Manager;
pub use supervisor::supervise;
pub use takeover::Takeover;

/// The capacity of the supervisor's descriptor store. `rdsd.service` gives systemd's the same, in
/// `FileDescriptorStoreMax`.
pub const STORE_CAPACITY: usize = 30_000;

/// The name under which the daemon lodges its state.
const STATE_NAME: &str = "rdsd-state";

/// Counts the supervisor's children from 0, in each one's environment.
const RUN_VARIABLE: &str = "RDSD_RUN";
const NOTIFY_VARIABLE: &str = "NOTIFY_SOCKET";
/// systemd sets this from version 254 on. For older ones, the unit does.
const CAPACITY_VARIABLE: &str = "FDSTORE";
const WATCHDOG_VARIABLE: &str = "WATCHDOG_USEC";
const WATCHDOG_PID_VARIABLE: &str = "WATCHDOG_PID";

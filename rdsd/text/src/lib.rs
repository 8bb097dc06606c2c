//! Text that both `rdsd` and `rdsctl` read or print: sizes and durations, Prometheus metrics, and
//! untrusted text made safe for a terminal.
#![forbid(unsafe_code)]

pub mod metrics;
pub mod paths;
pub mod terminal;
pub mod units;

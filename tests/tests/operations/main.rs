//! What an operator meets: configuration, the supervisor, rdsctl, packages and systemd.

mod commands;
mod configuration;
mod doctor;
mod keys;
mod logging;
mod metrics;
mod packages;
mod paths;
mod rpm;
mod supervision;
mod support;
mod systemd;
mod takeover;
mod units;
mod watchdog;

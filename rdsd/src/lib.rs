//! The RDS daemon.

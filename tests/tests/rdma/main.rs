//! The RDMA transport, in guests on Soft-RoCE. A boot is costly, so each test has many scenarios.

mod between_daemons;
mod cluster;
mod devices;
mod kernel;
mod peer;
mod reloads;
mod remote_memory;
mod scripted;
mod support;
mod verbs;

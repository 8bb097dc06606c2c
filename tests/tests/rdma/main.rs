//! The RDMA transport, in guests on Soft-RoCE under the strict device. A boot is costly, so
//! each test has many scenarios.

mod atomics;
mod between_daemons;
mod cluster;
mod devices;
mod failover;
mod injections;
mod kernel;
mod keys;
mod oracle;
mod peer;
mod reloads;
mod remote_memory;
mod scripted;
mod support;
mod verbs;

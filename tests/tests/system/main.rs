//! The daemon and librds together, under checked traffic. See `docs/testing.md`.

mod addresses;
mod budgets;
mod crash_points;
mod daemon_death;
mod descriptors;
mod guest_faults;
mod hostile_clients;
mod hostile_peers;
mod hot_path;
mod incast;
mod kernel_tcp;
mod limits;
mod link_faults;
mod neighbours;
mod oracle;
mod own_addresses;
mod real_time;
mod recovery;
mod remote_memory;
mod resource_limits;
mod socket_file;
mod startup;
mod support;
mod transports;

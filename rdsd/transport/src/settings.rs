//! The settings that the transports act on.

use std::time::Duration;

use rds_proto::admin::SecurityMode;
use rdsd_queues::Rdma;

/// What the transports need of the daemon's settings.
#[derive(Clone, Debug)]
pub struct Settings {
    /// How long each step of making a link may take.
    pub connect_timeout: Duration,
    /// Whether TCP links use another congestion control where the system's is BBR.
    pub tcp_avoids_bbr: bool,
    /// How many TCP sockets may be connecting at once. It is at least 2.
    pub max_tcp_dials: usize,
    /// How many connections to the port for calls may have said nothing yet.
    pub max_silent_calls: usize,
    /// Whether HCAs take calls for standby links.
    pub takes_calls: bool,
    /// Whether the engine asks peers for a key.
    pub security_mode: SecurityMode,
    /// These take effect only at start.
    pub rdma: Rdma,
}

impl Settings {
    /// Whether a peer is a stranger until the engine has seen its key.
    pub(crate) fn requires_key(&self) -> bool {
        self.security_mode == SecurityMode::Require
    }
}

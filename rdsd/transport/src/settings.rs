//! The settings that the transports act on.

use std::time::Duration;

/// What the transports need of the daemon's settings.
#[derive(Clone, Debug)]
pub struct Settings {
    /// How long each step of making a link may take.
    pub connect_timeout: Duration,
    /// Whether TCP links use another congestion control where the system's is BBR.
    pub tcp_avoids_bbr: bool,
    /// How many TCP sockets may be connecting at once. It is at least 2.
    pub max_tcp_dials: usize,
    /// These take effect only at start.
    pub rdma: Rdma,
}

/// HCAs, pools and queue pairs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rdma {
    /// Whether to use HCAs at all.
    pub enabled: bool,
    /// Work requests in each send queue.
    pub send_queue_depth: u32,
    /// The most receives that one busy link has posted.
    pub receive_queue_depth: u32,
    /// The most registered memory for frames being sent, for each HCA.
    pub send_pool_bytes: u64,
    /// The most registered memory for receives, for each HCA.
    pub receive_pool_bytes: u64,
    /// The same for wide receives. With 0, none is posted.
    pub wide_pool_bytes: u64,
    /// How much of the log pool is registered, so that payload goes out without another copy.
    pub registered_log_bytes: u64,
    /// Ask for huge pages for the pools.
    pub huge_pages: bool,
}

impl Default for Rdma {
    fn default() -> Self {
        Self {
            enabled: true,
            // Drivers add one entry and round up to a power of two.
            send_queue_depth: 63,
            receive_queue_depth: 127,
            send_pool_bytes: 64 << 20,
            receive_pool_bytes: 256 << 20,
            wide_pool_bytes: 64 << 20,
            registered_log_bytes: 2 << 20,
            huge_pages: false,
        }
    }
}

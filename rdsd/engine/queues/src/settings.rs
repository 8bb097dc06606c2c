//! The settings of RDMA links.

use std::time::Duration;

/// HCAs, pools and queue pairs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rdma {
    /// Whether to use HCAs at all.
    pub enabled: bool,
    /// Work requests in each send queue, unless the port is fast. See [`Rdma::send_depth_at`].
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
    /// How long a peer pauses when its SEND has found no receive.
    pub rnr_timer: Duration,
    /// How long the HCA waits for an ack before it sends a packet again.
    pub ack_timeout: Duration,
    /// The traffic class of sessions that have no type of service. With 0, the port's default.
    pub traffic_class: u8,
}

impl Rdma {
    /// The depth of a send queue on a port of this rate. At 400 Gb/s, 61 ordinary SENDs fill a round
    /// trip of 5 µs, and about as many wait for their completions to be seen.
    pub fn send_depth_at(&self, gigabits_per_second: u32) -> u32 {
        let factor = if gigabits_per_second > 100 { 2 } else { 1 };
        (self.send_queue_depth + 1) * factor - 1
    }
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
            rnr_timer: Duration::from_micros(10),
            ack_timeout: Duration::from_millis(67),
            traffic_class: 0,
        }
    }
}

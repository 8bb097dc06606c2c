//! Everything that an operator can set, with its default.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use rds_proto::client::DEFAULT_SOCKET_PATH;

/// The most workers. Each has a redo record in the state.
pub const MAX_WORKERS: usize = 64;
/// The most that [`Limits::sockets`] may be, so that the store's names fit in an environment.
pub const MAX_SOCKETS: usize = 15_000;
/// The most that [`Limits::sessions`] may be.
pub const MAX_SESSIONS: usize = 65_536;
/// The most that [`Limits::send_bytes`] and [`Limits::overflow_bytes`] may each be.
pub const MAX_BUDGET_BYTES: u64 = 4 << 30;

/// Some of this host's addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Selector {
    /// This one.
    Address(IpAddr),
    /// Those in this network.
    Network(IpNet),
    /// Those of this interface.
    Interface(String),
}

/// All settings. A reload applies `tcp`, `allow_peers`, `limits` and `timeouts`; the rest need a
/// restart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// Where clients attach.
    pub socket: PathBuf,
    /// The addresses served by TCP.
    pub tcp: Vec<Selector>,
    /// Whether TCP links use another congestion control where the system's is BBR.
    pub tcp_avoids_bbr: bool,
    /// The networks that peers may be in. Empty allows all.
    pub allow_peers: Vec<IpNet>,
    /// See [`Workers`].
    pub workers: Workers,
    /// See [`Rdma`].
    pub rdma: Rdma,
    /// See [`Limits`].
    pub limits: Limits,
    /// See [`Timeouts`].
    pub timeouts: Timeouts,
}

/// The threads that carry traffic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Workers {
    /// How many.
    pub count: usize,
    /// How long a worker goes on polling a socket or link that has fallen quiet.
    pub poll_for: Duration,
    /// Never sleep: a core for each worker buys the lowest latency.
    pub always_poll: bool,
    /// Worker `i` is pinned to `cpus[i % cpus.len()]`. Empty pins none.
    pub cpus: Vec<usize>,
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

/// What bounds the daemon. Bytes are real ones, headers and padding included.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Open sockets.
    pub sockets: usize,
    /// Open sockets of one user.
    pub sockets_per_user: usize,
    /// Sessions, and so links.
    pub sessions: usize,
    /// Sessions that one user's sends opened.
    pub sessions_per_user: usize,
    /// Links from peers that have not yet sent their first frame.
    pub handshakes: usize,
    /// Unacknowledged messages.
    pub send_bytes: u64,
    /// Unacknowledged messages of one user.
    pub send_bytes_per_user: u64,
    /// Messages waiting outside full receive rings.
    pub overflow_bytes: u64,
    /// The same, for one user's sockets.
    pub overflow_bytes_per_user: u64,
    /// Regions, and the offers made of them.
    pub region_bytes: u64,
    /// The same, for one user.
    pub region_bytes_per_user: u64,
}

/// How long the daemon waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeouts {
    /// For each step of making a link, the peer's first frame included.
    pub connect: Duration,
    /// Within this, a silent rdsd peer is taken for dead.
    pub peer: Duration,
    /// The longest pause between redials.
    pub redial: Duration,
    /// How long a closed socket's messages are still offered.
    pub linger: Duration,
    /// How long SIGTERM waits for acknowledgements.
    pub shutdown: Duration,
    /// How long a session with no link and nothing to send is kept and redialled.
    pub idle_session: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            socket: DEFAULT_SOCKET_PATH.into(),
            tcp: Vec::new(),
            tcp_avoids_bbr: true,
            allow_peers: Vec::new(),
            workers: Workers {
                count: 1,
                poll_for: Duration::from_micros(100),
                always_poll: false,
                cpus: Vec::new(),
            },
            rdma: Rdma {
                enabled: true,
                // Drivers add one entry and round up to a power of two.
                send_queue_depth: 63,
                receive_queue_depth: 127,
                send_pool_bytes: 64 << 20,
                receive_pool_bytes: 256 << 20,
                wide_pool_bytes: 64 << 20,
                registered_log_bytes: 2 << 20,
                huge_pages: false,
            },
            limits: Limits {
                sockets: MAX_SOCKETS,
                sockets_per_user: 10_000,
                sessions: 8192,
                sessions_per_user: 4096,
                handshakes: 1024,
                send_bytes: 1 << 30,
                send_bytes_per_user: 96 << 20,
                overflow_bytes: 1 << 30,
                overflow_bytes_per_user: 96 << 20,
                region_bytes: 1 << 30,
                region_bytes_per_user: 256 << 20,
            },
            timeouts: Timeouts {
                connect: Duration::from_secs(5),
                peer: Duration::from_secs(5),
                redial: Duration::from_secs(1),
                linger: Duration::from_secs(30),
                shutdown: Duration::from_secs(2),
                idle_session: Duration::from_secs(120),
            },
        }
    }
}

impl Settings {
    /// Whether the allow-list admits `peer`.
    pub fn allows(&self, peer: IpAddr) -> bool {
        self.allow_peers.is_empty() || self.allow_peers.iter().any(|net| net.contains(&peer))
    }
}

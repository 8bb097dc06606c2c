//! Everything that an operator can set, with its default.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
pub use rds_proto::admin::SecurityMode;
use rds_proto::client::DEFAULT_SOCKET_PATH;
pub use rdsd_base::{Limits, MAX_BUDGET_BYTES, Timeouts};
use rdsd_base::{Policy, Security, Tenant};
pub use rdsd_keys::file::CREDENTIALS_VARIABLE;
pub use rdsd_store::{MAX_SESSIONS, MAX_SOCKETS, MAX_TENANTS, MAX_WORKERS, TenantId};
pub use rdsd_transport::Rdma;

/// Some of this host's addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Selector {
    /// This one.
    Address(IpAddr),
    /// Those in this network.
    Network(IpNet),
    /// Those of the interface that has this name, and those that have it as their label.
    Interface(String),
}

/// All settings. A reload applies `tcp`, `tcp_fallback`, `paths`, `allow_peers`, `security`,
/// `limits`, `timeouts` and `tenants`; the rest need a restart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// Where clients attach.
    pub socket: PathBuf,
    /// The addresses served by TCP.
    pub tcp: Vec<Selector>,
    /// Whether RDMA addresses may also use TCP.
    pub tcp_fallback: bool,
    /// The addresses that may carry any session, best first.
    pub paths: Vec<Selector>,
    /// Whether TCP links use another congestion control where the system's is BBR.
    pub tcp_avoids_bbr: bool,
    /// The networks that peers may be in. Empty allows all.
    pub allow_peers: Vec<IpNet>,
    /// What peers must prove.
    pub security: SecuritySettings,
    /// The threads that carry traffic.
    pub workers: Workers,
    /// HCAs, pools and queue pairs.
    pub rdma: Rdma,
    /// What bounds the daemon.
    pub limits: Limits,
    /// How long the daemon waits.
    pub timeouts: Timeouts,
    /// Those who have a client socket of their own, by name.
    pub tenants: BTreeMap<String, TenantSettings>,
}

/// One container or group of programs. A limit that is none is that for each user.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TenantSettings {
    /// Where its clients attach.
    pub socket: PathBuf,
    /// The name or number of the group that may, unless that is the daemon's own.
    pub group: Option<String>,
    /// The host's addresses that it may bind.
    pub addresses: Vec<IpNet>,
    /// The ports that it may bind there. An empty list allows all.
    pub ports: Vec<RangeInclusive<u16>>,
    /// Its open sockets.
    pub sockets: Option<usize>,
    /// The sessions that its sends opened.
    pub sessions: Option<usize>,
    /// Its unacknowledged messages.
    pub send_bytes: Option<u64>,
    /// The messages that wait outside its full receive rings.
    pub overflow_bytes: Option<u64>,
    /// Its regions and offers.
    pub region_bytes: Option<u64>,
}

impl TenantSettings {
    fn rules(&self, name: &str, daemons: &Limits) -> Tenant {
        let limits = Limits {
            sockets_per_user: self.sockets.unwrap_or(daemons.sockets_per_user),
            sessions_per_user: self.sessions.unwrap_or(daemons.sessions_per_user),
            send_bytes_per_user: self.send_bytes.unwrap_or(daemons.send_bytes_per_user),
            overflow_bytes_per_user: self.overflow_bytes.unwrap_or(daemons.overflow_bytes_per_user),
            region_bytes_per_user: self.region_bytes.unwrap_or(daemons.region_bytes_per_user),
            ..*daemons
        };
        let (addresses, ports) = (self.addresses.clone(), self.ports.clone());
        Tenant { name: name.to_owned(), addresses, ports, limits }
    }
}

/// What peers must prove.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SecuritySettings {
    /// Holds the cluster keys.
    pub key_file: Option<PathBuf>,
    /// None leaves it to [`SecuritySettings::mode`].
    pub mode: Option<SecurityMode>,
    /// Whether RDMA links send in the clear once the peer is proved.
    pub rdma_authenticates_only: bool,
    /// Whether a proved peer must know the session by the same addresses.
    pub refuses_nat: bool,
}

impl SecuritySettings {
    /// The mode that these come to.
    pub fn mode(&self) -> SecurityMode {
        self.mode.or(self.key_file.as_ref().map(|_| SecurityMode::Require)).unwrap_or_default()
    }
}

/// The threads that carry traffic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Workers {
    /// How many.
    pub count: usize,
    /// How long a worker goes on polling a socket or link that has fallen quiet.
    pub poll_for: Duration,
    /// Whether workers never sleep. That gives the lowest latency, and takes a core for each.
    pub always_poll: bool,
    /// Worker `i` is pinned to `cpus[i % cpus.len()]`. Empty pins none.
    pub cpus: Vec<usize>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            socket: DEFAULT_SOCKET_PATH.into(),
            tcp: Vec::new(),
            tcp_fallback: false,
            paths: Vec::new(),
            tcp_avoids_bbr: true,
            allow_peers: Vec::new(),
            security: SecuritySettings::default(),
            workers: Workers {
                count: 1,
                poll_for: Duration::from_micros(100),
                always_poll: false,
                cpus: Vec::new(),
            },
            rdma: Rdma::default(),
            limits: Limits::default(),
            timeouts: Timeouts::default(),
            tenants: BTreeMap::new(),
        }
    }
}

impl Settings {
    /// The engine's part.
    pub(crate) fn policy(&self, security: &Security) -> Policy {
        let (allow_peers, limits) = (self.allow_peers.clone(), self.limits.clone());
        let tenants = self.tenants.iter();
        let tenants =
            tenants.map(|(name, it)| (TenantId::of(name), it.rules(name, &limits))).collect();
        Policy { allow_peers, security: security.clone(), limits, timeouts: self.timeouts, tenants }
    }

    /// Whether sessions may have more than their one direct link.
    pub(crate) fn has_paths(&self) -> bool {
        self.tcp_fallback || !self.paths.is_empty()
    }

    /// The transports' part.
    pub(crate) fn for_transports(&self) -> rdsd_transport::Settings {
        rdsd_transport::Settings {
            connect_timeout: self.timeouts.connect,
            tcp_avoids_bbr: self.tcp_avoids_bbr,
            max_tcp_dials: crate::shares::tcp_dials(),
            max_silent_calls: crate::shares::silent_connections(),
            takes_calls: self.has_paths(),
            security_mode: self.security.mode(),
            rdma: self.rdma.clone(),
        }
    }
}

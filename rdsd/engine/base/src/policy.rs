//! The settings that the engine acts on, with their defaults. A reload may change any of them.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use rdsd_store::{MAX_SOCKETS, Principal, TenantId};

use crate::{Security, Tenant};

/// The most that [`Limits::send_bytes`] and [`Limits::overflow_bytes`] may each be.
pub const MAX_BUDGET_BYTES: u64 = 4 << 30;

/// Whom the daemon talks to, how much it holds, and how long it waits.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// The networks that peers may be in. An empty list allows all.
    pub allow_peers: Vec<IpNet>,
    /// What peers must prove.
    pub security: Security,
    /// How much it holds.
    pub limits: Limits,
    /// How long it waits.
    pub timeouts: Timeouts,
    /// Those who have a client socket of their own.
    pub tenants: BTreeMap<TenantId, Tenant>,
}

impl Policy {
    /// The limits that apply to `principal`, or to a peer.
    pub fn limits_of(&self, principal: impl Into<Option<Principal>>) -> &Limits {
        let Some(Principal::Tenant(id)) = principal.into() else { return &self.limits };
        self.tenants.get(&id).map_or(&self.limits, |tenant| &tenant.limits)
    }

    /// Whether the allow-list admits `peer`.
    pub fn allows(&self, peer: IpAddr) -> bool {
        self.allow_peers.is_empty() || self.allow_peers.iter().any(|net| net.contains(&peer))
    }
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
    /// Links from peers that have not yet finished their handshake.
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
    /// How long a path may leave something unanswered while another path answers.
    pub path: Duration,
    /// How long a path that has failed must work before sessions return to it.
    pub failback: Duration,
}

impl Timeouts {
    /// How often each link of an idle session with standbys is probed.
    #[inline]
    pub fn probe_period(&self) -> Duration {
        self.peer * 13 / 10
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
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
        }
    }
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            connect: Duration::from_secs(5),
            peer: Duration::from_secs(5),
            redial: Duration::from_secs(1),
            linger: Duration::from_secs(30),
            shutdown: Duration::from_secs(2),
            idle_session: Duration::from_secs(120),
            path: Duration::from_millis(400),
            failback: Duration::from_secs(3),
        }
    }
}

//! The one table of configuration keys. Reading, reloading, the shipped file and the manual all
//! come from it.

use std::time::Duration;

use super::value::{
    AddressSelector, Boolean, Choice, Count, FilePath, GroupName, Kind, List, Listen, Network,
    Optional, PortRange, RawValue, Size, SocketPath, TenantSocket, Time, ValueError,
};
use super::{Config, MAX_SHUTDOWN};
use rdsd_runtime::settings::{
    MAX_BUDGET_BYTES, MAX_SESSIONS, MAX_SOCKETS, MAX_WORKERS, SecurityMode, TenantSettings,
};

/// When a new value takes effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AppliedBy {
    Reload,
    Restart,
}

/// One setting.
pub struct Key<T = Config> {
    /// With its table, as in `limits.sockets`.
    pub name: &'static str,
    pub applied_by: AppliedBy,
    pub set: fn(&mut T, &RawValue) -> Result<(), ValueError>,
    pub show: fn(&T) -> String,
    pub copy: fn(&T, &mut T),
    #[cfg(test)]
    pub help: &'static str,
    #[cfg(test)]
    pub accepts: fn() -> String,
}

macro_rules! keys {
    ($table:ident for $type:ty; $($name:literal $applied_by:ident $($field:ident).+: $kind:expr, $help:literal;)*) => {
        pub const $table: &[Key<$type>] = &[$(Key {
            name: $name,
            applied_by: AppliedBy::$applied_by,
            set: |config, raw| $kind.read(raw).map(|value| config.$($field).+ = value),
            show: |config| $kind.show(&config.$($field).+),
            copy: |from, to| to.$($field).+.clone_from(&from.$($field).+),
            #[cfg(test)]
            help: $help,
            #[cfg(test)]
            accepts: || $kind.accepts(),
        },)*];
    };
}

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(24 * 3600);
const DEPTH: Count<u32> = Count(16, 65_536);
const POOL: Size = Size(256 << 10, 64 << 30);
const BUDGET: Size = Size(64 << 10, MAX_BUDGET_BYTES);
const PINNED: Size = Size(0, 1024 << 30);
/// The size of the kernel's CPU set.
const CPU: Count<usize> = Count(0, 1023);
const MODE: Choice<Option<SecurityMode>> = Choice(&[
    ("auto", None),
    ("off", Some(SecurityMode::Off)),
    ("prefer", Some(SecurityMode::Prefer)),
    ("require", Some(SecurityMode::Require)),
]);
const RDMA_SECURITY: Choice<bool> = Choice(&[("encrypt", false), ("authenticate", true)]);
const NAT: Choice<bool> = Choice(&[("allow", false), ("refuse", true)]);

keys! {
    KEYS for Config;

    "socket" Restart settings.socket: SocketPath,
        "Where clients attach. If you change it, give clients the new path in RDSD_SOCKET.";
    "tcp" Reload settings.tcp: List(AddressSelector),
        "This host's addresses to serve by TCP, even if an HCA serves them. Others use RDMA.";
    "tcp_fallback" Reload settings.tcp_fallback: Boolean,
        "Let RDMA addresses also use TCP: for peers with no HCA, and while no RDMA path works. It opens TCP ports 16385 and 16386 on them.";
    "paths" Reload settings.paths: List(AddressSelector),
        "This host's addresses that may carry any session to another rdsd, best first. Those of one item have equal standing. Each needs an HCA, or a place in tcp. It opens port 16386 on every address that is served.";
    "tcp_avoids_bbr" Restart settings.tcp_avoids_bbr: Boolean,
        "If the system's TCP congestion control is BBR, use CUBIC or Reno instead. BBR's pacing slows a LAN.";
    "allow_peers" Reload settings.allow_peers: List(Network),
        "The networks that peers may be in. An empty list allows all. An address proves nothing: see security.key_file.";

    "security.key_file" Reload settings.security.key_file: Optional(FilePath),
        "The file of cluster keys, which rdsctl keygen writes. Each reload reads it again. A relative path starts at this file's directory. Without one, the systemd credential cluster.key is used, if there is one.";
    "security.mode" Reload settings.security.mode: MODE,
        "Whether peers must prove a key. With prefer, kernels and daemons that have none still get links, in the clear. auto is require with a key file, and off without.";
    "security.rdma" Reload settings.security.rdma_authenticates_only: RDMA_SECURITY,
        "What a proved RDMA link does. With authenticate at both ends it sends in the clear, at full speed: for fabrics that encrypt in the NIC.";
    "security.nat" Reload settings.security.refuses_nat: NAT,
        "Whether a peer with the key may know a session by other addresses. With refuse, no stranger can pass a member's link on to another member.";

    "workers.count" Restart settings.workers.count: Count(1, MAX_WORKERS),
        "Threads that carry traffic.";
    "workers.poll_for" Restart settings.workers.poll_for: Time(Duration::ZERO, millis(10_000)),
        "How long a worker goes on polling a socket or link that has fallen quiet.";
    "workers.always_poll" Restart settings.workers.always_poll: Boolean,
        "Workers never sleep. This gives the lowest latency, and takes a whole core for each worker.";
    "workers.cpus" Restart settings.workers.cpus: List(CPU),
        "CPUs to pin the workers to, in turn. An empty list pins none.";

    "rdma.enabled" Restart settings.rdma.enabled: Boolean,
        "Whether to use HCAs at all.";
    "rdma.send_queue_depth" Restart settings.rdma.send_queue_depth: DEPTH,
        "Work requests in each link's send queue. Doubled on an HCA that is faster than 100 Gb/s, and lowered to what the HCA allows.";
    "rdma.receive_queue_depth" Restart settings.rdma.receive_queue_depth: DEPTH,
        "The most receives that one busy link has posted. Lowered to what the HCA allows.";
    "rdma.send_pool" Restart settings.rdma.send_pool_bytes: POOL,
        "The most registered memory for frames being sent, for each HCA.";
    "rdma.receive_pool" Restart settings.rdma.receive_pool_bytes: POOL,
        "The most registered memory for receives, for each HCA.";
    "rdma.wide_pool" Restart settings.rdma.wide_pool_bytes: Size(0, POOL.1),
        "The most registered memory for 64 KiB receives, for each HCA. They serve streams of large messages from another rdsd.";
    "rdma.registered_log" Restart settings.rdma.registered_log_bytes: Size(0, MAX_BUDGET_BYTES),
        "How much of the send logs is registered, so that payload goes out without another copy.";
    "rdma.huge_pages" Restart settings.rdma.huge_pages: Boolean,
        "Ask for huge pages for the pools.";
    "rdma.rnr_timer" Restart settings.rdma.rnr_timer: Time(Duration::from_micros(10), millis(100)),
        "How long a peer's HCA pauses when it finds no receive posted here. Rounded up to a time that HCAs have.";
    "rdma.ack_timeout" Restart settings.rdma.ack_timeout: Time(millis(1), millis(60_000)),
        "How long the HCA waits for an ack before it sends a packet again. The link fails after eight tries. Rounded up to 4.096 us times a power of two.";
    "rdma.traffic_class" Restart settings.rdma.traffic_class: Count(0_u8, u8::MAX),
        "The traffic class of sessions that have no type of service. On RoCE, give that of the lossless queue: four times its DSCP, plus 2 for ECN. 0 leaves the port's default.";

    "limits.sockets" Reload settings.limits.sockets: Count(1, MAX_SOCKETS),
        "Open sockets. The descriptor limit and the descriptor store may allow fewer.";
    "limits.sockets_per_user" Reload settings.limits.sockets_per_user: Count(1, MAX_SOCKETS),
        "Open sockets of one user.";
    "limits.sessions" Reload settings.limits.sessions: Count(1, MAX_SESSIONS),
        "Sessions. Each has one link for each of its paths, so this limits links too.";
    "limits.sessions_per_user" Reload settings.limits.sessions_per_user: Count(1, MAX_SESSIONS),
        "Sessions that one user's sends opened. Where dead peers fill it, those that answer are still \
         admitted, up to as many again.";
    "limits.handshakes" Reload settings.limits.handshakes: Count(1, MAX_SESSIONS),
        "Links from peers that have not yet finished their handshake. Where a key is required, a new one takes the place of the oldest.";
    "limits.send_bytes" Reload settings.limits.send_bytes: BUDGET,
        "Memory for unacknowledged messages, headers included.";
    "limits.send_bytes_per_user" Reload settings.limits.send_bytes_per_user: BUDGET,
        "Memory for one user's unacknowledged messages. A quarter is kept for live peers.";
    "limits.overflow_bytes" Reload settings.limits.overflow_bytes: BUDGET,
        "Memory for messages that wait outside full receive rings.";
    "limits.overflow_bytes_per_user" Reload settings.limits.overflow_bytes_per_user: BUDGET,
        "Memory for messages that wait outside one user's full receive rings.";
    "limits.region_bytes" Reload settings.limits.region_bytes: PINNED,
        "Memory pinned for READs and WRITEs: regions, and each offer made of one.";
    "limits.region_bytes_per_user" Reload settings.limits.region_bytes_per_user: PINNED,
        "Memory pinned for one user's regions and offers.";

    "timeouts.connect" Reload settings.timeouts.connect: Time(millis(10), HOUR),
        "The time allowed for each step of making a link, including the handshake. A READ or WRITE also waits this long for a link, and a message whose address has moved to this host for its port to be bound.";
    "timeouts.peer" Reload settings.timeouts.peer: Time(millis(100), HOUR),
        "An rdsd peer that falls silent is taken for dead, and redialled, within this time.";
    "timeouts.path" Reload settings.timeouts.path: Time(millis(40), HOUR),
        "A path that leaves something unanswered for this long is given up, if another path answers.";
    "timeouts.failback" Reload settings.timeouts.failback: Time(Duration::ZERO, HOUR),
        "How long a path that has failed must work before sessions return to it. It doubles each time that the path fails again soon, up to eight times as long.";
    "timeouts.redial" Reload settings.timeouts.redial: Time(millis(1), HOUR),
        "The longest pause between redials.";
    "timeouts.linger" Reload settings.timeouts.linger: Time(Duration::ZERO, DAY),
        "How long the daemon keeps trying to deliver the messages of a closed socket. The time does not run while they wait for a reader at a live peer.";
    "timeouts.shutdown" Reload settings.timeouts.shutdown: Time(Duration::ZERO, MAX_SHUTDOWN),
        "How long SIGTERM waits for acknowledgements.";
    "timeouts.idle_session" Reload settings.timeouts.idle_session: Time(Duration::ZERO, DAY),
        "How long a session with no link and nothing to send is kept and redialled.";

    "metrics.listen" Restart metrics_listen: Listen,
        "Where to serve Prometheus metrics over HTTP, at /metrics, to anyone who can connect.";
}

keys! {
    TENANT_KEYS for TenantSettings;

    "socket" Reload socket: TenantSocket,
        "Where its clients attach. Empty is tenants/NAME/rdsd.sock, in the main socket's directory.";
    "group" Reload group: Optional(GroupName),
        "The group that may use that socket. Empty is the daemon's own.";
    "addresses" Reload addresses: List(Network),
        "This host's addresses that it may bind. With none it has only its own loopback.";
    "ports" Reload ports: List(PortRange),
        "The ports that it may bind on those addresses, and from which port 0 chooses. An empty list allows all.";
    "sockets" Reload sockets: Optional(Count(1, MAX_SOCKETS)),
        "Its open sockets. Empty is limits.sockets_per_user.";
    "sessions" Reload sessions: Optional(Count(1, MAX_SESSIONS)),
        "The sessions that its sends opened. Empty is limits.sessions_per_user.";
    "send_bytes" Reload send_bytes: Optional(BUDGET),
        "Memory for its unacknowledged messages. Empty is limits.send_bytes_per_user.";
    "overflow_bytes" Reload overflow_bytes: Optional(BUDGET),
        "Memory for messages that wait outside its full receive rings. Empty is limits.overflow_bytes_per_user.";
    "region_bytes" Reload region_bytes: Optional(PINNED),
        "Memory pinned for its regions and offers. Empty is limits.region_bytes_per_user.";
}

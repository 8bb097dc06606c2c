//! Daemons on TCP, each on a host of its own.

use std::net::IpAddr;
use std::time::Duration;

use crate::traffic::{Exchange, Plan, Sizes, Totals};
use crate::{Daemon, DaemonBuilder, Endpoint, Host, Network, checks, wait_until};

/// A host and its daemon.
#[derive(Debug)]
pub struct Member {
    /// The daemon, which serves the host's IPv4 and IPv6 addresses by TCP.
    pub daemon: Daemon,
    /// The host.
    pub host: Host,
}

impl Member {
    /// Starts `daemon` on `host`.
    #[track_caller]
    pub fn start(host: Host, daemon: DaemonBuilder) -> Self {
        Self { daemon: daemon.on(&host).tcp(host.ipv4()).tcp(host.ipv6()).start(), host }
    }

    /// Its IPv4 address.
    pub fn ip(&self) -> IpAddr {
        self.host.ipv4()
    }

    /// A socket on its IPv4 address.
    #[track_caller]
    pub fn bind(&self, port: u16) -> Endpoint {
        self.daemon.stack().bind((self.ip(), port).into())
    }

    /// Gives the host further addresses, which the daemon's `tcp` setting must cover, and waits
    /// until it serves them.
    #[track_caller]
    pub fn add_addresses(&self, addresses: &[IpAddr]) {
        self.host.add_addresses(addresses);
        wait_until("the addresses to be served", || addresses.iter().all(|&it| self.serves(it)));
    }

    /// Takes one of those away, and waits until the daemon has noticed.
    #[track_caller]
    pub fn remove_address(&self, address: IpAddr) {
        self.host.remove_address(address);
        wait_until("the address to be given up", || !self.serves(address));
    }

    fn serves(&self, address: IpAddr) -> bool {
        self.daemon.status().addresses.iter().any(|served| served.address == address)
    }

    /// Pings `other` and waits for the pong.
    #[track_caller]
    pub fn ping(&self, other: &Self) {
        checks::ping(&self.daemon.stack(), self.ip(), other.ip());
    }

    /// Starts checked traffic with `other`, which may be this member.
    pub fn exchange(&self, other: &Self, plan: Plan) -> Exchange {
        Exchange::start(
            (&self.daemon.stack(), self.ip()),
            (&other.daemon.stack(), other.ip()),
            plan,
        )
    }
}

/// N members on one network, in ascending order of address.
#[derive(Debug)]
pub struct Cluster<const N: usize> {
    /// The members.
    pub members: [Member; N],
    /// Their network.
    pub network: Network,
}

impl<const N: usize> Cluster<N> {
    /// Starts the same daemon on each host.
    #[track_caller]
    pub fn start(daemon: DaemonBuilder) -> Self {
        let (network, hosts) = Network::with_hosts();
        Self { members: hosts.map(|host| Member::start(host, daemon.clone())), network }
    }
}

/// Traffic for a fault to land in: messages of every size, and small ones that get packed.
pub struct Load([Exchange; 2]);

impl Load {
    /// Starts it. `outage` is the longest that the traffic will be held up on purpose.
    pub fn start(one: &Member, other: &Member, outage: Duration) -> Self {
        let plans = [
            Plan::endless(2, Sizes::Mixed).paced(Duration::from_micros(200)),
            Plan::endless(1, Sizes::UpTo(512)).on_ports_from(4100),
        ];
        Self(
            plans
                .map(|plan| one.exchange(other, Plan { patience: plan.patience + outage, ..plan })),
        )
    }

    /// See [`Exchange::wait_for_progress`].
    #[track_caller]
    pub fn wait_for_progress(&self) {
        self.0.iter().for_each(Exchange::wait_for_progress);
    }

    /// See [`Exchange::finish`].
    #[track_caller]
    pub fn finish(self) -> Totals {
        self.0.into_iter().map(Exchange::finish).sum()
    }
}

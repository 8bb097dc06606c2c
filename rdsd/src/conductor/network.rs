//! The transports, and which of the host's addresses each serves.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::Instant;

use anyhow::Context;
use mio::unix::SourceFd;
use mio::{Interest, Registry};
use nix::sys::socket::{
    AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, socket,
};
use rds_proto::{Host, Transport, admin};

use super::peers::Peers;
use super::{ADDRESSES, RDMA, TCP};
use crate::addresses::{self, Addresses};
use crate::events::Topic;
use crate::link::{Connector, LinkError, Surroundings, Switchboard};
use crate::rdma::RdmaConnector;
use crate::shared::Shared;
use crate::tcp::TcpConnector;

pub(super) struct Network {
    shared: Arc<Shared>,
    /// Readable when an interface or address has changed.
    changes: OwnedFd,
    tcp: TcpConnector,
    rdma: Option<RdmaConnector>,
    on_host: Vec<Host>,
    tcp_candidates: Vec<Host>,
    /// What `tcp` names that does not exist.
    unmatched: Vec<String>,
}

fn watch_addresses() -> nix::Result<OwnedFd> {
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    let changes = socket(AddressFamily::Netlink, SockType::Raw, flags, SockProtocol::NetlinkRoute)?;
    let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
    bind(changes.as_raw_fd(), &NetlinkAddr::new(0, groups as u32))?;
    Ok(changes)
}

impl Network {
    pub fn open(
        shared: &Arc<Shared>,
        registry: &Registry,
        peers: &mut Peers,
    ) -> anyhow::Result<Self> {
        let changes = watch_addresses().context("cannot watch the host's addresses")?;
        registry.register(&mut SourceFd(&changes.as_raw_fd()), ADDRESSES, Interest::READABLE)?;
        let surroundings = |token| {
            let inbox = Arc::clone(&shared.conductor);
            registry.try_clone().map(|registry| Surroundings {
                settings: shared.settings(),
                pool: Arc::clone(&shared.storage.pool),
                events: Arc::clone(&shared.events),
                wake: Arc::new(move || inbox.wake()),
                registry,
                token,
            })
        };
        let wants_rdma = shared.settings().rdma.enabled;
        let mut network = Self {
            shared: Arc::clone(shared),
            changes,
            tcp: TcpConnector::new(surroundings(TCP)?)?,
            rdma: if wants_rdma { Some(RdmaConnector::new(surroundings(RDMA)?)) } else { None },
            on_host: Vec::new(),
            tcp_candidates: Vec::new(),
            unmatched: Vec::new(),
        };
        network.rescan(peers);
        Ok(network)
    }

    fn connectors(&mut self) -> impl Iterator<Item = &mut dyn Connector> {
        let rdma = self.rdma.as_mut().map(|rdma| rdma as &mut dyn Connector);
        rdma.into_iter().chain([&mut self.tcp as &mut dyn Connector])
    }

    /// Reads the host's addresses afresh.
    pub fn rescan(&mut self, peers: &mut Peers) {
        // ENOBUFS only says that notices were lost, and the scan makes up for any.
        while matches!(
            recv(self.changes.as_raw_fd(), &mut [], MsgFlags::MSG_TRUNC),
            Ok(_) | Err(nix::Error::ENOBUFS)
        ) {}
        let events = &self.shared.events;
        let configured = match addresses::scan() {
            Ok(configured) => configured,
            Err(error) => {
                let text = format_args!("cannot read the host's addresses: {error}");
                return events.warn(Topic::Daemon, "rdsd", text);
            }
        };
        self.on_host = configured.iter().filter_map(|entry| entry.host).collect();
        self.tcp_candidates.clear();
        let known = std::mem::take(&mut self.unmatched);
        for selector in &self.shared.settings().tcp {
            match addresses::select(selector, &configured) {
                Ok(hosts) => self.tcp_candidates.extend(hosts),
                Err(problem) => {
                    if !known.contains(&problem) {
                        events.warn(Topic::Daemon, "rdsd", &problem);
                    }
                    self.unmatched.push(problem);
                }
            }
        }
        self.serve(peers);
    }

    /// Has each transport listen where it can, and publishes the result.
    pub fn serve(&mut self, peers: &mut Peers) {
        let mut addresses = Addresses {
            on_host: self.on_host.iter().copied().collect(),
            loopback_is_split: Addresses::splits_loopback(&self.tcp_candidates),
            ..Addresses::default()
        };
        let mut add = |transport, served: Vec<(Host, Option<String>)>| {
            let entries = served.into_iter().map(|(host, device)| (host, (transport, device)));
            addresses.networked.extend(entries);
        };
        add(Transport::Tcp, self.tcp.serve(&self.tcp_candidates, peers));
        if let Some(rdma) = &mut self.rdma {
            let is_left =
                |host: &Host| !host.ip().is_loopback() && !self.tcp_candidates.contains(host);
            let candidates: Vec<Host> = self.on_host.iter().copied().filter(is_left).collect();
            add(Transport::Rdma, rdma.serve(&candidates, peers));
            let registrars = rdma.registrars(&candidates);
            *self.shared.remote.registrars.write() = registrars;
        }
        let before = self.shared.addresses.read().clone();
        if before == addresses {
            return;
        }
        let events = &self.shared.events;
        for host in before.networked.keys().filter(|host| !addresses.networked.contains_key(host)) {
            events.note(Topic::Device, host, "no longer served");
        }
        for (host, served @ (transport, device)) in &addresses.networked {
            if before.networked.get(host) != Some(served) {
                let on = device.as_ref().map(|device| format!(" on {device}")).unwrap_or_default();
                events.note(Topic::Device, host, format_args!("served by {transport}{on}"));
            }
        }
        *self.shared.addresses.write() = addresses;
        self.shared.routing_version.fetch_add(1, Release);
        peers.review_links(Instant::now());
    }

    /// Lets the transports work and dials what is due. Returns their next deadline.
    pub fn poll(&mut self, now: Instant, peers: &mut Peers) -> Option<Instant> {
        while let Some((key, worker)) = peers.take_due(now) {
            let transport = self.shared.addresses.read().transport(key.local);
            match (transport, &mut self.rdma) {
                _ if !self.shared.settings().allows(key.remote.ip()) => {
                    peers.failed(key, LinkError::lost("the peer is outside the allow-list"));
                }
                (Some(Transport::Tcp), _) => self.tcp.dial(key, worker, now, peers),
                (Some(Transport::Rdma), Some(rdma)) => rdma.dial(key, worker, now, peers),
                _ => peers
                    .failed(key, LinkError::lost("the local address has no transport just now")),
            }
        }
        self.connectors().filter_map(|connector| connector.poll(now, peers)).min()
    }

    pub fn reconfigure(&mut self, peers: &mut Peers) {
        let settings = self.shared.settings();
        self.connectors().for_each(|connector| connector.reconfigure(Arc::clone(&settings)));
        self.rescan(peers);
    }

    /// Why some of what `tcp` names is not served.
    pub fn tcp_problems(&self) -> Vec<String> {
        let mut status = admin::Status { problems: self.unmatched.clone(), ..Default::default() };
        self.tcp.report(&mut status);
        status.problems
    }

    pub fn report(&self, status: &mut admin::Status) {
        status.problems.extend(self.tcp_problems());
        self.rdma.iter().for_each(|rdma| rdma.report(status));
        let addresses = self.shared.addresses.read();
        let loopback =
            [Host::new(Ipv4Addr::LOCALHOST.into(), 0), Host::new(Ipv6Addr::LOCALHOST.into(), 0)];
        let local =
            loopback.into_iter().filter(|&h| addresses.transport(h) == Some(Transport::Local));
        let local = local.map(|host| (host, (Transport::Local, None)));
        let served = addresses.networked.clone().into_iter().chain(local);
        status.addresses.extend(served.map(|(host, (transport, device))| admin::Address {
            address: host.ip(),
            scope: host.scope(),
            transport,
            device,
        }));
    }
}

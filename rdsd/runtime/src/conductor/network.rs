//! The transports, and which of the host's addresses each of them serves.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context as _;
use mio::unix::SourceFd;
use mio::{Interest, Registry};
use nix::sys::socket::{
    AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, socket,
};
use rds_proto::wire::Violation;
use rds_proto::{Host, Transport, admin};
use rdsd_base::{Admission, Link, LinkError, LinkId, Peer};
use rdsd_engine::{Addresses, Conductor, Dial, Peers};
use rdsd_store::{SessionKey, WorkerId};
use rdsd_transport::{
    Connector, Context, Notifier, NotifierId, RdmaConnector, Served, TcpConnector,
};

use super::{ADDRESSES, RDMA, TCP};
use crate::interfaces::{self, Missing};
use crate::post::{Mail, Post};
use crate::settings::{Selector, Settings};

pub(super) struct Network {
    post: Arc<Post>,
    /// It is readable when an interface or an address has changed.
    changes: OwnedFd,
    tcp: TcpConnector,
    rdma: Option<RdmaConnector>,
    tcp_selectors: Vec<Selector>,
    on_host: Vec<Host>,
    tcp_candidates: Vec<Host>,
    /// What the selectors name that does not exist.
    missing: Vec<Missing>,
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
        settings: &Settings,
        post: &Arc<Post>,
        registry: &Registry,
        engine: &mut Conductor,
    ) -> anyhow::Result<Self> {
        let changes = watch_addresses().context("cannot watch the host's addresses")?;
        registry.register(&mut SourceFd(&changes.as_raw_fd()), ADDRESSES, Interest::READABLE)?;
        let context = |token| {
            let to_wake = Arc::clone(post);
            registry.try_clone().map(|registry| Context {
                settings: Arc::new(settings.for_transports()),
                pool: Arc::clone(engine.pool()),
                events: post.clone(),
                registry,
                token,
                worker_registries: post.worker_registries.clone(),
                wake: Arc::new(move || to_wake.conductor.wake()),
                registrations: post.registrations.clone(),
            })
        };
        let rdma = settings.rdma.enabled.then(|| context(RDMA).and_then(RdmaConnector::new));
        let mut network = Self {
            post: Arc::clone(post),
            changes,
            tcp: TcpConnector::new(context(TCP)?)?,
            rdma: rdma.transpose()?,
            tcp_selectors: settings.tcp.clone(),
            on_host: Vec::new(),
            tcp_candidates: Vec::new(),
            missing: Vec::new(),
        };
        network.rescan(engine);
        Ok(network)
    }

    /// Reads the host's addresses afresh.
    pub fn rescan(&mut self, engine: &mut Conductor) {
        // ENOBUFS only says that notices were lost, and the scan makes up for any that were.
        while matches!(
            recv(self.changes.as_raw_fd(), &mut [], MsgFlags::MSG_TRUNC),
            Ok(_) | Err(nix::Error::ENOBUFS)
        ) {}
        let configured = match interfaces::scan() {
            Ok(configured) => configured,
            Err(error) => {
                return self.post.warn(format!("cannot read the host's addresses: {error}"));
            }
        };
        self.on_host = configured.iter().filter_map(|entry| entry.host).collect();
        self.tcp_candidates.clear();
        let known = std::mem::take(&mut self.missing);
        for selector in &self.tcp_selectors {
            match interfaces::select(selector, &configured) {
                Ok(hosts) => self.tcp_candidates.extend(hosts),
                Err(missing) => {
                    if !known.contains(&missing) {
                        self.post.warn(&missing);
                    }
                    self.missing.push(missing);
                }
            }
        }
        self.serve(engine);
    }

    /// Has each transport listen where it can, and tells the engine the result.
    pub fn serve(&mut self, engine: &mut Conductor) {
        let is_loopback = |host: &Host| interfaces::is_loopback_v4(host.ip());
        let mut addresses = Addresses {
            on_host: self.on_host.iter().copied().collect(),
            loopback_is_split: self.tcp_candidates.iter().any(is_loopback),
            ..Addresses::default()
        };
        let mut add = |transport, served: Vec<Served>| {
            let entries = served.into_iter().map(|(host, device)| (host, (transport, device)));
            addresses.networked.extend(entries);
        };
        let relay = &mut Relay { peers: &mut engine.peers, post: &self.post };
        add(Transport::Tcp, self.tcp.serve(&self.tcp_candidates, relay));
        if let Some(rdma) = &mut self.rdma {
            let is_left =
                |host: &Host| !host.ip().is_loopback() && !self.tcp_candidates.contains(host);
            let candidates: Vec<Host> = self.on_host.iter().copied().filter(is_left).collect();
            add(Transport::Rdma, rdma.serve(&candidates, relay));
            engine.set_registrars(rdma.registrars(&candidates));
        }
        engine.set_addresses(addresses, Instant::now());
    }

    /// Dials what is due and lets the transports work. Returns their next deadline.
    pub fn poll(&mut self, now: Instant, peers: &mut Peers) -> Option<Instant> {
        let relay = &mut Relay { peers, post: &self.post };
        while let Some(Dial { key, transport, worker }) = relay.peers.take_dial(now) {
            match self.rdma.as_mut().filter(|_| transport == Transport::Rdma) {
                Some(rdma) => rdma.dial(key, worker, now, relay),
                None => self.tcp.dial(key, worker, now, relay),
            }
        }
        let rdma_deadline = self.rdma.as_mut().and_then(|rdma| rdma.poll(now, relay));
        [rdma_deadline, self.tcp.poll(now, relay)].into_iter().flatten().min()
    }

    pub fn reconfigure(&mut self, settings: &Settings, engine: &mut Conductor) {
        let for_transports = Arc::new(settings.for_transports());
        self.rdma.iter_mut().for_each(|rdma| rdma.reconfigure(Arc::clone(&for_transports)));
        self.tcp.reconfigure(for_transports);
        self.tcp_selectors.clone_from(&settings.tcp);
        self.rescan(engine);
    }

    /// Why some of what the selectors name is not served.
    pub fn tcp_problems(&self) -> Vec<String> {
        let problems = self.missing.iter().map(Missing::to_string).collect();
        let mut status = admin::Status { problems, ..Default::default() };
        self.tcp.report(&mut status);
        status.problems
    }

    pub fn report(&self, addresses: Addresses, status: &mut admin::Status) {
        status.problems.extend(self.tcp_problems());
        self.rdma.iter().for_each(|rdma| rdma.report(status));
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

/// Passes what a connector says on to the engine, with the time, or to a worker.
struct Relay<'a> {
    peers: &'a mut Peers,
    post: &'a Post,
}

impl rdsd_transport::Conductor for Relay<'_> {
    fn admit(&mut self, key: SessionKey) -> Admission {
        self.peers.admit(key, Instant::now())
    }

    fn established(&mut self, key: SessionKey, id: LinkId, link: Box<dyn Link>) {
        self.peers.established(key, id, link, Instant::now());
    }

    fn failed(&mut self, key: SessionKey, error: LinkError) {
        self.peers.failed(key, error, Instant::now());
    }

    fn lost(&mut self, key: SessionKey, id: LinkId, error: LinkError) {
        self.peers.lost(key, id, error);
    }

    fn peer(&self, key: SessionKey) -> Option<Peer> {
        self.peers.peer(key)
    }

    fn knocked(&mut self, key: SessionKey) {
        self.peers.knocked(key, Instant::now());
    }

    fn violation(&mut self, remote: Host, violation: Violation) {
        self.peers.violation(remote, violation);
    }

    fn add_notifier(&mut self, worker: WorkerId, id: NotifierId, notifier: Box<dyn Notifier>) {
        self.post.send(worker, Mail::AddNotifier(id, notifier));
    }

    fn remove_notifier(&mut self, worker: WorkerId, id: NotifierId) {
        self.post.send(worker, Mail::RemoveNotifier(id));
    }
}

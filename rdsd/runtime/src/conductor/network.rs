//! The transports, and which of the host's addresses each of them serves.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context as _;
use mio::unix::SourceFd;
use mio::{Interest, Registry};
use rds_proto::wire::Violation;
use rds_proto::{Host, Transport, admin};
use rdsd_base::{Admission, Link, LinkError, LinkId, Peer};
use rdsd_engine::{Addresses, Conductor, Dial, Lookout as _, Peers};
use rdsd_store::{SessionKey, WorkerId};
use rdsd_transport::{
    Connector, Context, Notifier, NotifierId, RdmaConnector, Served, TcpConnector,
};

use super::lookout::Lookout;
use super::newcomers::Newcomers;
use super::{ADDRESSES, RDMA, TCP};
use crate::interfaces::{self, Missing};
use crate::netlink::{Configured, Kernel};
use crate::post::{Mail, Post};
use crate::settings::{Selector, Settings};

pub(super) struct Network {
    post: Arc<Post>,
    lookout: Arc<Lookout>,
    kernel: Kernel,
    has_scan_failed: bool,
    newcomers: Newcomers,
    tcp: TcpConnector,
    rdma: Option<RdmaConnector>,
    tcp_selectors: Vec<Selector>,
    configured: Vec<Configured>,
    /// Those of them that are not tentative.
    on_host: BTreeSet<Host>,
    tcp_candidates: Vec<Host>,
    /// What the selectors name that does not exist.
    missing: Vec<Missing>,
}

impl Network {
    pub fn open(
        settings: &Settings,
        post: &Arc<Post>,
        registry: &Registry,
        engine: &mut Conductor,
    ) -> anyhow::Result<Self> {
        let lookout = Lookout::open(Arc::clone(post));
        let lookout = Arc::new(lookout.context("cannot watch the host's addresses")?);
        let notices = &mut SourceFd(&lookout.as_fd().as_raw_fd());
        registry.register(notices, ADDRESSES, Interest::READABLE)?;
        engine.set_lookout(lookout.clone());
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
            lookout,
            kernel: Kernel::open().context("cannot read the host's addresses")?,
            has_scan_failed: false,
            newcomers: Newcomers::default(),
            tcp: TcpConnector::new(context(TCP)?)?,
            rdma: rdma.transpose()?,
            tcp_selectors: settings.tcp.clone(),
            configured: Vec::new(),
            on_host: BTreeSet::new(),
            tcp_candidates: Vec::new(),
            missing: Vec::new(),
        };
        network.rescan(engine);
        Ok(network)
    }

    /// Reads the host's addresses afresh, if a change has been announced.
    pub fn catch_up(&mut self, engine: &mut Conductor) {
        if self.lookout.has_news() {
            self.rescan(engine);
        }
    }

    /// Finds new HCAs, and tries again whatever has failed.
    pub fn tick(&mut self, engine: &mut Conductor) {
        if self.has_scan_failed { self.rescan(engine) } else { self.serve(engine) }
    }

    fn rescan(&mut self, engine: &mut Conductor) {
        Arc::clone(&self.lookout).scanning(|| {
            let scanned = interfaces::scan(&mut self.kernel, &self.configured);
            self.has_scan_failed = scanned.is_err();
            match scanned {
                Ok(configured) => self.take_addresses(configured),
                Err(error) => self.post.warn(format!("cannot read the host's addresses: {error}")),
            }
            self.serve(engine);
        });
    }

    fn take_addresses(&mut self, configured: Vec<Configured>) {
        let usable = configured.iter().filter(|it| !it.is_tentative).map(|it| it.host).collect();
        let before = std::mem::replace(&mut self.on_host, usable);
        // Those of the first scan are not new.
        if !std::mem::replace(&mut self.configured, configured).is_empty() {
            self.newcomers.expect(self.on_host.difference(&before).copied(), Instant::now());
        }
        self.tcp_candidates.clear();
        let known = std::mem::take(&mut self.missing);
        for selector in &self.tcp_selectors {
            match interfaces::select(selector, &self.configured, &self.kernel) {
                Ok(hosts) => self.tcp_candidates.extend(hosts),
                Err(missing) => {
                    if !known.contains(&missing) {
                        self.post.warn(&missing);
                    }
                    self.missing.push(missing);
                }
            }
        }
    }

    /// Answers what workers have asked, and says when to look again for the rest. All addresses are
    /// read only if one has really changed, whatever clients ask.
    pub fn answer_questions(&mut self, engine: &mut Conductor) -> Option<Instant> {
        let questions = self.lookout.take_questions();
        if !questions.is_empty() {
            self.catch_up(engine);
        }
        for (host, then) in questions {
            if !self.on_host.contains(&host) && !self.has_scan_failed && self.kernel.has_ipv6(host)
            {
                self.rescan(engine);
            }
            if self.lacks_hca(host, engine) && self.rdma.as_mut().is_some_and(|it| it.has_hca()) {
                self.newcomers.add((host, then));
            } else {
                then();
            }
        }
        self.look_for_newcomers(engine);
        self.newcomers.deadline()
    }

    fn look_for_newcomers(&mut self, engine: &mut Conductor) {
        let start = Instant::now();
        let due = self.newcomers.due(start);
        let Some(rdma) = self.rdma.as_mut().filter(|_| !due.is_empty()) else { return };
        if due.iter().filter(|&&host| rdma.look_for(host)).count() > 0 {
            self.serve(engine);
        }
        let lacking: BTreeSet<_> =
            due.into_iter().filter(|&it| self.lacks_hca(it, engine)).collect();
        self.newcomers.conclude(start, |host| lacking.contains(&host));
    }

    fn is_left_to_rdma(&self, host: Host) -> bool {
        !host.ip().is_loopback() && !self.tcp_candidates.contains(&host)
    }

    fn lacks_hca(&self, host: Host, engine: &Conductor) -> bool {
        self.on_host.contains(&host) && self.is_left_to_rdma(host) && !engine.serves(host)
    }

    /// Has each transport listen where it can, and tells the engine the result.
    fn serve(&mut self, engine: &mut Conductor) {
        let is_loopback = |host: &Host| interfaces::is_loopback_v4(host.ip());
        let mut addresses = Addresses {
            on_host: self.on_host.clone(),
            loopback_is_split: self.tcp_candidates.iter().any(is_loopback),
            ..Addresses::default()
        };
        let mut add = |transport, served: Vec<Served>| {
            let entries = served.into_iter().map(|(host, device)| (host, (transport, device)));
            addresses.networked.extend(entries);
        };
        let candidates: Vec<Host> =
            self.on_host.iter().copied().filter(|&host| self.is_left_to_rdma(host)).collect();
        let relay = &mut Relay { peers: &mut engine.peers, post: &self.post };
        add(Transport::Tcp, self.tcp.serve(&self.tcp_candidates, relay));
        if let Some(rdma) = &mut self.rdma {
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

    /// Why some addresses that are there, and that the selectors name, are not served.
    pub fn tcp_problems(&self) -> Vec<String> {
        let mut status = admin::Status::default();
        self.tcp.report(&mut status);
        status.problems
    }

    pub fn report(&self, addresses: Addresses, status: &mut admin::Status) {
        status.problems.extend(self.missing.iter().map(Missing::to_string));
        self.tcp.report(status);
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

//! The transports, and which of the host's addresses each of them serves.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context as _;
use mio::unix::SourceFd;
use mio::{Interest, Registry};
use rds_proto::wire::path_flag;
use rds_proto::{Host, Transport, admin};
use rdsd_base::Decision;
use rdsd_engine::{Addresses, Conductor, Dial, Lookout as _, Peers};
use rdsd_transport::{Connector, Context, RdmaConnector, TcpCalls, TcpConnector};

use super::lapsed::Lapsed;
use super::lookout::Lookout;
use super::newcomers::Newcomers;
use super::outlets::{self, Item};
use super::relay::Relay;
use super::{ADDRESSES, RDMA, TCP};
use crate::interfaces::{self, Missing, Purpose};
use crate::netlink::{Configured, Kernel};
use crate::post::Post;
use crate::settings::{Selector, Settings};

pub(super) struct Network {
    post: Arc<Post>,
    lookout: Arc<Lookout>,
    kernel: Kernel,
    has_scan_failed: bool,
    newcomers: Newcomers,
    tcp: TcpConnector,
    tcp_calls: TcpCalls,
    rdma: Option<RdmaConnector>,
    settings: Settings,
    configured: Vec<Configured>,
    /// Those of them that are not tentative.
    on_host: BTreeSet<Host>,
    tcp_candidates: Vec<Host>,
    path_items: Vec<Item>,
    lapsed: Lapsed,
    /// The addresses that an HCA serves. With paths, one stays among them while its HCA is away.
    rdma_hosts: BTreeSet<Host>,
    /// The interfaces of paths, and whether each had a carrier when the engine was last told.
    carriers: BTreeSet<(u32, bool)>,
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
            tcp_calls: TcpCalls::new(context(TCP)?)?,
            rdma: rdma.transpose()?,
            settings: settings.clone(),
            configured: Vec::new(),
            on_host: BTreeSet::new(),
            tcp_candidates: Vec::new(),
            path_items: Vec::new(),
            lapsed: Lapsed::default(),
            rdma_hosts: engine.former_rdma_hosts(),
            carriers: BTreeSet::new(),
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
        if self.has_scan_failed || self.lapsed.has_overdue() {
            self.rescan(engine)
        } else {
            self.serve(engine)
        }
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

    fn take_addresses(&mut self, mut configured: Vec<Configured>) {
        if self.settings.has_paths() {
            self.lapsed.keep(&self.configured, &mut configured, &mut self.kernel);
        } else {
            self.lapsed = Lapsed::default();
        }
        let usable = configured.iter().filter(|it| !it.is_tentative).map(|it| it.host).collect();
        let before = std::mem::replace(&mut self.on_host, usable);
        // Those of the first scan are not new.
        if !std::mem::replace(&mut self.configured, configured).is_empty() {
            self.newcomers.expect(self.on_host.difference(&before).copied(), Instant::now());
        }
        let known = std::mem::take(&mut self.missing);
        let mut select = |selector, purpose| {
            interfaces::select((selector, purpose), &self.configured, &self.kernel).unwrap_or_else(
                |missing| {
                    if !known.contains(&missing) {
                        self.post.warn(&missing);
                    }
                    self.missing.push(missing);
                    Vec::new()
                },
            )
        };
        self.tcp_candidates =
            self.settings.tcp.iter().flat_map(|it| select(it, Purpose::Tcp)).collect();
        let item = |selector| {
            let mut hosts = select(selector, Purpose::Paths);
            hosts.retain(|host| !host.is_link_local());
            Item { selector: selector.clone(), hosts }
        };
        self.path_items = self.settings.paths.iter().map(item).collect();
    }

    /// Answers what workers have asked, and says when to look again for the rest. All addresses are
    /// read only if one has really changed, whatever clients ask.
    pub fn answer_questions(&mut self, engine: &mut Conductor) -> Option<Instant> {
        let has_changed = |&(interface, had_carrier): &(u32, bool)| {
            self.kernel.has_carrier(interface) != had_carrier
        };
        if self.lookout.take_doubt() && self.carriers.iter().any(has_changed) {
            self.rescan(engine);
        }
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
        let candidates: Vec<Host> =
            self.on_host.iter().copied().filter(|&host| self.is_left_to_rdma(host)).collect();
        let relay = &mut Relay { peers: &mut engine.peers, post: &self.post };
        let on_hca = self.rdma.as_mut().map_or(Vec::new(), |rdma| rdma.serve(&candidates, relay));
        let on_hca = BTreeMap::from_iter(on_hca);
        self.rdma_hosts
            .retain(|host| self.settings.has_paths() && candidates.binary_search(host).is_ok());
        self.rdma_hosts.extend(on_hca.keys());

        // A link-local address has no standby, and so no way back to RDMA.
        let falling_back =
            self.rdma_hosts.iter().filter(|it| self.settings.tcp_fallback && !it.is_link_local());
        let wanted: Vec<_> = self.tcp_candidates.iter().chain(falling_back).copied().collect();
        let mut on_tcp: Vec<_> =
            self.tcp.serve(&wanted, relay).into_iter().map(|(host, _)| host).collect();
        let tcp = on_tcp.iter().map(|&host| (host, (Transport::Tcp, None)));
        let rdma = self
            .rdma_hosts
            .iter()
            .map(|&it| (it, (Transport::Rdma, on_hca.get(&it).cloned().flatten())));
        addresses.networked.extend(tcp.chain(rdma));

        let named = self.path_items.iter().flat_map(|item| &item.hosts);
        let called = on_tcp.iter().chain(named.filter(|_| self.settings.tcp_fallback));
        let called = called.filter(|host| self.settings.has_paths() && !host.is_link_local());
        let called = self.tcp_calls.serve(&called.copied().collect::<Vec<_>>(), relay);
        if self.settings.has_paths() {
            on_tcp.extend(called.into_iter().map(|(host, _)| host));
            let mut flags: BTreeMap<_, _> =
                on_tcp.into_iter().map(|host| (host, path_flag::TCP)).collect();
            for host in &self.rdma_hosts {
                let outage = if on_hca.contains_key(host) { 0 } else { path_flag::NO_HCA };
                *flags.entry(*host).or_default() |= path_flag::RDMA | outage;
            }
            outlets::describe(
                &mut addresses,
                flags,
                (&self.path_items, &self.configured),
                &mut self.kernel,
            );
        }
        self.carriers = outlets::carriers(&addresses);
        if let Some(rdma) = &mut self.rdma {
            engine.set_registrars(rdma.registrars(&candidates));
        }
        engine.set_addresses(addresses, Instant::now());
    }

    /// Dials what is due and lets the transports work. Returns their next deadline.
    pub fn poll(&mut self, now: Instant, engine: &mut Conductor) -> Option<Instant> {
        let deadline = self.poll_transports(now, &mut engine.peers);
        if !self.rdma.as_mut().is_some_and(RdmaConnector::take_loss) {
            return deadline;
        }
        self.serve(engine);
        Some(now)
    }

    fn poll_transports(&mut self, now: Instant, peers: &mut Peers) -> Option<Instant> {
        let relay = &mut Relay { peers, post: &self.post };
        while let Some(Dial { link, worker }) = relay.peers.take_dial(now) {
            match (link.path.transport, &mut self.rdma) {
                (Transport::Rdma, Some(rdma)) => rdma.dial(link, worker, now, relay),
                (Transport::Rdma, None) => relay.peers.failed(link, Decision::NoHca.into(), now),
                _ if link.call.is_some() => self.tcp_calls.dial(link, worker, now, relay),
                _ => self.tcp.dial(link, worker, now, relay),
            }
        }
        let rdma_deadline = self.rdma.as_mut().and_then(|rdma| rdma.poll(now, relay));
        [rdma_deadline, self.tcp.poll(now, relay), self.tcp_calls.poll(now, relay)]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn reconfigure(&mut self, settings: &Settings, engine: &mut Conductor) {
        let for_transports = Arc::new(settings.for_transports());
        self.rdma.iter_mut().for_each(|rdma| rdma.reconfigure(Arc::clone(&for_transports)));
        self.tcp_calls.reconfigure(Arc::clone(&for_transports));
        self.tcp.reconfigure(for_transports);
        self.settings.clone_from(settings);
        self.rescan(engine);
    }

    /// Drains an address or those of an interface, or undoes that.
    pub fn drain(
        &mut self,
        target: &str,
        is_drained: bool,
        engine: &mut Conductor,
    ) -> admin::Drained {
        self.catch_up(engine);
        let outlets = engine.addresses().outlets;
        if is_drained && !self.settings.has_paths() {
            return Err(
                "sessions have no other path to take: neither paths nor tcp_fallback is set".into(),
            );
        }
        let mut hosts = match target.parse::<IpAddr>() {
            Ok(ip) => vec![Host::from(ip)],
            Err(_) => {
                let selector = (&Selector::Interface(target.to_owned()), Purpose::Paths);
                interfaces::select(selector, &self.configured, &self.kernel).map_err(|_| {
                    format!("{target:?} is neither an address nor an interface of this host")
                })?
            }
        };
        hosts.retain(|host| {
            !host.is_link_local() && (outlets.contains_key(host) || engine.drained().contains(host))
        });
        if hosts.is_empty() {
            return Err(format!("no path starts at {target:?}"));
        }
        engine.drain(&hosts, is_drained, Instant::now()).map_err(|error| error.to_string())?;
        Ok(hosts.into_iter().map(Host::ip).collect())
    }

    /// Why some addresses that are there, and that the selectors name, are not served.
    pub fn tcp_problems(&self) -> Vec<String> {
        let mut status = admin::Status::default();
        self.tcp.report(&mut status);
        self.tcp_calls.report(&mut status);
        status.problems
    }

    pub fn report(&self, addresses: Addresses, status: &mut admin::Status) {
        status.problems.extend(self.missing.iter().map(Missing::to_string));
        status.tcp_fallback = self.settings.tcp_fallback;
        status.path_addresses = addresses.paths.iter().map(|host| host.ip()).collect();
        // An item is at fault only if none of its addresses can be used.
        let is_usable = |host: &Host| addresses.outlets.contains_key(host);
        let unusable = self.path_items.iter().filter(|item| !item.hosts.iter().any(is_usable));
        status.problems.extend(unusable.filter_map(|item| item.hosts.first()).map(|host| {
            format!("path address {host} has no transport: give it an HCA, or add it to tcp")
        }));
        self.tcp.report(status);
        self.tcp_calls.report(status);
        self.rdma.iter().for_each(|rdma| rdma.report(status));
        Self::list_addresses(&addresses, status);
    }

    pub fn list_addresses(addresses: &Addresses, status: &mut admin::Status) {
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

//! RDS over RC queue pairs. `docs/rdma.md` describes how HCAs, pools and the CM are used.
//!
//! [`RdmaConnector`] runs on the conductor and routes events to `devices`, `listeners` and
//! `connections`. Workers see only `link`, with its `queues`, and `notifier`.

mod chunks;
mod connections;
mod crossing;
mod devices;
mod established;
mod fault;
mod hca;
mod link;
mod listeners;
mod memlock;
mod notifier;
mod queues;
mod registrar;
mod routes;
mod teardown;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use mio::Interest;
use mio::unix::SourceFd;
use rds_proto::{Host, admin};
use rds_verbs::{AsyncEvent, CmChannel, CmEvent, CmEventKind, Device, DeviceId};
use rdsd_base::{LinkId, LinkKey, Registrar, Topic};
use rdsd_queues::Wake;
use rdsd_store::WorkerId;

use self::connections::{Connections, EventContext};
use self::devices::Devices;
use self::fault::RdmaFault;
use self::listeners::Listeners;
use self::routes::Routes;
use crate::{Conductor, Connector, Context, Served, Settings};

/// The most CM events handled in one poll, so that a flood of requests cannot hold up the
/// conductor's other work.
const EVENTS_PER_POLL: usize = 64;

/// A token for a CM id, a queue pair or a notifier. None is used twice, so a late event can never
/// be taken for a newer object's. 0 is left for ids whose events do not matter.
fn next_token() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

/// Why no HCA at all can be used.
#[derive(Debug, thiserror::Error)]
enum ScanError {
    #[error("cannot list devices: {0}")]
    List(rds_verbs::Error),
    #[error(
        "cannot open /dev/infiniband/rdma_cm ({0}): load rdma_ucm, and check the device's \
         permissions"
    )]
    OpenCm(rds_verbs::Error),
    #[error("cannot watch the CM: {0}")]
    WatchCm(io::Error),
}

/// Makes RDMA links.
pub struct RdmaConnector {
    connections: Connections,
    listeners: Listeners,
    devices: Devices,
    /// The CM's event channel, which cannot be made until the host has a device.
    channel: Option<CmChannel>,
    context: Context,
    problem: Option<ScanError>,
    has_scanned: bool,
    has_lost_device: bool,
}

impl RdmaConnector {
    /// Makes a connector that has no devices yet. They are opened by the first
    /// [`Connector::serve`].
    ///
    /// Call [`rds_verbs::allow_destroy_after_unplug`] first, before any thread starts.
    pub fn new(context: Context) -> io::Result<Self> {
        Ok(Self {
            connections: Connections::new(Routes::start(&context.wake)?),
            listeners: Listeners::default(),
            devices: Devices::default(),
            channel: None,
            context,
            problem: None,
            has_scanned: false,
            has_lost_device: false,
        })
    }

    /// The registrar of the HCA that serves each of `hosts`, for those that one serves.
    pub fn registrars(&mut self, hosts: &[Host]) -> BTreeMap<Host, Arc<dyn Registrar>> {
        let registrar_of = |&host: &Host| {
            let (device, _) = self.listeners.hca_port(host)?;
            Some((host, self.devices.get(device)?.registrar.clone() as Arc<dyn Registrar>))
        };
        hosts.iter().filter_map(registrar_of).collect()
    }

    /// Whether an HCA has gone since the last call, so that [`Connector::serve`] is due.
    pub fn take_loss(&mut self) -> bool {
        std::mem::take(&mut self.has_lost_device)
    }

    /// Whether any HCA is open.
    pub fn has_hca(&mut self) -> bool {
        self.devices.open().next().is_some()
    }

    /// Whether an HCA has just got `host`, so that [`Connector::serve`] would listen there.
    pub fn look_for(&mut self, host: Host) -> bool {
        let Self { channel, listeners, devices, .. } = self;
        channel.as_ref().is_some_and(|channel| listeners.look_for(host, channel, devices))
    }

    /// Calls `step` with the connections and with all that they need to handle an event.
    fn step<T>(
        &mut self,
        now: Instant,
        conductor: &mut dyn Conductor,
        step: impl FnOnce(&mut Connections, &mut EventContext) -> T,
    ) -> T {
        let cx = &mut EventContext {
            context: &self.context,
            devices: &mut self.devices,
            conductor,
            now,
        };
        step(&mut self.connections, cx)
    }

    fn scan_devices(
        &mut self,
        now: Instant,
        conductor: &mut dyn Conductor,
    ) -> Result<(), ScanError> {
        let first = !std::mem::replace(&mut self.has_scanned, true);
        let listed = Device::list().map_err(ScanError::List)?;
        for device in self.devices.missing_from(&listed) {
            self.remove_device(device, now, conductor);
            self.devices.forget(device);
        }
        if listed.is_empty() {
            if first {
                self.context.events.note(Topic::Device, "RDMA", "no HCA; one added later is used");
            }
            return Ok(());
        }
        // Devices come before the channel. Making the channel opens a device inside librdmacm, and
        // the removal of that device would wait for ever unless we held it and could let it go.
        if self.devices.open_new(&listed, &self.context) {
            self.listeners.recheck_all();
        }
        self.devices.open().for_each(|hca| hca.scan(&self.context));
        if self.channel.is_none() {
            self.channel = Some(self.open_channel()?);
        }
        Ok(())
    }

    fn open_channel(&self) -> Result<CmChannel, ScanError> {
        let channel = CmChannel::new().map_err(ScanError::OpenCm)?;
        let source = &mut SourceFd(&channel.as_raw_fd());
        let registered =
            self.context.registry.register(source, self.context.token, Interest::READABLE);
        registered.map(|()| channel).map_err(ScanError::WatchCm)
    }

    /// Ends the listeners, attempts and links that use a device.
    fn end_all_on_device(
        &mut self,
        device: DeviceId,
        fault: RdmaFault,
        now: Instant,
        conductor: &mut dyn Conductor,
    ) {
        self.has_lost_device = true;
        self.listeners.close_device(device);
        self.connections.established.finish_device(device);
        self.step(now, conductor, |connections, cx| {
            connections.end_where(
                |_, hca_port| hca_port.is_some_and(|(on, _)| on == device),
                fault,
                cx,
            );
        });
    }

    fn remove_device(&mut self, device: DeviceId, now: Instant, conductor: &mut dyn Conductor) {
        let fault = RdmaFault::DeviceRemoved { device: self.devices.name(device).into() };
        self.end_all_on_device(device, fault, now, conductor);
        self.devices.remove(device, &self.context, conductor);
    }

    fn cm_event(&mut self, event: CmEvent, now: Instant, conductor: &mut dyn Conductor) {
        let id = LinkId(event.token);
        let cm = self.connections.cm(id);
        let listener = if cm.is_none() { self.listeners.address_of(event.token) } else { None };
        match (event.kind, listener) {
            (CmEventKind::DeviceRemoval, _) => {
                let hca_port =
                    cm.map_or_else(|| self.listeners.hca_port(listener?.0), |cm| cm.device());
                if let Some((device, _)) = hca_port {
                    self.remove_device(device, now, conductor);
                }
                self.step(now, conductor, |all, cx| {
                    all.end(id, RdmaFault::DeviceRemoval.into(), cx)
                });
            }
            (CmEventKind::ConnectRequest(request), Some(listener)) => {
                self.step(now, conductor, |all, cx| all.request(listener, request, cx));
            }
            (CmEventKind::ConnectRequest(request), None) => connections::refuse(request.id),
            (CmEventKind::AddressChange, Some((local, _))) => self.listeners.close(local),
            (kind, _) => self.step(now, conductor, |all, cx| all.event(id, kind, cx)),
        }
    }

    fn async_event(
        &mut self,
        (device, event): (DeviceId, AsyncEvent),
        now: Instant,
        conductor: &mut dyn Conductor,
    ) {
        let (events, name) = (&self.context.events, self.devices.name(device));
        match event {
            AsyncEvent::QueuePairFailed { token, cause } => {
                let error = RdmaFault::QueuePair(cause).into();
                self.step(now, conductor, |all, cx| all.end(LinkId(token), error, cx));
            }
            AsyncEvent::CommunicationEstablished { token } => {
                let notified = self.connections.cm(LinkId(token)).map(|cm| cm.notify_established());
                if let Some(Err(error)) = notified {
                    tracing::debug!("{name}: {error}");
                }
            }
            AsyncEvent::PortUp { port } => {
                events.note(Topic::Device, name, format_args!("port {port} is up"));
                self.listeners.recheck_all();
            }
            AsyncEvent::PortDown { port } => {
                events.warn(Topic::Device, name, format_args!("port {port} is down"));
                let fault = RdmaFault::PortDown { device: name.into(), port };
                self.step(now, conductor, |all, cx| {
                    all.end_where(|_, hca_port| hca_port == Some((device, port)), fault, cx);
                });
            }
            AsyncEvent::PortChanged { .. } => self.listeners.recheck_all(),
            AsyncEvent::DeviceFatal => {
                let fault = RdmaFault::DeviceFailed { device: name.into() };
                self.end_all_on_device(device, fault, now, conductor);
                self.devices.fail(device, &self.context, conductor);
            }
            AsyncEvent::Other { code } => tracing::debug!("{name}: asynchronous event {code}"),
        }
    }

    fn drain_cm(&mut self, now: Instant, conductor: &mut dyn Conductor) {
        for _ in 0..EVENTS_PER_POLL {
            match self.channel.as_ref().map_or(Ok(None), CmChannel::next_event) {
                Ok(Some(event)) => self.cm_event(event, now, conductor),
                Ok(None) => return,
                // The poll after the next scan tries again.
                Err(error) => return self.context.events.warn(Topic::Device, "RDMA", error),
            }
        }
        (self.context.wake)();
    }
}

impl Connector for RdmaConnector {
    fn serve(&mut self, candidates: &[Host], conductor: &mut dyn Conductor) -> Vec<Served> {
        let now = Instant::now();
        let problem = self.scan_devices(now, conductor).err();
        if let Some(text) = problem.as_ref().map(ToString::to_string)
            && self.problem.as_ref().is_none_or(|known| known.to_string() != text)
        {
            self.context.events.warn(Topic::Device, "RDMA", text);
        }
        self.problem = problem;
        let Some(channel) = &self.channel else { return Vec::new() };
        for host in self.listeners.scan(candidates, channel, &mut self.devices, &self.context) {
            let (current, fault) = (self.listeners.hca_port(host), RdmaFault::AddressLeft(host));
            self.step(now, conductor, |all, cx| {
                all.end_where(
                    |key, hca_port| key.path.local == host && hca_port != current,
                    fault,
                    cx,
                );
            });
        }
        self.listeners.served()
    }

    fn dial(
        &mut self,
        key: LinkKey,
        worker: WorkerId,
        now: Instant,
        conductor: &mut dyn Conductor,
    ) {
        if self.connections.is_attempting(key) {
            return;
        }
        match self.channel.as_ref().filter(|_| self.listeners.hca_port(key.path.local).is_some()) {
            Some(channel) => {
                let devices = &mut self.devices;
                let cx = &mut EventContext { context: &self.context, devices, conductor, now };
                self.connections.dial(key, worker, channel, cx);
            }
            None => conductor.failed(key, RdmaFault::NoDevice(key.path.local).into()),
        }
    }

    fn poll(&mut self, now: Instant, conductor: &mut dyn Conductor) -> Option<Instant> {
        self.devices.open().for_each(hca::Hca::refill);
        self.drain_cm(now, conductor);
        for event in self.devices.take_events() {
            self.async_event(event, now, conductor);
        }
        let handshakes = self.step(now, conductor, Connections::expire);
        handshakes.into_iter().chain(self.connections.established.reap(now)).min()
    }

    fn reconfigure(&mut self, settings: Arc<Settings>) {
        self.context.settings = settings;
    }

    fn report(&self, status: &mut admin::Status) {
        self.devices.report(|device| self.connections.count_on(device), status);
        status.problems.extend(self.problem.iter().map(ToString::to_string));
        status.problems.extend(self.listeners.problems().map(ToString::to_string));
    }
}

impl Drop for RdmaConnector {
    fn drop(&mut self) {
        self.connections.established.reap(Instant::now());
    }
}

//! RDS over RC queue pairs. `docs/rdma.md` describes how HCAs, pools and the CM are used.
//!
//! [`RdmaConnector`] runs on the conductor and routes events to `devices`, `listeners` and
//! `connections`. Workers see only `link` and `notifier`, and the pools' `frames`.

mod connections;
mod crossing;
mod cutter;
mod devices;
mod established;
mod frames;
mod hca;
mod link;
mod listeners;
mod memlock;
mod notifier;
mod receiver;
mod registrar;
mod remains;
mod sender;

use std::collections::HashMap;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use mio::Interest;
use mio::unix::SourceFd;
use rds_proto::{Host, admin};
use rds_verbs::{AsyncEvent, CmChannel, CmEvent, CmEventKind, Device, DeviceId};

use self::connections::{Connections, Scene};
use self::devices::Devices;
use self::listeners::Listeners;
pub use self::registrar::{Registrar, Registration};
use crate::events::Topic;
use crate::link::{Connector, LinkError, LinkId, SessionKey, Surroundings, Switchboard};
use crate::settings::Settings;

/// CM events in one poll, so that a flood of requests starves nothing else on the conductor.
const EVENTS_PER_POLL: usize = 64;

type Wake = Arc<dyn Fn() + Send + Sync>;

/// A token for a CM id, a queue pair or a notifier. None is used twice, so a late event can never
/// be taken for a newer object's. 0 is left for ids whose events do not matter.
fn next_token() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

/// Makes RDMA links.
pub struct RdmaConnector {
    connections: Connections,
    listeners: Listeners,
    devices: Devices,
    /// It cannot be made until the host has a device.
    channel: Option<CmChannel>,
    around: Surroundings,
    /// Why no device can be used.
    problem: Option<String>,
    has_scanned: bool,
}

impl RdmaConnector {
    /// Makes one. Devices are opened by the first [`Connector::serve`].
    ///
    /// Call [`rds_verbs::allow_destroy_after_unplug`] first, before any thread starts.
    pub fn new(around: Surroundings) -> Self {
        Self {
            connections: Connections::new(),
            listeners: Listeners::default(),
            devices: Devices::default(),
            channel: None,
            around,
            problem: None,
            has_scanned: false,
        }
    }

    /// The registrar of the HCA that serves each of `hosts`, for those that one serves.
    pub fn registrars(&mut self, hosts: &[Host]) -> HashMap<Host, Arc<Registrar>> {
        let registrar_of = |&host: &Host| {
            let (device, _) = self.listeners.place(host)?;
            Some((host, Arc::clone(&self.devices.get(device)?.registrar)))
        };
        hosts.iter().filter_map(registrar_of).collect()
    }

    /// Runs a step of the connections.
    fn step<T>(
        &mut self,
        now: Instant,
        board: &mut dyn Switchboard,
        step: impl FnOnce(&mut Connections, &mut Scene) -> T,
    ) -> T {
        let scene = &mut Scene { around: &self.around, devices: &mut self.devices, board, now };
        step(&mut self.connections, scene)
    }

    fn scan_devices(&mut self, now: Instant, board: &mut dyn Switchboard) -> Result<(), String> {
        let first = !std::mem::replace(&mut self.has_scanned, true);
        let listed = Device::list().map_err(|error| format!("cannot list devices: {error}"))?;
        for device in self.devices.missing_from(&listed) {
            self.remove_device(device, now, board);
            self.devices.forget(device);
        }
        if listed.is_empty() {
            if first {
                self.around.events.note(Topic::Device, "RDMA", "no HCA; one added later is used");
            }
            return Ok(());
        }
        // Before the channel: making that opens a device, which a removal then waits for.
        if self.devices.open_new(&listed, &self.around) {
            self.listeners.suspect_all();
        }
        self.devices.open().for_each(|hca| hca.scan(&self.around));
        if self.channel.is_none() {
            self.channel = Some(self.open_channel()?);
        }
        Ok(())
    }

    fn open_channel(&self) -> Result<CmChannel, String> {
        let channel = CmChannel::new().map_err(|error| {
            format!(
                "cannot open /dev/infiniband/rdma_cm ({error}): load rdma_ucm, and check the \
                 device's permissions"
            )
        })?;
        let source = &mut SourceFd(&channel.as_raw_fd());
        let registered =
            self.around.registry.register(source, self.around.token, Interest::READABLE);
        registered.map(|()| channel).map_err(|error| format!("cannot watch the CM: {error}"))
    }

    /// Ends all that uses a device.
    fn vacate(&mut self, device: DeviceId, why: &str, now: Instant, board: &mut dyn Switchboard) {
        let reason = format!("{} {why}", self.devices.name(device));
        self.listeners.close_device(device);
        self.connections.established.finish_device(device);
        self.step(now, board, |connections, scene| {
            connections.end_where(
                |_, place| place.is_some_and(|(on, _)| on == device),
                &reason,
                scene,
            );
        });
    }

    fn remove_device(&mut self, device: DeviceId, now: Instant, board: &mut dyn Switchboard) {
        self.vacate(device, "was removed", now, board);
        self.devices.remove(device, &self.around, board);
    }

    fn cm_event(&mut self, event: CmEvent, now: Instant, board: &mut dyn Switchboard) {
        let id = LinkId(event.token);
        let cm = self.connections.cm(id);
        let listener = if cm.is_none() { self.listeners.address_of(event.token) } else { None };
        match (event.kind, listener) {
            (CmEventKind::DeviceRemoval, _) => {
                let place = cm.map_or_else(|| self.listeners.place(listener?), |cm| cm.device());
                if let Some((device, _)) = place {
                    self.remove_device(device, now, board);
                }
                self.step(now, board, |all, scene| all.end(id, "the HCA was removed", scene));
            }
            (CmEventKind::ConnectRequest(request), Some(local)) => {
                self.step(now, board, |all, scene| all.request(local, request, scene));
            }
            (CmEventKind::ConnectRequest(request), None) => connections::refuse(request.id),
            (CmEventKind::AddressChange, Some(local)) => self.listeners.close(local),
            (kind, _) => self.step(now, board, |all, scene| all.event(id, kind, scene)),
        }
    }

    fn async_event(
        &mut self,
        (device, event): (DeviceId, AsyncEvent),
        now: Instant,
        board: &mut dyn Switchboard,
    ) {
        let (events, name) = (&self.around.events, self.devices.name(device));
        match event {
            AsyncEvent::QueuePairFailed { token, reason } => {
                let reason = format!("the queue pair failed: {reason}");
                self.step(now, board, |all, scene| all.end(LinkId(token), &reason, scene));
            }
            AsyncEvent::CommunicationEstablished { token } => {
                let notified = self.connections.cm(LinkId(token)).map(|cm| cm.notify_established());
                if let Some(Err(error)) = notified {
                    tracing::debug!("{name}: {error}");
                }
            }
            AsyncEvent::PortUp { port } => {
                events.note(Topic::Device, name, format_args!("port {port} is up"));
                self.listeners.suspect_all();
            }
            AsyncEvent::PortDown { port } => {
                events.warn(Topic::Device, name, format_args!("port {port} is down"));
                let reason = format!("port {port} of {name} went down");
                self.step(now, board, |all, scene| {
                    all.end_where(|_, place| place == Some((device, port)), &reason, scene);
                });
            }
            AsyncEvent::PortChanged { .. } => self.listeners.suspect_all(),
            AsyncEvent::DeviceFatal => {
                self.vacate(device, "failed", now, board);
                self.devices.fail(device, &self.around, board);
            }
            AsyncEvent::Other { code } => tracing::debug!("{name}: asynchronous event {code}"),
        }
    }

    fn drain_cm(&mut self, now: Instant, board: &mut dyn Switchboard) {
        for _ in 0..EVENTS_PER_POLL {
            match self.channel.as_ref().map_or(Ok(None), CmChannel::next_event) {
                Ok(Some(event)) => self.cm_event(event, now, board),
                Ok(None) => return,
                // The poll after the next scan tries again.
                Err(error) => return self.around.events.warn(Topic::Device, "RDMA", error),
            }
        }
        (self.around.wake)();
    }
}

impl Connector for RdmaConnector {
    fn serve(
        &mut self,
        candidates: &[Host],
        board: &mut dyn Switchboard,
    ) -> Vec<(Host, Option<String>)> {
        let now = Instant::now();
        let problem = self.scan_devices(now, board).err();
        if let Some(text) = problem.as_ref().filter(|_| problem != self.problem) {
            self.around.events.warn(Topic::Device, "RDMA", text);
        }
        self.problem = problem;
        let Some(channel) = &self.channel else { return Vec::new() };
        for host in self.listeners.scan(candidates, channel, &mut self.devices, &self.around) {
            let (current, reason) = (self.listeners.place(host), format!("{host} left its HCA"));
            self.step(now, board, |all, scene| {
                all.end_where(|key, place| key.local == host && place != current, &reason, scene);
            });
        }
        self.listeners.served()
    }

    fn dial(&mut self, key: SessionKey, worker: usize, now: Instant, board: &mut dyn Switchboard) {
        if self.connections.is_attempting(key) {
            return;
        }
        match self.channel.as_ref().filter(|_| self.listeners.place(key.local).is_some()) {
            Some(channel) => {
                let devices = &mut self.devices;
                let scene = &mut Scene { around: &self.around, devices, board, now };
                self.connections.dial(key, worker, channel, scene);
            }
            None => board.failed(key, LinkError::lost(format!("no HCA serves {}", key.local))),
        }
    }

    fn poll(&mut self, now: Instant, board: &mut dyn Switchboard) -> Option<Instant> {
        self.devices.open().for_each(hca::Hca::refill);
        self.drain_cm(now, board);
        for event in self.devices.take_events() {
            self.async_event(event, now, board);
        }
        let handshakes = self.step(now, board, Connections::expire);
        handshakes.into_iter().chain(self.connections.established.reap(now)).min()
    }

    fn reconfigure(&mut self, settings: Arc<Settings>) {
        self.around.settings = settings;
    }

    fn report(&self, status: &mut admin::Status) {
        self.devices.report(|device| self.connections.count_on(device), status);
        status.problems.extend(self.problem.iter().cloned().chain(self.listeners.problems()));
    }
}

impl Drop for RdmaConnector {
    fn drop(&mut self) {
        self.connections.established.reap(Instant::now());
    }
}

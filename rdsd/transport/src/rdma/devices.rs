//! The host's HCAs as they come and go.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use mio::Interest;
use mio::unix::SourceFd;
use rds_proto::admin;
use rds_verbs::{AsyncEvent, Context as DeviceContext, Device, DeviceId};
use rdsd_base::Topic;

use super::hca::{Hca, OpenError};
use crate::{Conductor, Context};

/// Why a device is not in use.
#[derive(Debug, thiserror::Error)]
enum SkipReason {
    #[error("RDS runs on InfiniBand and RoCE, not on iWARP")]
    Iwarp,
    #[error(
        "while another device is faulty, librdmacm opens this one only once it has an IP address"
    )]
    WaitsForAddress,
    #[error("its node GUID is 0, so librdmacm cannot use it: set one for this virtual function")]
    NoGuid,
    #[error("it reported a fatal error")]
    Fatal,
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error("cannot watch its events: {0}")]
    Watch(io::Error),
}

enum State {
    /// It has only just been listed.
    New,
    Open(Box<Hca>),
    /// It is tried again at each scan.
    Skipped(SkipReason),
    /// We have closed it for good, though the kernel may list it a little longer.
    Removed,
}

/// A device that the kernel has listed.
struct Entry {
    name: String,
    sysfs_path: PathBuf,
    /// A skipped device keeps its context too, since the kernel's removal of the device waits until
    /// that is closed, and we can close only a context that we hold.
    verbs: Option<Arc<DeviceContext>>,
    state: State,
    next_probe: Instant,
}

/// Every device that the kernel lists, whether we use it or not.
#[derive(Default)]
pub struct Devices(HashMap<DeviceId, Entry>);

impl Devices {
    /// An open HCA.
    pub fn get(&mut self, id: DeviceId) -> Option<&mut Hca> {
        match &mut self.0.get_mut(&id)?.state {
            State::Open(hca) => Some(hca),
            _ => None,
        }
    }

    /// The open HCAs.
    pub fn open(&mut self) -> impl Iterator<Item = &mut Hca> {
        self.0.values_mut().filter_map(|entry| match &mut entry.state {
            State::Open(hca) => Some(&mut **hca),
            _ => None,
        })
    }

    /// The name of a device in any state.
    pub fn name(&self, id: DeviceId) -> &str {
        self.0.get(&id).map_or("the HCA", |entry| &entry.name)
    }

    /// The known devices that are no longer `listed`, if sysfs confirms that they have gone.
    pub fn missing_from(&self, listed: &[Device]) -> Vec<DeviceId> {
        let has_gone = |&(&id, entry): &(&DeviceId, &Entry)| {
            listed.iter().all(|device| device.id() != id)
                && (listed.iter().any(|successor| successor.sysfs_path() == entry.sysfs_path)
                    || entry.sysfs_path.try_exists().is_ok_and(|exists| !exists))
        };
        self.0.iter().filter(has_gone).map(|(&id, _)| id).collect()
    }

    /// Forgets a device that was removed and is no longer listed.
    pub fn forget(&mut self, id: DeviceId) {
        self.0.remove(&id);
    }

    /// Opens those of `listed` that are not open, and says whether there are any new ones.
    pub fn open_new(&mut self, listed: &[Device], context: &Context) -> bool {
        let (mut usable, mut any_faulty) = (Vec::new(), false);
        for device in listed {
            let entry = self.0.entry(device.id()).or_insert_with(|| Entry {
                name: device.name(),
                sysfs_path: device.sysfs_path(),
                verbs: None,
                state: State::New,
                next_probe: Instant::now(),
            });
            if !matches!(entry.state, State::New | State::Skipped(_)) {
                continue;
            }
            if entry.verbs.is_some() || entry.probe(device, context) {
                usable.push(device);
            } else {
                any_faulty = true;
            }
        }
        let mut opened = false;
        for device in usable {
            let Some(entry) = self.0.get_mut(&device.id()) else { continue };
            // When asked for one device, librdmacm opens them all, and never again tries one that
            // failed. So it is not asked while any is faulty.
            if entry.verbs.is_none() && !any_faulty {
                entry.verbs = DeviceContext::open(device.id()).ok();
            }
            match entry.verbs.clone() {
                // An iWARP device is checked only now, because librdmacm opens it all the same and
                // we must hold its context to close it when the device is removed.
                _ if !device.has_ib_transport() => {
                    entry.skip(SkipReason::Iwarp, context);
                }
                _ if device.id().guid() == 0 => entry.skip(SkipReason::NoGuid, context),
                Some(verbs) => opened |= entry.open(verbs, context),
                None => entry.skip(SkipReason::WaitsForAddress, context),
            }
        }
        opened
    }

    /// Opens a device that librdmacm would not list, through an address that it serves.
    pub fn open_through(&mut self, id: DeviceId, address: SocketAddr, context: &Context) {
        if let Some(entry) = self.0.get_mut(&id)
            && matches!(entry.state, State::Skipped(SkipReason::WaitsForAddress))
            && let Ok(verbs) = DeviceContext::serving(address)
            && verbs.device() == id
        {
            entry.open(verbs, context);
        }
    }

    /// Stops using a device that has failed. It is tried again at the next scan.
    pub fn fail(&mut self, id: DeviceId, context: &Context, conductor: &mut dyn Conductor) {
        if let Some(entry) = self.0.get_mut(&id).filter(|entry| entry.is_open()) {
            context.events.warn(Topic::Device, &entry.name, SkipReason::Fatal);
            entry.close(State::Skipped(SkipReason::Fatal), context, conductor);
        }
    }

    /// Lets go of a device that the kernel is removing. The removal finishes once its links and
    /// notifiers have been dropped.
    pub fn remove(&mut self, id: DeviceId, context: &Context, conductor: &mut dyn Conductor) {
        let Some(entry) = self.0.get_mut(&id) else { return };
        if !matches!(entry.state, State::Removed) {
            context.events.warn(Topic::Device, &entry.name, "removed");
            entry.close(State::Removed, context, conductor);
            entry.verbs.take().iter().for_each(|verbs| verbs.mark_removed());
        }
    }

    /// Takes every waiting asynchronous event.
    pub fn take_events(&mut self) -> Vec<(DeviceId, AsyncEvent)> {
        let mut events = Vec::new();
        for verbs in self.open().map(|hca| hca.verbs()) {
            while let Some(event) = verbs.next_event().transpose() {
                // Reading fails once the device has been unplugged.
                let event = event.unwrap_or(AsyncEvent::DeviceFatal);
                events.push((verbs.device(), event));
                if event == AsyncEvent::DeviceFatal {
                    break;
                }
            }
        }
        events
    }

    /// Adds the devices, in order of name. `links` counts those of one device.
    pub fn report(&self, links: impl Fn(DeviceId) -> usize, status: &mut admin::Status) {
        let mut entries: Vec<_> = self.0.iter().collect();
        entries.sort_by_key(|(_, entry)| &entry.name);
        for (&id, entry) in entries {
            match &entry.state {
                State::Open(hca) => hca.report(links(id), status),
                State::Skipped(reason) => {
                    status.problems.push(format!("{}: skipped: {reason}", entry.name));
                }
                State::New | State::Removed => {}
            }
        }
    }
}

/// libibverbs may wait seconds for a device's file. After a probe fails, the next is put off by
/// this many times as long as it took, so that the conductor spends little of its time waiting.
const PROBE_PAUSE_FACTOR: u32 = 10;

impl Entry {
    fn is_open(&self) -> bool {
        matches!(self.state, State::Open(_))
    }

    /// Whether the device can be opened now.
    fn probe(&mut self, device: &Device, context: &Context) -> bool {
        let start = Instant::now();
        if start < self.next_probe {
            return false;
        }
        let Err(error) = device.try_open() else { return true };
        self.next_probe = start + start.elapsed() * PROBE_PAUSE_FACTOR;
        self.skip(OpenError::Verbs(error).into(), context);
        false
    }

    fn open(&mut self, verbs: Arc<DeviceContext>, context: &Context) -> bool {
        let opened =
            Hca::open(&self.name, &verbs, context).map_err(SkipReason::Open).and_then(|hca| {
                let source = &mut SourceFd(&verbs.as_raw_fd());
                let registered =
                    context.registry.register(source, context.token, Interest::READABLE);
                registered.map(|()| hca).map_err(SkipReason::Watch)
            });
        self.verbs = Some(verbs);
        match opened {
            Ok(mut hca) => {
                context.events.note(Topic::Device, &self.name, "opened");
                hca.prepare(context);
                self.state = State::Open(Box::new(hca));
            }
            Err(reason) => self.skip(reason, context),
        }
        self.is_open()
    }

    /// Leaves the device unused. The same warning is not given twice in a row.
    fn skip(&mut self, reason: SkipReason, context: &Context) {
        let text = reason.to_string();
        if !matches!(&self.state, State::Skipped(known) if known.to_string() == text) {
            context.events.warn(Topic::Device, &self.name, format_args!("skipped: {text}"));
            self.state = State::Skipped(reason);
        }
    }

    fn close(&mut self, next: State, context: &Context, conductor: &mut dyn Conductor) {
        if let State::Open(hca) = std::mem::replace(&mut self.state, next) {
            // It was registered when the HCA was opened.
            let _ = context.registry.deregister(&mut SourceFd(&hca.verbs().as_raw_fd()));
            hca.close(conductor);
        }
    }
}

//! The host's HCAs as they come and go.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Instant;

use mio::Interest;
use mio::unix::SourceFd;
use rds_proto::admin;
use rds_verbs::{AsyncEvent, Context, Device, DeviceId};

use super::hca::Hca;
use crate::events::Topic;
use crate::link::{Surroundings, Switchboard};

enum State {
    Open(Box<Hca>),
    /// Tried again at each scan.
    Skipped {
        reason: String,
    },
    /// Let go of for good, though the kernel may list it a little longer.
    Removed,
}

struct Slot {
    name: String,
    /// Kept while skipped too: a removal may be waiting for it.
    context: Option<Arc<Context>>,
    state: State,
    next_probe: Instant,
}

/// See the module's description.
#[derive(Default)]
pub struct Devices(HashMap<DeviceId, Slot>);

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
        self.0.values_mut().filter_map(|slot| match &mut slot.state {
            State::Open(hca) => Some(&mut **hca),
            _ => None,
        })
    }

    /// The name of a device in any state.
    pub fn name(&self, id: DeviceId) -> &str {
        self.0.get(&id).map_or("the HCA", |slot| &slot.name)
    }

    /// The known devices that are no longer `listed`.
    pub fn missing_from(&self, listed: &[Device]) -> Vec<DeviceId> {
        let is_missing = |id: &DeviceId| listed.iter().all(|device| device.id() != *id);
        self.0.keys().copied().filter(is_missing).collect()
    }

    /// Forgets a device that was removed and is no longer listed.
    pub fn forget(&mut self, id: DeviceId) {
        self.0.remove(&id);
    }

    /// Opens those of `listed` that are not open, and says whether there are any new ones.
    pub fn open_new(&mut self, listed: &[Device], around: &Surroundings) -> bool {
        let (mut sound, mut any_faulty) = (Vec::new(), false);
        for device in listed {
            let slot = self.0.entry(device.id()).or_insert_with(|| Slot {
                name: device.name(),
                context: None,
                state: State::Skipped { reason: String::new() },
                next_probe: Instant::now(),
            });
            if !matches!(slot.state, State::Skipped { .. }) {
                continue;
            }
            if slot.context.is_some() || slot.probe(device, around) {
                sound.push(device);
            } else {
                any_faulty = true;
            }
        }
        let mut opened = false;
        for device in sound {
            let Some(slot) = self.0.get_mut(&device.id()) else { continue };
            // Asked for one device, librdmacm opens all, and gives up for good on any that fails.
            if slot.context.is_none() && !any_faulty {
                slot.context = Context::open(device.id()).ok();
            }
            match slot.context.clone() {
                // librdmacm opens it all the same, and its removal waits until we let go of that.
                _ if !device.has_ib_transport() => {
                    slot.skip("RDS runs on InfiniBand and RoCE, not on iWARP".into(), around);
                }
                Some(context) => opened |= slot.open(context, around),
                None => slot.skip(WAITS_FOR_ADDRESS.into(), around),
            }
        }
        opened
    }

    /// Opens a device that librdmacm would not list, through an address that it serves.
    pub fn open_through(&mut self, id: DeviceId, address: SocketAddr, around: &Surroundings) {
        if let Some(slot) = self.0.get_mut(&id)
            && matches!(&slot.state, State::Skipped { reason } if reason == WAITS_FOR_ADDRESS)
            && let Ok(context) = Context::serving(address)
            && context.device() == id
        {
            slot.open(context, around);
        }
    }

    /// Stops using a device that has failed. It is tried again at the next scan.
    pub fn fail(&mut self, id: DeviceId, around: &Surroundings, board: &mut dyn Switchboard) {
        if let Some(slot) = self.0.get_mut(&id).filter(|slot| slot.is_open()) {
            let reason = "it reported a fatal error";
            around.events.warn(Topic::Device, &slot.name, reason);
            slot.close(State::Skipped { reason: reason.into() }, around, board);
        }
    }

    /// Lets go of a device that the kernel is removing. The removal finishes once its links and
    /// notifiers have been dropped.
    pub fn remove(&mut self, id: DeviceId, around: &Surroundings, board: &mut dyn Switchboard) {
        let Some(slot) = self.0.get_mut(&id) else { return };
        if !matches!(slot.state, State::Removed) {
            around.events.warn(Topic::Device, &slot.name, "removed");
            slot.close(State::Removed, around, board);
            slot.context.take().iter().for_each(|context| context.mark_removed());
        }
    }

    /// Takes every waiting asynchronous event.
    pub fn take_events(&mut self) -> Vec<(DeviceId, AsyncEvent)> {
        let mut events = Vec::new();
        for context in self.open().map(|hca| hca.context()) {
            while let Some(event) = context.next_event().transpose() {
                // Reading fails once the device has been unplugged.
                let event = event.unwrap_or(AsyncEvent::DeviceFatal);
                events.push((context.device(), event));
                if event == AsyncEvent::DeviceFatal {
                    break;
                }
            }
        }
        events
    }

    /// Adds the devices, in order of name. `links` counts those of one device.
    pub fn report(&self, links: impl Fn(DeviceId) -> usize, status: &mut admin::Status) {
        let mut slots: Vec<_> = self.0.iter().collect();
        slots.sort_by_key(|(_, slot)| &slot.name);
        for (&id, slot) in slots {
            match &slot.state {
                State::Open(hca) => hca.report(links(id), status),
                State::Skipped { reason } => {
                    status.problems.push(format!("{}: skipped: {reason}", slot.name));
                }
                State::Removed => {}
            }
        }
    }
}

/// libibverbs may wait seconds for a device's file. This bounds the conductor's share of that.
const PROBE_PAUSE_FACTOR: u32 = 10;
const WAITS_FOR_ADDRESS: &str =
    "while another device is faulty, librdmacm opens this one only once it has an IP address";

impl Slot {
    fn is_open(&self) -> bool {
        matches!(self.state, State::Open(_))
    }

    /// Whether the device can be opened now.
    fn probe(&mut self, device: &Device, around: &Surroundings) -> bool {
        let start = Instant::now();
        if start < self.next_probe {
            return false;
        }
        let Err(error) = device.try_open() else { return true };
        self.next_probe = start + start.elapsed() * PROBE_PAUSE_FACTOR;
        self.skip(error.to_string(), around);
        false
    }

    fn open(&mut self, context: Arc<Context>, around: &Surroundings) -> bool {
        let opened = Hca::open(&self.name, &context, around).and_then(|hca| {
            let source = &mut SourceFd(&context.as_raw_fd());
            let registered = around.registry.register(source, around.token, Interest::READABLE);
            registered.map(|()| hca).map_err(|error| format!("cannot watch its events: {error}"))
        });
        self.context = Some(context);
        match opened {
            Ok(mut hca) => {
                around.events.note(Topic::Device, &self.name, "opened");
                hca.prepare(around);
                self.state = State::Open(Box::new(hca));
            }
            Err(reason) => self.skip(reason, around),
        }
        self.is_open()
    }

    fn skip(&mut self, reason: String, around: &Surroundings) {
        if !matches!(&self.state, State::Skipped { reason: known } if *known == reason) {
            around.events.warn(Topic::Device, &self.name, format_args!("skipped: {reason}"));
            self.state = State::Skipped { reason };
        }
    }

    fn close(&mut self, next: State, around: &Surroundings, board: &mut dyn Switchboard) {
        if let State::Open(hca) = std::mem::replace(&mut self.state, next) {
            // It was registered when the HCA was opened.
            let _ = around.registry.deregister(&mut SourceFd(&hca.context().as_raw_fd()));
            hca.close(board);
        }
    }
}

//! The host's HCAs as they come and go.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;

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
        let mut opened = false;
        for device in listed {
            let slot = self.0.entry(device.id()).or_insert_with(|| Slot {
                name: device.name(),
                context: None,
                state: State::Skipped { reason: String::new() },
            });
            if !matches!(slot.state, State::Skipped { .. }) {
                continue;
            }
            if !device.has_ib_transport() {
                // librdmacm opens it all the same, and its removal waits until we let go of that.
                slot.context = slot.context.take().or_else(|| Context::open(device.id()).ok());
                slot.skip("RDS runs on InfiniBand and RoCE, not on iWARP".into(), around);
                continue;
            }
            let context = slot.context.clone().map_or_else(|| Context::open(device.id()), Ok);
            match context.map_err(|error| (device.try_open().err(), error)) {
                Ok(context) => opened |= slot.open(context, around),
                Err((Some(own), _)) => slot.skip(own.to_string(), around),
                Err((None, _)) => slot.skip(WAITS_FOR_ADDRESS.into(), around),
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

const WAITS_FOR_ADDRESS: &str =
    "while another device is faulty, librdmacm opens this one only once it has an IP address";

impl Slot {
    fn is_open(&self) -> bool {
        matches!(self.state, State::Open(_))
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

//! Which of the host's addresses an HCA serves, and a listener on each.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::ops::Bound;
use std::sync::Arc;

use rds_proto::Host;
use rds_proto::wire::{PATH_PORT, RDMA_PORT_V4, RDMA_PORT_V6};
use rds_verbs::{CmChannel, CmId, DeviceId};
use rdsd_base::Topic;

use super::devices::Devices;
use super::next_token;
use crate::{Context, Served};

const BACKLOG: u16 = 1024;
/// On InfiniBand no event tells that an address has moved, so each scan checks this many in turn.
const CHECKS_PER_SCAN: usize = 4;
/// The kernel fills GID tables a moment after a change, so all addresses are checked twice.
const SCANS_AFTER_CHANGE: u8 = 2;

/// Which of an address's two listeners.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Door {
    /// That for direct links.
    Rds,
    /// That for standbys.
    Calls,
}

impl Door {
    /// Where it is at `host`.
    pub fn at(self, host: Host) -> SocketAddr {
        host.with_port(match self {
            Self::Calls => PATH_PORT,
            Self::Rds if host.is_ipv4() => RDMA_PORT_V4,
            Self::Rds => RDMA_PORT_V6,
        })
    }
}

/// Opens a listener, and gives its token too.
fn listen(address: SocketAddr, channel: &CmChannel) -> rds_verbs::Result<(u64, CmId)> {
    let token = next_token();
    CmId::new(channel, token).and_then(|id| id.listen(address, BACKLOG).map(|()| (token, id)))
}

struct Listener {
    token: u64,
    device: DeviceId,
    port: u8,
    name: Arc<str>,
    _id: CmId,
    /// The listener for calls, if one is wanted.
    calls: Option<Result<(u64, CmId), ListenError>>,
}

/// Why an address that an HCA has is without a listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ListenError {
    #[error(
        "cannot listen on {0}: the kernel's rds_rdma or another rdsd holds the port; stop it \
         (`modprobe -r rds_rdma`)"
    )]
    PortTaken(SocketAddr),
    #[error("cannot listen on {0}: {1}")]
    Verbs(SocketAddr, rds_verbs::Error),
}

/// Whether RDS is served at an address.
enum Service {
    /// No open HCA has the address.
    None,
    Listening(Listener),
    /// An HCA has it, but the listener failed.
    Blocked(ListenError),
}

/// The host's addresses, each with its listener if an HCA serves it.
#[derive(Default)]
pub struct Listeners {
    addresses: BTreeMap<Host, Service>,
    /// The last address that was checked in turn.
    cursor: Host,
    /// How many more scans are to check every address.
    full_scans: u8,
}

impl Listeners {
    /// Has the next scans check every address.
    pub fn recheck_all(&mut self) {
        self.full_scans = SCANS_AFTER_CHANGE;
    }

    /// Brings the listeners up to date, and returns the addresses that left their HCA or port.
    pub fn scan(
        &mut self,
        candidates: &[Host],
        channel: &CmChannel,
        devices: &mut Devices,
        context: &Context,
    ) -> Vec<Host> {
        let candidates: BTreeSet<Host> =
            candidates.iter().copied().filter(|host| !host.ip().is_loopback()).collect();
        let mut left = Vec::new();
        self.addresses.retain(|host, service| {
            let stays = candidates.contains(host);
            if let (false, Service::Listening(listener)) = (stays, service) {
                context.events.note(Topic::Device, &listener.name, format_args!("{host} is gone"));
                left.push(*host);
            }
            stays
        });
        let in_turn = candidates.range((Bound::Excluded(self.cursor), Bound::Unbounded));
        let in_turn: Vec<Host> =
            in_turn.chain(&candidates).take(CHECKS_PER_SCAN).copied().collect();
        self.cursor = in_turn.last().copied().unwrap_or_default();
        for &host in &candidates {
            let settled =
                matches!(self.addresses.get(&host), Some(Service::None | Service::Listening(_)));
            if (!settled || self.full_scans > 0 || in_turn.contains(&host))
                && self.check(host, channel, devices, context)
            {
                left.push(host);
            }
        }
        self.full_scans = self.full_scans.saturating_sub(1);
        self.open_for_calls(channel, context);
        left
    }

    fn open_for_calls(&mut self, channel: &CmChannel, context: &Context) {
        for (&host, service) in &mut self.addresses {
            let Service::Listening(Listener { calls, name, .. }) = service else { continue };
            if !context.settings.takes_calls || host.is_link_local() {
                *calls = None;
            } else if !matches!(calls, Some(Ok(_))) {
                let address = Door::Calls.at(host);
                let opened = listen(address, channel).map_err(|it| ListenError::Verbs(address, it));
                if let (Err(reason), None) = (&opened, &calls) {
                    context.events.warn(Topic::Device, name, reason);
                }
                *calls = Some(opened);
            }
        }
    }

    /// Listens at `host` on whichever HCA has it now. Says whether it has left another HCA or port.
    fn check(
        &mut self,
        host: Host,
        channel: &CmChannel,
        devices: &mut Devices,
        context: &Context,
    ) -> bool {
        let service = self.addresses.entry(host).or_insert(Service::None);
        let hca_port = match locate(host, channel) {
            Ok(hca_port) => hca_port,
            // We are short of memory or descriptors, which does not mean that the address has
            // moved.
            Err(error) => {
                tracing::debug!("cannot tell which HCA has {host}: {error}");
                return false;
            }
        };
        let left = match service {
            Service::Listening(old) if hca_port == Some((old.device, old.port)) => return false,
            Service::Listening(old) => {
                context.events.note(Topic::Device, &old.name, format_args!("{host} is gone"));
                true
            }
            _ => false,
        };
        // The old listener is dropped first, since it holds the port that the new one needs.
        let blocked_by = match std::mem::replace(service, Service::None) {
            Service::Blocked(reason) => Some(reason),
            _ => None,
        };
        let Some((device, port)) = hca_port else { return left };
        devices.open_through(device, host.with_port(0), context);
        let Some(name) = devices.get(device).map(|hca| hca.name.clone()) else { return left };
        let address = Door::Rds.at(host);
        *service = match listen(address, channel) {
            Ok((token, id)) => {
                context.events.note(Topic::Device, &name, format_args!("listening on {address}"));
                Service::Listening(Listener { token, device, port, name, _id: id, calls: None })
            }
            Err(error) => {
                let reason = match error.errno() {
                    libc::EADDRINUSE | libc::EADDRNOTAVAIL => ListenError::PortTaken(address),
                    _ => ListenError::Verbs(address, error),
                };
                if blocked_by != Some(reason) {
                    context.events.warn(Topic::Device, &name, reason);
                }
                Service::Blocked(reason)
            }
        };
        left
    }

    fn listening(&self) -> impl Iterator<Item = (Host, &Listener)> {
        self.addresses.iter().filter_map(|(&host, service)| match service {
            Service::Listening(listener) => Some((host, listener)),
            _ => None,
        })
    }

    /// The addresses served, each with its HCA's name.
    pub fn served(&self) -> Vec<Served> {
        self.listening().map(|(host, listener)| (host, Some(listener.name.to_string()))).collect()
    }

    /// The HCA and port that serve `host`.
    pub fn hca_port(&self, host: Host) -> Option<(DeviceId, u8)> {
        match self.addresses.get(&host)? {
            Service::Listening(listener) => Some((listener.device, listener.port)),
            _ => None,
        }
    }

    /// The address of the listener with this token.
    pub fn address_of(&self, token: u64) -> Option<(Host, Door)> {
        self.listening().find_map(|(host, listener)| match listener.calls {
            _ if listener.token == token => Some((host, Door::Rds)),
            Some(Ok((own, _))) if own == token => Some((host, Door::Calls)),
            _ => None,
        })
    }

    /// Says whether an open HCA has got `host` since it was last checked. If so, the next scan checks it.
    pub fn look_for(&mut self, host: Host, channel: &CmChannel, devices: &mut Devices) -> bool {
        let has_come = matches!(self.addresses.get(&host), None | Some(Service::None))
            && matches!(locate(host, channel), Ok(Some((id, _))) if devices.get(id).is_some());
        if has_come {
            self.close(host);
        }
        has_come
    }

    /// Stops listening at `host` until the next scan.
    pub fn close(&mut self, host: Host) {
        self.addresses.remove(&host);
    }

    /// Stops listening on a device.
    pub fn close_device(&mut self, device: DeviceId) {
        self.addresses.retain(|_, service| match service {
            Service::Listening(listener) => listener.device != device,
            _ => true,
        });
    }

    /// Why listeners are missing.
    pub fn problems(&self) -> impl Iterator<Item = &ListenError> {
        self.addresses.values().filter_map(|service| match service {
            Service::Blocked(reason)
            | Service::Listening(Listener { calls: Some(Err(reason)), .. }) => Some(reason),
            _ => None,
        })
    }
}

/// Asks the CM which HCA and port have `host`.
fn locate(host: Host, channel: &CmChannel) -> rds_verbs::Result<Option<(DeviceId, u8)>> {
    let id = CmId::new(channel, 0)?;
    match id.bind(host.with_port(0)) {
        Ok(()) => Ok(id.device()),
        Err(error) if matches!(error.errno(), libc::ENOMEM | libc::EMFILE | libc::ENFILE) => {
            Err(error)
        }
        Err(_) => Ok(None),
    }
}

//! All sockets, by id and by address.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use parking_lot::RwLock;
use rds_proto::Host;
use rds_proto::client::Refusal;

use super::{Socket, SocketId};
use crate::slots::Slots;

/// Tried in this order. Ports that programs choose for themselves tend to be low.
const EPHEMERAL_PORTS: [RangeInclusive<u16>; 2] = [32768..=65535, 1024..=32767];

/// See the module's description.
#[derive(Default)]
pub struct Sockets {
    slots: RwLock<Slots<Socket>>,
    ports: RwLock<HashMap<Host, HashMap<u16, Arc<Socket>>>>,
}

impl Sockets {
    /// Conductor: the slot for a new socket of `uid`, if the limits admit one.
    pub fn vacancy(&self, uid: u32, limit: usize, user_limit: usize) -> Result<usize, Refusal> {
        let slots = self.slots.read();
        if slots.count_of(uid) >= user_limit {
            Err(Refusal::UserSockets)
        } else if slots.count() >= limit {
            Err(Refusal::DaemonSockets)
        } else {
            Ok(slots.vacancy())
        }
    }

    /// Conductor: adds a socket.
    pub fn insert(&self, socket: &Arc<Socket>) {
        self.slots.write().insert(socket.id.slot(), Arc::clone(socket), Some(socket.owner.uid));
    }

    /// Conductor: removes a socket that is finished.
    pub fn remove(&self, id: SocketId) {
        self.slots.write().remove(id.slot());
    }

    /// The socket with this id, unless it is gone.
    pub fn get(&self, id: SocketId) -> Option<Arc<Socket>> {
        self.slots.read().get(id.slot()).filter(|socket| socket.id == id).cloned()
    }

    /// Every socket, closing ones included.
    pub fn all(&self) -> Vec<Arc<Socket>> {
        self.slots.read().iter().cloned().collect()
    }

    /// The socket bound to an address and port.
    pub fn bound_to(&self, host: Host, port: u16) -> Option<Arc<Socket>> {
        self.ports.read().get(&host)?.get(&port).cloned()
    }

    /// Whether any socket is bound to `host`.
    pub fn has_host(&self, host: Host) -> bool {
        self.ports.read().contains_key(&host)
    }

    /// Gives `socket` a port of `host`, any free one if `port` is 0. `commit` runs before anyone
    /// can find the socket there.
    pub fn bind(
        &self,
        socket: &Arc<Socket>,
        host: Host,
        port: u16,
        commit: impl FnOnce(u16),
    ) -> Result<(), Refusal> {
        let mut hosts = self.ports.write();
        let ports = hosts.entry(host).or_default();
        let port = match port {
            0 => EPHEMERAL_PORTS
                .into_iter()
                .flat_map(|range| {
                    let start = fastrand::u16(range.clone());
                    (start..=*range.end()).chain(*range.start()..start)
                })
                .find(|port| !ports.contains_key(port))
                .ok_or(Refusal::NoFreePort)?,
            taken if ports.contains_key(&taken) => return Err(Refusal::PortInUse),
            free => free,
        };
        commit(port);
        ports.insert(port, Arc::clone(socket));
        Ok(())
    }

    /// Frees `socket`'s port, unless another socket has it by now.
    pub fn unbind(&self, socket: &Socket) {
        let Some(binding) = socket.binding() else { return };
        let mut hosts = self.ports.write();
        let Some(ports) = hosts.get_mut(&binding.host) else { return };
        if ports.get(&binding.port).is_some_and(|owner| owner.id == socket.id) {
            ports.remove(&binding.port);
        }
        if ports.is_empty() {
            hosts.remove(&binding.host);
        }
    }
}

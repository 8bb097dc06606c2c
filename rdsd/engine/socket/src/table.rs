//! All sockets, by slot and by address.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use rds_proto::Host;
use rds_proto::client::Refusal;
use rdsd_base::Slots;
use rdsd_store::{Principal, SocketId, SocketSlot};

use crate::Socket;

/// Where free ports are looked for, in this order. Programs tend to choose low ones for themselves.
const EPHEMERAL_PORTS: [RangeInclusive<u16>; 2] = [32768..=65535, 1024..=32767];

/// The sockets of a daemon. Its locks are leaves.
#[derive(Default)]
pub struct SocketTable {
    slots: RwLock<Slots<SocketSlot, Socket>>,
    ports: RwLock<BTreeMap<Host, BTreeMap<u16, Arc<Socket>>>>,
    /// The sockets that freed their ports with messages left in their send rings.
    departing: Mutex<BTreeSet<SocketId>>,
}

impl SocketTable {
    /// The slot for a new socket of `user`, if the limits admit one.
    pub fn vacancy(
        &self,
        user: Principal,
        limit: usize,
        user_limit: usize,
    ) -> Result<SocketSlot, Refusal> {
        let slots = self.slots.read();
        if slots.count_of(user) >= user_limit {
            return Err(Refusal::UserSockets);
        }
        slots.vacancy(limit).ok_or(Refusal::DaemonSockets)
    }

    /// Adds a socket.
    pub fn insert(&self, socket: &Arc<Socket>) {
        let user = socket.endpoint.owner.principal();
        self.slots.write().insert(socket.id().slot(), Arc::clone(socket), Some(user));
    }

    /// Removes a socket that is closed and drained.
    pub fn remove(&self, id: SocketId) {
        self.slots.write().remove(id.slot());
        self.departing.lock().remove(&id);
    }

    /// The socket in a slot.
    #[inline]
    pub fn in_slot(&self, slot: SocketSlot) -> Option<Arc<Socket>> {
        self.slots.read().get(slot).cloned()
    }

    /// The socket with this id, unless it is gone.
    #[inline]
    pub fn get(&self, id: SocketId) -> Option<Arc<Socket>> {
        self.in_slot(id.slot()).filter(|socket| socket.id() == id)
    }

    /// Every socket, including those that are closed and not yet drained.
    pub fn all(&self) -> Vec<Arc<Socket>> {
        self.slots.read().iter().cloned().collect()
    }

    /// The socket that is bound to an address and port.
    #[inline]
    pub fn bound_to(&self, host: Host, port: u16) -> Option<Arc<Socket>> {
        self.ports.read().get(&host)?.get(&port).cloned()
    }

    /// Whether any socket is bound to `host`.
    pub fn has_host(&self, host: Host) -> bool {
        self.ports.read().contains_key(&host)
    }

    /// The addresses that sockets are bound to.
    pub fn hosts(&self) -> Vec<Host> {
        self.ports.read().keys().copied().collect()
    }

    /// Gives `socket` a port of `host`. For port 0 that is a free one, looked for from a place that
    /// `random` chooses, among the `allowed` unless those are none. `commit` is called before anyone
    /// can find the socket there.
    pub fn bind(
        &self,
        socket: &Arc<Socket>,
        (host, port): (Host, u16),
        (allowed, random): (&[RangeInclusive<u16>], impl Fn() -> u64),
        commit: impl FnOnce(u16),
    ) -> Result<(), Refusal> {
        let mut hosts = self.ports.write();
        let ports = hosts.entry(host).or_default();
        let from_anywhere = |range: RangeInclusive<u16>| {
            let start = range.start() + (random() % range.len() as u64) as u16;
            (start..=*range.end()).chain(*range.start()..start)
        };
        let port = match port {
            0 => if allowed.is_empty() { &EPHEMERAL_PORTS } else { allowed }
                .iter()
                .cloned()
                .flat_map(from_anywhere)
                .find(|port| !ports.contains_key(port))
                .ok_or(Refusal::NoFreePort)?,
            taken if ports.contains_key(&taken) => return Err(Refusal::PortInUse),
            free => free,
        };
        commit(port);
        ports.insert(port, Arc::clone(socket));
        Ok(())
    }

    /// Whether the messages of an earlier socket with this address are about to leave its ring.
    pub fn is_departing(&self, host: Host, port: u16) -> bool {
        let departing = self.departing.lock().clone();
        departing.into_iter().filter_map(|id| self.get(id)).any(|socket| {
            socket.endpoint.place() == Some((host, port)) && socket.send.is_being_drained()
        })
    }

    /// Frees `socket`'s port, unless another socket has it by now.
    pub fn unbind(&self, socket: &Socket) {
        let Some((host, port)) = socket.endpoint.place() else { return };
        if socket.send.is_being_drained() {
            let slots = self.slots.read();
            // Under the lock, so that this cannot come after `remove`.
            if slots.get(socket.id().slot()).is_some_and(|it| it.id() == socket.id()) {
                self.departing.lock().insert(socket.id());
            }
        }
        let mut hosts = self.ports.write();
        let Some(ports) = hosts.get_mut(&host) else { return };
        if ports.get(&port).is_some_and(|holder| holder.id() == socket.id()) {
            ports.remove(&port);
        }
        if ports.is_empty() {
            hosts.remove(&host);
        }
    }
}

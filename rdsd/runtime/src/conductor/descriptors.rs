//! What the daemon keeps in the descriptor store, and under which names. The names are a released
//! format: the next version must find what this one lodged.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use nix::sys::socket::{getsockopt, sockopt};
use rdsd_store::{Slot, SocketSlot, TenantId};

use crate::ServiceManager;
use crate::channel::Channel;
use crate::closer::Closer;
use crate::connection::UnixConnection;

const STATE: &str = "rdsd-state";
/// All names together must fit one environment variable, so a socket's is its slot in base 36.
const RADIX: u32 = 36;
/// The state, the board and the listener.
pub(super) const OWN_DESCRIPTORS: usize = 3;

/// What the main socket has, and each tenant too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kept {
    Listener,
    Board,
}

impl Kept {
    /// Its name in the descriptor store.
    pub fn name(self, tenant: Option<TenantId>) -> String {
        let (main, initial) =
            if self == Self::Listener { ("rdsd-listener", 'l') } else { ("rdsd-board", 'b') };
        tenant.map_or(main.into(), |tenant| format!("{initial}-{:x}", tenant.get()))
    }

    /// The inverse of that.
    fn named(name: &str) -> Option<(Self, Option<TenantId>)> {
        let number = name.get(2..).and_then(|digits| u32::from_str_radix(digits, 16).ok());
        let tenant = number.and_then(TenantId::new);
        let kept = [Self::Listener, Self::Board].into_iter().find(|it| it.name(tenant) == name)?;
        Some((kept, tenant))
    }
}

/// The two descriptors of a socket. The descriptor store drops a connection that has hung up.
#[derive(Default)]
pub(super) struct StoredSocket {
    pub mapping: Option<OwnedFd>,
    pub connection: Option<Channel>,
}

/// What the descriptor store gave back.
#[derive(Default)]
pub(super) struct Inherited {
    pub listener: Option<OwnedFd>,
    pub state: Option<OwnedFd>,
    pub board: Option<OwnedFd>,
    pub tenants_listeners: BTreeMap<TenantId, OwnedFd>,
    pub tenants_boards: BTreeMap<TenantId, OwnedFd>,
    pub sockets: BTreeMap<SocketSlot, StoredSocket>,
    /// Every name but the listeners'.
    pub names: Vec<String>,
}

impl Inherited {
    pub fn sort(descriptors: Vec<(String, OwnedFd)>, closer: &Arc<Closer>) -> Self {
        let mut inherited = Self::default();
        for (name, fd) in descriptors {
            let slot = usize::from_str_radix(&name, RADIX).ok().and_then(SocketSlot::new);
            match (Kept::named(&name), slot) {
                (Some((Kept::Listener, tenant)), _) => {
                    match tenant {
                        Some(tenant) => _ = inherited.tenants_listeners.insert(tenant, fd),
                        None => inherited.listener = Some(fd),
                    }
                    continue;
                }
                (Some((Kept::Board, Some(id))), _) => _ = inherited.tenants_boards.insert(id, fd),
                (Some((Kept::Board, None)), _) => inherited.board = Some(fd),
                _ if name == STATE => inherited.state = Some(fd),
                (_, Some(slot)) => {
                    let socket = inherited.sockets.entry(slot).or_default();
                    if getsockopt(&fd, sockopt::SockType).is_ok() {
                        socket.connection = Some(Channel::new(fd, Arc::clone(closer)));
                    } else {
                        socket.mapping = Some(fd);
                    }
                }
                _ => {}
            }
            inherited.names.push(name);
        }
        inherited.names.sort_unstable();
        inherited.names.dedup();
        inherited
    }
}

fn socket_name(slot: SocketSlot) -> String {
    let radix = RADIX as usize;
    let rests =
        std::iter::successors(Some(slot.index()), |rest| (*rest >= radix).then_some(rest / radix));
    let digits: Vec<_> =
        rests.filter_map(|rest| char::from_digit((rest % radix) as u32, RADIX)).collect();
    digits.into_iter().rev().collect()
}

/// The state goes last, because a daemon that finds no state discards whatever else it finds.
pub(super) fn lodge_state(
    manager: &dyn ServiceManager,
    state: BorrowedFd<'_>,
    board: BorrowedFd<'_>,
) -> io::Result<()> {
    manager.lodge(&Kept::Board.name(None), &[board])?;
    manager.lodge(STATE, &[state])
}

pub(super) fn lodge_socket(
    manager: &dyn ServiceManager,
    slot: SocketSlot,
    connection: &UnixConnection,
) -> io::Result<()> {
    let descriptors: Vec<_> =
        connection.fd().into_iter().chain([connection.mapping_fd()]).collect();
    manager.lodge(&socket_name(slot), &descriptors)
}

pub(super) fn remove_socket(manager: &dyn ServiceManager, slot: SocketSlot) {
    manager.remove(&socket_name(slot));
}

//! What the daemon keeps in the descriptor store, and under which names. The names are a released
//! format: the next version must find what this one lodged.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use nix::sys::socket::{getsockopt, sockopt};
use rdsd_store::{Slot, SocketSlot};

use crate::ServiceManager;
use crate::channel::Channel;
use crate::closer::Closer;
use crate::connection::UnixConnection;

pub(super) const LISTENER: &str = "rdsd-listener";
const STATE: &str = "rdsd-state";
const BOARD: &str = "rdsd-board";
/// All names together must fit one environment variable, so a socket's is its slot in base 36.
const RADIX: u32 = 36;
/// The state, the board and the listener.
pub(super) const OWN_DESCRIPTORS: usize = 3;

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
    pub sockets: BTreeMap<SocketSlot, StoredSocket>,
    /// Every name but the listener's.
    pub names: Vec<String>,
}

impl Inherited {
    pub fn sort(descriptors: Vec<(String, OwnedFd)>, closer: &Arc<Closer>) -> Self {
        let mut inherited = Self::default();
        for (name, fd) in descriptors {
            match (
                name.as_str(),
                usize::from_str_radix(&name, RADIX).ok().and_then(SocketSlot::new),
            ) {
                (LISTENER, _) => {
                    inherited.listener = Some(fd);
                    continue;
                }
                (STATE, _) => inherited.state = Some(fd),
                (BOARD, _) => inherited.board = Some(fd),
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
    manager.lodge(BOARD, &[board])?;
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

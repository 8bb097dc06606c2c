//! The descriptor that a client shows when it attaches or reattaches.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;

use nix::sys::socket::{SockType, UnixAddr, getpeername, getsockname, getsockopt, sockopt};
use rds_proto::client::Refusal;
use socket2::SockRef;

use super::openings::Caller;
use crate::closer::Closer;
use crate::packets;

/// What tells one socket from every other.
#[derive(Clone, Copy)]
pub(super) struct Identity {
    pub inode: u64,
    pub cookie: u64,
}

/// Takes the one descriptor of the caller's opening, identifies it and closes it.
pub(super) fn identify(caller: &Caller, closer: &Arc<Closer>) -> Result<Identity, Refusal> {
    if !caller.has_descriptors {
        return Err(Refusal::Malformed);
    }
    if !closer.has_room_for(caller.principal()) {
        return Err(Refusal::Resources);
    }
    let connection = caller.connection.as_fd();
    let (copies, are_all) = packets::peek_descriptors(connection).or(Err(Refusal::Resources))?;
    let identity = match &copies[..] {
        [] => Err(Refusal::Resources),
        [shown] if are_all => {
            packets::skip(connection);
            identity_of(shown).ok_or(Refusal::UnknownSocket)
        }
        _ => Err(Refusal::Malformed),
    };
    for copy in copies {
        if is_client_end(&copy, caller) {
            // Kept any longer, our copy would keep the client's own `close` from ending the connection.
            drop(copy);
        } else {
            closer.close_passed(copy, caller.principal());
        }
    }
    identity
}

fn identity_of(shown: &OwnedFd) -> Option<Identity> {
    // Asking for the cookie first proves that it is a socket. On a file of a file system that the
    // client controls, `fstat` could hang.
    let cookie = SockRef::from(shown).cookie().ok()?;
    Some(Identity { inode: nix::sys::stat::fstat(shown).ok()?.st_ino, cookie })
}

/// Whether it is connected to our listener. Then it holds only what we sent, and closes at once.
fn is_client_end(shown: &OwnedFd, caller: &Caller) -> bool {
    let listener = getsockname::<UnixAddr>(caller.connection.as_fd().as_raw_fd());
    // Anyone can give a socket the same name in a mount namespace, but not our user.
    getsockopt(shown, sockopt::PeerCredentials)
        .is_ok_and(|peer| peer.uid() == nix::unistd::geteuid().as_raw())
        && getsockopt(shown, sockopt::SockType) == Ok(SockType::SeqPacket)
        && listener.is_ok_and(|name| getpeername(shown.as_raw_fd()) == Ok(name))
}

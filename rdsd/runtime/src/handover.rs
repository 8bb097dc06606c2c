//! Requests for a socket's mapping that come on the socket's own connection.
//!
//! The process that asks may have no way to the daemon's path. It passes a socket for the answer, and
//! the worker that reads the request leaves it here for the conductor, which bounds unread answers.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use nix::sys::socket::{getsockopt, sockopt};
use parking_lot::Mutex;
use rdsd_store::{Principal, TenantId, Uid};
use socket2::{Domain, SockRef, Type};

use crate::channel::Channel;
use crate::connection::Files;
use crate::{packets, shares};

/// A request that waits for the conductor.
pub struct Handover {
    /// Where the answer goes.
    pub channel: Arc<Channel>,
    /// Who made that socket, or the tenant on whose connection it came.
    pub user: Principal,
    pub files: Files,
}

/// Why a request was not taken.
pub enum Untaken {
    /// Its descriptor cannot be taken just now.
    Later,
    /// It does not bring exactly one connected `SOCK_SEQPACKET` Unix socket.
    Malformed,
}

fn user_of(socket: &impl AsFd, tenant: Option<TenantId>) -> Result<Principal, Untaken> {
    let peer = getsockopt(socket, sockopt::PeerCredentials).or(Err(Untaken::Malformed))?;
    Ok(Principal::of(Uid(peer.uid()), tenant))
}

fn can_take_answer(passed: &OwnedFd) -> bool {
    let socket = SockRef::from(passed);
    socket.domain().is_ok_and(|it| it == Domain::UNIX)
        && socket.r#type().is_ok_and(|it| it == Type::SEQPACKET)
        && socket.peer_addr().is_ok()
}

impl Handover {
    /// Reads the request at the head of `connection`, and leaves it queued. After a success, removing
    /// it cannot block.
    pub fn peek(
        connection: &Channel,
        files: &Files,
        tenant: Option<TenantId>,
    ) -> Result<Self, Untaken> {
        let (closer, owner) = (connection.closer(), user_of(connection, tenant)?);
        if closer.is_behind() || !closer.has_room_for(owner) {
            return Err(Untaken::Later);
        }
        let (mut copies, are_all) =
            packets::peek_descriptors(connection.as_fd()).or(Err(Untaken::Later))?;
        let is_sound = are_all && matches!(&copies[..], [only] if can_take_answer(only));
        let Some(passed) = copies.pop_if(|_| is_sound) else {
            let why = if copies.is_empty() { Untaken::Later } else { Untaken::Malformed };
            copies.into_iter().for_each(|copy| closer.close_passed(copy, owner));
            return Err(why);
        };
        let channel = Arc::new(Channel::passed(passed, Arc::clone(closer)));
        let user = user_of(&*channel, tenant)?;
        Ok(Self { channel, user, files: files.clone() })
    }
}

/// The requests that wait for the conductor.
#[derive(Default)]
pub struct Handovers(Mutex<Vec<Handover>>);

impl Handovers {
    /// Gives the request back if too many are waiting.
    pub fn add(&self, request: Handover) -> Result<(), Handover> {
        let mut waiting = self.0.lock();
        if waiting.len() >= shares::waiting_handovers() {
            return Err(request);
        }
        waiting.push(request);
        Ok(())
    }

    pub fn take(&self) -> Vec<Handover> {
        std::mem::take(&mut self.0.lock())
    }
}

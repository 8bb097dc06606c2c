//! New connections on the Unix socket. Each says what it wants in one packet, and gets one answer.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::sys::socket::{getsockopt, sockopt};
use rds_proto::client::Opening;
use rdsd_store::{Principal, TenantId, Uid};
use slab::Slab;

use super::FIRST_CLIENT;
use crate::channel::Channel;
use crate::{packets, shares};

const SILENCE_TIMEOUT: Duration = Duration::from_secs(5);

/// A connection whose first packet has come.
pub(super) struct Caller {
    pub connection: Arc<Channel>,
    pub user: Uid,
    /// The tenant whose socket it has come to.
    pub tenant: Option<TenantId>,
    pub pid: u32,
    pub packet: Vec<u8>,
    /// If so, the packet is still queued.
    pub has_descriptors: bool,
}

impl Caller {
    pub fn principal(&self) -> Principal {
        Principal::of(self.user, self.tenant)
    }
}

struct Silent {
    connection: Channel,
    user: Uid,
    tenant: Option<TenantId>,
    pid: u32,
    since: Instant,
    /// Most need not be, since their packet is there when they are accepted.
    is_watched: bool,
}

/// The connections that have yet to say what they want.
#[derive(Default)]
pub(super) struct Openings {
    silent: Slab<Silent>,
}

impl Openings {
    /// Starts waiting for a connection's first packet, and returns the token for it.
    /// [`Openings::take`] must follow.
    pub fn add(
        &mut self,
        connection: Channel,
        tenant: Option<TenantId>,
        now: Instant,
    ) -> Option<Token> {
        if self.silent.len() >= shares::silent_connections() {
            self.push_one_out();
        }
        let token = Token(FIRST_CLIENT + self.silent.vacant_key());
        let Ok(peer) = getsockopt(&connection, sockopt::PeerCredentials) else {
            connection.hang_up();
            return None;
        };
        let (user, pid) = (Uid(peer.uid()), peer.pid() as u32);
        self.silent.insert(Silent { connection, user, tenant, pid, since: now, is_watched: false });
        Some(token)
    }

    /// Hangs up on the oldest connection of the user who has most. Its client then tries again.
    fn push_one_out(&mut self) {
        let (mut counts, owner) =
            (BTreeMap::<_, usize>::new(), |it: &Silent| Principal::of(it.user, it.tenant));
        self.silent.iter().for_each(|(_, silent)| *counts.entry(owner(silent)).or_default() += 1);
        let chosen =
            self.silent.iter().min_by_key(|(_, it)| (Reverse(counts[&owner(it)]), it.since));
        if let Some(index) = chosen.map(|(index, _)| index) {
            self.silent.remove(index).connection.hang_up();
        }
    }

    /// Takes the connection with this token, if its packet has come.
    pub fn take(&mut self, Token(token): Token, registry: &Registry) -> Option<Caller> {
        let index = token - FIRST_CLIENT;
        let mut packet = vec![0; Opening::MAX_BYTES];
        let silent = self.silent.get_mut(index)?;
        let peeked = packets::peek(silent.connection.as_fd(), &mut packet);
        let source = &mut SourceFd(&silent.connection.as_fd().as_raw_fd());
        if peeked.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
            && (std::mem::replace(&mut silent.is_watched, true)
                || registry.register(source, Token(token), Interest::READABLE).is_ok())
        {
            return None;
        }
        let Silent { connection, user, tenant, pid, is_watched, .. } = self.silent.remove(index);
        if is_watched {
            let _ = registry.deregister(source);
        }
        let Ok(packets::Peeked { bytes: bytes @ 1.., has_descriptors }) = peeked else {
            connection.hang_up();
            return None;
        };
        if !has_descriptors {
            packets::skip(connection.as_fd());
        }
        packet.truncate(bytes);
        Some(Caller {
            connection: Arc::new(connection),
            user,
            tenant,
            pid,
            packet,
            has_descriptors,
        })
    }

    /// Hangs up on the connections that have been silent for too long.
    pub fn expire(&mut self, now: Instant) {
        self.silent.retain(|_, silent| {
            let is_in_time = now - silent.since < SILENCE_TIMEOUT;
            if !is_in_time {
                silent.connection.hang_up();
            }
            is_in_time
        });
    }
}

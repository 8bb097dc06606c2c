//! New connections on the Unix socket. Each says what it wants in one packet, and gets one answer.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::sys::socket::{UnixCredentials, getsockopt, sockopt};
use rds_proto::client::{Answer, Opening, Refusal};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use slab::Slab;

use super::FIRST_CLIENT;

/// How many connections may have said nothing yet. One more pushes out the oldest, whose client
/// then tries again.
const MAX_SILENT: usize = 256;
const SILENCE_TIMEOUT: Duration = Duration::from_secs(5);

/// A connection whose first packet has come.
pub(super) struct Caller {
    pub connection: OwnedFd,
    pub credentials: UnixCredentials,
    pub packet: Vec<u8>,
    /// The first descriptor that came with the packet.
    pub shown: Option<OwnedFd>,
}

/// The connections that have yet to say what they want.
#[derive(Default)]
pub(super) struct Openings {
    /// Each with the time when it came.
    silent: Slab<(OwnedFd, Instant)>,
}

impl Openings {
    /// Starts waiting for a connection's first packet, and returns the token for it.
    pub fn add(&mut self, connection: OwnedFd, registry: &Registry, now: Instant) -> Option<Token> {
        if self.silent.len() == MAX_SILENT {
            let oldest = self.silent.iter().min_by_key(|(_, (_, since))| *since)?.0;
            self.silent.remove(oldest);
        }
        let token = Token(FIRST_CLIENT + self.silent.vacant_key());
        registry
            .register(&mut SourceFd(&connection.as_raw_fd()), token, Interest::READABLE)
            .ok()?;
        self.silent.insert((connection, now));
        Some(token)
    }

    /// Takes the connection with this token, if its packet has come.
    pub fn take(&mut self, Token(token): Token, registry: &Registry) -> Option<Caller> {
        let index = token - FIRST_CLIENT;
        let mut packet = vec![0; Opening::MAX_BYTES];
        let received = receive(self.silent.get(index)?.0.as_fd(), &mut packet);
        if received.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            return None;
        }
        let (connection, _) = self.silent.remove(index);
        let _ = registry.deregister(&mut SourceFd(&connection.as_raw_fd()));
        let (length, shown) = received.ok().filter(|&(length, _)| length > 0)?;
        packet.truncate(length);
        let credentials = getsockopt(&connection, sockopt::PeerCredentials).ok()?;
        Some(Caller { connection, credentials, packet, shown })
    }

    /// Drops the connections that have been silent for too long.
    pub fn expire(&mut self, now: Instant) {
        self.silent.retain(|_, (_, since)| now - *since < SILENCE_TIMEOUT);
    }
}

/// Reads one packet, and the first descriptor that came with it.
fn receive(connection: BorrowedFd<'_>, packet: &mut [u8]) -> io::Result<(usize, Option<OwnedFd>)> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let received =
        rustix::net::recvmsg(connection, &mut [IoSliceMut::new(packet)], &mut control, flags)?;
    let shown = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Ok((received.bytes, shown))
}

/// Sends the answer, and says whether it went. It does not if the client has gone.
pub(super) fn answer(
    connection: BorrowedFd<'_>,
    result: Result<&[BorrowedFd<'_>], Refusal>,
) -> bool {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut room);
    if let Ok(descriptors) = result {
        control.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    let packet = Answer(result.map(drop)).encode();
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    rustix::net::sendmsg(connection, &[IoSlice::new(&packet)], &mut control, flags).is_ok()
}

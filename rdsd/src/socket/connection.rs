//! The socket's connection: bells and plugs in, tokens out, and the hang-up.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{MsgFlags, Shutdown, recv, send, shutdown};
use rds_proto::client::{BELL_BYTES, PLUG_BYTES, Token};

use super::{Fault, Socket, wake};
use crate::shared::Shared;
use crate::state::crash;

/// A client that never stops ringing gets no more of a worker than this at a time.
const PACKETS_PER_VISIT: usize = 32;

/// The length of the next packet, which is removed unless `flags` says to peek.
fn next_packet(connection: BorrowedFd<'_>, flags: MsgFlags) -> Result<usize, Errno> {
    recv(connection.as_raw_fd(), &mut [], flags | MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_TRUNC)
}

impl Socket {
    /// Reads bells and plugs, leaving a last plug while the socket has no room. Says whether more
    /// packets may be waiting.
    pub fn read_connection(&self, shared: &Shared) -> bool {
        let Some(connection) = self.connection() else { return false };
        for _ in 0..PACKETS_PER_VISIT {
            match next_packet(connection, MsgFlags::MSG_PEEK) {
                Ok(BELL_BYTES) => {}
                Ok(PLUG_BYTES) => {
                    if rustix::io::ioctl_fionread(connection) == Ok(PLUG_BYTES as u64) {
                        self.plugged.store(true, SeqCst);
                        if !self.has_send_room() {
                            return false;
                        }
                        self.mapping().header.signals.plugged.store(0, SeqCst);
                    }
                }
                Ok(0) if self.has_hung_up() => return false,
                Ok(length) => {
                    self.fault(shared, Fault::Packet(length));
                    return false;
                }
                Err(_) => return false,
            }
            crash::step();
            let _ = next_packet(connection, MsgFlags::empty());
            self.plugged.store(false, SeqCst);
            // A packet that is read before the worker next polls raises no event, and this one
            // may have been rung after the worker's last look at the socket.
            self.poke();
        }
        true
    }

    /// Gives the client back `POLLOUT` if it was plugged and has room now.
    pub(super) fn unplug_if_room(&self, shared: &Shared) {
        let claimed = &self.mapping().header.signals.plugged;
        if (self.plugged.load(SeqCst) || claimed.load(Relaxed) != 0) && self.has_send_room() {
            // A client may have been killed between claiming the plug and sending it.
            claimed.store(0, SeqCst);
            self.read_connection(shared);
        }
    }

    /// Makes the connection readable.
    pub(super) fn send_token(&self, token: Token) {
        crash::step();
        if let Some(connection) = self.connection() {
            // A full connection is readable already, and a closed one needs nothing.
            let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
            let _ = send(connection.as_raw_fd(), &token.encode(), flags);
        }
        crash::step();
    }

    /// Whether the client has closed its last descriptor, or was cut off.
    pub fn has_hung_up(&self) -> bool {
        self.connection().is_none_or(|connection| {
            let mut watched =
                [PollFd::new(connection, PollFlags::from_bits_retain(libc::POLLRDHUP))];
            poll(&mut watched, PollTimeout::ZERO) == Ok(1)
        })
    }

    /// Ends the connection. Closing it would not, since the store holds a copy.
    pub fn hang_up(&self) {
        if let Some(connection) = self.connection() {
            let _ = shutdown(connection.as_raw_fd(), Shutdown::Both);
        }
        let signals = &self.mapping().header.signals;
        [&signals.readable, &signals.writable, &signals.control].into_iter().for_each(wake);
    }
}

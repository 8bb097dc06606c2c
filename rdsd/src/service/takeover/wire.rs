//! The connection between a successor and its predecessor.
//!
//! | Successor | Predecessor |
//! |---|---|
//! | `Hello` | `Total`, or `Refused` |
//! | `More`, as often as needed | `Batch`, with its descriptors |
//! | `All` | `Go` |
//! | Ends its half once it serves | |
//!
//! One batch is in flight at a time, since Linux limits a user's descriptors in flight.

use std::io::{self, ErrorKind, IoSlice};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{ControlMessage, MsgFlags, getsockopt, recv, sendmsg, sockopt};
use rdsd_runtime::ServiceManager;

use crate::service::Manager;
use crate::service::handover::{self, Packet};

/// Their names fit in a packet too, being a few bytes each.
pub const BATCH_DESCRIPTORS: usize = 250;
const HALF_CLOSED: PollFlags = PollFlags::from_bits_retain(libc::POLLRDHUP);
/// Waits are counted in these, so a pause of the whole machine uses up little of one.
const STEP: Duration = Duration::from_millis(250);

#[derive(Debug, PartialEq, Eq)]
pub enum Message {
    Hello,
    Refused(String),
    Total(usize),
    More,
    /// The names of its descriptors.
    Batch(Vec<String>),
    All,
    Go,
    /// Perhaps a later version's.
    Unknown,
}

impl Message {
    fn encode(&self) -> String {
        match self {
            Self::Hello => "hello 1".into(),
            Self::Refused(reason) => format!("refused {reason}"),
            Self::Total(count) => format!("total {count}"),
            Self::More => "more".into(),
            Self::Batch(names) => format!("batch {}", names.join(":")),
            Self::All => "all".into(),
            Self::Go => "go".into(),
            Self::Unknown => "unknown".into(),
        }
    }

    fn decode(text: &str) -> Self {
        match text.split_once(' ').unwrap_or((text, "")) {
            ("hello", "1") => Self::Hello,
            ("refused", reason) => Self::Refused(reason.into()),
            ("total", count) => count.parse().map_or(Self::Unknown, Self::Total),
            ("more", "") => Self::More,
            ("batch", names) => Self::Batch(names.split(':').map(String::from).collect()),
            ("all", "") => Self::All,
            ("go", "") => Self::Go,
            _ => Self::Unknown,
        }
    }
}

/// One end. No call blocks but those named `wait`, which feed the watchdog of their `manager`.
#[derive(Debug)]
pub struct Wire(OwnedFd);

impl From<OwnedFd> for Wire {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl From<Wire> for OwnedFd {
    fn from(wire: Wire) -> Self {
        wire.0
    }
}

impl AsFd for Wire {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Wire {
    pub fn peer_user(&self) -> io::Result<u32> {
        Ok(getsockopt(&self.0, sockopt::PeerCredentials)?.uid())
    }

    pub fn send(&self, message: &Message, descriptors: &[BorrowedFd]) -> io::Result<()> {
        let numbers: Vec<RawFd> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = [ControlMessage::ScmRights(&numbers)];
        let control = if numbers.is_empty() { &[][..] } else { &rights };
        let (text, flags) = (message.encode(), MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL);
        sendmsg::<()>(self.0.as_raw_fd(), &[IoSlice::new(text.as_bytes())], control, flags, None)?;
        Ok(())
    }

    /// Takes the message that waits.
    pub fn receive(&self) -> io::Result<(Message, Vec<OwnedFd>)> {
        // A peer that closes with something unread causes one error, ahead of its last message.
        let next = || handover::receive(self.as_fd());
        let again = |error: io::Error| match error.kind() {
            ErrorKind::ConnectionReset => next(),
            _ => Err(error),
        };
        match next().or_else(again)? {
            Some(Packet { truncated: true, .. }) => Err(Errno::EMFILE.into()),
            Some(packet) if !packet.text.is_empty() => {
                Ok((Message::decode(&packet.text), packet.descriptors))
            }
            _ => Err(ErrorKind::ConnectionReset.into()),
        }
    }

    /// The short message that waits, which stays queued.
    pub fn peek(&self) -> Option<Message> {
        let (mut text, flags) = ([0; 16], MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT);
        let length =
            recv(self.0.as_raw_fd(), &mut text, flags).ok().filter(|&length| length > 0)?;
        Some(Message::decode(&String::from_utf8_lossy(&text[..length])))
    }

    /// Waits for a message, or for the end of the connection.
    pub fn wait(&self, patience: Duration, manager: &Manager) -> io::Result<()> {
        let mut left = patience;
        while !self.wait_one_step(PollFlags::POLLIN, manager) {
            left = left.checked_sub(step(manager)).ok_or(ErrorKind::TimedOut)?;
        }
        Ok(())
    }

    /// Waits until the successor serves, or is gone. Says whether it serves.
    pub fn wait_for_verdict(&self, manager: &Manager) -> bool {
        while !self.wait_one_step(HALF_CLOSED, manager) {}
        !self.has_ended()
    }

    fn wait_one_step(&self, events: PollFlags, manager: &Manager) -> bool {
        if manager.watchdog_interval().is_some() {
            manager.feed_watchdog();
        }
        self.shows(events, step(manager))
    }

    /// Whether one of `events` comes in time, or the end of the connection.
    fn shows(&self, events: PollFlags, timeout: Duration) -> bool {
        let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
        poll(&mut [PollFd::new(self.as_fd(), events)], timeout) == Ok(1)
    }

    pub fn has_ended(&self) -> bool {
        self.shows(PollFlags::POLLHUP, Duration::ZERO)
    }

    /// Unlike a message, this cannot be used up by a predecessor that is then killed.
    pub fn say_serving(&self) {
        let _ = socket2::SockRef::from(self).shutdown(Shutdown::Write);
    }

    /// Ends the connection for both sides, whatever copies there are.
    pub fn hang_up(&self) {
        let _ = socket2::SockRef::from(self).shutdown(Shutdown::Both);
    }
}

fn step(manager: &Manager) -> Duration {
    manager.watchdog_interval().map_or(STEP, |interval| interval.min(STEP))
}

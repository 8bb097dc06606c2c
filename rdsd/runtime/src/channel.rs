//! The daemon's end of a client's connection, which any thread may drop without being held up.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{Shutdown, shutdown};

use crate::closer::Closer;
use crate::packets;

/// A Unix connection, in whose queue the client may have left descriptors.
pub struct Channel {
    /// Only the drop takes it.
    fd: Option<OwnedFd>,
    closer: Arc<Closer>,
    is_answer_read: AtomicBool,
    /// The client made this end too, and can set options that hide what is queued in it.
    is_passed: bool,
}

impl Channel {
    pub fn new(fd: OwnedFd, closer: Arc<Closer>) -> Self {
        Self { fd: Some(fd), closer, is_answer_read: AtomicBool::new(false), is_passed: false }
    }

    /// For a socket that a client has passed.
    pub fn passed(fd: OwnedFd, closer: Arc<Closer>) -> Self {
        let mut channel = Self::new(fd, closer);
        channel.is_passed = true;
        channel
    }

    pub fn closer(&self) -> &Arc<Closer> {
        &self.closer
    }

    /// Whether the client has read the answer to its opening, or has closed its end. It must not be
    /// asked before that answer is sent, and must be before any later packet is.
    pub fn is_answer_read(&self) -> bool {
        if !self.is_answer_read.load(Relaxed) && !rdsd_sys::has_unread_output(self.as_fd()) {
            self.is_answer_read.store(true, Relaxed);
        }
        self.is_answer_read.load(Relaxed)
    }

    /// Whether no more packets can come.
    pub fn has_input_ended(&self) -> bool {
        self.shows(PollFlags::from_bits_retain(libc::POLLRDHUP))
    }

    /// Whether the connection has ended in both directions.
    pub fn has_ended(&self) -> bool {
        self.shows(PollFlags::POLLHUP)
    }

    fn shows(&self, event: PollFlags) -> bool {
        poll(&mut [PollFd::new(self.as_fd(), event)], PollTimeout::ZERO) == Ok(1)
    }

    /// Takes no more packets.
    pub fn end_input(&self) {
        let _ = shutdown(self.as_fd().as_raw_fd(), Shutdown::Read);
    }

    /// Ends the connection for both sides, whatever copies there are.
    pub fn hang_up(&self) {
        let _ = shutdown(self.as_fd().as_raw_fd(), Shutdown::Both);
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_ref().expect("it is open until dropped").as_fd()
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let has_input_ended = self.has_input_ended();
        let Some(fd) = self.fd.take() else { return };
        if self.is_passed {
            self.closer.close_socket(fd);
        } else if !has_input_ended {
            // The daemon is starting or stopping. What is queued may be the next one's to read.
            rdsd_sys::without_lingering(|| drop(fd));
        } else if !packets::discard_harmless(fd.as_fd()) {
            self.closer.close_connection(fd);
        }
    }
}

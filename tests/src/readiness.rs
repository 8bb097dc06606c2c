//! What `poll` and an edge-triggered `epoll` say of one socket.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::{PATIENCE, uninterrupted, wait_until};

/// Watches a socket in both ways at once.
#[derive(Debug)]
pub struct Readiness {
    /// A copy, so that polling it gives the library no chance to put things right.
    descriptor: OwnedFd,
    edges: OwnedFd,
}

impl Readiness {
    /// Starts to watch for reading and writing.
    pub fn of(socket: impl AsFd) -> Self {
        let descriptor = socket.as_fd().try_clone_to_owned().expect("a descriptor");
        let edges = epoll::create(CreateFlags::CLOEXEC).expect("an epoll set");
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        epoll::add(&edges, &descriptor, EventData::new_u64(0), flags).expect("epoll_ctl");
        Self { descriptor, edges }
    }

    /// What `poll` reports now.
    pub fn level(&self) -> PollFlags {
        let mut entry = [PollFd::new(&self.descriptor, PollFlags::IN | PollFlags::OUT)];
        rustix::event::poll(&mut entry, Some(&Timespec::default())).expect("poll");
        entry[0].revents()
    }

    /// Takes the edges so far, as an event loop has done by the time that it goes to sleep.
    pub fn forget_edges(&self) {
        self.next_edge(Duration::ZERO);
    }

    /// Waits until edges have brought all of `wanted`, and checks that `poll` agrees.
    #[track_caller]
    pub fn wait_for(&self, wanted: PollFlags) {
        let mut missing = wanted;
        wait_until("a wake-up", || {
            missing -= self.next_edge(PATIENCE);
            missing.is_empty()
        });
        assert!(self.level().contains(wanted), "poll gives {:?}", self.level());
    }

    fn next_edge(&self, timeout: Duration) -> PollFlags {
        let (mut found, timeout) = (Vec::with_capacity(1), Timespec::try_from(timeout).ok());
        uninterrupted(|| epoll::wait(&self.edges, spare_capacity(&mut found), timeout.as_ref()))
            .expect("epoll_wait");
        // Linux gives the two kinds of flags the same numbers.
        let flags = found.first().map_or(EventFlags::empty(), |event| event.flags);
        PollFlags::from_bits_truncate(flags.bits() as u16)
    }
}

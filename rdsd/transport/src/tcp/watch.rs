//! A connector's own epoll set, which is one descriptor in the conductor's.

use std::io;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token};

use super::listeners::{LISTENERS, Listeners};
use crate::Context;

pub struct Watch {
    poll: Poll,
    events: Events,
}

impl Watch {
    pub fn new(context: &Context) -> io::Result<Self> {
        let poll = Poll::new()?;
        let source = &mut SourceFd(&poll.as_raw_fd());
        context.registry.register(source, context.token, Interest::READABLE)?;
        Ok(Self { poll, events: Events::with_capacity(256) })
    }

    pub fn registry(&self) -> &Registry {
        self.poll.registry()
    }

    /// Gives the tokens of the connections that have an event, and has the `listeners` accept if one
    /// of them has.
    pub fn take_ready(&mut self, listeners: &mut Listeners, now: Instant) -> Vec<usize> {
        let mut ready = Vec::new();
        // The conductor watches this set edge-triggered, so every event must be taken now.
        while self.poll.poll(&mut self.events, Some(Duration::ZERO)).is_ok()
            && !self.events.is_empty()
        {
            for event in &self.events {
                match event.token() {
                    LISTENERS => listeners.accept_at = Some(now),
                    Token(token) => ready.push(token),
                }
            }
        }
        ready
    }
}

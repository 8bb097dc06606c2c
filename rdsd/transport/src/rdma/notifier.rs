//! A worker's completion channel for one HCA.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use parking_lot::Mutex;
use rds_verbs::CompletionChannel;
use rdsd_base::{LinkId, Task};

use crate::Notifier;

/// The channel, and the task of each link that uses it.
pub struct Channel {
    pub completions: Arc<CompletionChannel>,
    /// The conductor locks this only as a link begins and ends.
    pub tasks: Mutex<HashMap<LinkId, Task>>,
}

impl Notifier for Arc<Channel> {
    fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        registry.register(&mut SourceFd(&self.completions.as_raw_fd()), token, Interest::READABLE)
    }

    fn deregister(&mut self, registry: &Registry) {
        // It fails only if `register` did.
        let _ = registry.deregister(&mut SourceFd(&self.completions.as_raw_fd()));
    }

    fn drain(&mut self, wake: &mut dyn FnMut(Task)) {
        // An error means that the device is gone, which the conductor hears too.
        while let Ok(Some(id)) = self.completions.next_event() {
            let task = self.tasks.lock().get(&LinkId(id)).copied();
            task.into_iter().for_each(&mut *wake);
        }
    }
}

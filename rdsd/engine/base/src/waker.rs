//! How any thread gets a worker to look at one of its sockets or links.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use rdsd_store::{SessionSlot, SocketSlot, WorkerId};

use crate::LinkId;

/// Something that a worker serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    /// The socket in this slot.
    Socket(SocketSlot),
    /// The link of the session in this slot.
    Link(SessionSlot),
    /// Its standby links.
    Standbys(SessionSlot),
    /// A link whose peer is being asked for a key. The worker only tells the conductor.
    Vetting(LinkId),
}

/// Passes tasks to workers.
pub trait Scheduler: Send + Sync {
    /// Has `worker` serve `task` soon. It may be called under any lock.
    fn schedule(&self, worker: WorkerId, task: Task);
}

/// Schedules one task, unless its worker is polling it anyway.
pub struct Waker {
    scheduler: Arc<dyn Scheduler>,
    worker: WorkerId,
    task: Task,
    /// Set while the worker polls the task, has been asked to, or has yet to be given it.
    polled: AtomicBool,
}

impl Waker {
    /// The waker of a task that `worker` has yet to be given.
    pub fn new(scheduler: Arc<dyn Scheduler>, worker: WorkerId, task: Task) -> Self {
        Self { scheduler, worker, task, polled: AtomicBool::new(true) }
    }

    /// The worker that serves the task.
    pub fn worker(&self) -> WorkerId {
        self.worker
    }

    /// Makes sure that the worker sees all that was done before this call.
    #[inline]
    pub fn wake(&self) {
        if !self.polled.swap(true, SeqCst) {
            self.scheduler.schedule(self.worker, self.task);
        }
    }

    /// Worker: says whether it polls the task. After stopping it must serve the task once more.
    #[inline]
    pub fn set_polled(&self, polled: bool) {
        // A swap, so that the worker also sees what was done before any wake that it has absorbed.
        self.polled.swap(polled, SeqCst);
    }
}

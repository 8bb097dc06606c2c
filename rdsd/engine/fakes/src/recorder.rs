//! Keeps what the engine says, for a test to look at.

use std::fmt::Display;

use parking_lot::Mutex;
use rdsd_base::{EventLog, Scheduler, Severity, Task, Topic};
use rdsd_store::WorkerId;

/// An event log and a scheduler that only remember.
#[derive(Default)]
pub struct Recorder {
    events: Mutex<Vec<String>>,
    tasks: Mutex<Vec<Task>>,
}

impl Recorder {
    /// The events since the last call, each as "subject: text".
    pub fn take_events(&self) -> Vec<String> {
        std::mem::take(&mut self.events.lock())
    }

    /// The tasks that were scheduled since the last call.
    pub fn take_tasks(&self) -> Vec<Task> {
        std::mem::take(&mut self.tasks.lock())
    }
}

impl EventLog for Recorder {
    fn record(&self, _: Severity, _: Topic, subject: &dyn Display, text: &dyn Display) {
        self.events.lock().push(format!("{subject}: {text}"));
    }
}

impl Scheduler for Recorder {
    fn schedule(&self, _: WorkerId, task: Task) {
        self.tasks.lock().push(task);
    }
}

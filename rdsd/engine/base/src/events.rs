//! Changes that an operator should hear of.

use std::fmt::Display;

/// What an event is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Topic {
    Link,
    Device,
    Socket,
    Daemon,
}

impl Topic {
    /// The `kind` of the event in JSON. Scripts rely on these words.
    pub fn name(self) -> &'static str {
        match self {
            Self::Link => "link",
            Self::Device => "device",
            Self::Socket => "socket",
            Self::Daemon => "daemon",
        }
    }
}

/// Whether an event is a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Severity {
    Note,
    Warning,
}

/// Takes events, from any thread and under any lock.
pub trait EventLog: Send + Sync {
    /// Records that `text` happened to `subject`.
    fn record(&self, severity: Severity, topic: Topic, subject: &dyn Display, text: &dyn Display);
}

impl dyn EventLog + '_ {
    /// Records an ordinary change.
    pub fn note(&self, topic: Topic, subject: impl Display, text: impl Display) {
        self.record(Severity::Note, topic, &subject, &text);
    }

    /// Records a fault.
    pub fn warn(&self, topic: Topic, subject: impl Display, text: impl Display) {
        self.record(Severity::Warning, topic, &subject, &text);
    }
}

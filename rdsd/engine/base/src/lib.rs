//! What the parts of the engine share, and the interfaces through which they reach the outside.
//!
//! The engine makes no system call. It moves frames through a [`Link`], talks to a client through a
//! [`Connection`], pins memory through a [`Registrar`], proves a [`Key`], tells the operator through
//! an [`EventLog`] and asks for a worker's attention through a [`Scheduler`]. The daemon implements
//! these with system calls, and the simulator in plain memory.
#![forbid(unsafe_code)]

mod connection;
mod crowd;
mod errand;
mod events;
mod link;
mod link_error;
mod load;
mod loan;
mod outbox;
mod path;
mod policy;
mod remote;
mod security;
mod slots;
mod stream;
mod tenant;
mod waker;

pub use connection::{Client, Connection, Sleepers};
pub use crowd::Crowd;
pub use errand::{Awaited, Errand};
pub use events::{EventLog, Severity, Topic};
pub use link::{Admission, Capabilities, FrameSink, Frames, Link, LinkId, Peer};
pub use link_error::{Decision, Fault, FaultKind, KeyFault, LinkError, Silence};
pub use load::{Load, Outstanding};
pub use loan::{Lender, Loan};
pub use outbox::{Outbox, Part};
pub use path::{LinkKey, Path};
pub use policy::{Limits, MAX_BUDGET_BYTES, Policy, Timeouts};
pub use remote::{
    LocalKey, OfferId, Operation, Pinning, RegionMemory, Registrar, Registration,
    RegistrationError, WorkRequest,
};
pub use security::{Cipher, Dialler, Key, Proof, Security};
pub use slots::Slots;
pub use stream::{ByteStream, StreamReader};
pub use tenant::Tenant;
pub use waker::{Scheduler, Task, Waker};

/// Orders the times that local ports became congested, so that it can be told whether a congestion
/// map that was sent included a given one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct StallSerial(pub u64);

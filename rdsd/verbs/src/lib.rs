//! Owning, safe wrappers for the verbs and RDMA CM objects that rdsd uses.
//!
//! Dropping an object frees it, and a child keeps its parent alive. Every descriptor is
//! non-blocking. Events are copied out and acknowledged at once, so no destructor waits for one.
//! A [`Buffer`] belongs to its [`QueuePair`] for as long as the HCA may touch it.
//!
//! A queue pair is not tied to its [`CmId`]: [`QueuePair::activate`] asks the id for the
//! attributes. One thread can therefore handle CM events while another drives the queue pair.

#![allow(unsafe_code)]

mod async_event;
mod buffer;
mod cm_channel;
mod cm_id;
mod completion_channel;
mod completion_queue;
mod context;
mod device;
mod error;
mod inline;
mod memory_region;
mod path;
mod protection_domain;
mod queue_pair;
mod receive_queue;
mod send_queue;

pub use async_event::{AsyncEvent, QueuePairError};
pub use buffer::{Buffer, HUGE_PAGE_BYTES, Pages};
pub use cm_channel::{CmChannel, CmEvent, CmEventKind, ConnectRequest, PeerData, RejectReason};
pub use cm_id::{CmId, ConnectParams, ReadDepths, RouteResolver};
pub use completion_channel::CompletionChannel;
pub use completion_queue::{CompletionError, POLL_BATCH};
pub use context::{Context, DeviceLimits, LinkLayer, Port, PortState};
pub use device::{Device, DeviceId, allow_destroy_after_unplug};
pub use error::{Error, Result};
pub use inline::inline_limit;
pub use memory_region::{MemoryRegion, RemoteAccess, Segment};
pub use path::PathSettings;
pub use protection_domain::ProtectionDomain;
pub use queue_pair::{QueuePair, QueuePairConfig};
pub use receive_queue::ReceiveQueue;
pub use send_queue::{Direction, Gather, Pushed, SendFlags, SendQueue, Transfer, Work};

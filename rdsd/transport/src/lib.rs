//! The two transports. Each has a [`Connector`], which makes links on the conductor's thread, and
//! implements the engine's [`Link`](rdsd_base::Link), which workers drive.
#![forbid(unsafe_code)]

mod connector;
mod errands;
mod rdma;
mod settings;
mod source;
mod tcp;

pub use connector::{Conductor, Connector, Context, Notifier, NotifierId, Served};
pub use errands::Errands;
pub use rdma::RdmaConnector;
pub use rdsd_queues::Rdma;
pub use settings::Settings;
pub use source::Source;
pub use tcp::{TcpCalls, TcpConnector};

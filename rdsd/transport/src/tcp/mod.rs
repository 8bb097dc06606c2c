//! RDS over TCP.

mod calls;
mod connector;
mod fault;
mod link;
mod listeners;
mod sockets;
mod turns;
mod watch;

pub use calls::TcpCalls;
pub use connector::TcpConnector;

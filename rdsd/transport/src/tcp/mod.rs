//! RDS over TCP.

mod connector;
mod fault;
mod link;
mod sockets;

pub use connector::TcpConnector;

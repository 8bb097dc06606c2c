//! RDS over TCP.

mod connector;
mod link;
mod sockets;

pub use connector::TcpConnector;

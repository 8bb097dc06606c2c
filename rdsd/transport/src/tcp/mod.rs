//! RDS over TCP.

mod connector;
mod fault;
mod link;
mod sockets;
mod turns;

pub use connector::TcpConnector;

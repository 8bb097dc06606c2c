//! RDS over TCP.

mod connector;
mod link;

pub use connector::TcpConnector;

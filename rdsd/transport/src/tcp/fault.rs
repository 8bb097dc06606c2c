//! Why a TCP link ended or could not be made, and why an address has no listener.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use rds_proto::wire::TCP_PORT;
use rdsd_base::{Fault, FaultKind};

/// Why a TCP link ended or could not be made.
#[derive(Debug, thiserror::Error)]
pub enum TcpFault {
    #[error("connection refused: nothing listens on the peer's TCP port {0}")]
    Refused(u16),
    #[error("cannot connect: {0}")]
    Connect(io::Error),
    #[error("the peer did not answer: check the route and any firewall")]
    ConnectTimeout,
    #[error(
        "not dialled yet: too many other peers are being dialled; raise rdsd's limit on descriptors"
    )]
    NoTurn,
    #[error("the peer opened a second connection beside a live one")]
    SecondConnection,
    #[error("the peer closed the connection")]
    Closed,
    #[error("cannot watch the link: {0}")]
    Watch(io::Error),
    /// A call on a connected socket failed.
    #[error(transparent)]
    Socket(io::Error),
}

impl TcpFault {
    /// The fault of a dial to `port` that ended with `error`.
    pub fn of_dial(error: io::Error, port: u16) -> Self {
        match error.kind() {
            ErrorKind::ConnectionRefused => Self::Refused(port),
            _ => Self::Connect(error),
        }
    }
}

impl Fault for TcpFault {
    fn kind(&self) -> FaultKind {
        match self {
            Self::Refused(_) | Self::SecondConnection | Self::Closed => FaultKind::Peer,
            Self::ConnectTimeout => FaultKind::Path,
            Self::NoTurn | Self::Watch(_) => FaultKind::Local,
            Self::Connect(error) | Self::Socket(error) => match error.kind() {
                ErrorKind::ConnectionRefused
                | ErrorKind::ConnectionReset
                | ErrorKind::BrokenPipe => FaultKind::Peer,
                ErrorKind::TimedOut
                | ErrorKind::HostUnreachable
                | ErrorKind::NetworkUnreachable => FaultKind::Path,
                ErrorKind::NetworkDown | ErrorKind::AddrNotAvailable => FaultKind::Device,
                _ => FaultKind::Local,
            },
        }
    }
}

/// Why an address has no TCP listener.
#[derive(Debug, thiserror::Error)]
#[error("cannot listen on TCP {address}: {error}{}", self.hint())]
pub struct ListenError {
    pub address: SocketAddr,
    pub error: io::Error,
}

impl ListenError {
    fn hint(&self) -> &'static str {
        match self.error.kind() {
            ErrorKind::AddrInUse if self.address.port() == TCP_PORT => {
                "; another rdsd or the rds_tcp module holds the port"
            }
            ErrorKind::AddrInUse => "; another program holds the port",
            _ => "",
        }
    }
}

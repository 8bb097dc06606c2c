//! One socket type over both implementations of RDS, so that a check runs on either.

use std::io;
use std::net::{Shutdown, SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};

use crate::PATIENCE;
use crate::traffic::LARGEST_BYTES;

/// An implementation of RDS.
#[derive(Clone, Debug)]
pub enum Stack {
    /// The kernel's AF_RDS, in a guest that has loaded `rds_tcp` or `rds_rdma`.
    Kernel,
    /// librds, through the daemon at this socket path.
    Rdsd(PathBuf),
}

impl Stack {
    /// A blocking socket with room for the largest message, and time-outs of [`PATIENCE`].
    #[track_caller]
    pub fn bind(&self, address: SocketAddr) -> Endpoint {
        self.try_bind(address).unwrap_or_else(|error| panic!("binding {address}: {error}"))
    }

    /// The same, where binding may fail.
    pub fn try_bind(&self, address: SocketAddr) -> io::Result<Endpoint> {
        let endpoint = match self {
            Self::Kernel => {
                let socket =
                    socket2::Socket::new(libc::AF_RDS.into(), socket2::Type::SEQPACKET, None)?;
                setsockopt(&socket, sockopt::SndBufForce, &LARGEST_BYTES)?;
                setsockopt(&socket, sockopt::RcvBufForce, &LARGEST_BYTES)?;
                socket.bind(&address.into())?;
                Endpoint::Kernel(socket.into())
            }
            Self::Rdsd(path) => Endpoint::Rdsd(rds::Socket::options().daemon(path).bind(address)?),
        };
        endpoint.set_timeouts(PATIENCE);
        Ok(endpoint)
    }
}

/// A bound RDS socket.
#[derive(Debug)]
pub enum Endpoint {
    /// The kernel's, in the standard type that makes nearly the right system calls.
    Kernel(UdpSocket),
    /// librds's.
    Rdsd(rds::Socket),
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if let Self::Rdsd(socket) = self {
            close_now(socket);
        }
    }
}

/// Ends a socket that is about to be closed. A process that another test is just starting holds a
/// copy of every descriptor until its `exec`, which would keep the socket's port taken meanwhile.
pub fn close_now(socket: &impl AsFd) {
    let _ = socket2::SockRef::from(socket).shutdown(Shutdown::Both);
}

macro_rules! on_either {
    ($endpoint:expr, $socket:ident => $call:expr) => {
        match $endpoint {
            Endpoint::Kernel($socket) => $call,
            Endpoint::Rdsd($socket) => $call.map_err(io::Error::from),
        }
    };
}

/// The errno of an error from either stack.
pub fn errno(error: &io::Error) -> Option<i32> {
    let from_librds = error.get_ref().and_then(|inner| inner.downcast_ref::<rds::Error>());
    from_librds.map(rds::Error::errno).or(error.raw_os_error())
}

impl Endpoint {
    /// The librds socket, for the calls that only it has.
    #[track_caller]
    pub fn rds(&self) -> &rds::Socket {
        match self {
            Self::Rdsd(socket) => socket,
            Self::Kernel(_) => panic!("a kernel socket"),
        }
    }

    /// Sends one message.
    pub fn send_to(&self, message: &[u8], target: SocketAddr) -> io::Result<usize> {
        match self {
            // `UdpSocket` would add MSG_NOSIGNAL, which AF_RDS refuses.
            Self::Kernel(socket) => socket2::SockRef::from(socket).send_to(message, &target.into()),
            Self::Rdsd(socket) => Ok(socket.send_to(message, target)?),
        }
    }

    /// Receives one message.
    pub fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        on_either!(self, socket => socket.recv_from(buffer))
    }

    /// Sets both time-outs.
    pub fn set_timeouts(&self, timeout: Duration) {
        on_either!(self, socket => socket.set_read_timeout(Some(timeout))).expect("SO_RCVTIMEO");
        on_either!(self, socket => socket.set_write_timeout(Some(timeout))).expect("SO_SNDTIMEO");
    }

    /// Sets or clears `O_NONBLOCK`.
    pub fn set_nonblocking(&self, nonblocking: bool) {
        on_either!(self, socket => socket.set_nonblocking(nonblocking)).expect("O_NONBLOCK");
    }

    /// Sets how many unread bytes congest the port.
    pub fn set_receive_buffer(&self, bytes: usize) {
        match self {
            Self::Kernel(socket) => {
                setsockopt(socket, sockopt::RcvBufForce, &bytes).expect("SO_RCVBUF")
            }
            Self::Rdsd(socket) => socket.set_recv_buffer_size(bytes).expect("SO_RCVBUF"),
        }
    }

    /// Fails if a message is waiting.
    #[track_caller]
    pub fn assert_empty(&self) {
        self.set_nonblocking(true);
        let result = self.recv_from(&mut [0; 16]).map_err(|error| error.kind());
        self.set_nonblocking(false);
        assert_eq!(result, Err(io::ErrorKind::WouldBlock), "a message after the last");
    }
}

//! Opens the TCP sockets of links, and sets their options.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use mio::net::{TcpListener, TcpStream};
use rds_proto::wire::{PATH_PORT, TCP_PORT};
use rdsd_base::Path;
use rdsd_store::SessionKey;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use crate::Settings;

const BACKLOG: i32 = 1024;
/// A kernel that has last talked to another kernel at our address chooses the path of a connection by
/// its source port, modulo this. rdsd has only path 0.
const KERNEL_PATHS: u16 = 8;
const SOURCE_PORT_ATTEMPTS: usize = 8;

/// Opens a listener.
pub fn listen(address: SocketAddr, settings: &Settings) -> io::Result<TcpListener> {
    let socket = open(address, settings)?;
    socket.listen(BACKLOG)?;
    Ok(TcpListener::from_std(socket.into()))
}

/// Starts to connect to the peer. The stream becomes writable when that has ended, either way.
pub fn connect(key: SessionKey, settings: &Settings) -> io::Result<TcpStream> {
    let attempt = || {
        // The system's choice shows where its range of source ports is, and varies.
        let chosen = open(key.local.with_port(0), settings)?
            .local_addr()?
            .as_socket()
            .map_or(0, |it| it.port());
        let local = key.local.with_port(chosen - chosen % KERNEL_PATHS);
        connect_from(local, key.remote.with_port(TCP_PORT), settings)
    };
    let is_taken =
        |it: &io::Error| matches!(it.raw_os_error(), Some(libc::EADDRINUSE | libc::EADDRNOTAVAIL));
    let mut attempts = std::iter::repeat_with(attempt).take(SOURCE_PORT_ATTEMPTS - 1);
    attempts.find(|outcome| !outcome.as_ref().is_err_and(is_taken)).unwrap_or_else(attempt)
}

/// The same for a standby link.
pub fn call(path: Path, settings: &Settings) -> io::Result<TcpStream> {
    connect_from(path.local.with_port(0), path.remote.with_port(PATH_PORT), settings)
}

/// How connecting has ended, if it has.
pub fn connected(stream: &TcpStream) -> Option<io::Result<()>> {
    match stream.take_error() {
        Ok(Some(error)) | Err(error) => Some(Err(error)),
        Ok(None) => stream.peer_addr().is_ok().then_some(Ok(())),
    }
}

fn connect_from(
    local: SocketAddr,
    remote: SocketAddr,
    settings: &Settings,
) -> io::Result<TcpStream> {
    let socket = open(local, settings)?;
    match socket.connect(&remote.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(TcpStream::from_std(socket.into())),
    }
}

fn open(address: SocketAddr, settings: &Settings) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    // A new IPv6 address is tentative for a while, and could not be bound otherwise.
    if address.is_ipv6() {
        socket.set_freebind_v6(true)?;
    }
    if settings.tcp_avoids_bbr {
        avoid_bbr(&socket);
    }
    socket.set_reuse_address(address.port() != 0)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

/// BBR sets a timer for each burst, which costs more than it saves on a path of microseconds. Any
/// other congestion control, such as DCTCP, is left alone. Accepted connections inherit the choice
/// from their listener.
fn avoid_bbr(socket: &Socket) {
    if socket.tcp_congestion().is_ok_and(|name| name.starts_with(b"bbr")) {
        // Without privileges only Reno is sure to be allowed. A link works with BBR too.
        let _ = socket.set_tcp_congestion(b"cubic").or_else(|_| socket.set_tcp_congestion(b"reno"));
    }
}

/// Sets the options of a connected stream. A kernel peer sends no heartbeats, so TCP keepalives
/// must notice its death. Their times are those that the kernel's RDS uses.
pub fn tune(stream: &TcpStream) -> io::Result<()> {
    let (socket, pause) = (SockRef::from(stream), Duration::from_secs(5));
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(
        &TcpKeepalive::new().with_time(pause).with_interval(pause).with_retries(5),
    )?;
    socket.set_tcp_user_timeout(Some(6 * pause))
}

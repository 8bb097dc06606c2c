//! `bind`, `connect` and the calls that read their addresses back.

use libc::{EINVAL, ENOTCONN, c_int, sockaddr, socklen_t};
use rds_client::Handle;
use rds_proto::Host;

use crate::address::{self, Name};
use crate::errno::{self, Errno, Result};
use crate::{call, user};

/// A socket and its peer cannot be link-local on different interfaces.
fn check_same_link(host: Host, other: Option<Host>) -> Result<()> {
    match (host.scope(), other.map_or(0, Host::scope)) {
        (one @ 1.., other @ 1..) if one != other => Err(Errno(EINVAL)),
        _ => Ok(()),
    }
}

#[inline]
pub unsafe fn bind(
    fd: c_int,
    name: *const sockaddr,
    length: socklen_t,
    next: impl FnOnce() -> c_int,
) -> c_int {
    call::control(fd, |socket| {
        // SAFETY: the caller's promise.
        let (host, port) = address::unicast(unsafe { user::name(name, length) }?)?;
        check_same_link(host, socket.options().peer().map(|(peer, _)| peer))?;
        socket.requester().bind((host, port))?;
        Ok(0)
    })
    .map_or_else(next, errno::int)
}

#[inline]
pub unsafe fn connect(
    fd: c_int,
    name: *const sockaddr,
    length: socklen_t,
    next: impl FnOnce() -> c_int,
) -> c_int {
    call::control(fd, |socket| {
        // SAFETY: the caller's promise.
        let (host, port) = address::peer(unsafe { user::name(name, length) }?)?;
        check_same_link(host, socket.binding().map(|binding| binding.host))?;
        socket.connect((host, port))?;
        Ok(0)
    })
    .map_or_else(next, errno::int)
}

#[inline]
pub unsafe fn getsockname(
    fd: c_int,
    name: *mut sockaddr,
    room: *mut socklen_t,
    next: impl FnOnce() -> c_int,
) -> c_int {
    call::control(fd, |socket| {
        let own = match socket.binding() {
            Some(binding) => Name::new(binding.host, binding.port),
            None => Name::unbound(socket.options().peer().map(|(peer, _)| peer)),
        };
        // SAFETY: the caller's promise.
        unsafe { user::write_name(name, room, own.bytes()) }.map(|()| 0)
    })
    .map_or_else(next, errno::int)
}

pub(crate) fn peer_name(socket: Handle<'_>) -> Result<Name> {
    socket.options().peer().map(|(host, port)| Name::new(host, port)).ok_or(Errno(ENOTCONN))
}

#[inline]
pub unsafe fn getpeername(
    fd: c_int,
    name: *mut sockaddr,
    room: *mut socklen_t,
    next: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: the caller's promise.
    call::control(fd, |socket| unsafe {
        user::write_name(name, room, peer_name(socket)?.bytes()).map(|()| 0)
    })
    .map_or_else(next, errno::int)
}

//! What Oracle's kernel has and upstream Linux lacks, so that programs built for it run too.

use std::net::IpAddr;

use libc::{EACCES, EINVAL, EPERM, c_int};
use rds_client::Handle;
use rds_client::admin::Request;

use crate::errno::{Errno, Result};

/// Upstream gives this number to `SO_RDS_TRANSPORT`. The value's length tells them apart.
pub const RDS_CONN_RESET: c_int = 8;
pub const CONN_RESET_BYTES: usize = 12;
pub const SO_RDS_TRANSPORT: c_int = 9;
pub const RDS6_CONN_RESET: c_int = 11;
pub const SO_RDS_INQ: c_int = 12;
/// At the level of RDS.
pub const SO_TIMESTAMP_OLD: c_int = 29;

pub const RDS_CMSG_ASYNC_SEND: c_int = 10;
pub const RDS_CMSG_INQ: c_int = 12;
pub const RDS_SEND_NOTIFY_ME: u64 = 0x100;
/// The length of its `struct rds_atomic_args`, whose fields are in another order than upstream's.
pub const ATOMIC_ARGS_BYTES: usize = 56;

pub const RDS_INFO_CONN_PATHS: c_int = 10020;
pub const RDS6_INFO_CONN_PATHS: c_int = 10021;

/// Resets links. The `value` is a ToS with its padding, a source, and a destination that is zero for
/// all of that source's.
pub fn reset<const ADDRESS_BYTES: usize>(socket: Handle<'_>, value: &[u8]) -> Result<()>
where
    IpAddr: From<[u8; ADDRESS_BYTES]>,
{
    let (&[tos, _, _, _], addresses) = value.split_first_chunk().ok_or(Errno(EINVAL))?;
    let (&[source, destination], []) = addresses.as_chunks::<ADDRESS_BYTES>() else {
        return Err(Errno(EINVAL));
    };
    let [local, peer] = [source, destination].map(|bytes| IpAddr::from(bytes).to_canonical());
    let request =
        Request::ResetFrom { local, peer: (!peer.is_unspecified()).then_some((peer, tos)) };
    match socket.query::<usize>(&request) {
        Err(error) if error.errno() == EPERM => Err(Errno(EACCES)),
        outcome => Ok(outcome.map(drop)?),
    }
}

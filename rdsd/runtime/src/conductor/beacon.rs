//! Says which daemon serves this network namespace, by holding an abstract name in it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path};

use rds_proto::client;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::socket_file::FileId;

/// A socket that is bound to the name of a [`client::Beacon`]. It never listens.
pub(super) struct Beacon {
    pub file: FileId,
    _socket: Socket,
}

impl Beacon {
    /// The daemon works without one, so why it fails does not matter.
    pub fn light(file: FileId, path: &Path) -> Option<Self> {
        let path = &path::absolute(path).ok()?;
        let beacon = client::Beacon { device: file.device, inode: file.inode, path };
        let name = [&[0], &beacon.encode()[..]].concat();
        let socket = Socket::new(Domain::UNIX, Type::SEQPACKET, None).ok()?;
        socket.bind(&SockAddr::unix(OsStr::from_bytes(&name)).ok()?).ok()?;
        Some(Self { file, _socket: socket })
    }
}

//! Says which daemon serves this network namespace, by holding an abstract name in it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path};

use socket2::{Domain, SockAddr, Socket, Type};

use crate::socket_file::FileId;

const PREFIX: &str = "\0rdsd-at:";
/// The size of `sun_path`.
const MAX_NAME_BYTES: usize = 108;

/// A socket that is bound to `PREFIX` and `DEV:INO:PATH` of the socket file. It never listens.
pub(super) struct Beacon {
    pub file: FileId,
    _socket: Socket,
}

impl Beacon {
    /// The daemon works without one, so why it fails does not matter.
    pub fn light(file: FileId, path: &Path) -> Option<Self> {
        let mut name = format!("{PREFIX}{}:{}:", file.device, file.inode).into_bytes();
        name.extend(path::absolute(path).ok()?.as_os_str().as_bytes());
        name.truncate(MAX_NAME_BYTES);
        let socket = Socket::new(Domain::UNIX, Type::SEQPACKET, None).ok()?;
        socket.bind(&SockAddr::unix(OsStr::from_bytes(&name)).ok()?).ok()?;
        Some(Self { file, _socket: socket })
    }
}

//! The Unix socket that clients attach to.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use mio::unix::SourceFd;
use mio::{Interest, Registry};
use socket2::{Domain, SockAddr, Socket, Type};

use super::{LISTENER, descriptors};
use crate::ServiceManager;

const MODE: u32 = 0o660;
/// Clients wait here while the daemon restarts.
const BACKLOG: i32 = 4096;

pub(super) struct Listener {
    socket: Socket,
    /// The socket's file, unless a descriptor store has the listener. It is removed when this is dropped.
    owned_path: Option<PathBuf>,
}

fn new_socket() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)
}

/// Removes the socket file of a daemon that is dead, and refuses anything else that is there.
fn clear(path: &Path, address: &SockAddr) -> anyhow::Result<()> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        found => {
            if !found?.file_type().is_socket() {
                bail!("it exists and is not a socket; remove it or choose another --socket");
            }
        }
    }
    match new_socket()?.connect(address) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(fs::remove_file(path)?),
        Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error.into()),
        _ => bail!("another rdsd is already running there; stop it or choose another --socket"),
    }
}

impl Listener {
    /// Takes over the stored listener if it is at `path`, and otherwise makes one there.
    pub fn open(
        path: &Path,
        stored: Option<OwnedFd>,
        manager: &dyn ServiceManager,
    ) -> anyhow::Result<Self> {
        if let Some(socket) = stored.map(Socket::from) {
            if socket.local_addr()?.as_pathname() == Some(path) && path.exists() {
                return Ok(Self { socket, owned_path: None });
            }
            // The connections in its backlog may carry descriptors.
            rdsd_sys::without_lingering(|| drop(socket));
            manager.remove(descriptors::LISTENER);
        }
        Self::create(path).with_context(|| format!("cannot listen at {}", path.display()))
    }

    fn create(path: &Path) -> anyhow::Result<Self> {
        let address = SockAddr::unix(path)?;
        if let Some(parent) = path.parent() {
            fs::create_dir_all(parent)
                .context("cannot make its directory; choose another --socket")?;
        }
        clear(path, &address)?;
        let socket = new_socket()?;
        socket.bind(&address)?;
        let listener = Self { socket, owned_path: Some(path.to_owned()) };
        // Nobody can connect before `listen`, so the wider mode that `bind` gave lets nobody in.
        fs::set_permissions(path, Permissions::from_mode(MODE))?;
        listener.socket.listen(BACKLOG)?;
        Ok(listener)
    }

    /// Once the start has succeeded: lodges a new listener, and starts watching for clients.
    pub fn keep(mut self, manager: &dyn ServiceManager, registry: &Registry) -> io::Result<Self> {
        if manager.has_store() && self.owned_path.take().is_some() {
            manager.lodge(descriptors::LISTENER, &[self.socket.as_fd()])?;
        }
        registry.register(&mut SourceFd(&self.socket.as_raw_fd()), LISTENER, Interest::READABLE)?;
        Ok(self)
    }

    pub fn accept(&self) -> io::Result<OwnedFd> {
        Ok(self.socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?.0.into())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some(path) = &self.owned_path {
            let _ = fs::remove_file(path);
        }
    }
}

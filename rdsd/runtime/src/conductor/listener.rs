//! A Unix socket that clients attach to. It is made again whenever its file is lost.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::Context;
use mio::unix::SourceFd;
use mio::{Interest, Registry};
use rdsd_store::TenantId;
use socket2::{SockRef, Socket};

use super::beacon::Beacon;
use super::descriptors::Kept;
use super::{LISTENER, tenants};
use crate::post::Post;
use crate::socket_file::{self, Access, FileId};
use crate::{ServiceManager, socket_group};

pub(super) struct Listener {
    path: PathBuf,
    tenant: Option<TenantId>,
    /// A tenant's group, and whether that has yet to be let in.
    group: Option<String>,
    is_group_due: bool,
    /// One that has lost its file is kept until there is another, since a link may still lead to it.
    socket: Option<Socket>,
    /// The socket's file. That of a stored socket is unknown until it has been found at the path.
    file: Option<FileId>,
    /// The last file that was found not to be the stored socket's.
    foreign_file: Option<FileId>,
    /// Whether the descriptor store has the socket. If not, its file is removed when this is dropped.
    is_stored: bool,
    is_watched: bool,
    access: Access,
    beacon: Option<Beacon>,
    problem: Option<String>,
}

/// The path that a `stored` listener was bound to.
fn bound_path(stored: &OwnedFd) -> Option<PathBuf> {
    Some(SockRef::from(stored).local_addr().ok()?.as_pathname()?.into())
}

impl Listener {
    /// With the listener that the descriptor store has kept, if any.
    pub fn new(path: &Path, tenant: Option<TenantId>, stored: Option<OwnedFd>) -> Self {
        Self {
            path: path.into(),
            tenant,
            group: None,
            is_group_due: false,
            is_stored: stored.is_some(),
            socket: stored.map(Socket::from),
            file: None,
            foreign_file: None,
            is_watched: false,
            access: if tenant.is_some() {
                Access::with_open_directories()
            } else {
                Access::default()
            },
            beacon: None,
            problem: None,
        }
    }

    /// Whether a `stored` one has its file at another path. A path that does not exist may be the same
    /// one, as another mount namespace saw it.
    pub fn is_elsewhere(stored: &OwnedFd, path: &Path) -> bool {
        bound_path(stored).is_some_and(|it| it != path && it.exists())
    }

    /// One that the descriptor store has kept for a tenant that is gone, or has moved.
    pub fn of_stored(tenant: TenantId, stored: OwnedFd) -> Self {
        let path = bound_path(&stored).unwrap_or_default();
        let mut listener = Self::new(&path, Some(tenant), Some(stored));
        listener.is_at_path();
        listener
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Has the next [`Listener::mend`] let this group in.
    pub fn set_group(&mut self, group: Option<String>) {
        (self.group, self.is_group_due) = (group, true);
    }

    /// Ends it for good, with its file.
    pub fn close(mut self, manager: &dyn ServiceManager, registry: &Registry) {
        manager.remove(&Kept::Listener.name(self.tenant));
        self.is_stored = false;
        self.socket.iter().for_each(|it| _ = registry.deregister(&mut SourceFd(&it.as_raw_fd())));
        // The connections in its backlog may carry descriptors.
        rdsd_sys::without_lingering(|| drop(self));
    }

    /// Makes the path lead to this listener, with a new socket if need be. Says whether it made one.
    pub fn claim_path(&mut self, registry: &Registry) -> anyhow::Result<bool> {
        if self.is_at_path() {
            return Ok(false);
        }
        let (socket, file) = socket_file::listen_at(&self.path, &self.access)
            .with_context(|| format!("cannot listen at {}", self.path.display()))?;
        if let Some(old) = self.socket.replace(socket) {
            // Closing it would not do, since the descriptor store's copy keeps it in the epoll set.
            let _ = registry.deregister(&mut SourceFd(&old.as_raw_fd()));
            // The connections in its backlog may carry descriptors.
            rdsd_sys::without_lingering(|| drop(old));
        }
        (self.file, self.is_stored, self.is_watched) = (Some(file), false, false);
        self.is_group_due = self.tenant.is_some();
        self.is_at_path();
        Ok(true)
    }

    fn is_at_path(&mut self) -> bool {
        let (Some(socket), Ok(found)) = (&self.socket, fs::metadata(&self.path)) else {
            return false;
        };
        let id = Some(FileId::of(&found));
        if self.file.is_none() && self.foreign_file != id {
            match socket_file::leads_to(&self.path, socket, socket_file::BACKLOG) {
                Ok(true) => self.file = id,
                Ok(false) => self.foreign_file = id,
                // The backlog is full, as ours may be after a restart. The next tick will tell.
                Err(error) if error.kind() == ErrorKind::WouldBlock => return true,
                Err(_) => {}
            }
        }
        if self.file == id {
            self.access.note(&self.path, found);
        }
        self.file == id
    }

    /// Once the start has succeeded: watches for clients, and lodges a socket that is new.
    pub fn keep(&mut self, manager: &dyn ServiceManager, registry: &Registry) -> io::Result<()> {
        let Some(socket) = &self.socket else { return Ok(()) };
        if !self.is_watched {
            let token = self.tenant.map_or(LISTENER, tenants::token_of);
            registry.register(&mut SourceFd(&socket.as_raw_fd()), token, Interest::READABLE)?;
            self.is_watched = true;
        }
        if !self.is_stored && manager.has_store() {
            let name = Kept::Listener.name(self.tenant);
            manager.remove(&name);
            manager.lodge(&name, &[socket.as_fd()])?;
            self.is_stored = true;
        }
        if self.tenant.is_none() && self.beacon.as_ref().map(|beacon| beacon.file) != self.file {
            self.beacon = self.file.and_then(|file| Beacon::light(file, &self.path));
        }
        Ok(())
    }

    /// Makes the file again if it is lost, or says why it cannot.
    pub fn mend(&mut self, manager: &dyn ServiceManager, registry: &Registry, post: &Post) {
        let had_file = self.file.is_some() || self.tenant.is_none();
        let mended = self.claim_path(registry).and_then(|is_new| {
            if is_new && had_file {
                post.warn(format_args!("{} was lost, and is made again", self.path.display()));
            }
            self.keep(manager, registry).context("cannot keep the listener")
        });
        let state = if had_file { "lost" } else { "missing" };
        let problem = mended.err().map(|error| {
            format!(
                "the socket file is {state}, so only the sockets that exist are served: {error:#}"
            )
        });
        let problem = problem.or_else(|| self.admit_group().err());
        if let Some(new) = problem.as_ref().filter(|_| problem != self.problem) {
            post.warn(new);
        }
        self.problem = problem;
    }

    fn admit_group(&mut self) -> Result<(), String> {
        let Some(file) = self.file.filter(|_| self.is_group_due) else { return Ok(()) };
        socket_group::grant(&self.path, file, self.group.as_deref()).map_err(|error| {
            format!("cannot let the tenant's group use {}: {error}", self.path.display())
        })?;
        self.is_group_due = false;
        Ok(())
    }

    /// Why new clients cannot attach.
    pub fn problem(&self) -> Option<String> {
        self.problem.clone()
    }

    pub fn accept(&self) -> io::Result<OwnedFd> {
        let socket = self.socket.as_ref().ok_or(ErrorKind::WouldBlock)?;
        Ok(socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?.0.into())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some(file) = self.file.filter(|_| !self.is_stored) {
            socket_file::remove_own(&self.path, file);
        }
    }
}

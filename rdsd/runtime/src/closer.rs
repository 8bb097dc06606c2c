//! Closes what clients have passed, on threads that nobody waits for.
//!
//! The last close of a file can take as long as its maker likes, and so can any close of a file on a
//! FUSE mount. The threads exist only while there is something to close.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use rdsd_store::Principal;
use rdsd_sys::without_lingering;
use socket2::SockRef;

use crate::{limits, packets};

const MAX_SOCKET_THREADS: usize = 16;
/// With this many sockets waiting for a thread, no new connection is accepted.
const MAX_WAITING_SOCKETS: usize = 8;
const MAX_FILES_PER_USER: usize = 4;

/// What is being closed.
#[derive(Default)]
pub struct Closer(Mutex<Backlog>);

#[derive(Default)]
struct Backlog {
    sockets: VecDeque<Doomed>,
    socket_threads: usize,
    /// Each file has a thread of its own, since no signal ends its close.
    files_by_user: BTreeMap<Principal, usize>,
}

enum Doomed {
    /// Others may be using it, so it must be left as it is.
    Shown(OwnedFd),
    Connection(OwnedFd),
}

fn spawn(work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new()
        .name("rdsd-closer".into())
        .spawn(work)
        .map(drop)
        .map_err(limits::explain_thread)
}

impl Closer {
    /// Closes our end of a connection that has been shut down. It is emptied first, so that the
    /// descriptor store's copy closes at once too.
    pub fn close_connection(self: &Arc<Self>, connection: OwnedFd) {
        self.enqueue(Doomed::Connection(connection));
    }

    /// Closes a descriptor that `user` has passed.
    pub fn close_passed(self: &Arc<Self>, passed: OwnedFd, user: Principal) {
        if SockRef::from(&passed).r#type().is_ok() {
            self.close_socket(passed);
        } else {
            self.close_file(passed, user);
        }
    }

    /// Closes a socket that a client has passed.
    pub fn close_socket(self: &Arc<Self>, socket: OwnedFd) {
        self.enqueue(Doomed::Shown(socket));
    }

    fn close_file(self: &Arc<Self>, file: OwnedFd, user: Principal) {
        *self.0.lock().files_by_user.entry(user).or_default() += 1;
        let closer = Arc::clone(self);
        // Without a thread the file stays open, and counted: closing it here could stop the daemon.
        let file = std::mem::ManuallyDrop::new(file);
        let started = spawn(move || {
            without_lingering(|| drop(std::mem::ManuallyDrop::into_inner(file)));
            let files_by_user = &mut closer.0.lock().files_by_user;
            files_by_user.entry(user).and_modify(|count| *count -= 1);
            files_by_user.retain(|_, count| *count > 0);
        });
        if let Err(error) = started {
            tracing::warn!("cannot start a thread to close a client's file: {error}");
        }
    }

    /// Whether another descriptor may be taken from `user`.
    pub fn has_room_for(&self, user: Principal) -> bool {
        self.0.lock().files_by_user.get(&user).is_none_or(|&count| count < MAX_FILES_PER_USER)
    }

    /// Whether new connections must wait, because each could add to what is waiting here.
    pub fn is_behind(&self) -> bool {
        self.0.lock().sockets.len() >= MAX_WAITING_SOCKETS
    }

    fn enqueue(self: &Arc<Self>, socket: Doomed) {
        let mut backlog = self.0.lock();
        backlog.sockets.push_back(socket);
        if backlog.socket_threads == MAX_SOCKET_THREADS {
            return;
        }
        backlog.socket_threads += 1;
        drop(backlog);
        let closer = Arc::clone(self);
        if spawn(move || closer.close_waiting_sockets()).is_err() {
            self.close_waiting_sockets();
        }
    }

    fn close_waiting_sockets(&self) {
        while let Some(doomed) = self.next_socket() {
            without_lingering(|| match doomed {
                Doomed::Shown(socket) => drop(socket),
                Doomed::Connection(connection) => packets::discard_all(connection.as_fd()),
            });
        }
    }

    fn next_socket(&self) -> Option<Doomed> {
        let mut backlog = self.0.lock();
        let next = backlog.sockets.pop_front();
        backlog.socket_threads -= usize::from(next.is_none());
        next
    }
}

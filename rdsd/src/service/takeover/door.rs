//! The socket at which a supervised daemon waits for a successor.
//!
//! It is stored and handed over with the rest. So a second successor waits in its backlog, and is
//! answered by whichever daemon serves once the first has succeeded or failed.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::bail;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, kill};
use nix::sys::stat::{Mode, fchmod};
use nix::unistd::{Pid, geteuid};
use rdsd_runtime::{ServiceManager, socket_file};
use rdsd_sys::without_lingering;
use socket2::{Domain, SockAddr, Socket, Type};

use super::wire::{Message, Wire};
use super::{DOOR, SUCCESSOR};
use crate::service::Manager;

const SUFFIX: &str = ".takeover";
const BACKLOG: i32 = 128;
const HELLO_PATIENCE: Duration = Duration::from_secs(1);
/// How often to see whether the file has been deleted.
const CHECK_INTERVAL_MILLIS: u16 = 2000;
const NOT_PERMITTED: &str = "only root or its own user may do that";

/// Where the door of the daemon at `socket` is.
pub fn path(socket: &Path) -> PathBuf {
    let mut path = socket.as_os_str().to_owned();
    path.push(SUFFIX);
    path.into()
}

/// Gives `work` a name for `path` that fits in an address, which the suffix may have outgrown.
fn with_short_name<T>(path: &Path, work: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match (SockAddr::unix(path), path.parent(), path.file_name()) {
        (Err(_), Some(parent), Some(name)) => {
            let directory = File::options().read(true).custom_flags(libc::O_PATH).open(parent)?;
            work(&Path::new("/proc/self/fd").join(directory.as_raw_fd().to_string()).join(name))
        }
        _ => work(path),
    }
}

fn connect(path: &Path) -> io::Result<Socket> {
    with_short_name(path, socket_file::connect)
}

/// Whether `path` is the file of a socket that has been closed.
fn is_stale(path: &Path) -> bool {
    let probe = |name: &Path| socket_file::is_stale(name).map_err(io::Error::other);
    with_short_name(path, probe).unwrap_or(false)
}

/// Connects to the door of the daemon at `socket`, if it has one.
pub fn knock(socket: &Path) -> anyhow::Result<Option<Wire>> {
    let path = path(socket);
    let is_denied = |error: &io::Error| error.kind() == ErrorKind::PermissionDenied;
    // Another user's stale file is no reason to stay down.
    let may_be_live = || socket_file::connect(socket).err().as_ref().is_none_or(is_denied);
    match connect(&path) {
        Ok(connection) => Ok(Some(OwnedFd::from(connection).into())),
        Err(error) if error.kind() == ErrorKind::WouldBlock => bail!("too many others wait for it"),
        Err(error) if is_denied(&error) && path.exists() && may_be_live() => bail!(NOT_PERMITTED),
        Err(_) => Ok(None),
    }
}

#[derive(Debug)]
pub struct Door(Socket);

impl From<OwnedFd> for Door {
    fn from(fd: OwnedFd) -> Self {
        Self(fd.into())
    }
}

impl Door {
    /// Makes and lodges one, in place of any that is stored.
    fn open(path: &Path, manager: &Manager) -> io::Result<Self> {
        if is_stale(path) {
            fs::remove_file(path)?;
        }
        let socket = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)?;
        // The file takes this mode. Setting it by its path could follow a link that someone put there.
        fchmod(&socket, Mode::S_IRUSR | Mode::S_IWUSR)?;
        with_short_name(path, |name| socket.bind(&SockAddr::unix(name)?))?;
        socket.listen(BACKLOG)?;
        manager.remove(DOOR);
        manager.lodge(DOOR, &[socket.as_fd()])?;
        Ok(Self(socket))
    }

    /// Whether `path` leads here. The name that it was bound to may be another mount namespace's.
    fn is_at(&self, path: &Path) -> bool {
        with_short_name(path, |name| socket_file::leads_to(name, &self.0, BACKLOG)).unwrap_or(false)
    }

    fn has_caller(&self, within_millis: u16) -> bool {
        poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], within_millis) == Ok(1)
    }

    /// Lodges the first successor that waits, and says whether there was one.
    pub fn admit(&self, manager: &Manager) -> bool {
        for _ in 0..BACKLOG {
            let Ok((connection, _)) = self.0.accept() else { break };
            let caller = Wire::from(OwnedFd::from(connection));
            match vet(&caller).and_then(|()| manager.lodge(SUCCESSOR, &[caller.as_fd()])) {
                Ok(()) => {
                    tracing::info!("a new supervisor asks to take over");
                    return true;
                }
                Err(error) => {
                    tracing::debug!("turned away a successor: {error}");
                    // Without a refusal it calls again, which suits one that was only slow.
                    if error.kind() == ErrorKind::Other {
                        let _ = caller.send(&Message::Refused(error.to_string()), &[]);
                    }
                    // Its queue may hold descriptors.
                    without_lingering(|| drop(caller));
                }
            }
        }
        false
    }
}

fn vet(caller: &Wire) -> io::Result<()> {
    if ![0, geteuid().as_raw()].contains(&caller.peer_user()?) {
        return Err(io::Error::other(NOT_PERMITTED));
    }
    // This thread must not feed the watchdog.
    caller.wait(HELLO_PATIENCE, &Manager::default())?;
    match caller.receive()?.0 {
        _ if caller.has_ended() => Err(ErrorKind::ConnectionReset.into()),
        Message::Hello => Ok(()),
        _ => Err(io::Error::other("it does not know this version's way to take over")),
    }
}

/// Has a door beside `socket` from now on, and stops the daemon once a successor has come. If that
/// cannot be done, the daemon still serves.
pub fn keep(stored: Option<Door>, socket: &Path, manager: Arc<Manager>) {
    let path = path(socket);
    let stored = stored.filter(|door| door.is_at(&path));
    let door = stored.map_or_else(|| Door::open(&path, &manager), Ok).inspect_err(|error| {
        tracing::warn!("no supervisor can take over: cannot listen at {}: {error}", path.display());
    });
    let keeper = thread::Builder::new().name("rdsd-door".into());
    if let Err(error) = keeper.spawn(move || wait_for_successor(door.ok(), &path, &manager)) {
        tracing::warn!("no supervisor can take over: cannot start a thread: {error}");
    }
}

fn wait_for_successor(mut door: Option<Door>, path: &Path, manager: &Manager) {
    loop {
        match &door {
            Some(door) if !door.has_caller(CHECK_INTERVAL_MILLIS) => {}
            Some(door) if door.admit(manager) => break,
            // If `accept` has failed, the caller is still there.
            Some(door) if !door.has_caller(0) => {}
            _ => thread::sleep(Duration::from_millis(CHECK_INTERVAL_MILLIS.into())),
        }
        if door.is_none() || !path.exists() {
            door = Door::open(path, manager).ok().or(door);
        }
    }
    kill(Pid::this(), Signal::SIGTERM).expect("a process may signal itself");
}

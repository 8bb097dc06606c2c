//! Makes and removes a listener's file, and never touches that of a socket which is still open.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use nix::sys::socket::{getsockopt, sockopt};
use rustix::fs::{FlockOperation, flock};
use socket2::{Domain, SockAddr, Socket, Type};

pub(crate) const MODE: u32 = 0o660;
/// Clients wait here while the daemon restarts.
pub(crate) const BACKLOG: i32 = 4096;
/// Anyone who may read the directory can hold its lock, so it is waited for only this often.
const LOCK_ATTEMPTS: usize = 20;
const LOCK_PAUSE: Duration = Duration::from_millis(1);

/// Which file it is. While a socket is bound to a file, no other file gets its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FileId {
    pub device: u64,
    pub inode: u64,
}

impl FileId {
    pub fn of(file: &Metadata) -> Self {
        Self { device: file.dev(), inode: file.ino() }
    }
}

/// The owners and modes that a file and its directories had. When they are made again, the same
/// clients must get in, and no others.
#[derive(Default)]
pub(crate) struct Access {
    file: Option<Metadata>,
    directories: Vec<(PathBuf, Metadata)>,
    /// Whether anyone may pass through the directories that are new, whatever the umask.
    has_open_directories: bool,
}

impl Access {
    /// For a file whose users are not in the daemon's group.
    pub fn with_open_directories() -> Self {
        Self { has_open_directories: true, ..Self::default() }
    }

    /// Notes how the `file` at `path` is now.
    pub fn note(&mut self, path: &Path, file: Metadata) {
        let directories = path.ancestors().skip(1);
        let directories = directories.filter_map(|it| Some((it.into(), fs::metadata(it).ok()?)));
        (self.file, self.directories) = (Some(file), directories.collect());
    }

    fn make_directories(&self, path: &Path) -> io::Result<()> {
        for (directory, former) in self.directories.iter().rev() {
            if fs::create_dir(directory).is_ok() {
                set_access(directory, Metadata::is_dir, Some(former))?;
            }
        }
        let new: Vec<_> = path.ancestors().skip(1).take_while(|it| !it.exists()).collect();
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut opened = new.into_iter().filter(|it| self.has_open_directories && it.exists());
        opened
            .try_for_each(|directory| fs::set_permissions(directory, Permissions::from_mode(0o755)))
    }
}

/// Gives what we have just made at `path` the access that its `former` self had, and says which file it
/// is. It follows no link, since others may be able to write to the directory.
fn set_access(
    path: &Path,
    is_ours: fn(&Metadata) -> bool,
    former: Option<&Metadata>,
) -> io::Result<FileId> {
    let file =
        File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path)?;
    let found = Some(file.metadata()?).filter(is_ours);
    let found = found.ok_or_else(|| io::Error::other("it was replaced as it was made"))?;
    let opened = format!("/proc/self/fd/{}", file.as_raw_fd());
    if let Some(former) = former {
        // Without privileges it keeps our user, and perhaps our group.
        let _ = chown(&opened, None, Some(former.gid()));
        let _ = chown(&opened, Some(former.uid()), None);
    }
    fs::set_permissions(
        &opened,
        former.map_or(Permissions::from_mode(MODE), Metadata::permissions),
    )?;
    Ok(FileId::of(&found))
}

/// Keeps two daemons from both finding a file stale, and one from then removing the other's new one.
fn lock_directory_of(path: &Path) -> Option<File> {
    let directory = File::open(std::path::absolute(path).ok()?.parent()?).ok()?;
    for _ in 0..LOCK_ATTEMPTS {
        match flock(&directory, FlockOperation::NonBlockingLockExclusive) {
            Err(rustix::io::Errno::WOULDBLOCK) => std::thread::sleep(LOCK_PAUSE),
            _ => break,
        }
    }
    Some(directory)
}

/// Whether the file of a dead socket is at `path`. It is an error if anything else is.
pub fn is_stale(path: &Path) -> anyhow::Result<bool> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        found => {
            if !found?.file_type().is_socket() {
                bail!("it exists and is not a socket; remove it or choose another --socket");
            }
        }
    }
    // A socket of the right type would also be refused by one that is bound and has yet to listen.
    match Socket::new(Domain::UNIX, Type::DGRAM, None)?.connect(&SockAddr::unix(path)?) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(true),
        Err(error) if error.raw_os_error() != Some(libc::EPROTOTYPE) => Err(error.into()),
        _ => bail!("another rdsd is already running there; stop it or choose another --socket"),
    }
}

fn new_socket() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)
}

/// Listens at `path`, if nothing but a stale file is there.
pub(crate) fn listen_at(path: &Path, access: &Access) -> anyhow::Result<(Socket, FileId)> {
    let (socket, address) = (new_socket()?, SockAddr::unix(path)?);
    access.make_directories(path).context("cannot make its directory; choose another --socket")?;
    // This is where a daemon whose path is taken ends at each tick, without waiting for the lock.
    is_stale(path)?;
    let _lock = lock_directory_of(path);
    if is_stale(path)? {
        fs::remove_file(path)?;
    }
    socket.bind(&address)?;
    // Nobody can connect before `listen`, so the wider mode that `bind` gave lets nobody in.
    let file = set_access(path, |it| it.file_type().is_socket(), access.file.as_ref())?;
    socket.listen(BACKLOG)?;
    Ok((socket, file))
}

/// Whether connections to `path` reach `listener`. The name that it was bound to proves nothing: the
/// file may have been replaced, or have another path in this mount namespace.
pub fn leads_to(path: &Path, listener: &Socket, backlog: i32) -> io::Result<bool> {
    // This makes us the process that its clients see at the other end.
    listener.listen(backlog)?;
    Ok(has_this_process_as_peer(&connect(path)?))
}

/// Connects to a daemon's socket without waiting.
pub fn connect(path: &Path) -> io::Result<Socket> {
    let socket = new_socket()?;
    socket.connect(&SockAddr::unix(path)?)?;
    Ok(socket)
}

/// Whether this process connected, or listened, at the other end.
pub fn has_this_process_as_peer(connection: &Socket) -> bool {
    let peer = getsockopt(connection, sockopt::PeerCredentials);
    peer.is_ok_and(|peer| peer.pid() as u32 == std::process::id())
}

/// Removes `file`, whose socket must still be open, if it is still at `path`.
pub(crate) fn remove_own(path: &Path, file: FileId) {
    let _lock = lock_directory_of(path);
    if fs::symlink_metadata(path).is_ok_and(|found| FileId::of(&found) == file) {
        let _ = fs::remove_file(path);
    }
}

//! Connecting to the daemon and getting a mapping from it.

use std::ffi::OsStr;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rds_proto::client::{
    Answer, BOARD_MAGIC, Board, CLIENT_NAME_PREFIX, CONNECTION_SEND_BUFFER_BYTES, MAPPING_BYTES,
    MAPPING_MAGIC, Opening, Refusal, Role,
};
use serde::de::DeserializeOwned;

use super::{BoardMemory, Endpoint, Handle};
use crate::sys::{self, Descriptor, FileFacts, Lock, SharedMemory, UnixName};
use crate::{Error, Result, admin};

/// How long a restarting daemon is waited for.
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(5);

/// Makes an unbound socket at the daemon at `path`. The descriptor blocks, and closes on exec.
pub fn attach(path: &Path) -> Result<(OwnedFd, Endpoint)> {
    let (connection, files) = open(path, Role::Attach, &[], None)?;
    let endpoint = map(files)?;
    let header = endpoint.header();
    for room in [&header.send_lock, &header.receive_lock, &header.control_lock] {
        Lock(room).initialise()?;
    }
    header.signals.attached.store(1, SeqCst);
    take_answer(connection.borrow())?;
    sys::set_nonblocking(connection.borrow(), false)?;
    Ok((connection.into_owned(), endpoint))
}

/// Removes the answer, which would otherwise hold `POLLIN` up.
fn take_answer(fd: BorrowedFd<'_>) -> Result<()> {
    let take = || sys::receive(fd, &mut [0; Answer::BYTES], false);
    // A hang-up is reported ahead of queued packets, once.
    take().or_else(|_| take()).map(drop)
}

/// Gets the mapping of a socket that came through `exec` or from another process.
pub fn reattach(fd: BorrowedFd<'_>) -> Result<Endpoint> {
    ask_daemon_of(fd, |path| map(open(path, Role::Reattach, &[], Some(fd))?.1))
}

impl Handle<'_> {
    /// Makes an admin request of the daemon that this socket belongs to.
    pub fn query<T: DeserializeOwned>(self, request: &admin::Request) -> Result<T> {
        self.check_connection()?;
        ask_daemon_of(self.fd()?, |path| admin::query(path, request))
    }
}

fn ask_daemon_of<T>(fd: BorrowedFd<'_>, ask: impl Fn(&Path) -> Result<T>) -> Result<T> {
    // The connection knows its daemon's path, unless that is relative or in another mount namespace.
    if let Some(peer) = UnixName::of_peer(fd)
        && let Some(path) = peer.bytes().split(|&byte| byte == 0).next()
        && path.starts_with(b"/")
    {
        match ask(Path::new(OsStr::from_bytes(path))) {
            Err(error) if [libc::EAFNOSUPPORT, libc::ENOTSOCK].contains(&error.errno()) => {}
            outcome => return outcome,
        }
    }
    ask(&crate::daemon_path())
}

/// Whether `fd` has the name that [`attach`] gives. It costs one system call and allocates nothing.
pub fn is_rds_descriptor(fd: RawFd) -> bool {
    UnixName::of(fd).is_some_and(|name| name.bytes().starts_with(CLIENT_NAME_PREFIX))
}

/// Sends an opening, and returns the connection and the files that the answer brought. The answer
/// stays queued.
pub(crate) fn open<const FILES: usize>(
    path: &Path,
    role: Role,
    body: &[u8],
    shown: Option<BorrowedFd<'_>>,
) -> Result<(Descriptor, [Descriptor; FILES])> {
    let name = UnixName::new(path.as_os_str().as_bytes());
    let name =
        name.ok_or_else(|| explain(path, Error::system_call("connect", libc::ENAMETOOLONG)))?;
    let opening = [&Opening::prefix(role), body].concat();
    let deadline = sys::now() + PATIENCE;
    while sys::now() < deadline {
        let connection = Descriptor::packet_socket().map_err(|error| explain(path, error))?;
        let fd = connection.borrow();
        let passed = if role == Role::Attach { Some(fd) } else { shown };
        let prepared = if role == Role::Attach { prepare(fd) } else { Ok(()) };
        match prepared.and_then(|()| exchange(fd, &name, &opening, passed, deadline)) {
            Ok((Answer(verdict), files)) => {
                verdict.map_err(Error::refused)?;
                let files = files.try_into().map_err(|_| Error::refused(Refusal::Malformed))?;
                return Ok((connection, files));
            }
            Err(error) => match error.errno() {
                // A full backlog, a restart that cut us short, or a name that somebody else took.
                libc::EAGAIN | libc::ECONNRESET | libc::EPIPE | libc::EADDRINUSE => {
                    sys::pause(RETRY_PAUSE);
                }
                _ => return Err(explain(path, error)),
            },
        }
    }
    let text = format!(
        "rdsd at {} did not answer within {} s; check that it is running, and see its log",
        path.display(),
        PATIENCE.as_secs()
    );
    Err(Error::worded(libc::ETIMEDOUT, text))
}

/// Fits a connection to be a socket's descriptor.
fn prepare(fd: BorrowedFd<'_>) -> Result<()> {
    sys::set_kernel_send_buffer(fd, CONNECTION_SEND_BUFFER_BYTES)?;
    let unique = format!("{:x}.{:x}", sys::file_facts(fd)?.inode, sys::now().subsec_nanos());
    let name = UnixName::new(&[CLIENT_NAME_PREFIX, unique.as_bytes()].concat());
    name.expect("two numbers fit in a name").bind(fd)
}

fn exchange(
    fd: BorrowedFd<'_>,
    daemon: &UnixName,
    opening: &[u8],
    passed: Option<BorrowedFd<'_>>,
    deadline: Duration,
) -> Result<(Answer, Vec<Descriptor>)> {
    daemon.connect(fd)?;
    let sent = match passed {
        Some(passed) => sys::send_passing(fd, opening, passed),
        None => sys::send(fd, opening),
    };
    // A daemon at its limit may refuse and hang up without having read the opening.
    sent.or_else(|error| if error.errno() == libc::EPIPE { Ok(()) } else { Err(error) })?;
    while sys::poll(fd, libc::POLLIN, deadline.saturating_sub(sys::now()))? == 0
        && sys::now() < deadline
    {}
    let mut packet = [0; Answer::BYTES];
    let received = match sys::peek_passed(fd, &mut packet) {
        // The kernel reports such a hang-up first, once.
        Err(error) if error.errno() == libc::ECONNRESET => sys::peek_passed(fd, &mut packet),
        received => received,
    };
    match received? {
        (0, _) => Err(Error::HUNG_UP),
        (length, files) => Ok((Answer::decode(&packet[..length]), files)),
    }
}

fn explain(path: &Path, error: Error) -> Error {
    let path = path.display();
    let (errno, text) = match error.errno() {
        // What Linux says when it has no RDS.
        libc::ENOENT | libc::ENOTDIR | libc::ECONNREFUSED | libc::EPROTOTYPE => (
            libc::EAFNOSUPPORT,
            format!("no rdsd is listening at {path}; start rdsd, or set RDSD_SOCKET to its socket"),
        ),
        libc::EACCES | libc::EPERM => (
            libc::EACCES,
            format!("no permission to use rdsd at {path}; join the group that owns that socket"),
        ),
        libc::ENAMETOOLONG => (
            libc::ENAMETOOLONG,
            format!("{path} is too long for a Unix socket; give rdsd a shorter path"),
        ),
        libc::EMFILE => (
            libc::EMFILE,
            "this process is out of descriptors; close some, or raise `ulimit -n`".to_owned(),
        ),
        errno => (errno, format!("cannot reach rdsd at {path}: {error}")),
    };
    Error::worded(errno, text)
}

fn map([mapping, board]: [Descriptor; 2]) -> Result<Endpoint> {
    let board_facts = sys::file_facts(board.borrow())?;
    if sys::file_facts(mapping.borrow())?.bytes < MAPPING_BYTES
        || board_facts.bytes < size_of::<Board>()
    {
        return Err(Error::refused(Refusal::Malformed));
    }
    let endpoint = Endpoint {
        memory: SharedMemory::map(mapping.borrow(), true)?,
        board: map_board(board.borrow(), board_facts)?,
        generation: sys::fork_generation(),
        arena: Default::default(),
        companion: Default::default(),
    };
    let magic =
        (endpoint.header().identity.magic.load(Acquire), endpoint.board().magic.load(Relaxed));
    if magic != (MAPPING_MAGIC, BOARD_MAGIC) {
        return Err(Error::refused(Refusal::Malformed));
    }
    Ok(endpoint)
}

/// Maps a daemon's board once for all the sockets of this process.
fn map_board(file: BorrowedFd<'_>, facts: FileFacts) -> Result<Arc<BoardMemory>> {
    static BOARDS: Mutex<Vec<(FileFacts, Weak<BoardMemory>)>> = Mutex::new(Vec::new());
    let map = || SharedMemory::map(file, false).map(Arc::new);
    // After a fork the lock may belong to a thread that is gone. A second mapping does no harm.
    let Ok(mut boards) = BOARDS.try_lock() else { return map() };
    boards.retain(|(_, board)| board.strong_count() > 0);
    let known = boards.iter().find(|(known, _)| *known == facts);
    if let Some(board) = known.and_then(|(_, board)| board.upgrade()) {
        return Ok(board);
    }
    let board = map()?;
    boards.push((facts, Arc::downgrade(&board)));
    Ok(board)
}

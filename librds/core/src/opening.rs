//! Finding the daemon, connecting to it, and the first packet each way.

use std::ffi::OsStr;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rds_proto::client::{
    Answer, CLIENT_NAME_PREFIX, CONNECTION_SEND_BUFFER_BYTES, DEFAULT_SOCKET_PATH, Opening,
    Refusal, Role, SOCKET_PATH_VARIABLE,
};

use crate::error::{self, Error, Result};
use crate::sys::{self, Descriptor, UnixName};

/// How long a restarting daemon is waited for.
pub(crate) const RESTART_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a process waits for its turn in a crowd, on top of that.
const CROWD_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_millis(128);

/// Where the daemon is expected: `$RDSD_SOCKET`, or else `/run/rdsd/rdsd.sock`.
pub fn daemon_path() -> PathBuf {
    let named = std::env::var_os(SOCKET_PATH_VARIABLE).filter(|path| !path.is_empty());
    named.map_or_else(|| DEFAULT_SOCKET_PATH.into(), PathBuf::from)
}

/// Calls `ask` with the path of the daemon that the socket `fd` belongs to.
pub(crate) fn ask_daemon_of<T>(fd: BorrowedFd<'_>, ask: impl Fn(&Path) -> Result<T>) -> Result<T> {
    // The peer's name is the daemon's path. It is no use if it is relative, or if the daemon is in
    // another mount namespace.
    if let Some(peer) = UnixName::of_peer(fd)
        && let Some(path) = peer.bytes().split(|&byte| byte == 0).next()
        && path.starts_with(b"/")
    {
        match ask(Path::new(OsStr::from_bytes(path))) {
            Err(error) if [libc::EAFNOSUPPORT, libc::ENOTSOCK].contains(&error.errno()) => {}
            outcome => return outcome,
        }
    }
    ask(&daemon_path())
}

/// Sends an opening, and returns the connection and the files that the answer brought. The answer
/// stays queued.
pub(crate) fn open<const FILES: usize>(
    path: &Path,
    (role, body): (Role, &[u8]),
    shown: Option<BorrowedFd<'_>>,
    mut deadline: Duration,
) -> Result<(Descriptor, [Descriptor; FILES])> {
    let name = UnixName::new(path.as_os_str().as_bytes());
    let name =
        name.ok_or_else(|| explain(path, error::system_call("connect", libc::ENAMETOOLONG)))?;
    let opening = [&Opening::prefix(role), body].concat();
    let (mut backoff, crowd_deadline) = (Backoff::default(), sys::now() + CROWD_TIMEOUT);
    while sys::now() < deadline {
        let connection = Descriptor::packet_socket().map_err(|error| explain(path, error))?;
        let fd = connection.borrow();
        let passed = if role == Role::Attach { Some(fd) } else { shown };
        let prepared = if role == Role::Attach { prepare(fd) } else { Ok(()) };
        match prepared.and_then(|()| exchange(fd, &name, &opening, passed, deadline)) {
            Ok((Answer(verdict), files)) => {
                verdict.map_err(error::refused)?;
                let files = files.try_into().map_err(|_| error::refused(Refusal::Malformed))?;
                return Ok((connection, files));
            }
            Err(error) => match error.errno() {
                // The daemon's backlog is full, it restarted in mid-exchange, or our name was taken.
                libc::EAGAIN | libc::ECONNRESET | libc::EPIPE | libc::EADDRINUSE => {
                    drop(connection);
                    backoff.pause(deadline);
                }
                // A reattach may be part of a call that must not block.
                libc::ETOOMANYREFS if role == Role::Reattach => backoff.pause(deadline),
                libc::ETOOMANYREFS => {
                    drop(connection);
                    let began = sys::now();
                    await_turn(&mut backoff, crowd_deadline).map_err(|it| explain(path, it))?;
                    deadline += sys::now() - began;
                }
                _ => return Err(explain(path, error)),
            },
        }
    }
    let text = format!(
        "rdsd at {} did not answer within {} s; check that it is running, and see its log",
        path.display(),
        RESTART_TIMEOUT.as_secs()
    );
    Err(error::worded(libc::ETIMEDOUT, text))
}

/// Waits until this user may pass another descriptor. The kernel allows no more in flight than a process
/// may have open. Finding that out on the daemon's socket would fill its backlog with dead connections.
fn await_turn(backoff: &mut Backoff, deadline: Duration) -> Result<()> {
    loop {
        backoff.pause(deadline);
        let [one, other] = Descriptor::packet_pair()?;
        let probed = sys::send_passing(one.borrow(), &[0], one.borrow());
        // Unread, it would count until the kernel collected the garbage.
        let _ = sys::receive(other.borrow(), &mut [0], false);
        match probed {
            Err(error) if error.errno() == libc::ETOOMANYREFS && sys::now() < deadline => {}
            outcome => return outcome,
        }
    }
}

/// Pauses that grow and differ, so that a crowd which tries again leaves the daemon time to work.
#[derive(Default)]
pub(crate) struct Backoff(Duration);

impl Backoff {
    pub fn pause(&mut self, deadline: Duration) {
        self.0 = (self.0 * 2).clamp(FIRST_RETRY_PAUSE, LONGEST_RETRY_PAUSE);
        let now = sys::now();
        let jitter = self.0 * (now.subsec_nanos() % 997) / 997;
        sys::pause((self.0 + jitter).min(deadline.saturating_sub(now)));
    }
}

/// Gives a connection the send buffer and the name that a socket's descriptor must have.
fn prepare(fd: BorrowedFd<'_>) -> Result<()> {
    sys::set_kernel_send_buffer(fd, CONNECTION_SEND_BUFFER_BYTES)?;
    let unique = format!("{:x}.{:x}", sys::file_status(fd)?.inode, sys::now().subsec_nanos());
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
    await_answer(fd, deadline)
}

/// Peeks at the answer. It gives `EAGAIN` if none has come by `deadline`.
pub(crate) fn await_answer(
    fd: BorrowedFd<'_>,
    deadline: Duration,
) -> Result<(Answer, Vec<Descriptor>)> {
    while sys::poll(fd, libc::POLLIN, deadline.saturating_sub(sys::now()))? == 0
        && sys::now() < deadline
    {}
    let mut packet = [0; Answer::BYTES];
    let received = match sys::peek_passed(fd, &mut packet) {
        // The kernel reports such a hang-up once, before it gives the queued answer.
        Err(error) if error.errno() == libc::ECONNRESET => sys::peek_passed(fd, &mut packet),
        received => received,
    };
    match received? {
        (0, _) => Err(error::HUNG_UP),
        (length, files) => Ok((Answer::decode(&packet[..length]), files)),
    }
}

fn explain(path: &Path, error: Error) -> Error {
    let path = path.display();
    let (errno, text) = match error.errno() {
        // This is the errno of a Linux kernel that has no RDS.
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
        libc::ETOOMANYREFS => (
            libc::ENOBUFS,
            "this user has more descriptors in flight than `ulimit -n` allows; raise it".to_owned(),
        ),
        errno => (errno, format!("cannot reach rdsd at {path}: {error}")),
    };
    error::worded(errno, text)
}

//! `rdsd --supervise`: a parent that keeps the daemon's descriptors and restarts it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, io};

use anyhow::Context;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::socket::{
    self, AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr, recv, sockopt,
};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use rdsd_runtime::ServiceManager;
use rdsd_sys::without_lingering;

use super::descriptor_store::DescriptorStore;
use super::handover::{self, Spawner};
use super::notification::Notification;
use super::takeover::{PREDECESSOR, SUCCESSOR};
use super::watchdog::Watchdog;
use super::{CAPACITY_VARIABLE, NOTIFY_VARIABLE, WATCHDOG_PID_VARIABLE, WATCHDOG_VARIABLE};
use super::{Manager, RUN_VARIABLE, STORE_CAPACITY, socket_files};

/// The supervisor's own descriptors, with room to spare.
const OWN_DESCRIPTORS: u64 = 16;
/// This is more than the socket's queue holds, so one turn reads all that a dead child sent. There
/// must be a limit, because other processes can write to the socket too.
const NOTIFICATIONS_PER_TURN: usize = 65_536;
/// After three failures to recover its stored state, the daemon discards that state. So the fourth
/// start is likely to succeed, and is made without a pause.
const FAILURES_WITHOUT_PAUSE: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Runs this program with `arguments`, again and again, until SIGTERM or SIGINT. The child then has
/// `stop_timeout` to exit. Any other thread must have blocked all signals.
pub fn supervise(arguments: Vec<OsString>, stop_timeout: Duration) -> anyhow::Result<ExitCode> {
    let mut supervisor = Supervisor::new(arguments, stop_timeout).context("cannot supervise")?;
    let status = supervisor.run().context("the supervisor failed")?;
    without_lingering(|| {
        // After a takeover, or during one, the listeners are another supervisor's too.
        if ![PREDECESSOR, SUCCESSOR].iter().any(|name| supervisor.store.contains(name)) {
            let stored = supervisor.store.descriptors();
            stored.into_iter().for_each(|(_, fd)| socket_files::remove_own(fd));
        }
        drop(supervisor);
    });
    Ok(status)
}

#[derive(Clone, Copy, Debug)]
struct Child {
    pid: Pid,
    ready: bool,
}

#[derive(Debug)]
struct Supervisor {
    /// The program's path, and its arguments.
    command: Vec<OsString>,
    spawner: Spawner,
    stop_timeout: Duration,
    /// The supervisor's own service manager. The child's readiness is passed on to it.
    manager: Manager,
    /// When to feed that manager's watchdog. The supervisor answers for itself alone: if a child's
    /// trouble had it killed, the descriptor store would be lost.
    next_feed: Option<Instant>,
    watchdog: Option<Watchdog>,
    signals: SignalFd,
    notifications: OwnedFd,
    notify_address: String,
    store: DescriptorStore,
    /// The last descriptor could not be kept. Only the first of a run of such failures is logged.
    last_add_failed: bool,
    child: Option<Child>,
    runs: u64,
    ever_ready: bool,
    failed_starts: u32,
    stopping: bool,
    /// When to start a child or, if stopping, to kill it.
    deadline: Option<Instant>,
}

impl Supervisor {
    fn new(arguments: Vec<OsString>, stop_timeout: Duration) -> io::Result<Self> {
        let (manager, _) = Manager::from_environment();
        let handled = [Signal::SIGCHLD, Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM];
        let handled = SigSet::from_iter(handled);
        handled.thread_block()?;
        let (notifications, notify_address) = open_notify_socket()?;
        let room = getrlimit(Resource::RLIMIT_NOFILE)?.0.saturating_sub(OWN_DESCRIPTORS);
        Ok(Self {
            command: [program_path()?.into()].into_iter().chain(arguments).collect(),
            spawner: Spawner::new()?,
            stop_timeout,
            next_feed: manager.watchdog_interval().map(|_| Instant::now()),
            watchdog: Watchdog::from_environment(manager.watchdog_timeout()),
            manager,
            signals: SignalFd::with_flags(
                &handled,
                SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK,
            )?,
            notifications,
            notify_address,
            store: DescriptorStore::new(room.min(STORE_CAPACITY as u64) as usize)?,
            last_add_failed: false,
            child: None,
            runs: 0,
            ever_ready: false,
            failed_starts: 0,
            stopping: false,
            deadline: Some(Instant::now()),
        })
    }

    fn run(&mut self) -> io::Result<ExitCode> {
        loop {
            self.wait()?;
            self.handle_signals()?;
            // Reap before reading, so that all that a dead child sent is read before it is replaced.
            let exit = self.reap()?;
            self.read_notifications()?;
            self.store.drop_hung_up()?;
            if let Some(status) = exit.and_then(|exit| self.child_ended(exit)) {
                return Ok(status);
            }
            if self.stopping && self.child.is_none() {
                return Ok(ExitCode::SUCCESS);
            }
            if self.stopping && self.is_taking_over() {
                // It would finish its start first, and so dismiss the supervisor that could go on.
                self.signal_child(Signal::SIGKILL);
            }
            self.tend_watchdogs(Instant::now());
            if self.deadline.take_if(|deadline| *deadline <= Instant::now()).is_some() {
                if self.stopping {
                    tracing::warn!("the daemon has not stopped; killing it");
                    self.signal_child(Signal::SIGKILL);
                } else {
                    self.start_child()?;
                }
            }
        }
    }

    /// Whether another supervisor has lent its state, and will go on if this one ends.
    fn is_taking_over(&self) -> bool {
        !self.ever_ready && self.store.contains(PREDECESSOR)
    }

    fn tend_watchdogs(&mut self, now: Instant) {
        if self.next_feed.is_some_and(|time| time <= now) {
            self.manager.feed_watchdog();
            self.next_feed = self.manager.watchdog_interval().map(|interval| now + interval);
        }
        if let Some(allowed) = self.watchdog.as_mut().and_then(|watchdog| watchdog.expired(now)) {
            tracing::error!("watchdog: no sign of life from the daemon in {allowed:?}; killing it");
            // No other signal ends a stopped process, and this one never counts as a failed recovery.
            self.signal_child(Signal::SIGKILL);
        }
    }

    fn wait(&self) -> io::Result<()> {
        let sources = [self.signals.as_fd(), self.notifications.as_fd(), self.store.as_fd()];
        let watchdog = self.watchdog.as_ref().and_then(Watchdog::deadline);
        let earliest = [self.deadline, self.next_feed, watchdog].into_iter().flatten().min();
        let timeout = earliest.map_or(PollTimeout::NONE, |deadline| {
            let micros = deadline.saturating_duration_since(Instant::now()).as_micros();
            PollTimeout::try_from(micros.div_ceil(1000)).unwrap_or(PollTimeout::MAX)
        });
        match poll(&mut sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)), timeout) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    fn handle_signals(&mut self) -> io::Result<()> {
        while let Some(info) = self.signals.read_signal()? {
            match Signal::try_from(info.ssi_signo as i32)? {
                Signal::SIGCHLD => {}
                _ if self.stopping => {}
                // The operator may have mended what kept the daemon from starting.
                Signal::SIGHUP if self.child.is_none() => self.deadline = Some(Instant::now()),
                Signal::SIGHUP => self.signal_child(Signal::SIGHUP),
                _ => {
                    self.stopping = true;
                    self.manager.stopping();
                    self.signal_child(Signal::SIGTERM);
                    self.signal_child(Signal::SIGCONT);
                    self.deadline = Some(Instant::now() + self.stop_timeout);
                }
            }
        }
        Ok(())
    }

    fn signal_child(&self, signal: Signal) {
        if let Some(Err(errno)) = self.child.map(|child| kill(child.pid, signal)) {
            tracing::warn!("cannot send {signal} to the daemon: {errno}");
        }
    }

    /// How the child ended, if it has. As a container's first process, this reaps orphans too.
    fn reap(&self) -> io::Result<Option<ChildExit>> {
        let mut exit = None;
        loop {
            let (pid, how) = match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::Exited(pid, status)) => (pid, ChildExit::Exited(status)),
                Ok(WaitStatus::Signaled(pid, signal, _)) => (pid, ChildExit::Killed(signal)),
                // A real-time signal, which nix cannot name, has ended some child.
                Err(Errno::EINVAL) => match self.child {
                    Some(child) if kill(child.pid, None).is_err() => {
                        (child.pid, ChildExit::Killed(Signal::SIGKILL))
                    }
                    _ => continue,
                },
                Ok(_) | Err(Errno::ECHILD) => return Ok(exit),
                Err(errno) => return Err(errno.into()),
            };
            if self.child.is_some_and(|child| child.pid == pid) {
                exit = Some(how);
            }
        }
    }

    fn read_notifications(&mut self) -> io::Result<()> {
        for _ in 0..NOTIFICATIONS_PER_TURN {
            let socket = self.notifications.as_fd();
            let Some(next) = handover::peek_sender(socket)? else { break };
            let Some(child) = self.child.as_mut().filter(|child| next.sender == Some(child.pid))
            else {
                // With no room for them, a stranger's descriptors never enter our table.
                without_lingering(|| recv(socket.as_raw_fd(), &mut [], MsgFlags::MSG_DONTWAIT))?;
                continue;
            };
            let Some(packet) = handover::receive(socket)? else { break };
            let notification = Notification::parse(&packet.text);
            if notification.ready {
                (child.ready, self.ever_ready, self.failed_starts) = (true, true, 0);
                self.manager.ready();
            }
            match &mut self.watchdog {
                Some(watchdog) if notification.ready => watchdog.child_ready(Instant::now()),
                // A daemon that takes over lodges for a while before it starts.
                Some(watchdog) if notification.watchdog || !child.ready => {
                    watchdog.feed(Instant::now());
                }
                _ => {}
            }
            if let (true, Some(name)) = (notification.remove_descriptors, notification.name) {
                self.store.remove(name);
            } else if notification.store_descriptors {
                self.keep(
                    notification.name.unwrap_or("stored"),
                    packet.descriptors,
                    packet.truncated,
                );
            }
        }
        Ok(())
    }

    fn keep(&mut self, name: &str, descriptors: Vec<OwnedFd>, truncated: bool) {
        // What is not kept is closed.
        let add_all = || descriptors.into_iter().try_for_each(|fd| self.store.add(name, fd));
        let mut result = without_lingering(add_all);
        if truncated {
            result = Err(Errno::EMFILE.into());
        }
        if let (Err(error), false) = (&result, self.last_add_failed) {
            tracing::warn!("cannot keep a descriptor, so a restart will lose a socket: {error}");
        }
        self.last_add_failed = result.is_err();
    }

    /// Plans the next start, or gives the status to exit with.
    fn child_ended(&mut self, exit: ChildExit) -> Option<ExitCode> {
        let child = self.child.take()?;
        if let Some(watchdog) = &mut self.watchdog {
            watchdog.child_ended();
        }
        if let Some(error) = self.spawner.exec_error() {
            tracing::error!("cannot run {}: {error}", self.command[0].display());
        }
        if self.stopping {
            return None;
        }
        if self.is_taking_over() {
            tracing::error!("the daemon {exit} before it served, so the old supervisor goes on");
            return Some(exit.status().max(1).into());
        }
        if !child.ready && exit.is_failure() {
            if !self.ever_ready {
                return Some(exit.status().into());
            }
            self.failed_starts = self.failed_starts.saturating_add(1);
        }
        let pause = pause_after(self.failed_starts);
        match exit {
            ChildExit::Exited(0) => tracing::info!("the daemon exited; restarting it"),
            _ if pause.is_zero() => tracing::warn!("the daemon {exit}; restarting it"),
            _ => tracing::error!("the daemon {exit}; restarting it in {pause:?}"),
        }
        self.deadline = Some(Instant::now() + pause);
        None
    }

    fn start_child(&mut self) -> io::Result<()> {
        let mut environment = BTreeMap::from_iter(env::vars_os());
        let timeout = self.watchdog.as_ref().map(Watchdog::timeout);
        for (name, value) in [
            (NOTIFY_VARIABLE, Some(self.notify_address.clone())),
            (CAPACITY_VARIABLE, Some(self.store.capacity().to_string())),
            (RUN_VARIABLE, Some(self.runs.to_string())),
            (WATCHDOG_VARIABLE, timeout.map(|timeout| timeout.as_micros().to_string())),
            (WATCHDOG_PID_VARIABLE, None),
        ] {
            match value {
                Some(value) => environment.insert(name.into(), value.into()),
                None => environment.remove(&OsString::from(name)),
            };
        }
        match self.spawner.spawn(&self.command, environment, self.store.descriptors()) {
            Ok(pid) => {
                if let Some(watchdog) = &mut self.watchdog {
                    watchdog.child_started(Instant::now());
                }
                self.child = Some(Child { pid, ready: false });
                self.runs += 1;
            }
            Err(error) if !self.ever_ready => return Err(error),
            // The cause may be a brief lack of memory, and exiting would lose the descriptor store.
            Err(error) => {
                tracing::error!("cannot start the daemon: {error}");
                self.failed_starts = self.failed_starts.saturating_add(1);
                self.deadline = Some(Instant::now() + pause_after(self.failed_starts));
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
enum ChildExit {
    #[error("exited with status {0}")]
    Exited(i32),
    #[error("was ended by {0}")]
    Killed(Signal),
}

impl ChildExit {
    /// Whether the child failed by itself, rather than finishing or being stopped from outside.
    fn is_failure(self) -> bool {
        !matches!(self, Self::Exited(0) | Self::Killed(Signal::SIGKILL | Signal::SIGTERM))
    }

    /// The exit status, as a shell would report it.
    fn status(self) -> u8 {
        match self {
            Self::Exited(status) => status as u8,
            Self::Killed(signal) => 128 + signal as u8,
        }
    }
}

fn pause_after(failed_starts: u32) -> Duration {
    match failed_starts.checked_sub(FAILURES_WITHOUT_PAUSE + 1) {
        None => Duration::ZERO,
        Some(doublings) => (FIRST_PAUSE * (1 << doublings.min(16))).min(LONGEST_PAUSE),
    }
}

/// A socket under an abstract name that the kernel picks, so no file is shared or left behind.
fn open_notify_socket() -> io::Result<(OwnedFd, String)> {
    let fd = socket::socket(AddressFamily::Unix, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    socket::setsockopt(&fd, sockopt::PassCred, &true)?;
    socket::bind(fd.as_raw_fd(), &UnixAddr::new_unnamed())?;
    let address: UnixAddr = socket::getsockname(fd.as_raw_fd())?;
    let name = address.as_abstract().ok_or(Errno::EADDRNOTAVAIL)?;
    Ok((fd, format!("@{}", String::from_utf8_lossy(name))))
}

/// The path by which this program was started. Symbolic links stay unresolved, since an upgrade may
/// point the link at a new file.
fn program_path() -> io::Result<PathBuf> {
    let running = env::current_exe()?;
    let typed = PathBuf::from(env::args_os().next().unwrap_or_default());
    let candidates = if typed.components().count() > 1 {
        vec![typed]
    } else {
        let search_path = env::var_os("PATH").unwrap_or_default();
        env::split_paths(&search_path).map(|directory| directory.join(&typed)).collect()
    };
    let found = candidates.iter().find(|path| path.canonicalize().is_ok_and(|to| to == running));
    found.map_or(Ok(running), std::path::absolute)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_begin_with_the_fourth_failure_and_are_capped() {
        let millis = [0, 3, 4, 5, 10, u32::MAX].map(|failures| pause_after(failures).as_millis());
        assert_eq!(millis, [0, 0, 100, 200, 5000, 5000]);
    }
}

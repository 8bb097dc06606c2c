//! A daemon of the test's own, on a socket path of its own.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Instant;

use nix::sys::signal::Signal;
use rds_proto::admin::{Drained, Request, Session, Status};
use rds_proto::client::SOCKET_PATH_VARIABLE;
use tempfile::TempDir;

use crate::process::{send_signal, wait_for_state};
use crate::{Host, Process, Stack, StrictDevice, Usage, admin, built, handover, strict, wait_for};

/// How a [`Daemon`] is to be started.
#[derive(Clone, Debug, Default)]
pub struct DaemonBuilder {
    host: Option<Host>,
    program: Option<PathBuf>,
    provider: Option<&'static str>,
    launcher: Vec<OsString>,
    arguments: Vec<OsString>,
    environment: Vec<(OsString, OsString)>,
    configuration: String,
    inherited: Arc<[(String, OwnedFd)]>,
}

impl DaemonBuilder {
    /// Runs it in that network namespace. Natively, a daemon that uses TCP needs one.
    pub fn on(self, host: &Host) -> Self {
        Self { host: Some(host.clone()), ..self }
    }

    /// Adds `--tcp` for an address, a network or an interface.
    pub fn tcp(self, selector: impl ToString) -> Self {
        self.arg("--tcp").arg(selector.to_string())
    }

    /// Adds `--workers`.
    pub fn workers(self, count: usize) -> Self {
        self.arg("--workers").arg(count.to_string())
    }

    /// Adds `--supervise`, so that it is restarted with its state.
    pub fn supervised(self) -> Self {
        self.arg("--supervise")
    }

    /// Adds any argument.
    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.arguments.push(argument.as_ref().into());
        self
    }

    /// Sets a variable of its environment.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.environment.push((name.as_ref().into(), value.as_ref().into()));
        self
    }

    /// Sets the text of its configuration file, which is otherwise empty.
    pub fn config(self, toml: &str) -> Self {
        Self { configuration: toml.into(), ..self }
    }

    /// Runs another build than `rdsd`.
    pub fn program(self, path: impl Into<PathBuf>) -> Self {
        Self { program: Some(path.into()), ..self }
    }

    /// Runs it on the strict device, as that provider. In a guest, this code's daemon has the guest's
    /// provider otherwise.
    pub fn strict(self, provider: &'static str) -> Self {
        Self { provider: Some(provider), ..self }
    }

    /// Starts it through a program that ends in `exec`, such as `prlimit` or `setpriv`.
    pub fn through(mut self, launcher: &[&str]) -> Self {
        self.launcher.extend(launcher.iter().map(OsString::from));
        self
    }

    /// Hands it these named descriptors at each start, as a descriptor store would.
    pub fn inheriting(self, descriptors: Vec<(String, OwnedFd)>) -> Self {
        Self { inherited: descriptors.into(), ..self.through(handover::LAUNCHER) }
    }

    /// The command that would run it on `socket`.
    pub fn command(&self, socket: &Path) -> Command {
        let program = self.program.clone().unwrap_or_else(|| built("rdsd"));
        let mut words = self.launcher.iter().cloned().chain([program.into()]);
        let first = words.next().expect("a program");
        let mut command = match &self.host {
            Some(host) => host.command(first),
            None => Command::new(first),
        };
        command.args(words).arg("--socket").arg(socket).args(&self.arguments);
        command.envs(self.environment.iter().cloned()).stdin(Stdio::null());
        if !self.inherited.is_empty() {
            handover::pass(&mut command, &self.inherited);
        }
        command
    }

    /// Starts it and waits until it answers.
    #[track_caller]
    pub fn start(self) -> Daemon {
        let mut daemon = self.spawn();
        daemon.wait_until_ready();
        daemon
    }

    /// Starts it without waiting.
    pub fn spawn(self) -> Daemon {
        // A guest's /tmp is an overlay, on which Unix sockets have two identities.
        let directory = tempfile::Builder::new().prefix("rdsd-test").tempdir_in("/dev/shm");
        let directory = directory.expect("a directory");
        // The daemon and its clients may run as other users.
        fs::set_permissions(&directory, Permissions::from_mode(0o1777)).expect("chmod");
        fs::write(directory.path().join(CONFIGURATION), &self.configuration).expect("a file");
        Daemon { process: self.launch(directory.path()), directory, builder: self }
    }

    fn launch(&self, directory: &Path) -> Process {
        let log =
            File::options().create(true).append(true).open(directory.join(LOG)).expect("a log");
        let mut command = self.command(&directory.join(SOCKET));
        // An installed rdsd's file must not reach the tests.
        if !self.configuration.is_empty() || Path::new("/etc/rdsd/rdsd.toml").exists() {
            command.arg("--config").arg(directory.join(CONFIGURATION));
        }
        let guests = strict::GUESTS_PROVIDER.get().copied().filter(|_| self.program.is_none());
        if let Some(provider) = self.provider.or(guests) {
            StrictDevice(directory).preload(&mut command, provider);
        }
        Process::spawn(command.stdout(log.try_clone().expect("a descriptor")).stderr(log))
    }
}

/// Starts a command that runs a test client at the daemon of `socket`, and waits until it is bound.
#[track_caller]
pub(crate) fn start_test_client(command: &mut Command, socket: &Path, arguments: &str) -> Process {
    command.args(arguments.split(' ')).env(SOCKET_PATH_VARIABLE, socket);
    let mut client = Process::spawn(command.stdout(Stdio::piped()));
    client.read_line();
    client
}

const SOCKET: &str = "rdsd.sock";
const CONFIGURATION: &str = "rdsd.toml";
const LOG: &str = "log";

/// A running rdsd, killed when dropped. A failing test prints its status and log, and a panic in that log
/// fails the test, so that a supervisor cannot hide one.
#[derive(Debug)]
pub struct Daemon {
    /// The process that was started: the supervisor, if there is one.
    pub process: Process,
    directory: TempDir,
    builder: DaemonBuilder,
}

impl Daemon {
    /// A daemon with no flags but its socket path.
    pub fn builder() -> DaemonBuilder {
        DaemonBuilder::default()
    }

    /// Its socket: the value for `RDSD_SOCKET`.
    pub fn socket_path(&self) -> PathBuf {
        self.directory.path().join(SOCKET)
    }

    /// The file that [`DaemonBuilder::config`] wrote.
    pub fn config_path(&self) -> PathBuf {
        self.directory.path().join(CONFIGURATION)
    }

    /// A directory that lasts as long as this value.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// Its strict device, if it runs on one.
    pub fn device(&self) -> StrictDevice<'_> {
        StrictDevice(self.directory())
    }

    /// For binding sockets through this daemon.
    pub fn stack(&self) -> Stack {
        Stack::Rdsd(self.socket_path())
    }

    /// A command that runs on the daemon's host, with `RDSD_SOCKET` set.
    pub fn client(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = match &self.builder.host {
            Some(host) => host.command(program),
            None => Command::new(program),
        };
        command.env(SOCKET_PATH_VARIABLE, self.socket_path());
        command
    }

    /// `rdsctl`, pointed at this daemon.
    pub fn rdsctl(&self) -> Command {
        self.client(built("rdsctl"))
    }

    /// Starts `rds-test-client` with these arguments, through `launcher` if that is not empty, and
    /// waits until it has bound its socket.
    #[track_caller]
    pub fn test_client(&self, launcher: &[&str], arguments: &str) -> Process {
        let program = built("rds-test-client");
        let mut words = launcher.iter().map(OsStr::new).chain([program.as_os_str()]);
        let mut command = Command::new(words.next().expect("a program"));
        start_test_client(command.args(words), &self.socket_path(), arguments)
    }

    /// Its status, if it answers now.
    pub fn try_status(&self) -> std::io::Result<Status> {
        admin::request(&self.socket_path(), &Request::Status)
    }

    /// Its status, waiting out a restart.
    #[track_caller]
    pub fn status(&self) -> Status {
        wait_for("rdsd's status", || self.try_status().ok())
    }

    /// The total of a counter since the serving process started.
    #[track_caller]
    pub fn counter(&self, name: &str) -> u64 {
        *self.status().counters.get(name).unwrap_or_else(|| panic!("no counter {name}"))
    }

    /// Its first session with `remote`, if any.
    #[track_caller]
    pub fn session(&self, remote: IpAddr) -> Option<Session> {
        self.status().sessions.into_iter().find(|session| session.remote == remote)
    }

    /// How much of the pool with that name is in use.
    #[track_caller]
    pub fn pool_bytes(&self, name: &str) -> u64 {
        let pool = self.status().pools.into_iter().find(|pool| pool.name == name);
        pool.unwrap_or_else(|| panic!("no pool {name}")).used_bytes
    }

    /// Replaces its configuration file and waits until it has applied that.
    #[track_caller]
    pub fn reload(&self, configuration: &str) {
        let before = self.log().len();
        fs::write(self.config_path(), configuration).expect("a file");
        self.process.signal(Signal::SIGHUP);
        let logged = wait_for("the reload", || {
            Some(self.log().split_off(before)).filter(|text| text.contains("reloaded"))
        });
        assert!(!logged.contains("not reloaded"), "{logged}");
        // The conductor answers this only after it has applied the settings.
        self.status();
    }

    /// Has it drop and redial its links to `peer`.
    #[track_caller]
    pub fn reset(&self, peer: IpAddr) {
        admin::request::<usize>(&self.socket_path(), &Request::Reset { peer }).expect("a reset");
    }

    /// Drains an address or an interface, or undoes that. Gives the addresses concerned.
    #[track_caller]
    pub fn set_drained(&self, target: impl ToString, drained: bool) -> Vec<IpAddr> {
        let request = Request::Drain { target: target.to_string(), drained };
        let reply: Drained = admin::request(&self.socket_path(), &request).expect("a reply");
        reply.expect("a drain")
    }

    /// Runs `work` while the serving process is stopped. Its host's kernel still takes what peers
    /// send, so that is delivered afterwards, whatever `work` has done to the network.
    #[track_caller]
    pub fn while_stopped<T>(&self, work: impl FnOnce() -> T) -> T {
        let pid = self.stop();
        // A failing test's regions would otherwise wait for it for ever as they are dropped.
        let outcome = panic::catch_unwind(AssertUnwindSafe(work));
        send_signal(pid, Signal::SIGCONT).expect("continuing rdsd");
        outcome.unwrap_or_else(|cause| panic::resume_unwind(cause))
    }

    /// Stops the serving process, waits until all its threads have stopped, and gives its id.
    #[track_caller]
    pub fn stop(&self) -> u32 {
        let pid = self.signal(Signal::SIGSTOP);
        wait_for_state(pid, "T");
        pid
    }

    /// Waits until it has sent exactly `count` messages to `remote` that are not acknowledged.
    #[track_caller]
    pub fn wait_for_unacknowledged(&self, remote: IpAddr, count: u64) {
        wait_for("the messages to leave", || {
            self.session(remote).filter(|session| session.unacknowledged_messages == count)
        });
    }

    /// What the serving process holds and has used.
    #[track_caller]
    pub fn usage(&self) -> Usage {
        Usage::of(self.status().pid)
    }

    /// All that it has logged.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.directory.path().join(LOG)).unwrap_or_default())
            .into()
    }

    /// Waits until it answers, and fails at once if it ends.
    #[track_caller]
    pub fn wait_until_ready(&mut self) {
        wait_for("rdsd to start", || {
            assert_eq!(self.process.ended(), None, "rdsd ended");
            self.try_status().ok()
        });
    }

    /// Signals the serving process, not its supervisor, and gives its id.
    #[track_caller]
    pub fn signal(&self, signal: Signal) -> u32 {
        let pid = self.status().pid;
        send_signal(pid, signal).expect("signalling rdsd");
        pid
    }

    /// `kill -9` of the serving process. Waits until that is dead, and gives the signal's time.
    #[track_caller]
    pub fn crash(&self) -> Instant {
        let pid = self.status().pid;
        let killed_at = Instant::now();
        send_signal(pid, Signal::SIGKILL).expect("killing rdsd");
        wait_for_state(pid, "Z");
        killed_at
    }

    /// The same for several, of which none lives to see another's successor.
    #[track_caller]
    pub fn crash_together(daemons: &[&Self]) {
        let pids: Vec<_> = daemons.iter().map(|daemon| daemon.stop()).collect();
        for pid in pids {
            send_signal(pid, Signal::SIGKILL).expect("killing rdsd");
            wait_for_state(pid, "Z");
        }
    }

    /// Sends SIGTERM to the process that was started, and waits for it to end.
    #[track_caller]
    pub fn terminate(&mut self) -> ExitStatus {
        self.process.signal(Signal::SIGTERM);
        self.process.wait()
    }

    /// Kills it, and lets the test pass whatever rules of the strict device it has broken.
    pub fn kill_and_pardon(mut self) {
        self.process.kill();
        self.device().pardon();
    }

    /// Kills it with its supervisor, and so its store, and starts it again on the same path.
    #[track_caller]
    pub fn restart_from_nothing(&mut self) {
        self.process.kill();
        self.process = self.builder.launch(self.directory.path());
        self.wait_until_ready();
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() && self.process.ended().is_none() {
            // Either the supervisor or the serving process may have been stopped.
            for pid in self.process.children().into_iter().chain([self.process.pid()]) {
                let _ = send_signal(pid, Signal::SIGCONT);
            }
            let status = self.try_status().unwrap_or_default();
            status.sessions.iter().take(8).for_each(|session| println!("{session:?}"));
            status.sockets.iter().take(32).for_each(|socket| println!("{socket:?}"));
        }
        self.process.kill();
        let log = self.log();
        let panicked = log.find("panicked at");
        if std::thread::panicking() || panicked.is_some() {
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(40)..].join("\n");
            println!("--- end of the log of rdsd {:?}\n{tail}", self.builder.arguments);
        }
        if let Some(at) = panicked {
            println!(
                "--- its panic\n{}",
                log[at..].lines().take(30).collect::<Vec<_>>().join("\n")
            );
            assert!(std::thread::panicking(), "rdsd panicked");
        }
        strict::judge(self.device());
    }
}

//! The daemon's side of `sd_notify(3)`: what it tells systemd or the supervisor.

use std::env;
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, MsgFlags, UnixAddr, sendmsg};
use nix::time::{ClockId, clock_gettime};
use rdsd_runtime::ServiceManager;

use super::handover::{self, MAX_PACKET_DESCRIPTORS};
use super::notification::is_valid_name;
use super::{CAPACITY_VARIABLE, NOTIFY_VARIABLE, WATCHDOG_PID_VARIABLE, WATCHDOG_VARIABLE};
use super::{RUN_VARIABLE, takeover};

/// A manager that has stopped reading must not hang the daemon.
const SEND_TIMEOUT: Duration = Duration::from_secs(10);

/// The service manager that started this process: systemd or the supervisor.
///
/// With no manager, as by default, every call does nothing.
#[derive(Debug, Default)]
pub struct Manager {
    channel: Option<(UnixDatagram, UnixAddr)>,
    capacity: Option<usize>,
    watchdog: Option<Duration>,
    counts_runs: bool,
    is_state_lent: AtomicBool,
}

impl Manager {
    /// Finds the manager, and takes the descriptors that it kept, with their names and in no
    /// particular order. Call it before starting any thread.
    pub fn from_environment() -> (Self, Vec<(String, OwnedFd)>) {
        let inherited = handover::take_inherited();
        let number = |name| env::var(name).ok()?.parse::<u64>().ok();
        let channel = env::var_os(NOTIFY_VARIABLE).and_then(|address| {
            open_channel(address.as_bytes())
                .inspect_err(|error| tracing::warn!("cannot use {NOTIFY_VARIABLE}: {error}"))
                .ok()
        });
        let watched =
            number(WATCHDOG_PID_VARIABLE).is_none_or(|id| id == u64::from(std::process::id()));
        let manager = Self {
            channel,
            capacity: number(CAPACITY_VARIABLE).map(|count| count as usize),
            watchdog: number(WATCHDOG_VARIABLE)
                .filter(|&micros| watched && micros > 0)
                .map(Duration::from_micros),
            counts_runs: env::var_os(RUN_VARIABLE).is_some(),
            is_state_lent: AtomicBool::new(false),
        };
        (manager, inherited)
    }

    /// Whether it is `rdsd --supervise`, of any version.
    pub fn is_supervisor(&self) -> bool {
        self.counts_runs && self.has_store()
    }

    /// The capacity of the descriptor store, with the room that is kept for takeovers.
    pub(super) fn whole_capacity(&self) -> Option<usize> {
        self.capacity.filter(|_| self.has_store())
    }

    pub(super) fn note_state_is_lent(&self) {
        self.is_state_lent.store(true, Ordering::Relaxed);
    }

    pub(super) fn watchdog_timeout(&self) -> Option<Duration> {
        self.watchdog.filter(|_| self.channel.is_some())
    }

    fn notify(&self, text: &str) {
        if let Err(error) = self.send(text, &[], MsgFlags::empty()) {
            tracing::warn!("cannot tell the service manager {text:?}: {error}");
        }
    }

    fn send(&self, text: &str, fds: &[BorrowedFd], flags: MsgFlags) -> io::Result<()> {
        let Some((socket, address)) = &self.channel else { return Ok(()) };
        let numbers: Vec<RawFd> = fds.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = [ControlMessage::ScmRights(&numbers)];
        let control = if fds.is_empty() { &[][..] } else { &rights };
        let parts = [IoSlice::new(text.as_bytes())];
        loop {
            match sendmsg(socket.as_raw_fd(), &parts, control, flags, Some(address)) {
                Err(Errno::EINTR) => {}
                result => return Ok(result.map(drop)?),
            }
        }
    }
}

impl ServiceManager for Manager {
    fn has_store(&self) -> bool {
        self.channel.is_some() && self.capacity != Some(0)
    }

    fn store_capacity(&self) -> Option<usize> {
        let kept = if self.is_supervisor() { takeover::DESCRIPTORS } else { 0 };
        self.whole_capacity().map(|capacity| capacity.saturating_sub(kept))
    }

    fn is_state_lent(&self) -> bool {
        self.is_state_lent.load(Ordering::Relaxed)
    }

    fn lodge(&self, name: &str, fds: &[BorrowedFd]) -> io::Result<()> {
        if !is_valid_name(name) {
            let cause = format!("{name:?} cannot name a stored descriptor");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
        }
        if !self.has_store() {
            return Ok(());
        }
        let text = format!("FDSTORE=1\nFDNAME={name}");
        fds.chunks(MAX_PACKET_DESCRIPTORS)
            .try_for_each(|fds| self.send(&text, fds, MsgFlags::empty()))
    }

    fn remove(&self, name: &str) {
        if self.has_store() && is_valid_name(name) {
            self.notify(&format!("FDSTOREREMOVE=1\nFDNAME={name}"));
        }
    }

    fn ready(&self) {
        self.notify("READY=1");
    }

    fn reloading(&self) {
        let now = clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::ZERO, Duration::from);
        self.notify(&format!("RELOADING=1\nMONOTONIC_USEC={}", now.as_micros()));
    }

    fn stopping(&self) {
        self.notify("STOPPING=1");
    }

    fn watchdog_interval(&self) -> Option<Duration> {
        self.watchdog_timeout().map(|timeout| timeout / 3)
    }

    fn dropped_log_lines(&self) -> u64 {
        super::logging::dropped_log_lines()
    }

    fn feed_watchdog(&self) {
        // A manager that is stopped must not stop the daemon too, and a full queue feeds it anyway.
        match self.send("WATCHDOG=1", &[], MsgFlags::MSG_DONTWAIT) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                tracing::warn!("cannot feed the service manager's watchdog: {error}");
            }
            _ => {}
        }
    }
}

fn open_channel(address: &[u8]) -> io::Result<(UnixDatagram, UnixAddr)> {
    let address = match address.strip_prefix(b"@") {
        Some(name) => UnixAddr::new_abstract(name)?,
        None => UnixAddr::new(address)?,
    };
    let socket = UnixDatagram::unbound()?;
    socket.set_write_timeout(Some(SEND_TIMEOUT))?;
    Ok((socket, address))
}

//! What the daemon needs of whatever started it.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

/// systemd, the supervisor, or nobody. It may have a descriptor store, which keeps copies of the
/// daemon's descriptors for the next daemon.
pub trait ServiceManager {
    /// Whether there is a descriptor store.
    fn has_store(&self) -> bool;

    /// How many descriptors that takes, if there is one and it has said. Once it is full, it
    /// drops further descriptors without telling the daemon.
    fn store_capacity(&self) -> Option<usize>;

    /// Whether the stored state has just come from another supervisor, which goes on with it if this
    /// start fails.
    fn is_state_lent(&self) -> bool;

    /// Has the descriptor store keep copies of `fds` under `name`. It ignores one that it already
    /// holds, and drops a connection that hangs up.
    ///
    /// Keep names short. They come back joined by colons in one environment variable of at most
    /// 128 KiB, which leaves about 3 bytes for each name when the descriptor store is full.
    fn lodge(&self, name: &str, fds: &[BorrowedFd<'_>]) -> io::Result<()>;

    /// Has the descriptor store close all that it keeps under `name`.
    fn remove(&self, name: &str);

    /// The daemon serves: it has started, or has finished a reload.
    fn ready(&self);

    /// A reload begins. `ready` follows, whether or not it succeeds.
    fn reloading(&self);

    /// The daemon is about to exit.
    fn stopping(&self);

    /// How often to call `feed_watchdog`, if there is a watchdog: a third of the time after which the
    /// manager would kill the daemon.
    fn watchdog_interval(&self) -> Option<Duration>;

    /// How many lines the log that it gave the daemon has not taken.
    fn dropped_log_lines(&self) -> u64;

    /// The daemon is alive.
    fn feed_watchdog(&self);
}

//! `rdsctl paths drain` and `undrain`.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use rds::Transport;
use rds_proto::admin::{Drained, PathState, Request, Session};
use rds_proto::client::Refusal;

use crate::daemon::Daemon;
use crate::{complain, print, status, words};

#[derive(Debug, clap::Args)]
pub struct Target {
    /// One of this host's addresses, or an interface with the addresses that it has now
    #[arg(value_name = "ADDRESS|INTERFACE")]
    name: String,
}

#[derive(Debug, clap::Args)]
pub struct DrainFlags {
    #[command(flatten)]
    target: Target,

    /// How long to wait for the sessions to leave
    #[arg(short = 'W', long, value_name = "TIME", default_value = "3s")]
    #[arg(value_parser = words::duration)]
    timeout: Duration,
}

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The most sessions that are named. `rdsctl paths` has the rest.
const MOST_NAMED: usize = 10;

pub fn drain(daemon: &Daemon, flags: &DrainFlags) -> Result<()> {
    let addresses = request(daemon, &flags.target, true)?;
    let (names, start) = (words::listed(&addresses), Instant::now());
    // A session that is between two links uses no path, so one look could miss where it lands.
    let mut was_clear = false;
    let staying = loop {
        let all = daemon.status()?.sessions;
        let (staying, others): (Vec<_>, _) = all.into_iter().partition(|it| uses(it, &addresses));
        if staying.is_empty() && was_clear {
            warn_of_other_drains(&others);
            return print(format!("Drained {names}: no session is carried there.\n"));
        } else if !staying.is_empty() && start.elapsed() >= flags.timeout {
            break staying;
        }
        was_clear = staying.is_empty();
        std::thread::sleep(POLL_INTERVAL);
    };
    for session in staying.iter().take(MOST_NAMED) {
        complain(format!("{} {}", status::ends(session), why_it_stays(session)));
    }
    bail!(
        "{} still carried at {names}; the drain stays in force until `rdsctl paths undrain {}`",
        words::counted(staying.len() as u64, "session"),
        flags.target.name
    )
}

pub fn undrain(daemon: &Daemon, target: &Target) -> Result<()> {
    let addresses = request(daemon, target, false)?;
    print(format!("Sessions may use {} again.\n", words::listed(&addresses)))
}

/// Gives the addresses that the daemon has applied it to.
fn request(daemon: &Daemon, Target { name }: &Target, drained: bool) -> Result<Vec<IpAddr>> {
    let request = Request::Drain { target: name.clone(), drained };
    match rds_client::admin::query::<Drained>(&daemon.path, &request) {
        Err(error) if error.errno() == Refusal::Version.errno() => {
            bail!("the running rdsd is too old to have paths to drain; upgrade it, and restart it")
        }
        reply => reply?.map_err(|why| anyhow!(why)),
    }
}

/// A drain can push sessions back onto a rail that was drained before, and may be about to be cut.
fn warn_of_other_drains(sessions: &[Session]) {
    let paths = sessions.iter().flat_map(|session| &session.paths);
    if let count @ 1.. = paths.filter(|it| it.state == PathState::Active && it.drained).count() {
        let sessions = words::counted(count as u64, "session");
        complain(format!("other drained paths now carry {sessions}; see `rdsctl paths`"));
    }
}

fn uses(session: &Session, addresses: &[IpAddr]) -> bool {
    session.path.is_some_and(|it| it.transport != Transport::Local && addresses.contains(&it.local))
}

fn why_it_stays(session: &Session) -> &'static str {
    let mut standbys = session.paths.iter().filter(|it| it.state == PathState::Standby).peekable();
    if standbys.peek().is_none() {
        "has no other working path"
    } else if standbys.all(|it| it.drained) {
        "has no other working path that is not drained"
    } else {
        "has not moved yet"
    }
}

//! What status shows of a session's links and paths.

use std::time::Instant;

use rds_proto::admin::{self, PathEnds, PathState, PathStatus, SessionState};
use rdsd_base::{LinkError, Path};
use rdsd_session::Session;

use super::Peers;
use super::entry::Entry;

fn ends(Path { local, remote, transport }: Path) -> PathEnds {
    PathEnds { local: local.ip(), remote: remote.ip(), transport }
}

impl Peers {
    /// What status shows as wrong with the peers.
    pub(in crate::conductor) fn problems(&self, now: Instant) -> impl Iterator<Item = String> {
        let clashes = self.entries.iter().filter_map(|(key, entry)| Some((key, entry.clash?.0)));
        clashes.map(|(key, clash)| format!("{key}: {clash}")).chain(self.key_troubles.problems(now))
    }

    /// A session as status shows it.
    pub(in crate::conductor) fn describe(&self, session: &Session, now: Instant) -> admin::Session {
        let mut status = session.status();
        status.congested_ports = self.backpressure.congestion.congested_ports(session.key.remote);
        let Some(entry) = self.entries.get(&session.key) else { return status };
        let present = entry.links.first();
        if status.state == SessionState::Down && (entry.is_dialling() || present.is_some()) {
            status.state = SessionState::Connecting;
        }
        status.device = present.and_then(|link| link.device.clone());
        status.path = present.map(|link| ends(link.key.path));
        status.on_fallback = entry.greeted_link().is_some_and(|link| self.is_fallback(link.key));
        if let Some(proof) = entry.greeted_link().and_then(|link| link.proof) {
            (status.security, status.key_id) = (proof.into(), Some(proof.key.to_string()));
        }
        status.last_error = entry.last_error.as_ref().map(LinkError::to_string);
        if let Some(paths) = &entry.paths {
            let mut all: Vec<_> = paths.candidates.iter().map(|candidate| candidate.path).collect();
            all.extend(present.map(|link| link.key.path).filter(|path| !all.contains(path)));
            status.paths =
                all.into_iter().map(|path| self.describe_path(entry, path, now)).collect();
        }
        status
    }

    fn describe_path(&self, entry: &Entry, path: Path, now: Instant) -> PathStatus {
        let paths = entry.paths.as_deref();
        let health = paths.and_then(|paths| paths.health.get(&path));
        let standby = entry.standbys.iter().find(|link| link.key.path == path && link.works());
        let connect_timeout = self.network.policy().timeouts.connect;
        // Only the leader keeps dialling, so the other end can tell by nothing but the time.
        let overdue_since =
            health.and_then(|it| it.vacant_since).filter(|&at| now >= at + connect_timeout);
        let (state, round_trip) = match standby {
            _ if entry.greeted_link().is_some_and(|link| link.key.path == path) => {
                (PathState::Active, entry.session.round_trip())
            }
            Some(standby) => (PathState::Standby, standby.round_trip.get()),
            None if health.is_some_and(|it| it.is_unreachable) || overdue_since.is_some() => {
                (PathState::Down, None)
            }
            None => (PathState::Connecting, None),
        };
        let known =
            health.and_then(|it| it.last_failure.as_ref()).map(|(why, at)| (why.to_string(), *at));
        let last_failure =
            match overdue_since.filter(|_| health.is_some_and(|it| !it.is_unreachable)) {
                Some(since) => {
                    let millis = (self.runtime.unix_micros() / 1000)
                        .saturating_sub((now - since).as_millis() as u64);
                    Some(("no link has been made on it; the peer may know why".to_owned(), millis))
                }
                None => known,
            };
        let is_drained =
            paths.and_then(|it| it.candidate(path)).is_some_and(|it| it.standing.is_drained);
        PathStatus {
            path: ends(path),
            state,
            drained: is_drained || self.drained.contains(&path.local),
            round_trip_micros: round_trip.map(|time| time.as_micros() as u64),
            last_failure_unix_millis: last_failure.as_ref().map(|(_, at)| *at),
            last_failure: last_failure.map(|(why, _)| why),
        }
    }
}

//! Whether sessions could fail over. Each finding stands for all the sessions that it concerns.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use rds::Transport;
use rds_proto::Host;
use rds_proto::admin::{PathState, PathStatus, Session, SessionState, Status};
use rds_proto::wire::{PATH_PORT, TCP_PORT};

use super::{Findings, MOST_LISTED};
use crate::daemon::{Daemon, Peer};
use crate::words;

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The status once each path to `peer` has connected or failed. The doctor's ping may have been the
/// first contact, and standbys are dialled only after that.
pub fn settle(daemon: &Daemon, peer: &Peer, timeout: Duration) -> Option<Status> {
    let (addresses, start) = (peer.candidates(), Instant::now());
    let is_unsettled = |session: &Session| {
        session.state == SessionState::Up
            && addresses.iter().any(|it| it.ip() == session.remote)
            && session.paths.iter().any(|it| it.state == PathState::Connecting)
    };
    loop {
        let status = daemon.status().ok()?;
        if !status.sessions.iter().any(is_unsettled) || start.elapsed() >= timeout {
            return Some(status);
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

pub fn check(status: &Status, findings: &mut Findings) {
    let warnings = findings.warnings;
    // A session with no link at all is the traffic check's to report.
    let up: Vec<_> = status.sessions.iter().filter(|it| it.state == SessionState::Up).collect();
    check_standbys(&up, findings);
    check_fallbacks(&up, findings);
    if !status.path_addresses.is_empty() {
        check_lone_paths(&up, findings);
    }
    check_drains(status, findings);
    let has_standby = |it: &&&Session| it.paths.iter().any(|it| it.state == PathState::Standby);
    let covered = up.iter().filter(has_standby).count() as u64;
    if findings.warnings == warnings && covered > 0 {
        let sessions = words::counted(covered, "session");
        findings.ok("paths", format!("none is down, and a standby is ready for {sessions}"));
    }
}

fn check_standbys(sessions: &[&Session], findings: &mut Findings) {
    let mut by_start = BTreeMap::<_, Vec<_>>::new();
    for session in sessions {
        // The finding about its fallback covers a session's RDMA paths.
        let is_covered = |it: &PathStatus| session.on_fallback && is_rdma(it);
        for it in session.paths.iter().filter(|it| it.state == PathState::Down && !is_covered(it)) {
            by_start.entry((it.path.local, it.path.transport)).or_default().push(it);
        }
    }
    for ((local, transport), paths) in by_start.into_iter().take(MOST_LISTED) {
        let remotes = some_of(paths.iter().map(|it| it.path.remote));
        let latest = latest_failure(paths.iter().copied()).unwrap_or(paths[0]);
        let why = words::last_failure(latest).unwrap_or("it has no link".into());
        let ports = match transport {
            Transport::Rdma => "UDP port 4791 (RoCE)".into(),
            _ => format!("TCP ports {TCP_PORT} and {PATH_PORT} both ways"),
        };
        findings.warn(
            "paths",
            format!("the standby path by {transport} from {local} to {remotes} is down: {why}"),
            format!(
                "check the cable and `ping -I {local} {}`, that firewalls pass {ports}, and that \
                 allow_peers on each end admits the other's address",
                latest.path.remote
            ),
        );
    }
}

fn check_fallbacks(sessions: &[&Session], findings: &mut Findings) {
    let mut by_local = BTreeMap::<_, Vec<&Session>>::new();
    for session in sessions.iter().filter(|session| session.on_fallback) {
        by_local.entry(session.local).or_default().push(session);
    }
    for (local, sessions) in by_local.into_iter().take(MOST_LISTED) {
        let remotes = some_of(sessions.iter().map(|session| session.remote));
        let rdma = sessions.iter().flat_map(|session| &session.paths).filter(|it| is_rdma(it));
        let why = latest_failure(rdma).and_then(words::last_failure);
        let why = why.map(|why| format!("; RDMA last failed with: {why}")).unwrap_or_default();
        findings.warn(
            "paths",
            format!("{local} is on its TCP fallback to {remotes}{why}"),
            "none if the peer has no HCA; otherwise run `rdsctl doctor` there too, and check that \
             firewalls pass UDP port 4791 (RoCE); sessions return to RDMA by themselves",
        );
    }
}

fn check_lone_paths(sessions: &[&Session], findings: &mut Findings) {
    let mut lone = (sessions.iter())
        .filter(|it| it.paths.len() == 1 && it.peer.as_deref() == Some("rdsd"))
        .filter(|it| !Host::from(it.local).is_link_local())
        .peekable();
    if lone.peek().is_some() {
        findings.warn(
            "paths",
            format!("there is only one path to {}", some_of(lone.map(|session| session.remote))),
            "set `paths` on both ends, in an rdsd that is new enough, with a second address that has \
             a transport and that the other end's allow_peers admits",
        );
    }
}

fn check_drains(status: &Status, findings: &mut Findings) {
    if let [first, ..] = status.drained_addresses[..] {
        findings.warn(
            "paths",
            format!(
                "drained, so used only if nothing else works: {}",
                words::listed(&status.drained_addresses)
            ),
            format!(
                "when the maintenance is over, undrain each, as in `rdsctl paths undrain {first}`"
            ),
        );
    }
}

fn is_rdma(path: &PathStatus) -> bool {
    path.path.transport == Transport::Rdma
}

fn latest_failure<'a>(paths: impl Iterator<Item = &'a PathStatus>) -> Option<&'a PathStatus> {
    paths.filter(|it| it.last_failure.is_some()).max_by_key(|it| it.last_failure_unix_millis)
}

/// "192.0.2.1, 192.0.2.2, 192.0.2.3 and 997 more".
fn some_of(addresses: impl Iterator<Item = IpAddr>) -> String {
    const MOST_NAMED: usize = 3;
    let all = Vec::from_iter(addresses.collect::<BTreeSet<_>>());
    match all.split_at(all.len().min(MOST_NAMED)) {
        (named, []) => words::listed(named),
        (named, rest) => {
            format!("{} and {} more", words::listed(named), words::grouped(rest.len() as u64))
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A session on RDMA or on its fallback, with a path by each transport of which one is down.
    fn session(peer: u16, on_fallback: bool) -> Session {
        let (local, remote) = ("fd00::1", format!("fd00::1:{peer}"));
        let path = |transport, is_active| {
            json!({
                "local": local, "remote": remote, "transport": transport, "drained": false,
                "state": if is_active { "active" } else { "down" },
                "last_failure": format!("{transport} fault {peer}"),
                "last_failure_unix_millis": peer,
            })
        };
        let session = json!({
            "local": local, "remote": remote, "tos": 0, "state": "up", "peer": "rdsd",
            "transport": if on_fallback { "tcp" } else { "rdma" }, "on_fallback": on_fallback,
            "paths": [path("rdma", !on_fallback), path("tcp", on_fallback)],
            "queued_messages": 0, "queued_bytes": 0, "unacknowledged_messages": 0,
            "unacknowledged_bytes": 0, "next_sequence": 1, "expected_sequence": 1,
            "congested_ports": 0, "redials": 0, "counters": {},
        });
        serde_json::from_value(session).unwrap()
    }

    #[test]
    fn a_thousand_peers_give_one_finding_of_each_kind_with_the_latest_failure() {
        let sessions = (1..=1000).map(|peer| session(peer, peer > 600)).collect();
        let mut findings = Findings::default();
        check(&Status { sessions, ..Status::default() }, &mut findings);
        for words in [
            "by tcp from fd00::1 to fd00::1:1, fd00::1:2, fd00::1:3 and 597 more is down: tcp fault 600",
            "`ping -I fd00::1 fd00::1:600`",
            "fd00::1 is on its TCP fallback to fd00::1:601, ",
            "and 397 more; RDMA last failed with: rdma fault 1000",
        ] {
            assert!(findings.text.contains(words), "no {words:?} in\n{}", findings.text);
        }
        assert_eq!((findings.faults, findings.warnings), (0, 2), "{}", findings.text);
    }
}

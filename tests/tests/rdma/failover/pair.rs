//! Checked traffic between the guests' first addresses, with and without a ToS, and its paths.

use std::net::IpAddr;
use std::time::Duration;

use rds_proto::Transport;
use rds_proto::admin::{PathEnds, PathState, Session, SessionState};
use rds_tests::traffic::{End, Plan, Sizes};
use rds_tests::{Daemon, Endpoint, Node, checks, wait_until};

use super::TYPES_OF_SERVICE;
use super::numbered::Numbered;
use crate::support::other;

/// One guest's half. Both guests make the same calls in the same order.
pub struct Pair<'a> {
    pub node: &'a Node,
    pub daemon: &'a Daemon,
    pub local: IpAddr,
    pub remote: IpAddr,
    ends: [End; 2],
    pingers: [Endpoint; 2],
    /// Measures the gaps.
    ticks: Numbered,
}

impl<'a> Pair<'a> {
    pub fn start(node: &'a Node, daemon: &'a Daemon) -> Self {
        let (local, remote) = (node.ipv4(node.number()), node.ipv4(other(node)));
        let mut ends = TYPES_OF_SERVICE.map(|tos| {
            let plan = Plan::endless(1, Sizes::UpTo(16 << 10)).paced(Duration::from_millis(40));
            let plan = Plan { tos, ..plan }.on_ports_from(4000 + u16::from(tos));
            End::bind(&daemon.stack(), local, remote, plan)
        });
        let pingers = TYPES_OF_SERVICE.map(|tos| {
            let pinger = daemon.stack().bind((local, 0).into());
            pinger.rds().set_tos(tos).expect("setting the type of service");
            pinger
        });
        let ticks = Numbered::start(node, &daemon.stack(), local, remote);
        ends.iter_mut().for_each(End::start);
        Self { node, daemon, local, remote, ends, pingers, ticks }
    }

    /// The sessions' own addresses, on that transport.
    pub fn own_path(&self, transport: Transport) -> PathEnds {
        PathEnds { local: self.local, remote: self.remote, transport }
    }

    /// Waits until each of the sessions is as `holds` wants it, and gives them.
    #[track_caller]
    pub fn wait_until_all(&self, what: &str, holds: impl Fn(&Session) -> bool) -> Vec<Session> {
        let mut sessions = Vec::new();
        wait_until(what, || {
            self.ends.iter().for_each(|end| _ = end.totals());
            sessions = self.daemon.status().sessions;
            sessions.retain(|it| (it.local, it.remote) == (self.local, self.remote));
            sessions.iter().map(|it| it.tos).eq(TYPES_OF_SERVICE) && sessions.iter().all(&holds)
        });
        sessions
    }

    /// Waits until `path` carries traffic both ways, and prints the longest gap since the last call.
    #[track_caller]
    pub fn runs_on(&self, path: PathEnds, after: &str) -> Vec<Session> {
        let is_on_it = |it: &Session| it.state == SessionState::Up && it.path == Some(path);
        let what = format!("{path:?} to be used after: {after}");
        self.wait_until_all(&what, is_on_it);
        self.pingers.iter().for_each(|pinger| checks::ping_from(pinger, self.remote));
        self.ends.iter().for_each(End::wait_for_progress);
        self.ticks.print_longest_gap(after);
        let sessions = self.wait_until_all(&what, is_on_it);
        assert!(sessions.iter().all(|it| it.transport == path.transport), "{sessions:#?}");
        self.node.barrier(after);
        sessions
    }

    /// Waits until, at both ends, `active` is in use and `standby` could take over.
    #[track_caller]
    pub fn is_ready(&self, active: PathEnds, standby: PathEnds) {
        self.wait_until_all(&format!("{standby:?} to stand by"), |session| {
            state_of(session, active) == Some(PathState::Active)
                && state_of(session, standby) == Some(PathState::Standby)
        });
        self.ticks.forget_gaps();
        self.node.barrier("a path stands by");
    }

    pub fn finish(mut self) {
        self.ends.iter_mut().for_each(|end| println!("through path faults: {}", end.finish()));
        self.pingers.iter().for_each(Endpoint::assert_empty);
        for counter in ["restart_dropped", "peer_restarts", "peer_violations"] {
            assert_eq!(self.daemon.counter(counter), 0, "{counter}");
        }
        assert_eq!(self.ticks.finish(self.node), 0, "messages are missing");
    }
}

pub fn state_of(session: &Session, path: PathEnds) -> Option<PathState> {
    session.paths.iter().find(|it| it.path == path).map(|it| it.state)
}

/// The TCP ports on which anything in this guest listens.
pub fn open_tcp_ports() -> Vec<u16> {
    let tables = ["tcp", "tcp6"].map(|name| std::fs::read_to_string(format!("/proc/net/{name}")));
    let listening = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, _, "0A", ..] => u16::from_str_radix(local.rsplit_once(':')?.1, 16).ok(),
        _ => None,
    };
    let tables = tables.map(|table| table.expect("the table of TCP sockets")).concat();
    let ports: std::collections::BTreeSet<_> = tables.lines().filter_map(listening).collect();
    ports.into_iter().collect()
}

//! Gathers the daemon's status.

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use rds_proto::admin::{self, MAX_LISTED_MESSAGES, Queue, STATUS_FORMAT, SessionState, Status};
use rds_proto::counters::{Counters, Scope};
use rds_proto::{Host, Transport};

use super::Conductor;
use crate::pool::Purpose;

fn local_session(from: Host, to: Host, counters: &Counters) -> admin::Session {
    admin::Session {
        local: from.ip(),
        remote: to.ip(),
        tos: 0,
        transport: Transport::Local,
        state: SessionState::Up,
        peer: None,
        device: None,
        queued_messages: 0,
        queued_bytes: 0,
        unacknowledged_messages: 0,
        unacknowledged_bytes: 0,
        next_sequence: 0,
        expected_sequence: 0,
        congested_ports: 0,
        redials: 0,
        last_error: None,
        counters: counters.by_name(Scope::Session),
    }
}

impl Conductor {
    pub(super) fn messages(&self, queue: Queue) -> Vec<admin::Message> {
        let mut listed = Vec::new();
        if queue == Queue::Unread {
            for socket in self.shared.sockets.all() {
                listed.extend(socket.unread_messages(MAX_LISTED_MESSAGES - listed.len()));
            }
        } else {
            for session in self.shared.sessions.all() {
                listed.extend(session.messages(queue, MAX_LISTED_MESSAGES - listed.len()));
            }
        }
        listed
    }

    pub(super) fn status(&self) -> Status {
        let (shared, settings) = (&self.shared, self.shared.settings());
        let pool = |name: &str, purpose, limit_bytes| admin::Pool {
            name: name.to_owned(),
            used_bytes: shared.storage.pool.used_bytes(purpose),
            limit_bytes,
        };
        let memlock = getrlimit(Resource::RLIMIT_MEMLOCK).map(|(soft, _)| soft);
        let mut status = Status {
            format: STATUS_FORMAT,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            pid: std::process::id(),
            uptime_seconds: self.started.elapsed().as_secs(),
            workers: shared.workers.len(),
            has_store: self.manager.has_store(),
            memlock_limit_bytes: memlock.ok().filter(|&limit| limit != RLIM_INFINITY),
            allowed_peers: settings.allow_peers.iter().map(ToString::to_string).collect(),
            pools: vec![
                pool("send log", Purpose::Send, settings.limits.send_bytes),
                pool("overflow", Purpose::Overflow, settings.limits.overflow_bytes),
                admin::Pool {
                    name: "regions".to_owned(),
                    used_bytes: shared.remote.quota.used_bytes(),
                    limit_bytes: settings.limits.region_bytes,
                },
            ],
            ..Status::default()
        };
        self.network.report(&mut status);

        let totals = Counters::default();
        totals.absorb(&shared.counters);
        for session in shared.sessions.all() {
            totals.absorb(&session.counters);
            status.sessions.push(self.peers.describe(&session));
        }
        totals.absorb(shared.sessions.unlisted_pairs());
        for (from, to, counters) in shared.sessions.local_pairs() {
            totals.absorb(&counters);
            status.sessions.push(local_session(from, to, &counters));
        }
        for socket in shared.sockets.all() {
            totals.absorb(&socket.all_counters());
            if !socket.is_closed() {
                status.sockets.push(socket.status());
            }
        }
        status.sessions.sort_by_key(|session| (session.local, session.remote, session.tos));
        status.sockets.sort_by_key(|socket| (socket.address, socket.port));
        status.counters = totals.by_name(Scope::Daemon);
        status
    }
}

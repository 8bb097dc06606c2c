//! The engine's part of the daemon's status.

use std::time::Instant;

use rds_proto::admin::{self, MAX_LISTED_MESSAGES, Queue, SessionState, Status};
use rds_proto::counters::{Counters, Scope};
use rds_proto::{Host, Transport};
use rdsd_store::Pool;
use rdsd_store::layout::Purpose;

use super::Peers;
use crate::router::Router;

/// Adds to `status`. Its counters are `totals` with those of all parts added.
pub(super) fn report(
    router: &Router,
    peers: &Peers,
    pool: &Pool,
    (totals, now): (Counters, Instant),
    status: &mut Status,
) {
    let policy = router.network.policy();
    status.allowed_peers = policy.allow_peers.iter().map(ToString::to_string).collect();
    status.security_mode = policy.security.mode;
    status.key_ids = policy.security.keys.iter().map(|key| key.id().to_string()).collect();
    let pools = [
        ("send log", pool.used_bytes(Purpose::Send), policy.limits.send_bytes),
        ("overflow", pool.used_bytes(Purpose::Overflow), policy.limits.overflow_bytes),
        ("regions", router.quota.used_bytes(), policy.limits.region_bytes),
    ];
    status.pools.extend(pools.map(|(name, used_bytes, limit_bytes)| admin::Pool {
        name: name.to_owned(),
        used_bytes,
        limit_bytes,
    }));

    status.drained_addresses = peers.drained.iter().map(|host| host.ip()).collect();
    status.problems.extend(peers.problems(now));
    for counters in [&peers.counters, &router.sessions.counters, &router.local_pairs.unlisted] {
        totals.absorb(counters);
    }
    for session in router.sessions.all() {
        totals.absorb(&session.counters);
        status.sessions.push(peers.describe(&session, now));
    }
    for ((from, to), counters) in router.local_pairs.all() {
        totals.absorb(&counters);
        status.sessions.push(describe_local_pair(from, to, &counters));
    }
    for socket in router.sockets.all() {
        totals.absorb(&socket.all_counters());
        if !socket.receive.is_closed() {
            status.sockets.push(socket.status());
        }
    }
    status.sessions.sort_by_key(|session| (session.local, session.remote, session.tos));
    status.sockets.sort_by_key(|socket| (socket.address, socket.port));
    status.counters = totals.by_name(Scope::Daemon);
}

pub(super) fn messages(router: &Router, queue: Queue) -> Vec<admin::Message> {
    let mut listed = Vec::new();
    if queue == Queue::Unread {
        for socket in router.sockets.all() {
            listed.extend(socket.receive.messages(MAX_LISTED_MESSAGES - listed.len()));
        }
    } else {
        for session in router.sessions.all() {
            listed.extend(session.messages(queue, MAX_LISTED_MESSAGES - listed.len()));
        }
    }
    listed
}

fn describe_local_pair(from: Host, to: Host, counters: &Counters) -> admin::Session {
    admin::Session {
        local: from.ip(),
        remote: to.ip(),
        tos: 0,
        transport: Transport::Local,
        path: Some(admin::PathEnds {
            local: from.ip(),
            remote: to.ip(),
            transport: Transport::Local,
        }),
        on_fallback: false,
        paths: Vec::new(),
        state: SessionState::Up,
        security: admin::LinkSecurity::None,
        key_id: None,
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

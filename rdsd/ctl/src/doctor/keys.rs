//! Whether links are protected, and what to do about a fault of the keys.

use rds_proto::Transport;
use rds_proto::admin::{LinkSecurity, SecurityMode, SessionState, Status};

use super::{Findings, MOST_LISTED};
use crate::{status, words};

pub fn check(status: &Status, findings: &mut Findings) {
    if status.security_mode == SecurityMode::Off || status.key_ids.is_empty() {
        return;
    }
    let (mode, ids) = (status.security_mode, status.key_ids.join(" and "));
    findings.ok("keys", format!("security.mode is {mode}, with cluster key {ids}"));
    let clear = status.sessions.iter().filter(|it| {
        (it.state, it.security) == (SessionState::Up, LinkSecurity::None)
            && it.transport != Transport::Local
    });
    let clear: Vec<_> = clear.map(status::remote).collect();
    if mode == SecurityMode::Prefer {
        let listed = clear[..clear.len().min(MOST_LISTED)].join(", ");
        let which = if clear.is_empty() { String::new() } else { format!(": {listed}") };
        let count = words::counted(clear.len() as u64, "session");
        findings.warn(
            "keys",
            format!("a peer without a key is still admitted; {count} in the clear{which}"),
            "once every peer is an rdsd with the key, set security.mode to require",
        );
    }
}

/// The cure, if the daemon's `problem` is about keys.
pub fn fix_for(problem: &str) -> Option<&'static str> {
    if problem.starts_with("the key file") || problem.contains("this daemon has no cluster key") {
        Some("mend the file that security.key_file names, check it with `rdsd --check`, and reload")
    } else if ["TLS failed", "proves no key", "security.nat"].iter().any(|it| problem.contains(it))
    {
        Some("look for a proxy, a NAT rule or an intruder between the two hosts")
    } else if problem.contains("cluster key") {
        Some(
            "give both hosts the same key file and reload; `rdsctl doctor` on each shows its keys' \
             names. To admit a kernel, or a host that has no key yet, set security.mode to prefer",
        )
    } else {
        None
    }
}

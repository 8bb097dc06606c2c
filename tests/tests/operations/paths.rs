//! What rdsctl, doctor and the metrics say of two TCP rails.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use rds_proto::admin::PathState::{self, Active, Down, Standby};
use rds_tests::{Daemon, Member, Network, wait_until};
use serde_json::{Value, json};

use crate::doctor::{doctor, expect};
use crate::metrics::assert_promtool_accepts;
use crate::support::{NOBODY, assert_fails, assert_row, outcome, public_copy, rdsctl};

const TWO_RAILS: &str = "paths = ['198.18.0.0/24', '198.18.1.0/24']\ntimeouts.failback = 0";
const SESSION: &str = "198.18.0.1 -> 198.18.0.2";

/// Two hosts with these configurations, and a cable between their `eth1`, which has 198.18.1.N.
fn rails(configurations: [&str; 2]) -> (Network, [Member; 2]) {
    let (network, [a, b]) = Network::with_hosts();
    a.sh(&format!("ip link add eth1 type veth peer name eth1 netns {}", b.path()));
    let members = [(a, 1), (b, 2)].map(|(host, number)| {
        host.sh(&format!("ip addr add 198.18.1.{number}/24 dev eth1; ip link set eth1 up"));
        Member::start(host, Daemon::builder().tcp("eth1").config(configurations[number - 1]))
    });
    (network, members)
}

/// Waits until the paths of the session with `other` are in those states, rail by rail.
#[track_caller]
fn wait_for_states(one: &Member, other: &Member, states: [PathState; 2]) {
    wait_until(&format!("the paths to be {states:?}"), || {
        let mut paths = one.daemon.session(other.ip()).unwrap().paths;
        paths.sort_by_key(|it| it.path);
        paths.iter().map(|it| it.state).eq(states)
    });
}

#[test]
fn every_view_shows_a_healthy_standby_and_then_one_that_is_down() {
    let (_network, [a, b]) = rails([TWO_RAILS; 2]);
    assert_fails(a.daemon.rdsctl().args(["paths", "198.18.0.2"]), 1, "no session with 198.18.0.2");
    assert_row(&rdsctl(&a.daemon, "paths"), "No session has paths yet");
    a.ping(&b);
    wait_for_states(&a, &b, [Active, Standby]);
    wait_until("a round trip", || {
        a.daemon.session(b.ip()).unwrap().paths[1].round_trip_micros.is_some()
    });

    let text = rdsctl(&a.daemon, "paths 198.18.1.2");
    assert_row(&text, &format!("{SESSION} 198.18.0.1 198.18.0.2 tcp active"));
    assert_row(&text, &format!("{SESSION} 198.18.1.1 198.18.1.2 tcp standby"));
    let after_state = text.split(" standby ").nth(1).unwrap().trim_start();
    assert!(after_state.starts_with(char::is_numeric), "no round trip in:\n{text}");
    assert_row(&rdsctl(&a.daemon, "status"), "198.18.0.1 198.18.0.2 tcp up");
    assert_row(&rdsctl(&a.daemon, "doctor"), "ok paths none is down, and a standby is ready for 1");

    let parse = |arguments| rdsctl(&a.daemon, arguments).parse::<Value>().unwrap();
    let sessions = parse("paths --json");
    let own = json!({"local": "198.18.0.1", "remote": "198.18.0.2", "transport": "tcp"});
    assert_eq!(
        (&sessions[0]["path"], &sessions[0]["paths"][1]["state"]),
        (&own, &json!("standby"))
    );
    assert_eq!(parse("paths --json 198.18.0.3"), json!([]));

    let start = r#"local="198.18.1.1",transport="tcp""#;
    let metrics = rdsctl(&a.daemon, "metrics");
    assert_promtool_accepts(&metrics);
    assert_row(&metrics, &format!(r#"rdsd_paths{{{start},state="standby"}} 1"#));
    assert_row(&metrics, &format!(r#"rdsd_paths{{{start},state="down"}} 0"#));
    assert_row(&metrics, &format!("rdsd_path_round_trip_seconds{{{start}}} 0."));

    b.host.sh("ip link set eth1 down");
    let finding = "warn paths the standby path by tcp from 198.18.1.1 to 198.18.1.2 is down";
    expect(doctor(&a.daemon, ""), finding, "16386");
    let text = rdsctl(&a.daemon, "paths");
    assert_row(&text, "198.18.1.1 198.18.1.2 tcp down -");
    assert!(text.ends_with(" s ago)\n"), "no failure in:\n{text}");
    assert_row(&rdsctl(&a.daemon, "metrics"), &format!(r#"rdsd_paths{{{start},state="down"}} 1"#));
}

#[test]
fn doctor_finds_a_closed_port_at_first_contact() {
    let (_network, [a, b]) = rails([&*format!("{TWO_RAILS}\ntimeouts.connect = '500ms'"); 2]);
    let text = b.host.while_dropping("iifname eth1 tcp dport 16386", || {
        let ask = || rdsctl(&a.daemon, "doctor 198.18.0.2 -W 60");
        a.host.while_dropping("iifname eth1 tcp dport 16386", ask)
    });
    assert_row(&text, "the standby path by tcp from 198.18.1.1 to 198.18.1.2 is down");
}

#[test]
fn commands_reach_a_peer_although_the_route_to_it_is_gone() {
    let (_network, [a, b]) = rails([TWO_RAILS; 2]);
    a.ping(&b);
    wait_for_states(&a, &b, [Active, Standby]);
    a.host.sh("ip link set eth0 down");
    wait_for_states(&a, &b, [Down, Active]);
    let text = rdsctl(&a.daemon, "doctor 198.18.0.2 -W 60");
    assert_row(&text, "ok peer 198.18.0.2 answers 198.18.0.1 in");
    assert_row(&text, "by tcp over 198.18.1.1 -> 198.18.1.2;");
}

#[test]
fn a_drain_moves_the_session_shows_everywhere_and_is_undone() {
    let (_network, [a, b]) = rails([TWO_RAILS; 2]);
    a.ping(&b);
    wait_for_states(&a, &b, [Active, Standby]);

    assert_row(
        &rdsctl(&a.daemon, "paths drain 198.18.0.1 -W 60"),
        "Drained 198.18.0.1: no session",
    );
    let text = rdsctl(&a.daemon, "status");
    assert_row(&text, "198.18.0.1 198.18.0.2 tcp over 198.18.1.1 -> 198.18.1.2 up");
    assert_row(&text, "DRAINED: 198.18.0.1");
    assert_row(&rdsctl(&a.daemon, "metrics"), r#"rdsd_address_drained{local="198.18.0.1"} 1"#);
    expect(doctor(&a.daemon, ""), "warn paths drained", "rdsctl paths undrain 198.18.0.1");
    wait_until("the peer to show it", || rdsctl(&b.daemon, "paths").contains("standby, drained"));

    let (_, text) = outcome(a.daemon.rdsctl().args(["paths", "drain", "eth1", "-W", "60"]));
    assert_row(&text, "other drained paths now carry 1 session");
    rdsctl(&a.daemon, "paths undrain eth1");
    assert_row(&rdsctl(&a.daemon, "paths undrain eth0"), "Sessions may use 198.18.0.1");
    wait_for_states(&a, &b, [Active, Standby]);
    assert!(!rdsctl(&a.daemon, "status").contains("DRAINED"));
}

#[test]
fn a_drain_names_the_session_that_cannot_leave_and_takes_effect_when_it_can() {
    let (_network, [a, b]) = rails([TWO_RAILS; 2]);
    a.ping(&b);
    wait_for_states(&a, &b, [Active, Standby]);
    b.host.sh("ip link set eth1 down");
    wait_for_states(&a, &b, [Active, Down]);

    let stuck = format!("{SESSION} has no other working path");
    assert_fails(a.daemon.rdsctl().args(["paths", "drain", "eth0", "-W", "100ms"]), 1, &stuck);
    a.ping(&b);
    b.host.sh("ip link set eth1 up");
    wait_for_states(&a, &b, [Standby, Active]);
}

#[test]
fn a_drain_is_refused_for_a_wrong_target_one_peer_or_another_user() {
    let (_network, [a, _b]) = rails([TWO_RAILS; 2]);
    for target in ["eht0", "198.18.0.2"] {
        assert_fails(a.daemon.rdsctl().args(["paths", "drain", target]), 1, target);
    }
    assert_fails(a.daemon.rdsctl().args(["paths", "198.18.0.2", "drain", "eth0"]), 2, "all peers");

    let (_directory, program) = public_copy("rdsctl");
    fs::set_permissions(a.daemon.socket_path(), Permissions::from_mode(0o666)).unwrap();
    let mut command = a.daemon.client("setpriv");
    command.arg(format!("--reuid={NOBODY}")).arg(program).args(["paths", "drain", "eth0"]);
    assert_fails(&mut command, 1, "only root");
    assert!(a.daemon.status().drained_addresses.is_empty());
}

#[test]
fn each_end_is_told_when_only_one_has_paths() {
    let (_network, [a, b]) = rails([TWO_RAILS, "version = 1"]);
    expect(doctor(&a.daemon, "198.18.0.2"), "only one path to 198.18.0.2", "on both ends");
    assert_row(&rdsctl(&b.daemon, "paths"), "set `paths` or `tcp_fallback` on both ends");
    // The fallback alone promises a TCP address no second path.
    b.daemon.reload("tcp_fallback = true");
    wait_until("its one path", || rdsctl(&b.daemon, "paths").contains("active"));
    assert!(!rdsctl(&b.daemon, "doctor").contains(" paths "));
}

#[test]
fn doctor_finds_mistakes_in_paths_and_a_rival_on_their_port() {
    let (_network, [host]) = Network::with_hosts();
    let daemon = Daemon::builder().on(&host).config("version = 1").start();
    let cases = [
        ("eht0", "there is no interface \"eht0\"", "correct `paths`"),
        ("198.18.0.50", "path address 198.18.0.50 is not", "correct `paths`"),
        ("198.18.0.1", "path address 198.18.0.1 has no transport", "add it to `tcp`"),
    ];
    for (item, finding, fix) in cases {
        daemon.reload(&format!("paths = '{item}'"));
        expect(doctor(&daemon, ""), &format!("warn addresses {finding}"), fix);
    }
    let _rival = host.enter(|| TcpListener::bind((host.ipv4(), 16386)).unwrap());
    daemon.reload("paths = '198.18.0.1'\ntcp = '198.18.0.1'");
    expect(doctor(&daemon, ""), "FAIL listener", "sport = 16386");
}

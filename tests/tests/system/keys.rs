//! Links between members: turning keys on, rotating them, and all that a link must still do.

use std::os::unix::fs::{MetadataExt, chown};
use std::time::Duration;

use base64::Engine;
use rds_proto::admin::LinkSecurity::{self, Encrypted};
use rds_tests::keys::{KeyFile, wait_for_security};
use rds_tests::rails::{BOTH_RAILS, BRISK, Fault, PATIENT, Pair};
use rds_tests::traffic::Plan;
use rds_tests::{Cluster, Daemon, Load, Member, Network, checks, remote, run};

use crate::support::{NOBODY, stored_state};

#[test]
fn a_running_cluster_turns_keys_on_and_rotates_them_and_loses_nothing() {
    let cluster = Cluster::<2>::start(Daemon::builder().workers(2).supervised().config(BRISK));
    let ([a, b], key) = (&cluster.members, KeyFile::generate());
    let (load, copies) = (Load::start(a, b, Duration::ZERO), [(); 2].map(|()| KeyFile::absent()));
    let step = |mode: &str| {
        for (member, copy) in [a, b].into_iter().zip(&copies) {
            load.wait_for_progress();
            copy.write(&key.text(), 0o600);
            member.daemon.reload(&(copy.setting(mode) + BRISK));
        }
        load.wait_for_progress();
        wait_for_security(&a.daemon, b.ip(), Encrypted);
        let session = a.daemon.session(b.ip()).unwrap();
        (session.key_id.unwrap(), session.counters["links_established"])
    };
    wait_for_security(&a.daemon, b.ip(), LinkSecurity::None);
    let first = step("prefer");
    assert_eq!(step("require"), first, "a stricter mode has disturbed the link");
    key.keygen(&["--add"]);
    assert_eq!(step("auto"), first, "a new key has disturbed the link");
    key.keygen(&["--retire"]);
    assert_ne!(step("auto").0, first.0, "the retired key is still in use");

    for member in [a, b] {
        assert_eq!(member.daemon.status().problems, [""; 0]);
        assert_eq!(member.daemon.counter("peer_violations"), 0);
        member.daemon.crash();
        load.wait_for_progress();
    }
    load.finish();
    let json: serde_json::Value =
        serde_json::from_str(&run(a.daemon.rdsctl().args(["status", "--json"]))).unwrap();
    assert_eq!(json["sessions"][0]["security"], "encrypted");
}

#[test]
fn an_encrypted_session_has_congestion_remote_memory_and_failover() {
    let key = KeyFile::generate();
    let pair = Pair::settled(&(key.setting("require") + PATIENT));
    let [a, b] = &pair.members;
    checks::congestion((&a.daemon.stack(), a.ip()), (&b.daemon.stack(), b.ip()));
    remote::between(a.bind(4300).rds(), b.bind(4300).rds(), |owner| {
        owner.cycles();
        owner.refusals(|| a.bind(4301));
    });
    let load = pair.load();
    pair.rails.while_faulty(Fault::CarrierLost, a, 0, || {
        pair.wait_until_on(1);
        load.wait_for_progress();
        wait_for_security(&b.daemon, a.ip(), Encrypted);
    });
    pair.wait_until_settled_on(0);
    load.finish();
}

#[test]
fn prefer_keeps_the_paths_to_a_daemon_without_keys() {
    let (key, plain) = (KeyFile::generate(), format!("{BOTH_RAILS}\n{BRISK}"));
    let builders = [key.setting("prefer") + &plain, plain].map(|it| Daemon::builder().config(&it));
    let pair = Pair::start_each(builders);
    pair.members[1].ping(&pair.members[0]);
    pair.wait_until_settled_on(0);
    pair.members[0].exchange(&pair.members[1], Plan::mixed(1, 20)).finish();
    assert_eq!(pair.counters("peer_violations"), [0, 0]);
}

#[test]
fn a_member_behind_nat_is_proved_unless_nat_is_refused() {
    let (_network, [gateway, outer]) = Network::with_hosts();
    let key = KeyFile::generate();
    let builder = Daemon::builder().config(&key.setting("auto"));
    let (inside, private) = gateway.add_masqueraded_host();
    let (inner, outer) =
        (builder.clone().on(&inside).tcp(private).start(), Member::start(outer, builder));
    checks::ping(&inner.stack(), private, outer.ip());
    checks::ping(&outer.daemon.stack(), outer.ip(), gateway.ipv4());
    wait_for_security(&outer.daemon, gateway.ipv4(), Encrypted);

    // It cannot be told from a stranger who passes on another member's link.
    outer.daemon.reload(&(key.setting("auto") + "security.nat = 'refuse'"));
    rds_tests::keys::wait_for_problem(&outer.daemon, &format!("between {private} and"));
    assert_ne!(outer.daemon.session(gateway.ipv4()).map(|it| it.security), Some(Encrypted));
}

#[test]
fn a_key_is_in_no_status_log_core_dump_or_stored_state() {
    let (_network, [low, high]) = Network::with_hosts();
    let key = KeyFile::generate();
    chown(key.path(), Some(NOBODY), None).unwrap();
    let program = key.path().with_file_name("rdsd");
    run(std::process::Command::new("install").arg(rds_tests::built("rdsd")).arg(&program));
    let builder = Daemon::builder().program(program).supervised().env("RUST_LOG", "trace");
    let builder = builder.through(&["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]);
    let [a, b] = [low, high].map(|host| Member::start(host, builder.clone().config(BRISK)));
    let can_dump = || {
        let filter = format!("/proc/{}/coredump_filter", a.daemon.status().pid);
        // The files of a process that may not be dumped are root's.
        let is_dumpable = std::fs::metadata(&filter).unwrap().uid() == NOBODY;
        (is_dumpable, std::fs::read_to_string(filter).unwrap() != "00000000\n")
    };
    assert_eq!(can_dump(), (true, true));
    [&a, &b].iter().for_each(|member| member.daemon.reload(&key.setting("auto")));
    assert_eq!(can_dump(), (false, false));
    a.daemon.crash();
    a.exchange(&b, Plan::mixed(1, 10)).finish();
    assert_eq!(can_dump(), (false, false));

    let text = key.text().split_whitespace().last().unwrap().to_owned();
    let seed = base64::engine::general_purpose::STANDARD.decode(&text).unwrap();
    let hex: String = seed.iter().map(|byte| format!("{byte:02x}")).collect();
    let said = ["status --json", "events", "doctor", "metrics"]
        .map(|words| a.daemon.rdsctl().args(words.split(' ')).output().unwrap().stdout);
    for bytes in said.into_iter().chain([a.daemon.log().into(), stored_state(&a.daemon)]) {
        for secret in [text.as_bytes(), &seed, hex.as_bytes()] {
            assert!(!bytes.is_empty() && bytes.windows(12).all(|it| it != &secret[..12]));
        }
    }
}

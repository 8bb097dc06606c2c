//! `rdsctl keygen`, and what the operator is told of a key that will not do.

use std::os::unix::fs::{MetadataExt, chown};
use std::process::Command;

use rds_proto::admin::{LinkSecurity, SecurityMode};
use rds_tests::keys::{KeyFile, wait_for_problem, wait_for_security};
use rds_tests::{Cluster, Daemon, Member, Network, built};

use crate::support::{NOBODY, assert_fails, outcome, reload};

#[test]
fn keygen_writes_for_the_owner_alone_and_loses_no_key_unasked() {
    let key = KeyFile::absent();
    let keygen = |flags: &[&str]| {
        let mut command = Command::new("sh");
        command.args(["-c", "umask 0; exec \"$@\"", "sh"]).arg(built("rdsctl"));
        command.arg("keygen").args(flags).arg(key.path());
        command
    };
    assert_fails(&mut keygen(&["--add"]), 1, "is missing");
    assert_eq!(outcome(&mut keygen(&[])).0, 0);
    let first = key.text();
    assert_fails(&mut keygen(&[]), 1, "exists, and is left as it is");
    assert_fails(&mut keygen(&["--retire"]), 1, "only one key");
    chown(key.path(), Some(NOBODY), None).unwrap();
    assert_eq!(outcome(&mut keygen(&["--add"])).0, 0);
    let second = key.text().strip_prefix(&first).expect("the first key stays").to_owned();
    assert_eq!(outcome(&mut keygen(&["--retire"])).0, 0);
    let file = key.path().metadata().unwrap();
    assert_eq!((key.text(), file.mode() & 0o777, file.uid()), (second, 0o600, NOBODY));
}

#[test]
fn each_fault_of_a_key_is_named_in_the_log_and_by_doctor_on_both_ends() {
    let key = KeyFile::generate();
    let (wrong, missing, malformed, exposed) =
        (KeyFile::generate(), KeyFile::absent(), KeyFile::holding("hunter2"), KeyFile::absent());
    exposed.write(&key.text(), 0o644);
    let cases = [
        (wrong.setting("auto"), "wrong cluster key", "wrong cluster key"),
        (missing.setting("auto"), "cluster.key is missing", "its key file is missing"),
        (malformed.setting("auto"), "is malformed: line 1", "its key file is malformed"),
        (exposed.setting("auto"), "is world-readable", "its key file is readable or writable"),
        (key.setting("off"), "the peer requires a cluster key", "the peer offers no cluster key"),
    ];
    // Only the lower address dials, so the fault is tried at each.
    let (network, []) = Network::with_hosts();
    let good = Member::start(network.add_host(50), Daemon::builder().config(&key.setting("auto")));
    for (index, (configuration, at_bad, at_good)) in (0..).zip(cases) {
        for number in [10 + index, 90 + index] {
            let bad =
                Member::start(network.add_host(number), Daemon::builder().config(&configuration));
            let socket = bad.bind(0);
            socket.send_to(&[], (good.ip(), 0).into()).unwrap();
            wait_for_problem(&bad.daemon, &format!("no link with {}", good.ip()));
            wait_for_problem(&good.daemon, &format!("no link with {}", bad.ip()));
            for (member, words) in [(&bad, at_bad), (&good, at_good)] {
                assert_fails(member.daemon.rdsctl().arg("doctor"), 1, words);
                assert!(member.daemon.log().contains(words), "{words}");
            }
            let peer = good.ip().to_string();
            assert_fails(
                bad.daemon.rdsctl().args(["doctor", "-W", "50ms", &peer]),
                1,
                "does not answer",
            );
            assert!(!bad.daemon.log().contains("hunter2"));
        }
    }
    assert!(good.daemon.status().sessions.is_empty());
}

#[test]
fn a_bad_reload_keeps_the_old_keys() {
    let (key, copy) = (KeyFile::generate(), KeyFile::absent());
    let cluster = Cluster::<2>::start(Daemon::builder().config(&key.setting("auto")));
    let [a, b] = &cluster.members;
    let check = || {
        let mut command = Command::new(built("rdsd"));
        command.arg("--check").arg("--config").arg(a.daemon.config_path());
        command
    };
    for (file, words) in [
        (None, "is missing"),
        (Some(("", 0o600)), "holds no key"),
        (Some((&*key.text(), 0o604)), "world-readable"),
    ] {
        file.inspect(|(text, mode)| copy.write(text, *mode));
        let logged = reload(&a.daemon, &copy.setting("prefer"));
        assert!(logged.contains(words) && logged.contains("stay as they are"), "{logged}");
        assert_fails(&mut check(), 78, words);
        assert_fails(a.daemon.rdsctl().arg("doctor"), 1, words);
        assert_eq!(a.daemon.status().security_mode, SecurityMode::Require);
        a.daemon.reset(b.ip());
        a.ping(b);
    }
    assert!(reload(&a.daemon, "security.mode = 'require'").contains("the cluster key is missing"));
    reload(&a.daemon, &key.setting("auto"));
    assert_eq!(a.daemon.status().problems, [""; 0]);
    key.write(&key.text(), 0o644);
    wait_for_problem(&a.daemon, "The running keys stay until rdsd restarts");
}

#[test]
fn a_credential_and_a_path_beside_the_configuration_are_found() {
    let (_network, [low, high]) = Network::with_hosts();
    let key = KeyFile::generate();
    // As systemd shows a credential that it grants by an ACL.
    key.write(&key.text(), 0o440);
    let credentials = key.path().parent().unwrap().to_owned();
    let a = Member::start(low, Daemon::builder().env("CREDENTIALS_DIRECTORY", credentials));
    let b = Member::start(high, Daemon::builder().config("version = 1"));
    std::fs::copy(KeyFile::holding(&key.text()).path(), b.daemon.directory().join("k")).unwrap();
    b.daemon.reload("[security]\nkey_file = 'k'");
    b.ping(&a);
    wait_for_security(&a.daemon, b.ip(), LinkSecurity::Encrypted);
}

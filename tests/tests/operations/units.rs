//! systemd's files: valid on 239, which RHEL 8 has, and with the whole sandbox on newer ones.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rds_tests::{released, run};
use tempfile::TempDir;

use crate::packages::make;
use crate::support::outcome;

/// Look a new one up in `src/core/load-fragment-gperf.gperf.m4` of systemd's tag v239.
const KEYS_OF_239: &str = "After CapabilityBoundingSet ConditionCapability Description DeviceAllow \
    DevicePolicy Documentation Environment ExecReload ExecStart FileDescriptorStoreMax Group \
    InaccessiblePaths LimitMEMLOCK LimitNOFILE LockPersonality MemoryDenyWriteExecute \
    NoNewPrivileges PrivateTmp ProtectControlGroups ProtectHome ProtectKernelModules \
    ProtectKernelTunables ProtectSystem Restart RestartPreventExitStatus RestartSec \
    RestrictAddressFamilies RestrictNamespaces RestrictRealtime RuntimeDirectory \
    RuntimeDirectoryPreserve StartLimitIntervalSec SystemCallArchitectures SystemCallErrorNumber \
    SystemCallFilter Type UMask User WantedBy Wants WatchdogSec";

/// For the keys that have gained values since.
fn values_of_239(key: &str) -> Option<&'static [&'static str]> {
    Some(match key {
        "Type" => &["notify", "oneshot"],
        "SystemCallFilter" => &["@system-service", "~@privileged"],
        "SystemCallErrorNumber" => &["EPERM"],
        "PrivateTmp" | "ProtectControlGroups" => &["yes"],
        "After" | "Wants" | "WantedBy" => {
            &["network.target", "multi-user.target", "rdsd-modules.service"]
        }
        _ => return None,
    })
}

/// What `make install` gives a host with this systemd.
struct Installed(TempDir);

impl Installed {
    fn on_systemd(version: u32) -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        let systemctl = "printf '#!/bin/sh\\necho systemd %s\\n' $1 >systemctl; chmod +x systemctl";
        run(Command::new("sh")
            .args(["-ec", systemctl, "-", &version.to_string()])
            .current_dir(&host.0));
        let path = format!("{}:{}", host.0.path().display(), std::env::var("PATH").unwrap());
        let destination = format!("DESTDIR={}", host.0.path().display());
        run(make("install").args(["PREFIX=/usr", &destination]).env("PATH", path));
        host
    }

    fn units(&self) -> PathBuf {
        self.0.path().join("usr/lib/systemd/system")
    }
}

/// The `Key=value` lines of a file, or of all the files under a directory.
fn settings(path: &Path) -> BTreeSet<String> {
    let lines = run(Command::new("grep").args(["-rh", "^[^#[]"]).arg(path));
    lines.lines().map(String::from).collect()
}

#[test]
fn systemd_239_is_given_only_what_it_knows() {
    let host = Installed::on_systemd(239);
    for setting in settings(&host.units()) {
        let (key, values) = setting.split_once('=').unwrap();
        assert!(KEYS_OF_239.split_whitespace().any(|known| known == key), "{setting}");
        if let Some(known) = values_of_239(key) {
            assert!(values.split(' ').all(|value| known.contains(&value)), "{setting}");
        }
    }
    let users = fs::read_to_string(host.0.path().join("usr/lib/sysusers.d/rdsd.conf")).unwrap();
    let user = users.lines().find(|line| line.starts_with("u ")).unwrap();
    assert!(!user.contains(':'), "239 takes a user's group only by number: {user}");
}

#[test]
fn a_newer_systemd_is_given_all_of_the_releases_sandbox() {
    let host = Installed::on_systemd(242);
    let released = settings(&released::path("source/packaging/rdsd.service"));
    let installed = settings(&host.units());
    let not_sandbox = ["After=", "Wants=", "Exec", "RuntimeDirectoryPreserve="];
    let lost = Vec::from_iter(
        released.difference(&installed).filter(|it| !not_sandbox.iter().any(|n| it.starts_with(n))),
    );
    assert!(lost.is_empty(), "{lost:?}");

    let mut verify = Command::new("systemd-analyze");
    verify.args(["verify", "--man=no", "--recursive-errors=no", "--root"]).arg(host.0.path());
    run(Command::new("install").args(["-D", "/bin/sh"]).arg(host.0.path().join("bin/sh")));
    assert_eq!(outcome(verify.args(["rdsd.service", "rdsd-modules.service"])), (0, String::new()));
}

//! Key files, made by `rdsctl keygen`.

use std::fs::{self, Permissions};
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use rds_proto::admin::{LinkSecurity, SessionState};
use tempfile::TempDir;

use crate::{Daemon, built, run, wait_until};

/// A key file in a directory of its own, which any user may enter.
#[derive(Debug)]
pub struct KeyFile(TempDir);

impl KeyFile {
    /// One that does not exist yet.
    pub fn absent() -> Self {
        let directory = tempfile::tempdir_in("/dev/shm").expect("a directory");
        fs::set_permissions(&directory, Permissions::from_mode(0o755)).expect("chmod");
        Self(directory)
    }

    /// One with a new key.
    pub fn generate() -> Self {
        let file = Self::absent();
        file.keygen(&[]);
        file
    }

    /// One that holds `text`.
    pub fn holding(text: &str) -> Self {
        let file = Self::absent();
        file.write(text, 0o600);
        file
    }

    /// Where it is.
    pub fn path(&self) -> PathBuf {
        self.0.path().join("cluster.key")
    }

    /// Runs `rdsctl keygen` on it.
    #[track_caller]
    pub fn keygen(&self, flags: &[&str]) {
        run(Command::new(built("rdsctl")).arg("keygen").args(flags).arg(self.path()));
    }

    /// What it holds.
    pub fn text(&self) -> String {
        fs::read_to_string(self.path()).expect("a key file")
    }

    /// Replaces that, and its permissions.
    pub fn write(&self, text: &str, mode: u32) {
        fs::write(self.path(), text).expect("a file");
        fs::set_permissions(self.path(), Permissions::from_mode(mode)).expect("chmod");
    }

    /// The lines of a configuration that uses it in this `mode`.
    pub fn setting(&self, mode: &str) -> String {
        format!("security.key_file = {:?}\nsecurity.mode = '{mode}'\n", self.path())
    }
}

/// Waits until the daemon's link to `remote` is up, and is protected so.
#[track_caller]
pub fn wait_for_security(daemon: &Daemon, remote: IpAddr, security: LinkSecurity) {
    wait_until(&format!("a link whose security is {security}"), || {
        daemon
            .session(remote)
            .is_some_and(|it| (it.state, it.security) == (SessionState::Up, security))
    });
}

/// Waits until the daemon's status has a problem with these `words`.
#[track_caller]
pub fn wait_for_problem(daemon: &Daemon, words: &str) {
    wait_until(&format!("the problem {words:?}"), || {
        daemon.status().problems.iter().any(|problem| problem.contains(words))
    });
}

//! Reads the cluster keys that the settings name, and keeps them out of core dumps.

use std::sync::Once;

use rds_proto::admin::SecurityMode;
use rdsd_base::Security;
use rdsd_keys::file::{self, KeyFileError};
use rdsd_keys::{ClusterKey, Seed};

use crate::settings::SecuritySettings;
use crate::shares;

/// A core dump would hold the keys, and the messages that they protect.
fn forbid_core_dumps() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // A debugger that dumps the process heeds only this. It comes first, since the file is
        // root's afterwards.
        let _ = std::fs::write("/proc/self/coredump_filter", "0");
        nix::sys::prctl::set_dumpable(false).expect("Linux always allows this");
    });
}

impl SecuritySettings {
    /// What the key file holds, oldest first. That is nothing if no file is in use.
    fn read_seeds(&self) -> Result<Vec<Seed>, KeyFileError> {
        let in_use = self.key_file.as_deref().filter(|_| self.mode() != SecurityMode::Off);
        let Some(path) = in_use else { return Ok(Vec::new()) };
        forbid_core_dumps();
        file::read(path)
    }

    /// Says why the key file could not be used just now.
    pub fn check(&self) -> Result<(), KeyFileError> {
        self.read_seeds().map(drop)
    }

    /// The engine's part. If the file cannot be used, it has no keys, and so admits no member.
    pub(crate) fn load(&self) -> (Security, Option<KeyFileError>) {
        let (keys, error) = match self.read_seeds() {
            Ok(seeds) => (seeds.iter().rev().map(|it| ClusterKey::new(it) as _).collect(), None),
            Err(error) => (Vec::new(), Some(error)),
        };
        let security = Security {
            mode: self.mode(),
            keys,
            trouble: error.as_ref().map(KeyFileError::trouble),
            rdma_authenticates_only: self.rdma_authenticates_only,
            refuses_nat: self.refuses_nat,
            max_unproved_streams: shares::unproved_streams(),
        };
        (security, error)
    }
}

/// The keys in force.
pub(crate) struct Keys {
    pub security: Security,
    /// What was wrong at the last start or reload.
    problem: Option<String>,
}

impl Keys {
    /// A daemon without its keys still serves this host's sockets, and tells each peer what is wrong.
    pub fn start(settings: &SecuritySettings) -> Self {
        let (security, error) = settings.load();
        let problem =
            error.map(|error| format!("{error}. Until a reload, there is no cluster key"));
        problem.iter().for_each(|problem| tracing::error!("{problem}"));
        Self { security, problem }
    }

    /// Reads the keys again, and says whether they and the `wanted` settings are in force now.
    pub fn reload(&mut self, wanted: &SecuritySettings) -> bool {
        let (security, error) = wanted.load();
        self.problem = error.map(|error| {
            format!("{error}. The running keys and [security] settings stay as they are")
        });
        match &self.problem {
            Some(problem) => tracing::error!("{problem}"),
            None if security.keys == self.security.keys => self.security = security,
            None => {
                let ids: Vec<_> = security.keys.iter().map(|key| key.id().to_string()).collect();
                tracing::info!("the cluster keys are now [{}]", ids.join(", "));
                self.security = security;
            }
        }
        self.problem.is_none()
    }

    /// What is wrong with the keys, or would be after a restart with the `running` settings.
    pub fn problem(&self, running: &SecuritySettings) -> Option<String> {
        let for_next = |error| format!("{error}. The running keys stay until rdsd restarts");
        self.problem.clone().or_else(|| running.check().err().map(for_next))
    }
}

//! The strict device of `tests/strict`, which makes Soft-RoCE as demanding as real HCAs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::{built, wait_until};

/// The provider that this guest's daemons find, once its scenario runs.
pub(crate) static GUESTS_PROVIDER: OnceLock<&str> = OnceLock::new();
/// Whether a queue pair of one of them has been connected through it.
pub(crate) static HAS_CONNECTED: AtomicBool = AtomicBool::new(false);

/// The strict device of one daemon.
#[derive(Clone, Copy, Debug)]
pub struct StrictDevice<'a>(pub(crate) &'a Path);

impl StrictDevice<'_> {
    pub(crate) fn preload(self, command: &mut Command, provider: &str) {
        command.env("LD_PRELOAD", built("libstrict.so"));
        command.env("STRICT_PROFILE", provider).env("STRICT_DIR", self.0);
    }

    fn lines(self, file: &str) -> Vec<String> {
        fs::read_to_string(self.0.join(file)).unwrap_or_default().lines().map(Into::into).collect()
    }

    /// How each queue pair so far was connected.
    pub fn paths(self) -> Vec<String> {
        self.lines("paths")
    }

    /// The rules that have been broken so far. Any that is not pardoned fails the test.
    pub fn broken_rules(self) -> Vec<String> {
        self.lines("broken")
    }

    /// Forgets those. The daemon must have ended, or a rule that it is just reporting could be lost.
    pub(crate) fn pardon(self) {
        let _ = fs::remove_file(self.0.join("broken"));
    }

    /// Injects the fault of that name, until the result is dropped.
    pub fn inject(self, fault: &str) -> Injection {
        let path = self.0.join(fault);
        fs::write(&path, "").expect("a file");
        Injection(path)
    }
}

/// A fault of the strict device.
#[derive(Debug)]
#[must_use = "dropping it ends the fault"]
pub struct Injection(PathBuf);

impl Injection {
    /// Waits until it has hit so many calls. One that hits only once then ends.
    #[track_caller]
    pub fn wait_for_hits(&self, calls: u64) {
        let has_hit = || fs::metadata(&self.0).ok().is_none_or(|file| file.len() >= calls);
        wait_until(&format!("{} to hit", self.0.display()), has_hit);
    }
}

impl Drop for Injection {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Fails if the daemon that has just ended broke a rule.
pub(crate) fn judge(device: StrictDevice<'_>) {
    HAS_CONNECTED.fetch_or(!device.paths().is_empty(), Relaxed);
    let rules = device.broken_rules();
    rules.iter().for_each(|rule| println!("--- the strict device says: {rule}"));
    assert!(rules.is_empty() || std::thread::panicking(), "rdsd broke a rule of real HCAs");
}

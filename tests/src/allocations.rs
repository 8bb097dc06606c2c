//! Counts what a daemon's workers allocate, with a library that is preloaded into it.

use std::process::Command;

use tempfile::TempDir;

use crate::{DaemonBuilder, repository, run, wait_until};

/// The count, which several daemons may share.
#[derive(Debug)]
pub struct Allocations(TempDir);

impl Allocations {
    /// Builds the library.
    pub fn prepare() -> Self {
        let directory = tempfile::tempdir().expect("a directory");
        std::fs::write(directory.path().join("count"), [0; 8]).expect("a file");
        run(Command::new("cc")
            .args(["-O1", "-Wall", "-Werror", "-shared", "-fPIC", "-o"])
            .arg(directory.path().join("count.so"))
            .arg(repository().join("tests/programs/count_allocations.c")));
        Self(directory)
    }

    /// Has `daemon`'s allocations counted.
    pub fn of(&self, daemon: DaemonBuilder) -> DaemonBuilder {
        let [library, count] = ["count.so", "count"].map(|name| self.0.path().join(name));
        daemon.env("LD_PRELOAD", library).env("ALLOCATION_COUNT", count)
    }

    fn count(&self) -> u64 {
        let bytes = std::fs::read(self.0.path().join("count")).expect("the count");
        u64::from_ne_bytes(bytes.try_into().expect("eight bytes"))
    }

    /// Repeats `traffic` until the workers' buffers have grown to fit it, and they allocate nothing.
    #[track_caller]
    pub fn assert_none_in(&self, what: &str, mut traffic: impl FnMut()) {
        wait_until(&format!("{what} without an allocation"), || {
            let before = self.count();
            traffic();
            assert!(self.count() > 0, "allocations are not being counted");
            println!("{what}: {} allocations", self.count() - before);
            self.count() == before
        });
    }
}

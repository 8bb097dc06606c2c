//! The last release, as `tests/release/build` builds it from git history.

use std::path::PathBuf;

use crate::{Daemon, DaemonBuilder, built};

/// One of the release's programs or libraries, such as `rdsd`, or a file under its `source`.
#[track_caller]
pub fn path(name: &str) -> PathBuf {
    let path = built("rdsd").with_file_name("released").join(name);
    assert!(path.exists(), "{} is missing: run `make test-release-programs`", path.display());
    path
}

/// The release's daemon.
#[track_caller]
pub fn daemon() -> DaemonBuilder {
    Daemon::builder().program(path("rdsd"))
}

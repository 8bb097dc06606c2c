//! The key file: text with one key on each line, oldest first. `#` starts a comment.
//!
//! No error quotes the file, since a key must never reach a log.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rds_proto::wire::{KeyTrouble, MAX_KEYS};
use rdsd_base::Key;

use crate::{ClusterKey, Seed};

/// Starts a key's line, and gives the version of its format.
const LABEL: &str = "rdsd-key-1";
const MAX_FILE_BYTES: u64 = 64 << 10;
/// Where systemd puts a service's credentials.
pub const CREDENTIALS_VARIABLE: &str = "CREDENTIALS_DIRECTORY";

/// Why a key file cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("the key file {} {cause}", path.display())]
pub struct KeyFileError {
    path: PathBuf,
    cause: Cause,
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error("is missing; copy it from another host, or make one with `rdsctl keygen`")]
    Missing,
    #[error("cannot be read: {0}; rdsd's user must own it, unless it is a systemd credential")]
    Denied(io::Error),
    #[error("cannot be read: {0}")]
    Unreadable(io::Error),
    #[error("is {}, with mode {mode:03o}; only its owner may have access: chmod 600 it", exposure(*mode))]
    Exposed { mode: u32 },
    #[error("is malformed: line {0} is no key as `rdsctl keygen` writes it; copy the file again")]
    BadLine(usize),
    #[error("is malformed: {0}")]
    Malformed(&'static str),
    #[error("is malformed: it holds more than {MAX_KEYS} keys; retire the old ones")]
    TooManyKeys,
}

fn exposure(mode: u32) -> &'static str {
    match mode {
        _ if mode & 0o004 != 0 => "world-readable",
        _ if mode & 0o040 != 0 => "readable by its group",
        _ => "writable by other users",
    }
}

impl KeyFileError {
    /// As much of it as a peer is told.
    pub fn trouble(&self) -> KeyTrouble {
        match self.cause {
            Cause::Missing => KeyTrouble::Missing,
            Cause::Denied(_) | Cause::Unreadable(_) => KeyTrouble::Unreadable,
            Cause::Exposed { .. } => KeyTrouble::Exposed,
            Cause::BadLine(_) | Cause::Malformed(_) | Cause::TooManyKeys => KeyTrouble::Malformed,
        }
    }
}

impl From<io::Error> for Cause {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::NotFound => Self::Missing,
            ErrorKind::PermissionDenied => Self::Denied(error),
            _ => Self::Unreadable(error),
        }
    }
}

/// The seeds in the file at `path`, oldest first. There is at least one.
pub fn read(path: &Path) -> Result<Vec<Seed>, KeyFileError> {
    let seeds = read_private(path).and_then(|bytes| parse(&bytes));
    seeds.map_err(|cause| KeyFileError { path: path.into(), cause })
}

fn read_private(path: &Path) -> Result<Vec<u8>, Cause> {
    // Opening a FIFO that has no writer would hang a reload.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES {
        return Err(Cause::Malformed("it is not a small, regular file"));
    }
    // systemd grants a credential by an ACL, which shows as the group's permission.
    let is_credential = std::env::var_os(CREDENTIALS_VARIABLE)
        .is_some_and(|directory| path.parent() == Some(directory.as_ref()));
    let (mode, forbidden) = (metadata.mode() & 0o777, if is_credential { 0o026 } else { 0o066 });
    if mode & forbidden != 0 {
        return Err(Cause::Exposed { mode });
    }
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn parse(bytes: &[u8]) -> Result<Vec<Seed>, Cause> {
    // This reads UTF-8, unless a byte-order mark says UTF-16.
    let (text, mut seeds) = (encoding_rs::UTF_8.decode(bytes).0, Vec::new());
    for (number, line) in (1..).zip(text.replace("\r\n", "\n").split(['\n', '\r'])) {
        let before_comment = line.split('#').next().unwrap_or_default();
        let seed = match before_comment.split_whitespace().collect::<Vec<_>>()[..] {
            [] => continue,
            [LABEL, seed] => STANDARD.decode(seed).ok().and_then(|it| Seed::try_from(it).ok()),
            _ => None,
        };
        let seed = seed.ok_or(Cause::BadLine(number))?;
        if !seeds.contains(&seed) {
            seeds.push(seed);
        }
    }
    match seeds.len() {
        0 => Err(Cause::Malformed("it holds no key")),
        1..=MAX_KEYS => Ok(seeds),
        _ => Err(Cause::TooManyKeys),
    }
}

/// The text of a file that holds `seeds`.
pub fn text(seeds: &[Seed]) -> String {
    let entry = |seed| {
        let id = ClusterKey::new(seed).id();
        format!("# rdsd cluster key {id}. Keep it secret.\n{LABEL} {}\n", STANDARD.encode(seed))
    };
    seeds.iter().map(entry).collect()
}

/// A seed from the system's random source.
pub fn new_seed() -> io::Result<Seed> {
    let seed = ring::rand::generate(&ring::rand::SystemRandom::new());
    Ok(seed.map_err(|_| io::Error::other("the system gives no random numbers"))?.expose())
}

#[cfg(test)]
mod tests;

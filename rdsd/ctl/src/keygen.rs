//! `rdsctl keygen`: makes a key file, and changes it for a rotation.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueHint;
use rds_proto::wire::MAX_KEYS;
use rdsd_base::Key;
use rdsd_keys::{ClusterKey, Seed, file};
use tempfile::NamedTempFile;

use crate::print;

#[derive(Debug, clap::Args)]
pub struct Flags {
    /// Where the key goes. Without a flag, it must not exist yet
    #[arg(value_hint = ValueHint::FilePath)]
    file: PathBuf,

    /// Begin a rotation: add a new key to those in the file
    #[arg(long, conflicts_with = "retire")]
    add: bool,

    /// End a rotation: remove all keys but the newest
    #[arg(long)]
    retire: bool,
}

pub fn run(Flags { file: path, add, retire }: &Flags) -> Result<()> {
    nix::sys::prctl::set_dumpable(false)?;
    let (is_new, shown) = (!add && !retire, path.display());
    ensure!(
        !is_new || !path.exists(),
        "{shown} exists, and is left as it is; to rotate its key, use --add and later --retire"
    );
    let mut seeds = if is_new { Vec::new() } else { file::read(path)? };
    if *retire {
        ensure!(seeds.len() > 1, "{shown} holds only one key, so there is none to retire");
        seeds.drain(..seeds.len() - 1);
    } else {
        ensure!(
            seeds.len() < MAX_KEYS,
            "{shown} holds {MAX_KEYS} keys already; use --retire first"
        );
        seeds.push(file::new_seed()?);
    }
    write(path, &seeds, is_new).with_context(|| format!("cannot write {shown}"))?;
    let ids: Vec<_> = seeds.iter().map(|seed| ClusterKey::new(seed).id().to_string()).collect();
    let setting = if is_new { " set key_file under [security]," } else { "" };
    print(format!(
        "{shown} holds key {}.\nCopy it to every host, readable by rdsd's user alone,{setting} and reload rdsd.\n",
        ids.join(" and key ")
    ))
}

/// A daemon that reads meanwhile finds the old file or the new one, and never a part.
fn write(path: &Path, seeds: &[Seed], is_new: bool) -> Result<()> {
    let path = if is_new { std::path::absolute(path)? } else { fs::canonicalize(path)? };
    let mut new = NamedTempFile::new_in(path.parent().context("it is a directory")?)?;
    new.as_file().set_permissions(Permissions::from_mode(0o600))?;
    new.write_all(file::text(seeds).as_bytes())?;
    new.as_file().sync_all()?;
    if is_new {
        new.persist_noclobber(path)?;
    } else {
        let old = fs::metadata(&path)?;
        fchown(&new, Some(old.uid()), Some(old.gid()))?;
        new.persist(path)?;
    }
    Ok(())
}

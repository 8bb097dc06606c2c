//! `rdsctl run`.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::ValueHint;
use rds_proto::client::SOCKET_PATH_VARIABLE;

use crate::complain;
use crate::daemon::Daemon;

const LIBRARY: &str = "librds_preload.so";

#[derive(Debug, clap::Args)]
pub struct Flags {
    /// The preload library [default: the one beside rdsctl, or the installed one]
    #[arg(long, value_name = "FILE", env = "RDSD_PRELOAD", value_hint = ValueHint::FilePath)]
    library: Option<PathBuf>,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    program: Vec<OsString>,
}

pub fn run(daemon: &Daemon, flags: &Flags) -> Result<ExitCode> {
    let library = flags.library.clone().or_else(find_library).context(format!(
        "cannot find {LIBRARY}; install it with `make install` or the library's package \
         (`cargo install` leaves libraries out), or name it with --library"
    ))?;
    // If the library is missing, the loader only warns, and the program runs on the kernel's RDS.
    ensure!(library.is_file(), "{} is not a file", library.display());
    let library = path::absolute(library)?;

    let (program, arguments) = flags.program.split_first().context("no program was named")?;
    let mut command = Command::new(program);
    // The path is made absolute because the program may change its directory.
    command.args(arguments).env(SOCKET_PATH_VARIABLE, path::absolute(&daemon.path)?);
    preload(&mut command, &library)?;
    let error = command.exec();
    complain(format!("cannot run {}: {error}", program.display()));
    // As shells and env(1) do.
    Ok(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }.into())
}

fn preload(command: &mut Command, library: &Path) -> Result<()> {
    let mut prepend = |variable, first: &Path| {
        let mut list = OsString::from(first);
        if let Some(rest) = env::var_os(variable).filter(|rest| !rest.is_empty()) {
            list.extend([":".into(), rest]);
        }
        command.env(variable, list);
    };
    let text = library.to_string_lossy();
    ensure!(!text.contains(':'), "the loader cannot take a path with a colon: {text}");
    match (library.parent(), library.file_name()) {
        // LD_PRELOAD is split at spaces, so a directory that has one goes in LD_LIBRARY_PATH.
        (Some(directory), Some(name)) if text.contains(' ') => {
            prepend("LD_LIBRARY_PATH", directory);
            prepend("LD_PRELOAD", name.as_ref());
        }
        _ => prepend("LD_PRELOAD", library),
    }
    Ok(())
}

/// Looks in a build directory, then under rdsctl's own prefix, then under the usual ones.
fn find_library() -> Option<PathBuf> {
    let own = env::current_exe().ok().and_then(|program| program.parent().map(PathBuf::from));
    let prefixes = own.iter().filter_map(|bin| bin.parent());
    let mut directories = Vec::from_iter(own.clone());
    for prefix in prefixes.chain(["/usr/local", "/usr"].map(Path::new)) {
        directories.extend([prefix.join("lib64"), prefix.join("lib")]);
        let within = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
        let multiarch = within.filter(|entry| {
            entry.file_name().to_string_lossy().starts_with(&format!("{}-linux", env::consts::ARCH))
        });
        directories.extend(multiarch.map(|entry| entry.path()));
    }
    directories.into_iter().map(|directory| directory.join(LIBRARY)).find(|path| path.is_file())
}

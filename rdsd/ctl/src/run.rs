//! `rdsctl run`.

use std::ffi::{OsStr, OsString};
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
    let mut join = |variable, items: [Option<OsString>; 2]| {
        let items: Vec<_> = items.into_iter().flatten().filter(|it| !it.is_empty()).collect();
        command.env(variable, items.join(OsStr::new(":")));
    };
    let text = library.to_string_lossy();
    ensure!(!text.contains(':'), "the loader cannot take a path with a colon: {text}");
    let mut name = library.as_os_str();
    // LD_PRELOAD is split at spaces, so a directory that has one goes in LD_LIBRARY_PATH.
    if let Some((directory, file)) = library.parent().zip(library.file_name())
        && text.contains(' ')
    {
        join("LD_LIBRARY_PATH", [Some(directory.into()), env::var_os("LD_LIBRARY_PATH")]);
        name = file;
    }
    // The library stands in for the kernel, so tools that watch calls must come before it.
    join("LD_PRELOAD", [env::var_os("LD_PRELOAD"), Some(name.into())]);
    // AddressSanitizer wants to be first only for `malloc`, which the library leaves alone.
    join("ASAN_OPTIONS", [Some("verify_asan_link_order=0".into()), env::var_os("ASAN_OPTIONS")]);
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

//! Gives `librds.so` its soname, and makes the build directory a place to link against.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// The number changes only if a program built against an earlier `librds.h` would break.
const SONAME: &str = "librds.so.1";

fn main() {
    println!("cargo::rerun-if-changed=librds.pc.in");
    // Cargo would pass the cdylib form of this instruction on to the preload library as well.
    println!("cargo::rustc-link-arg=-Wl,-soname,{SONAME}");

    let own_directory = PathBuf::from(env::var_os("OUT_DIR").expect("set by Cargo"));
    if let Some(profile_directory) = own_directory.ancestors().nth(3)
        && let Err(error) = furnish(profile_directory)
    {
        println!("cargo::warning=no librds.pc or {SONAME} in the build directory: {error}");
    }
}

/// Puts `librds.pc`, and the name that the loader looks for, beside the library.
fn furnish(directory: &Path) -> io::Result<()> {
    let source = env::current_dir()?;
    let text = fs::read_to_string("librds.pc.in")?
        .replace("@PREFIX@", &source.to_string_lossy())
        .replace("@LIBDIR@", "${pcfiledir}")
        .replace("@INCLUDEDIR@", "${prefix}/include")
        .replace("@VERSION@", env!("CARGO_PKG_VERSION"));
    fs::write(directory.join("librds.pc"), text)?;
    match std::os::unix::fs::symlink("librds.so", directory.join(SONAME)) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        outcome => outcome,
    }
}

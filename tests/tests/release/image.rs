//! An image is what a descriptor store held when a daemon died: the state, the board and each
//! socket's mapping.
//!
//! `NAME.tar.xz` has them as sparse files, under their names in the store. A connection cannot be
//! saved, so an empty file `SLOT.connection` says that the socket's client was still there.
//! `NAME.json` has what the maker learnt only as it ran, such as process ids.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, FileTypeExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use rds_tests::raw_client::RawClient;
use rds_tests::{Daemon, DaemonBuilder, PATIENCE, released, repository, run, wait_for};
use rustix::fs::{MemfdFlags, SealFlags, SeekFrom};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

const STATE: &str = "rdsd-state";
const BOARD: &str = "rdsd-board";
const LISTENER: &str = "rdsd-listener";
const CONNECTION: &str = "connection";

pub fn checked_in(name: &str, extension: &str) -> PathBuf {
    repository().join(format!("tests/release/images/{name}.{extension}"))
}

/// The facts that were saved with an image.
pub fn facts<T: DeserializeOwned>(name: &str) -> T {
    serde_json::from_slice(&fs::read(checked_in(name, "json")).unwrap()).unwrap()
}

/// Copies a file and keeps its holes. The state is 16 GiB of little else.
fn copy_sparse(mut from: &File, mut to: &File) {
    to.set_len(from.metadata().unwrap().len()).unwrap();
    let mut end = 0;
    while let Ok(start) = rustix::fs::seek(from, SeekFrom::Data(end)) {
        end = rustix::fs::seek(from, SeekFrom::Hole(start)).unwrap();
        from.seek(io::SeekFrom::Start(start)).unwrap();
        to.seek(io::SeekFrom::Start(start)).unwrap();
        io::copy(&mut from.take(end - start), &mut to).unwrap();
    }
}

/// An image's files, unpacked.
pub struct Image(TempDir);

impl Image {
    fn empty() -> Self {
        Self(tempfile::tempdir_in("/dev/shm").unwrap())
    }

    pub fn load(name: &str) -> Self {
        let image = Self::empty();
        run(image.tar("-xJf").arg(checked_in(name, "tar.xz")));
        image
    }

    pub fn save(&self, name: &str, facts: &impl Serialize) {
        run(self.tar("-cSJf").arg(checked_in(name, "tar.xz")).args(["--sort=name", "."]));
        let json = serde_json::to_string_pretty(facts).unwrap();
        fs::write(checked_in(name, "json"), json + "\n").unwrap();
    }

    fn tar(&self, action: &str) -> Command {
        let mut tar = Command::new("tar");
        tar.arg("-C").arg(self.0.path()).arg(action);
        tar
    }

    fn state(&self) -> File {
        File::options().read(true).write(true).open(self.0.path().join(STATE)).unwrap()
    }

    /// A 64-bit word of the state.
    pub fn word(&self, index: u64) -> u64 {
        let mut bytes = [0; 8];
        self.state().read_exact_at(&mut bytes, index * 8).unwrap();
        u64::from_le_bytes(bytes)
    }

    pub fn set_word(&self, index: u64, value: u64) {
        self.state().write_all_at(&value.to_le_bytes(), index * 8).unwrap();
    }

    fn memfd(&self, name: &str) -> File {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(rustix::fs::memfd_create(name, flags).unwrap());
        copy_sparse(&File::open(self.0.path().join(name)).unwrap(), &file);
        let seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
        rustix::fs::fcntl_add_seals(&file, seals).unwrap();
        file
    }

    /// Says whether the client of a socket is still there.
    pub fn set_connected(&self, slot: u64, is_connected: bool) {
        let mark = self.0.path().join(format!("{slot}.{CONNECTION}"));
        if is_connected { fs::write(mark, "") } else { fs::remove_file(mark) }.unwrap();
    }

    /// Has `daemon` inherit a copy of the image. Gives the clients' sides of its sockets too.
    pub fn hand_to(&self, daemon: DaemonBuilder) -> (DaemonBuilder, Vec<RawClient>) {
        let (mut stored, mut clients) = (Vec::<(String, OwnedFd)>::new(), Vec::new());
        let board = self.memfd(BOARD);
        for entry in fs::read_dir(self.0.path()).unwrap() {
            let path = entry.unwrap().path();
            let name = path.file_name().unwrap().to_str().unwrap();
            if path.extension().is_some() || name == BOARD {
                continue;
            }
            let file = self.memfd(name);
            if path.with_extension(CONNECTION).exists() {
                let (ours, theirs) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None).unwrap();
                ours.set_read_timeout(Some(PATIENCE)).unwrap();
                theirs.set_nonblocking(true).unwrap();
                stored.push((name.into(), theirs.into()));
                let [mapping, board] = [&file, &board].map(|file| file.try_clone().unwrap());
                clients.push(RawClient::over(ours, mapping, board));
            }
            stored.push((name.into(), file.into()));
        }
        stored.push((BOARD.into(), board.into()));
        (daemon.inheriting(stored), clients)
    }
}

/// The release under its supervisor, whose next child is a program that only holds the store's
/// descriptors. So nothing recovers the state, and clients notice nothing.
pub struct Capture {
    pub daemon: Daemon,
    pid: u32,
    _directory: TempDir,
}

impl Capture {
    /// `program` is one of the release's, and `start` starts the daemon that it is given.
    pub fn start(program: &str, start: impl FnOnce(DaemonBuilder) -> Daemon) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let link = directory.path().join("rdsd");
        symlink(released::path(program), &link).unwrap();
        let daemon = start(Daemon::builder().program(&link).supervised());
        fs::remove_file(&link).unwrap();
        fs::write(&link, "#!/bin/sh\nexec sleep 600\n").unwrap();
        fs::set_permissions(&link, Permissions::from_mode(0o755)).unwrap();
        Self { pid: daemon.status().pid, daemon, _directory: directory }
    }

    pub fn has_died(&self) -> bool {
        !Path::new(&format!("/proc/{}", self.pid)).exists()
    }

    /// Once the daemon has died: the image of what it left.
    pub fn image(&self) -> Image {
        let holder = wait_for("the next child", || {
            let child = format!("/proc/{}", self.daemon.process.children().pop()?);
            (fs::read_to_string(format!("{child}/comm")).ok()? == "sleep\n").then_some(child)
        });
        let environment = fs::read_to_string(format!("{holder}/environ")).unwrap();
        let names = environment.split('\0').find_map(|entry| entry.strip_prefix("LISTEN_FDNAMES="));
        let image = Image::empty();
        for (fd, name) in (3..).zip(names.unwrap().split(':')).filter(|it| it.1 != LISTENER) {
            let (source, target) = (format!("{holder}/fd/{fd}"), image.0.path().join(name));
            if fs::metadata(&source).unwrap().file_type().is_socket() {
                fs::write(target.with_extension(CONNECTION), "").unwrap();
            } else {
                copy_sparse(&File::open(source).unwrap(), &File::create(target).unwrap());
            }
        }
        image
    }
}

//! Which daemon a thread may use once it has moved to another network namespace.
//!
//! A process that starts in a namespace may well use the daemon of another, as in a container. But one
//! that calls `setns` or `unshare` expects its next socket to be on the network that it has entered.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rds_proto::client::Beacon;

use crate::error::{self, Result};
use crate::opening::daemon_path;
use crate::sys::{self, PathStatus};

const FLAGS_COLUMN: usize = 3;
const NAME_COLUMN: usize = 7;
const LISTENING: &[u8] = b"00010000";

/// The daemon for a new socket of this thread: the one at [`daemon_path`], unless that serves a network
/// namespace which the thread has left.
pub fn find_daemon() -> Result<PathBuf> {
    let configured = daemon_path();
    if !sys::has_changed_network() {
        return Ok(configured);
    }
    let table = sys::read_file(c"/proc/thread-self/net/unix")?;
    let own_user = rustix::process::geteuid().as_raw();
    choose(&configured, &table, own_user, sys::path_status).ok_or_else(|| {
        let text = format!(
            "this thread has changed its network namespace, and cannot tell which rdsd serves the new \
             one; start one there and set RDSD_SOCKET to its socket, or open the socket first. {} is \
             not it",
            configured.display()
        );
        error::worded(libc::EAFNOSUPPORT, text)
    })
}

/// What follows the first columns of a line of the table. The last one may have spaces.
fn from_column(line: &[u8], index: usize) -> Option<&[u8]> {
    (0..index).try_fold(line, |rest, _| rest.trim_ascii_start().splitn(2, |&it| it == b' ').nth(1))
}

/// `table` lists the Unix sockets of the namespace, as `/proc/net/unix` does.
fn choose(
    configured: &Path,
    table: &[u8],
    own_user: u32,
    status: impl Fn(&Path) -> Option<PathStatus>,
) -> Option<PathBuf> {
    let lines = table.split(|&byte| byte == b'\n');
    let name_in = |line| from_column(line, NAME_COLUMN);
    let beacons: Vec<_> = lines
        .clone()
        .filter_map(|line| Beacon::decode(name_in(line)?.strip_prefix(b"@")?))
        .collect();
    // The daemon's end of a connection has its path too, and is listed where the client is.
    let listens =
        |line: &&[u8]| from_column(line, FLAGS_COLUMN).is_some_and(|it| it.starts_with(LISTENING));
    let mut listeners = lines.filter(listens).filter_map(name_in);
    let expected = status(configured);
    let is_of = |beacon: &Beacon<'_>, file: PathStatus| (beacon.device, beacon.inode) == file.id;
    // The first release has no beacon, and nor has a daemon that is restarting. A beacon with the same
    // path and another file belongs to a daemon in another mount namespace.
    let is_listed = listeners.any(|name| Path::new(OsStr::from_bytes(name)) == configured)
        && beacons.iter().all(|beacon| beacon.path != configured);
    if is_listed || beacons.iter().any(|it| expected.is_some_and(|file| is_of(it, file))) {
        return Some(configured.to_owned());
    }
    // Anyone can make a beacon, so the file must belong to a user whom we already trust.
    let trusted = [0, own_user, expected.map_or(0, |file| file.owner)];
    let is_real = |it: &&Beacon<'_>| {
        status(it.path).is_some_and(|file| is_of(it, file) && trusted.contains(&file.owner))
    };
    match beacons.iter().filter(is_real).collect::<Vec<_>>()[..] {
        [only] => Some(only.path.to_owned()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_trusted_daemon_of_this_namespace_is_chosen() {
        let files =
            [("/run/rdsd.sock", 10, 99), ("/run/a b", 11, 99), ("/c", 12, 0), ("/d", 13, 7)];
        let status = |path: &Path| {
            let &(_, inode, owner) = files.iter().find(|file| Path::new(file.0) == path)?;
            Some(PathStatus { id: (1, inode), owner })
        };
        let cases: [(&[&str], _); 9] = [
            (&[], None),
            (&["/run/rdsd.sock"], Some("/run/rdsd.sock")),
            (&["/mounted/elsewhere", "@rdsd-at:1:10:/mounted/elsewhere"], Some("/run/rdsd.sock")),
            (&["/run/rdsd.sock", "@rdsd-at:2:10:/run/rdsd.sock"], None),
            (&["@rdsd-at:1:11:/run/a b"], Some("/run/a b")),
            (&["@rdsd-at:1:12:/c", "@rdsd-at:1:13:/d"], Some("/c")),
            (&["@rdsd-at:1:13:/d"], None),
            (&["@rdsd-at:1:11:/run/a b", "@rdsd-at:1:12:/c"], None),
            (&["@rdsd-at:1:99:/c"], None),
        ];
        for (names, expected) in cases {
            let line = |name| {
                format!("0000000000000000: 00000002 00000000 00010000 0005 01   123 {name}\n")
            };
            let table: String = names.iter().map(line).collect();
            let chosen = choose(files[0].0.as_ref(), table.as_bytes(), 1000, status);
            assert_eq!(chosen.as_deref(), expected.map(Path::new), "{names:?}");
        }
        let accepted = b"0000000000000000: 00000003 00000000 00000000 0005 03   123 /run/rdsd.sock";
        assert_eq!(choose(files[0].0.as_ref(), accepted, 1000, status), None);
    }
}

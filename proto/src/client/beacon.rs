//! How a daemon shows which network namespace it serves.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const PREFIX: &str = "rdsd-at:";
/// The longest abstract name, without the zero byte that starts it.
const MAX_NAME_BYTES: usize = 107;

/// An abstract name, which only the daemon's network namespace has, that describes its socket file.
/// Nothing listens there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Beacon<'a> {
    /// The file's `st_dev`.
    pub device: u64,
    /// Its `st_ino`.
    pub inode: u64,
    /// Its absolute path. One that is too long is cut short.
    pub path: &'a Path,
}

impl<'a> Beacon<'a> {
    /// The name, without the zero byte that starts it.
    pub fn encode(self) -> Vec<u8> {
        let mut name = format!("{PREFIX}{}:{}:", self.device, self.inode).into_bytes();
        name.extend(self.path.as_os_str().as_bytes());
        name.truncate(MAX_NAME_BYTES);
        name
    }

    /// Reads a name, if it is a beacon's.
    pub fn decode(name: &'a [u8]) -> Option<Self> {
        let mut fields = name.strip_prefix(PREFIX.as_bytes())?.splitn(3, |&byte| byte == b':');
        let mut number = || str::from_utf8(fields.next()?).ok()?.parse().ok();
        let (device, inode) = (number()?, number()?);
        Some(Self { device, inode, path: OsStr::from_bytes(fields.next()?).as_ref() })
    }
}

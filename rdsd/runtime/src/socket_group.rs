//! Lets a tenant's group use its socket's file.

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, chown};
use std::path::Path;

use nix::unistd::{Group, getegid};
use rustix::fs::{XattrFlags, removexattr, setxattr};

use crate::socket_file::{self, FileId};

const ACL_ATTRIBUTE: &str = "system.posix_acl_access";

/// The id of the group with this name or number.
pub fn find_group(name: &str) -> io::Result<u32> {
    let by_name = || {
        let group = Group::from_name(name)?.map(|group| group.gid.as_raw());
        group.ok_or_else(|| io::Error::other(format!("this host has no group {name:?}")))
    };
    name.parse().or_else(|_| by_name())
}

/// As Linux stores an ACL: a version, and then each entry's tag, permissions and id.
fn acl_for(group: u32) -> Vec<u8> {
    const UNNAMED: u32 = u32::MAX;
    let (owner, owning_group, named_group, mask, others) = (0x01_u16, 0x04, 0x08, 0x10, 0x20);
    let entries = [
        (owner, 6_u16, UNNAMED),
        (owning_group, 0, UNNAMED),
        (named_group, 6, group),
        (mask, 6, UNNAMED),
        (others, 0, UNNAMED),
    ];
    let bytes = |(tag, access, id): (u16, u16, u32)| {
        [&tag.to_le_bytes()[..], &access.to_le_bytes(), &id.to_le_bytes()].concat()
    };
    2_u32.to_le_bytes().into_iter().chain(entries.into_iter().flat_map(bytes)).collect()
}

/// Lets the group with this name, or else our own, use the `file` at `path`.
///
/// Only root can give a file to a group that is not its own. The service is not root, so it names the
/// group in an ACL.
pub(crate) fn grant(path: &Path, file: FileId, group: Option<&str>) -> io::Result<()> {
    // Whoever was let in before must not stay so because the new group is unknown.
    let found = group.map_or(Ok(getegid().as_raw()), find_group);
    grant_id(path, file, *found.as_ref().unwrap_or(&getegid().as_raw()))?;
    found.map(drop)
}

fn grant_id(path: &Path, file: FileId, group: u32) -> io::Result<()> {
    let opened =
        File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path)?;
    if FileId::of(&opened.metadata()?) != file {
        return Err(io::Error::other("it has been replaced"));
    }
    let opened = format!("/proc/self/fd/{}", opened.as_raw_fd());
    match chown(&opened, None, Some(group)) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            Ok(setxattr(&opened, ACL_ATTRIBUTE, &acl_for(group), XattrFlags::empty())?)
        }
        // An earlier group may be named there, and the mode would then be that of the ACL.
        Ok(()) if removexattr(&opened, ACL_ATTRIBUTE).is_ok() => {
            std::fs::set_permissions(&opened, Permissions::from_mode(socket_file::MODE))
        }
        outcome => outcome,
    }
}

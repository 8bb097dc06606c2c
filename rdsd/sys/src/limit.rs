//! The limits on the size of files and on memory, and by how much one of them falls short.

use std::fs::File;
use std::io::{self, ErrorKind, Read};

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

const MIB: u64 = 1 << 20;
/// The address space that new mappings must leave for the heap and for threads. A mapping can be
/// refused, and an allocation cannot.
pub const RESERVE_BYTES: u64 = 128 * MIB;

/// One of the process's resource limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// It binds memfds too, however sparse they are.
    FileSize,
    /// It binds all mappings.
    AddressSpace,
    /// It binds the heap, threads' stacks and the pools of HCAs.
    Data,
}

/// A limit that is too low.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortfall {
    limit: Limit,
    limit_bytes: u64,
    needed_bytes: u64,
}

impl Limit {
    /// All of them.
    pub const ALL: [Self; 3] = [Self::FileSize, Self::AddressSpace, Self::Data];

    fn resource(self) -> Resource {
        match self {
            Self::FileSize => Resource::RLIMIT_FSIZE,
            Self::AddressSpace => Resource::RLIMIT_AS,
            Self::Data => Resource::RLIMIT_DATA,
        }
    }

    /// The limit in force, if there is one.
    pub fn bytes(self) -> Option<u64> {
        getrlimit(self.resource()).ok().map(|(soft, _)| soft).filter(|&it| it != RLIM_INFINITY)
    }

    /// Raises the soft limit to the hard one. If a sandbox forbids that, the soft one is named later.
    pub fn raise(self) {
        let resource = self.resource();
        let _ = getrlimit(resource).and_then(|(_, hard)| setrlimit(resource, hard, hard));
    }

    /// Whether the limit allows a file of `bytes`, or that much more memory. It allocates nothing.
    pub fn check(self, bytes: u64) -> Result<(), Shortfall> {
        let Some(limit_bytes) = self.bytes() else { return Ok(()) };
        let needed_bytes = self.used_bytes().unwrap_or(0).saturating_add(bytes);
        if needed_bytes > limit_bytes {
            return Err(Shortfall { limit: self, limit_bytes, needed_bytes });
        }
        Ok(())
    }

    fn used_bytes(self) -> Option<u64> {
        let field = match self {
            Self::FileSize => return None,
            Self::AddressSpace => 0,
            Self::Data => 5,
        };
        let mut text = [0; 256];
        let length = File::open("/proc/self/statm").ok()?.read(&mut text).ok()?;
        let pages: u64 =
            str::from_utf8(&text[..length]).ok()?.split(' ').nth(field)?.parse().ok()?;
        Some(pages * rustix::param::page_size() as u64)
    }
}

/// Whether `bytes` more may be mapped, with the reserve left over.
pub fn check_room_to_map(bytes: usize) -> Result<(), Shortfall> {
    Limit::AddressSpace.check(bytes as u64 + RESERVE_BYTES)
}

impl Shortfall {
    /// The same, asking for `bytes` more.
    pub fn with_margin(self, bytes: u64) -> Self {
        Self { needed_bytes: self.needed_bytes + bytes, ..self }
    }
}

impl std::fmt::Display for Shortfall {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let name = match self.limit {
            Limit::FileSize => "file size (ulimit -f, LimitFSIZE=)",
            Limit::AddressSpace => "address space (ulimit -v, LimitAS=)",
            Limit::Data => "data (ulimit -d, LimitDATA=)",
        };
        let (limit, unit) = match self.limit_bytes {
            bytes @ ..MIB => (bytes, "bytes"),
            bytes => (bytes / MIB, "MiB"),
        };
        let needed = self.needed_bytes.div_ceil(MIB);
        write!(f, "the limit on {name} is {limit} {unit}, and at least {needed} MiB are needed")
    }
}

impl std::error::Error for Shortfall {}

impl From<Shortfall> for io::Error {
    fn from(shortfall: Shortfall) -> Self {
        let is_file = shortfall.limit == Limit::FileSize;
        Self::new(if is_file { ErrorKind::FileTooLarge } else { ErrorKind::OutOfMemory }, shortfall)
    }
}

//! The arena of a socket's memfd, where its regions lie.

use std::ptr::NonNull;
use std::sync::Arc;

use rds_proto::client::{ARENA_BYTES, Extent, FILE_BYTES, MAPPING_BYTES};
use rds_proto::memory::Span;

use super::{SharedMemory, last_error};
use crate::Result;

/// A mapping of the whole file. Only sockets that have regions spend the address space.
#[derive(Debug)]
pub(crate) struct Arena(NonNull<u8>);

// SAFETY: the memory is reached only through `Plot`.
unsafe impl Send for Arena {}
// SAFETY: as above.
unsafe impl Sync for Arena {}

impl Arena {
    /// Maps the file of `mapping`, whose descriptor is long closed. The daemon has granted a
    /// region, so the file has an arena.
    pub fn beside(mapping: &SharedMemory<MAPPING_BYTES>) -> Result<Self> {
        let old = mapping.span().as_ptr().cast();
        // SAFETY: with an old size of 0 this leaves the shared mapping as it is, and makes another
        // of the same file at an address of the kernel's choice.
        let start = unsafe { libc::mremap(old, 0, FILE_BYTES, libc::MREMAP_MAYMOVE) };
        let mapped = NonNull::new(start).filter(|_| start != libc::MAP_FAILED);
        mapped.map(|start| Self(start.cast())).ok_or_else(|| last_error("mremap"))
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: this is our own mapping, and every plot keeps it.
        unsafe { libc::munmap(self.0.as_ptr().cast(), FILE_BYTES) };
    }
}

/// The memory of one region. No two overlap, because each has its granules to itself.
#[derive(Debug)]
pub struct Plot {
    arena: Arc<Arena>,
    extent: Extent,
}

impl Plot {
    pub(crate) fn new(arena: Arc<Arena>, extent: Extent) -> Self {
        Self { arena, extent }
    }

    /// Where it lies in the arena.
    pub fn extent(&self) -> Extent {
        self.extent
    }

    /// Its bytes, which a peer may be changing.
    pub fn span(&self) -> Span<'_> {
        // SAFETY: the mapping lasts as long as `self`. The only plain reference into this plot is
        // that of `idle_bytes`, which excludes this borrow.
        let file = unsafe { Span::from_raw(self.arena.0, FILE_BYTES) };
        let arena = file.slice(MAPPING_BYTES, ARENA_BYTES);
        arena.slice(self.extent.start as usize, self.extent.length as usize)
    }

    /// Its bytes as a plain slice, if `is_idle` finds that no offer and no transfer has them.
    pub(crate) fn idle_bytes(&mut self, is_idle: impl FnOnce() -> bool) -> Option<&mut [u8]> {
        let span = self.span();
        // SAFETY: the bytes are mapped and initialised. The daemon, the HCA and peers touch a region
        // only for an offer or a transfer, and making either needs a borrow of this plot.
        is_idle().then(|| unsafe { std::slice::from_raw_parts_mut(span.as_ptr(), span.len()) })
    }
}

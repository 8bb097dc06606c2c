//! The arena of a socket's memfd, where its regions lie.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rds_proto::client::{ARENA_BYTES, Extent, FILE_BYTES, MAPPING_BYTES};
use rds_proto::memory::Span;

use super::{SharedMemory, last_error};
use crate::atomic_bytes;
use crate::error::Result;

/// A mapping of the whole file. Only sockets that have regions spend the address space.
#[derive(Debug)]
pub(crate) struct Arena(NonNull<u8>);

// SAFETY: the memory is reached only through `RegionMemory`.
unsafe impl Send for Arena {}
// SAFETY: as above.
unsafe impl Sync for Arena {}

impl Arena {
    /// Maps the whole file behind `mapping`, without its descriptor, which was closed long ago. The
    /// daemon must have allocated a region, which shows that the file has an arena.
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
        // SAFETY: this is our own mapping, and every region keeps it alive.
        unsafe { libc::munmap(self.0.as_ptr().cast(), FILE_BYTES) };
    }
}

/// The memory of one region. No two overlap, because each has its granules to itself.
#[derive(Debug)]
pub struct RegionMemory {
    arena: Arc<Arena>,
    extent: Extent,
}

impl RegionMemory {
    pub(crate) fn new(arena: Arc<Arena>, extent: Extent) -> Self {
        Self { arena, extent }
    }

    /// Where it lies in the arena.
    pub fn extent(&self) -> Extent {
        self.extent
    }

    /// Its length in bytes.
    pub fn length(&self) -> usize {
        self.extent.length as usize
    }

    /// The address of its first byte, for C.
    pub fn as_ptr(&self) -> *mut u8 {
        self.words().as_ptr().cast_mut().cast()
    }

    /// The address of the `length` bytes at `offset`. Panics if they do not lie within the region.
    pub fn pointer_to(&self, offset: usize, length: usize) -> *mut u8 {
        self.assert_contains(offset, length);
        self.as_ptr().wrapping_add(offset)
    }

    /// Copies `bytes` to `offset`, whoever else is using the region. Panics if they do not fit.
    pub fn copy_in(&self, offset: usize, bytes: &[u8]) {
        self.assert_contains(offset, bytes.len());
        atomic_bytes::store(self.words(), offset, bytes);
    }

    /// Fills `bytes` from `offset`, whoever else is using the region. Panics if it ends too soon.
    pub fn copy_out(&self, offset: usize, bytes: &mut [u8]) {
        self.assert_contains(offset, bytes.len());
        atomic_bytes::load(self.words(), offset, bytes);
    }

    /// The word at `offset`. Panics unless that is aligned and lies within the region.
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        self.assert_contains(offset, size_of::<AtomicU64>());
        assert!(offset.is_multiple_of(size_of::<AtomicU64>()), "the offset is not a multiple of 8");
        &self.words()[offset / size_of::<AtomicU64>()]
    }

    fn assert_contains(&self, offset: usize, length: usize) {
        assert!(offset <= self.length() && length <= self.length() - offset, "outside the region");
    }

    /// A shared reference reaches the bytes only as atomics, so threads cannot race on them. The
    /// last word may reach past the region's end, but stays within the region's own granule.
    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping lasts as long as `self`. The only plain reference into this region is
        // that of `idle_bytes`, which excludes this borrow.
        let file = unsafe { Span::from_raw(self.arena.0, FILE_BYTES) };
        let arena = file.slice(MAPPING_BYTES, ARENA_BYTES);
        arena.words(self.extent.start as usize, self.length().div_ceil(size_of::<AtomicU64>()))
    }

    /// Its bytes as a plain slice, if `is_idle` finds that no offer and no transfer has them. The
    /// owner of the region must keep count of both, and answer truthfully.
    pub fn idle_bytes(&mut self, is_idle: impl FnOnce() -> bool) -> Option<&mut [u8]> {
        // SAFETY: the bytes are mapped and initialised. The daemon, the HCA and peers touch a
        // region only for an offer or a transfer, and the owner needs a borrow of `self` to make
        // either.
        is_idle().then(|| unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.length()) })
    }
}

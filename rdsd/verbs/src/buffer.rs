//! Buffers carved from a chunk of registered memory.

use std::ops::{Deref, DerefMut, Range};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdma_sys::ibv_access_flags;

use crate::error::{Error, Result};
use crate::{MemoryRegion, ProtectionDomain, Segment};

/// The size of [`Pages::Huge`].
pub const HUGE_PAGE_BYTES: usize = 2 << 20;
const CACHE_LINE_BYTES: usize = 64;

/// What backs a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pages {
    /// Ordinary pages.
    Normal,
    /// Reserved 2 MiB pages (`vm.nr_hugepages`). The chunk is a whole number of them.
    Huge,
}

struct Mapping(NonNull<[u8]>);

// SAFETY: it is only unmapped; the bytes are reached through `Buffer`s.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(bytes: usize, pages: Pages) -> Result<Self> {
        let (call, huge) = match pages {
            Pages::Normal => ("mmap", 0),
            Pages::Huge if bytes.is_multiple_of(HUGE_PAGE_BYTES) => {
                ("mmap(MAP_HUGETLB)", libc::MAP_HUGETLB | libc::MAP_HUGE_2MB)
            }
            Pages::Huge => return Err(Error::new("mmap(MAP_HUGETLB)", libc::EINVAL)),
        };
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | huge;
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice.
        let start = unsafe { libc::mmap(ptr::null_mut(), bytes, protection, flags, -1, 0) };
        match NonNull::new(start.cast::<u8>()) {
            Some(first) if start != libc::MAP_FAILED => {
                // A child must not inherit the chunk. Copy-on-write could then give this process
                // new pages, while the HCA went on using the old, pinned ones.
                // SAFETY: the range is the new mapping.
                unsafe { libc::madvise(start, bytes, libc::MADV_DONTFORK) };
                Ok(Self(NonNull::slice_from_raw_parts(first, bytes)))
            }
            _ => Err(Error::last(call)),
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: mapped by `new`. The region, and with it every buffer, is gone.
        unsafe { libc::munmap(self.0.as_ptr().cast(), self.0.len()) };
    }
}

/// Registered bytes with one owner: the program, or the queue pair they are posted to.
/// A chunk is deregistered and unmapped when its last buffer is dropped.
pub struct Buffer {
    start: NonNull<u8>,
    offset: u32,
    length: u32,
    chunk: Arc<MemoryRegion>,
}

// SAFETY: it owns its bytes, as a `Box<[u8]>` does.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// How much of a chunk one buffer takes. Buffers share no cache line.
    pub const fn stride_bytes(buffer_bytes: usize) -> usize {
        buffer_bytes.next_multiple_of(CACHE_LINE_BYTES)
    }

    /// Maps and registers a chunk, with no remote access, and cuts it into buffers.
    pub fn allocate(
        domain: &Arc<ProtectionDomain>,
        chunk_bytes: usize,
        buffer_bytes: usize,
        pages: Pages,
    ) -> Result<Vec<Self>> {
        if buffer_bytes == 0 || buffer_bytes > chunk_bytes || chunk_bytes > u32::MAX as usize {
            return Err(Error::new("ibv_reg_mr", libc::EINVAL));
        }
        let mapping = Arc::new(Mapping::new(chunk_bytes, pages)?);
        let memory = mapping.0;
        // Inline sends give the provider this address to copy from, so it must be the real one.
        let iova = memory.addr().get() as u64;
        let access = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE;
        // SAFETY: the HCA writes only to a buffer that a receive queue owns.
        let chunk = unsafe { MemoryRegion::register(domain, memory, mapping, iova, access) }?;
        let chunk = Arc::new(chunk);
        let stride = Self::stride_bytes(buffer_bytes);
        let buffers = (0..chunk_bytes / stride).map(|index| Self {
            // SAFETY: the offset is inside the mapping.
            start: unsafe { memory.cast::<u8>().add(index * stride) },
            offset: (index * stride) as u32,
            length: buffer_bytes as u32,
            chunk: chunk.clone(),
        });
        Ok(buffers.collect())
    }

    /// Tells chunks apart for as long as they exist.
    pub fn chunk_id(&self) -> usize {
        Arc::as_ptr(&self.chunk).addr()
    }

    /// Its length, without making a reference to bytes that may be posted.
    pub(crate) fn capacity(&self) -> u32 {
        self.length
    }

    /// Names as much of `range` as lies within it.
    pub(crate) fn segment(&self, range: Range<u32>) -> Segment {
        let end = range.end.min(self.length);
        let in_chunk = |offset: u32| (self.offset + offset) as usize;
        let range = in_chunk(range.start.min(end))..in_chunk(end);
        self.chunk.segment(range).expect("a buffer lies within its chunk")
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the chunk keeps the bytes mapped, no other buffer overlaps them, and a queue
        // never lends a buffer that is posted.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.length as usize) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.length as usize) }
    }
}

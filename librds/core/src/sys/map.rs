//! Mappings of parts of the daemon's memfds, which are sealed against shrinking.
//!
//! The files are large and sparse, and a process maps only what it uses, so that it gets by under a
//! limit on its address space. It keeps no descriptor of them: a further part is mapped by way of one
//! that is mapped already.

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr};

use libc::c_void;
use rds_proto::memory::Span;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::param::page_size;

use super::last_error;
use crate::error::{self, Result};

/// The most that is mapped for a moment, on the way to a distant part of a file.
const LONGEST_STRIDE_BYTES: usize = 32 << 20;
/// A window's length is a multiple of this, which is a multiple of every page size.
const UNIT_BYTES: usize = 64 << 10;
/// The bits that are 0 in the address of any page. They hold a window's length, in units.
const UNITS_MASK: usize = 0xfff;
const GROWTH: usize = 8;
/// Enough for the board.
const MAX_WIDENINGS: usize = 3;

/// Whole pages of a file. They are left out of core dumps, and out of `mlockall` for the future:
/// either would bring them all into being, and locked ones would count against the program's limit.
#[derive(Debug)]
pub(crate) struct Map {
    start: NonNull<u8>,
    bytes: usize,
}

// SAFETY: the memory is reached only through `Span`, which is made for concurrent use, and through
// types that see to exclusive access.
unsafe impl Send for Map {}
// SAFETY: as above.
unsafe impl Sync for Map {}

fn mapped(call: &'static str, start: *mut c_void, bytes: usize) -> Result<Map> {
    match NonNull::new(start).filter(|_| start != libc::MAP_FAILED) {
        Some(start) => Ok(Map { start: start.cast(), bytes }),
        None => Err(match last_error(call) {
            error if [libc::ENOMEM, libc::EAGAIN].contains(&error.errno()) => error::NO_ROOM_TO_MAP,
            error => error,
        }),
    }
}

fn has_room_for_page() -> bool {
    // SAFETY: the mapping is new, and nothing else knows of it.
    unsafe {
        mm::mmap_anonymous(null_mut(), page_size(), ProtFlags::empty(), MapFlags::PRIVATE)
            .and_then(|page| mm::munmap(page, page_size()))
            .is_ok()
    }
}

impl Map {
    /// Maps `range` of `file`. Storing into a mapping that is not `writable` faults.
    pub fn of_file(file: BorrowedFd<'_>, range: Range<usize>, writable: bool) -> Result<Self> {
        let access = libc::PROT_READ | if writable { libc::PROT_WRITE } else { 0 };
        let map = |bytes: usize| {
            let (fd, offset) = (file.as_raw_fd(), range.start as libc::off_t);
            // SAFETY: a new mapping at an address of the kernel's choice disturbs no other memory.
            let start =
                unsafe { libc::mmap(null_mut(), bytes, access, libc::MAP_SHARED, fd, offset) };
            mapped("mmap", start, bytes)
        };
        let bytes = range.len().next_multiple_of(page_size());
        // A program that locks all it maps gets one page, which is unlocked and then grown. Where
        // `mremap` is refused, its mapping stays locked after all.
        static LOCKS_ALL: AtomicBool = AtomicBool::new(false);
        let plain = (!LOCKS_ALL.load(Relaxed)).then(|| map(bytes).ok()).flatten();
        let map = match plain.filter(|it| !it.is_locked()) {
            Some(map) => map,
            None => {
                let page = map(page_size())?;
                LOCKS_ALL.store(page.is_locked(), Relaxed);
                page.unlocked().resized(bytes).or_else(|_| map(bytes))?
            }
        };
        // SAFETY: the range is the new mapping, and the advice does not change its contents.
        let _ = unsafe { mm::madvise(map.start.as_ptr().cast(), bytes, Advice::LinuxDontDump) };
        Ok(map)
    }

    /// Maps `bytes` of the same file, from `distance` bytes after the start of this mapping. Valgrind
    /// and some sandboxes refuse.
    fn beside(&self, mut distance: usize, bytes: usize) -> Result<Self> {
        let page = page_size();
        // SAFETY: with an old size of 0 this leaves the shared mapping as it is, and makes another
        // of the same file at an address of the kernel's choice.
        let start =
            unsafe { libc::mremap(self.start.as_ptr().cast(), 0, page, libc::MREMAP_MAYMOVE) };
        let (mut map, mut stride) =
            (mapped("mremap", start, page)?.unlocked(), LONGEST_STRIDE_BYTES);
        while distance > 0 {
            stride = stride.min(distance);
            match map.resize(stride + page) {
                Ok(()) => {
                    // SAFETY: nothing refers to the pages of a mapping that is still being made.
                    unsafe {
                        libc::munmap(map.start.as_ptr().cast(), stride);
                        (map.start, map.bytes) = (map.start.add(stride), page);
                    }
                    distance -= stride;
                }
                Err(_) if stride > UNIT_BYTES => stride = (stride / 2).next_multiple_of(UNIT_BYTES),
                Err(error) => return Err(error),
            }
        }
        map.resized(bytes.next_multiple_of(page))
    }

    fn is_locked(&self) -> bool {
        // SAFETY: the advice does not change the contents of a shared mapping. A locked one refuses it.
        unsafe { mm::madvise(self.start.as_ptr().cast(), self.bytes, Advice::LinuxDontNeed) }
            .is_err()
    }

    /// A mapping that grows stays as locked or unlocked as it was.
    fn unlocked(self) -> Self {
        // Some sandboxes kill a process that calls `munlock`.
        if self.is_locked() {
            // SAFETY: the mapping is our own.
            let _ = unsafe { mm::munlock(self.start.as_ptr().cast(), self.bytes) };
        }
        self
    }

    fn resize(&mut self, bytes: usize) -> Result<()> {
        let old = self.start.as_ptr().cast();
        // SAFETY: the mapping is our own, and nothing borrows it.
        let start = unsafe { libc::mremap(old, self.bytes, bytes, libc::MREMAP_MAYMOVE) };
        std::mem::forget(std::mem::replace(self, mapped("mremap", start, bytes)?));
        Ok(())
    }

    fn resized(mut self, bytes: usize) -> Result<Self> {
        self.resize(bytes).map(|()| self)
    }

    #[inline(always)]
    pub fn span(&self) -> Span<'_> {
        // SAFETY: a mapping starts at a page.
        unsafe { std::hint::assert_unchecked(self.start.addr().get() & UNITS_MASK == 0) };
        // SAFETY: the mapping lasts as long as `self`. Whoever makes a plain reference into it keeps
        // every other user away from those bytes.
        unsafe { Span::from_raw(self.start, self.bytes) }
    }

    /// The start and the length in one word.
    fn to_tagged(&self) -> *mut u8 {
        self.start.as_ptr().map_addr(|start| start | (self.bytes / UNIT_BYTES))
    }
}

impl Drop for Map {
    fn drop(&mut self) {
        // SAFETY: this is our own mapping, and whatever points into it borrows `self`.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.bytes) };
    }
}

#[inline(always)]
fn untagged(tagged: *mut u8) -> (*mut u8, usize) {
    (tagged.map_addr(|word| word & !UNITS_MASK), (tagged.addr() & UNITS_MASK) * UNIT_BYTES)
}

/// The start of a part of a file, of which more is mapped as it is needed.
///
/// A wider mapping does not replace the narrower ones, which other threads may be using. Together
/// they are a fraction of its size. No lock is taken, so a fork may come at any moment.
#[derive(Debug)]
pub(crate) struct Window {
    first: Map,
    /// Tagged, as are those of `wider`, each of which is null or owns its mapping.
    widest: AtomicPtr<u8>,
    wider: [AtomicPtr<u8>; MAX_WIDENINGS],
    part: Range<usize>,
    writable: bool,
}

impl Window {
    /// Maps the first `first_bytes` of `part`. Its start and `first_bytes` are multiples of 64 KiB.
    pub fn new(
        file: BorrowedFd<'_>,
        part: Range<usize>,
        first_bytes: usize,
        writable: bool,
    ) -> Result<Self> {
        let part = part.start..part.end.next_multiple_of(UNIT_BYTES);
        let most_bytes =
            (first_bytes * GROWTH.pow(MAX_WIDENINGS as u32)).min(UNITS_MASK * UNIT_BYTES);
        assert!((part.start | first_bytes).is_multiple_of(UNIT_BYTES) && part.len() <= most_bytes);
        let first = Map::of_file(file, part.start..part.start + first_bytes, writable)?;
        let widest = AtomicPtr::new(first.to_tagged());
        Ok(Self { first, widest, wider: Default::default(), part, writable })
    }

    /// What was mapped at first.
    #[inline(always)]
    pub fn first(&self) -> Span<'_> {
        self.first.span()
    }

    /// All that is mapped now.
    #[inline(always)]
    pub fn widest(&self) -> Span<'_> {
        let (start, bytes) = untagged(self.widest.load(Acquire));
        // SAFETY: it is one of our mappings, and all last as long as `self`.
        unsafe { Span::from_raw(NonNull::new_unchecked(start), bytes) }
    }

    /// Whether the whole part is mapped.
    pub fn is_whole(&self) -> bool {
        self.widest().len() == self.part.len()
    }

    /// Maps `range` of the file, which does not start before this window's part. If that cannot be
    /// done without a descriptor, `file` is asked for one.
    pub fn map_other<F: std::os::fd::AsFd>(
        &self,
        range: Range<usize>,
        file: impl FnOnce() -> Result<F>,
    ) -> Result<Map> {
        self.first.beside(range.start - self.part.start, range.len()).or_else(|error| {
            // A refusal may look like a lack of room, but then one page is refused although it fits.
            let is_refused = error.errno() != libc::ENOMEM
                || self.first.beside(0, 1).is_err() && has_room_for_page();
            if is_refused {
                Map::of_file(file()?.as_fd(), range, self.writable)
            } else {
                Err(error)
            }
        })
    }

    /// Maps more of the part, unless all of it is mapped.
    pub fn widen<F: std::os::fd::AsFd>(&self, file: impl FnOnce() -> Result<F>) -> Result<()> {
        let mapped_bytes = self.widest().len();
        let sizes = (1..).map(|step| (self.first.bytes * GROWTH.pow(step)).min(self.part.len()));
        let Some((place, bytes)) = self.wider.iter().zip(sizes).find(|it| it.1 > mapped_bytes)
        else {
            return Ok(());
        };
        let map = self.map_other(self.part.start..self.part.start + bytes, file)?;
        let tagged = match place.compare_exchange(null_mut(), map.to_tagged(), AcqRel, Acquire) {
            Ok(_) => std::mem::ManuallyDrop::new(map).to_tagged(),
            Err(another_threads) => another_threads,
        };
        let widen = |now| (untagged(now).1 < bytes).then_some(tagged);
        let _ = self.widest.fetch_update(AcqRel, Acquire, widen);
        Ok(())
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        for (start, bytes) in self.wider.iter_mut().map(|place| untagged(*place.get_mut())) {
            drop(NonNull::new(start).map(|start| Map { start, bytes }));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::fd::{AsFd, FromRawFd};
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn each_wider_or_further_mapping_shows_its_own_part_of_the_file() {
        const MIB: usize = 1 << 20;
        // SAFETY: the name ends in a NUL, and the new descriptor has no other owner.
        let file = unsafe { File::from_raw_fd(libc::memfd_create(c"ring".as_ptr(), 0)) };
        for offset in (0..=100 * MIB).step_by(UNIT_BYTES) {
            file.write_all_at(&offset.to_ne_bytes(), offset as u64).unwrap();
        }
        let offsets = |span: Span<'_>| {
            [0, span.len() - UNIT_BYTES].map(|at| span.words(at, 1)[0].load(Relaxed) as usize)
        };
        let window = Window::new(file.as_fd(), MIB..5 * MIB, UNIT_BYTES, true).unwrap();
        let (narrow, reopen) = (window.widest(), || Ok(file.as_fd()));
        for end in [MIB + MIB / 2, 5 * MIB, 5 * MIB] {
            window.widen(reopen).unwrap();
            assert_eq!(offsets(window.widest()), [MIB, end - UNIT_BYTES]);
            assert_eq!(window.is_whole(), end == 5 * MIB);
        }
        assert_eq!(offsets(narrow), [MIB, MIB]);
        let far = window.map_other(99 * MIB..100 * MIB, reopen).unwrap();
        assert_eq!(offsets(far.span()), [99 * MIB, 100 * MIB - UNIT_BYTES]);
    }
}

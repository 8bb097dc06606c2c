//! Private pages in place of memfds.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};
use rds_proto::memory::Span;
use rdsd_store::layout::BLOCKS_OFFSET;
use rdsd_store::{Backing, Memory, State, Storage};

struct Pages(MmapRaw);

impl Backing for Pages {
    fn bytes(&self) -> Span<'_> {
        let start = NonNull::new(self.0.as_mut_ptr()).expect("a mapping is never at 0");
        // SAFETY: the mapping is writable, lasts as long as `self`, and is only reached by spans.
        unsafe { Span::from_raw(start, self.0.len()) }
    }

    fn discard(&self, range: Range<usize>) {
        let part = self.bytes().slice(range.start, range.len());
        // SAFETY: the range was just checked, and users of spans expect bytes to change under them.
        unsafe {
            self.0.unchecked_advise_range(UncheckedAdvice::DontNeed, range.start, part.len())
        }
        .expect("giving back our own pages");
    }
}

/// Zeros, whose pages exist only once they are touched.
pub fn zeroed(bytes: usize) -> Memory {
    let pages = MmapOptions::new().len(bytes).no_reserve_swap().map_anon().expect("mapping zeros");
    // A huge page would have to be cleared whole for the sake of a few words.
    let _ = pages.advise(memmap2::Advice::NoHugePage);
    Memory::new(Arc::new(Pages(pages.into())))
}

/// Room for a state with 256 MiB of blocks.
pub fn state_memory() -> Memory {
    zeroed(BLOCKS_OFFSET + (256 << 20))
}

/// An empty state with this incarnation.
pub fn storage(incarnation: u64) -> Storage {
    Storage::new(State::create(state_memory(), incarnation), 0)
}

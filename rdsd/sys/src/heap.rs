//! The heap under a limit on memory.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{self, Cursor, Write};

use super::Limit;

/// The allocator asks the kernel for up to this much more than it was asked for.
const PADDING_BYTES: u64 = 1 << 20;

/// The system's allocator. If a limit makes it fail, the process names the limit and exits. An abort
/// would name nothing, and would count against the stored state.
pub struct Heap;

// SAFETY: each call is passed on to `System` unchanged, and nothing here unwinds or allocates.
unsafe impl GlobalAlloc for Heap {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        checked(unsafe { System.alloc(layout) }, layout.size())
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        checked(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    #[inline]
    unsafe fn realloc(&self, old: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: as above.
        checked(unsafe { System.realloc(old, layout, bytes) }, bytes)
    }

    #[inline]
    unsafe fn dealloc(&self, old: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(old, layout) }
    }
}

#[inline]
fn checked(memory: *mut u8, bytes: usize) -> *mut u8 {
    if memory.is_null() {
        exit_if_limited(bytes as u64);
    }
    memory
}

#[cold]
fn exit_if_limited(bytes: u64) {
    let check = |limit: Limit| limit.check(bytes + PADDING_BYTES);
    let Err(shortfall) = check(Limit::AddressSpace).and(check(Limit::Data)) else { return };
    // The logger would allocate.
    let mut line = Cursor::new([0; 256]);
    let _ = writeln!(line, "rdsd is out of memory: {shortfall}");
    let _ = nix::unistd::write(io::stderr(), &line.get_ref()[..line.position() as usize]);
    // SAFETY: it runs no code of ours, and the state is made to outlive a death at any instruction.
    unsafe { libc::_exit(1) }
}

/// Has all threads share one heap. glibc would set 64 MiB of address space aside for each.
pub fn share_one_heap() {
    // SAFETY: it only sets one of the allocator's parameters.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
}

//! Which process the descriptor table describes.
//!
//! The child of a `vfork` shares its parent's memory but has descriptors of its own, so what it
//! closes and duplicates must not change the table. The child of a `fork` takes its copy over.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use super::table;

/// The owner's process id, in a page that the kernel wipes in every child with memory of its own.
/// That also catches `_Fork` and `clone`, which run no fork handlers.
static OWNER: AtomicPtr<AtomicU32> = AtomicPtr::new(null_mut());
static WITHOUT_PAGE: AtomicU32 = AtomicU32::new(0);

/// Whether the caller's descriptors are the ones that the table lists.
pub fn is_this_process() -> bool {
    let this = std::process::id();
    match word().compare_exchange(0, this, Relaxed, Relaxed) {
        Ok(_) => {
            table::forget_other_threads();
            true
        }
        Err(owner) => owner == this,
    }
}

fn word() -> &'static AtomicU32 {
    if OWNER.load(Acquire).is_null()
        && OWNER.compare_exchange(null_mut(), wiped_on_fork(), AcqRel, Acquire).is_ok()
    {
        // SAFETY: the handler is a function of this library, and libc drops it on `dlclose`.
        unsafe { libc::pthread_atfork(None, None, Some(take_over)) };
    }
    // SAFETY: the pointer was just set, to memory that is never unmapped.
    unsafe { &*OWNER.load(Acquire) }
}

/// Claims the table at once, before a `vfork` child of this child could.
extern "C" fn take_over() {
    word().store(0, Relaxed);
    is_this_process();
}

fn wiped_on_fork() -> *mut AtomicU32 {
    let bytes = size_of::<AtomicU32>();
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
    // SAFETY: a new anonymous mapping disturbs no other memory.
    let page = unsafe { libc::mmap(null_mut(), bytes, access, kind, -1, 0) };
    if page == libc::MAP_FAILED {
        return (&raw const WITHOUT_PAGE).cast_mut();
    }
    // SAFETY: the page is this function's own. If the kernel refuses, the fork handler remains.
    unsafe { libc::madvise(page, bytes, libc::MADV_WIPEONFORK) };
    page.cast()
}

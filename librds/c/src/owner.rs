//! Which process the descriptor table describes.
//!
//! The child of a `vfork` shares its parent's memory but has descriptors of its own, so what it
//! closes and duplicates must not change the table. The child of a `fork` takes its copy over.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};

static WITHOUT_PAGE: AtomicU32 = AtomicU32::new(0);

/// Whose table it is.
pub enum Ownership {
    /// It was already this process's.
    Kept,
    /// It had no owner, as after a fork, and now it is this process's.
    Taken,
    /// It belongs to another process that shares this memory.
    Foreign,
}

/// The id of the process that owns the table.
pub struct Owner {
    /// It is zero again in every child with memory of its own.
    process_id: AtomicPtr<AtomicU32>,
    fork_handler: extern "C" fn(),
}

impl Owner {
    /// `fork_handler` runs in the child of each fork that follows the first [`Owner::claim`].
    pub const fn new(fork_handler: extern "C" fn()) -> Self {
        Self { process_id: AtomicPtr::new(null_mut()), fork_handler }
    }

    /// Makes the calling process the owner, if there is none.
    pub fn claim(&self) -> Ownership {
        let this = std::process::id();
        match self.word().compare_exchange(0, this, Relaxed, Relaxed) {
            Ok(_) => Ownership::Taken,
            Err(owner) if owner == this => Ownership::Kept,
            Err(_) => Ownership::Foreign,
        }
    }

    /// Leaves the table without an owner, in case the kernel has not wiped the page.
    pub fn forget(&self) {
        self.word().store(0, Relaxed);
    }

    fn word(&self) -> &AtomicU32 {
        let place = &self.process_id;
        if place.load(Acquire).is_null()
            && place.compare_exchange(null_mut(), wiped_on_fork(), AcqRel, Acquire).is_ok()
        {
            // SAFETY: the handler is a function of this library, and libc drops it on `dlclose`.
            unsafe { libc::pthread_atfork(None, None, Some(self.fork_handler)) };
        }
        // SAFETY: the pointer was just set, to memory that is never unmapped.
        unsafe { &*place.load(Acquire) }
    }
}

fn wiped_on_fork() -> *mut AtomicU32 {
    std::ptr::from_ref(rds_client::word_wiped_on_fork().unwrap_or(&WITHOUT_PAGE)).cast_mut()
}

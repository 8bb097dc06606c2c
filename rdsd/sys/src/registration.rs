//! Registers shared memory with an HCA.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use rds_verbs::{MemoryRegion, ProtectionDomain, RemoteAccess};
use rdsd_store::Memory;

/// Registers `range` of `memory` for READs and WRITEs. Panics unless it lies within the memory.
pub fn register_memory(
    domain: &Arc<ProtectionDomain>,
    memory: &Memory,
    range: Range<usize>,
    access: RemoteAccess,
) -> rds_verbs::Result<MemoryRegion> {
    let part = memory.bytes().slice(range.start, range.len());
    let start = NonNull::new(part.as_ptr()).expect("a span never starts at 0");
    let part = NonNull::slice_from_raw_parts(start, part.len());
    // SAFETY: the region owns a clone of `memory`, which keeps the bytes mapped. They are lent only
    // as a `Span`, which makes no plain reference and expects others to write at any time.
    unsafe { MemoryRegion::shared(domain, part, Arc::new(memory.clone()), access) }
}

//! Memory that others share, and the records that may be laid over it.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use rds_proto::memory::{Overlay, Span};

use crate::layout::{
    Field, FormerPeer, PathsRecord, RedoRecord, Root, SessionRecord, SocketRecord,
};

/// What keeps some shared memory in being: a mapped file in the daemon, plain pages in tests.
pub trait Backing: Send + Sync + 'static {
    /// All the bytes.
    fn bytes(&self) -> Span<'_>;

    /// Gives back the pages of `range`. They read as zeros afterwards.
    fn discard(&self, range: Range<usize>);
}

/// A counted reference to shared memory. Reaching its bytes costs no call to its [`Backing`].
#[derive(Clone)]
pub struct Memory {
    span: Span<'static>,
    backing: Arc<dyn Backing>,
}

impl Memory {
    /// The memory of `backing`.
    pub fn new(backing: Arc<dyn Backing>) -> Self {
        let bytes = backing.bytes();
        let start = NonNull::new(bytes.as_ptr()).expect("a span never starts at 0");
        // SAFETY: the span is valid for as long as the backing is borrowed. Our `Arc` keeps it
        // alive, in place and free of exclusive borrows, and the span is only lent through `self`.
        Self { span: unsafe { Span::from_raw(start, bytes.len()) }, backing }
    }

    /// All the bytes.
    #[inline(always)]
    pub fn bytes(&self) -> Span<'_> {
        self.span
    }

    /// Gives back the pages of `range`. They read as zeros afterwards.
    pub fn discard(&self, range: Range<usize>) {
        self.backing.discard(range);
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Memory({} bytes)", self.span.len())
    }
}

// SAFETY: a field is an array of atomic integers.
unsafe impl<T, const N: usize> Overlay for Field<T, N> {}
// SAFETY: it consists of fields.
unsafe impl Overlay for Root {}
// SAFETY: it consists of atomic integers.
unsafe impl Overlay for RedoRecord {}
// SAFETY: it consists of fields.
unsafe impl Overlay for SocketRecord {}
// SAFETY: it consists of fields.
unsafe impl Overlay for SessionRecord {}
// SAFETY: it consists of fields.
unsafe impl Overlay for FormerPeer {}
// SAFETY: it consists of fields.
unsafe impl Overlay for PathsRecord {}

//! Bounds-checked access to memory that another process or a device may change at any time.
//!
//! No Rust reference to plain bytes of such memory is ever made. Words are atomics, and payload
//! is only copied, so whatever the other side does can garble data but cannot break memory safety.
//!
//! The copies are not atomic, so two threads of one process must not copy to the same bytes at
//! once, nor one to them and one from them. A ring's lock and cursors see to that. Memory that an
//! application's threads may share, as a region is, must be reached through [`Span::words`].
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

/// A type that may be laid over shared memory.
///
/// # Safety
///
/// The type must consist only of atomic integers, so that every bit pattern is valid and may
/// change behind a shared reference.
pub unsafe trait Overlay: Sync {}

// SAFETY: an atomic integer.
unsafe impl Overlay for AtomicU64 {}
// SAFETY: an array adds nothing to its elements.
unsafe impl<T: Overlay, const N: usize> Overlay for [T; N] {}
// SAFETY: every field, however deep, is an atomic integer.
#[cfg(not(loom))]
unsafe impl Overlay for crate::client::Header {}
// SAFETY: as above.
#[cfg(not(loom))]
unsafe impl Overlay for crate::client::Board {}

/// Like [`ptr::copy`], but if the ranges overlap, the bytes that arrive may be garbled. A short copy is
/// made in line, since calling libc would cost more than it does.
///
/// # Safety
///
/// As for [`ptr::copy`].
#[inline(always)]
pub unsafe fn copy(source: *const u8, target: *mut u8, len: usize) {
    /// Copies the first and the last `N` bytes, which covers up to twice that.
    #[inline(always)]
    unsafe fn both_ends<const N: usize>(source: *const u8, target: *mut u8, len: usize) {
        // SAFETY: the caller's promise, and `len` is at least `N`.
        unsafe {
            ptr::copy(source, target, N);
            ptr::copy(source.add(len - N), target.add(len - N), N);
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        match len {
            32..=64 => both_ends::<32>(source, target, len),
            16..32 => both_ends::<16>(source, target, len),
            65..=128 => both_ends::<64>(source, target, len),
            _ => ptr::copy(source, target, len),
        }
    }
}

/// Shared bytes that may be read and written.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    start: NonNull<u8>,
    len: usize,
    memory: PhantomData<&'a AtomicU64>,
}

// SAFETY: a span already assumes that others use the memory concurrently.
unsafe impl Send for Span<'_> {}
// SAFETY: as above.
unsafe impl Sync for Span<'_> {}

impl<'a> Span<'a> {
    /// Views a mapping.
    ///
    /// # Safety
    ///
    /// `len` bytes at `start` must stay mapped for `'a`, writable unless nothing is stored through
    /// the span, and no reference to plain data may cover them while the span writes.
    #[inline(always)]
    pub unsafe fn from_raw(start: NonNull<u8>, len: usize) -> Self {
        Self { start, len, memory: PhantomData }
    }

    /// Views ordinary memory, for tests and fuzzing.
    pub fn from_words(words: &'a [AtomicU64]) -> Self {
        Self { start: NonNull::from(words).cast(), len: size_of_val(words), memory: PhantomData }
    }

    /// The length in bytes.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether the length is 0.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The first byte's address.
    #[inline(always)]
    pub fn as_ptr(self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// A part of the span. Panics if it does not lie within.
    #[inline(always)]
    pub fn slice(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset, "outside the span");
        // SAFETY: the offset is within the span, as just checked.
        Self { start: unsafe { self.start.add(offset) }, len, memory: PhantomData }
    }

    /// The structure at `offset`. Panics if it is outside the span or misaligned.
    #[inline(always)]
    pub fn overlay<T: Overlay>(self, offset: usize) -> &'a T {
        let place = self.slice(offset, size_of::<T>()).start.cast::<T>();
        assert!(place.is_aligned(), "misaligned overlay");
        // SAFETY: the place is in bounds, aligned and mapped for 'a, and `T` is only atomics.
        unsafe { place.as_ref() }
    }

    /// The start of a board. Panics if the span is misaligned, or ends before the first map.
    #[cfg(not(loom))]
    #[inline(always)]
    pub fn board(self) -> &'a crate::client::BoardPrefix {
        use crate::client::{BOARD_HOSTS, Board, BoardPrefix, PortMap};
        type Bare = Board<[PortMap; 0]>;
        const { assert!(size_of::<PortMap>().is_multiple_of(align_of::<Bare>())) };
        assert!(self.len >= size_of::<Bare>() && self.start.cast::<Bare>().is_aligned());
        let maps = ((self.len - size_of::<Bare>()) / size_of::<PortMap>()).min(BOARD_HOSTS);
        // SAFETY: as in `overlay`. Each map adds exactly its own size to that of a bare board.
        unsafe { &*(ptr::slice_from_raw_parts(self.as_ptr(), maps) as *const BoardPrefix) }
    }

    /// `count` words from `offset`. Panics as [`Span::overlay`] does.
    #[inline(always)]
    pub fn words(self, offset: usize, count: usize) -> &'a [AtomicU64] {
        let first = self.slice(offset, count.saturating_mul(8)).start.cast::<AtomicU64>();
        assert!(first.is_aligned(), "misaligned words");
        // SAFETY: as in `overlay`.
        unsafe { std::slice::from_raw_parts(first.as_ptr(), count) }
    }

    /// Overwrites the span with `source`. Panics if their lengths differ.
    #[inline(always)]
    pub fn copy_from<'s>(self, source: impl Into<View<'s>>) {
        let source = source.into().0;
        assert_eq!(source.len, self.len, "lengths differ");
        // SAFETY: both ranges are mapped and `len` long, and this one is writable.
        unsafe { copy(source.as_ptr(), self.as_ptr(), self.len) }
    }

    /// The same bytes, to be read only.
    #[inline(always)]
    pub fn view(self) -> View<'a> {
        View(self)
    }
}

/// Bytes to copy from: shared memory, or an ordinary slice.
#[derive(Clone, Copy, Debug)]
pub struct View<'a>(Span<'a>);

impl View<'_> {
    /// The length in bytes.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.len
    }

    /// Whether the length is 0.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.0.len == 0
    }

    /// The first byte's address.
    #[inline(always)]
    pub fn as_ptr(self) -> *const u8 {
        self.0.as_ptr()
    }

    /// A part of the view. Panics if it does not lie within.
    #[inline(always)]
    pub fn slice(self, offset: usize, len: usize) -> Self {
        Self(self.0.slice(offset, len))
    }

    /// Copies the bytes out. Panics if the lengths differ.
    #[inline(always)]
    pub fn copy_to(self, target: &mut [u8]) {
        assert_eq!(target.len(), self.len(), "lengths differ");
        // SAFETY: both ranges are valid and equally long, and `target` is exclusive.
        unsafe { copy(self.as_ptr(), target.as_mut_ptr(), self.len()) }
    }

    /// Copies the bytes to the end of `target`.
    #[inline(always)]
    pub fn append_to(self, target: &mut Vec<u8>) {
        target.reserve(self.len());
        // SAFETY: the room was just reserved, and the copy initialises all that the length gains.
        unsafe {
            let end = target.as_mut_ptr().add(target.len());
            ptr::copy_nonoverlapping(self.as_ptr(), end, self.len());
            target.set_len(target.len() + self.len());
        }
    }
}

impl<'a> From<&'a [u8]> for View<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        // The span stays private to the view, which never writes.
        Self(Span { start: NonNull::from(bytes).cast(), len: bytes.len(), memory: PhantomData })
    }
}

impl<'a> From<Span<'a>> for View<'a> {
    #[inline(always)]
    fn from(span: Span<'a>) -> Self {
        Self(span)
    }
}

//! A typed value in consecutive words of the state.

use std::marker::PhantomData;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::crash;

/// How a value is stored in `N` words.
pub trait Encoding<const N: usize> {
    /// The stored form.
    fn to_words(self) -> [u64; N];

    /// The inverse of [`Encoding::to_words`]. Any words give some value.
    fn from_words(words: [u64; N]) -> Self;
}

/// A stored `T`. One of several words changes only through a [`Journal`](crate::Journal).
#[repr(transparent)]
pub struct Field<T, const N: usize> {
    pub(crate) words: [AtomicU64; N],
    value: PhantomData<fn() -> T>,
}

impl<T: Encoding<N>, const N: usize> Field<T, N> {
    /// The value.
    #[inline]
    pub fn load(&self) -> T {
        T::from_words(self.words.each_ref().map(|word| word.load(Acquire)))
    }

    /// Writes a field of a record that is not in use yet, so that a crash half way does no harm.
    pub(crate) fn initialise(&self, value: T) {
        self.words.iter().zip(value.to_words()).for_each(|(word, bits)| word.store(bits, Release));
    }
}

impl<T: Encoding<1>> Field<T, 1> {
    /// Writes the value, after all earlier writes. A single word needs no journal.
    #[inline]
    pub fn store(&self, value: T) {
        self.initialise(value);
        crash::step();
    }
}

impl Field<u64, 1> {
    /// Raises a high-water mark. Several threads may do so at once.
    pub fn raise(&self, at_least: u64) {
        self.words[0].fetch_max(at_least, Release);
    }
}

impl Encoding<1> for u64 {
    #[inline]
    fn to_words(self) -> [u64; 1] {
        [self]
    }

    #[inline]
    fn from_words([word]: [u64; 1]) -> Self {
        word
    }
}

impl Encoding<1> for bool {
    fn to_words(self) -> [u64; 1] {
        [self.into()]
    }

    fn from_words([word]: [u64; 1]) -> Self {
        word != 0
    }
}

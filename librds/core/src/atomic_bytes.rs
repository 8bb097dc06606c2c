//! Copies bytes to and from memory that other threads may be copying at the same time.
//!
//! Two plain copies that overlap would be a data race, and so would atomic accesses of different
//! sizes. So every access here is to a whole, aligned, atomic word.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

const WORD_BYTES: usize = size_of::<u64>();

/// How many of `length` bytes at `offset` come before the first word boundary.
fn leading_bytes(offset: usize, length: usize) -> usize {
    (offset.next_multiple_of(WORD_BYTES) - offset).min(length)
}

/// Copies `bytes` to `offset`. They must fit.
pub fn store(words: &[AtomicU64], offset: usize, bytes: &[u8]) {
    let (head, rest) = bytes.split_at(leading_bytes(offset, bytes.len()));
    let (whole, tail) = rest.as_chunks::<WORD_BYTES>();
    store_within_word(words, offset, head);
    let first = (offset + head.len()) / WORD_BYTES;
    for (word, chunk) in words[first..][..whole.len()].iter().zip(whole) {
        word.store(u64::from_ne_bytes(*chunk), Relaxed);
    }
    store_within_word(words, offset + bytes.len() - tail.len(), tail);
}

/// Changes part of a word in one atomic step, since somebody else may be writing the rest of it.
fn store_within_word(words: &[AtomicU64], offset: usize, bytes: &[u8]) {
    if !bytes.is_empty() {
        let _ = words[offset / WORD_BYTES].fetch_update(Relaxed, Relaxed, |word| {
            let mut merged = word.to_ne_bytes();
            merged[offset % WORD_BYTES..][..bytes.len()].copy_from_slice(bytes);
            Some(u64::from_ne_bytes(merged))
        });
    }
}

/// Fills `bytes` from `offset`. The words must reach that far.
pub fn load(words: &[AtomicU64], offset: usize, bytes: &mut [u8]) {
    let end = offset + bytes.len();
    let (head, rest) = bytes.split_at_mut(leading_bytes(offset, bytes.len()));
    let (whole, tail) = rest.as_chunks_mut::<WORD_BYTES>();
    load_within_word(words, offset, head);
    let first = (offset + head.len()) / WORD_BYTES;
    for (word, chunk) in words[first..][..whole.len()].iter().zip(whole) {
        *chunk = word.load(Relaxed).to_ne_bytes();
    }
    load_within_word(words, end - tail.len(), tail);
}

fn load_within_word(words: &[AtomicU64], offset: usize, bytes: &mut [u8]) {
    if !bytes.is_empty() {
        let word = words[offset / WORD_BYTES].load(Relaxed).to_ne_bytes();
        bytes.copy_from_slice(&word[offset % WORD_BYTES..][..bytes.len()]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_of_any_offset_and_length_touches_exactly_its_bytes() {
        let source: Vec<u8> = (1..=32).collect();
        for start in 0..=32 {
            for end in start..=32 {
                let words = [u64::MAX; 4].map(AtomicU64::new);
                store(&words, start, &source[start..end]);
                let mut expected = [0xff; 32];
                expected[start..end].copy_from_slice(&source[start..end]);
                let stored = words.each_ref().map(|word| word.load(Relaxed).to_ne_bytes());
                assert_eq!(stored.concat(), expected);

                let mut loaded = vec![0; end - start];
                load(&words, start, &mut loaded);
                assert_eq!(loaded, source[start..end]);
            }
        }
    }
}

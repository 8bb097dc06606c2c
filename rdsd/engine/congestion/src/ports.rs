//! A set of ports, in the words of a congestion map. Words that are zero take no room.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rds_proto::wire::MAP_BYTES;

#[derive(Debug, Default)]
pub struct Ports(BTreeMap<usize, u64>);

impl Ports {
    fn of_words(words: impl Iterator<Item = u64>) -> Self {
        Self(words.enumerate().filter(|&(_, word)| word != 0).collect())
    }

    pub fn of_map(map: &[u8; MAP_BYTES]) -> Self {
        Self::of_words(map.as_chunks().0.iter().map(|bytes| u64::from_le_bytes(*bytes)))
    }

    pub fn of_row(row: &[AtomicU64]) -> Self {
        Self::of_words(row.iter().map(|word| word.load(Relaxed)))
    }

    /// Writes the set into a `map` that is all zeros.
    pub fn write(&self, map: &mut [u8]) {
        let words = map.as_chunks_mut().0;
        self.0.iter().for_each(|(&index, word)| words[index] = word.to_le_bytes());
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn word(&self, index: usize) -> u64 {
        self.0.get(&index).copied().unwrap_or(0)
    }

    /// The indices of the words that are not zero.
    pub fn indices(&self) -> impl Iterator<Item = usize> {
        self.0.keys().copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = u16> {
        self.0.iter().flat_map(|(&index, &word)| bits(index, word))
    }

    /// Adds the ports of `other`.
    pub fn include(&mut self, other: &Self) {
        other.0.iter().for_each(|(&index, word)| *self.0.entry(index).or_default() |= word);
    }

    /// Adds or removes a port, and says whether that is a change.
    pub fn set(&mut self, port: u16, is_in: bool) -> bool {
        let (index, bit) = (index_of(port), 1 << (port % 64));
        let before = self.word(index);
        let after = if is_in { before | bit } else { before & !bit };
        match after {
            0 => self.0.remove(&index),
            word => self.0.insert(index, word),
        };
        after != before
    }
}

/// Which word of a map a port is in.
pub fn index_of(port: u16) -> usize {
    usize::from(port / 64)
}

/// The ports of the set bits in a map's `index`th word.
pub fn bits(index: usize, word: u64) -> impl Iterator<Item = u16> {
    let nonzero = |rest: u64| (rest != 0).then_some(rest);
    std::iter::successors(nonzero(word), move |rest| nonzero(rest & (rest - 1)))
        .map(move |rest| (index * 64) as u16 + rest.trailing_zeros() as u16)
}

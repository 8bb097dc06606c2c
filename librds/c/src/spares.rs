//! Staging memory that is kept for later offers and transfers.

use std::time::Duration;

/// Pieces of memory, oldest first, each with its length and the [time](rds_client::now) from which it
/// may be used.
pub struct Spares<M>(Vec<(M, usize, Duration)>);

impl<M> Default for Spares<M> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<M> Spares<M> {
    pub fn add(&mut self, memory: M, length: usize, usable_at: Duration) {
        self.0.push((memory, length, usable_at));
    }

    /// Gives back a piece that was not used, so that it is the next to be taken.
    pub fn put_back(&mut self, memory: M, length: usize) {
        self.0.insert(0, (memory, length, Duration::ZERO));
    }

    /// Takes a piece of this length that is usable at `time`.
    pub fn take(&mut self, length: usize, time: Duration) -> Option<M> {
        let index = self.0.iter().position(|&(_, bytes, from)| bytes == length && from <= time)?;
        Some(self.0.remove(index).0)
    }

    /// Takes the oldest piece that is usable at `time`, if those together exceed `kept_bytes`.
    pub fn take_surplus(&mut self, kept_bytes: usize, time: Duration) -> Option<M> {
        let mut usable =
            self.0.iter().filter(|(.., from)| *from <= time).map(|(_, bytes, _)| *bytes);
        let oldest = usable.next()?;
        (oldest + usable.sum::<usize>() > kept_bytes).then(|| self.take(oldest, time))?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piece_is_neither_reused_nor_freed_before_its_time() {
        let (mut spares, now) = (Spares::default(), rds_client::now());
        let later = now + Duration::from_millis(1);
        for (name, length, usable_at) in
            [('a', 8, later), ('b', 4, now), ('c', 8, now), ('d', 4, now)]
        {
            spares.add(name, length, usable_at);
        }
        assert_eq!([(); 2].map(|()| spares.take(8, now)), [Some('c'), None]);
        assert_eq!([(); 2].map(|()| spares.take_surplus(4, now)), [Some('b'), None]);
        assert_eq!(spares.take(8, later), Some('a'));
    }
}

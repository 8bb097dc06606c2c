//! What the messages hold.

use std::fmt;
use std::str::FromStr;

use rds::MAX_MESSAGE_BYTES;
use rds_text::units::exact_size;

use crate::words::message_size;

/// The least and the most bytes in a message.
#[derive(Clone, Copy, Debug)]
pub struct Sizes(usize, usize);

impl FromStr for Sizes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (least, most) = text.split_once('-').or(text.split_once("..")).unwrap_or((text, text));
        let (least, most) = (message_size(least)?, message_size(most)?);
        Ok(Self(least.min(most), least.max(most)))
    }
}

impl fmt::Display for Sizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match [self.0, self.1].map(|bytes| exact_size(bytes as u64)) {
            [least, most] if least == most => f.write_str(&least),
            [least, most] => write!(f, "{least} to {most}"),
        }
    }
}

/// Each message is a random slice of one buffer of random bytes. So a message costs nothing to
/// make, and its echo is checked by comparing it with that slice.
#[derive(Debug)]
pub struct Workload {
    sizes: Sizes,
    noise: Vec<u8>,
}

impl Workload {
    pub fn new(sizes: Sizes) -> Self {
        let mut noise = vec![0; 2 * MAX_MESSAGE_BYTES];
        fastrand::fill(&mut noise);
        Self { sizes, noise }
    }

    pub fn longest_bytes(&self) -> usize {
        self.sizes.1
    }

    /// Picks a message. Its size is spread evenly over the powers of two in the range, because with
    /// a uniform choice nearly all messages would be large.
    pub fn message(&self, random: &mut fastrand::Rng) -> &[u8] {
        let Sizes(least, most) = self.sizes;
        let spread = most - least;
        let bits = random.u32(..=usize::BITS - spread.leading_zeros());
        let length = least + random.usize((1 << bits) / 2..1 << bits).min(spread);
        &self.noise[random.usize(..MAX_MESSAGE_BYTES)..][..length]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_reach_both_ends_of_their_range_and_never_pass_them() {
        for (text, ends) in [("0-1M", (0, 1 << 20)), ("64", (64, 64)), ("5K-4K", (4096, 5120))] {
            let (workload, mut random) =
                (Workload::new(text.parse().unwrap()), fastrand::Rng::with_seed(1));
            let lengths: Vec<_> = (0..2000).map(|_| workload.message(&mut random).len()).collect();
            assert_eq!(
                (lengths.iter().min(), lengths.iter().max()),
                (Some(&ends.0), Some(&ends.1))
            );
        }
    }
}

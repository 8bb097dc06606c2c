//! What each message of a stream must be. Both ends work it out from the seed, so a lost,
//! repeated, reordered or damaged message of any size, even an empty one, is noticed.

use std::net::SocketAddr;
use std::sync::LazyLock;

/// The largest RDS message.
pub const LARGEST_BYTES: usize = 1 << 20;

/// Sizes at which some layer changes its behaviour. A mixed stream opens with them.
const EDGES: [usize; 14] = [
    0,
    1,
    7,
    48,
    4048,
    4095,
    4096,
    4097,
    8192,
    65_535,
    65_537,
    0,
    LARGEST_BYTES - 1,
    LARGEST_BYTES,
];

const END_MARK: &[u8; 16] = b"end of a stream:";

/// Payloads are windows on this noise, which costs far less than making each afresh.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; 2 * LARGEST_BYTES];
    fastrand::Rng::with_seed(0).fill(&mut noise);
    noise
});

/// How a stream's message sizes are drawn.
#[derive(Clone, Copy, Debug)]
pub enum Sizes {
    /// The edge cases, then 0 to 1 MiB with each power of two equally likely: 70 KiB on average.
    Mixed,
    /// 0 to this many bytes, with each power of two equally likely.
    UpTo(usize),
    /// Always this many bytes.
    Fixed(usize),
}

/// The messages that one socket sends to another.
#[derive(Clone, Copy, Debug)]
pub struct Script {
    key: u64,
    sizes: Sizes,
}

impl Script {
    /// The script of the stream from one socket to another.
    pub fn new(seed: u64, sizes: Sizes, from: SocketAddr, to: SocketAddr) -> Self {
        let names = format!("{} {} {} {}", from.ip(), from.port(), to.ip(), to.port());
        let mix = |key: u64, byte: u8| fastrand::Rng::with_seed(key ^ u64::from(byte)).u64(..);
        Self { key: names.bytes().fold(seed, mix), sizes }
    }

    fn noise(&self, index: u64) -> &'static [u8] {
        let mut random =
            fastrand::Rng::with_seed(self.key ^ index.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let mut up_to = |most: usize| {
            let ceiling = 1 << random.u32(0..=most.next_power_of_two().ilog2());
            random.usize(0..=most.min(ceiling))
        };
        let length = match self.sizes {
            Sizes::Mixed => {
                EDGES.get(index as usize).copied().unwrap_or_else(|| up_to(LARGEST_BYTES))
            }
            Sizes::UpTo(most) => up_to(most),
            Sizes::Fixed(length) => length,
        };
        &NOISE[random.usize(..LARGEST_BYTES)..][..length]
    }

    /// Writes message `index` into `message`: as much of its index as fits, then noise.
    pub fn write(&self, index: u64, message: &mut Vec<u8>) {
        message.clear();
        message.extend_from_slice(self.noise(index));
        let head = message.len().min(8);
        message[..head].copy_from_slice(&index.to_le_bytes()[..head]);
    }

    /// Checks every byte of what should be message `index`.
    pub fn check(&self, index: u64, message: &[u8]) -> Result<(), String> {
        let noise = self.noise(index);
        let head = message.len().min(8);
        if message.len() != noise.len() || message[..head] != index.to_le_bytes()[..head] {
            let claim = message.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
            return Err(format!(
                "expected message {index} of {} bytes, got {} bytes numbered {claim:?}",
                noise.len(),
                message.len()
            ));
        }
        if message[head..] == noise[head..] {
            return Ok(());
        }
        let at = (head..).find(|&at| message[at] != noise[at]).expect("a byte differs");
        Err(format!("message {index} of {} bytes is damaged from byte {at}", message.len()))
    }
}

/// The message that follows the last of `count`.
pub(super) fn end_mark(count: u64) -> Vec<u8> {
    [END_MARK.as_slice(), &count.to_le_bytes()].concat()
}

/// The count in an end mark.
pub(super) fn parse_end_mark(message: &[u8]) -> Option<u64> {
    Some(u64::from_le_bytes(message.strip_prefix(END_MARK)?.try_into().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn script(from_port: u16) -> Script {
        let at = |port| SocketAddr::from(([127, 0, 0, 1], port));
        Script::new(1, Sizes::Mixed, at(from_port), at(9))
    }

    #[test]
    fn only_the_right_message_passes() {
        let mut message = Vec::new();
        for index in 0..200 {
            script(1).write(index, &mut message);
            assert_eq!(script(1).check(index, &message), Ok(()));
            if let Some(last) = message.len().checked_sub(1) {
                assert!(script(1).check(index + 1, &message).is_err());
                assert!(last < 16 || script(2).check(index, &message).is_err());
                assert!(script(1).check(index, &message[..last]).is_err());
                message[last] ^= 1;
                assert!(script(1).check(index, &message).is_err());
            }
        }
    }
}

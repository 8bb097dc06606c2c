//! Registers the chunks of an HCA's pools of frames.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use rds_verbs::{Buffer, HUGE_PAGE_BYTES, Pages, ProtectionDomain};
use rdsd_queues::FrameSource;

use super::memlock::{self, Memlock, PinError};

/// A [`Buffer`] as the data path knows it.
pub struct Frame(pub Buffer);

impl Deref for Frame {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Frame {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl rdsd_queues::Frame for Frame {
    fn stride_bytes(frame_bytes: usize) -> usize {
        Buffer::stride_bytes(frame_bytes)
    }

    fn chunk_id(&self) -> usize {
        self.0.chunk_id()
    }
}

/// The source of one pool's frames.
pub struct Chunks {
    pub domain: Arc<ProtectionDomain>,
    pub pages: Pages,
    /// The device's limit on a memory region.
    pub largest_bytes: usize,
    /// Why ordinary pages are used although huge ones were asked for.
    pub huge_page_error: Option<rds_verbs::Error>,
}

impl FrameSource for Chunks {
    type Frame = Frame;
    type Error = PinError;

    fn chunk_bytes(&self, wanted_bytes: usize) -> usize {
        let unit_bytes = if self.pages == Pages::Huge { HUGE_PAGE_BYTES } else { 1 };
        wanted_bytes.next_multiple_of(unit_bytes).min(self.largest_bytes)
    }

    fn can_spare(&self, bytes: usize) -> bool {
        Memlock::read().is_none_or(|memlock| memlock.can_spare(bytes as u64))
    }

    fn register(&mut self, bytes: usize, frame_bytes: usize) -> Result<Vec<Frame>, PinError> {
        rdsd_sys::check_room_to_map(bytes)?;
        let allocate = |pages| Buffer::allocate(&self.domain, bytes, frame_bytes, pages);
        let huge = self.pages == Pages::Huge && bytes.is_multiple_of(HUGE_PAGE_BYTES);
        let chunk = match huge.then(|| allocate(Pages::Huge)) {
            Some(Ok(chunk)) => chunk,
            other => {
                let chunk = allocate(Pages::Normal)
                    .map_err(|error| memlock::explain(error, bytes as u64))?;
                if let Some(Err(error)) = other {
                    self.huge_page_error = Some(error);
                }
                chunk
            }
        };
        Ok(chunk.into_iter().map(Frame).collect())
    }
}

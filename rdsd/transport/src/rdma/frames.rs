//! Pools of frames, which are registered buffers for one SEND or one receive.
//!
//! A pool grows by chunks, each of which is one memory region. Workers take frames and give them
//! back. Registering is slow, so only the conductor does that.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rds_proto::wire::{FRAME_BYTES, WIDE_BYTES};
use rds_verbs::{Buffer, HUGE_PAGE_BYTES, Pages, ProtectionDomain};

use super::Wake;
use super::memlock::{self, Memlock, PinError};

/// The size of a pool's first chunks. A later one is a quarter of the pool, so that there are few.
pub const MIN_CHUNK_BYTES: usize = 256 << 10;
const MAX_CHUNK_BYTES: usize = 4 << 20;
/// For how many scans no worker must have taken frames before free chunks are given back.
const QUIET_SCANS: u32 = 10;

/// Why a new link cannot have its frames.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum PoolError {
    /// The pool has reached the size that this configuration key allows.
    #[error("the pool is used up: raise {setting}")]
    UsedUp { setting: &'static str },
    /// Another chunk could not be registered.
    #[error(transparent)]
    Pin(#[from] PinError),
}

/// The size of a pool's frames, and how the pool grows.
#[derive(Clone, Copy)]
pub struct Kind {
    frame_bytes: usize,
    /// The smallest chunk, of which all others are a multiple.
    chunk_bytes: usize,
    /// With fewer free frames than this, a worker asks for another chunk.
    low_water_frames: usize,
    /// Links work without these frames, so the pool grows only while it would leave at least its
    /// own size unused under the memlock limit.
    is_optional: bool,
}

impl Kind {
    /// Frames of a header and one fragment.
    pub const ORDINARY: Self = Self {
        frame_bytes: FRAME_BYTES,
        chunk_bytes: MIN_CHUNK_BYTES,
        low_water_frames: 32,
        is_optional: false,
    };
    /// Wide receives.
    pub const WIDE: Self = Self {
        frame_bytes: WIDE_BYTES,
        chunk_bytes: 1 << 20,
        low_water_frames: 1,
        is_optional: true,
    };

    /// What one frame takes of a chunk.
    fn stride_bytes(self) -> usize {
        Buffer::stride_bytes(self.frame_bytes)
    }
}

/// The free frames of a pool, and what workers and the conductor tell each other about them.
struct FreeList {
    free: Vec<Buffer>,
    /// How many frames the pool has, free or in use.
    frames: usize,
    /// Busy links get frames only while fewer than this are in use. The rest are for new links.
    ceiling_frames: usize,
    /// A worker has asked the conductor for another chunk.
    wants_chunk: bool,
    /// The scans since a worker last took frames.
    quiet_scans: u32,
}

/// The workers' side of a pool.
pub struct Frames {
    kind: Kind,
    list: Mutex<FreeList>,
    wake: Wake,
}

impl Frames {
    /// Passes up to `count` frames to a link that can do without them. Never waits for more.
    pub fn take_spare(&self, count: usize, each: impl FnMut(Buffer)) {
        let mut list = self.list.lock();
        let allowed = list.ceiling_frames.saturating_sub(list.frames - list.free.len());
        let left = list.free.len().saturating_sub(count.min(allowed));
        list.free.drain(left..).for_each(each);
        list.quiet_scans = 0;
        if (left < self.kind.low_water_frames || allowed < count) && !list.wants_chunk {
            list.wants_chunk = true;
            drop(list);
            (self.wake)();
        }
    }

    /// Takes frames back.
    pub fn give(&self, frames: impl IntoIterator<Item = Buffer>) {
        self.list.lock().free.extend(frames);
    }
}

/// The conductor's side of a pool.
pub struct FramePool {
    frames: Arc<Frames>,
    domain: Arc<ProtectionDomain>,
    /// The setting that gives `limit_bytes`.
    setting: &'static str,
    limit_bytes: usize,
    largest_chunk_bytes: usize,
    pages: Pages,
    /// Why huge pages were given up.
    huge_page_error: Option<rds_verbs::Error>,
    /// The size of each chunk, by its id.
    chunks: HashMap<usize, usize>,
    registered_bytes: usize,
    /// Busy links were refused a chunk, and will be until the next scan.
    refused: bool,
}

impl FramePool {
    /// An empty pool.
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        kind: Kind,
        setting: &'static str,
        limit_bytes: u64,
        region_limit_bytes: u64,
        pages: Pages,
        wake: &Wake,
    ) -> Self {
        let list = FreeList {
            free: Vec::new(),
            frames: 0,
            ceiling_frames: usize::MAX,
            wants_chunk: false,
            quiet_scans: 0,
        };
        Self {
            frames: Arc::new(Frames { kind, list: Mutex::new(list), wake: wake.clone() }),
            domain: domain.clone(),
            setting,
            limit_bytes: usize::try_from(limit_bytes).unwrap_or(usize::MAX),
            largest_chunk_bytes: region_limit_bytes.min(MAX_CHUNK_BYTES as u64) as usize,
            pages,
            huge_page_error: None,
            chunks: HashMap::new(),
            registered_bytes: 0,
            refused: false,
        }
    }

    /// The side that links keep.
    pub fn frames(&self) -> &Arc<Frames> {
        &self.frames
    }

    /// The bytes pinned.
    pub fn registered_bytes(&self) -> u64 {
        self.registered_bytes as u64
    }

    /// The bytes of the frames that links hold.
    pub fn used_bytes(&self) -> u64 {
        let list = self.frames.list.lock();
        ((list.frames - list.free.len()) * self.frames.kind.stride_bytes()) as u64
    }

    /// The most that it registers.
    pub fn limit_bytes(&self) -> u64 {
        self.limit_bytes as u64
    }

    /// Why it uses ordinary pages although huge ones were asked for.
    pub fn huge_page_error(&self) -> Option<rds_verbs::Error> {
        self.huge_page_error
    }

    /// Takes the frames that a new link cannot do without, registering more if it must.
    pub fn take(&mut self, count: usize) -> Result<Vec<Buffer>, PoolError> {
        let mut list = self.frames.list.lock();
        if let Some(left) = list.free.len().checked_sub(count) {
            return Ok(list.free.split_off(left));
        }
        drop(list);
        let room_bytes = self.limit_bytes.saturating_sub(self.registered_bytes);
        if room_bytes < count * self.frames.kind.stride_bytes() {
            return Err(PoolError::UsedUp { setting: self.setting });
        }
        let usual_bytes = self.next_chunk_bytes().min(room_bytes);
        let mut chunk = self
            .register(usual_bytes)
            .or_else(|_| self.register(MIN_CHUNK_BYTES.min(room_bytes)))?;
        let taken = chunk.split_off(chunk.len().saturating_sub(count));
        self.frames.give(chunk);
        Ok(taken)
    }

    /// Registers a chunk if a worker asked for one and the limits can spare it.
    pub fn refill(&mut self) {
        if self.refused || !self.frames.list.lock().wants_chunk {
            return;
        }
        let (memlock, kind) = (Memlock::read(), self.frames.kind);
        let affordable = |&bytes: &usize| {
            let total_bytes = self.registered_bytes + bytes;
            let (limit_bytes, left_bytes) = match kind.is_optional {
                true => (self.limit_bytes, total_bytes),
                false => (self.limit_bytes / 4 * 3, 0),
            };
            total_bytes <= limit_bytes
                && memlock.is_none_or(|memlock| memlock.can_spare((bytes + left_bytes) as u64))
        };
        let bytes = [self.next_chunk_bytes(), kind.chunk_bytes].into_iter().find(affordable);
        let chunk = bytes.and_then(|bytes| self.register(bytes).ok());
        self.refused = chunk.is_none();
        let mut list = self.frames.list.lock();
        list.ceiling_frames =
            if self.refused { list.ceiling_frames.min(list.frames) } else { usize::MAX };
        // While it stays set, workers do not wake the conductor again.
        list.wants_chunk = self.refused;
        list.free.extend(chunk.into_iter().flatten());
    }

    /// Called about once a second: lets workers ask again, and gives back unused chunks.
    pub fn scan(&mut self) {
        let mut list = self.frames.list.lock();
        if std::mem::take(&mut self.refused) {
            list.wants_chunk = false;
        }
        list.quiet_scans = (list.quiet_scans + 1) % QUIET_SCANS;
        if list.quiet_scans != 0 || self.chunks.len() < 2 {
            return;
        }
        let mut free_frames = HashMap::<usize, usize>::new();
        list.free.iter().for_each(|frame| *free_frames.entry(frame.chunk_id()).or_default() += 1);
        let (mut left_frames, kind) = (list.free.len(), self.frames.kind);
        self.chunks.retain(|id, bytes| {
            let frames = *bytes / kind.stride_bytes();
            let unused = free_frames.get(id) == Some(&frames);
            let keep = !unused || left_frames < frames + kind.low_water_frames;
            if !keep {
                left_frames -= frames;
                self.registered_bytes -= *bytes;
            }
            keep
        });
        let is_unused = |frame: &mut Buffer| !self.chunks.contains_key(&frame.chunk_id());
        let unused: Vec<Buffer> = list.free.extract_if(.., is_unused).collect();
        list.frames -= unused.len();
        // Deregistering is slow, so workers must not wait for it.
        drop(list);
        drop(unused);
    }

    fn next_chunk_bytes(&self) -> usize {
        let unit =
            if self.pages == Pages::Huge { HUGE_PAGE_BYTES } else { self.frames.kind.chunk_bytes };
        (self.registered_bytes / 4).max(1).next_multiple_of(unit).min(self.largest_chunk_bytes)
    }

    fn register(&mut self, bytes: usize) -> Result<Vec<Buffer>, PinError> {
        let frame_bytes = self.frames.kind.frame_bytes;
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
        self.chunks.extend(chunk.first().map(|frame| (frame.chunk_id(), bytes)));
        self.registered_bytes += bytes;
        let mut list = self.frames.list.lock();
        list.frames += chunk.len();
        // The list gets room for every frame now, so that no worker allocates when it gives some
        // back.
        let absent_frames = list.frames - list.free.len();
        list.free.reserve(absent_frames);
        Ok(chunk)
    }
}

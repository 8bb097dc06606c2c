//! Pools of registered frames. Workers take and give; only the conductor registers.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rds_proto::wire::{FRAME_BYTES, WIDE_BYTES};
use rds_verbs::{Buffer, HUGE_PAGE_BYTES, Pages, ProtectionDomain};

use super::Wake;
use super::memlock::{self, Memlock};

/// The first chunks. Later ones are a quarter of the pool, so that there are few.
pub const MIN_CHUNK_BYTES: usize = 256 << 10;
const MAX_CHUNK_BYTES: usize = 4 << 20;
/// For how many scans no worker must have taken frames before free chunks are given back.
const QUIET_SCANS: u32 = 10;

/// What a pool holds.
#[derive(Clone, Copy)]
pub struct Kind {
    frame_bytes: usize,
    /// The smallest chunk, of which all others are a multiple.
    chunk_bytes: usize,
    /// With fewer free frames than this, a worker asks for another chunk.
    low_water_frames: usize,
    /// Links work without these, so the pool leaves as much of the memlock limit as it takes.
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

struct Shelf {
    free: Vec<Buffer>,
    /// Free or not.
    frames: usize,
    /// Busy links get frames only while fewer than this are in use. The rest are for new links.
    ceiling_frames: usize,
    wants_chunk: bool,
    quiet_scans: u32,
}

/// The workers' side of a pool.
pub struct Frames {
    kind: Kind,
    shelf: Mutex<Shelf>,
    wake: Wake,
}

impl Frames {
    /// Passes up to `count` frames to a link that can do without them. Never waits for more.
    pub fn take_spare(&self, count: usize, each: impl FnMut(Buffer)) {
        let mut shelf = self.shelf.lock();
        let allowed = shelf.ceiling_frames.saturating_sub(shelf.frames - shelf.free.len());
        let left = shelf.free.len().saturating_sub(count.min(allowed));
        shelf.free.drain(left..).for_each(each);
        shelf.quiet_scans = 0;
        if (left < self.kind.low_water_frames || allowed < count) && !shelf.wants_chunk {
            shelf.wants_chunk = true;
            drop(shelf);
            (self.wake)();
        }
    }

    /// Takes frames back.
    pub fn give(&self, frames: impl IntoIterator<Item = Buffer>) {
        self.shelf.lock().free.extend(frames);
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
    huge_page_error: Option<String>,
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
        let shelf = Shelf {
            free: Vec::new(),
            frames: 0,
            ceiling_frames: usize::MAX,
            wants_chunk: false,
            quiet_scans: 0,
        };
        Self {
            frames: Arc::new(Frames { kind, shelf: Mutex::new(shelf), wake: wake.clone() }),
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
        let shelf = self.frames.shelf.lock();
        ((shelf.frames - shelf.free.len()) * self.frames.kind.stride_bytes()) as u64
    }

    /// The most that it registers.
    pub fn limit_bytes(&self) -> u64 {
        self.limit_bytes as u64
    }

    /// Why it uses ordinary pages although huge ones were asked for.
    pub fn huge_page_error(&self) -> Option<&str> {
        self.huge_page_error.as_deref()
    }

    /// Takes the frames that a new link cannot do without, registering more if it must.
    pub fn take(&mut self, count: usize) -> Result<Vec<Buffer>, String> {
        let mut shelf = self.frames.shelf.lock();
        if let Some(left) = shelf.free.len().checked_sub(count) {
            return Ok(shelf.free.split_off(left));
        }
        drop(shelf);
        let room_bytes = self.limit_bytes.saturating_sub(self.registered_bytes);
        if room_bytes < count * self.frames.kind.stride_bytes() {
            return Err(format!("the pool is used up: raise {}", self.setting));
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
        if self.refused || !self.frames.shelf.lock().wants_chunk {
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
        let mut shelf = self.frames.shelf.lock();
        shelf.ceiling_frames =
            if self.refused { shelf.ceiling_frames.min(shelf.frames) } else { usize::MAX };
        // While it stays set, workers do not wake the conductor again.
        shelf.wants_chunk = self.refused;
        shelf.free.extend(chunk.into_iter().flatten());
    }

    /// Called about once a second: lets workers ask again, and gives back unused chunks.
    pub fn scan(&mut self) {
        let mut shelf = self.frames.shelf.lock();
        if std::mem::take(&mut self.refused) {
            shelf.wants_chunk = false;
        }
        shelf.quiet_scans = (shelf.quiet_scans + 1) % QUIET_SCANS;
        if shelf.quiet_scans != 0 || self.chunks.len() < 2 {
            return;
        }
        let mut free_frames = HashMap::<usize, usize>::new();
        shelf.free.iter().for_each(|frame| *free_frames.entry(frame.chunk_id()).or_default() += 1);
        let (mut left_frames, kind) = (shelf.free.len(), self.frames.kind);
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
        let unused: Vec<Buffer> = shelf.free.extract_if(.., is_unused).collect();
        shelf.frames -= unused.len();
        // Deregistering is slow, so workers must not wait for it.
        drop(shelf);
        drop(unused);
    }

    fn next_chunk_bytes(&self) -> usize {
        let unit =
            if self.pages == Pages::Huge { HUGE_PAGE_BYTES } else { self.frames.kind.chunk_bytes };
        (self.registered_bytes / 4).max(1).next_multiple_of(unit).min(self.largest_chunk_bytes)
    }

    fn register(&mut self, bytes: usize) -> Result<Vec<Buffer>, String> {
        let frame_bytes = self.frames.kind.frame_bytes;
        let allocate = |pages| Buffer::allocate(&self.domain, bytes, frame_bytes, pages);
        let huge = self.pages == Pages::Huge && bytes.is_multiple_of(HUGE_PAGE_BYTES);
        let chunk = match huge.then(|| allocate(Pages::Huge)) {
            Some(Ok(chunk)) => chunk,
            other => {
                let chunk = allocate(Pages::Normal)
                    .map_err(|error| memlock::explain(&error, bytes as u64))?;
                if let Some(Err(error)) = other {
                    self.huge_page_error = Some(error.to_string());
                }
                chunk
            }
        };
        self.chunks.extend(chunk.first().map(|frame| (frame.chunk_id(), bytes)));
        self.registered_bytes += bytes;
        let mut shelf = self.frames.shelf.lock();
        shelf.frames += chunk.len();
        // So that no worker allocates when it gives frames back.
        let absent_frames = shelf.frames - shelf.free.len();
        shelf.free.reserve(absent_frames);
        Ok(chunk)
    }
}

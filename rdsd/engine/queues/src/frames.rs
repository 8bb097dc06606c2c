//! Pools of frames, which are registered buffers for one SEND or one receive.
//!
//! A pool grows by chunks, each of which is one memory region. Workers take frames and give them
//! back. Registering is slow, so only the conductor does that.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rds_proto::wire::{FRAME_BYTES, WIDE_BYTES};

use crate::{Frame, FrameSource};

/// Has the conductor look at its pools soon.
pub type Wake = Arc<dyn Fn() + Send + Sync>;

/// The size of a pool's first chunks. A later one is a quarter of the pool, so that there are few.
pub const MIN_CHUNK_BYTES: usize = 256 << 10;
const MAX_CHUNK_BYTES: usize = 4 << 20;
/// For how many scans no worker must have taken frames before free chunks are given back.
const QUIET_SCANS: u32 = 10;

/// Why a new link cannot have its frames.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum PoolError<E> {
    /// The pool has reached the size that this configuration key allows.
    #[error("the pool is used up: raise {setting}")]
    UsedUp {
        /// The key.
        setting: &'static str,
    },
    /// Another chunk could not be registered.
    #[error(transparent)]
    Pin(E),
}

/// The size of a pool's frames, and how the pool grows.
#[derive(Clone, Copy)]
pub struct Kind {
    frame_bytes: usize,
    /// The smallest chunk, of which all others are a multiple.
    chunk_bytes: usize,
    /// With fewer free frames than this, another chunk is registered.
    low_water_frames: usize,
    /// Links work without these frames, so the pool grows only while it would leave at least its
    /// own size unused under the memlock limit.
    is_optional: bool,
}

impl Kind {
    /// Frames of a header and one fragment. Enough are kept free to fill a queue, since a burst would
    /// be over before more were registered.
    pub const ORDINARY: Self = Self {
        frame_bytes: FRAME_BYTES,
        chunk_bytes: MIN_CHUNK_BYTES,
        low_water_frames: 128,
        is_optional: false,
    };
    /// Wide receives.
    pub const WIDE: Self = Self {
        frame_bytes: WIDE_BYTES,
        chunk_bytes: 1 << 20,
        low_water_frames: 1,
        is_optional: true,
    };
}

/// The free frames of a pool, and what workers and the conductor tell each other about them.
struct FreeList<F> {
    free: Vec<F>,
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
pub struct Frames<F> {
    kind: Kind,
    list: Mutex<FreeList<F>>,
    wake: Wake,
}

impl<F> Frames<F> {
    /// Passes up to `count` frames to a link that can do without them. Never waits for more.
    pub fn take_spare(&self, count: usize, each: impl FnMut(F)) {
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

    /// Whether the last chunk that was asked for was registered.
    pub fn can_grow(&self) -> bool {
        self.list.lock().ceiling_frames == usize::MAX
    }

    /// Takes frames back.
    pub fn give(&self, frames: impl IntoIterator<Item = F>) {
        self.list.lock().free.extend(frames);
    }
}

/// The conductor's side of a pool.
pub struct FramePool<S: FrameSource> {
    /// What registers its chunks.
    pub source: S,
    frames: Arc<Frames<S::Frame>>,
    /// The setting that gives `limit_bytes`.
    setting: &'static str,
    limit_bytes: usize,
    /// The size of each chunk, by its id.
    chunks: BTreeMap<usize, usize>,
    registered_bytes: usize,
    /// Busy links were refused a chunk, and will be until the next scan.
    refused: bool,
}

impl<S: FrameSource> FramePool<S> {
    pub(crate) fn new(
        source: S,
        kind: Kind,
        setting: &'static str,
        limit_bytes: u64,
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
            source,
            setting,
            limit_bytes: usize::try_from(limit_bytes).unwrap_or(usize::MAX),
            chunks: BTreeMap::new(),
            registered_bytes: 0,
            refused: false,
        }
    }

    /// The side that links keep.
    pub(crate) fn frames(&self) -> &Arc<Frames<S::Frame>> {
        &self.frames
    }

    /// The bytes pinned.
    pub fn registered_bytes(&self) -> u64 {
        self.registered_bytes as u64
    }

    /// The bytes of the frames that links hold.
    pub fn used_bytes(&self) -> u64 {
        let list = self.frames.list.lock();
        ((list.frames - list.free.len()) * self.stride_bytes()) as u64
    }

    /// The most that it registers.
    pub fn limit_bytes(&self) -> u64 {
        self.limit_bytes as u64
    }

    fn stride_bytes(&self) -> usize {
        S::Frame::stride_bytes(self.frames.kind.frame_bytes)
    }

    /// Takes the frames that a new link cannot do without, registering more if it must.
    pub(crate) fn take(&mut self, count: usize) -> Result<Vec<S::Frame>, PoolError<S::Error>> {
        let mut list = self.frames.list.lock();
        list.wants_chunk |= list.free.len() < count + self.frames.kind.low_water_frames;
        if let Some(left) = list.free.len().checked_sub(count) {
            return Ok(list.free.split_off(left));
        }
        drop(list);
        let room_bytes = self.limit_bytes.saturating_sub(self.registered_bytes);
        if room_bytes < count * self.stride_bytes() {
            return Err(PoolError::UsedUp { setting: self.setting });
        }
        let usual_bytes = self.next_chunk_bytes().min(room_bytes);
        let mut chunk = self
            .register(usual_bytes)
            .or_else(|_| self.register(MIN_CHUNK_BYTES.min(room_bytes)))
            .map_err(PoolError::Pin)?;
        let taken = chunk.split_off(chunk.len().saturating_sub(count));
        self.frames.give(chunk);
        Ok(taken)
    }

    /// Registers chunks for as long as they are wanted and the limits can spare them.
    pub(crate) fn refill(&mut self) {
        while !self.refused && self.frames.list.lock().wants_chunk {
            self.add_spare_chunk();
        }
    }

    fn add_spare_chunk(&mut self) {
        let kind = self.frames.kind;
        let affordable = |&bytes: &usize| {
            let total_bytes = self.registered_bytes + bytes;
            let (limit_bytes, left_bytes) = match kind.is_optional {
                true => (self.limit_bytes, total_bytes),
                false => (self.limit_bytes / 4 * 3, 0),
            };
            total_bytes <= limit_bytes && self.source.can_spare(bytes + left_bytes)
        };
        let bytes = [self.next_chunk_bytes(), kind.chunk_bytes].into_iter().find(affordable);
        let chunk = bytes.and_then(|bytes| self.register(bytes).ok());
        self.refused = chunk.is_none();
        let mut list = self.frames.list.lock();
        list.ceiling_frames =
            if self.refused { list.ceiling_frames.min(list.frames) } else { usize::MAX };
        list.free.extend(chunk.into_iter().flatten());
        // While it stays set, workers do not wake the conductor again.
        list.wants_chunk = self.refused || list.free.len() < kind.low_water_frames;
    }

    /// Called about once a second: lets workers ask again, and gives back unused chunks.
    pub(crate) fn scan(&mut self) {
        let mut list = self.frames.list.lock();
        if std::mem::take(&mut self.refused) {
            list.wants_chunk = false;
        }
        list.quiet_scans = (list.quiet_scans + 1) % QUIET_SCANS;
        if list.quiet_scans != 0 || self.chunks.len() < 2 {
            return;
        }
        let mut free_frames = BTreeMap::<usize, usize>::new();
        list.free.iter().for_each(|frame| *free_frames.entry(frame.chunk_id()).or_default() += 1);
        let (mut left_frames, kind, stride_bytes) =
            (list.free.len(), self.frames.kind, self.stride_bytes());
        self.chunks.retain(|id, bytes| {
            let frames = *bytes / stride_bytes;
            let unused = free_frames.get(id) == Some(&frames);
            let keep = !unused || left_frames < frames + kind.low_water_frames;
            if !keep {
                left_frames -= frames;
                self.registered_bytes -= *bytes;
            }
            keep
        });
        let is_unused = |frame: &mut S::Frame| !self.chunks.contains_key(&frame.chunk_id());
        let unused: Vec<_> = list.free.extract_if(.., is_unused).collect();
        list.frames -= unused.len();
        // Deregistering is slow, so workers must not wait for it.
        drop(list);
        drop(unused);
    }

    fn next_chunk_bytes(&self) -> usize {
        let quarter_bytes = (self.registered_bytes / 4).clamp(1, MAX_CHUNK_BYTES);
        self.source.chunk_bytes(quarter_bytes.next_multiple_of(self.frames.kind.chunk_bytes))
    }

    fn register(&mut self, bytes: usize) -> Result<Vec<S::Frame>, S::Error> {
        let chunk = self.source.register(bytes, self.frames.kind.frame_bytes)?;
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

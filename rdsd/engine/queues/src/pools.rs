//! The three pools of one HCA.

use std::sync::Arc;

use crate::frames::{FramePool, Frames, Kind, PoolError, Wake};
use crate::receiver::ReceivePools;
use crate::sender::RESERVED_FRAMES;
use crate::{FrameSource, IDLE_RECEIVES, Rdma};

/// The conductor's side of an HCA's pools.
#[allow(missing_docs, reason = "the names say it")]
pub struct Pools<S: FrameSource> {
    pub send: FramePool<S>,
    pub receive: FramePool<S>,
    pub wide: FramePool<S>,
}

/// The frames that a new link cannot do without. Those that are left return to their pools when this
/// is dropped.
pub struct FirstFrames<F: crate::Frame> {
    pub(crate) sends: Vec<F>,
    pub(crate) receives: Vec<F>,
    pub(crate) send_pool: Arc<Frames<F>>,
    pub(crate) receive_pools: ReceivePools<F>,
}

impl<F: crate::Frame> Drop for FirstFrames<F> {
    fn drop(&mut self) {
        self.send_pool.give(self.sends.drain(..));
        self.receive_pools.ordinary.give(self.receives.drain(..));
    }
}

impl<S: FrameSource> Pools<S> {
    /// Empty pools. Workers call `wake` to have [`Pools::refill`] called.
    pub fn new(settings: &Rdma, source: impl Fn() -> S, wake: &Wake) -> Self {
        let pool = |kind, setting, bytes| FramePool::new(source(), kind, setting, bytes, wake);
        Self {
            send: pool(Kind::ORDINARY, "rdma.send_pool", settings.send_pool_bytes),
            receive: pool(Kind::ORDINARY, "rdma.receive_pool", settings.receive_pool_bytes),
            wide: pool(Kind::WIDE, "rdma.wide_pool", settings.wide_pool_bytes),
        }
    }

    /// Takes the frames of a new link, registering more if it must.
    pub fn first_frames(&mut self) -> Result<FirstFrames<S::Frame>, PoolError<S::Error>> {
        let [send_pool, ordinary, wide] =
            [&self.send, &self.receive, &self.wide].map(|pool| Arc::clone(pool.frames()));
        let mut first = FirstFrames {
            sends: self.send.take(RESERVED_FRAMES)?,
            receives: Vec::new(),
            send_pool,
            receive_pools: ReceivePools { ordinary, wide },
        };
        first.receives = self.receive.take(IDLE_RECEIVES)?;
        Ok(first)
    }

    /// Registers the chunks that have been asked for.
    pub fn refill(&mut self) {
        [&mut self.send, &mut self.receive, &mut self.wide].into_iter().for_each(FramePool::refill);
    }

    /// Lets the pools shrink. Call it about once a second.
    pub fn scan(&mut self) {
        [&mut self.send, &mut self.receive, &mut self.wide].into_iter().for_each(FramePool::scan);
    }
}

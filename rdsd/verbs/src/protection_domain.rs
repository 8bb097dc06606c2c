//! A protection domain.

use std::ptr::NonNull;
use std::sync::Arc;

use rdma_sys::ibv_pd;

use crate::Context;
use crate::error::{Result, non_null};

/// The queue pairs and memory regions that may be used together.
pub struct ProtectionDomain {
    raw: NonNull<ibv_pd>,
    context: Arc<Context>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for ProtectionDomain {}
// SAFETY: as above.
unsafe impl Sync for ProtectionDomain {}

impl ProtectionDomain {
    /// Allocates one.
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = non_null("ibv_alloc_pd", unsafe { rdma_sys::ibv_alloc_pd(context.raw()) })?;
        Ok(Arc::new(Self { raw, context: context.clone() }))
    }

    /// Its device.
    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    pub(crate) fn raw(&self) -> *mut ibv_pd {
        self.raw.as_ptr()
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // SAFETY: its regions and queue pairs keep it alive, so none is left.
        unsafe { rdma_sys::ibv_dealloc_pd(self.raw()) };
    }
}

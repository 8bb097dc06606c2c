//! Registered memory.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use rdma_sys::{ibv_access_flags as Access, ibv_mr, ibv_sge};

use crate::ProtectionDomain;
use crate::error::{Result, non_null};

/// RDS gives a peer 32 bits of an offer's address, so that is the real one modulo this. mlx4 chooses
/// the size of its pages, up to this, by the real address. It reaches the wrong memory if the two
/// differ within such a page.
const OFFER_ADDRESS_MODULUS: u64 = 1 << 31;

/// What peers may do to a region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteAccess {
    /// RDMA READ from it.
    pub read: bool,
    /// RDMA WRITE to it.
    pub write: bool,
}

/// A stretch of a region for the HCA to read.
///
/// It does not borrow the bytes: the HCA sends whatever they hold when it gets to them, and
/// fails the work request if the region is gone by then.
#[derive(Clone, Copy, Debug, Default)]
pub struct Segment {
    address: u64,
    length: u32,
    key: u32,
}

impl Segment {
    pub(crate) fn to_sge(self) -> ibv_sge {
        ibv_sge { addr: self.address, length: self.length, lkey: self.key }
    }

    pub(crate) fn is_empty(self) -> bool {
        self.length == 0
    }
}

/// Memory that is pinned and known to one HCA. Each counts against `RLIMIT_MEMLOCK`; past that
/// limit, registration fails with ENOMEM.
pub struct MemoryRegion {
    raw: NonNull<ibv_mr>,
    length: usize,
    /// The address by which work requests, local and remote, name the first byte.
    iova: u64,
    local_key: u32,
    _owner: Arc<dyn Send + Sync>,
    _domain: Arc<ProtectionDomain>,
}

// SAFETY: libibverbs is thread-safe, and the memory is never reached through this type.
unsafe impl Send for MemoryRegion {}
// SAFETY: as above.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// Registers memory that the HCA may only read, and only for local work requests.
    /// `owner` keeps it mapped. The kernel refuses a range that is not.
    pub fn for_sending(
        domain: &Arc<ProtectionDomain>,
        memory: NonNull<[u8]>,
        owner: Arc<dyn Send + Sync>,
    ) -> Result<Self> {
        // SAFETY: with no access flags, nothing can write through the region.
        unsafe { Self::register(domain, memory, owner, memory.addr().get() as u64, Access(0)) }
    }

    /// Registers memory for RDMA READ and WRITE. Peers address it from [`Self::remote_address`].
    /// If they have no access that is the real address, which some providers use with the CPU.
    ///
    /// # Safety
    /// `owner` keeps `memory` mapped, and while the region exists no reference points into it,
    /// other than to atomics: the HCA may write at any time.
    pub unsafe fn shared(
        domain: &Arc<ProtectionDomain>,
        memory: NonNull<[u8]>,
        owner: Arc<dyn Send + Sync>,
        remote: RemoteAccess,
    ) -> Result<Self> {
        let mut access = Access::IBV_ACCESS_LOCAL_WRITE;
        if remote.read {
            access |= Access::IBV_ACCESS_REMOTE_READ;
        }
        if remote.write {
            access |= Access::IBV_ACCESS_REMOTE_WRITE;
        }
        let address = memory.addr().get() as u64;
        let iova =
            if remote.read || remote.write { address % OFFER_ADDRESS_MODULUS } else { address };
        // SAFETY: the caller's promise.
        unsafe { Self::register(domain, memory, owner, iova, access) }
    }

    /// # Safety
    /// Nothing relies on `memory` staying unchanged while the HCA can write to it.
    pub(crate) unsafe fn register(
        domain: &Arc<ProtectionDomain>,
        memory: NonNull<[u8]>,
        owner: Arc<dyn Send + Sync>,
        iova: u64,
        access: Access,
    ) -> Result<Self> {
        let (start, length) = (memory.as_ptr().cast(), memory.len());
        // SAFETY: the domain is alive, the kernel checks the range, and the caller answers for
        // writes.
        let raw = non_null("ibv_reg_mr", unsafe {
            rdma_sys::ibv_reg_mr_iova(domain.raw(), start, length, iova, access.0 as i32)
        })?;
        Ok(Self {
            raw,
            length,
            iova,
            // SAFETY: registered just now.
            local_key: unsafe { raw.as_ref() }.lkey,
            _owner: owner,
            _domain: domain.clone(),
        })
    }

    /// The bytes that it covers.
    pub fn size_bytes(&self) -> usize {
        self.length
    }

    /// The R_Key to give a peer. It is valid on every queue pair of the protection domain.
    pub fn remote_key(&self) -> u32 {
        // SAFETY: the region is registered, and the field never changes.
        unsafe { (*self.raw.as_ptr()).rkey }
    }

    /// The address by which a peer names the first byte.
    pub fn remote_address(&self) -> u64 {
        self.iova
    }

    /// Names a range of offsets, if it lies within the region.
    pub fn segment(&self, range: Range<usize>) -> Option<Segment> {
        let length = u32::try_from(range.end.checked_sub(range.start)?).ok()?;
        (range.end <= self.length).then(|| Segment {
            address: self.iova + range.start as u64,
            length,
            key: self.local_key,
        })
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: registered by `register`. The owner is dropped after this.
        unsafe { rdma_sys::ibv_dereg_mr(self.raw.as_ptr()) };
    }
}

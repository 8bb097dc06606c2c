//! An open device. Contexts are librdmacm's own, so that they match those of CM ids.

use std::fs::File;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rdma_sys::{ibv_context, ibv_device_attr, ibv_port_attr, ibv_port_state};

use crate::error::{Error, Result, check, non_null, set_nonblocking};
use crate::{CmChannel, CmId, DeviceId};

/// What a device can do.
#[derive(Clone, Copy, Debug)]
pub struct DeviceLimits {
    /// Work requests in one queue.
    pub work_requests: u32,
    /// Segments in one work request.
    pub segments: u32,
    /// Entries in one completion queue.
    pub completions: u32,
    /// Bytes in one memory region.
    pub region_bytes: u64,
    /// RDMA READs that a queue pair serves at once.
    pub responder_resources: u8,
    /// RDMA READs that a queue pair has outstanding at once.
    pub initiator_depth: u8,
    /// Physical ports, numbered from 1.
    pub ports: u8,
}

/// The logical state of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortState {
    /// No link.
    Down,
    /// A link that the subnet manager has not yet activated.
    Init,
    /// Configured, and about to be activated.
    Armed,
    /// Carries traffic.
    Active,
}

impl PortState {
    /// Its name in status. Scripts rely on these words.
    pub fn name(self) -> &'static str {
        match self {
            Self::Down => "down",
            Self::Init => "init",
            Self::Armed => "armed",
            Self::Active => "active",
        }
    }
}

/// What a port is plugged into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkLayer {
    /// InfiniBand.
    InfiniBand,
    /// RoCE.
    Ethernet,
}

impl LinkLayer {
    /// Its name in status. Scripts rely on these words.
    pub fn name(self) -> &'static str {
        match self {
            Self::InfiniBand => "infiniband",
            Self::Ethernet => "ethernet",
        }
    }
}

/// A port as it was when queried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    /// From 1.
    pub number: u8,
    /// Its state.
    pub state: PortState,
    /// Its link layer.
    pub link_layer: LinkLayer,
    /// The active MTU.
    pub mtu_bytes: u32,
    /// The active rate, roughly.
    pub gigabits_per_second: u32,
}

/// The rate that a port's codes for its width and its speed stand for.
fn gigabits_per_second(width: u8, speed: u8) -> u32 {
    let lanes = match width {
        2 => 4,
        4 => 8,
        8 => 12,
        16 => 2,
        _ => 1,
    };
    // One bit for each generation, from SDR to NDR.
    lanes * [2, 5, 10, 10, 14, 25, 50, 100][speed.max(1).ilog2() as usize]
}

struct List(NonNull<*mut ibv_context>);

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: it came from rdma_get_devices, and its `Context` is gone.
        unsafe { rdma_sys::rdma_free_devices(self.0.as_ptr()) }
    }
}

/// What holds librdmacm's reference count on a context.
enum Anchor {
    List { _list: List },
    Id { _id: CmId },
}

/// An open device.
pub struct Context {
    raw: NonNull<ibv_context>,
    removed: AtomicBool,
    _anchor: Anchor,
}

// SAFETY: libibverbs is thread-safe. The anchor is only ever dropped, and an anchoring id shares
// its channel with nothing.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// Opens a listed device. If *any* device cannot be opened, librdmacm fails here or, from
    /// version 44 at least, gives that one up for good. [`Context::serving`] opens only one.
    ///
    /// Keep one `Context` per device: its asynchronous events go to whichever asks first.
    pub fn open(device: DeviceId) -> Result<Arc<Self>> {
        let mut count = 0;
        // SAFETY: `count` is writable.
        let raw = unsafe { rdma_sys::rdma_get_devices(&mut count) };
        let list = List(non_null("rdma_get_devices", raw)?);
        // SAFETY: the list has `count` entries.
        let contexts = unsafe { std::slice::from_raw_parts(raw, count as usize) };
        let found = contexts.iter().filter_map(|&context| NonNull::new(context)).find(|context| {
            // SAFETY: the list keeps each context open.
            unsafe { DeviceId::of((*context.as_ptr()).device) == device }
        });
        let raw = found.ok_or_else(|| Error::new("rdma_get_devices", libc::ENODEV))?;
        Self::new(raw, Anchor::List { _list: list })
    }

    /// Opens the device that serves a local address, whose port should be 0.
    pub fn serving(address: SocketAddr) -> Result<Arc<Self>> {
        let id = CmId::new(&CmChannel::new()?, 0)?;
        id.bind(address)?;
        let raw = id.context().ok_or_else(|| Error::new("rdma_bind_addr", libc::ENODEV))?;
        Self::new(raw, Anchor::Id { _id: id })
    }

    fn new(raw: NonNull<ibv_context>, anchor: Anchor) -> Result<Arc<Self>> {
        let context = Self { raw, removed: AtomicBool::new(false), _anchor: anchor };
        set_nonblocking(context.as_raw_fd())?;
        Ok(Arc::new(context))
    }

    pub(crate) fn raw(&self) -> *mut ibv_context {
        self.raw.as_ptr()
    }

    /// The device's identity.
    pub fn device(&self) -> DeviceId {
        // SAFETY: the context is open.
        unsafe { DeviceId::of((*self.raw()).device) }
    }

    /// How many interrupt vectors completion queues can be spread over.
    pub(crate) fn completion_vectors(&self) -> u32 {
        // SAFETY: the context is open, and the field never changes.
        unsafe { (*self.raw()).num_comp_vectors }.max(1) as u32
    }

    /// Queries the device.
    pub fn limits(&self) -> Result<DeviceLimits> {
        let mut attr = MaybeUninit::<ibv_device_attr>::zeroed();
        // SAFETY: the context is open and `attr` is writable.
        check("ibv_query_device", unsafe {
            rdma_sys::ibv_query_device(self.raw(), attr.as_mut_ptr())
        })?;
        // SAFETY: it holds only integers, and started as zeros.
        let attr = unsafe { attr.assume_init() };
        Ok(DeviceLimits {
            work_requests: attr.max_qp_wr.max(0) as u32,
            segments: attr.max_sge.max(0) as u32,
            completions: attr.max_cqe.max(0) as u32,
            region_bytes: attr.max_mr_size,
            // librdmacm keeps only the low byte and refuses more, and 255 has a meaning of its own.
            responder_resources: (attr.max_qp_rd_atom as u8).min(254),
            initiator_depth: (attr.max_qp_init_rd_atom as u8).min(254),
            ports: attr.phys_port_cnt,
        })
    }

    /// Queries a port.
    pub fn port(&self, number: u8) -> Result<Port> {
        const LINK_LAYER_ETHERNET: u8 = 2;
        let mut attr = MaybeUninit::<ibv_port_attr>::zeroed();
        // SAFETY: the context is open. The exported function fills a prefix of `attr`.
        check("ibv_query_port", unsafe {
            rdma_sys::ibv_query_port(self.raw(), number, attr.as_mut_ptr().cast())
        })?;
        // SAFETY: it holds only integers, and started as zeros.
        let attr = unsafe { attr.assume_init() };
        Ok(Port {
            number,
            state: match attr.state {
                ibv_port_state::IBV_PORT_ACTIVE | ibv_port_state::IBV_PORT_ACTIVE_DEFER => {
                    PortState::Active
                }
                ibv_port_state::IBV_PORT_INIT => PortState::Init,
                ibv_port_state::IBV_PORT_ARMED => PortState::Armed,
                _ => PortState::Down,
            },
            link_layer: match attr.link_layer {
                LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
                _ => LinkLayer::InfiniBand,
            },
            mtu_bytes: 128 << attr.active_mtu.min(16),
            gigabits_per_second: gigabits_per_second(attr.active_width, attr.active_speed),
        })
    }

    /// Says that the kernel is removing the device, so that dropping this lets go of it for good.
    ///
    /// A driver that cannot cut its users off, such as Soft-RoCE, makes the removal wait until
    /// every context is closed, and librdmacm never closes that of the last device.
    pub fn mark_removed(&self) {
        self.removed.store(true, Ordering::Relaxed);
    }
}

/// The descriptor of [`Context::next_event`].
impl AsRawFd for Context {
    fn as_raw_fd(&self) -> RawFd {
        // SAFETY: the context is open, and the field never changes.
        unsafe { (*self.raw()).async_fd }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !*self.removed.get_mut() {
            return;
        }
        let Ok(placeholder) = File::open("/dev/null") else { return };
        // SAFETY: the anchor still holds the context open.
        let descriptors = unsafe { [(*self.raw()).async_fd, (*self.raw()).cmd_fd] };
        for fd in descriptors {
            // SAFETY: this closes the kernel's file but leaves its number taken, for librdmacm
            // to close if it ever does. Calls on the context fail from now on, as after an unplug.
            unsafe { libc::dup3(placeholder.as_raw_fd(), fd, libc::O_CLOEXEC) };
        }
    }
}

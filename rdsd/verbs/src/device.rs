//! The kernel's list of RDMA devices, which is cheap to read and opens nothing.

use std::ffi::{CStr, OsStr, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::rc::Rc;

use rdma_sys::{ibv_device, ibv_transport_type};

use crate::error::{Result, non_null};

/// Tells devices apart, even one that was removed from its successor of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeviceId {
    kernel_index: c_int,
    guid: u64,
}

impl DeviceId {
    /// # Safety
    /// `device` is in a list that has not been freed, or has an open context.
    pub(crate) unsafe fn of(device: *mut ibv_device) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            Self {
                kernel_index: rdma_sys::ibv_get_device_index(device),
                guid: u64::from_be(rdma_sys::ibv_get_device_guid(device)),
            }
        }
    }

    /// The node GUID.
    pub fn guid(self) -> u64 {
        self.guid
    }
}

struct List(NonNull<*mut ibv_device>);

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: it came from ibv_get_device_list, and no `Device` of it is left.
        unsafe { rdma_sys::ibv_free_device_list(self.0.as_ptr()) }
    }
}

/// A device that the kernel listed.
pub struct Device {
    raw: *mut ibv_device,
    _list: Rc<List>,
}

impl Device {
    /// The devices present now. A kernel without RDMA has none.
    ///
    /// libibverbs leaves out any device whose files it fails to open, as when descriptors run out. So
    /// one that is missing has gone only if its [`Device::sysfs_path`] has.
    pub fn list() -> Result<Vec<Self>> {
        // Without RDMA in the kernel, each call below would make it run modprobe.
        if !Path::new("/sys/class/infiniband_verbs").exists() {
            return Ok(Vec::new());
        }
        let mut count = 0;
        // SAFETY: `count` is writable.
        let raw = unsafe { rdma_sys::ibv_get_device_list(&mut count) };
        let list = Rc::new(List(non_null("ibv_get_device_list", raw)?));
        // SAFETY: the list has `count` entries.
        let devices = unsafe { std::slice::from_raw_parts(raw, count as usize) };
        Ok(devices.iter().map(|&raw| Self { raw, _list: list.clone() }).collect())
    }

    /// Its identity.
    pub fn id(&self) -> DeviceId {
        // SAFETY: the list is alive.
        unsafe { DeviceId::of(self.raw) }
    }

    /// Its name, such as `mlx5_0`.
    pub fn name(&self) -> String {
        // SAFETY: the list is alive, and the name is a C string inside the device.
        unsafe { CStr::from_ptr(rdma_sys::ibv_get_device_name(self.raw)) }
            .to_string_lossy()
            .into_owned()
    }

    /// Its directory under `/sys/class/infiniband_verbs`, which goes first when it is removed.
    pub fn sysfs_path(&self) -> PathBuf {
        // SAFETY: the list is alive, and the path is a C string inside the device.
        let path = unsafe { CStr::from_ptr((*self.raw).dev_path.as_ptr()) };
        OsStr::from_bytes(path.to_bytes()).into()
    }

    /// Whether it speaks InfiniBand's transport, as RoCE does and iWARP does not.
    pub fn has_ib_transport(&self) -> bool {
        // SAFETY: the list is alive.
        unsafe { (*self.raw).transport_type == ibv_transport_type::IBV_TRANSPORT_IB }
    }

    /// Opens and closes it. librdmacm does not say why that fails, and never tries again.
    pub fn try_open(&self) -> Result<()> {
        // SAFETY: the list is alive.
        let context = non_null("ibv_open_device", unsafe { rdma_sys::ibv_open_device(self.raw) })?;
        // SAFETY: opened just now, and nothing was made on it.
        unsafe { rdma_sys::ibv_close_device(context.as_ptr()) };
        Ok(())
    }
}

/// Makes libibverbs free the objects of an unplugged device, where it would fail with EIO and
/// leak them. Call it before anything else in this crate.
///
/// The switch is an environment variable, so this does nothing and returns false once the
/// process has a second thread.
pub fn allow_destroy_after_unplug() -> bool {
    let alone = std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1);
    if alone {
        // SAFETY: there is no other thread to read the environment meanwhile.
        unsafe { std::env::set_var("RDMAV_ALLOW_DISASSOC_DESTROY", "1") };
    }
    alone
}

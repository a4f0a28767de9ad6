//! The RDMA devices of this machine.

use core::ffi::{CStr, c_char, c_uint};
use core::ptr::{self, NonNull};
use std::fs::{self, File};
use std::path::Path;
use std::sync::Once;

use cambric_hal::Error;
use rdma_core_sys::{IBV_FORK_DISABLED, IBV_TRANSPORT_IB, Ibverbs, ibv_device};

use super::Context;
use super::failure::{NO_DEVICE, errno, load_failure, open_failure};

/// The devices that libibverbs has a provider for. There is at least one.
#[derive(Debug)]
pub(crate) struct DeviceList {
    verbs: &'static Ibverbs,
    devices: NonNull<[*mut ibv_device]>,
}

impl DeviceList {
    /// Loads libibverbs and asks it. The error says what the machine lacks.
    pub(crate) fn new() -> Result<Self, Error> {
        let verbs = Ibverbs::get().map_err(load_failure)?;
        protect_from_fork(verbs);
        let mut count = 0;
        // SAFETY: `count` is writable.
        let first = NonNull::new(unsafe { (verbs.ibv_get_device_list)(&mut count) });
        let first = first.ok_or_else(|| open_failure(errno()))?;
        let list = Self { verbs, devices: NonNull::slice_from_raw_parts(first, count as usize) };
        if count > 0 { Ok(list) } else { Err(Error::Device { what: NO_DEVICE, code: 0 }) }
    }

    /// Each device.
    pub(crate) fn iter(&self) -> impl Iterator<Item = DeviceInfo<'_>> {
        // SAFETY: the list and its devices live until it is freed, and do not change.
        let devices = unsafe { self.devices.as_ref().iter().map(|&device| &*device) };
        devices.map(|device| DeviceInfo { verbs: self.verbs, device })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the list is not used again, and open devices outlive it.
        unsafe { (self.verbs.ibv_free_device_list)(self.devices.as_ptr().cast()) }
    }
}

/// Before Linux 5.13 or so, `fork` can leave the parent with copies of pinned pages while the NIC
/// keeps the originals. There, libibverbs must hide them from children, from the first one on.
fn protect_from_fork(verbs: &Ibverbs) {
    static ONCE: Once = Once::new();
    // SAFETY: neither call has a precondition.
    ONCE.call_once(|| unsafe {
        let exposed = verbs.ibv_is_fork_initialized.is_none_or(|ask| ask() == IBV_FORK_DISABLED);
        if exposed && (verbs.ibv_fork_init)() != 0 {
            log::warn!("fork may corrupt registered memory: set RDMAV_FORK_SAFE=1");
        }
    });
}

/// A device that has not been opened.
#[derive(Clone, Copy)]
pub(crate) struct DeviceInfo<'a> {
    pub(super) verbs: &'static Ibverbs,
    pub(super) device: &'a ibv_device,
}

impl<'a> DeviceInfo<'a> {
    /// The kernel's name for it, such as `mlx5_0`.
    pub(crate) fn name(self) -> &'a str {
        text(&self.device.name)
    }

    /// Its folder in sysfs.
    pub(crate) fn sysfs_path(self) -> &'a Path {
        Path::new(text(&self.device.ibdev_path))
    }

    /// Its PCI address, such as `0000:3b:00.0`. A software device has none.
    pub(crate) fn pci_address(self) -> Option<String> {
        let target = self.sysfs_path().join("device").canonicalize().ok()?;
        let name = target.file_name()?.to_str()?;
        (name.split([':', '.']).count() == 4).then(|| name.to_owned())
    }

    /// A file of its folder in sysfs, without the line end.
    pub(crate) fn attribute(self, name: &str) -> Option<String> {
        Some(fs::read_to_string(self.sysfs_path().join(name)).ok()?.trim_end().to_owned())
    }

    /// The speed of a port in Gbit/s, or 0 if that is not known.
    pub(crate) fn speed(self, port: u8) -> u32 {
        // It reads like `100 Gb/sec (4X EDR)`.
        let rate = self.attribute(&format!("ports/{port}/rate"));
        rate.and_then(|rate| rate.split([' ', '.']).next()?.parse().ok()).unwrap_or(0)
    }

    /// Whether it is known to be on the NUMA node that the calling thread runs on.
    pub(crate) fn is_near(self) -> bool {
        let mut node: c_uint = 0;
        let nothing = ptr::null_mut::<c_uint>();
        // SAFETY: `node` is writable, and the call takes null for the rest.
        let status = unsafe { libc::syscall(libc::SYS_getcpu, nothing, &raw mut node, nothing) };
        status == 0 && self.attribute("device/numa_node") == Some(node.to_string())
    }

    /// Whether it speaks InfiniBand's transport, as RoCE does and iWARP and EFA do not.
    pub(crate) fn is_infiniband_or_roce(self) -> bool {
        self.device.transport_type == IBV_TRANSPORT_IB
    }

    /// Opens it.
    pub(crate) fn open(self) -> Result<Context, Error> {
        Context::open(self)
    }

    /// Why its file cannot be opened, if that is so. libibverbs reports any cause as `ENOENT`.
    pub(super) fn file_error(self) -> Option<i32> {
        let path = Path::new("/dev/infiniband").join(text(&self.device.dev_name));
        File::options().read(true).write(true).open(path).err()?.raw_os_error()
    }
}

fn text(field: &[c_char]) -> &str {
    let name = CStr::from_bytes_until_nul(zerocopy::IntoBytes::as_bytes(field));
    name.ok().and_then(|name| name.to_str().ok()).unwrap_or("")
}

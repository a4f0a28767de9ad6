//! An open EFA card: its limits, and the address handles that its endpoints share.
#![allow(unsafe_code)]

use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::{env, fs};

use cambric_hal::{Access, Capabilities, Error, PeerFault, Route};
use rdma_core_sys::*;

use crate::object::{
    AddressHandle, Context, DeviceInfo, DeviceList, PerProcess, ProtectionDomain, RelaxedOrdering,
    check, load_failure,
};

pub(super) type Gid = [u8; 16];

/// An EFA has one port.
pub(super) const PORT: u8 = 1;
const AMAZON: &str = "0x1d0f";
/// Within sysfs.
const HOST_ID_FILE: &str = "devices/virtual/dmi/id/board_asset_tag";

/// An EFA card of this machine.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CardInfo {
    /// Its name, such as `rdmap0s6`.
    pub name: String,
    /// Its PCI address.
    pub pci_address: Option<String>,
    /// Its speed in Gbit/s, or 0 if that is not known.
    pub speed: u32,
    /// Whether it is on the NUMA node of the thread that asked.
    pub is_near: bool,
}

/// The machine's EFA cards, the fastest and then the nearest first, without opening any. The error
/// says why there is no RDMA device at all.
pub fn cards() -> Result<Vec<CardInfo>, Error> {
    let describe = |device: DeviceInfo<'_>| CardInfo {
        name: device.name().into(),
        pci_address: device.pci_address(),
        speed: device.speed(PORT),
        is_near: device.is_near(),
    };
    Ok(best_first(&DeviceList::new()?).filter(is_efa).map(describe).collect())
}

fn best_first(devices: &DeviceList) -> impl Iterator<Item = DeviceInfo<'_>> {
    let mut devices: Vec<_> = devices.iter().collect();
    devices.sort_by_cached_key(|device| Reverse((device.speed(PORT), device.is_near())));
    devices.into_iter()
}

fn is_efa(device: &DeviceInfo<'_>) -> bool {
    let vendor = device.attribute("device/vendor");
    !device.is_infiniband_or_roce() && vendor.is_none_or(|id| id == AMAZON)
}

#[derive(Debug)]
pub(super) struct Card {
    pub(super) library: &'static Efadv,
    pub(super) domain: ProtectionDomain,
    pub(super) gid: Gid,
    pub(super) limits: Limits,
    /// Without the capabilities that depend on an endpoint's settings.
    pub(super) route: Route,
    handles: Mutex<HashMap<Gid, Weak<Handle>>>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub(super) sends: u32,
    pub(super) receives: u32,
    pub(super) send_buffers: u32,
    pub(super) inline: u32,
    /// The same, in a wide entry. An older rdma-core leaves it 0.
    pub(super) wide_inline: u32,
    capabilities: u32,
}

impl Limits {
    /// Whether the card has an `EFADV_DEVICE_ATTR_CAPS_` capability.
    pub(super) fn has(&self, capability: u32) -> bool {
        self.capabilities & capability != 0
    }

    /// What the card can let peers do.
    pub(super) fn remote_access(&self) -> Access {
        let mut access = Access::empty();
        access.set(Access::READ, self.has(EFADV_DEVICE_ATTR_CAPS_RDMA_READ));
        access.set(Access::WRITE, self.has(EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE));
        access
    }
}

/// The way to another card, for all its queue pairs.
#[derive(Debug)]
pub(super) struct Handle {
    pub(super) object: AddressHandle,
    pub(super) number: u16,
    pub(super) gid: Gid,
}

impl Card {
    /// The card with this name or PCI address, or the best. A process opens each card once.
    pub(super) fn open(wanted: Option<&str>) -> Result<Arc<Self>, Error> {
        static OPEN: PerProcess<Vec<Weak<Card>>> = PerProcess::new();
        let devices = DeviceList::new()?;
        let library = Efadv::get().map_err(load_failure)?;
        let is_wanted = |device: &DeviceInfo<'_>| match wanted {
            Some(name) => device.name() == name || device.pci_address().as_deref() == Some(name),
            None => is_efa(device),
        };
        let mut open = OPEN.lock();
        open.retain(|card| card.strong_count() > 0);
        let what = match wanted {
            Some(_) => "no EFA card has this name or PCI address: see `ibv_devices`",
            None => "no RDMA device is an EFA: attach an EFA interface and load the efa module",
        };
        let mut failure = Error::Device { what, code: 0 };
        for device in best_first(&devices).filter(is_wanted) {
            let is_it = |card: &Arc<Self>| card.context().info().name() == device.name();
            if let Some(card) = open.iter().filter_map(Weak::upgrade).find(is_it) {
                return Ok(card);
            }
            match device.open().and_then(|context| Self::query(library, &context)) {
                Ok(card) => {
                    let card = Arc::new(card);
                    open.push(Arc::downgrade(&card));
                    return Ok(card);
                }
                Err(Error::Device { code: libc::EOPNOTSUPP, .. }) => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    fn query(library: &'static Efadv, context: &Context) -> Result<Self, Error> {
        let mut efa = efadv_device_attr::default();
        // SAFETY: the context is open, and the size is the structure's.
        let status = unsafe { (library.efadv_query_device)(context.raw(), &mut efa, size(&efa)) };
        check(status, "the EFA card could not be queried")?;
        let general = context.attributes()?;
        let limits = Limits {
            sends: efa.max_sq_wr.min(general.max_qp_wr as u32),
            receives: efa.max_rq_wr,
            send_buffers: efa.max_sq_sge.into(),
            inline: efa.inline_buf_size.into(),
            wide_inline: efa.inline_buf_size_ex.into(),
            capabilities: efa.device_caps,
        };
        let offers = Capabilities::FOREIGN_PEERS | Capabilities::LENDS_REGISTERED;
        // A receive entry has 16 bits for its length.
        let max_packet = context.port(PORT)?.max_msg_sz.min(0xffff) as usize;
        if max_packet < Route::MIN_PACKET {
            return Err(Error::Unsupported("an EFA card whose packets are under 512 bytes"));
        }
        let mut route = Route::new("efa", offers, max_packet);
        route.max_transfer = efa.max_rdma_size as usize;
        route.device_version = general.vendor_part_id;
        // libibverbs honours the same variable.
        let sysfs = PathBuf::from(env::var_os("SYSFS_PATH").unwrap_or("/sys".into()));
        route.host_id = fs::read_to_string(sysfs.join(HOST_ID_FILE)).map_or(0, |tag| host_id(&tag));
        let domain = ProtectionDomain::new(context, RelaxedOrdering::Off)?;
        let gid = context.gid(PORT, 0)?;
        Ok(Self { library, domain, gid, limits, route, handles: Mutex::default() })
    }

    pub(super) fn context(&self) -> &Context {
        self.domain.context()
    }

    /// The one handle for `gid`. It is destroyed with its last user.
    pub(super) fn handle(&self, gid: Gid) -> Result<Arc<Handle>, Error> {
        let mut handles = self.handles.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(handle) = handles.get(&gid).and_then(Weak::upgrade) {
            return Ok(handle);
        }
        let grh = ibv_global_route { dgid: ibv_gid { raw: gid }, ..Default::default() };
        let route = ibv_ah_attr { grh, is_global: 1, port_num: PORT, ..Default::default() };
        let object = AddressHandle::new(&self.domain, route).map_err(|error| match error {
            Error::Device { code: libc::ENOMEM, .. } => {
                Error::Limit("the EFA card has no address handle left for another host")
            }
            // The GID is not a card's, or is in another availability zone.
            Error::Device { code: libc::EINVAL, .. } => PeerFault::Unreachable.into(),
            other => other,
        })?;
        let mut about = efadv_ah_attr::default();
        // SAFETY: the handle is live, and the size is the structure's.
        let status =
            unsafe { (self.library.efadv_query_ah)(object.raw(), &mut about, size(&about)) };
        check(status, "the EFA address handle could not be queried")?;
        if handles.len() == handles.capacity() {
            handles.retain(|_, handle| handle.strong_count() > 0);
        }
        let handle = Arc::new(Handle { object, number: about.ahn, gid });
        handles.insert(gid, Arc::downgrade(&handle));
        Ok(handle)
    }
}

/// The size of a structure, as libefa's calls take it.
pub(super) fn size<T>(_: &T) -> u32 {
    size_of::<T>() as u32
}

/// An instance id is `i-0` and then the host id in hexadecimal. Anything else gives 0.
fn host_id(instance: &str) -> u64 {
    let digits = instance.trim_end().strip_prefix("i-").and_then(|rest| rest.get(1..));
    let digits = digits.filter(|digits| digits.len() == 16);
    digits.and_then(|digits| u64::from_str_radix(digits, 16).ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::host_id;

    #[test]
    fn only_an_instance_id_gives_a_host_id() {
        assert_eq!(host_id("i-0123456789abcdef0\n"), 0x1234_5678_9abc_def0);
        for other in ["", "i-", "i-12345678", "Default string", "i-0123456789abcdefg", "i-é"] {
            assert_eq!(host_id(other), 0, "{other}");
        }
    }
}

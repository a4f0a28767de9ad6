//! An open port: what its queue pairs share.

use core::sync::atomic::{AtomicU8, Ordering};
use std::os::fd::RawFd;
use std::sync::{Arc, OnceLock, Weak};

use cambric_hal::{Error, Memory, Path};
use rdma_core_sys::{
    IBV_EVENT_COMM_EST, IBV_EVENT_CQ_ERR, IBV_EVENT_DEVICE_FATAL, IBV_EVENT_GID_CHANGE,
    IBV_EVENT_LID_CHANGE, IBV_EVENT_PORT_ACTIVE, IBV_EVENT_PORT_ERR, IBV_EVENT_QP_LAST_WQE_REACHED,
    IBV_EVENT_SRQ_ERR, ibv_ah_attr, ibv_device_attr, ibv_gid, ibv_global_route, ibv_port_attr,
};

use super::discovery::list_ports;
use super::{Fabric, PortChoice, PortInfo, ports};
use crate::object::{
    DeviceList, Keys, MemoryRegion, Origin, PerProcess, ProtectionDomain, RelaxedOrdering,
};

/// The code point that RoCE networks are usually set up to carry without loss.
const ROCE_DSCP: u8 = 26;
/// Lets a switch mark a packet, which the NIC's congestion control relies on.
const ECN_CAPABLE: u8 = 2;
/// The bit of a P_Key that lets its holder talk to every member.
const FULL_MEMBER: u16 = 0x8000;

/// Which port to open, and how the fabric should treat its packets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortConfig {
    /// The port.
    pub choice: PortChoice,
    /// The service level, from 0 to 15.
    pub service_level: u8,
    /// The traffic class. On RoCE v2 it is the IP header's DSCP times four, plus 2 for ECN,
    /// and 0 stands for the host's own setting or else `default_dscp` with ECN.
    pub traffic_class: u8,
    /// On RoCE v2, the code point to use if the site has set no class. `None` stands for 26.
    pub default_dscp: Option<u8>,
    /// The partition's place in the port's P_Key table. 0 stands for the first of which the port
    /// is a full member, or else a limited one.
    pub partition_index: u16,
    /// Which memory the NIC may write in any order.
    pub relaxed_ordering: RelaxedOrdering,
    /// A process's ports that have the same group and device share a protection domain, so a
    /// peer of any can use the keys of all. The first one's `relaxed_ordering` holds.
    pub group: Option<u64>,
}

/// The ports that are in a group.
static GROUPED: PerProcess<Vec<Weak<Shared>>> = PerProcess::new();

/// An open port, with a protection domain that is its own or its group's. Clones share it.
#[derive(Clone)]
pub struct Port(Arc<Shared>);

struct Shared {
    info: PortInfo,
    /// Where the GID is now. An address that is removed and added again may come back elsewhere.
    gid_index: AtomicU8,
    /// With the traffic class and the partition that are in use.
    config: PortConfig,
    device: ibv_device_attr,
    attributes: ibv_port_attr,
    domain: ProtectionDomain,
    fault: OnceLock<Error>,
    origin: Origin,
}

impl Port {
    /// Opens the best port that `config` allows.
    pub fn open(config: &PortConfig) -> Result<Self, Error> {
        if config.service_level > 15 {
            return Err(Error::Invalid("a service level is from 0 to 15"));
        } else if config.default_dscp > Some(63) {
            return Err(Error::Invalid("a DSCP is from 0 to 63"));
        }
        let picked = config.choice.pick(&ports()?).cloned();
        let info = picked.map_err(|error| config.choice.open_failure().unwrap_or(error))?;
        let mut grouped = config.group.map(|_| GROUPED.lock());
        let sibling = grouped.iter_mut().find_map(|all| members(all, config, &info).pop());
        let domain = match sibling {
            Some(sibling) => sibling.0.domain.clone(),
            None => {
                let devices = DeviceList::new()?;
                let device = devices.iter().find(|device| device.name() == info.device);
                let context = device.ok_or(failure("the RDMA device was removed"))?.open()?;
                ProtectionDomain::new(&context, config.relaxed_ordering)?
            }
        };
        let context = domain.context();
        let attributes = context.port(info.port)?;
        let mut config = config.clone();
        let keys = (0..attributes.pkey_tbl_len).map(|index| context.partition(info.port, index));
        config.partition_index = choose_partition(config.partition_index, keys)?;
        if config.traffic_class == 0 && info.fabric == Fabric::RoceV2 {
            // NVIDIA's driver shows what the administrator has set.
            let setting = context.info().attribute(&format!("tc/{}/traffic_class", info.port));
            config.traffic_class = roce_traffic_class(setting.as_deref(), config.default_dscp);
        }
        log::debug!("opened {info}: {config:?}");
        let shared = Arc::new(Shared {
            gid_index: info.gid_index.into(),
            info,
            device: context.attributes()?,
            attributes,
            domain,
            config,
            fault: OnceLock::new(),
            origin: Origin::here(),
        });
        grouped.iter_mut().for_each(|all| all.push(Arc::downgrade(&shared)));
        Ok(Self(shared))
    }

    /// Which port this is.
    #[inline]
    pub fn info(&self) -> &PortInfo {
        &self.0.info
    }

    /// Its settings, with the traffic class and the partition that the defaults came to.
    pub fn config(&self) -> &PortConfig {
        &self.0.config
    }

    /// Makes memory reachable by this port's queue pairs.
    ///
    /// # Safety
    /// The range stays valid, and allows the access described, until the region is dropped.
    #[allow(unsafe_code)]
    pub unsafe fn register(&self, memory: Memory) -> Result<MemoryRegion, Error> {
        // SAFETY: the caller's promise.
        unsafe { MemoryRegion::new(self.domain(), memory, Keys::Wide) }
    }

    /// The domain of its queue pairs and regions.
    pub(super) fn domain(&self) -> &ProtectionDomain {
        &self.0.domain
    }

    /// Whether `path` can be on this port's fabric. Only sending to it shows that it is.
    pub fn reaches(&self, path: &Path) -> bool {
        // Queue pairs 0 and 1 manage the fabric, and the last number is multicast.
        matches!(*path, Path::Verbs { gid, lid, qpn: 2..0xff_ffff } if self.0.info.may_reach(gid, lid))
    }

    /// Readable while an asynchronous event waits. The port's [`Ud`](super::Ud) takes those when
    /// it prepares to wait, and now and then when it is polled.
    pub fn event_descriptor(&self) -> Option<RawFd> {
        self.0.domain.context().async_descriptor()
    }

    /// Why the port can no longer be used, if that is so; its queue pairs then do nothing. A link
    /// that is merely down is no fault, as it may come back before the peers' timeouts.
    #[inline]
    pub fn fault(&self) -> Option<Error> {
        let forked = Error::Unsupported("an RDMA device of the parent process");
        if self.0.origin.is_inherited() { Some(forked) } else { self.0.fault.get().copied() }
    }

    #[cold]
    pub(super) fn fail(&self, cause: Error) {
        if self.0.fault.set(cause).is_ok() {
            log::error!("{}: {cause}", self.0.info.device);
        }
    }

    pub(super) fn device(&self) -> &ibv_device_attr {
        &self.0.device
    }

    pub(super) fn attributes(&self) -> &ibv_port_attr {
        &self.0.attributes
    }

    pub(super) fn gid_index(&self) -> u8 {
        self.0.gid_index.load(Ordering::Relaxed)
    }

    /// The way to another port. It has a global header even on InfiniBand, because that is how a
    /// receiver learns the sender's GID.
    pub(super) fn route(&self, gid: [u8; 16], lid: u16) -> ibv_ah_attr {
        let Shared { info, config, .. } = &*self.0;
        let grh = ibv_global_route {
            dgid: ibv_gid { raw: gid },
            flow_label: 0,
            sgid_index: self.gid_index(),
            // A limit above 1 asks InfiniBand for a router.
            hop_limit: if info.fabric == Fabric::RoceV2 { 64 } else { 1 },
            traffic_class: config.traffic_class,
        };
        let (sl, port_num) = (config.service_level, info.port);
        ibv_ah_attr { grh, dlid: lid, sl, is_global: 1, port_num, ..Default::default() }
    }

    /// Takes the asynchronous events. A queue pair's own trouble also shows in its completions,
    /// and is dealt with there.
    pub(super) fn take_events(&self) {
        let Shared { info, config, domain, .. } = &*self.0;
        while let Some(kind) = domain.context().next_event() {
            if config.group.is_none() {
                self.take_event(kind);
                continue;
            }
            // A group has one queue of events.
            members(&mut GROUPED.lock(), config, info)
                .iter()
                .for_each(|port| port.take_event(kind));
        }
    }

    fn take_event(&self, kind: u32) {
        let device = &self.0.info.device;
        match kind {
            IBV_EVENT_DEVICE_FATAL => {
                self.fail(failure("the RDMA device failed or was removed: see `dmesg`"));
            }
            IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR => {
                self.fail(failure("a queue of the RDMA device failed: see `dmesg`"));
            }
            IBV_EVENT_GID_CHANGE | IBV_EVENT_LID_CHANGE | IBV_EVENT_PORT_ACTIVE => {
                self.follow_address();
            }
            IBV_EVENT_PORT_ERR => log::warn!("{device}: a port went down"),
            IBV_EVENT_COMM_EST | IBV_EVENT_QP_LAST_WQE_REACHED => {}
            kind => log::debug!("{device}: asynchronous event {kind}"),
        }
    }

    /// Finds our address again. If it has gone it may return, but not if another has its place.
    fn follow_address(&self) {
        let (ours, index, mut all) = (&self.0.info, &self.0.gid_index, Vec::new());
        let _ = list_ports(self.0.domain.context(), &mut all);
        all.retain(|info| info.port == ours.port && info.active);
        let is_ours = |info: &&PortInfo| {
            (info.gid, info.lid, info.fabric) == (ours.gid, ours.lid, ours.fabric)
        };
        let old_place = all.iter().find(|info| info.gid_index == self.gid_index());
        match old_place.filter(is_ours).or_else(|| all.iter().find(is_ours)) {
            Some(info) => index.store(info.gid_index, Ordering::Relaxed),
            None if old_place.is_some() => {
                self.fail(failure("the RDMA port's address changed: open it again"));
            }
            None => log::warn!("{}: the address {} has gone", ours.device, ours.gid),
        }
    }
}

/// The open ports of a group and a device.
fn members(all: &mut Vec<Weak<Shared>>, config: &PortConfig, info: &PortInfo) -> Vec<Port> {
    all.retain(|port| port.strong_count() > 0);
    let is_member =
        |port: &Arc<Shared>| (port.config.group, &port.info.device) == (config.group, &info.device);
    all.iter().filter_map(Weak::upgrade).filter(is_member).map(Port).collect()
}

fn choose_partition(wanted: u16, keys: impl Iterator<Item = u16>) -> Result<u16, Error> {
    let mut limited = None;
    for (index, key) in (0..).zip(keys).filter(|(_, key)| key & !FULL_MEMBER != 0) {
        match wanted {
            0 if key & FULL_MEMBER != 0 => return Ok(index),
            0 => limited = limited.or(Some(index)),
            _ if index == wanted => return Ok(index),
            _ => {}
        }
    }
    limited.ok_or(match wanted {
        0 => failure("the RDMA port is in no partition: check the subnet manager"),
        _ => Error::Invalid("the RDMA port has no partition with that index"),
    })
}

fn roce_traffic_class(host_setting: Option<&str>, dscp: Option<u8>) -> u8 {
    let otherwise = dscp.unwrap_or(ROCE_DSCP) << 2 | ECN_CAPABLE;
    host_setting.and_then(global_traffic_class).unwrap_or(otherwise)
}

fn global_traffic_class(text: &str) -> Option<u8> {
    text.strip_prefix("Global tclass=")?.split_whitespace().next()?.parse().ok()
}

fn failure(what: &'static str) -> Error {
    Error::Device { what, code: 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_partition_is_the_first_with_full_membership() {
        let choose = |wanted, keys: &[u16]| choose_partition(wanted, keys.iter().copied()).ok();
        let keys = [0x7fff, 0x8000, 0x8012, 0x0013, 0x8014];
        assert_eq!(
            [0, 1, 3, 5].map(|wanted| choose(wanted, &keys)),
            [Some(2), None, Some(3), None]
        );
        assert_eq!([choose(0, &[0, 0x7fff, 0x13]), choose(0, &[0])], [Some(1), None]);
    }

    #[test]
    fn a_code_point_keeps_ecn_and_yields_to_the_host() {
        assert_eq!([None, Some(46)].map(|dscp| roce_traffic_class(None, dscp)), [106, 186]);
        assert_eq!(roce_traffic_class(Some("Global tclass=162"), Some(46)), 162);
    }

    #[test]
    fn only_a_global_traffic_class_is_taken_from_the_host() {
        assert_eq!(global_traffic_class("Global tclass=162\nsrc_ip=192.0.2.1,tclass=4"), Some(162));
        assert_eq!(["", "src_ip=192.0.2.1,tclass=4"].map(global_traffic_class), [None; 2]);
    }
}

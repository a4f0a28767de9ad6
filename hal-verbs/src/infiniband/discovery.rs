//! Finds ports and their GIDs, and chooses among them.

use core::cmp::Reverse;
use core::fmt;
use core::net::Ipv6Addr;
use core::str::FromStr;
use std::fs;
use std::path::Path;

use cambric_hal::Error;
use rdma_core_sys::{
    IBV_GID_TYPE_ROCE_V1, IBV_LINK_LAYER_ETHERNET, IBV_LINK_LAYER_INFINIBAND, IBV_PORT_ACTIVE,
};

use crate::object::{Context, DeviceList};

/// What carries a port's packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fabric {
    /// An InfiniBand subnet.
    InfiniBand,
    /// One Ethernet segment.
    RoceV1,
    /// UDP, which routers forward.
    RoceV2,
}

/// One GID of one port.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortInfo {
    /// The device's name, such as `mlx5_0`.
    pub device: String,
    /// The device's PCI address. A software device has none.
    pub pci_address: Option<String>,
    /// The port's number, from 1.
    pub port: u8,
    /// Whether its link is up and configured.
    pub active: bool,
    /// What carries its packets.
    pub fabric: Fabric,
    /// The GID's place in the port's table.
    pub gid_index: u8,
    /// The GID. On RoCE it is an IP address.
    pub gid: Ipv6Addr,
    /// The port's LID, or 0 on RoCE.
    pub lid: u16,
    /// The most bytes in a packet.
    pub mtu: usize,
    /// Its speed in Gbit/s, or 0 if that is not known.
    pub speed: u32,
    /// Whether it is on the NUMA node of the thread that asked.
    pub is_near: bool,
}

impl PortInfo {
    /// Less for a better port. Every host of a job should come to the same kind and speed.
    fn rank(&self) -> impl Ord + use<> {
        Reverse((self.active, self.merit(), self.speed, self.is_near))
    }

    /// Greater for a GID that is likely to reach more peers.
    fn merit(&self) -> u8 {
        match self.fabric {
            Fabric::InfiniBand => 4,
            Fabric::RoceV2 if self.gid.to_ipv4_mapped().is_some() => 3,
            Fabric::RoceV2 if !self.gid.is_unicast_link_local() => 2,
            Fabric::RoceV2 => 1,
            Fabric::RoceV1 => 0,
        }
    }

    /// Whether a port with this GID and LID can be on the same fabric.
    pub(super) fn may_reach(&self, gid: [u8; 16], lid: u16) -> bool {
        let other = Ipv6Addr::from(gid);
        let family = |gid: Ipv6Addr| (gid.to_ipv4_mapped().is_some(), gid.is_unicast_link_local());
        match self.fabric {
            _ if other.is_multicast() || other.is_unspecified() => false,
            Fabric::InfiniBand => (1..0xc000).contains(&lid) && gid[..8] == self.gid.octets()[..8],
            Fabric::RoceV1 | Fabric::RoceV2 => lid == 0 && family(other) == family(self.gid),
        }
    }
}

/// Starts with the text that chooses it.
impl fmt::Display for PortInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, port, gid_index, fabric, gid, mtu, .. } = self;
        let state = if self.active { "active" } else { "down" };
        write!(f, "{device}/{port}/{gid_index} {fabric:?} {gid} mtu {mtu} {state}")?;
        self.pci_address.as_ref().map_or(Ok(()), |address| write!(f, " at {address}"))
    }
}

/// Narrows the choice of a port. As text it is `DEVICE[/PORT[/GID_INDEX]]`.
///
/// Among the active ports that are left, InfiniBand comes first, then RoCE v2 over IPv4, over
/// global IPv6 and over link-local IPv6, then RoCE v1. Within a kind the fastest comes first, and
/// then the one on the calling thread's NUMA node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortChoice {
    /// The device's name or PCI address.
    pub device: Option<String>,
    /// The port's number.
    pub port: Option<u8>,
    /// The GID's index.
    pub gid_index: Option<u8>,
}

impl PortChoice {
    /// The best of `ports` that fits.
    pub fn pick<'a>(&self, ports: &'a [PortInfo]) -> Result<&'a PortInfo, Error> {
        let mut left: Vec<_> = ports.iter().collect();
        let mut narrow = |keep: &dyn Fn(&PortInfo) -> bool, otherwise| {
            left.retain(|info| keep(info));
            if left.is_empty() { Err(Error::Invalid(otherwise)) } else { Ok(()) }
        };
        narrow(
            &|info| {
                let names = [Some(&info.device), info.pci_address.as_ref()];
                self.device.is_none() || names.contains(&self.device.as_ref())
            },
            "no InfiniBand or RoCE device has that name or PCI address: see `ibv_devices`",
        )?;
        narrow(
            &|info| self.port.is_none_or(|port| port == info.port),
            "the RDMA device has no port with that number: see `ibv_devinfo`",
        )?;
        narrow(
            &|info| self.gid_index.is_none_or(|index| index == info.gid_index),
            "the RDMA port has no GID with that index: see `ibv_devinfo -v`",
        )?;
        let what = "the RDMA port is not active: check its cable and interface, and on InfiniBand \
            that a subnet manager runs";
        let best = left.into_iter().filter(|info| info.active).min_by_key(|info| info.rank());
        best.ok_or(Error::Device { what, code: 0 })
    }

    /// Why the device that is named cannot be opened, which leaves it out of the [`ports`].
    pub(super) fn open_failure(&self) -> Option<Error> {
        let (wanted, devices) = (self.device.as_deref()?, DeviceList::new().ok()?);
        let mut all = devices.iter();
        let named = all.find(|it| it.name() == wanted || it.pci_address() == self.device)?;
        named.open().err()
    }

    /// The ports to spread a job's processes over, the best first: each device's best, if it is
    /// as fast as the best of all and can reach it.
    pub fn pick_all<'a>(&self, ports: &'a [PortInfo]) -> Result<Vec<&'a PortInfo>, Error> {
        let best = self.pick(ports)?;
        let is_best_of_device = |info: &&PortInfo| {
            let device = self.device.clone().or(Some(info.device.clone()));
            Self { device, ..*self }.pick(ports) == Ok(info)
        };
        let is_alike = |info: &&PortInfo| {
            (info.fabric, info.speed) == (best.fabric, best.speed)
                && best.may_reach(info.gid.octets(), info.lid)
        };
        let mut all: Vec<_> = ports.iter().filter(is_alike).filter(is_best_of_device).collect();
        all.sort_by_key(|info| info.rank());
        Ok(all)
    }
}

impl FromStr for PortChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let bad = Error::Invalid("an RDMA port is DEVICE[/PORT[/GID_INDEX]], such as mlx5_0/1/3");
        let mut parts = text.trim().splitn(3, '/');
        let device = parts.next().filter(|name| !name.is_empty()).map(str::to_owned);
        let mut number = || parts.next().map(str::parse).transpose().map_err(|_| bad);
        Ok(Self { device, port: number()?, gid_index: number()? })
    }
}

/// Every GID of every InfiniBand and RoCE port, the best first. If there is none, the error says why.
pub fn ports() -> Result<Vec<PortInfo>, Error> {
    let what = "no RDMA device has an InfiniBand or RoCE port with a GID";
    let (mut found, mut failure) = (Vec::new(), Error::Device { what, code: 0 });
    for device in DeviceList::new()?.iter().filter(|device| device.is_infiniband_or_roce()) {
        if let Err(error) = device.open().and_then(|context| list_ports(&context, &mut found)) {
            log::debug!("passing over {}: {error}", device.name());
            failure = error;
        }
    }
    found.sort_by_key(PortInfo::rank);
    if found.is_empty() { Err(failure) } else { Ok(found) }
}

pub(super) fn list_ports(context: &Context, found: &mut Vec<PortInfo>) -> Result<(), Error> {
    for port in 1..=context.attributes()?.phys_port_cnt {
        let attributes = context.port(port)?;
        let (speed, is_near) = (context.info().speed(port), context.info().is_near());
        // An address handle has eight bits for the index.
        for gid_index in (0..=u8::MAX).take(attributes.gid_tbl_len as usize) {
            // An unused InfiniBand entry keeps the subnet's prefix.
            let Some(gid) = context.gid(port, gid_index).ok().filter(|gid| gid[8..] != [0; 8])
            else {
                continue;
            };
            let kind = context.gid_entry(port, gid_index).map(|entry| entry.gid_type);
            let (fabric, lid) = match attributes.link_layer {
                IBV_LINK_LAYER_INFINIBAND => (Fabric::InfiniBand, attributes.lid),
                IBV_LINK_LAYER_ETHERNET => {
                    (roce_version(kind, context.info().sysfs_path(), port, gid_index), 0)
                }
                _ => break,
            };
            found.push(PortInfo {
                device: context.info().name().to_owned(),
                pci_address: context.info().pci_address(),
                port,
                active: attributes.state == IBV_PORT_ACTIVE,
                fabric,
                gid_index,
                gid: gid.into(),
                lid,
                mtu: mtu_bytes(attributes.active_mtu),
                speed,
                is_near,
            });
        }
    }
    Ok(())
}

/// Before rdma-core 32 there is no `kind`, and only the device's folder in sysfs tells.
fn roce_version(kind: Option<u32>, folder: &Path, port: u8, gid_index: u8) -> Fabric {
    let file = folder.join(format!("ports/{port}/gid_attrs/types/{gid_index}"));
    let is_first = match kind {
        Some(kind) => kind == IBV_GID_TYPE_ROCE_V1,
        None => fs::read_to_string(file).is_ok_and(|name| name.trim_end() == "IB/RoCE v1"),
    };
    if is_first { Fabric::RoceV1 } else { Fabric::RoceV2 }
}

/// The size that an `IBV_MTU_` constant stands for.
pub(super) fn mtu_bytes(code: u32) -> usize {
    128 << code.clamp(1, 5)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn info(device: &str, gid_index: u8, fabric: Fabric, gid: &str) -> PortInfo {
        let (device, gid) = (device.to_owned(), gid.parse().unwrap());
        let pci_address = (device == "roce").then(|| "0000:3b:00.0".to_owned());
        let lid = (fabric == Fabric::InfiniBand).into();
        let (port, active, mtu, speed, is_near) = (1, true, 0, 100, false);
        PortInfo {
            device,
            pci_address,
            port,
            active,
            fabric,
            gid_index,
            gid,
            lid,
            mtu,
            speed,
            is_near,
        }
    }

    fn machine() -> [PortInfo; 6] {
        [
            info("roce", 0, Fabric::RoceV1, "fe80::1"),
            info("roce", 1, Fabric::RoceV2, "fe80::1"),
            info("roce", 2, Fabric::RoceV1, "::ffff:192.0.2.1"),
            info("roce", 3, Fabric::RoceV2, "::ffff:192.0.2.1"),
            info("roce", 5, Fabric::RoceV2, "::ffff:192.0.2.2"),
            info("ib", 0, Fabric::InfiniBand, "fe80::2"),
        ]
    }

    fn pick(text: &str, ports: &[PortInfo]) -> Result<(String, u8), String> {
        let picked = text.parse().and_then(|choice: PortChoice| choice.pick(ports));
        picked.map(|info| (info.device.clone(), info.gid_index)).map_err(|error| error.to_string())
    }

    #[test]
    fn the_first_of_the_best_active_gids_is_chosen() {
        let mut ports = machine();
        assert_eq!(pick("", &ports), Ok(("ib".into(), 0)));
        assert_eq!(pick("0000:3b:00.0", &ports), Ok(("roce".into(), 3)));
        assert_eq!(pick(" roce/1/2\n", &ports), Ok(("roce".into(), 2)));
        ports[5].active = false;
        assert_eq!(pick("", &ports), Ok(("roce".into(), 3)));
        assert!(pick("ib", &ports).unwrap_err().contains("not active"));
    }

    #[test]
    fn kind_counts_before_speed_and_speed_before_nearness() {
        let port = |name, fabric, speed, is_near| PortInfo {
            speed,
            is_near,
            ..info(name, 0, fabric, "::ffff:192.0.2.1")
        };
        let mut ports = vec![
            port("ethernet", Fabric::RoceV2, 400, true),
            port("slow", Fabric::InfiniBand, 100, true),
            port("far", Fabric::InfiniBand, 200, false),
            port("near", Fabric::InfiniBand, 200, true),
        ];
        while !ports.is_empty() {
            assert_eq!(pick("", &ports).unwrap().0, ports.pop().unwrap().device);
        }
    }

    fn pick_all(text: &str, ports: &[PortInfo]) -> Vec<String> {
        let all = text.parse::<PortChoice>().unwrap().pick_all(ports).unwrap();
        all.iter().map(|info| format!("{}/{}", info.device, info.gid_index)).collect()
    }

    #[test]
    fn each_device_that_reaches_the_best_at_its_speed_is_listed_once() {
        let mut ports = vec![
            info("a", 3, Fabric::RoceV2, "::ffff:192.0.2.1"),
            PortInfo { is_near: true, ..info("b", 3, Fabric::RoceV2, "::ffff:192.0.2.2") },
            info("a", 5, Fabric::RoceV2, "::ffff:192.0.2.3"),
            PortInfo { speed: 25, ..info("slow", 3, Fabric::RoceV2, "::ffff:192.0.2.4") },
            PortInfo { active: false, ..info("down", 3, Fabric::RoceV2, "::ffff:192.0.2.5") },
            info("old", 2, Fabric::RoceV1, "::ffff:192.0.2.6"),
            info("a", 1, Fabric::RoceV2, "fe80::1"),
            info("b", 1, Fabric::RoceV2, "fe80::2"),
            info("bare", 1, Fabric::RoceV2, "fe80::3"),
        ];
        assert_eq!(pick_all("", &ports), ["b/3", "a/3"]);
        assert_eq!(pick_all("/1/1", &ports), ["a/1", "b/1", "bare/1"]);
        assert_eq!(pick_all("slow", &ports), ["slow/3"]);

        ports.extend([
            info("ib0", 0, Fabric::InfiniBand, "fe80::7"),
            info("elsewhere", 0, Fabric::InfiniBand, "fec0::8"),
            info("ib1", 0, Fabric::InfiniBand, "fe80::9"),
        ]);
        assert_eq!(pick_all("", &ports), ["ib0/0", "ib1/0"]);
    }

    #[test]
    fn a_wrong_choice_says_which_part_is_wrong() {
        for (text, complaint) in [
            ("mlx9", "that name"),
            ("roce/2", "no port"),
            ("roce/1/4", "no GID"),
            ("roce/one", "DEVICE[/PORT"),
            ("roce/1/256", "DEVICE[/PORT"),
            ("roce/1/3/4", "DEVICE[/PORT"),
        ] {
            assert!(pick(text, &machine()).unwrap_err().contains(complaint), "{text}");
        }
    }

    #[test]
    fn sysfs_tells_the_version_of_roce_where_the_library_cannot() {
        let folder = std::env::temp_dir().join(format!("cambric-gids-{}", std::process::id()));
        let types = folder.join("ports/2/gid_attrs/types");
        fs::create_dir_all(&types).unwrap();
        fs::write(types.join("0"), "IB/RoCE v1\n").unwrap();
        fs::write(types.join("1"), "RoCE v2\n").unwrap();
        let versions = [(None, 0), (None, 1), (Some(IBV_GID_TYPE_ROCE_V1), 9)]
            .map(|(kind, index)| roce_version(kind, &folder, 2, index));
        fs::remove_dir_all(folder).unwrap();
        assert_eq!(versions, [Fabric::RoceV1, Fabric::RoceV2, Fabric::RoceV1]);
    }

    #[test]
    fn only_ports_of_one_fabric_reach_each_other() {
        let ports = machine();
        let reach = |from: usize, to: &PortInfo| ports[from].may_reach(to.gid.octets(), to.lid);
        assert!(reach(3, &ports[4]) && reach(5, &ports[5]));
        assert!(!reach(3, &ports[1]) && !reach(1, &ports[5]) && !reach(5, &ports[1]));
        assert!(!reach(5, &info("ib", 0, Fabric::InfiniBand, "fec0::2")));
    }
}

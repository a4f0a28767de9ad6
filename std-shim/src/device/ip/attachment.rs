//! What the kernel knows of an IPv4 address, for a device that writes its own frames.

use std::net::Ipv4Addr;

use rustix::io::Errno;
use rustix::net::AddressFamily;

use super::netlink::{self, Row};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Attachment {
    pub(crate) index: u32,
    pub(crate) prefix_len: u8,
    /// `None` if the interface is not Ethernet.
    pub(crate) mac: Option<[u8; 6]>,
    pub(crate) is_veth: bool,
    /// The most receive queues that it can have in use.
    pub(crate) queues: u32,
    /// The router of the widest route by this interface, which is the default one if it has that.
    pub(crate) gateway: Option<Ipv4Addr>,
}

impl Attachment {
    pub(crate) fn of(ip: Ipv4Addr) -> Result<Self, Errno> {
        let mut found = Self::default();
        netlink::dump(libc::RTM_GETADDR, AddressFamily::INET, |row: Row<'_, 8>| {
            if row.word(libc::IFA_LOCAL) == Some(ip.octets()) {
                let [_, prefix_len, _, _, index @ ..] = *row.fixed;
                found = Self { index: u32::from_ne_bytes(index), prefix_len, ..found };
            }
        })?;
        let index = found.index.to_ne_bytes();
        netlink::dump(libc::RTM_GETLINK, AddressFamily::UNSPEC, |row: Row<'_, 16>| {
            if row.fixed[4..8] == index && row.fixed[2..4] == libc::ARPHRD_ETHER.to_ne_bytes() {
                found.mac = row.attribute(libc::IFLA_ADDRESS).and_then(|mac| mac.try_into().ok());
                found.queues = row.number(libc::IFLA_NUM_RX_QUEUES).unwrap_or(1);
                found.is_veth = row.is_kind(c"veth");
            }
        })?;
        let mut routers = Vec::new();
        netlink::dump(libc::RTM_GETROUTE, AddressFamily::INET, |row: Row<'_, 12>| {
            if let [_, prefix_len, _, _, libc::RT_TABLE_MAIN, ..] = *row.fixed
                && row.word(libc::RTA_OIF) == Some(index)
            {
                let metric = row.number(libc::RTA_PRIORITY).unwrap_or(0);
                routers
                    .extend(row.word(libc::RTA_GATEWAY).map(|router| (prefix_len, metric, router)));
            }
        })?;
        found.gateway = routers.into_iter().min().map(|(.., router)| router.into());
        Ok(found)
    }
}

//! Headers for the places that were sent to lately, so that most frames need no neighbour looked up.

use cambric_hal::{Instant, Path};

use super::EthernetConfig;
use super::emit::Template;
use super::interface::{Ip, Layout, Socket};
use crate::features::FAST_PATHS;
use crate::hint::likely;
use crate::storage::{Supply, Table};

#[derive(Clone, Copy)]
pub(super) struct Route {
    pub(super) to: Socket,
    /// When the neighbour has to be looked at again.
    pub(super) expiry: Instant,
    pub(super) template: Template,
}

/// Each place has one entry where it may be, which the last user has. Without `fast-paths` there
/// are none.
pub(super) struct Routes {
    #[cfg(feature = "fast-paths")]
    entries: Table<Route>,
    #[cfg(not(feature = "fast-paths"))]
    entries: [Route; 0],
    /// Fingerprints of the hosts whose frames have told the neighbour table all that they can.
    heard: [u64; if FAST_PATHS { 64 } else { 0 }],
}

const fn capacity(config: &EthernetConfig) -> usize {
    match config.neighbours {
        count @ ..256 => 1 << (count | 1).ilog2(),
        _ => 256,
    }
}

impl Routes {
    pub(super) const fn footprint(config: &EthernetConfig) -> usize {
        if FAST_PATHS { Table::<Route>::footprint(capacity(config)) } else { 0 }
    }

    #[cfg(not(feature = "fast-paths"))]
    pub(super) fn reserve(_: &mut Supply, _: &EthernetConfig) -> Self {
        Self { entries: [], heard: [] }
    }

    #[cfg(feature = "fast-paths")]
    pub(super) fn reserve(supply: &mut Supply, config: &EthernetConfig) -> Self {
        let mut entries = Table::reserve(supply, capacity(config));
        let empty =
            Route { to: Socket::default(), expiry: Instant::ZERO, template: Template::empty() };
        while entries.push(empty).is_ok() {}
        Self { entries, heard: [0; _] }
    }

    /// Where the route to `to` is, if there is one.
    #[inline]
    pub(super) fn entry(&mut self, to: Socket) -> Option<&mut Route> {
        let hash = (to.ip as usize).wrapping_add(17 * usize::from(to.port));
        let index = hash & self.entries.len().wrapping_sub(1);
        self.entries.get_mut(index)
    }

    /// The headers for `to`, unless they have to be made again.
    #[inline]
    pub(super) fn get(&mut self, layout: Layout, to: &Path, now: Instant) -> Option<&Template> {
        let to = layout.socket_of(to)?;
        let route = self.entry(to)?;
        let is_same = layout.is_same(route.to.ip, to.ip) && route.to.port == to.port;
        likely(is_same && now < route.expiry).then_some(&route.template)
    }

    /// Notes a frame from `ip` with these bytes from its source's hardware address on, and returns
    /// whether it is the first like it in about two seconds.
    #[inline]
    pub(super) fn is_news(&mut self, ip: Ip, source: [u8; 8], now: Instant) -> bool {
        let print = u64::from_ne_bytes(source) ^ ip as u64 ^ now.as_nanos() >> 31;
        let entry = self.heard.get_mut(ip as usize % 64);
        entry.is_none_or(|entry| core::mem::replace(entry, print) != print)
    }

    /// Has the next frame from each host count as news.
    pub(super) fn listen(&mut self) {
        self.heard = [0; _];
    }

    pub(super) fn clear(&mut self) {
        self.listen();
        self.entries.iter_mut().for_each(|route| route.expiry = Instant::ZERO);
    }
}

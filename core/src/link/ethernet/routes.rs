//! Headers for the places that were sent to lately, so that most frames need no neighbour looked up.

use cambric_hal::Instant;

use super::EthernetConfig;
use super::emit::Template;
use super::interface::{Ip, Socket};
use crate::features::FAST_PATHS;
use crate::storage::{Supply, Table};

#[derive(Clone, Copy)]
pub(super) struct Route {
    pub(super) to: Socket,
    /// When the neighbour has to be looked at again.
    pub(super) expiry: Instant,
    pub(super) template: Template,
}

/// Each place has one entry where it may be, which the last user has. Without `fast-paths` there
/// is only one, which is made afresh for each frame.
pub(super) struct Routes {
    entries: Table<Route>,
    /// Fingerprints of the hosts whose frames have told the neighbour table all that they can.
    heard: [u64; if FAST_PATHS { 64 } else { 0 }],
}

const fn capacity(config: &EthernetConfig) -> usize {
    match config.neighbours {
        _ if !FAST_PATHS => 1,
        count @ ..256 => 1 << (count | 1).ilog2(),
        _ => 256,
    }
}

impl Routes {
    pub(super) const fn footprint(config: &EthernetConfig) -> usize {
        Table::<Route>::footprint(capacity(config))
    }

    pub(super) fn reserve(supply: &mut Supply, config: &EthernetConfig) -> Self {
        let mut entries = Table::reserve(supply, capacity(config));
        let empty =
            Route { to: Socket::default(), expiry: Instant::ZERO, template: Template::empty() };
        while entries.push(empty).is_ok() {}
        Self { entries, heard: [0; _] }
    }

    /// Where the route to `to` is, if there is one.
    #[inline]
    pub(super) fn entry(&mut self, to: Socket) -> &mut Route {
        let hash = (to.ip as usize).wrapping_add(17 * usize::from(to.port));
        let index = if FAST_PATHS { hash & (self.entries.len() - 1) } else { 0 };
        &mut self.entries[index]
    }

    /// The headers for `to`, unless they have to be made again.
    #[inline]
    pub(super) fn get(&mut self, to: Socket, now: Instant) -> Option<&Template> {
        let route = self.entry(to);
        (FAST_PATHS && route.to == to && now < route.expiry).then_some(&route.template)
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
        if FAST_PATHS {
            self.entries.iter_mut().for_each(|route| route.expiry = Instant::ZERO);
        }
    }
}

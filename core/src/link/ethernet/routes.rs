//! Headers for the places that were sent to lately, so that most frames need no neighbour looked up.

use cambric_hal::Instant;

use super::EthernetConfig;
use super::emit::Template;
use super::interface::Socket;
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
pub(super) struct Routes(Table<Route>);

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
        let mut routes = Table::reserve(supply, capacity(config));
        let empty =
            Route { to: Socket::default(), expiry: Instant::ZERO, template: Template::EMPTY };
        while routes.push(empty).is_ok() {}
        Self(routes)
    }

    /// Where the route to `to` is, if there is one.
    #[inline]
    pub(super) fn entry(&mut self, to: Socket) -> &mut Route {
        let index = (to.ip as usize).wrapping_add(17 * usize::from(to.port)) & (self.0.len() - 1);
        &mut self.0[if FAST_PATHS { index } else { 0 }]
    }

    /// The headers for `to`, unless they have to be made again.
    #[inline]
    pub(super) fn get(&mut self, to: Socket, now: Instant) -> Option<&Template> {
        let route = self.entry(to);
        (FAST_PATHS && route.to == to && now < route.expiry).then_some(&route.template)
    }

    pub(super) fn clear(&mut self) {
        if FAST_PATHS {
            self.0.iter_mut().for_each(|route| route.expiry = Instant::ZERO);
        }
    }
}

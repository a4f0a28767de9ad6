//! What a connection is lent for a call: its endpoint, and the domain's pools. The methods here are
//! the work that needs no connection.

mod bytes;
mod finish;
mod pin;
mod receives;

use cambric_hal::Error;
pub(super) use receives::Source;

use super::endpoint::EndpointState;
use super::pools::Pools;
use crate::event::Event;
use crate::handles::{ContactId, Endpoint};

/// A table could not grow.
pub(super) const NO_MEMORY: Error = Error::NoMemory { needed: 4096 };

pub(crate) struct Context<'a> {
    pub(super) endpoint: &'a mut EndpointState,
    pub(super) pools: &'a mut Pools,
}

impl Context<'_> {
    /// A copy for a call that is out of line, so that the original can stay in registers.
    #[inline]
    pub(super) fn reborrow(&mut self) -> Context<'_> {
        Context { endpoint: self.endpoint, pools: self.pools }
    }

    /// Queues an event, if the endpoint has a queue for them.
    pub(super) fn announce(&mut self, event: impl FnOnce(Endpoint) -> Event) {
        if let Some(queue) = self.endpoint.events {
            self.pools.events.push(queue, Ok(event(self.endpoint.handle)));
        }
    }

    /// Whether a process may send messages and reach regions.
    #[inline]
    pub(super) fn admits(&self, process: ContactId) -> bool {
        !self.endpoint.kind.has_connections()
            || self.endpoint.is_paired_with(&self.pools.book, process)
    }
}

//! Adds and removes endpoints.

use cambric_hal::{Address, Error, LandingQueue};

use super::Engine;
use crate::handles::{Endpoint, EndpointId, TransferId};
use crate::hint::likely;
use crate::operation::NO_QUEUE;
use crate::protocol::endpoint::{EndpointState, Life};
use crate::protocol::options::EndpointKind;
use crate::protocol::transfer::{Loan, Stage};

/// Why an endpoint takes no posts. An [`Error`] from a call might be any value as far as the
/// optimiser knows, and it would check the handle again.
pub(crate) struct Unready(Option<Life>);

impl From<Unready> for Error {
    #[cold]
    #[inline(never)]
    fn from(Unready(life): Unready) -> Self {
        match life {
            None => Self::Stale("endpoint"),
            Some(Life::Draining) => Self::ShutDown,
            Some(Life::Listening) => Self::Invalid("a listener carries no data"),
            Some(_) => Self::Invalid("the endpoint is not enabled"),
        }
    }
}

impl Engine {
    pub(crate) fn add_endpoint(
        &mut self,
        kind: EndpointKind,
        address: Address,
        landing: Option<LandingQueue>,
    ) -> Result<Endpoint, Error> {
        let (seed, full) = (self.draw(), Error::Limit("endpoints"));
        self.endpoints.make_room().ok_or(full)?;
        // One with connections still has peers, so it gets an address vector of its own.
        let vector = kind.has_connections().then(|| self.pools.book.open(None)).transpose()?;
        let (handle, state) = self.endpoints.acquire().ok_or(full)?;
        state.handle = Endpoint(handle);
        state.kind = kind;
        state.address = address;
        state.landing = landing;
        state.matcher.seed(seed);
        if let Some(vector) = vector {
            state.vector = Some(vector.0.index() as u16);
            self.pools.book.vectors[vector.0.index()].endpoints = 1;
        }
        Ok(Endpoint(handle))
    }

    #[inline]
    pub(crate) fn endpoint(&mut self, endpoint: Endpoint) -> Result<&mut EndpointState, Error> {
        self.endpoints.get_mut(endpoint.0).ok_or(Error::Stale("endpoint"))
    }

    /// Refuses an endpoint that takes no posts.
    #[inline]
    pub(crate) fn posting(&self, endpoint: Endpoint) -> Result<EndpointId, Unready> {
        match self.endpoints.get(endpoint.0) {
            Some(state) if likely(state.life == Life::Enabled) => Ok(endpoint.id()),
            _ => Err(self.unready(endpoint)),
        }
    }

    #[cold]
    pub(crate) fn unready(&self, endpoint: Endpoint) -> Unready {
        Unready(self.endpoints.get(endpoint.0).map(|state| state.life))
    }

    /// Finishes an endpoint whose device has been dropped, and so holds nothing.
    pub(crate) fn remove_endpoint(&mut self, endpoint: EndpointId) {
        self.for_each_connection_of(endpoint, Self::remove_connection);
        // A batch's registration ends with its last part, so all loans end before any transfer.
        for releases in [false, true] {
            let mut from = 0;
            while let Some(index) = self.pools.transfers.records.next_taken(&mut from) {
                let record = &mut self.pools.transfers.records[index];
                match record.stage {
                    _ if record.endpoint != endpoint => {}
                    _ if !releases => record.loan = Loan::default(),
                    Stage::Over { .. } => self.context(endpoint).release(TransferId(index)),
                    Stage::Landing => {
                        self.context(endpoint).end_as(TransferId(index), Err(Error::Cancelled))
                    }
                    _ => {}
                }
            }
        }
        let (state, pools) = (self.endpoints.remove(endpoint.0), &mut self.pools);
        let mut from = 0;
        while let Some(region) = pools.regions.slab.next_taken(&mut from) {
            pools.regions.slab[region].registrations.retain(|&(with, _)| with != endpoint);
        }
        let reporting = state.reporting;
        for queue in [reporting.sends, reporting.receives].into_iter().filter(|&it| it != NO_QUEUE)
        {
            pools.ops.queues[queue].bindings -= 1;
        }
        for kind in reporting.counted.iter() {
            pools.ops.counters.states[reporting.counters[kind.index()]].bindings -= 1;
        }
        if let Some(queue) = state.events {
            pools.events.queues[queue.0.index()].bindings -= 1;
        }
        if let Some(vector) = state.vector {
            pools.book.vacate(vector, state.seat);
            if state.kind.has_connections() {
                pools.book.close(vector);
            }
        }
    }
}

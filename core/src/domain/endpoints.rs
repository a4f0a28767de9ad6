//! Opening, binding, connecting and closing endpoints.

use cambric_hal::{Address, Device, Error, Instant, WithRdma};

use super::{Domain, Port};
use crate::address::AddressVectorKind;
use crate::event::ConnectionRequest;
use crate::features::{COUNTERS, NEED_BULK, NEED_CONNECTIONS, NEED_COUNTERS, NEED_RDMA};
use crate::handles::{AddressVector, CompletionQueue, Counter, Endpoint, EventQueue, Peer};
use crate::operation::{Counted, NO_QUEUE, Quota};
use crate::protocol::{EndpointKind, EndpointOptions, Engine, Life, Peeked, Pending};
use crate::stats::{Stats, Usage};
use crate::storage::Handle;

/// Something that an endpoint uses. Several endpoints may share each.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Binding {
    /// Where its peers' addresses are.
    Addresses(AddressVector),
    /// Where its sends, writes, reads and atomics complete.
    Sends(CompletionQueue),
    /// Where its receives complete, and peers' immediates arrive.
    Receives(CompletionQueue),
    /// What counts these kinds of its operations.
    Counter(Counter, Counted),
    /// Where news of its peers and its connection goes.
    Events(EventQueue),
}

/// An enabled reliable endpoint, and the objects that were made for it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ReadyEndpoint {
    /// The endpoint.
    pub endpoint: Endpoint,
    /// Its address vector, a map.
    pub addresses: AddressVector,
    /// The queue where all of its operations complete.
    pub completions: CompletionQueue,
    /// Its event queue.
    pub events: EventQueue,
}

impl<D: Device> Domain<D> {
    /// Opens an endpoint on a device. [`bind`](Self::bind) what it needs, then [`enable`](Self::enable) it.
    pub fn open_endpoint(&mut self, mut device: D, kind: EndpointKind) -> Result<Endpoint, Error> {
        let landing = device.rdma().and_then(|rdma| rdma.zero_copy()?.queue());
        match (kind, landing) {
            (EndpointKind::Reliable, Some(_)) => NEED_RDMA?,
            (_, Some(_)) => {
                return Err(Error::Unsupported("zero-copy receive on this kind of endpoint"));
            }
            (EndpointKind::Connected | EndpointKind::Listener, None) => NEED_CONNECTIONS?,
            _ => {}
        }
        let index = self.engine.endpoints.make_room();
        let port =
            index.and_then(|it| self.ports.reach(it as usize)).ok_or(Error::Limit("endpoints"))?;
        let endpoint = self.engine.add_endpoint(kind, device.address(), landing)?;
        port.device = Some(device);
        Ok(endpoint)
    }

    /// Opens and enables a reliable endpoint with an address vector and queues of its own.
    pub fn open_ready(&mut self, device: D) -> Result<ReadyEndpoint, Error> {
        // Asking first leaves nothing to undo.
        let Engine { endpoints, pools, .. } = &mut self.engine;
        endpoints.make_room().ok_or(Error::Limit("endpoints"))?;
        pools.book.vectors.make_room().ok_or(Error::Limit("address vectors"))?;
        pools.ops.queues.make_room().ok_or(Error::Limit("completion queues"))?;
        pools.events.queues.make_room().ok_or(Error::Limit("event queues"))?;
        let endpoint = self.open_endpoint(device, EndpointKind::Reliable)?;
        let addresses = self.open_address_vector(AddressVectorKind::Map)?;
        let (completions, events) = (self.open_completion_queue()?, self.open_event_queue()?);
        use Binding::{Addresses, Events, Receives, Sends};
        for binding in
            [Addresses(addresses), Sends(completions), Receives(completions), Events(events)]
        {
            self.bind(endpoint, binding)?;
        }
        self.enable(endpoint).map(|()| ReadyEndpoint { endpoint, addresses, completions, events })
    }

    /// Binds something to an endpoint that is not yet enabled. A counter can be bound later too.
    pub fn bind(&mut self, endpoint: Endpoint, binding: Binding) -> Result<(), Error> {
        fn set<T>(place: &mut Option<T>, value: T, bindings: &mut u32) -> Result<(), Error> {
            if place.is_some() {
                return Err(Error::Invalid("the endpoint already has a binding of this kind"));
            }
            *place = Some(value);
            *bindings += 1;
            Ok(())
        }
        let engine = &mut self.engine;
        let state = engine.endpoints.get_mut(endpoint.0).ok_or(Error::Stale("endpoint"))?;
        if state.life != Life::Disabled && !matches!(binding, Binding::Counter(..)) {
            return Err(Error::Invalid("an endpoint is bound before it is enabled"));
        }
        match binding {
            Binding::Addresses(vector) => {
                let index = engine.pools.book.vector(vector)?;
                let found = &mut engine.pools.book.vectors[u32::from(index)];
                set(&mut state.vector, index, &mut found.endpoints)?;
                state.seat = found.seats.add_vacant();
                Ok(())
            }
            Binding::Sends(queue) | Binding::Receives(queue) => {
                let reporting = &mut state.reporting;
                let side = if matches!(binding, Binding::Sends(_)) {
                    &mut reporting.sends
                } else {
                    &mut reporting.receives
                };
                let found = engine
                    .pools
                    .ops
                    .queues
                    .get_mut(queue.0)
                    .ok_or(Error::Stale("completion queue"))?;
                let mut bound = Some(*side).filter(|&queue| queue != NO_QUEUE);
                set(&mut bound, queue.0.index(), &mut found.bindings)?;
                *side = queue.0.index();
                Ok(())
            }
            Binding::Events(queue) => {
                set(&mut state.events, queue, &mut engine.pools.events.get(queue)?.bindings)
            }
            Binding::Counter(..) if !COUNTERS => NEED_COUNTERS,
            Binding::Counter(_, kinds) if state.reporting.counted.intersects(kinds) => {
                Err(Error::Invalid("the endpoint already counts one of these kinds"))
            }
            Binding::Counter(counter, kinds) => {
                let found = engine.pools.ops.counters.get(counter)?;
                for kind in (kinds & Counted::all()).iter() {
                    state.reporting.counted |= kind;
                    state.reporting.counters[kind.index()] = counter.0.index();
                    found.bindings += 1;
                }
                Ok(())
            }
        }
    }

    /// Lets an endpoint take posts and packets, or names the binding that it lacks.
    pub fn enable(&mut self, endpoint: Endpoint) -> Result<(), Error> {
        let state = self.engine.endpoint(endpoint)?;
        let carries_data = state.kind != EndpointKind::Listener;
        let refuse_if =
            |is_so, complaint| if is_so { Err(Error::Invalid(complaint)) } else { Ok(()) };
        refuse_if(state.life == Life::Draining, "the endpoint is shut down")?;
        refuse_if(state.vector.is_none(), "the endpoint has no address vector")?;
        refuse_if(
            carries_data && state.reporting.sends == NO_QUEUE,
            "the endpoint has no completion queue for sends",
        )?;
        refuse_if(
            carries_data && state.reporting.receives == NO_QUEUE,
            "the endpoint has no completion queue for receives",
        )?;
        refuse_if(
            state.kind.has_connections() && state.events.is_none(),
            "the endpoint has no event queue",
        )?;
        state.life = if carries_data { Life::Enabled } else { Life::Listening };
        let port = &mut self.ports[endpoint.0.index() as usize];
        port.polled_as = endpoint.id();
        if carries_data {
            port.posted_as = endpoint;
        }
        Ok(())
    }

    /// Where peers reach an endpoint.
    pub fn address(&self, endpoint: Endpoint) -> Result<Address, Error> {
        self.device(endpoint).map(D::address)
    }

    /// An endpoint's settings.
    pub fn options(&self, endpoint: Endpoint) -> Result<EndpointOptions, Error> {
        self.engine
            .endpoints
            .get(endpoint.0)
            .map(|state| state.options)
            .ok_or(Error::Stale("endpoint"))
    }

    /// Changes an endpoint's settings.
    pub fn set_options(
        &mut self,
        endpoint: Endpoint,
        options: EndpointOptions,
    ) -> Result<(), Error> {
        let (engine, device, index) = self.parts(endpoint)?;
        if options.tally_immediates {
            NEED_BULK?;
        }
        device.set_policy(options.policy);
        engine.endpoints[index].options = options;
        engine.pools.agenda.wants_tick = true;
        Ok(())
    }

    /// An endpoint's statistics.
    pub fn stats(&self, endpoint: Endpoint) -> Result<Stats, Error> {
        let state = self.engine.endpoints.get(endpoint.0).ok_or(Error::Stale("endpoint"))?;
        let (pools, limits) = (&self.engine.pools, self.limits());
        let (staging, arrivals) = (&pools.staging, &pools.arrivals);
        Ok(Stats {
            comparisons: state.matcher.comparisons(),
            errors: state.reporting.errors,
            peers: self.engine.connection_usage(),
            sends: pools.ops.usage(Quota::Sends),
            receives: pools.ops.usage(Quota::Receives),
            pieces: pools.ops.usage(Quota::Pieces),
            responses: pools.transfers.served,
            injects: Usage::new(
                staging.in_use().min(limits.injects),
                staging.high_water().min(limits.injects),
                limits.injects,
            ),
            unexpected_messages: Usage::new(
                arrivals.in_use,
                arrivals.records.high_water(),
                limits.unexpected_messages,
            ),
            unexpected_chunks: Usage { limit: limits.chunks(), ..pools.payloads.usage() },
            ..state.stats
        })
    }

    /// An endpoint's unfinished operations, each with what it waits for.
    pub fn pending(&self, endpoint: Endpoint) -> Result<impl Iterator<Item = Pending> + '_, Error> {
        self.device(endpoint).map(|_| self.engine.pending(endpoint.id()))
    }

    /// The messages that await a receive at an endpoint, oldest first: untagged, and then tagged.
    pub fn unexpected(
        &self,
        endpoint: Endpoint,
    ) -> Result<impl Iterator<Item = Peeked> + '_, Error> {
        self.device(endpoint).map(|_| self.engine.unexpected(endpoint.id()))
    }

    /// Asks the listener at `address` for a connection, with up to 256 bytes of `data`. The outcome
    /// is an [`Event::Connected`](crate::Event::Connected) or an [`ErrorEvent`](crate::ErrorEvent).
    /// Receives may be posted before that, and sends after.
    pub fn connect(
        &mut self,
        endpoint: Endpoint,
        address: &Address,
        data: &[u8],
    ) -> Result<(), Error> {
        let (engine, device, index) = self.posting(endpoint)?;
        engine.pair(index, address, None, data)?;
        engine.transmit(device, index);
        Ok(())
    }

    /// Accepts a request on a fresh connected endpoint. The outcome is as for [`connect`](Self::connect).
    pub fn accept(
        &mut self,
        endpoint: Endpoint,
        request: &ConnectionRequest,
        data: &[u8],
    ) -> Result<(), Error> {
        let (engine, device, index) = self.posting(endpoint)?;
        engine.pair(index, &request.address, Some(request.nonce), data)?;
        engine.transmit(device, index);
        Ok(())
    }

    /// Turns down a request that `listener` received.
    pub fn reject(
        &mut self,
        listener: Endpoint,
        request: &ConnectionRequest,
        data: &[u8],
    ) -> Result<(), Error> {
        let (engine, device, index) = self.parts(listener)?;
        engine.reject(index, request, data)?;
        engine.transmit(device, index);
        Ok(())
    }

    /// The other end of a connected endpoint, or why there is none.
    pub fn connected_peer(&self, endpoint: Endpoint) -> Result<Peer, Error> {
        self.device(endpoint)?;
        self.engine.endpoints[endpoint.id()].paired_peer()
    }

    /// Starts closing an endpoint in good order. It takes no more posts, its receives are
    /// cancelled, its sends go on until they finish or `deadline` passes, and then its peers are
    /// told. Poll until [`is_drained`](Self::is_drained), then [`close_endpoint`](Self::close_endpoint).
    pub fn shut_down(&mut self, endpoint: Endpoint, deadline: Instant) -> Result<(), Error> {
        let (engine, device, index) = self.parts(endpoint)?;
        engine.begin_draining(index, deadline);
        engine.transmit(device, index);
        let port = &mut self.ports[index.0 as usize];
        port.polled_as = index;
        port.posted_as = Endpoint(Handle::NONE);
        Ok(())
    }

    /// Whether an endpoint has no peers left. If one that has been shut down has none, but
    /// something that it sent may not have arrived, this is the error that says why.
    pub fn is_drained(&self, endpoint: Endpoint) -> Result<bool, Error> {
        self.engine.endpoints.get(endpoint.0).ok_or(Error::Stale("endpoint"))?.is_drained()
    }

    /// Closes an endpoint now, and drops its device. Whatever was unfinished completes as
    /// cancelled, in queues that stay open, so every buffer comes back.
    pub fn close_endpoint(&mut self, endpoint: Endpoint) -> Result<(), Error> {
        let (engine, _, index) = self.parts(endpoint)?;
        engine.begin_draining(index, Instant::NEVER);
        engine.cut_connections(index, Error::Cancelled);
        self.ports[index.0 as usize] = Port::default();
        self.engine.remove_endpoint(index);
        Ok(())
    }

    /// Every open endpoint.
    pub fn endpoints(&self) -> impl Iterator<Item = Endpoint> + '_ {
        let endpoints = &self.engine.endpoints;
        (0..endpoints.high_water()).filter_map(|index| endpoints.handle(index).map(Endpoint))
    }
}

//! Opening, binding, connecting and closing endpoints.

use cambric_hal::{Address, Device, Error, Instant};

use super::{Domain, Port};
use crate::address::AddressVectorKind;
use crate::events::{ConnectionRequest, Counted, Quota, Stats, Usage};
use crate::features::{COUNTERS, NEED_BULK, NEED_CONNECTIONS, NEED_COUNTERS, NEED_RDMA};
use crate::handles::{AddressVector, CompletionQueue, Counter, Endpoint, EventQueue, Peer};
use crate::matching::FREE_BYTES;
use crate::protocol::{
    EndpointKind, EndpointOptions, Life, NO_QUEUE, Pending, RECEIVE_QUEUE, SEND_QUEUE,
};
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
        let landing = device.zero_copy().and_then(|device| device.queue());
        match (kind, landing) {
            (EndpointKind::Reliable, Some(_)) => NEED_RDMA?,
            (_, Some(_)) => {
                return Err(Error::Unsupported("zero-copy receive on this kind of endpoint"));
            }
            (EndpointKind::Connected | EndpointKind::Listener, None) => NEED_CONNECTIONS?,
            _ => {}
        }
        let endpoint = self.engine.add_endpoint(kind, device.address(), landing)?;
        let port = self.ports.reach(endpoint.0.index() as usize);
        port.expect("there is a port for each endpoint").device = Some(device);
        Ok(endpoint)
    }

    /// Opens and enables a reliable endpoint with an address vector and queues of its own.
    pub fn open_ready(&mut self, device: D) -> Result<ReadyEndpoint, Error> {
        // Asking first leaves nothing to undo.
        let engine = &self.engine;
        let room = [
            (engine.book.vectors.is_full(), "address vectors"),
            (engine.queues.is_full(), "completion queues"),
            (engine.events.queues.is_full(), "event queues"),
        ];
        if let Some((_, what)) =
            room.into_iter().find(|(is_full, _)| *is_full && !engine.endpoints.is_full())
        {
            return Err(Error::Limit(what));
        }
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

    /// Binds something to an endpoint that is not yet enabled.
    pub fn bind(&mut self, endpoint: Endpoint, binding: Binding) -> Result<(), Error> {
        fn set<T>(place: &mut Option<T>, value: T, bindings: &mut u32) -> Result<(), Error> {
            if place.is_some() {
                return Err(Error::Invalid("the endpoint already has a binding of this kind"));
            }
            (*place, *bindings) = (Some(value), *bindings + 1);
            Ok(())
        }
        let engine = &mut self.engine;
        let state = engine.endpoints.get_mut(endpoint.0).ok_or(Error::Stale("endpoint"))?;
        if state.life != Life::Disabled {
            return Err(Error::Invalid("an endpoint is bound before it is enabled"));
        }
        match binding {
            Binding::Addresses(vector) => {
                let index = engine.book.vector(vector)?;
                set(&mut state.vector, index, &mut engine.book.vectors[index.into()].endpoints)
            }
            Binding::Sends(queue) | Binding::Receives(queue) => {
                let side =
                    if matches!(binding, Binding::Sends(_)) { SEND_QUEUE } else { RECEIVE_QUEUE };
                let found =
                    engine.queues.get_mut(queue.0).ok_or(Error::Stale("completion queue"))?;
                let mut bound = Some(state.queues[side]).filter(|&queue| queue != NO_QUEUE);
                set(&mut bound, queue.0.index(), &mut found.bindings)?;
                state.queues[side] = queue.0.index();
                Ok(())
            }
            Binding::Events(queue) => {
                set(&mut state.events, queue, &mut engine.events.get(queue)?.bindings)
            }
            Binding::Counter(..) if !COUNTERS => NEED_COUNTERS,
            Binding::Counter(_, kinds) if state.counted.intersects(kinds) => {
                Err(Error::Invalid("the endpoint already counts one of these kinds"))
            }
            Binding::Counter(counter, kinds) => {
                let found = engine.counters.get_mut(counter.0).ok_or(Error::Stale("counter"))?;
                state.counted |= kinds & Counted::all();
                (kinds & Counted::all()).iter().try_for_each(|kind| {
                    set(
                        &mut state.counters[kind.bits().trailing_zeros() as usize],
                        counter,
                        &mut found.bindings,
                    )
                })
            }
        }
    }

    /// Lets an endpoint take posts and packets, or names the binding that it lacks.
    pub fn enable(&mut self, endpoint: Endpoint) -> Result<(), Error> {
        let state = self.engine.endpoint(endpoint)?;
        let carries_data = state.kind != EndpointKind::Listener;

        let lacks = [
            (state.life == Life::Draining, "the endpoint is shut down"),
            (state.vector.is_none(), "the endpoint has no address vector"),
            (
                carries_data && state.queues[SEND_QUEUE] == NO_QUEUE,
                "the endpoint has no completion queue for sends",
            ),
            (
                carries_data && state.queues[RECEIVE_QUEUE] == NO_QUEUE,
                "the endpoint has no completion queue for receives",
            ),
            (
                state.kind.has_connections() && state.events.is_none(),
                "the endpoint has no event queue",
            ),
        ];
        if let Some((_, complaint)) = lacks.into_iter().find(|(is_lacking, _)| *is_lacking) {
            return Err(Error::Invalid(complaint));
        }
        (state.life, state.takes_posts) = (Life::Enabled, carries_data);
        let port = &mut self.ports[endpoint.0.index() as usize];
        port.is_polled = true;
        if state.takes_shortcuts() {
            state.shortcut_key = endpoint;
            if self.engine.limits.inject_bytes as usize >= FREE_BYTES {
                port.shortcut_key = endpoint;
            }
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
        engine.want_ticks();
        Ok(())
    }

    /// An endpoint's statistics.
    pub fn stats(&self, endpoint: Endpoint) -> Result<Stats, Error> {
        let (engine, limits) = (&self.engine, self.limits());
        let stats = engine.endpoints.get(endpoint.0).ok_or(Error::Stale("endpoint"))?.stats;
        let (arrivals, (packets, bytes)) =
            (&engine.arrivals, self.ports[endpoint.0.index() as usize].sent);
        Ok(Stats {
            packets_sent: stats.packets_sent + packets,
            bytes_sent: stats.bytes_sent + bytes,
            peers: Usage::new(engine.session_count, engine.sessions.high_water(), limits.peers),
            sends: engine.ops.usage(Quota::Sends),
            receives: engine.ops.usage(Quota::Receives),
            pieces: engine.ops.usage(Quota::Pieces),
            responses: engine.ops.usage(Quota::Responses),
            injects: Usage::new(
                engine.staging.in_use(),
                engine.staging.high_water(),
                limits.injects,
            ),
            unexpected_messages: Usage::new(
                arrivals.in_use,
                arrivals.slab.high_water(),
                limits.unexpected_messages,
            ),
            unexpected_chunks: engine.payloads.usage(),
            ..stats
        })
    }

    /// An endpoint's unfinished operations, each with what it waits for.
    pub fn pending(&self, endpoint: Endpoint) -> Result<impl Iterator<Item = Pending> + '_, Error> {
        self.device(endpoint).map(|_| self.engine.pending(endpoint.0.index()))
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
        engine.connect(index, address, None, data)?;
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
        engine.connect(index, &request.address, Some(request.nonce), data)?;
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
        self.engine.connected_peer(endpoint.0.index())
    }

    /// Starts closing an endpoint in good order. It takes no more posts, its receives are
    /// cancelled, its sends go on until they finish or `deadline` passes, and then its peers are
    /// told. Poll until [`is_drained`](Self::is_drained), then [`close_endpoint`](Self::close_endpoint).
    pub fn shut_down(&mut self, endpoint: Endpoint, deadline: Instant) -> Result<(), Error> {
        let (engine, device, index) = self.parts(endpoint)?;
        engine.begin_draining(index, deadline);
        engine.transmit(device, index);
        let port = &mut self.ports[index as usize];
        (port.is_polled, port.shortcut_key) = (true, Endpoint(Handle::NONE));
        Ok(())
    }

    /// Whether an endpoint has no peers left, so that closing it loses nothing.
    pub fn is_drained(&self, endpoint: Endpoint) -> Result<bool, Error> {
        self.engine
            .endpoints
            .get(endpoint.0)
            .map(|state| state.sessions == 0)
            .ok_or(Error::Stale("endpoint"))
    }

    /// Closes an endpoint now, and drops its device. Whatever was unfinished completes as
    /// cancelled, in queues that stay open, so every buffer comes back.
    pub fn close_endpoint(&mut self, endpoint: Endpoint) -> Result<(), Error> {
        let (engine, _, index) = self.parts(endpoint)?;
        engine.begin_draining(index, Instant::NEVER);
        engine.cut_sessions(index, Error::Cancelled);
        self.ports[index as usize] = Port::default();
        self.engine.remove_endpoint(index);
        Ok(())
    }

    /// Every open endpoint.
    pub fn endpoints(&self) -> impl Iterator<Item = Endpoint> + '_ {
        let endpoints = &self.engine.endpoints;
        (0..endpoints.high_water()).filter_map(|index| endpoints.handle(index).map(Endpoint))
    }
}

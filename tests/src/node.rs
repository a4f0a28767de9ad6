//! An endpoint in a rig, with short forms of the calls that tests make most.

use std::cell::RefMut;
use std::rc::Rc;

use cambric_core::{
    Access, Address, AddressVector, AddressVectorKind, Atomic, Binding, Buffer, Completion,
    CompletionQueue, Count, Counted, Counter, Endpoint, EndpointKind, EndpointOptions, Error,
    Event, EventQueue, Match, Operation, Options, Peer, Region, RegionOptions, RemoteRegion, Route,
    Stats,
};

use crate::rig::Process;
use crate::{Domain, Rig, assert_pattern, pattern};

/// A place in a peer's region.
type Place<'a> = (&'a RemoteRegion, u64);

/// An endpoint and its queues. Its waits run the whole rig, and its posts panic if refused.
///
/// Dropping it checks that no completion was left over.
pub struct Node {
    /// Its number in the fabric.
    pub number: u64,
    /// The endpoint.
    pub endpoint: Endpoint,
    /// Its address.
    pub address: Address,
    /// Its address vector, a map.
    pub addresses: AddressVector,
    /// Where all of its operations complete.
    pub completions: CompletionQueue,
    /// Its event queue.
    pub events: EventQueue,
    process: Rc<Process>,
    rig: Rig,
}

/// Life and death.
impl Node {
    pub(crate) fn open(rig: &Rig, process: Rc<Process>, number: u64, kind: EndpointKind) -> Self {
        let addresses = process.domain.borrow_mut().open_address_vector(AddressVectorKind::Map);
        Self::open_on(rig, process, number, kind, addresses.unwrap())
    }

    fn open_on(
        rig: &Rig,
        process: Rc<Process>,
        number: u64,
        kind: EndpointKind,
        addresses: AddressVector,
    ) -> Self {
        let mut domain = process.domain.borrow_mut();
        let endpoint = domain.open_endpoint(rig.device_at(number), kind).unwrap();
        let (completions, events) =
            (domain.open_completion_queue().unwrap(), domain.open_event_queue().unwrap());
        if matches!(kind, EndpointKind::Reliable | EndpointKind::Datagram) {
            domain.bind(endpoint, Binding::Addresses(addresses)).unwrap();
        }
        use Binding::{Events, Receives, Sends};
        for binding in [Sends(completions), Receives(completions), Events(events)] {
            domain.bind(endpoint, binding).unwrap();
        }
        let address = domain.address(endpoint).unwrap();
        drop(domain);
        let rig = rig.clone();
        Self { number, endpoint, address, addresses, completions, events, process, rig }
    }

    /// Enables the endpoint.
    #[must_use]
    pub fn enabled(self) -> Self {
        self.domain().enable(self.endpoint).unwrap();
        self
    }

    /// Another enabled endpoint in the same domain.
    pub fn sibling(&self, kind: EndpointKind) -> Self {
        Self::open(&self.rig, self.process.clone(), self.rig.next_number(), kind).enabled()
    }

    /// A sibling that shares its address vector.
    pub fn partner(&self) -> Self {
        let (process, number) = (self.process.clone(), self.rig.next_number());
        Self::open_on(&self.rig, process, number, EndpointKind::Reliable, self.addresses).enabled()
    }

    /// The domain, for everything that has no short form. Do not keep it across a wait.
    #[track_caller]
    pub fn domain(&self) -> RefMut<'_, Domain> {
        self.process.domain.borrow_mut()
    }

    /// Changes the endpoint's settings.
    pub fn configure(&self, change: impl FnOnce(&mut EndpointOptions)) {
        let mut options = self.domain().options(self.endpoint).unwrap();
        change(&mut options);
        self.domain().set_options(self.endpoint, options).unwrap();
    }

    /// Stops polling its domain, as when a program computes, or starts again.
    pub fn pause(&self, is_paused: bool) {
        self.process.is_paused.set(is_paused);
    }

    /// Closes the endpoint in good order.
    #[track_caller]
    pub fn close(&self) {
        self.domain().shut_down(self.endpoint, cambric_core::Instant::NEVER).unwrap();
        self.rig.until_true("a drain", || self.domain().is_drained(self.endpoint).unwrap());
        self.domain().close_endpoint(self.endpoint).unwrap();
    }

    /// Ends it without a word to its peers.
    pub fn kill(self) {
        self.rig.kill(self.number);
        while self.try_next().is_some() {}
    }

    /// Its handle for another node, which this inserts.
    pub fn peer(&self, other: &Self) -> Peer {
        let mut domain = self.domain();
        // Inserting it again would lift a refusal.
        let known = domain
            .connected_peer(self.endpoint)
            .ok()
            .or(domain.find(self.addresses, &other.address));
        known.unwrap_or_else(|| domain.insert(self.addresses, &other.address).unwrap())
    }

    /// Waits for the handshake with another node.
    #[track_caller]
    pub fn reach(&self, other: &Self) -> Route {
        let peer = self.peer(other);
        self.rig.until("a handshake", || self.domain().reach(self.endpoint, peer).unwrap())
    }
}

/// Posts.
impl Node {
    /// Posts a send.
    #[track_caller]
    pub fn send(&self, to: &Self, tag: u64, buffer: impl Into<Buffer>) -> Operation {
        self.try_send(self.peer(to), Some(tag), buffer.into(), Options::new()).unwrap()
    }

    /// Posts a send with options.
    #[track_caller]
    pub fn send_with(&self, to: &Self, tag: u64, bytes: Vec<u8>, options: Options) -> Operation {
        self.try_send(self.peer(to), Some(tag), bytes.into(), options).unwrap()
    }

    /// Posts a send, which may be refused.
    pub fn try_send(
        &self,
        to: Peer,
        tag: Option<u64>,
        buffer: Buffer,
        options: Options,
    ) -> Result<Operation, Error> {
        Ok(self.domain().send(self.endpoint, to, tag, buffer, options)?)
    }

    /// Injects a message, waiting for room if need be.
    #[track_caller]
    pub fn inject(&self, to: &Self, tag: u64, bytes: &[u8]) {
        let to = self.peer(to);
        self.insist(|| self.try_inject(to, Some(tag), bytes, Options::new()));
    }

    /// Injects a message, which may be refused.
    pub fn try_inject(
        &self,
        to: Peer,
        tag: Option<u64>,
        bytes: &[u8],
        options: Options,
    ) -> Result<(), Error> {
        self.domain().inject(self.endpoint, to, tag, bytes, options)
    }

    /// Repeats a post for as long as it is [busy](Error::Busy).
    #[track_caller]
    pub fn insist<T>(&self, mut post: impl FnMut() -> Result<T, Error>) -> T {
        let answer = || Some(post()).filter(|answer| !matches!(answer, Err(Error::Busy(_))));
        self.rig.until("room to post", answer).unwrap()
    }

    /// Posts a receive into `len` new bytes.
    #[track_caller]
    pub fn receive(&self, wanted: Match, len: usize) -> Operation {
        self.receive_with(wanted, vec![0; len].into(), Options::new())
    }

    /// Posts a receive with a buffer and options.
    #[track_caller]
    pub fn receive_with(&self, wanted: Match, buffer: Buffer, options: Options) -> Operation {
        self.try_receive(wanted, buffer, options).unwrap()
    }

    /// Posts a receive, which may be refused.
    pub fn try_receive(
        &self,
        wanted: Match,
        buffer: Buffer,
        options: Options,
    ) -> Result<Operation, Error> {
        Ok(self.domain().receive(self.endpoint, wanted, buffer, options)?)
    }

    /// Posts a write.
    pub fn write(
        &self,
        to: &Self,
        place: Place<'_>,
        buffer: Buffer,
        options: Options,
    ) -> Result<Operation, Error> {
        let peer = self.peer(to);
        Ok(self.domain().write(self.endpoint, peer, place, buffer, options)?)
    }

    /// Injects a write.
    pub fn inject_write(
        &self,
        to: &Self,
        place: Place<'_>,
        bytes: &[u8],
        options: Options,
    ) -> Result<(), Error> {
        let peer = self.peer(to);
        self.domain().inject_write(self.endpoint, peer, place, bytes, options)
    }

    /// Posts a read.
    pub fn read(
        &self,
        from: &Self,
        place: Place<'_>,
        buffer: Buffer,
        options: Options,
    ) -> Result<Operation, Error> {
        let peer = self.peer(from);
        Ok(self.domain().read(self.endpoint, peer, place, buffer, options)?)
    }

    /// Posts an atomic that fetches into `len` new bytes.
    pub fn atomic(
        &self,
        at: &Self,
        place: Place<'_>,
        atomic: Atomic<'_>,
        len: usize,
        options: Options,
    ) -> Result<Operation, Error> {
        let peer = self.peer(at);
        Ok(self.domain().atomic(self.endpoint, peer, place, atomic, vec![0; len], options)?)
    }
}

/// Regions and counters.
impl Node {
    /// Opens `bytes` to peers, for reading and writing.
    pub fn expose(&self, bytes: Vec<u8>) -> (Region, RemoteRegion) {
        self.expose_with(bytes.into(), RegionOptions::new(Access::all()))
    }

    /// Opens a buffer to peers.
    #[track_caller]
    pub fn expose_with(&self, buffer: Buffer, options: RegionOptions) -> (Region, RemoteRegion) {
        let region = self.domain().register(buffer, options).unwrap();
        (region, self.describe(region))
    }

    /// What a peer needs to reach a region.
    pub fn describe(&self, region: Region) -> RemoteRegion {
        self.domain().describe(region, self.endpoint).unwrap()
    }

    /// A copy of a region's bytes.
    pub fn contents(&self, region: Region) -> Vec<u8> {
        let mut domain = self.domain();
        let view = domain.view(region).unwrap();
        let mut copy = vec![0; view.len()];
        view.copy_to(&mut copy);
        copy
    }

    /// Binds a new counter to an endpoint that is not yet enabled.
    pub fn counter(&self, kinds: Counted) -> Counter {
        let counter = self.domain().open_counter().unwrap();
        self.domain().bind(self.endpoint, Binding::Counter(counter, kinds)).unwrap();
        counter
    }

    /// A counter's successes and errors.
    pub fn count(&self, counter: Counter) -> (u64, u64) {
        let Count { successes, errors } = self.domain().count(counter).unwrap();
        (successes, errors)
    }

    /// Waits until a counter's total is at least `total`, and returns its successes and errors.
    #[track_caller]
    pub fn wait_count(&self, counter: Counter, total: u64) -> (u64, u64) {
        let reached = || Some(self.count(counter)).filter(|(good, bad)| good + bad >= total);
        self.rig.until("a count", reached)
    }
}

/// Outcomes.
impl Node {
    /// The next completion, if one is waiting.
    pub fn try_next(&self) -> Option<Completion> {
        self.domain().next_completion(self.completions).ok().flatten()
    }

    /// Waits for the next completion.
    #[track_caller]
    pub fn next(&self) -> Completion {
        self.rig.until("a completion", || self.try_next())
    }

    /// Waits for the next completion, which must be a success.
    #[track_caller]
    pub fn success(&self) -> Completion {
        let done = self.next();
        assert_eq!(done.result, Ok(()), "{done:?}");
        done
    }

    /// Waits for `count` completions, which must be successes.
    #[track_caller]
    pub fn successes(&self, count: usize) -> Vec<Completion> {
        let mut all = Vec::new();
        while all.len() < count {
            all.push(self.success());
        }
        all
    }

    /// Waits for the next completion, which must be a failure.
    #[track_caller]
    pub fn failure(&self) -> Error {
        self.next().result.expect_err("the operation fails")
    }

    /// How a post ends, whether it is refused or completes.
    #[track_caller]
    pub fn outcome(&self, posted: Result<Operation, Error>) -> Result<Completion, Error> {
        let (operation, done) = (posted?, self.next());
        assert_eq!(done.operation, operation, "{done:?}");
        done.result.map(|()| done)
    }

    /// Lets the rig settle, and checks that nothing has completed.
    #[track_caller]
    pub fn assert_quiet(&self) {
        self.rig.settle();
        let done = self.try_next();
        assert!(done.is_none(), "nothing should have completed: {done:?}");
    }

    /// Waits for the next event.
    #[track_caller]
    pub fn event(&self) -> Event {
        self.rig.until("an event", || self.try_event())
    }

    /// The next event, if one is waiting.
    pub fn try_event(&self) -> Option<Event> {
        self.domain().next_event(self.events).unwrap()
    }

    /// Waits until a message that `wanted` accepts is here, unexpected.
    #[track_caller]
    pub fn await_unexpected(&self, wanted: Match) -> cambric_core::Peeked {
        self.rig.until("a message", || self.domain().peek(self.endpoint, wanted).unwrap())
    }

    /// The endpoint's statistics.
    pub fn stats(&self) -> Stats {
        self.domain().stats(self.endpoint).unwrap()
    }

    /// Sends `len` bytes to another node and checks that they arrive, and both ends complete.
    #[track_caller]
    pub fn deliver(&self, to: &Self, len: usize) {
        const TAG: u64 = 0xde11;
        to.receive(Match::tag(TAG), len);
        self.send(to, TAG, pattern(TAG, len));
        assert_pattern(to.success().bytes(), TAG, len);
        assert_eq!(self.success().len, len);
    }

    /// Waits until no operation, inject or held message takes a place in the domain's pools.
    #[track_caller]
    pub fn await_empty_pools(&self) {
        self.rig.until_true("the pools to empty", || {
            let stats = self.stats();
            let operations = [stats.sends, stats.receives, stats.pieces, stats.responses];
            let held = [stats.injects, stats.unexpected_messages, stats.unexpected_chunks];
            operations.iter().chain(&held).all(|usage| usage.in_use == 0)
        });
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let left = self.try_next();
            assert!(left.is_none(), "node {} has a completion too many: {left:?}", self.number);
        }
    }
}

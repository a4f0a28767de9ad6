//! [`Node`]: one endpoint behind a handle that threads and tasks share.

mod arena;
mod backlog;
mod blocking;
mod calls;
mod driver;
mod flight;
mod header;
mod hub;
mod inbox;
mod memory;
mod operation;
mod outbox;
mod pending;
mod pollers;
mod queue;
mod receive;
mod remote_pages;
mod request;
mod requests;
mod state;
#[cfg(feature = "tokio")]
mod tokio;
mod transfer;
mod untagged;
mod wait_list;
mod window;

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;
use std::{fmt, mem};

use cambric_core::{
    Access, Address, Buffer, Completion, Endpoint, EndpointOptions, Error, Event, Level, Match,
    Operation, OperationKind, Options, PageMap, Peer, Refused, Region, RegionOptions, RemoteRegion,
    Stats,
};

pub use self::arena::{Arena, Lease};
pub use self::blocking::Received;
use self::calls::Calls;
use self::hub::Hub;
use self::operation::{Post, Running};
use self::outbox::Outgoing;
use self::pending::Intent;
pub use self::pending::{Purpose, Unfinished};
use self::receive::Receiving;
pub use self::remote_pages::RemotePages;
pub use self::request::Request;
use self::state::{Life, State};
pub use self::transfer::Transfer;
pub use self::window::Window;
use crate::{Config, Domain, clock};

/// A message that was received.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Its sender, which can be answered.
    pub from: Peer,
    /// Its tag, or 0 if it has none.
    pub tag: u64,
    /// Its bytes.
    pub bytes: Vec<u8>,
}

/// An endpoint for blocking calls and futures. Clones share it, and any thread may use one.
///
/// Every future works on any executor and is safe to drop. A dropped receive loses no message; any
/// other operation is stopped, and may or may not have taken effect.
///
/// Threads that block on a node do its work. Otherwise a [thread](Self::progress_in_thread) does,
/// which the first future that has to wait starts, or a task of tokio.
///
/// Dropping the last clone waits for unfinished sends, up to [`Domain::LINGER`]. To wait without
/// blocking, and to learn whether all arrived, [`shut_down`](Self::shut_down) first.
#[derive(Clone)]
pub struct Node(Arc<Owner>);

/// Closes the hub, which background work holds too, when the last handle goes.
struct Owner {
    hub: Arc<Hub>,
    address: Address,
}

impl Drop for Owner {
    fn drop(&mut self) {
        let linger = if self.hub.is_poisoned() { Duration::ZERO } else { Domain::LINGER };
        match self.hub.lock() {
            Ok(mut state) => state.drain_and_close(linger),
            // A forked child leaves alone what another thread may have been changing.
            Err(_) => mem::forget(self.hub.clone()),
        }
    }
}

impl Node {
    /// The longest message that a receive allocates for. A longer one needs
    /// [`receive_into`](Self::receive_into).
    pub const MAX_ALLOCATION: usize = 1 << 30;

    /// Opens a node with the default limits, except that messages of up to 1 MiB are
    /// [eager](EndpointOptions::eager_bytes) unless a NIC could read them in place. A node often
    /// sleeps, and asking for a message's bytes would wake each end once more.
    pub fn open(config: &Config) -> Result<Self, Error> {
        let node = Self::open_in(Domain::new()?, config)?;
        if !node.try_with_domain(|domain, own| Ok(domain.device(own)?.registers_buffers()))? {
            node.configure(|options| options.eager_bytes = Some(1 << 20))?;
        }
        Ok(node)
    }

    /// Opens a node in a domain that has no endpoint yet, to choose its limits.
    #[inline(never)]
    pub fn open_in(mut domain: Domain, config: &Config) -> Result<Self, Error> {
        if domain.endpoints().next().is_some() {
            return Err(Error::Invalid("a node needs a domain that has no endpoint"));
        }
        let own = domain.open(config)?;
        let address = domain.address(own.endpoint)?;
        let mut options = domain.options(own.endpoint)?;
        options.tally_immediates = true;
        options.await_listener = false;
        options.retry_after = Duration::ZERO;
        domain.set_options(own.endpoint, options)?;
        let hub = Arc::new(Hub::new(State::new(domain, own, Calls::new(clock::seed()?))));
        Ok(Self(Arc::new(Owner { hub, address })))
    }

    /// Changes the endpoint's options. A node starts with the defaults, except that it counts
    /// immediates, fails at once where nothing listens, and dials a peer that has failed again
    /// as soon as it is used.
    ///
    /// ```
    /// # let node = cambric::Node::open(&cambric::Config::new(cambric::Transport::Shm))?;
    /// node.configure(|options| options.await_listener = true)?; // Wait for a late starter.
    /// # Ok::<(), cambric::Error>(())
    /// ```
    pub fn configure(&self, change: impl FnOnce(&mut EndpointOptions)) -> Result<(), Error> {
        self.try_with_domain(|domain, endpoint| {
            let mut options = domain.options(endpoint)?;
            change(&mut options);
            domain.set_options(endpoint, options)
        })
    }

    /// Sets how long a poller [spins](Domain::set_spin) before it sleeps.
    pub fn set_spin(&self, spin: Duration) -> Result<(), Error> {
        self.hub().lock().map(|mut state| state.driver.domain.set_spin(spin))
    }

    #[inline]
    fn hub(&self) -> &Arc<Hub> {
        &self.0.hub
    }

    /// Where peers reach this node. It prints and parses.
    pub fn address(&self) -> Address {
        self.0.address
    }

    /// The handle of the peer at an address. Nothing is sent until it is used.
    pub fn peer(&self, address: &Address) -> Result<Peer, Error> {
        let mut state = self.hub().lock()?;
        let addresses = state.driver.own.addresses;
        state.driver.engine().0.insert(addresses, address)
    }

    /// Where a peer is.
    pub fn address_of(&self, peer: Peer) -> Result<Address, Error> {
        self.hub().lock()?.driver.domain.address_of(peer)
    }

    /// Sends a message, and hands the buffer back once it is free. Messages to one peer are
    /// received in the order in which their futures were first polled.
    pub fn send(
        &self,
        to: Peer,
        tag: u64,
        buffer: impl Into<Buffer>,
    ) -> impl Future<Output = Result<Buffer, Refused>> {
        self.send_to_level(to, tag, buffer, Level::Inject)
    }

    /// As [`send`](Self::send), but it ends only once the message has got as far as `level`.
    pub fn send_to_level(
        &self,
        to: Peer,
        tag: u64,
        buffer: impl Into<Buffer>,
        level: Level,
    ) -> impl Future<Output = Result<Buffer, Refused>> {
        let send = Outgoing { to, tag, options: Options::new().level(level) };
        Running::new(self.hub(), send, buffer.into(), buffer_of)
    }

    /// Receives the first whole message that `wanted` accepts, whatever its length up to
    /// [`MAX_ALLOCATION`](Self::MAX_ALLOCATION). Each sender's come in the order sent. It fails if
    /// `wanted` names a peer and that fails. After [`NoMemory`](Error::NoMemory) the message stays.
    pub fn receive(&self, wanted: Match) -> impl Future<Output = Result<Message, Error>> {
        self.receive_into(wanted, Vec::new())
    }

    /// As [`receive`](Self::receive), reusing the memory of `spare` if the message fits in it.
    /// Receives that wait at the same time may trade theirs.
    pub fn receive_into(
        &self,
        wanted: Match,
        spare: Vec<u8>,
    ) -> impl Future<Output = Result<Message, Error>> {
        Receiving::new(self.hub(), wanted, spare)
    }

    /// Writes a buffer at an offset of a peer's region. It ends once the bytes are there.
    pub fn write(
        &self,
        to: Peer,
        at: (&RemoteRegion, u64),
        buffer: impl Into<Buffer>,
    ) -> impl Future<Output = Result<Buffer, Refused>> {
        self.run(
            Intent::new(OperationKind::Write, to),
            buffer.into(),
            move |domain, endpoint, buffer| domain.write(endpoint, to, at, buffer, Options::new()),
        )
    }

    /// Fills a buffer from an offset of a peer's region.
    pub fn read(
        &self,
        from: Peer,
        at: (&RemoteRegion, u64),
        buffer: impl Into<Buffer>,
    ) -> impl Future<Output = Result<Buffer, Refused>> {
        self.run(
            Intent::new(OperationKind::Read, from),
            buffer.into(),
            move |domain, endpoint, buffer| domain.read(endpoint, from, at, buffer, Options::new()),
        )
    }

    /// Writes pages of a buffer to pages of a peer's region, counted from the offset. Each carries
    /// the `immediate`, if there is one, which the peer must [expect](Self::expect_immediates).
    pub fn write_pages(
        &self,
        to: Peer,
        at: (&RemoteRegion, u64),
        pages: PageMap<'_>,
        immediate: Option<u32>,
        buffer: impl Into<Buffer>,
    ) -> impl Future<Output = Result<Buffer, Refused>> {
        let options = immediate.map_or(Options::new(), |data| Options::new().data(data.into()));
        self.run(
            Intent::new(OperationKind::Write, to),
            buffer.into(),
            move |domain, endpoint, buffer| {
                domain.write_pages(endpoint, to, at, pages, buffer, options)
            },
        )
    }

    /// Waits until `count` writes with this immediate have landed, however early, and says how many
    /// bytes they had. With `from`, only that peer's count, and it fails if the peer does. Dropping
    /// it forgets those that it had counted.
    pub async fn expect_immediates(
        &self,
        immediate: u32,
        count: u32,
        from: Option<Peer>,
    ) -> Result<usize, Error> {
        let tally =
            Post::new(Intent::new(OperationKind::Tally, from), |domain, endpoint, buffer| {
                let posted =
                    domain.expect_immediates(endpoint, immediate, count, from, Options::new());
                posted.map_err(|error| Refused { error, buffer })
            });
        Ok(Running::new(self.hub(), tally, Buffer::empty(), |end| end.len).await?)
    }

    /// Drops the early writes with this immediate from the count, as when their request has been
    /// given up, and says how many there were.
    pub fn forget_immediates(&self, immediate: u32) -> Result<u64, Error> {
        self.try_with_domain(|domain, endpoint| domain.forget_immediates(endpoint, immediate))
    }

    /// Runs any operation of [`Domain`] that ends in one completion, so neither a
    /// [quiet](Options::quiet) one nor a multi-receive. `post` is called again while it is refused
    /// as [`Busy`](Error::Busy), and must not use the node.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use cambric::{Access, Atomic, AtomicOp, Buffer, Config, Node, Options, Transport};
    /// # let node = Node::open(&Config::new(Transport::Shm))?;
    /// # let peer = node.peer(&node.address())?;
    /// # let (_, region) = node.share(vec![0; 8], Access::all())?;
    /// let add = node.post(Buffer::empty(), |domain, endpoint, results| {
    ///     let add_one = Atomic::fetch(AtomicOp::Sum, &[1u64]);
    ///     domain.atomic(endpoint, peer, (&region, 0), add_one, results, Options::new())
    /// });
    /// assert_eq!(node.block_on(add, Duration::from_secs(60))?.data, Some(0));
    /// # Ok::<(), cambric::Error>(())
    /// ```
    pub async fn post(
        &self,
        buffer: impl Into<Buffer>,
        post: impl FnMut(&mut Domain, Endpoint, Buffer) -> Result<Operation, Refused>,
    ) -> Result<Completion, Refused> {
        Running::new(self.hub(), Post::new(None, post), buffer.into(), |end| end).await
    }

    /// As [`post`](Self::post), for a caller that needs only the buffer.
    fn run(
        &self,
        intent: Intent,
        buffer: Buffer,
        post: impl FnMut(&mut Domain, Endpoint, Buffer) -> Result<Operation, Refused>,
    ) -> impl Future<Output = Result<Buffer, Refused>> {
        Running::new(self.hub(), Post::new(intent, post), buffer, buffer_of)
    }

    /// Opens a buffer to peers, until the [`Region`] is [revoked](Self::revoke).
    /// Give them the [`RemoteRegion`]. They are served while the node's work is being done.
    pub fn share(
        &self,
        buffer: impl Into<Buffer>,
        access: Access,
    ) -> Result<(Region, RemoteRegion), Error> {
        let buffer = buffer.into();
        let mut state = self.hub().lock()?;
        let (domain, endpoint) = state.driver.engine();
        let shared = domain.register(buffer, RegionOptions::new(access)).and_then(|region| {
            let described = domain.describe(region, endpoint).map(|remote| (region, remote));
            described.map_err(|error| Refused {
                error,
                buffer: domain.revoke(region).unwrap_or_default(),
            })
        });
        // A refused buffer is dropped without the lock.
        drop(state);
        Ok(shared?)
    }

    /// Ends all access to a region, and returns its buffer.
    pub fn revoke(&self, region: Region) -> Result<Buffer, Error> {
        self.try_with_domain(|domain, _| domain.revoke(region))
    }

    /// Lends the domain, for all that has no method here. `call` must not use the node, drop a
    /// buffer that does, or open or close an endpoint.
    ///
    /// # Panics
    /// In a forked child, where every other method fails.
    pub fn with_domain<T>(&self, call: impl FnOnce(&mut Domain, Endpoint) -> T) -> T {
        let called = self.try_with_domain(|domain, endpoint| Ok(call(domain, endpoint)));
        called.unwrap_or_else(|error| panic!("{error}"))
    }

    fn try_with_domain<T>(
        &self,
        call: impl FnOnce(&mut Domain, Endpoint) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut state = self.hub().lock()?;
        let (domain, endpoint) = state.driver.engine();
        call(domain, endpoint)
    }

    /// The next news of a peer: its death, its restart or a stall. The last 1,024 are kept, and
    /// each is also logged.
    pub async fn next_event(&self) -> Result<Event, Error> {
        let mut place = self.hub().holding(|state, it| state.events.leave(it, &mut state.driver));
        let event = self.hub().wait(|state, waker| {
            match state.events.poll(&mut place.held, waker, &mut state.driver) {
                Poll::Pending if state.is_closed() => Poll::Ready(Err(Error::ShutDown)),
                polled => polled.map(Ok),
            }
        });
        event.await
    }

    /// The endpoint's statistics.
    pub fn stats(&self) -> Stats {
        let Ok(state) = self.hub().lock() else { return Stats::default() };
        state.driver.domain.stats(state.driver.own.endpoint).unwrap_or(state.stats_at_close)
    }

    /// Has a thread do the node's work from now on, so that peers are served while this program
    /// does something else. It does nothing if a thread or a task already does.
    pub fn progress_in_thread(&self) -> Result<(), Error> {
        pollers::start_thread(self.hub(), &mut *self.hub().lock()?)
    }

    /// Ends receives and calls, refuses further operations, lets sends finish, tells the peers, and
    /// frees the node's name and port. It is an error, and shut down all the same, if something
    /// that was sent may be lost: [`TimedOut`](Error::TimedOut) if the time was not enough.
    pub async fn shut_down(&self, timeout: Duration) -> Result<(), Error> {
        let hub = self.hub();
        let mut place =
            hub.holding(|state, it| state.closers.leave(it, &mut state.driver.deferred));
        let closed = hub.wait(|state, waker| {
            if state.life == Life::Open {
                state.begin_draining(timeout)?;
            }
            if let Life::Closed(result) = state.life {
                return Poll::Ready(result);
            }
            state.closers.wait(&mut place.held, waker, &mut state.driver.deferred);
            Poll::Pending
        });
        closed.await
    }
}

#[inline]
fn buffer_of(completion: Completion) -> Buffer {
    completion.buffer
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Node({:?})", self.address())
    }
}

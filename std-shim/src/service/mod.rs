//! [`Node`]: one endpoint behind a handle that threads and tasks share.

mod attend;
mod blocking;
mod hub;
mod operation;
mod receive;

#[cfg(feature = "tokio")]
mod tokio;

use std::fmt;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use cambric_core::{
    Access, Address, Buffer, Completion, Endpoint, Error, Event, Match, Operation, Options,
    PageMap, Peer, Pending, Refused, Region, RegionOptions, RemoteRegion, Stats,
};

pub use self::blocking::Received;
use self::hub::Hub;
pub use self::receive::Message;
use crate::{Config, Domain};

/// An endpoint for blocking calls and futures. Clones share it, and any thread may use one.
///
/// Every future works on any executor and is safe to drop. A dropped receive loses no message; any
/// other operation is withdrawn if it can be, and otherwise finishes unseen.
///
/// Threads that block on a node do its work. Otherwise a [thread](Self::progress_in_thread) does,
/// which the first future that has to wait starts, or a task of tokio.
///
/// Dropping the last clone waits for unfinished sends, up to [`Domain::LINGER`]. To wait without
/// blocking, [`shut_down`](Self::shut_down) first.
#[derive(Clone)]
pub struct Node(Arc<Owner>);

/// Closes the hub, which background work holds too, when the last handle goes.
struct Owner {
    hub: Arc<Hub>,
    address: Address,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.hub.lock().close();
    }
}

impl Node {
    /// The longest message that a receive allocates for. A longer one needs
    /// [`receive_into`](Self::receive_into).
    pub const MAX_ALLOCATION: usize = 1 << 30;

    /// Opens a node with the default limits.
    pub fn open(config: &Config) -> Result<Self, Error> {
        Self::open_in(Domain::new()?, config)
    }

    /// Opens a node in a domain that has no endpoint yet, to choose its limits.
    #[inline(never)]
    pub fn open_in(mut domain: Domain, config: &Config) -> Result<Self, Error> {
        if domain.endpoints().next().is_some() {
            return Err(Error::Invalid("a node needs a domain that has no endpoint"));
        }
        let own = domain.open(config)?;
        let (address, mut options) = (domain.address(own.endpoint)?, domain.options(own.endpoint)?);
        options.tally_immediates = true;
        domain.set_options(own.endpoint, options)?;
        Ok(Self(Arc::new(Owner { hub: Arc::new(Hub::new(domain, own)), address })))
    }

    fn hub(&self) -> &Arc<Hub> {
        &self.0.hub
    }

    /// Where peers reach this node. It prints and parses.
    pub fn address(&self) -> Address {
        self.0.address
    }

    /// The handle of the peer at an address. Nothing is sent until it is used.
    pub fn peer(&self, address: &Address) -> Result<Peer, Error> {
        let mut state = self.hub().lock();
        let addresses = state.own.addresses;
        state.domain.insert(addresses, address)
    }

    /// Sends a message, and hands the buffer back once it is free. Messages to one peer are
    /// received in the order in which their futures were first polled, unless a limit holds some up.
    pub async fn send(
        &self,
        to: Peer,
        tag: u64,
        buffer: impl Into<Buffer>,
    ) -> Result<Buffer, Refused> {
        let sent = self.post(buffer, |domain, endpoint, buffer| {
            domain.send(endpoint, to, tag, buffer, Options::new())
        });
        Ok(sent.await?.buffer)
    }

    /// Receives the oldest message that `wanted` accepts, whatever its length up to
    /// [`MAX_ALLOCATION`](Self::MAX_ALLOCATION). It fails if `wanted` names a peer and that fails.
    pub async fn receive(&self, wanted: Match) -> Result<Message, Error> {
        self.receive_into(wanted, Vec::new()).await
    }

    /// As [`receive`](Self::receive), reusing the memory of `spare` if the message fits in it.
    pub async fn receive_into(&self, wanted: Match, spare: Vec<u8>) -> Result<Message, Error> {
        receive::receive(self.hub(), wanted, spare).await
    }

    /// Writes a buffer at an offset of a peer's region. It ends once the bytes are there.
    pub async fn write(
        &self,
        to: Peer,
        at: (&RemoteRegion, u64),
        buffer: impl Into<Buffer>,
    ) -> Result<Buffer, Refused> {
        let written = self.post(buffer, |domain, endpoint, buffer| {
            domain.write(endpoint, to, at, buffer, Options::new())
        });
        Ok(written.await?.buffer)
    }

    /// Fills a buffer from an offset of a peer's region.
    pub async fn read(
        &self,
        from: Peer,
        at: (&RemoteRegion, u64),
        buffer: impl Into<Buffer>,
    ) -> Result<Buffer, Refused> {
        let read = self.post(buffer, |domain, endpoint, buffer| {
            domain.read(endpoint, from, at, buffer, Options::new())
        });
        Ok(read.await?.buffer)
    }

    /// Writes pages of a buffer to pages of a peer's region, counted from the offset. Each carries
    /// the `immediate`, if there is one, which the peer must [expect](Self::expect_immediates).
    pub async fn write_pages(
        &self,
        to: Peer,
        at: (&RemoteRegion, u64),
        pages: PageMap<'_>,
        immediate: Option<u32>,
        buffer: impl Into<Buffer>,
    ) -> Result<Buffer, Refused> {
        let options = immediate.map_or(Options::new(), |data| Options::new().data(data.into()));
        let written = self.post(buffer, |domain, endpoint, buffer| {
            domain.write_pages(endpoint, to, at, pages, buffer, options)
        });
        Ok(written.await?.buffer)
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
        let tally = self.post(Buffer::empty(), |domain, endpoint, buffer| {
            let posted = domain.expect_immediates(endpoint, immediate, count, from, Options::new());
            posted.map_err(|error| Refused { error, buffer })
        });
        Ok(tally.await?.len)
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
        operation::run(self.hub(), buffer.into(), post).await
    }

    /// Opens a buffer to peers, until the [`Region`] is [revoked](cambric_core::Domain::revoke).
    /// Give them the [`RemoteRegion`]. They are served while the node's work is being done.
    pub fn share(
        &self,
        buffer: impl Into<Buffer>,
        access: Access,
    ) -> Result<(Region, RemoteRegion), Error> {
        self.with_domain(|domain, endpoint| {
            let region = domain.register(buffer, RegionOptions::new(access))?;
            Ok((region, domain.describe(region, endpoint)?))
        })
    }

    /// Lends the domain, for all that has no method here: options, regions, a peer's address.
    /// `call` must not use the node, or open or close an endpoint.
    pub fn with_domain<T>(&self, call: impl FnOnce(&mut Domain, Endpoint) -> T) -> T {
        let mut state = self.hub().lock();
        let endpoint = state.own.endpoint;
        let result = call(&mut state.domain, endpoint);
        state.stir();
        result
    }

    /// The next news of a peer: its death, its restart or a stall. The last 1,024 are kept, and
    /// each is also logged.
    pub async fn next_event(&self) -> Result<Event, Error> {
        self.hub().wait(|state, waker| state.poll_event(waker).map(Ok)).await
    }

    /// The endpoint's statistics.
    pub fn stats(&self) -> Stats {
        let state = self.hub().lock();
        state.domain.stats(state.own.endpoint).unwrap_or_default()
    }

    /// The unfinished operations. Each prints as a line that says what it waits for.
    pub fn pending(&self) -> Vec<Pending> {
        let state = self.hub().lock();
        state.domain.pending(state.own.endpoint).map(Iterator::collect).unwrap_or_default()
    }

    /// Has a thread do the node's work from now on, so that peers are served while this program
    /// does something else. It does nothing if a thread or a task already does.
    pub fn progress_in_thread(&self) -> Result<(), Error> {
        attend::start_thread(self.hub(), &mut self.hub().lock())
    }

    /// Cancels receives, refuses further operations, lets sends finish and tells the peers. It is
    /// [`TimedOut`](Error::TimedOut), and shut down all the same, if the time was not enough.
    pub async fn shut_down(&self, timeout: Duration) -> Result<(), Error> {
        let deadline = self.with_domain(|domain, endpoint| {
            let deadline = domain.now() + timeout;
            domain.shut_down(endpoint, deadline).map(|()| deadline)
        })?;
        let mut is_first = true;
        let drained = self.hub().wait(|state, waker| {
            if !state.domain.is_drained(state.own.endpoint)? {
                is_first = false;
                return state.retry_later(waker);
            }
            let is_late = !is_first && state.domain.now() >= deadline;
            Poll::Ready(if is_late { Err(Error::TimedOut) } else { Ok(()) })
        });
        drained.await
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Node({})", self.address())
    }
}

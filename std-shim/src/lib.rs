//! Reliable tagged messages, remote memory access and atomics, between processes and hosts.
//!
//! An endpoint has an [`Address`], and talks to any number of [`Peer`]s with no connection to
//! manage. A message has a tag, by which a receive [`Match`]es it. Memory that is opened to peers
//! is a [`Region`], which they read and write by its [`RemoteRegion`]. A [`Config`] chooses the
//! [`Transport`]: shared memory, UDP, TCP, InfiniBand, RoCE or EFA. Every operation ends exactly
//! once, and fails with an [`Error`] if its peer does.
//!
//! # Blocking calls and futures
//!
//! Start with a [`Node`], which threads and tasks share. Its futures work on any executor, and are
//! safe to drop. Besides messages it has [requests](Node::call) and [paged transfers](Arena).
//!
//! ```
//! use std::time::Duration;
//!
//! use cambric::{Config, Match, Node, Transport};
//!
//! let (config, timeout) = (Config::new(Transport::Shm), Duration::from_secs(30));
//! let (alice, bob) = (Node::open(&config)?, Node::open(&config)?);
//! bob.progress_in_thread()?; // Somebody must poll a node for it to answer.
//!
//! let peer = alice.peer(&bob.address())?; // An address prints and parses.
//! alice.send_blocking(peer, 7, b"hello", timeout)?;
//! let receive = bob.receive(Match::tag(7)); // Await it, or:
//! assert_eq!(bob.block_on(receive, timeout)?.bytes, b"hello");
//! # Ok::<(), cambric::Error>(())
//! ```
//!
//! # Post and poll
//!
//! A [`Domain`] belongs to one thread, and takes no lock. It owns endpoints, and does their work
//! when it is polled or waited on. Posting an operation moves a [`Buffer`] in, and its
//! [`Completion`] hands it back.
//!
//! ```
//! use std::time::Duration;
//!
//! use cambric::{Config, Domain, Match, Options, Transport};
//!
//! let mut domain = Domain::new()?;
//! let own = domain.open(&Config::new(Transport::Shm))?;
//! let address = domain.address(own.endpoint)?;
//! let peer = domain.insert(own.addresses, &address)?;
//!
//! domain.receive(own.endpoint, Match::tag(7), vec![0; 64], Options::new())?;
//! domain.inject(own.endpoint, peer, 7, b"hello", Options::new())?;
//! let done = domain.wait_completion(own.completions, Duration::from_secs(30))?;
//! assert_eq!(done.bytes(), b"hello");
//! # Ok::<(), cambric::Error>(())
//! ```
//!
//! Most of its methods are those of [`cambric_core::Domain`], which it dereferences to: atomics,
//! paged writes, counters, connections and the rest. [`Limits`] bounds its memory.
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `tokio` | `Node::progress_on_tokio`, so that a task does a node's work |
//! | `bytes` | `Bytes` and `BytesMut` as a [`Buffer`] |
//! | `serde` | `Serialize` and `Deserialize` for [`Address`] and [`RemoteRegion`] |
//!
//! Cambric logs through the `log` crate, and can [`capture`] its packets.

pub mod capture;
mod clock;
pub mod device;
mod domain;
pub mod memory;
mod service;
mod stats;
mod thread;
mod transport;
mod wait;

pub use cambric_core::{
    Access, AccessFault, Address, AddressVector, AddressVectorKind, Atomic, AtomicKind, AtomicOp,
    Awaited, Binding, Buffer, BufferClass, BufferTraits, Claim, Completion, CompletionQueue,
    ConnectionRequest, Count, Counted, Counter, Datatype, Dmabuf, EarlyImmediates, Element,
    Endpoint, EndpointKind, EndpointOptions, Error, ErrorCounts, ErrorEvent, Event, EventQueue,
    Instant, KeyChoice, Level, Limits, Match, MemoryKind, Operation, OperationKind, Options,
    PageMap, Peeked, Peer, PeerFault, PeerToPeer, Pending, PrivateData, ReadyEndpoint, Refused,
    Region, RegionOptions, RemoteRegion, Route, Scatter, Stall, Stats, Usage, Wait,
};
pub use cambric_hal::{
    Capabilities, Incarnation, PageFault, Path, Policy, RequestFault, Secret, View, ViewMut,
};
pub use domain::Domain;
pub use service::{
    Arena, Lease, Message, Node, Purpose, Received, RemotePages, Request, Transfer, Unfinished,
    Window,
};
pub use stats::StatsReader;
#[doc(hidden)]
pub use thread::spawn as spawn_thread;
#[doc(hidden)]
pub use transport::Erased;
pub use transport::{AnyDevice, Config, Driver, Transport};
pub use wait::{Interrupter, Pause, Waiter};

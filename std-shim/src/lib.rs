//! Reliable tagged messages, remote memory access and atomics, for Linux.
//!
//! A [`Domain`] owns endpoints and does their work when it is polled or waited on. Posting an
//! operation moves a [`Buffer`] in, and its [`Completion`] hands it back.
//!
//! ```
//! use std::time::Duration;
//!
//! use cambric::{Config, Domain, Match, Options};
//!
//! let mut domain = Domain::new()?;
//! let own = domain.open(&Config::default())?;
//! let address = domain.address(own.endpoint)?; // Prints and parses: hand it to a peer.
//! let peer = domain.insert(own.addresses, &address)?;
//!
//! domain.receive(own.endpoint, Match::tag(7), vec![0; 64], Options::new())?;
//! domain.inject(own.endpoint, peer, 7, b"hello", Options::new())?;
//! let done = domain.wait_completion(own.completions, Duration::from_secs(5))?;
//! assert_eq!(done.bytes(), b"hello");
//! # Ok::<(), cambric::Error>(())
//! ```
//!
//! Most methods are those of [`cambric_core::Domain`], which `Domain` dereferences to. This crate
//! adds the [transports](Transport), [`memory`], the clock and waiting.

pub mod capture;
mod clock;
pub mod device;
mod domain;
pub mod memory;
mod service;
mod stats;
mod transport;
mod wait;

pub use cambric_core::{
    Access, AccessFault, Address, AddressVector, AddressVectorKind, Atomic, AtomicKind, AtomicOp,
    Awaited, Binding, Buffer, BufferClass, BufferTraits, Claim, Completion, CompletionQueue,
    ConnectionRequest, Count, Counted, Counter, Datatype, Dmabuf, Element, Endpoint, EndpointKind,
    EndpointOptions, Error, ErrorEvent, Errors, Event, EventQueue, Instant, Key, Kind, Level,
    Limits, Match, MemoryKind, Operation, Options, PageMap, Peeked, Peer, PeerFault, PeerToPeer,
    Pending, PrivateData, Ready, Refused, Region, RegionOptions, RemoteRegion, Route, Scatter,
    Stall, Stats, Usage, Wait,
};
pub use cambric_hal::{Incarnation, Path, Policy, View, ViewMut};
pub use domain::Domain;
pub use service::{Message, Node, Received};
pub use stats::StatsReader;
pub use transport::{AnyDevice, Config, Transport};
pub use wait::Waker;

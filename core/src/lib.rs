//! The engine of Cambric: reliable tagged messages, remote memory access and atomics, with no
//! `std`, no heap, no clock and no system call. On Linux, use the `cambric` crate, which wraps it.
//!
//! A [`Domain`] owns everything. You give it memory (a [`MemorySource`]), [`Limits`] and a seed,
//! and one [`Device`] for each [`Endpoint`]. You then *post* operations, each of which takes a
//! [`Buffer`]; *poll* with the time; and take [`Completion`]s, which hand the buffers back.
//!
//! ```
//! use cambric_core::{Domain, Limits, Match, Options};
//! use cambric_hal_sim::{Heap, Network, Profile};
//!
//! let network = Network::new(1);
//! let mut domain = Domain::new(Heap::leak(), &Limits::SMALL, 0x5eed)?;
//! let own = domain.open_ready(network.reliable(0, Profile::ORDERED))?;
//! let myself = domain.insert(own.addresses, &domain.address(own.endpoint)?)?;
//!
//! let buffer: &'static mut [u8] = vec![0; 64].leak();
//! domain.receive(own.endpoint, Match::tag(7), buffer, Options::new())?;
//! domain.inject(own.endpoint, myself, 7, b"hello", Options::new())?;
//! let done = loop {
//!     domain.poll(network.now(), 64);
//!     match domain.next_completion(own.completions)? {
//!         Some(done) => break done,
//!         None => network.advance(core::time::Duration::from_micros(1)),
//!     }
//! };
//! assert_eq!(done.bytes(), b"hello");
//! # Ok::<(), cambric_core::Error>(())
//! ```
//!
//! [`storage`] has the containers, and [`link`] the devices that wrap devices.
//!
//! [`MemorySource`]: cambric_hal::MemorySource
//! [`Device`]: cambric_hal::Device
#![no_std]

#[cfg(feature = "alloc")]
extern crate alloc;
#[cfg(test)]
extern crate std;

// Layers, lowest first. None imports from a later one.
pub mod storage;

mod features;
mod handles;
mod hint;
mod limits;
mod stats;
mod trace;

mod wire;

pub mod link;

mod memory;

mod address;

mod event;
mod operation;

mod matching;

mod protocol;

mod domain;

pub use address::AddressVectorKind;
pub use cambric_hal::{
    Access, AccessFault, Address, Dmabuf, Error, Instant, PeerFault, Policy, Route, View, ViewMut,
    Wait,
};
pub use domain::{BareConfig, BareDomain, Binding, Domain, ReadyEndpoint};
pub use event::{ConnectionRequest, ErrorEvent, Event, PrivateData, Stall};
pub use handles::{
    AddressVector, Claim, CompletionQueue, Counter, Endpoint, EventQueue, Operation, Peer, Region,
};
pub use limits::Limits;
pub use matching::Match;
pub use memory::{
    AtomicKind, AtomicOp, Buffer, BufferClass, BufferTraits, Datatype, Element, KeyChoice,
    MemoryKind, PeerToPeer, Refused, RegionOptions, RemoteRegion, Watcher,
};
pub use operation::{Completion, Count, Counted, Level, OperationKind, Options};
pub use protocol::{
    Atomic, Awaited, EarlyImmediates, EndpointKind, EndpointOptions, PageMap, Peeked, Pending,
    Scatter,
};
pub use stats::{ErrorCounts, Stats, Usage};
#[doc(hidden)]
pub use wire::describe_packet;

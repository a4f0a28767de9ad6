//! What Cambric asks of a device, and the words both sides use.
//!
//! A device only moves packets; the protocol is written once, above it, in `cambric-core`.
//! There are two kinds:
//!
//! - A [`Datagram`] device sends frames to a [`Path`] and may lose them: UDP, a verbs UD queue
//!   pair, an Ethernet driver's [`Frames`] under the core's Ethernet link. It keeps no state
//!   per peer.
//! - A [`Device`] delivers every packet once, or reports the peer down: shared memory, TCP, EFA,
//!   or any `Datagram` under the core's reliable link. The engine drives this trait.
//!
//! Neither reads a clock or allocates by itself. Time comes in as an [`Instant`] and memory from
//! a [`MemorySource`]. Bytes cross the boundary as [`View`]s, which allow copies but no
//! references, because a peer or a NIC may be changing them.
#![no_std]

#[cfg(any(test, feature = "std"))]
extern crate std;

mod address;
mod cache;
mod datagram;
mod device;
mod error;
mod frames;
#[cfg(feature = "std")]
mod io;
mod keyed;
mod memory;
mod rdma;
mod remote;
#[cfg(feature = "serde")]
#[doc(hidden)]
pub mod serde;
mod time;
mod view;
mod zero_copy;

pub use address::{Address, Incarnation, Path, Secret};
#[doc(hidden)]
pub use cache::Copier;
pub use datagram::{Datagram, DatagramLimits, DatagramSink, Run};
pub use device::{
    Capabilities, Device, Full, Incident, Lent, PeerSlot, Policy, Route, Sink, Token, Verdict, Wait,
};
pub use error::{AccessFault, Error, PageFault, PeerFault, RequestFault};
pub use frames::{Card, Checksum, Dma, Frame, Frames, Owner};
#[doc(hidden)]
pub use keyed::Keyed;
pub use memory::{Block, MemorySource, Pages};
pub use rdma::{Effort, OwnRdma, Rdma, WithRdma};
pub use remote::{Access, Direction, Dmabuf, Memory, Registration, Transfer};
pub use time::Instant;
pub use view::{View, ViewMut};
pub use zero_copy::{Landed, LandingQueue, ZeroCopy};

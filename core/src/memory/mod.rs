//! Buffers, regions and their keys, atomics, and the cache of device registrations.

mod atomic;
mod bounce;
mod buffer;
mod cache;
mod descriptor;
mod kind;
#[cfg(feature = "alloc")]
mod owned;
mod region;
mod registrations;
mod watch;

pub(crate) use atomic::Inputs;
pub use atomic::{AtomicKind, AtomicOp, Datatype, Element};
pub(crate) use bounce::Bounce;
pub(crate) use buffer::Cursor;
pub use buffer::{Buffer, BufferClass, BufferTraits, Refused};
pub(crate) use cache::Purpose;
pub(crate) use descriptor::DeviceKey;
pub use descriptor::RemoteRegion;
pub(crate) use kind::Extent;
pub use kind::{MemoryKind, PeerToPeer};
pub(crate) use region::Regions;
pub use region::{KeyChoice, RegionOptions};
pub(crate) use registrations::{BounceBuffer, Cached, MAX_BOUNCED, Registrations, Tenure};
pub use watch::Watcher;

//! Containers that need no heap. They take their memory from a
//! [`MemorySource`](cambric_hal::MemorySource) and can be used without the rest of the crate.

// These two serve the `cambric` crate's shared memory, and may change in any release.
#[doc(hidden)]
pub mod bell;
#[doc(hidden)]
pub mod record_ring;

mod arena;
mod bitmap;
#[cfg_attr(not(feature = "fast-paths"), allow(dead_code))]
mod hash;
mod heap;
mod list;
mod mailbox;
#[cfg(not(feature = "fast-paths"))]
mod plain_index;
mod pool;
mod regions;
mod ring;
mod slab;
mod supply;
mod sync;
mod table;

pub use arena::Arena;
#[cfg(feature = "fast-paths")]
pub(crate) use hash::HashIndex;
pub(crate) use hash::{hash_of, mix};
pub(crate) use heap::{Heap, HeapNodes};
pub use list::{Link, Linked, List, Nodes, Queue, QueueLink, Queued};
pub use mailbox::{Mailbox, MailboxConfig, Mailboxes};
#[cfg(not(feature = "fast-paths"))]
pub(crate) use plain_index::HashIndex;
pub use pool::{Pool, PoolConfig};
pub use regions::{Hooks, PageChoice};
pub use ring::{Consumer, Producer, Ring, SharedProducer};
pub use slab::{Handle, Slab};
pub(crate) use supply::Supply;
pub use table::Table;
pub(crate) use table::fresh;

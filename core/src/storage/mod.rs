//! Containers that need no heap. They take their memory from a
//! [`MemorySource`](cambric_hal::MemorySource) and can be used without the rest of the crate.

mod hash;
mod list;
mod slab;
mod table;

pub use hash::{HashIndex, hash_of, mix};
pub use list::{Link, Linked, List, Nodes, Queue, QueueLink, Queued};
pub use slab::{Handle, Slab};
pub use table::Table;

//! Raw InfiniBand and RoCE devices.
//!
//! A [`Port`] is chosen from [`ports`] and opened. On it, a [`Ud`] queue pair sends datagrams to
//! any number of peers, and [`Connections`] reads and writes their memory. The `cambric` crate
//! composes them into a reliable device.

mod completions;
mod discovery;
mod handles;
mod port;
mod queues;
mod rc;
mod source;
mod ud;

pub use crate::object::{MemoryRegion, RelaxedOrdering};
pub use discovery::{Fabric, PortChoice, PortInfo, ports};
pub use port::{Port, PortConfig};
pub use rc::{Connections, ConnectionsConfig, Setup};
pub use ud::{Ud, UdConfig};

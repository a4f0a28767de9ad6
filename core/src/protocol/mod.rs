//! The protocol, in layers. A module uses only those above it here, and changes only its own state.
//!
//! A device's poll calls into the engine, where nothing can be sent because the device is busy.
//! Handlers change state and schedule their connection, which then gets a turn to send.

// Plain state, with no I/O.
mod atomic;
mod control;
mod flow;
mod handshake;
mod options;
mod pages;
mod transfer;

mod endpoint;
mod pools;

// What a connection is lent: its endpoint, and the domain's pools.
mod context;

// One peer process, and every exchange with it.
mod connection;

// All connections: finding, dialling, failing and timing them.
mod engine;

pub use atomic::Atomic;
pub(crate) use endpoint::Life;
pub use engine::{Awaited, EarlyImmediates, Peeked, Pending};
pub(crate) use engine::{Engine, Intent, Patience, Target, Unready, Wanted};
pub use options::{EndpointKind, EndpointOptions};
pub use pages::{PageMap, Scatter};

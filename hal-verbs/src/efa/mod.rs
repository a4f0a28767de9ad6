//! Amazon's Elastic Fabric Adapter.
//!
//! [`ring`] works a queue pair's rings with loads, stores and fences alone, and needs no `std`.
//! With `std`, `Efa` sets one up through rdma-core and makes it a
//! [`Device`](cambric_hal::Device). It uses the rings where rdma-core hands them out, and verbs
//! calls otherwise: before rdma-core 60, on first-generation cards, and when an entry is not of a
//! known size, which is 64 or 128 bytes to send, 16 to receive and 32 for a completion.

#[cfg(feature = "std")]
mod device;
pub mod ring;
mod status;

#[cfg(feature = "std")]
pub use device::{CardInfo, Efa, EfaConfig, cards};
pub use status::Status;

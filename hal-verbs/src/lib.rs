//! InfiniBand, RoCE and EFA devices for Cambric.
//!
//! Most programs use these through the `cambric` crate, as its `verbs` and `efa` transports. Use
//! this crate to compose a device yourself, or to work EFA's rings without an operating system.
//!
//! | Module | Job |
//! |---|---|
//! | [`efa`] | A reliable [`Device`](cambric_hal::Device) on Amazon's Elastic Fabric Adapter |
//! | `infiniband` | Finds ports. Its lossy [`Datagram`](cambric_hal::Datagram) device needs the core's reliable link, and its connections read and write peers' memory. |
//!
//! rdma-core is loaded at run time, so building needs no C library, and on a host without it
//! opening a device gives an error. Without the `std` feature, only [`efa::ring`] is built.
#![cfg_attr(not(feature = "std"), no_std)]

pub mod efa;
#[cfg(feature = "std")]
pub mod infiniband;
#[cfg(feature = "std")]
mod object;

#[cfg(feature = "std")]
pub use object::Origin;

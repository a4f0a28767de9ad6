//! The C API. With the feature `hosted` it has the Linux devices; without, it runs in the caller's
//! memory on the caller's Ethernet frames, and needs no libc. `docs/c-api.md` is its manual.
//!
//! # Safety
//! Every function takes each pointer as null, or as valid for what the header says of it.
#![cfg_attr(not(feature = "hosted"), no_std)]
#![allow(unsafe_code, reason = "every call takes the caller's pointers")]
#![allow(non_camel_case_types, reason = "these are the header's names")]
#![allow(clippy::missing_safety_doc, reason = "one contract, above, covers every call")]

mod atomics;
mod claims;
mod counters;
mod domain;
mod faults;
#[cfg(not(feature = "hosted"))]
mod freestanding;
#[cfg(feature = "hosted")]
mod hosted;
mod limits;
mod memory;
mod messages;
mod pages;
mod peers;
mod pending;
mod pointers;
mod policy;
mod post;
mod queues;
mod regions;
mod registry;
mod stats;
mod status;
mod version;

pub use atomics::*;
pub use claims::*;
pub use counters::*;
pub use domain::*;
pub use faults::*;
#[cfg(not(feature = "hosted"))]
pub use freestanding::*;
#[cfg(feature = "hosted")]
pub use hosted::*;
pub use limits::*;
pub use memory::*;
pub use messages::*;
pub use pages::*;
pub use peers::*;
pub use pending::*;
pub use policy::*;
pub use post::*;
pub use queues::*;
pub use regions::*;
pub use registry::cambric_domain;
pub use stats::*;
pub use status::*;
pub use version::*;

//! libfabric's C interface as of release 1.17. Later releases only add to the ends of its structs.
#![allow(
    dead_code,
    non_camel_case_types,
    unreachable_pub,
    unsafe_code,
    unused_imports,
    unused_macros
)]

#[macro_use]
#[path = "../../../../hal-verbs/rdma-core-sys/src/declare.rs"]
mod declare;
mod constants;
mod pointer;
mod structs;
mod tables;

pub use constants::*;
pub use declare::{Field, Layout};
pub use pointer::Ptr;
pub use structs::*;
pub use tables::*;

/// An interface version, as one number.
pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

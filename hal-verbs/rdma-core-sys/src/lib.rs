//! Bindings to libibverbs and libefa, opened at run time.
//!
//! It serves `cambric-hal-verbs`, and may change with any release of that.
//!
//! Building needs no C headers and no library, and a program starts on a machine without
//! rdma-core. Names are C's, so rdma-core's manual pages are the reference.
//!
//! No published crate would do. `rdma-core-sys` does not compile on current Rust and predates EFA,
//! `rdma-mummy-sys`, `sideway` and `ibverbs-sys` have no `efadv`, and `ibverbs-sys` and `rdma-sys`
//! link libibverbs. `make test-verbs` checks each size, offset and constant against C's headers.
//!
//! - [`Ibverbs::get`] and [`Efadv::get`] give the exported functions. Those of a library that is
//!   already in the process, such as one named in `LD_PRELOAD`, come first.
//! - Calls that are inline in C go through the function pointers of [`ibv_context_ops`],
//!   [`verbs_context`], [`ibv_qp_ex`], [`ibv_cq_ex`] and [`efadv_cq`].
//! - Every struct's `Default` is all zeros, which is what reserved fields must hold. Only what
//!   Cambric uses is declared; other members are padding.
#![allow(non_camel_case_types, non_upper_case_globals, unsafe_code)]

#[macro_use]
mod declare;
mod constants;
mod efadv;
mod library;
mod verbs;

pub use constants::*;
pub use declare::{Field, Layout};
pub use efadv::*;
pub use library::{Efadv, Ibverbs, LoadError};
pub use verbs::*;

//! InfiniBand, RoCE and EFA devices for Cambric.
#![cfg_attr(not(feature = "std"), no_std)]

pub mod efa;
#[cfg(feature = "std")]
pub mod infiniband;
#[cfg(feature = "std")]
pub mod object;

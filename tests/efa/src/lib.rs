//! Drives pairs of EFA endpoints, each a process of Cambric or of stock libfabric, and checks what
//! they do to each other.

pub mod atomics;
pub mod meter;
pub mod order;
pub mod peer;
pub mod scenarios;

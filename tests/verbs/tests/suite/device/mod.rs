//! The raw and the composed verbs devices, below the engine.

mod datagrams;
mod flood;
mod guest;
pub(crate) mod node;
mod processes;
mod transfers;

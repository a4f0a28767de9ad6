//! The raw and the composed verbs devices, below the engine.
//!
//! Tests in `guest` change the machine's devices and addresses, so they are for the QEMU guest.
//! Those in `wire` run in two guests at once.
#![allow(unsafe_code)]

mod datagrams;
mod guest;
mod node;
mod processes;
mod transfers;
mod wire;

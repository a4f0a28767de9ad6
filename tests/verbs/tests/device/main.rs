//! The raw and the composed verbs devices, below the engine.
//!
//! Tests in `guest` change the machine's devices and addresses, so they are for the QEMU guest.
#![allow(unsafe_code)]

mod datagrams;
mod guest;
mod node;
mod processes;
mod transfers;

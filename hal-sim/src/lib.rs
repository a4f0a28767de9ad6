//! A deterministic network in virtual time.

mod heap;

pub use heap::Heap;

//! Cambric for Linux.

pub mod device;
pub mod memory;

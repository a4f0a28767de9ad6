//! Devices that wrap devices.

mod reliable;

pub use reliable::{Reliable, ReliableConfig};

//! Devices that wrap devices.

mod near_far;
mod reliable;

pub use near_far::{NearFar, NearFarConfig};
pub use reliable::{Reliable, ReliableConfig};

//! Devices that wrap devices.

mod cork;
mod ethernet;
#[doc(hidden)]
pub mod handshake;
mod near_far;
mod rails;
mod reliable;

#[doc(hidden)]
pub use cork::Cork;
pub use ethernet::{DmaConfig, DmaFrames, Drops, Ethernet, EthernetConfig, Ipv6Config};
pub use near_far::{NearFar, NearFarConfig};
pub use rails::{Rails, RailsConfig};
pub use reliable::{Reliable, ReliableConfig};

//! What Cambric's suites share: a [`Rig`] that runs several nodes in one thread on any device, and
//! the [`conformance`] suite that is written on it.
//!
//! To put a device through the suite, say how to open one. A closure will do for a device that
//! runs in real time; implement [`Fabric`] for one that has a clock of its own.
//!
//! ```no_run
//! use cambric_tests::{Erased, conformance, linux};
//!
//! // One `#[test]` for each case:
//! cambric_tests::conformance_tests!(linux(cambric::Config::default()));
//!
//! // Or from a `main`, with the command line as a filter:
//! # use cambric_hal_sim::{Network, Profile};
//! # fn open_my_device() -> cambric_hal_sim::Reliable { Network::new(1).reliable(0, Profile::EFA) }
//! conformance::run_all("mine", || |_node| Erased::new(open_my_device()));
//! ```

pub mod conformance;
mod fabric;
#[cfg(doctest)]
mod misuse;
mod node;
mod pattern;
mod rig;

pub use cambric::Erased;
pub use fabric::{Fabric, Link, Simulated, linux};
pub use node::Node;
pub use pattern::{assert_pattern, pattern};
pub use rig::{Domain, LIMITS, Rig};

//! A seeded network in virtual time, for testing Cambric and the protocols built on it.
//!
//! A [`Network`] hands out devices: [`Reliable`] ones, shaped by a [`Profile`], and [`Lossy`]
//! ones. Nothing moves until the test advances the clock, and the same seed gives the same run.
//!
//! ```
//! use std::time::Duration;
//!
//! use cambric_hal::{Datagram, DatagramSink, Path, View};
//! use cambric_hal_sim::{Conditions, Interface, Network};
//!
//! struct Count(usize);
//! impl DatagramSink for Count {
//!     fn datagram(&mut self, _: &Path, _: &[u8]) {
//!         self.0 += 1;
//!     }
//!     fn unreachable(&mut self, _: &Path) {}
//!     fn too_big(&mut self, _: &Path, _: usize) {}
//! }
//!
//! let network = Network::new(7);
//! network.set_conditions(Conditions { loss: 0.5, ..Conditions::CLEAN });
//! let mut a = network.lossy(1, Interface::ETHERNET);
//! let mut b = network.lossy(2, Interface::ETHERNET);
//! for _ in 0..100 {
//!     a.send(&b.path(), &[View::from(&b"hello"[..])]).unwrap();
//! }
//! a.flush();
//! network.advance(Duration::from_millis(1));
//!
//! let mut arrived = Count(0);
//! b.poll(network.now(), 100, &mut arrived);
//! assert_eq!(arrived.0 as u64, 100 - network.totals().lost);
//! ```
//!
//! The devices check their callers: breaking a rule of the device traits is a panic.
//! They are also as awkward as the traits allow. A lent payload is read when it arrives, and may
//! be handed over in pieces, out of order. A packet sent with `more` waits for a flush, and one
//! that is not settled may be lost when its slot closes. Like a NIC, a device answers probes and
//! serves remote access while its owner does not poll, and it counts each [`Charge`].
//!
//! A reliable device has no speed, job key or direct mapping, and holds at most 65,535
//! registrations. A killed node's buffers stay allocated until its device is dropped.

mod charge;
mod dma;
mod frames;
mod heap;
mod lossy;
mod network;
mod pinned;
mod port;
mod profile;
mod reliable;
mod trace;
mod work;
mod world;

pub use charge::{Charge, Price};
pub use dma::DmaNic;
pub use frames::{Nic, Switch};
pub use heap::Heap;
pub use lossy::Lossy;
pub use network::Network;
pub use profile::{Conditions, Interface, Naming, Profile};
pub use reliable::Reliable;
pub use trace::{Fate, Record, Totals};

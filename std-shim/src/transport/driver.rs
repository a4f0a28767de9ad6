//! A user's own Ethernet driver, as an endpoint's network.

use std::fmt;
use std::sync::Arc;

use cambric_core::link::{Ethernet, EthernetConfig, Reliable, ReliableConfig};
use cambric_hal::{Error, Frames};

use super::boxed::{Boxed, boxed};
use crate::device::Attended;
use crate::memory::System;

type Open = dyn Fn(&ReliableConfig, u8) -> Result<Boxed, Error> + Send + Sync;

/// Opens a driver of [`Frames`], which takes the place of the kernel's UDP in a
/// [`Config`](super::Config::driver).
///
/// A driver with a [`wait_descriptor`](Frames::wait_descriptor) lets its domain sleep. One that is
/// only ever polled keeps a waiting thread busy.
#[derive(Clone)]
pub struct Driver(Arc<Open>);

impl Driver {
    /// `open` is called for each endpoint, and gives its driver and its place on the network. The
    /// setting `traffic-class` overrides that place's.
    pub fn new<F: Frames + Send + 'static>(
        open: impl Fn() -> Result<(F, EthernetConfig), Error> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(move |link, traffic_class| {
            let (frames, mut place) = open()?;
            if traffic_class != 0 {
                place.traffic_class = traffic_class;
            }
            stack(frames, &place, link)
        }))
    }

    pub(super) fn open(&self, link: &ReliableConfig, traffic_class: u8) -> Result<Boxed, Error> {
        self.0(link, traffic_class)
    }
}

pub(super) fn stack(
    frames: impl Frames + Send + 'static,
    place: &EthernetConfig,
    link: &ReliableConfig,
) -> Result<Boxed, Error> {
    let ethernet = Ethernet::new(&System, frames, place)?;
    Attended::new(Reliable::new(&System, ethernet, link)?).map(boxed)
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Driver")
    }
}

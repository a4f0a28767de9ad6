//! What a NIC charges for. Each is counted, and can be made slow or made to fail.

use std::time::Duration;

use crate::world::World;

/// Something that costs a [`Reliable`](crate::Reliable) device's owner time, or that runs out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Charge {
    /// Registrations that were ever made.
    Registrations,
    /// Address handles that were ever made. A device without connections makes one whenever it
    /// opens a slot to a node that had none.
    Handles,
    /// Flushes that had something to send. One that is refused takes its peers down.
    Doorbells,
    /// Bytes in the pages of the registrations that exist now.
    Locked,
}

/// What a [`Charge`] costs a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Price {
    /// The virtual time that passes inside each call.
    pub delay: Duration,
    /// A call fails if it would take the count beyond this.
    pub limit: u64,
}

impl Price {
    /// No time and no limit.
    pub const FREE: Self = Self { delay: Duration::ZERO, limit: u64::MAX };
}

pub(crate) struct Meter {
    pub(crate) count: u64,
    pub(crate) price: Price,
}

impl World {
    pub(crate) fn meter(&mut self, node: u64, charge: Charge) -> &mut Meter {
        self.host(node).meters.entry(charge).or_insert(Meter { count: 0, price: Price::FREE })
    }

    /// Takes the time, and counts `amount` if the limit allows.
    pub(crate) fn pay(&mut self, node: u64, charge: Charge, amount: u64) -> bool {
        let Price { delay, limit } = self.meter(node, charge).price;
        if !delay.is_zero() {
            self.advance_to(self.now + delay);
        }
        let meter = self.meter(node, charge);
        let sum = meter.count.checked_add(amount).filter(|&sum| sum <= limit);
        sum.map(|sum| meter.count = sum).is_some()
    }

    pub(crate) fn unlock(&mut self, node: u64, bytes: u64) {
        self.meter(node, Charge::Locked).count -= bytes;
    }
}

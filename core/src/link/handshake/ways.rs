//! The paths that a dial tries. A host has several addresses, and any one may be the one that works.

use core::time::Duration;

use cambric_hal::{Address, Instant, Path, PeerFault};

/// How long the other ways have to answer, once the first has said that the peer is not there.
const GRACE: Duration = Duration::from_secs(1);

/// The paths of an address that a device can take and that have not failed, by their index.
#[derive(Clone, Copy, Debug)]
pub struct Ways {
    address: Address,
    /// A bit for each.
    open: u16,
    /// Where the search for the next one starts.
    turn: u32,
    /// Why the first failed.
    failure: Option<PeerFault>,
    /// When that becomes the dial's outcome.
    deadline: Instant,
}

impl Ways {
    /// The paths of `address` that the device `reaches`, if there are any.
    pub fn new(address: &Address, reaches: &dyn Fn(&Path) -> bool) -> Option<Self> {
        let bit = |(way, path)| u16::from(reaches(&path)) << way;
        let open = address.paths().enumerate().map(bit).sum();
        let deadline = Instant::NEVER;
        (open != 0).then_some(Self { address: *address, open, turn: 0, failure: None, deadline })
    }

    /// The address that is dialled.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The path of a way that has not failed.
    pub fn path(&self, way: u32) -> Option<Path> {
        let is_open = self.open.checked_shr(way)? & 1 != 0;
        self.address.paths().nth(way as usize).filter(|_| is_open)
    }

    /// The way to try next. They take turns, in the address's order.
    pub fn advance(&mut self) -> u32 {
        let later = self.open >> self.turn << self.turn;
        let way = if later != 0 { later } else { self.open }.trailing_zeros();
        self.turn = (way + 1) % u16::BITS;
        way
    }

    /// Notes how a way failed, and returns the dial's outcome if it has one. Nobody there, or
    /// another process, may only mean that this path leads to the wrong host.
    pub fn fail(&mut self, way: u32, fault: PeerFault) -> Result<(), PeerFault> {
        if !matches!(fault, PeerFault::Unreachable | PeerFault::Restarted) {
            return Err(fault);
        } else if way == self.open.trailing_zeros() {
            self.failure.get_or_insert(fault);
        }
        self.open &= !1_u16.checked_shl(way).unwrap_or(0);
        self.failure.filter(|_| self.open == 0).map_or(Ok(()), Err)
    }

    /// The dial's outcome, if no way is worth waiting for.
    pub fn check(&mut self, now: Instant) -> Result<(), PeerFault> {
        let Some(fault) = self.failure else { return Ok(()) };
        self.deadline = self.deadline.min(now + GRACE);
        if now < self.deadline { Ok(()) } else { Err(fault) }
    }
}

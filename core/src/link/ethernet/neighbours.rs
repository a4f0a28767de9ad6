//! Which hardware address each IP address on the network has.

use core::time::Duration;

use cambric_hal::Instant;

use super::interface::{Ip, Mac, Socket};
use crate::link::handshake::Record;
use crate::storage::{HashIndex, Supply, Table, mix};

/// A neighbour that is being sent to is asked again once it has not been heard for this long.
const FRESH: Duration = Duration::from_secs(5);
/// The least time between two requests for one address.
const ASK_AGAIN: Duration = Duration::from_millis(100);

/// A datagram that waits for an answer. It has room for the reliable link's first hello, so that a
/// first contact does not wait for a retransmission.
pub(super) struct Parked {
    pub(super) to: Socket,
    pub(super) len: u8,
    pub(super) bytes: [u8; Record::LEN + 4],
}

pub(super) struct Neighbour {
    ip: Ip,
    pub(super) mac: Option<Mac>,
    pub(super) parked: Option<Parked>,
    /// When a send next causes a request: never, if the application supplied the address.
    pub(super) ask_at: Instant,
}

impl Neighbour {
    fn is_supplied(&self) -> bool {
        self.ask_at == Instant::NEVER
    }

    pub(super) fn asked(&mut self, now: Instant) {
        self.ask_at = now + ASK_AGAIN;
    }

    pub(super) fn heard(&mut self, mac: Mac, now: Instant) {
        if !self.is_supplied() {
            self.mac = Some(mac);
            self.ask_at = now + FRESH;
        }
    }

    pub(super) fn supply(&mut self, mac: Option<Mac>) {
        self.mac = mac;
        self.ask_at = mac.map_or(Instant::ZERO, |_| Instant::NEVER);
    }
}

pub(super) struct Neighbours {
    entries: Table<Neighbour>,
    by_ip: HashIndex,
    /// Where the search for an entry to displace goes on.
    hand: usize,
}

fn hash(ip: Ip) -> u64 {
    mix(0, ip as u64)
}

impl Neighbours {
    pub(super) const fn footprint(capacity: u32) -> usize {
        Table::<Neighbour>::footprint(capacity as usize)
            .saturating_add(HashIndex::footprint(capacity))
    }

    pub(super) fn reserve(supply: &mut Supply, capacity: u32) -> Self {
        let entries = Table::reserve(supply, capacity as usize);
        Self { entries, by_ip: HashIndex::reserve(supply, capacity), hand: 0 }
    }

    /// The entry for `ip`. With `may_add` it is made, unless every entry was supplied.
    pub(super) fn get(&mut self, ip: Ip, may_add: bool) -> Option<&mut Neighbour> {
        let index = self.find(ip).or_else(|| may_add.then(|| self.add(ip))?)?;
        self.entries.get_mut(index)
    }

    fn find(&self, ip: Ip) -> Option<usize> {
        let mut candidates = self.by_ip.candidates(hash(ip)).map(|index| index as usize);
        candidates.find(|&index| self.entries[index].ip == ip)
    }

    #[cold]
    fn add(&mut self, ip: Ip) -> Option<usize> {
        let mut index = self.entries.len();
        let fresh = Neighbour { ip, mac: None, parked: None, ask_at: Instant::ZERO };
        if let Err(fresh) = self.entries.push(fresh) {
            let mut round = (self.hand..index).chain(0..self.hand);
            index = round.find(|&index| !self.entries[index].is_supplied())?;
            self.by_ip.remove(index as u32);
            self.entries[index] = fresh;
            self.hand = index + 1;
        }
        self.by_ip.insert(hash(ip), index as u32);
        Some(index)
    }
}

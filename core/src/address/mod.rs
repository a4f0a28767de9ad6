//! Address vectors, and the reverse lookup from a path to its entry.

use cambric_hal::{Address, Error, Instant, Path, PeerFault};

use crate::features::RDMA;
use crate::handles::{AddressVector, Peer};
use crate::limits::Limits;
use crate::storage::{HashIndex, Link, Linked, List, Slab, Supply, Table, hash_of};

const NONE: u32 = u32::MAX;

/// How an address vector's entries are named.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AddressVectorKind {
    /// By handle only.
    Map,
    /// Also by a small number: each new entry takes the lowest that is free.
    Table,
}

/// An address, and the little that is remembered of its peer between sessions.
#[derive(Debug)]
pub(crate) struct Contact {
    pub(crate) address: Address,
    /// Posts are refused with `fault` until then.
    pub(crate) down_until: Instant,
    /// The first of its sessions, which are chained.
    session: u32,
    /// An inserted contact's number in a table, or a stranger's count of uses.
    number_or_uses: u32,
    /// A stranger's place among those that nothing uses.
    link: Link,
    pub(crate) vector: u16,
    /// How its last session failed, unless one has opened since.
    pub(crate) fault: Option<PeerFault>,
    pub(crate) flags: ContactFlags,
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct ContactFlags: u8 {
        /// The user inserted it. Otherwise it is a stranger: a sender that we merely met.
        const INSERTED = 1;
        /// Operations are meant for the incarnation in its address, and no other.
        const PINNED = 1 << 1;
        /// Its death is to be noticed even when nothing waits for it.
        const WATCHED = 1 << 2;
    }
}

impl Contact {
    #[inline]
    pub(crate) fn session(&self) -> Option<u32> {
        (self.session != NONE).then_some(self.session)
    }

    /// Its first session, or an index that no table has.
    #[inline(always)]
    pub(crate) fn session_or_none(&self) -> u32 {
        self.session
    }

    pub(crate) fn set_session(&mut self, session: Option<u32>) {
        self.session = session.unwrap_or(NONE);
    }

    /// There the incarnation is the Q_Key, so the last one known is the only way to reach it.
    pub(crate) fn is_on_efa(&self) -> bool {
        RDMA && self.address.to_efa_bytes().is_some()
    }

    pub(crate) fn is_inserted(&self) -> bool {
        self.flags.contains(ContactFlags::INSERTED)
    }
}

impl Default for Contact {
    fn default() -> Self {
        Self {
            address: Address::new(Path::Node(0)),
            down_until: Instant::ZERO,
            session: NONE,
            number_or_uses: 0,
            link: Link::default(),
            vector: 0,
            fault: None,
            flags: ContactFlags::empty(),
        }
    }
}

impl Linked for Contact {
    fn link(&mut self) -> &mut Link {
        &mut self.link
    }
}

#[derive(Debug, Default)]
pub(crate) struct Vector {
    /// In a table, the contact with each number.
    numbers: Option<Table<u32>>,
    /// No number below this is free.
    lowest_free: u32,
    pub(crate) endpoints: u32,
}

/// Every address vector of a domain.
pub(crate) struct AddressBook {
    pub(crate) contacts: Slab<Contact>,
    pub(crate) vectors: Slab<Vector>,
    by_identity: HashIndex,
    /// Strangers that nothing uses, oldest first. They stay until their place is needed, so that
    /// a completion can still name a sender that has left.
    departed: List,
    free_addresses: u32,
    free_strangers: u32,
    seed: u64,
}

impl AddressBook {
    pub(crate) const fn footprint(limits: &Limits) -> usize {
        Slab::<Contact>::footprint(limits.contacts())
            .saturating_add(HashIndex::footprint(limits.contacts()))
            .saturating_add(Slab::<Vector>::footprint(limits.endpoints))
            .saturating_add(Table::<u32>::footprint(limits.addresses as usize))
    }

    pub(crate) fn reserve(supply: &mut Supply, limits: &Limits, seed: u64) -> Self {
        Self {
            contacts: Slab::reserve(supply, limits.contacts()),
            vectors: Slab::reserve(supply, limits.endpoints.min(u16::MAX.into())),
            by_identity: HashIndex::reserve(supply, limits.contacts()),
            departed: List::new(),
            free_addresses: limits.addresses,
            free_strangers: limits.strangers(),
            seed,
        }
    }

    /// Opens a table if given room for its numbers, or else a map.
    pub(crate) fn open(&mut self, numbers: Option<Table<u32>>) -> Result<AddressVector, Error> {
        let vector = Vector { numbers, ..Vector::default() };
        self.vectors.insert(vector).map(AddressVector).map_err(|_| Error::Limit("address vectors"))
    }

    /// Closes a vector that no endpoint uses.
    pub(crate) fn close(&mut self, vector: u16) {
        for index in 0..self.contacts.high_water() {
            if self.contacts.handle(index).is_some() && self.contacts[index].vector == vector {
                self.remove(index);
            }
        }
        self.vectors.remove(vector.into());
    }

    pub(crate) fn vector(&self, vector: AddressVector) -> Result<u16, Error> {
        self.vectors
            .get(vector.0)
            .map(|_| vector.0.index() as u16)
            .ok_or(Error::Stale("address vector"))
    }

    #[inline]
    pub(crate) fn get(&self, peer: Peer) -> Result<&Contact, Error> {
        self.contacts.get(peer.0).ok_or(Error::Stale("peer"))
    }

    pub(crate) fn get_mut(&mut self, peer: Peer) -> Result<&mut Contact, Error> {
        self.contacts.get_mut(peer.0).ok_or(Error::Stale("peer"))
    }

    pub(crate) fn find(&self, vector: u16, identity: Path) -> Option<Peer> {
        let mut candidates = self.by_identity.candidates(hash_of(self.seed, &(vector, identity)));
        let found = candidates.find(|&index| {
            let contact = &self.contacts[index];
            contact.vector == vector && contact.address.identity() == identity
        });
        self.contacts.handle(found?).map(Peer)
    }

    fn add(&mut self, vector: u16, address: Address) -> Option<Peer> {
        let handle =
            self.contacts.insert(Contact { address, vector, ..Contact::default() }).ok()?;
        self.by_identity.insert(hash_of(self.seed, &(vector, address.identity())), handle.index());
        Some(Peer(handle))
    }

    /// Inserts an address. If its identity is known already, that entry keeps its handle.
    pub(crate) fn insert(&mut self, vector: u16, address: &Address) -> Result<Peer, Error> {
        let known = self.find(vector, address.identity());
        if let Some(peer) = known.filter(|peer| self.contacts[peer.0.index()].is_inserted()) {
            return Ok(peer);
        }
        let full = Error::Limit("addresses");
        self.free_addresses = self.free_addresses.checked_sub(1).ok_or(full)?;
        let peer = match known {
            Some(stranger) => {
                self.forget_stranger(stranger.0.index());
                stranger
            }
            None => self.add(vector, *address).ok_or(full)?,
        };
        let number = self.vectors[vector.into()].number(peer.0.index());
        let contact = &mut self.contacts[peer.0.index()];
        contact.number_or_uses = number;
        contact.flags.insert(ContactFlags::INSERTED);
        Ok(peer)
    }

    /// Remembers a sender that is not in the vector, if there is room.
    pub(crate) fn meet(&mut self, vector: u16, address: Address) -> Option<Peer> {
        if self.free_strangers == 0 {
            self.remove(self.departed.front()?);
        }
        let peer = self.add(vector, address)?;
        self.free_strangers -= 1;
        self.departed.push_back(&mut self.contacts, peer.0.index());
        Some(peer)
    }

    fn forget_stranger(&mut self, index: u32) {
        if self.contacts[index].number_or_uses == 0 {
            self.departed.unlink(&mut self.contacts, index);
        }
        self.free_strangers += 1;
    }

    pub(crate) fn remove(&mut self, index: u32) {
        let contact = &self.contacts[index];
        if contact.is_inserted() {
            self.vectors[contact.vector.into()].free_number(contact.number_or_uses);
            self.free_addresses += 1;
        } else {
            self.forget_stranger(index);
        }
        self.by_identity.remove(index);
        self.contacts.release(index);
    }

    /// Keeps a stranger from being forgotten until the matching [`let_go`](Self::let_go).
    pub(crate) fn hold(&mut self, peer: Peer) {
        if let Some(contact) =
            self.contacts.get_mut(peer.0).filter(|contact| !contact.is_inserted())
        {
            contact.number_or_uses += 1;
            if contact.number_or_uses == 1 {
                self.departed.unlink(&mut self.contacts, peer.0.index());
            }
        }
    }

    pub(crate) fn let_go(&mut self, peer: Peer) {
        if let Some(contact) =
            self.contacts.get_mut(peer.0).filter(|contact| !contact.is_inserted())
        {
            contact.number_or_uses -= 1;
            if contact.number_or_uses == 0 {
                self.departed.push_back(&mut self.contacts, peer.0.index());
            }
        }
    }

    #[inline]
    pub(crate) fn number_of(&self, peer: Peer) -> Option<u32> {
        let contact = self.contacts.get(peer.0).filter(|contact| contact.is_inserted())?;
        Some(contact.number_or_uses).filter(|&number| number != NONE)
    }

    #[inline]
    pub(crate) fn numbered(&self, vector: AddressVector, number: u32) -> Option<Peer> {
        let index = *self.vectors.get(vector.0)?.numbers.as_ref()?.get(number as usize)?;
        self.contacts.handle(index).map(Peer)
    }
}

impl Vector {
    fn number(&mut self, contact: u32) -> u32 {
        let Some(numbers) = &mut self.numbers else { return NONE };
        let free =
            (self.lowest_free as usize..numbers.len()).find(|&number| numbers[number] == NONE);
        let number = free.unwrap_or(numbers.len());
        *numbers.reach(number).expect("a table has room for every address") = contact;
        self.lowest_free = number as u32 + 1;
        number as u32
    }

    fn free_number(&mut self, number: u32) {
        if let Some(numbers) = &mut self.numbers {
            numbers[number as usize] = NONE;
            self.lowest_free = self.lowest_free.min(number);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_address_costs_at_most_128_bytes() {
        let cost = |addresses| AddressBook::footprint(&Limits { addresses, ..Limits::SMALL });
        assert!(cost(100_001) - cost(1) <= 100_000 * 128);
    }
}

//! The address book: processes, the bare names that stand for them, and the handles of both.

mod contact;
mod vector;

use core::iter;

use cambric_hal::{Address, Error, Instant, Path, PeerFault};
pub(crate) use contact::{Contact, ContactFlags, Seat};
pub use vector::AddressVectorKind;
use vector::{Row, Vector};

use crate::features::FAST_PATHS;
use crate::handles::{AddressVector, ContactId, Peer};
use crate::hint::likely;
use crate::limits::Limits;
use crate::storage::{HashIndex, List, Slab, Supply, Table, hash_of, mix};

/// Every address vector of a domain.
pub(crate) struct AddressBook {
    pub(crate) contacts: Slab<Contact>,
    pub(crate) vectors: Slab<Vector>,
    /// Processes by incarnation, and names by path.
    by_identity: HashIndex,
    /// The process that was last seen at each path.
    residents: HashIndex,
    /// Strangers that nothing uses, oldest first. They stay until their place is needed, so that
    /// a completion can still name a sender that has left.
    departed: List,
    free_addresses: u32,
    /// How many more may depart before the oldest is forgotten.
    free_departures: u32,
    seed: u64,
}

/// Whether two addresses are those of one process, or are one name.
fn is_same(a: &Address, b: &Address) -> bool {
    match a.incarnation() {
        None => b.incarnation().is_none() && a.identity() == b.identity(),
        known if known != b.incarnation() => false,
        _ if a.secret().is_some() && b.secret().is_some() => a.secret() == b.secret(),
        _ => a.paths().any(|path| b.paths().any(|it| it == path)),
    }
}

impl AddressBook {
    pub(crate) const fn footprint(limits: &Limits) -> usize {
        Slab::<Contact>::footprint(limits.contacts())
            .saturating_add(HashIndex::footprint(limits.contacts()).saturating_mul(2))
            .saturating_add(Slab::<Vector>::footprint(limits.endpoints))
            .saturating_add(Table::<Row>::footprint(limits.addresses as usize))
    }

    pub(crate) fn reserve(supply: &mut Supply, limits: &Limits, seed: u64) -> Self {
        Self {
            contacts: Slab::reserve(supply, limits.contacts()),
            vectors: Slab::reserve(supply, limits.endpoints.min(u16::MAX.into())),
            by_identity: HashIndex::reserve(supply, limits.contacts()),
            residents: HashIndex::reserve(supply, limits.contacts()),
            departed: List::new(),
            free_addresses: limits.addresses,
            free_departures: limits.strangers(),
            seed,
        }
    }

    /// Opens a table if given room for its numbers, or else a map.
    pub(crate) fn open(&mut self, rows: Option<Table<Row>>) -> Result<AddressVector, Error> {
        let vector = Vector { rows, ..Vector::default() };
        self.vectors.insert(vector).map(AddressVector).map_err(|_| Error::Limit("address vectors"))
    }

    /// An endpoint has left a vector, and its losses are not the next one's.
    pub(crate) fn vacate(&mut self, vector: u16, seat: Seat) {
        let found = &mut self.vectors[u32::from(vector)];
        found.endpoints -= 1;
        found.seats.take(seat);
        let mut from = 0;
        while let Some(index) = self.contacts.next_taken(&mut from) {
            let contact = &mut self.contacts[index];
            if contact.vector == vector {
                contact.untold.take(seat);
                contact.unannounced.take(seat);
            }
        }
    }

    /// Closes a vector that no endpoint uses.
    pub(crate) fn close(&mut self, vector: u16) {
        // Removing them all leaves only strangers that nothing uses.
        for visit in [Self::remove, Self::forget] {
            let mut from = 0;
            while let Some(index) = self.contacts.next_taken(&mut from) {
                if self.contacts[index].vector == vector {
                    visit(self, ContactId(index));
                }
            }
        }
        self.vectors.remove(vector.into());
    }

    pub(crate) fn vector(&self, vector: AddressVector) -> Result<u16, Error> {
        self.vectors.get(vector.0).ok_or(Error::Stale("address vector"))?;
        Ok(vector.0.index() as u16)
    }

    #[inline]
    pub(crate) fn get(&self, peer: Peer) -> Result<&Contact, Error> {
        self.contacts.get(peer.0).ok_or(Error::Stale("peer"))
    }

    /// A peer's contact, if it is in this address vector.
    #[inline]
    pub(crate) fn member(&self, vector: Option<u16>, peer: Peer) -> Option<&Contact> {
        self.contacts.get(peer.0).filter(|contact| likely(Some(contact.vector) == vector))
    }

    /// Why a peer is no [`member`](Self::member).
    #[cold]
    pub(crate) fn refusal(&self, peer: Peer) -> Error {
        let elsewhere = Error::Invalid("the peer is not in the endpoint's address vector");
        self.get(peer).err().unwrap_or(elsewhere)
    }

    #[inline]
    pub(crate) fn handle(&self, contact: ContactId) -> Peer {
        Peer(self.contacts.handle_of(contact.0))
    }

    fn hash_path(&self, vector: u16, path: Path) -> u64 {
        if FAST_PATHS { hash_of(self.seed, &(vector, path)) } else { 0 }
    }

    fn hash(&self, vector: u16, address: &Address) -> u64 {
        match address.incarnation() {
            Some(incarnation) => {
                mix(self.seed, u64::from(vector) << 32 | u64::from(incarnation.get()))
            }
            None => self.hash_path(vector, address.identity()),
        }
    }

    pub(crate) fn find(&self, vector: u16, address: &Address) -> Option<ContactId> {
        let mut candidates = self.by_identity.candidates(self.hash(vector, address)).map(ContactId);
        candidates.find(|&it| self[it].vector == vector && is_same(&self[it].address, address))
    }

    /// The contact with this address, made as a stranger if there is none and there is room.
    pub(crate) fn meet(&mut self, vector: u16, address: &Address) -> Option<ContactId> {
        if let Some(known) = self.find(vector, address) {
            return Some(known);
        }
        if self.contacts.make_room().is_none() {
            self.forget(ContactId(self.departed.front()?));
        }
        self.by_identity.make_room(self.contacts.make_room()?)?;
        let id = ContactId(self.contacts.insert(Contact::new(vector, *address)).ok()?.index());
        self[id].process = id;
        self.by_identity.insert(self.hash(vector, address), id.0);
        self.depart(id);
        Some(id)
    }

    /// Inserts an address. One that is known already keeps its handle.
    pub(crate) fn insert(&mut self, vector: u16, address: &Address) -> Result<Peer, Error> {
        let full = Error::Limit("addresses");
        let id = self.meet(vector, address).ok_or(full)?;
        if !self[id].has(ContactFlags::INSERTED) {
            let free = self.free_addresses.checked_sub(1).ok_or(full)?;
            self[id].number = self.vectors[u32::from(vector)].number(id).ok_or(full)?;
            self.free_addresses = free;
            self.hold(id);
            self[id].flags.insert(ContactFlags::INSERTED);
            self.set_address(id, address);
        }
        let process = self[id].process;
        self[process].lift_refusal();
        Ok(self.handle(id))
    }

    /// Makes a contact's handle stale. A process stays known for as long as anything uses it.
    pub(crate) fn remove(&mut self, id: ContactId) {
        if self[id].process != id {
            self.resolve(id, id);
        }
        self.contacts.renew(id.0);
        let contact = &mut self.contacts[id];
        // Whoever inserts it again starts afresh.
        contact.down_until = Instant::ZERO;
        contact.fault.take_if(|_| contact.address.incarnation().is_none());
        let was_inserted = contact.has(ContactFlags::INSERTED);
        contact.flags.remove(ContactFlags::INSERTED | ContactFlags::WATCHED);
        if was_inserted {
            self.vectors[u32::from(contact.vector)].free_number(contact.number);
            self.free_addresses += 1;
            self.let_go(id);
        }
    }

    /// Keeps a contact from being forgotten until the matching [`let_go`](Self::let_go).
    #[inline]
    pub(crate) fn hold(&mut self, id: ContactId) {
        self[id].uses += 1;
        if self[id].uses == 1 {
            self.return_from_departure(id);
        }
    }

    #[inline]
    pub(crate) fn let_go(&mut self, id: ContactId) {
        self[id].uses -= 1;
        if self[id].uses == 0 {
            self.depart(id);
        }
    }

    /// As [`let_go`](Self::let_go), for a contact that a connection holds too.
    #[inline]
    pub(crate) fn let_go_of_connected(&mut self, id: ContactId) {
        self[id].uses -= 1;
        debug_assert!(self[id].uses > 0);
    }

    #[cold]
    fn depart(&mut self, id: ContactId) {
        if let (0, Some(oldest)) = (self.free_departures, self.departed.front()) {
            self.forget(ContactId(oldest));
        }
        self.departed.push_back(&mut self.contacts, id.0);
        self.free_departures -= 1;
    }

    #[cold]
    fn return_from_departure(&mut self, id: ContactId) {
        self.departed.unlink(&mut self.contacts, id.0);
        self.free_departures += 1;
    }

    /// Frees a contact that nothing uses.
    fn forget(&mut self, id: ContactId) {
        self.return_from_departure(id);
        self.by_identity.remove(id.0);
        self.unsettle(id);
        self.contacts.release(id.0);
    }

    /// Makes `name` stand for `process` or, given itself, for nobody.
    pub(crate) fn resolve(&mut self, name: ContactId, process: ContactId) {
        let former = core::mem::replace(&mut self[name].process, process);
        if former != name {
            let mut chain = iter::once(former).chain(self.names(former));
            let before = chain.find(|&it| self[it].next_name == name).unwrap_or(former);
            drop(chain);
            self[before].next_name = core::mem::take(&mut self[name].next_name);
            self.let_go(former);
        }
        if process != name {
            let last = self.names(process).last().unwrap_or(process);
            self[last].next_name = name;
            self.hold(process);
        }
    }

    /// The names that stand for a process, oldest first.
    pub(crate) fn names(&self, process: ContactId) -> impl Iterator<Item = ContactId> + '_ {
        iter::successors(self.next_name(process), |&name| self.next_name(name))
    }

    pub(crate) fn next_name(&self, contact: ContactId) -> Option<ContactId> {
        self[contact].next_name.some()
    }

    /// The handle by which the user knows a process: its own, unless only a name was inserted.
    #[inline]
    pub(crate) fn sender(&self, process: ContactId) -> Peer {
        let contact = &self[process];
        let name = contact.next_name.some().filter(|_| !contact.has(ContactFlags::INSERTED));
        self.handle(name.unwrap_or(process))
    }

    pub(crate) fn is_watched(&self, process: ContactId) -> bool {
        iter::once(process).chain(self.names(process)).any(|it| self[it].has(ContactFlags::WATCHED))
    }

    /// The process that was last seen at a path.
    pub(crate) fn resident(&self, vector: u16, path: Path) -> Option<ContactId> {
        let mut candidates = self.residents.candidates(self.hash_path(vector, path));
        let is_there = |it: &Contact| it.vector == vector && it.address.identity() == path;
        candidates.find(|&index| is_there(&self.contacts[index])).map(ContactId)
    }

    /// Notes that a process has been seen at its first path, and returns any other that was.
    pub(crate) fn settle(&mut self, process: ContactId) -> Option<ContactId> {
        if self[process].has(ContactFlags::RESIDENT) {
            return None;
        }
        let (vector, path) = (self[process].vector, self[process].address.identity());
        let former = self.resident(vector, path);
        self.residents.make_room(process.0)?;
        self[process].flags.insert(ContactFlags::RESIDENT);
        self.residents.insert(self.hash_path(vector, path), process.0);
        self.unsettle(former?);
        self[former?].flags.insert(ContactFlags::DISPLACED);
        former
    }

    fn unsettle(&mut self, process: ContactId) {
        if self[process].has(ContactFlags::RESIDENT) {
            self[process].flags.remove(ContactFlags::RESIDENT);
            self.residents.remove(process.0);
        }
    }

    /// Whether a process has failed, or another has its place.
    pub(crate) fn has_died(&self, process: ContactId) -> bool {
        let contact = &self[process];
        contact.has(ContactFlags::DISPLACED)
            || contact.fault.is_some_and(|it| it != PeerFault::Closed)
    }

    pub(crate) fn stands_for(&self, peer: Peer, process: ContactId) -> bool {
        self.get(peer).is_ok_and(|contact| contact.process == process)
    }

    /// Keeps what a stranger says of itself, which may be more than was known.
    pub(crate) fn learn_address(&mut self, process: ContactId, advertised: &Address) {
        let is_fuller = advertised.paths().count() > self[process].address.paths().count()
            || self[process].address.secret().is_none();
        if is_fuller && !self[process].has(ContactFlags::INSERTED) && !self[process].is_name() {
            self.set_address(process, advertised);
        }
    }

    /// Gives a contact another address with the same incarnation.
    fn set_address(&mut self, id: ContactId, address: &Address) {
        if address.identity() != self[id].address.identity() {
            self.unsettle(id);
        }
        self[id].address = *address;
    }

    #[inline]
    pub(crate) fn number_of(&self, peer: Peer) -> Option<u32> {
        let contact = self.contacts.get(peer.0).filter(|it| it.has(ContactFlags::INSERTED))?;
        Some(contact.number).filter(|&number| number != u32::MAX)
    }

    #[inline]
    pub(crate) fn numbered(&self, vector: AddressVector, number: u32) -> Option<Peer> {
        let row = self.vectors.get(vector.0)?.rows.as_ref()?.get(number as usize)?;
        self.contacts.handle(row.contact.0).map(Peer)
    }
}

impl core::ops::Index<ContactId> for AddressBook {
    type Output = Contact;

    #[inline]
    fn index(&self, contact: ContactId) -> &Contact {
        &self.contacts[contact]
    }
}

impl core::ops::IndexMut<ContactId> for AddressBook {
    #[inline]
    fn index_mut(&mut self, contact: ContactId) -> &mut Contact {
        &mut self.contacts[contact]
    }
}

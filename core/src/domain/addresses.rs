//! Address vectors and their peers.

use cambric_hal::{Address, Device, Error, Route};

use super::Domain;
use crate::address::{AddressVectorKind, ContactFlags};
use crate::handles::{AddressVector, Endpoint, Peer};
use crate::storage::{Supply, Table};

impl<D: Device> Domain<D> {
    /// Opens an empty address vector.
    pub fn open_address_vector(&mut self, kind: AddressVectorKind) -> Result<AddressVector, Error> {
        let engine = &mut self.engine;
        let numbers = (kind == AddressVectorKind::Table).then(|| {
            Supply::build(engine.pools.source, |it| {
                Table::reserve(it.growing(), engine.pools.limits.addresses as usize)
            })
        });
        engine.pools.book.open(numbers.transpose()?)
    }

    /// Closes an address vector that no endpoint is bound to.
    pub fn close_address_vector(&mut self, vector: AddressVector) -> Result<(), Error> {
        let book = &mut self.engine.pools.book;
        let index = book.vector(vector)?;
        if book.vectors[u32::from(index)].endpoints > 0 {
            return Err(Error::InUse("address vector"));
        }
        book.close(index);
        Ok(())
    }

    /// Inserts an address. Nothing is sent until the peer is used.
    ///
    /// A full address names one process for ever, and yields the handle that the process already
    /// has, even only as a sender. A bare name stands for whichever process is found there, and
    /// moves on to a successor once an operation has failed to say so. Inserting either again lets
    /// the next post dial a peer that has failed.
    pub fn insert(&mut self, vector: AddressVector, address: &Address) -> Result<Peer, Error> {
        let index = self.engine.pools.book.vector(vector)?;
        self.engine.insert_address(index, address)
    }

    /// Inserts addresses in their binary form, as the iterator is read. A bad one fails alone.
    pub fn insert_all<'a>(
        &'a mut self,
        vector: AddressVector,
        addresses: impl IntoIterator<Item = &'a [u8]> + 'a,
    ) -> impl Iterator<Item = Result<Peer, Error>> + 'a {
        addresses.into_iter().map(move |bytes| self.insert(vector, &Address::from_bytes(bytes)?))
    }

    /// Forgets a handle, and fails the operations that were posted with it, other than injects
    /// and receives that have matched. What the peer sends still arrives, under a new handle.
    pub fn remove(&mut self, peer: Peer) -> Result<(), Error> {
        self.engine.remove_peer(peer)
    }

    /// A peer's address, or for a bare name that of the process last seen there.
    pub fn address_of(&self, peer: Peer) -> Result<Address, Error> {
        let book = &self.engine.pools.book;
        book.get(peer).map(|contact| book[contact.process].address)
    }

    /// The host id that a peer gave over EFA, which is kept after it fails. Its EC2 instance is
    /// `i-0{id:016x}`.
    pub fn host_id(&self, peer: Peer) -> Option<u64> {
        let book = &self.engine.pools.book;
        book[book.get(peer).ok()?.process].host_id()
    }

    /// A handle for the process last seen at a name, which does not move on to its successor.
    #[doc(hidden)]
    pub fn process_of(&self, peer: Peer) -> Result<Peer, Error> {
        let book = &self.engine.pools.book;
        book.get(peer).map(|contact| book.handle(contact.process))
    }

    /// Whether two handles are known to stand for one process.
    #[inline]
    pub fn is_same_peer(&self, a: Peer, b: Peer) -> bool {
        let book = &self.engine.pools.book;
        a == b || book.get(a).is_ok_and(|contact| book.stands_for(b, contact.process))
    }

    /// The inserted peer that has this address, or is a name for its process.
    pub fn find(&self, vector: AddressVector, address: &Address) -> Option<Peer> {
        let book = &self.engine.pools.book;
        let found = book.find(book.vector(vector).ok()?, address)?;
        Some(book.sender(found)).filter(|&peer| self.is_inserted(peer))
    }

    /// Whether a peer was inserted, rather than only met as a sender. One that was only met is
    /// forgotten some time after it has left, when its place is needed.
    #[inline]
    pub fn is_inserted(&self, peer: Peer) -> bool {
        self.engine.pools.book.get(peer).is_ok_and(|contact| contact.has(ContactFlags::INSERTED))
    }

    /// A peer's number in its table.
    #[inline]
    pub fn number_of(&self, peer: Peer) -> Option<u32> {
        self.engine.pools.book.number_of(peer)
    }

    /// The peer with this number in a table.
    #[inline]
    pub fn peer_at(&self, table: AddressVector, number: u32) -> Option<Peer> {
        self.engine.pools.book.numbered(table, number)
    }

    /// Starts the handshake with a peer, which its first operation would otherwise do, and
    /// returns the route once that is done.
    pub fn reach(&mut self, endpoint: Endpoint, peer: Peer) -> Result<Option<Route>, Error> {
        let (engine, device, index) = self.posting(endpoint)?;
        let connection = engine.connect(index, peer)?;
        if engine.route_of(connection).is_none() {
            engine.transmit(device, index);
        }
        Ok(engine.route_of(connection))
    }

    /// Has a peer's death reported even when no operation waits for it, for as long as it has a
    /// connection: see [`reach`](Self::reach).
    pub fn watch(&mut self, peer: Peer, watched: bool) -> Result<(), Error> {
        self.engine.pools.book.get(peer)?;
        self.engine.pools.book[peer.id()].flags.set(ContactFlags::WATCHED, watched);
        self.engine.pools.agenda.wants_tick = true;
        Ok(())
    }
}

//! Address vectors and their peers.

use cambric_hal::{Address, Device, Error, Route};

use super::Domain;
use crate::address::{AddressVectorKind, ContactFlags};
use crate::handles::{AddressVector, Endpoint, Peer};
use crate::storage::Table;

impl<D: Device> Domain<D> {
    /// Opens an empty address vector.
    pub fn open_address_vector(&mut self, kind: AddressVectorKind) -> Result<AddressVector, Error> {
        let engine = &mut self.engine;
        let numbers = (kind == AddressVectorKind::Table)
            .then(|| Table::new(engine.source, engine.limits.addresses as usize));
        engine.book.open(numbers.transpose()?)
    }

    /// Closes an address vector that no endpoint is bound to.
    pub fn close_address_vector(&mut self, vector: AddressVector) -> Result<(), Error> {
        let book = &mut self.engine.book;
        let index = book.vector(vector)?;
        if book.vectors[index.into()].endpoints > 0 {
            return Err(Error::InUse("address vector"));
        }
        book.close(index);
        Ok(())
    }

    /// Inserts an address. Nothing is sent until the peer is used. An address whose first path is
    /// already known, even only as a sender, yields the same handle as before.
    pub fn insert(&mut self, vector: AddressVector, address: &Address) -> Result<Peer, Error> {
        let index = self.engine.book.vector(vector)?;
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

    /// Removes a peer. Its unfinished operations fail, and its handle goes stale.
    pub fn remove(&mut self, peer: Peer) -> Result<(), Error> {
        self.engine.remove_peer(peer)
    }

    /// A peer's address, with the incarnation last seen there.
    pub fn address_of(&self, peer: Peer) -> Result<Address, Error> {
        self.engine.book.get(peer).map(|contact| contact.address)
    }

    /// The peer that was inserted with this address's first path.
    pub fn find(&self, vector: AddressVector, address: &Address) -> Option<Peer> {
        let book = &self.engine.book;
        book.find(book.vector(vector).ok()?, address.identity())
            .filter(|&peer| self.is_inserted(peer))
    }

    /// Whether a peer was inserted, rather than only met as a sender. One that was only met is
    /// forgotten some time after it has left, when its place is needed.
    #[inline]
    pub fn is_inserted(&self, peer: Peer) -> bool {
        self.engine.book.get(peer).is_ok_and(|contact| contact.is_inserted())
    }

    /// A peer's number in its table.
    #[inline]
    pub fn number_of(&self, peer: Peer) -> Option<u32> {
        self.engine.book.number_of(peer)
    }

    /// The peer with this number in a table.
    #[inline]
    pub fn peer_at(&self, table: AddressVector, number: u32) -> Option<Peer> {
        self.engine.book.numbered(table, number)
    }

    /// Starts the handshake with a peer, which its first operation would otherwise do, and
    /// returns the route once that is done.
    pub fn reach(&mut self, endpoint: Endpoint, peer: Peer) -> Result<Option<Route>, Error> {
        let (engine, device, index) = self.posting(endpoint)?;
        if engine.route_to(index, peer).is_none() {
            engine.session_to(index, peer)?;
            engine.transmit(device, index);
        }
        Ok(engine.route_to(index, peer))
    }

    /// Has a peer's death reported even when no operation waits for it, for as long as it has a
    /// session: see [`reach`](Self::reach).
    pub fn watch(&mut self, peer: Peer, watched: bool) -> Result<(), Error> {
        self.engine.book.get_mut(peer)?.flags.set(ContactFlags::WATCHED, watched);
        self.engine.want_ticks();
        Ok(())
    }
}

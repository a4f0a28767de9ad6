//! The numbers of address vectors' entries. A name that is inserted twice is removed twice.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use cambric::{Address, AddressVector, AddressVectorKind, Peer};

use super::named::{NamedTable, Turn};
use crate::abi::*;
use crate::status::{Errno, Result};

/// The engine's handle for each `fi_addr_t`, or zero, so that a post finds its peer with one load.
#[derive(Clone, Default)]
pub(crate) struct Peers(Arc<[AtomicU64]>);

impl Peers {
    /// Its pages are committed only as they are used.
    #[allow(unsafe_code)]
    fn new(capacity: usize) -> Self {
        // SAFETY: zero is a valid integer.
        Self(unsafe { Arc::new_zeroed_slice(capacity).assume_init() })
    }

    /// Where the number has no peer, it may give a handle that the engine refuses.
    #[inline]
    pub(crate) fn handle(&self, number: u64) -> Option<Peer> {
        Some(Peer::from_bits(self.0.get(usize::try_from(number).ok()?)?.load(Relaxed)))
    }

    pub(crate) fn get(&self, number: u64) -> Option<Peer> {
        self.handle(number).filter(|&peer| peer != Peer::from_bits(0))
    }

    fn set(&self, number: u64, peer: Option<Peer>) {
        self.0[number as usize].store(peer.map_or(0, Peer::to_bits), Relaxed);
    }
}

/// A vector of this process's own, whose numbers are the engine's.
struct Private {
    peers: Peers,
    /// For each number that was inserted more than once, how many more times.
    repeats: HashMap<u64, u64>,
}

/// What this process has seen of a named vector.
struct Mirror {
    handle: AddressVector,
    version: u64,
    entries: Vec<Option<(Address, Peer)>>,
    numbers: HashMap<Peer, usize>,
}

impl Mirror {
    fn set(&mut self, number: usize, entry: Option<(Address, Peer)>) {
        if number >= self.entries.len() {
            self.entries.resize(number + 1, None);
        }
        self.entries[number] = entry;
        self.numbers.extend(entry.map(|(_, peer)| (peer, number)));
    }

    fn forget(&mut self, core: &mut cambric::Domain, number: usize) -> Result {
        let Some((_, peer)) = self.entries[number].take() else { return Ok(()) };
        self.numbers.remove(&peer);
        Ok(core.remove(peer)?)
    }

    /// Catches up with what other processes have done.
    fn update(
        &mut self,
        core: &mut cambric::Domain,
        table: &NamedTable,
        turn: &Turn<'_>,
    ) -> Result {
        if self.version == table.version() {
            return Ok(());
        }
        // Removals come first, since an address may have moved to a lower number.
        for (number, address) in table.addresses(turn).enumerate().take(self.entries.len()) {
            if self.entries[number].map(|(known, _)| known) != address {
                self.forget(core, number)?;
            }
        }
        for (number, address) in table.addresses(turn).enumerate() {
            if let Some(address) = address.filter(|_| self.peer(number as u64).is_none()) {
                self.set(number, Some((address, core.insert(self.handle, &address)?)));
            }
        }
        self.version = table.version();
        Ok(())
    }

    fn refresh(&mut self, core: &mut cambric::Domain, table: &NamedTable) -> Result {
        if self.version == table.version() {
            return Ok(());
        }
        self.update(core, table, &table.take_turn()?)
    }

    fn peer(&self, number: u64) -> Option<Peer> {
        self.entries.get(usize::try_from(number).ok()?)?.map(|(_, peer)| peer)
    }

    fn lowest_free(&self) -> usize {
        let has_holes = self.numbers.len() < self.entries.len();
        let hole = has_holes.then(|| self.entries.iter().position(Option::is_none));
        hole.flatten().unwrap_or(self.entries.len())
    }

    fn begin_change<'a>(
        &mut self,
        core: &mut cambric::Domain,
        table: &'a NamedTable,
    ) -> Result<Turn<'a>> {
        if table.is_read_only {
            return Err(Errno(libc::EACCES).because("the address vector was opened with FI_READ"));
        }
        let turn = table.take_turn()?;
        self.update(core, table, &turn).map(|()| turn)
    }

    fn insert(
        &mut self,
        core: &mut cambric::Domain,
        table: &NamedTable,
        address: &Address,
    ) -> Result<u64> {
        let turn = self.begin_change(core, table)?;
        let peer = core.insert(self.handle, address)?;
        let known = self.numbers.get(&peer).copied();
        let number = known.unwrap_or_else(|| self.lowest_free());
        table.insert(&turn, number, address)?;
        if known.is_none() {
            self.set(number, Some((*address, peer)));
        }
        self.version = table.version();
        Ok(number as u64)
    }

    fn remove(&mut self, core: &mut cambric::Domain, table: &NamedTable, number: u64) -> Result {
        let turn = self.begin_change(core, table)?;
        self.peer(number).ok_or_else(|| unknown(number))?;
        if table.remove(&turn, number as usize) {
            self.forget(core, number as usize)?;
        }
        self.version = table.version();
        Ok(())
    }
}

#[cold]
fn unknown(number: u64) -> Errno {
    Errno::INVALID.because(format_args!("address {number} is not in the address vector"))
}

#[derive(Default)]
pub(crate) struct Vectors {
    private: HashMap<AddressVector, Private>,
    named: HashMap<AddressVector, (Mirror, NamedTable)>,
}

impl Vectors {
    /// A named vector's [`Peers`] stay empty, since another process may change any entry.
    pub(crate) fn open(
        &mut self,
        core: &mut cambric::Domain,
        table: Option<NamedTable>,
    ) -> Result<(AddressVector, Peers)> {
        let Some(table) = table else {
            let handle = core.open_address_vector(AddressVectorKind::Table)?;
            let peers = Peers::new(core.limits().addresses as usize);
            self.private.insert(handle, Private { peers: peers.clone(), repeats: HashMap::new() });
            return Ok((handle, peers));
        };
        let handle = core.open_address_vector(AddressVectorKind::Map)?;
        let mirror = Mirror { handle, version: 0, entries: Vec::new(), numbers: HashMap::new() };
        self.named.insert(handle, (mirror, table));
        Ok((handle, Peers::default()))
    }

    pub(crate) fn close(&mut self, core: &mut cambric::Domain, vector: AddressVector) -> Result {
        core.close_address_vector(vector)?;
        self.private.remove(&vector);
        self.named.remove(&vector);
        Ok(())
    }

    fn private(&mut self, vector: AddressVector) -> Result<&mut Private> {
        self.private.get_mut(&vector).ok_or(Errno::BAD_STATE)
    }

    pub(crate) fn insert(
        &mut self,
        core: &mut cambric::Domain,
        vector: AddressVector,
        address: &Address,
    ) -> Result<u64> {
        if let Some((mirror, table)) = self.named.get_mut(&vector) {
            return mirror.insert(core, table, address);
        }
        let (own, peer) = (self.private(vector)?, core.insert(vector, address)?);
        let number = core.number_of(peer).ok_or(Errno::INVALID)?.into();
        if own.peers.get(number).is_some() {
            *own.repeats.entry(number).or_default() += 1;
        }
        own.peers.set(number, Some(peer));
        Ok(number)
    }

    pub(crate) fn remove(
        &mut self,
        core: &mut cambric::Domain,
        vector: AddressVector,
        number: u64,
    ) -> Result {
        if let Some((mirror, table)) = self.named.get_mut(&vector) {
            return mirror.remove(core, table, number);
        }
        let own = self.private(vector)?;
        let peer = own.peers.get(number).ok_or_else(|| unknown(number))?;
        match own.repeats.remove(&number) {
            None => core.remove(peer).map(|()| own.peers.set(number, None))?,
            Some(1) => {}
            Some(repeats) => own.repeats.extend([(number, repeats - 1)]),
        }
        Ok(())
    }

    pub(crate) fn peer(
        &mut self,
        core: &mut cambric::Domain,
        vector: AddressVector,
        number: u64,
    ) -> Result<Peer> {
        let found = match self.named.get_mut(&vector) {
            Some((mirror, table)) => mirror.refresh(core, table).map(|()| mirror.peer(number))?,
            None => self.private(vector)?.peers.get(number),
        };
        found.ok_or_else(|| unknown(number))
    }

    /// A peer's `fi_addr_t`, or `FI_ADDR_NOTAVAIL`.
    #[inline]
    pub(crate) fn number_of(&mut self, core: &mut cambric::Domain, peer: Peer) -> u64 {
        core.number_of(peer).map_or_else(|| self.shared_number_of(core, peer), u64::from)
    }

    #[cold]
    fn shared_number_of(&mut self, core: &mut cambric::Domain, peer: Peer) -> u64 {
        let found = self.named.values_mut().find_map(|(mirror, table)| {
            mirror.refresh(core, table).ok()?;
            mirror.numbers.get(&peer).copied()
        });
        found.map_or(FI_ADDR_NOTAVAIL, |number| number as u64)
    }
}

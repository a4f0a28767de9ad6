//! Regions that peers map: ours, which we grant when asked, and theirs, which we ask for.

use cambric_core::storage::Slab;
use cambric_hal::{Access, Error, Memory, Registration, ViewMut};

use super::Shm;
use super::config::random;
use super::connection::Connection;
use super::message::Message;
use super::poll::Schedule;
use crate::memory::System;
use crate::memory::file::MemoryFile;
use crate::memory::shared::{Export, Import};

const MAX_REGIONS: u32 = 1024;
/// A region that was not granted is asked for again after this many uses.
const PATIENCE: u32 = 4096;

/// A key is never zero, and leaves its lower half to a NIC's key for the same region.
fn key_of(serial: u32, index: u32) -> u64 {
    u64::from(1 << 31 | serial.wrapping_mul(MAX_REGIONS) | index) << 32
}

#[inline]
fn index_of(key: u64) -> u32 {
    (key >> 32) as u32 % MAX_REGIONS
}

#[derive(Debug)]
struct Region {
    key: u64,
    access: Access,
    export: Export,
}

/// Our regions.
#[derive(Debug)]
pub(super) struct Exports {
    regions: Slab<Option<Region>>,
    /// Counts registrations from a random start, so that old keys find nothing.
    serial: u32,
}

impl Exports {
    pub(super) fn new() -> Result<Self, Error> {
        Ok(Self { regions: Slab::new(&System, MAX_REGIONS)?, serial: random()? as u32 })
    }

    pub(super) fn add(&mut self, memory: Memory) -> Result<Registration, Error> {
        if memory.remote.is_empty() || !memory.is_mappable {
            return Err(Error::Unsupported("direct mapping of memory that peers may not map"));
        }
        let export = Export::new(memory.start, memory.len)?;
        let (handle, place) = self
            .regions
            .acquire()
            .ok_or(Error::Unsupported("direct mapping of over 1,024 regions"))?;
        self.serial = self.serial.wrapping_add(1);
        let key = key_of(self.serial, handle.index());
        *place = Some(Region { key, access: memory.remote, export });
        Ok(Registration::new(key, (key, 0)))
    }

    fn get(&mut self, key: u64) -> Option<&mut Region> {
        self.regions
            .get_mut(self.regions.handle(index_of(key))?)?
            .as_mut()
            .filter(|region| region.key == key)
    }
}

#[derive(Debug, Default)]
struct Entry {
    key: u64,
    access: Access,
    import: Option<Import>,
    /// Uses until the region is asked for.
    patience: u32,
}

impl Entry {
    #[inline]
    fn allows(&self, key: u64, access: Access) -> bool {
        let is_live = self.import.as_ref().is_some_and(|import| !import.is_revoked());
        self.key == key && self.access.contains(access) && is_live
    }

    /// Counts a use. True if it is time to ask the peer.
    fn miss(&mut self, key: u64) -> bool {
        self.import.take_if(|import| import.is_revoked());
        if self.import.is_some() {
            // The key or the access is wrong.
            return false;
        }
        let due = self.key != key || self.patience == 0;
        (self.key, self.patience) = (key, if due { PATIENCE } else { self.patience - 1 });
        due
    }
}

/// One peer's regions, by index.
#[derive(Debug, Default)]
pub(super) struct Imports(Vec<Entry>);

impl Imports {
    /// Notes a use of a region that is not mapped for it, and asks the peer if it is time to.
    #[cold]
    #[inline(never)]
    fn miss(&mut self, key: u64, connection: &mut Connection, schedule: &mut Schedule) {
        let index = index_of(key) as usize;
        if index >= self.0.len() {
            self.0.resize_with(index + 1, Entry::default);
        }
        if connection.greeted && self.0[index].miss(key) {
            connection.socket.tell(Message::Fetch { key });
            schedule.stir();
        }
    }

    /// Takes a grant or a revocation of a region that was asked for.
    pub(super) fn update(&mut self, message: Message, file: Option<MemoryFile>) {
        let (Message::Grant { key, .. } | Message::Revocation { key }) = message else { return };
        let entry = self.0.get_mut(index_of(key) as usize).filter(|entry| entry.key == key);
        let Some(entry) = entry else { return };
        entry.import = None;
        if let (Message::Grant { offset, len, access, .. }, Some(file)) = (message, file) {
            (entry.import, entry.access) = (Import::new(&file, offset, len), access);
        }
    }
}

impl Shm {
    #[inline]
    pub(super) fn import(&mut self, slot: u32, key: u64, access: Access) -> Option<ViewMut<'_>> {
        let Self { channels, connections, schedule, .. } = self;
        let channel = channels.get_mut(slot)?;
        let (imports, index) = (&mut channel.imports, index_of(key) as usize);
        if imports.0.get(index).is_some_and(|it| it.allows(key, access)) {
            return imports.0[index].import.as_mut().map(Import::view);
        }
        if channel.inbox.is_mapped() {
            imports.miss(key, &mut connections[channel.connection], schedule);
        }
        None
    }

    pub(super) fn grant(&mut self, id: u32, key: u64) {
        let Some(Region { access, export, .. }) = self.exports.get(key) else { return };
        let (offset, len, access) = (export.offset as u64, export.len as u64, *access);
        let connection = &mut self.connections[id];
        let grant = Message::Grant { key, offset, len, access };
        connection.granted |= connection.socket.send_with(grant, export.hand_out()).is_ok();
    }

    pub(super) fn revoke(&mut self, key: u64) {
        if self.exports.get(key).is_some() {
            self.exports.regions.remove(index_of(key));
            for (_, connection) in self.connections.iter().filter(|(_, other)| other.granted) {
                connection.socket.tell(Message::Revocation { key });
            }
        }
    }
}

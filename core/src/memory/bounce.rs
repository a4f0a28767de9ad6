//! The host memory through which opaque bytes pass when no device can reach them.

use cambric_hal::{Error, View, ViewMut};

use super::Extent;
use crate::storage::{Handle, Supply, Table};

const SLOTS: usize = 8;

/// What a slot has been loaded with.
#[derive(Clone, Copy)]
struct Load {
    operation: Handle,
    offset: u64,
    len: usize,
}

const NO_LOAD: Load = Load { operation: Handle::NONE, offset: 0, len: 0 };

/// A few slots, which operations share by their index. A copy hook is slow to call, so outgoing
/// bytes are loaded a slot at a time. Nothing waits for a slot: who loses one loads it again.
pub(crate) struct Bounce {
    bytes: Table<u8>,
    loads: [Load; SLOTS],
}

impl Bounce {
    pub(crate) const fn footprint(bytes: usize) -> usize {
        Table::<u8>::footprint(bytes)
    }

    pub(crate) fn reserve(supply: &mut Supply, bytes: usize) -> Self {
        Self { bytes: Table::reserve(supply, bytes), loads: [NO_LOAD; SLOTS] }
    }

    fn slot_len(&self) -> usize {
        self.bytes.capacity() / SLOTS
    }

    fn empty_slot(&mut self, slot: usize) -> Result<&mut [u8], Error> {
        let len = self.slot_len();
        if len == 0 {
            return Err(Error::Limit("bounce bytes, of which opaque memory needs some"));
        }
        self.bytes.reach((slot + 1) * len - 1).ok_or(Error::NoMemory { needed: len })?;
        self.loads[slot] = NO_LOAD;
        Ok(&mut self.bytes[slot * len..][..len])
    }

    /// An operation's bytes from `offset` on, as far as they are loaded.
    #[cold]
    pub(crate) fn loaded(&self, operation: Handle, offset: u64) -> View<'_> {
        let slot = operation.index() as usize % SLOTS;
        let load = self.loads[slot];
        match offset.checked_sub(load.offset) {
            Some(skipped) if load.operation == operation && skipped < load.len as u64 => {
                self.bytes[slot * self.slot_len()..][skipped as usize..load.len].into()
            }
            _ => View::EMPTY,
        }
    }

    /// Makes sure that an operation's bytes at `offset`, which are at `from`, are loaded.
    pub(crate) fn load(
        &mut self,
        operation: Handle,
        offset: u64,
        from: Extent<'_>,
    ) -> Result<(), Error> {
        if self.loaded(operation, offset).is_empty() {
            let slot = operation.index() as usize % SLOTS;
            let len = from.copy_to(self.empty_slot(slot)?)?;
            self.loads[slot] = Load { operation, offset, len };
        }
        Ok(())
    }

    /// Has `fill` write the first bytes of `to`, and returns how many it wrote.
    pub(crate) fn store(
        &mut self,
        to: Extent<'_>,
        fill: impl FnOnce(ViewMut<'_>) -> usize,
    ) -> Result<usize, Error> {
        let slot = self.empty_slot(0)?;
        let room = ViewMut::from(&mut *slot).take(to.len());
        let filled = room.len().min(fill(room));
        to.copy_from(&slot[..filled])
    }

    /// Copies as much of `bytes` as fits, if `to` is opaque, and returns how much that was.
    #[cold]
    pub(crate) fn copy(&mut self, to: Extent<'_>, bytes: View<'_>) -> Result<usize, Error> {
        let (mut copied, count) = (0, to.len().min(bytes.len()));
        while copied < count && to.kind().is_some() {
            match self.store(to.skip(copied), |mut room| room.copy_from(bytes.skip(copied)))? {
                0 => break,
                stored => copied += stored,
            }
        }
        Ok(copied)
    }
}

//! Registered memory: all that the card may touch.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::{ptr, slice};

use super::Id;
use crate::entries::{Buffer, KEY_BITS};
use crate::settings::SETTINGS;

pub(crate) const LOCAL_WRITE: u32 = 1;
pub(crate) const REMOTE_WRITE: u32 = 2;
pub(crate) const REMOTE_READ: u32 = 4;

/// Turns a local key into the remote one, so that neither passes for the other.
const REMOTE_MARK: u32 = 0x5a80_0000;

#[derive(Default)]
pub(crate) struct Memory {
    regions: HashMap<u32, Region>,
    last_key: u32,
    /// Given out again last in, first out, as mlx5 does.
    free_keys: Vec<u32>,
}

struct Region {
    domain: Id,
    start: usize,
    len: usize,
    /// The address that work requests give for `start`.
    known_as: u64,
    rights: u32,
}

impl Memory {
    /// Returns the local and the remote key.
    ///
    /// # Safety
    /// The range stays mapped, with these rights, for as long as work names it.
    pub(crate) unsafe fn register(
        &mut self,
        domain: Id,
        start: usize,
        len: usize,
        known_as: u64,
        rights: u32,
    ) -> (u32, u32) {
        let key = self.free_keys.pop().unwrap_or_else(|| {
            self.last_key = self.last_key % KEY_BITS + 1;
            self.last_key
        });
        self.regions.insert(key, Region { domain, start, len, known_as, rights });
        (key, key ^ REMOTE_MARK)
    }

    pub(crate) fn deregister(&mut self, key: u32) {
        self.free_keys.extend(self.regions.remove(&key).map(|_| key));
    }

    pub(crate) fn any_in(&self, domain: Id) -> bool {
        self.regions.values().any(|region| region.domain == domain)
    }

    fn resolve(&self, domain: Id, buffer: Buffer, rights: u32) -> Option<*mut u8> {
        let is_remote = rights & (REMOTE_READ | REMOTE_WRITE) != 0;
        let region = self.regions.get(&(buffer.key ^ if is_remote { REMOTE_MARK } else { 0 }))?;
        let offset = usize::try_from(buffer.address.checked_sub(region.known_as)?).ok()?;
        let fits = offset.checked_add(buffer.len as usize)? <= region.len;
        (fits && region.domain == domain && region.rights & rights == rights)
            .then(|| ptr::with_exposed_provenance_mut(region.start + offset))
    }

    pub(super) fn allows(&self, domain: Id, buffer: Buffer, rights: u32) -> bool {
        self.resolve(domain, buffer, rights).is_some()
    }

    /// Appends a buffer's bytes to `to`, if its key allows that.
    pub(super) fn read(&self, domain: Id, from: Buffer, rights: u32, to: &mut Vec<u8>) -> bool {
        let Some(start) = self.resolve(domain, from, rights) else { return false };
        let len = from.len.min(SETTINGS.moved) as usize;
        // SAFETY: the range lies in a registered region. Like DMA, the copy may race.
        to.extend_from_slice(unsafe { slice::from_raw_parts(start, len) });
        true
    }

    /// Stores as many of the bytes as fit in a buffer, if its key allows that.
    pub(super) fn write(&self, domain: Id, to: Buffer, rights: u32, bytes: &[u8]) -> bool {
        let Some(start) = self.resolve(domain, to, rights) else { return false };
        // SAFETY: the range lies in a region that was registered as writable.
        unsafe { start.copy_from(bytes.as_ptr(), bytes.len().min(to.len as usize)) };
        true
    }
}

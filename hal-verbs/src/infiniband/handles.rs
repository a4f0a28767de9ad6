//! A bounded cache of address handles, one for each remote port.

use std::collections::HashMap;

use cambric_hal::Error;
use rdma_core_sys::ibv_ah;

use super::Port;
use crate::object::AddressHandle;

/// A remote port's GID and LID.
pub(super) type Remote = ([u8; 16], u16);

/// The places that are looked at before the map. Hashing a GID costs more than the rest of a send.
const SHORTCUTS: usize = 256;

struct Entry {
    remote: Remote,
    handle: AddressHandle,
    /// The count of sends once the last one that named it had been posted.
    needed_until: u64,
}

pub(super) struct Handles {
    entries: Vec<Entry>,
    places: HashMap<Remote, usize>,
    shortcuts: [u32; SHORTCUTS],
    capacity: usize,
    next_victim: usize,
}

impl Handles {
    /// `capacity` exceeds the sends that can be unfinished, so some handle can always be dropped.
    pub(super) fn new(capacity: usize) -> Self {
        let (entries, places) = (Vec::new(), HashMap::new());
        Self { entries, places, shortcuts: [0; SHORTCUTS], capacity, next_victim: 0 }
    }

    /// The handle for the send that follows `sent` others, of which `finished` have finished.
    #[inline]
    pub(super) fn get(
        &mut self,
        port: &Port,
        remote: Remote,
        (sent, finished): (u64, u64),
    ) -> Result<*mut ibv_ah, Error> {
        let shortcut = usize::from(remote.0[15] ^ remote.0[14].rotate_left(4) ^ remote.1 as u8);
        let mut place = self.shortcuts[shortcut] as usize;
        if self.entries.get(place).is_none_or(|entry| entry.remote != remote) {
            place = self.find_or_make(port, remote, finished)?;
            self.shortcuts[shortcut] = place as u32;
        }
        self.entries[place].needed_until = sent + 1;
        Ok(self.entries[place].handle.raw())
    }

    #[inline(never)]
    fn find_or_make(&mut self, port: &Port, remote: Remote, finished: u64) -> Result<usize, Error> {
        if let Some(&place) = self.places.get(&remote) {
            return Ok(place);
        }
        let handle = AddressHandle::new(port.domain(), port.route(remote.0, remote.1))?;
        let entry = Entry { remote, handle, needed_until: 0 };
        let mut place = self.entries.len();
        if place < self.capacity {
            self.entries.push(entry);
        } else {
            let mut turn = (self.next_victim..self.capacity).chain(0..self.next_victim);
            let idle = turn.find(|&place| self.entries[place].needed_until <= finished);
            place = idle.expect("there are more handles than unfinished sends");
            self.places.remove(&core::mem::replace(&mut self.entries[place], entry).remote);
            self.next_victim = place + 1;
        }
        self.places.insert(remote, place);
        Ok(place)
    }
}

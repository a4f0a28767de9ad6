//! A bounded cache of address handles, one for each remote port.

use core::mem;
use core::time::Duration;
use std::collections::HashMap;

use cambric_hal::{Error, Instant};
use rdma_core_sys::ibv_ah;

use super::Port;
use crate::object::AddressHandle;

/// A remote port's GID and LID.
type Remote = ([u8; 16], u16);

/// A RoCE handle holds a MAC address, and an IP address may move to another machine.
const LIFETIME: Duration = Duration::from_secs(30);

/// How far the queue pair has got.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    /// Sends batched or posted so far.
    pub(super) sent: u64,
    /// How many of them are known to have finished.
    pub(super) finished: u64,
    /// The time of the last poll.
    pub(super) now: Instant,
}

struct Entry {
    remote: Remote,
    handle: AddressHandle,
    /// No send from this one on names the handle.
    needed_until: u64,
    expires: Instant,
    /// The handle that this one replaced, and its `needed_until`.
    previous: Option<(AddressHandle, u64)>,
}

pub(super) struct Handles {
    entries: Vec<Entry>,
    places: HashMap<Remote, usize>,
    /// Guesses at places, because hashing a GID costs more than the rest of a send.
    shortcuts: [u32; 256],
    capacity: usize,
    next_victim: usize,
    /// The local GID that the handles send from.
    gid_index: u8,
}

impl Handles {
    /// `capacity` exceeds the sends that can be unfinished, so some handle can always be dropped.
    pub(super) fn new(port: &Port, capacity: usize) -> Self {
        let (entries, places, gid_index) = (Vec::new(), HashMap::new(), port.gid_index());
        Self { entries, places, shortcuts: [0; 256], capacity, next_victim: 0, gid_index }
    }

    /// Whether the port's GID has moved, which leaves every handle useless.
    pub(super) fn are_stale(&self, port: &Port) -> bool {
        self.gid_index != port.gid_index()
    }

    /// Drops every handle. No send may be unfinished.
    pub(super) fn clear(&mut self, port: &Port) {
        *self = Self::new(port, self.capacity);
    }

    /// The handle for the next send.
    #[inline]
    pub(super) fn get(
        &mut self,
        port: &Port,
        remote: Remote,
        progress: &Progress,
    ) -> Result<*mut ibv_ah, Error> {
        let shortcut = usize::from(remote.0[15] ^ remote.0[14].rotate_left(4) ^ remote.1 as u8);
        let mut place = self.shortcuts[shortcut] as usize;
        if self.entries.get(place).is_none_or(|entry| entry.remote != remote) {
            place = self.find_or_make(port, remote, progress)?;
            self.shortcuts[shortcut] = place as u32;
        }
        let entry = &mut self.entries[place];
        if progress.now >= entry.expires {
            entry.renew(port, progress);
        }
        entry.needed_until = progress.sent + 1;
        Ok(entry.handle.raw())
    }

    #[inline(never)]
    fn find_or_make(
        &mut self,
        port: &Port,
        remote: Remote,
        progress: &Progress,
    ) -> Result<usize, Error> {
        if let Some(&place) = self.places.get(&remote) {
            return Ok(place);
        }
        let (handle, expires) = (make(port, remote)?, progress.now + LIFETIME);
        let entry = Entry { remote, handle, needed_until: 0, expires, previous: None };
        let mut place = self.entries.len();
        if place < self.capacity {
            self.entries.push(entry);
        } else {
            let mut turn = (self.next_victim..self.capacity).chain(0..self.next_victim);
            let idle = turn.find(|&place| self.entries[place].needed_until <= progress.finished);
            place = idle.expect("there are more handles than unfinished sends");
            self.places.remove(&mem::replace(&mut self.entries[place], entry).remote);
            self.next_victim = place + 1;
        }
        self.places.insert(remote, place);
        Ok(place)
    }
}

impl Entry {
    /// If no new handle can be made, the old one is the best that there is.
    #[cold]
    fn renew(&mut self, port: &Port, progress: &Progress) {
        if self.previous.as_ref().is_none_or(|&(_, until)| until <= progress.finished) {
            self.expires = progress.now + LIFETIME;
            if let Ok(handle) = make(port, self.remote) {
                self.previous = Some((mem::replace(&mut self.handle, handle), self.needed_until));
            }
        }
    }
}

fn make(port: &Port, (gid, lid): Remote) -> Result<AddressHandle, Error> {
    AddressHandle::new(port.domain(), port.route(gid, lid))
}

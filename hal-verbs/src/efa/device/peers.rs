//! The open slots, and the way back from a packet's sender to its slot.

use core::mem;
use std::collections::hash_map::{Entry, HashMap};
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::Arc;

use cambric_hal::{Error, Instant, LandingQueue, PeerSlot};

use super::card::{Gid, Handle};
use super::landing;
use crate::efa::ring::{Completion, Destination, Origin, Work, sender};

pub(super) struct Peer {
    /// A closed slot has none.
    handle: Option<Arc<Handle>>,
    pub(super) to: Destination,
    /// Where the last zero-copy message went.
    pub(super) landing: Option<LandingQueue>,
    /// Its requests that are with the card or wait to be sent again.
    pub(super) unfinished: u32,
    /// Whether a request of ours ever reached it.
    pub(super) has_answered: bool,
    /// How often it has been paused since a request last reached it.
    pub(super) pauses: u8,
    pub(super) state: State,
}

impl Peer {
    pub(super) fn new(handle: Arc<Handle>, to: Destination) -> Self {
        Self { handle: Some(handle), to, state: State::Ready, ..Self::closed() }
    }

    fn closed() -> Self {
        let (to, state) = (Destination::new(0, 0, 0), State::Closed);
        Self {
            handle: None,
            to,
            landing: None,
            unfinished: 0,
            has_answered: false,
            pauses: 0,
            state,
        }
    }

    #[inline]
    pub(super) fn end_request(&mut self, has_arrived: bool) {
        self.unfinished -= 1;
        if has_arrived {
            (self.has_answered, self.pauses) = (true, 0);
        }
    }

    pub(super) fn handle(&self) -> &Arc<Handle> {
        self.handle.as_ref().expect("the slot is open")
    }

    /// Where work goes that was posted under this Q_Key.
    #[inline]
    pub(super) fn destination(&self, work: &Work, qkey: u32) -> Destination {
        match (work, self.landing) {
            (Work::Message(..), Some(queue)) => landing::destination(queue, self.to),
            _ => Destination::new(self.to.handle(), self.to.qpn(), qkey),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Ready,
    /// It was not ready to receive, and is left alone until then.
    Paused(Instant),
    /// It is down, which is reported once its last packets are.
    Failed,
    Closed,
}

pub(super) struct Peers {
    slots: Vec<Peer>,
    max_peers: u32,
    /// Whether completions give the GID of a sender that has no handle.
    trusts_gids: bool,
    by_sender: HashMap<u32, PeerSlot, BuildHasherDefault<Multiply>>,
    /// The last answer from `by_sender`. Packets come in runs.
    recent: (u64, PeerSlot),
    /// The handles in use here, each with its number of slots.
    handles: HashMap<Gid, (u16, u32)>,
}

/// Matches no sender, which has 32 bits.
const NO_RECENT: (u64, PeerSlot) = (u64::MAX, PeerSlot(0));

impl Peers {
    pub(super) fn new(max_peers: u32, trusts_gids: bool) -> Self {
        let (slots, by_sender, handles) = Default::default();
        Self { slots, max_peers, trusts_gids, by_sender, recent: NO_RECENT, handles }
    }

    /// The peer in an open slot.
    pub(super) fn get(&mut self, slot: PeerSlot) -> Option<&mut Peer> {
        self.record(slot).filter(|peer| peer.state != State::Closed)
    }

    /// What a slot holds, open or closed.
    #[inline]
    pub(super) fn record(&mut self, slot: PeerSlot) -> Option<&mut Peer> {
        self.slots.get_mut(slot.0 as usize)
    }

    /// Whether no live peer has a request unfinished.
    pub(super) fn are_idle(&self) -> bool {
        self.slots.iter().all(|peer| peer.unfinished == 0 || peer.state == State::Failed)
    }

    /// One of the open slots.
    pub(super) fn any(&self) -> Option<PeerSlot> {
        self.by_sender.values().next().copied()
    }

    /// Opens a closed slot. A queue pair has only one, or its packets would be ambiguous.
    pub(super) fn insert(&mut self, slot: PeerSlot, peer: Peer) -> Result<(), Error> {
        if slot.0 >= self.max_peers {
            return Err(Error::Limit("the EFA device's max_peers"));
        }
        match self.by_sender.entry(sender(peer.to.handle(), peer.to.qpn())) {
            Entry::Occupied(_) => return Err(Error::Busy("slots for this EFA queue pair")),
            Entry::Vacant(place) => place.insert(slot),
        };
        self.handles.entry(peer.handle().gid).or_insert((peer.to.handle(), 0)).1 += 1;
        self.slots.resize_with(self.slots.len().max(slot.0 as usize + 1), Peer::closed);
        self.slots[slot.0 as usize] = peer;
        Ok(())
    }

    pub(super) fn remove(&mut self, slot: PeerSlot) -> Option<Peer> {
        let peer = mem::replace(self.get(slot)?, Peer::closed());
        self.recent = NO_RECENT;
        self.by_sender.remove(&sender(peer.to.handle(), peer.to.qpn()));
        match self.handles.get_mut(&peer.handle().gid) {
            Some((_, slots @ 2..)) => *slots -= 1,
            _ => _ = self.handles.remove(&peer.handle().gid),
        }
        Some(peer)
    }

    /// The slot of the sender of what a receive brought.
    #[inline]
    pub(super) fn find(&mut self, done: &Completion) -> Option<PeerSlot> {
        match self.recent {
            (recent, slot) if recent == done.sender().into() => Some(slot),
            _ => self.look_up(done),
        }
    }

    /// The sender's handle may have been made only after the packet arrived.
    #[cold]
    #[inline(never)]
    fn look_up(&mut self, done: &Completion) -> Option<PeerSlot> {
        let arrival = done.arrival();
        let handle = match arrival.origin {
            Origin::Handle(handle) => handle,
            Origin::Gid(gid) => self.handles.get(&gid).filter(|_| self.trusts_gids)?.0,
        };
        let key = sender(handle, arrival.qpn);
        self.by_sender.get(&key).copied().inspect(|&slot| self.recent = (key.into(), slot))
    }
}

/// A hash for keys that the card picks, and no peer can.
#[derive(Default)]
struct Multiply(u64);

impl Hasher for Multiply {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u32(byte.into()));
    }

    fn write_u32(&mut self, key: u32) {
        self.0 = (self.0 ^ u64::from(key)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    fn finish(&self) -> u64 {
        self.0 ^ self.0 >> 32
    }
}

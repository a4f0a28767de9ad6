//! The open slots, and the sets of those that need something done.

use std::net::SocketAddr;

use cambric_core::link::Cork;
use cambric_core::link::handshake::Ways;
use cambric_core::storage::{Link, Linked, List, Table};
use cambric_hal::{Error, Instant, PeerFault};

use super::dial::{Call, Greeting};
use super::liveness::Silence;
use super::socket::Socket;
use super::stream::{Inbox, Outbox};
use crate::memory::System;

/// How far a slot's connection has come.
#[derive(Debug)]
pub(super) enum Stage {
    /// The kernel is connecting.
    Connecting(Call),
    /// The hello has been said.
    Greeting(Socket, Greeting),
    /// The call is made again at this time, unless the peer's own call comes first.
    Paused(Instant),
    Established(Socket),
    /// The next poll reports this.
    Failed(Error),
}

impl Stage {
    pub(super) fn socket(&self) -> Option<&Socket> {
        match self {
            Self::Connecting(Call { first: socket, .. })
            | Self::Greeting(socket, _)
            | Self::Established(socket) => Some(socket),
            Self::Paused(_) | Self::Failed(_) => None,
        }
    }
}

#[derive(Debug)]
pub(super) struct Peer {
    pub(super) stage: Stage,
    pub(super) place: SocketAddr,
    /// How it may be called, if we are the one to call.
    pub(super) ways: Option<Ways>,
    /// How many calls to it have come to nothing.
    pub(super) redials: u8,
    pub(super) inbox: Inbox,
    pub(super) outbox: Outbox,
    /// The socket was full, and the poller will tell when it has room.
    pub(super) is_blocked: bool,
    /// The engine was told `Full`, and is waiting for room.
    pub(super) was_refused: bool,
    pub(super) cork: Cork,
    /// Whether its kernel has been told to retransmit every second.
    pub(super) is_hurried: bool,
    /// The wait for the answer that its kernel owes.
    pub(super) silence: Option<Silence>,
}

impl Peer {
    pub(super) fn new(place: SocketAddr, early_ending: PeerFault) -> Result<Self, Error> {
        Ok(Self {
            stage: Stage::Paused(Instant::ZERO),
            place,
            ways: None,
            redials: 0,
            inbox: Inbox::new(early_ending)?,
            outbox: Outbox::new()?,
            is_blocked: false,
            was_refused: false,
            cork: Cork::default(),
            is_hurried: false,
            silence: None,
        })
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Membership {
    link: Link,
    is_member: bool,
}

impl Linked for Membership {
    fn link(&mut self) -> &mut Link {
        &mut self.link
    }
}

/// Slots in the order in which they joined.
#[derive(Debug)]
pub(super) struct SlotSet {
    order: List,
    len: usize,
    slots: Table<Membership>,
}

impl SlotSet {
    pub(super) fn new(max_peers: u32) -> Result<Self, Error> {
        Ok(Self { order: List::new(), len: 0, slots: Table::new(&System, max_peers as usize)? })
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn contains(&self, slot: u32) -> bool {
        self.slots.get(slot as usize).is_some_and(|slot| slot.is_member)
    }

    #[inline]
    pub(super) fn insert(&mut self, slot: u32) {
        if let Some(new) = self.slots.reach(slot as usize).filter(|slot| !slot.is_member) {
            new.is_member = true;
            self.order.push_back(&mut *self.slots, slot);
            self.len += 1;
        }
    }

    pub(super) fn remove(&mut self, slot: u32) {
        if self.contains(slot) {
            self.slots[slot as usize].is_member = false;
            self.order.unlink(&mut *self.slots, slot);
            self.len -= 1;
        }
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<u32> {
        self.order.front().inspect(|&slot| self.remove(slot))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = u32> {
        std::iter::successors(self.order.front(), |&slot| self.slots[slot as usize].link.next())
    }
}

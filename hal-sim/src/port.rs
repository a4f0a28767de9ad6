//! The state of one device, from its start until it is dropped.

use std::collections::{BTreeMap, VecDeque};

use cambric_hal::{Error, Incarnation, Incident, Instant, PeerSlot, Policy, Token, Wait};

use crate::lossy::Cable;
use crate::pinned::Pins;
use crate::work::{End, WorkId};
use crate::{Interface, Profile};

/// Numbers the devices of a network. A restart makes a new one.
pub(crate) type PortId = usize;

/// A slot between one opening and the next closing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Opening {
    pub(crate) slot: PeerSlot,
    pub(crate) serial: u64,
}

/// Whom a reliable packet came from. The slot is looked up only when it is handed over.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Origin {
    Connection(End),
    Node(u64),
}

/// What waits for the poll of a reliable device.
pub(crate) enum Item {
    /// `lent_header` is the length of the header, if the packet was lent.
    Packet {
        from: Origin,
        bytes: Vec<u8>,
        lent_header: Option<usize>,
    },
    Immediate {
        from: Origin,
        data: u32,
        len: usize,
    },
    Done(Token, Result<(), Error>),
    Down(Opening, Error),
    HangUp(End, Error),
    Count(Incident),
}

/// An open slot.
pub(crate) struct Peer {
    pub(crate) serial: u64,
    pub(crate) node: u64,
    pub(crate) incarnation: Option<Incarnation>,
    pub(crate) end: Option<End>,
    /// Packets and transfers that have not been answered.
    pub(crate) unsettled: usize,
    pub(crate) probing: bool,
    pub(crate) answered: bool,
    /// Why it is down, until that has been reported.
    pub(crate) failure: Option<Error>,
    /// Whether the owner has met a full queue or an unsettled slot, and may sleep on it.
    pub(crate) awaited: bool,
}

pub(crate) struct Port {
    pub(crate) node: u64,
    pub(crate) incarnation: Incarnation,
    pub(crate) alive: bool,
    /// Whether the signal has fired since it was armed.
    pub(crate) signalled: bool,
    /// Whether a send was refused for no reason since the last poll.
    pub(crate) owes_retry: bool,
    /// Present on a lossy device, which uses none of the fields below.
    pub(crate) cable: Option<Cable>,
    pub(crate) profile: Profile,
    pub(crate) policy: Policy,
    pub(crate) peers: Vec<Option<Peer>>,
    /// Without connections: the slots that are open to each node, the newest last.
    pub(crate) slots_of: BTreeMap<u64, Vec<PeerSlot>>,
    pub(crate) inbox: VecDeque<Item>,
    /// Items that the sink asked to see later.
    pub(crate) deferred: VecDeque<Item>,
    /// How many packets and immediates have arrived and not been taken.
    pub(crate) received: usize,
    pub(crate) batch: Vec<WorkId>,
    pub(crate) pins: Pins,
}

impl Port {
    pub(crate) fn reliable(node: u64, incarnation: Incarnation, profile: Profile) -> Self {
        Self {
            node,
            incarnation,
            alive: true,
            signalled: false,
            owes_retry: false,
            cable: None,
            profile,
            policy: Policy::DEFAULT,
            peers: Vec::new(),
            slots_of: BTreeMap::new(),
            inbox: VecDeque::new(),
            deferred: VecDeque::new(),
            received: 0,
            batch: Vec::new(),
            pins: Pins::default(),
        }
    }

    pub(crate) fn lossy(node: u64, incarnation: Incarnation, interface: Interface) -> Self {
        let cable = Some(Cable::new(interface));
        Self { cable, ..Self::reliable(node, incarnation, Profile::ORDERED) }
    }

    pub(crate) fn report(&mut self, item: Item) {
        self.signalled = true;
        self.inbox.push_back(item);
    }

    pub(crate) fn peer(&mut self, slot: PeerSlot) -> Option<&mut Peer> {
        self.peers.get_mut(slot.0 as usize)?.as_mut()
    }

    pub(crate) fn open_peer(&mut self, slot: PeerSlot) -> &mut Peer {
        let node = self.node;
        self.peer(slot).unwrap_or_else(|| panic!("node {node} used {slot:?}, which is closed"))
    }

    /// The peer of an opening, unless the slot has been closed since.
    pub(crate) fn still_open(&mut self, opening: Opening) -> Option<&mut Peer> {
        self.peer(opening.slot).filter(|peer| peer.serial == opening.serial)
    }

    /// Fires the signal if the owner may be sleeping on this slot.
    pub(crate) fn wake_for(&mut self, slot: PeerSlot) {
        if let Some(peer) = self.peer(slot) {
            self.signalled |= std::mem::take(&mut peer.awaited);
        }
    }

    /// Arms the signal, given whether a poll would report something and when to look again.
    pub(crate) fn arm(&mut self, pending: bool, until: Instant) -> Wait {
        let fired = std::mem::take(&mut self.signalled);
        match self.alive && (pending || fired || self.owes_retry) {
            true => Wait::Ready,
            false => Wait::Until(until),
        }
    }

    pub(crate) fn begin_poll(&mut self) {
        (self.signalled, self.owes_retry) = (false, false);
    }
}

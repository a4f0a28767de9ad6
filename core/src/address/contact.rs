//! What is remembered of a peer between connections.

use cambric_hal::{Address, Instant, Path, PeerFault};

use crate::features::RDMA;
use crate::handles::{ConnectionId, ContactId, indexed_by};
use crate::hint::likely;
use crate::storage::{Link, Linked};

/// A process, known by an address with its incarnation, or a bare name such as `host:port`.
///
/// A process's contact is that process for ever. A name stands for whichever process was last found
/// there, and until one is, it has the connection that dials it.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct Contact {
    /// The contact that it stands for, which is itself unless it is a name that has been resolved.
    pub(crate) process: ContactId,
    /// The first of its connections, which are chained.
    pub(crate) connection: ConnectionId,
    /// The endpoints whose next post must fail, because their messages may have been lost.
    pub(crate) untold: EndpointSet,
    pub(crate) vector: u16,
    /// How its last connection failed, unless one has opened since.
    pub(crate) fault: Option<PeerFault>,
    pub(crate) flags: ContactFlags,
    /// The endpoints that have yet to tell the process of a loss.
    pub(crate) unannounced: EndpointSet,
    /// A process's first name, or a name's next one.
    pub(super) next_name: ContactId,
    /// Its number in a table.
    pub(super) number: u32,
    /// Connections, stored messages and names that refer to it.
    pub(super) uses: u32,
    /// Its place among those that nothing uses.
    link: Link,
    /// Posts are refused with `fault` until then.
    pub(crate) down_until: Instant,
    pub(crate) address: Address,
    /// The host id from its handshake, or 0. Only RDMA devices have one.
    pub(crate) host_id: [u64; RDMA as usize],
}

indexed_by!(Contact, ContactId);

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct ContactFlags: u8 {
        /// The user inserted it. Otherwise it is a stranger: a sender that we merely met.
        const INSERTED = 1;
        /// Its death is to be noticed even when nothing waits for it.
        const WATCHED = 1 << 1;
        /// An operation has failed with its fault, so its names may move on to a successor.
        const TOLD = 1 << 2;
        /// It is the process that was last seen at its first path.
        const RESIDENT = 1 << 3;
        /// Another process has been seen there since.
        const DISPLACED = 1 << 5;
        /// Some of its immediates have been tallied.
        const TALLIED = 1 << 4;
        /// Some operation was posted with its handle to wait for a trigger.
        const DEFERRED = 1 << 6;
        /// A connection ended because the process had, as far as can be told.
        const GONE = 1 << 7;
    }
}

/// An endpoint's place among those of its address vector. From the 32nd on they share one.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Seat(u8);

/// Some of an address vector's endpoints. None of those that share a seat can clear its bit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct EndpointSet(u32);

impl EndpointSet {
    const SHARED: u32 = 1 << 31;

    #[inline]
    pub(crate) fn is_empty(self) -> bool {
        likely(self.0 == 0)
    }

    #[inline]
    pub(crate) fn contains(self, seat: Seat) -> bool {
        self.0 & 1 << seat.0 != 0
    }

    pub(crate) fn insert(&mut self, seat: Seat) {
        self.0 |= 1 << seat.0;
    }

    /// Adds the first seat that it lacks, or else the shared one.
    pub(crate) fn add_vacant(&mut self) -> Seat {
        let seat = Seat(self.0.trailing_ones().min(31) as u8);
        self.insert(seat);
        seat
    }

    /// Removes an endpoint if it can, and says whether it was there.
    pub(crate) fn take(&mut self, seat: Seat) -> bool {
        let was_there = self.contains(seat);
        self.0 &= !(1 << seat.0) | Self::SHARED;
        was_there
    }

    fn clear_shared(&mut self) {
        self.0 &= !Self::SHARED;
    }
}

impl Contact {
    pub(super) fn new(vector: u16, address: Address) -> Self {
        Self {
            process: ContactId::NONE,
            connection: ConnectionId::NONE,
            untold: EndpointSet::default(),
            vector,
            fault: None,
            flags: ContactFlags::empty(),
            unannounced: EndpointSet::default(),
            next_name: ContactId::NONE,
            number: u32::MAX,
            uses: 0,
            link: Link::default(),
            down_until: Instant::ZERO,
            address,
            host_id: [0; _],
        }
    }

    #[inline]
    pub(crate) fn has(&self, flags: ContactFlags) -> bool {
        self.flags.intersects(flags)
    }

    pub(crate) fn is_name(&self) -> bool {
        self.address.incarnation().is_none()
    }

    /// Records a failure, and says whether it is the first since the process last answered. One
    /// that has ended stays gone, however later dials fail.
    pub(crate) fn note_fault(&mut self, fault: PeerFault) -> bool {
        if Self::is_departure(fault) {
            self.flags.insert(ContactFlags::GONE);
        }
        self.fault.replace(fault).is_none()
    }

    /// Whether it is in use, and not known to have failed.
    pub(crate) fn is_present(&self) -> bool {
        self.uses > 0 && self.fault.is_none()
    }

    pub(crate) fn is_departure(fault: PeerFault) -> bool {
        matches!(fault, PeerFault::Dead | PeerFault::Closed | PeerFault::Restarted)
    }

    /// It has answered, whatever was thought of it.
    pub(crate) fn revive(&mut self) {
        self.fault = None;
        self.down_until = Instant::ZERO;
        self.flags.remove(ContactFlags::TOLD | ContactFlags::GONE);
    }

    pub(crate) fn host_id(&self) -> Option<u64> {
        self.host_id.first().copied().filter(|&id| id != 0)
    }

    /// Messages to it from an endpoint may be lost, and both ends are to be told.
    pub(crate) fn note_loss(&mut self, seat: Seat) {
        self.untold.insert(seat);
        self.unannounced.insert(seat);
    }

    /// The user has inserted it again, so the next post may dial it.
    pub(super) fn lift_refusal(&mut self) {
        if self.down_until != Self::FOR_EVER {
            self.down_until = Instant::ZERO;
        }
        self.untold.clear_shared();
    }

    /// The `down_until` of a process that no dial can reach again.
    pub(crate) const FOR_EVER: Instant = Instant::from_nanos(u64::MAX - 1);
}

impl Default for Contact {
    fn default() -> Self {
        Self::new(0, Address::new(Path::Node(0)))
    }
}

impl Linked for Contact {
    fn link(&mut self) -> &mut Link {
        &mut self.link
    }
}

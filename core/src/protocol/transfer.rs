//! Transfers: what a connection keeps of an operation that takes more than one step, or of a
//! peer's access that it serves.

use core::cell::Cell;
use core::mem;
use core::sync::atomic::{AtomicU32, Ordering};

use cambric_hal::{Access as Rights, Incarnation, PeerSlot};

use super::atomic::Form;
use super::pages::Spans;
use crate::features::{FAST_PATHS, HOSTED, LISTS, LOANS, RDMA};
use crate::handles::{ConnectionId, EndpointId, OpId, TransferId, indexed_by};
use crate::limits::Limits;
use crate::matching::Origin;
use crate::memory::{BounceBuffer, Cached, Cursor, DeviceKey};
use crate::operation::OperationKind;
use crate::stats::Usage;
use crate::storage::{HashIndex, Link, Linked, Pool, Slab, Supply, mix};
use crate::wire::{Iov, Iovs, Protocol, Receipt, Targets};

/// The most bytes that are copied into the record itself.
pub(super) const INLINE: usize = 32;
/// From these lengths on, a list of pages and a single range are [cold](Transfer::is_cold).
const COLD_PAGES: u64 = 32 << 10;
const COLD_RANGE: u64 = 8 << 20;
/// A message is likelier to be used at once.
const COLD_MESSAGE: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Write,
    Read,
    Atomic(Form),
}

impl Action {
    #[inline]
    pub(super) fn kind(self) -> OperationKind {
        match self {
            Self::Write => OperationKind::Write,
            Self::Read => OperationKind::Read,
            Self::Atomic(form) if form.fetches() => OperationKind::Fetch,
            Self::Atomic(_) => OperationKind::Atomic,
        }
    }

    /// What a region must allow for it.
    #[inline]
    pub(super) fn rights(self) -> Rights {
        match self {
            Self::Write => Rights::WRITE,
            Self::Read => Rights::READ,
            Self::Atomic(form) => form.rights(),
        }
    }
}

/// A write, read or atomic of ours, and where it is aimed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Access {
    pub(super) action: Action,
    pub(super) range: Iov,
    /// Where the range starts within its region.
    pub(super) offset: u64,
    /// How a device reaches the region.
    pub(super) device: Option<DeviceKey>,
    /// Whose region it is, if its descriptor says.
    pub(super) incarnation: Option<Incarnation>,
}

/// What a transfer is.
#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Role {
    /// `source` is how the receiver's device reads the bytes, if it may.
    Send {
        id: u32,
        protocol: Protocol,
        source: Option<DeviceKey>,
    },
    /// `source` is what the sender offers, for as long as that may be fetched.
    Receive {
        id: u32,
        protocol: Protocol,
        source: Option<DeviceKey>,
    },
    Access(Access),
    ServeRead,
    ServeWrite {
        data: Option<u64>,
    },
    /// It only keeps a buffer registered: a batch's, or one that is posted to the device.
    #[default]
    Registration,
}

/// What a transfer does next, or waits for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) enum Stage {
    /// The peer knows nothing of it.
    #[default]
    Queued,
    /// The pieces of a medium message are leaving.
    Pushing,
    AwaitingCts,
    /// The receiver is to read the bytes.
    Exposed,
    /// The receiver declined to, so the request is to go again.
    Reannouncing,
    /// Data packets go, as far as granted. The first in answer to a read is a response.
    Sending {
        granted: u64,
        responds: bool,
    },
    /// All has gone, and a receipt or an atomic's response is due.
    AwaitingAnswer,
    /// The device has written, and the peer is to show that it knew who the immediate came from.
    AwaitingEcho,
    /// The rest of a medium message comes by itself.
    Gathering,
    /// Data packets come, as far as granted.
    Receiving {
        granted: u64,
    },
    /// The sender offers the bytes, which are copied if that is cheap.
    Fetching,
    /// We declined to read, and the sender is to announce the message again.
    Declined,
    /// The device moves the bytes to or from these ranges of the peer's.
    Rdma(Iovs),
    /// The device says when a message without a header has landed.
    Landing,
    /// It waits only for the device to let go. If `is_undecided` its peer has closed, but it still
    /// succeeds should the device say that it did.
    Over {
        is_undecided: bool,
    },
}

/// Where a transfer's bytes are.
#[derive(Debug)]
pub(super) enum Bytes {
    /// In its operation's buffer.
    Buffer(Cursor),
    Inline {
        bytes: [u8; INLINE],
        len: u8,
    },
    /// In the staging pool.
    Staged {
        index: u32,
        len: u32,
    },
    /// In regions, which are looked up at each use and so can be revoked meanwhile.
    Ranges(Targets),
    /// In several places of a batch's buffer.
    Spans(Spans),
    /// In a region that the device reads into.
    Region {
        region: u32,
        offset: usize,
    },
}

impl Default for Bytes {
    fn default() -> Self {
        Self::Buffer(Cursor::default())
    }
}

/// A connection's lists of transfers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lane {
    /// Sends whose requests have not all gone, in order.
    Messages,
    /// Behind a fence.
    Fenced,
    /// Writes, reads and atomics whose request has not gone, in order.
    Accesses,
    /// With bytes to move, taking turns.
    Bulk,
    /// Waiting for the peer or the device.
    Waiting,
}

impl Lane {
    /// The oldest transfers come first.
    pub(super) const ALL: [Self; 5] =
        [Self::Waiting, Self::Bulk, Self::Messages, Self::Accesses, Self::Fenced];
}

/// What keeps a transfer's memory registered with the device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Pin {
    #[default]
    None,
    /// Registering failed, so the bytes are copied.
    Failed,
    Own {
        key: u64,
    },
    Cached {
        key: u64,
        cached: Cached,
    },
    /// Registered for the peer's device alone.
    Exposed(Cached),
    /// Likewise, but only for this transfer.
    ExposedOnce {
        key: u64,
    },
    /// The device moves a copy of the bytes.
    Bounced {
        key: u64,
        cached: Cached,
        buffer: BounceBuffer,
    },
    Region {
        key: u64,
    },
    /// It is not registered, but on offer to the peer.
    Offered {
        key: u64,
    },
}

impl Pin {
    /// Whether the device has to be told before the memory goes back.
    #[inline]
    pub(super) fn is_held(self) -> bool {
        RDMA && !matches!(self, Self::None | Self::Failed)
    }

    /// The device's key to the memory, if that is registered.
    #[inline]
    pub(super) fn key(self) -> Option<u64> {
        match self {
            Self::Own { key }
            | Self::Cached { key, .. }
            | Self::Bounced { key, .. }
            | Self::Region { key }
                if RDMA =>
            {
                Some(key)
            }
            _ => None,
        }
    }
}

/// The device's claim on a transfer's memory.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Loan {
    /// How many tokens the device holds.
    pub(super) holds: u32,
    pub(super) pin: Pin,
    /// The device carries an immediate, whose credit is ours again if it fails.
    pub(super) has_credit: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Transfer {
    pub(super) link: Link,
    pub(super) lane: Option<Lane>,
    /// Whether it is on its endpoint's list of those that need a word with the device.
    pub(super) is_releasing: bool,
    pub(super) endpoint: EndpointId,
    pub(super) origin: Origin,
    /// The user's operation, unless it serves a peer.
    pub(super) op: OpId,
    /// Its place in the order of its connection's posts.
    pub(super) serial: u64,
    /// If it serves a peer, how many regions had been added when it began.
    pub(super) regions_added: u64,
    /// What the peer's packets call it.
    id: Option<u32>,
    /// What our packets call the peer's half.
    pub(super) peer_id: Option<u32>,
    /// For a sender, the answer still awaited. For a receiver, the one owed.
    pub(super) receipt: Receipt,
    /// It takes one of the accesses that the peer allows.
    pub(super) is_in_window: bool,
    /// It is an inject, and has yet to leave.
    is_held: bool,
    /// It is a message that follows another, with none from the peer in between.
    pub(super) is_in_stream: bool,
    /// The CPU cannot touch its bytes.
    pub(super) is_opaque: bool,
    pub(super) len: u64,
    /// Bytes, from the start, that come without being asked for.
    pub(super) eager_len: u64,
    /// Bytes sent, or handed to the device to move.
    pub(super) sent: u64,
    pub(super) received: u64,
    /// Nothing has been stored past this offset. Packets may come in any order.
    reach: usize,
    pub(super) loan: Loan,
    pub(super) role: Role,
    pub(super) stage: Stage,
    pub(super) bytes: Bytes,
}

indexed_by!(Transfer, TransferId);

impl Linked for Transfer {
    #[inline]
    fn link(&mut self) -> &mut Link {
        &mut self.link
    }
}

impl Transfer {
    pub(super) fn id(&self) -> Option<u32> {
        self.id
    }

    /// How much of a receive's buffer, from the start, may hold bytes of its message.
    pub(super) fn reach(&self) -> usize {
        if HOSTED { self.reach } else { usize::MAX }
    }

    #[inline]
    fn is_named(&self, connection: ConnectionId, id: u32) -> bool {
        self.origin.connection == connection && self.id == Some(id)
    }

    /// Whether it was posted here, to go to the peer.
    #[inline]
    pub(super) fn is_outgoing(&self) -> bool {
        matches!(self.role, Role::Send { .. } | Role::Access(_))
    }

    #[inline]
    pub(super) fn is_served(&self) -> bool {
        matches!(self.role, Role::ServeRead | Role::ServeWrite { .. })
    }

    pub(super) fn is_started(&self) -> bool {
        !matches!(self.stage, Stage::Queued)
    }

    pub(super) fn action(&self) -> Option<Action> {
        if let Role::Access(access) = &self.role { Some(access.action) } else { None }
    }

    pub(super) fn takes_bytes(&self) -> bool {
        matches!(self.role, Role::Receive { .. } | Role::ServeWrite { .. })
            || self.action() == Some(Action::Read)
    }

    pub(super) fn slot(&self) -> PeerSlot {
        PeerSlot(self.origin.connection.0)
    }

    /// Whether its bytes stay put until it ends. A record may move, a bounce slot be reloaded, and
    /// a region be revoked.
    pub(super) fn can_lend(&self) -> bool {
        LOANS && matches!(self.bytes, Bytes::Buffer(_) | Bytes::Spans(_)) && !self.is_opaque
    }

    #[inline]
    pub(super) fn spans(&self) -> Option<&Spans> {
        match &self.bytes {
            Bytes::Spans(spans) if LISTS => Some(spans),
            _ => None,
        }
    }

    /// Whether its bytes had better be stored past the caches. A transfer to pages, or of more than a
    /// cache holds, finds no line of its target there.
    #[inline]
    pub(super) fn is_cold(&self) -> bool {
        let is_paged = || match &self.bytes {
            Bytes::Ranges(ranges) => ranges.as_slice().len() > 1,
            bytes => matches!(bytes, Bytes::Spans(_)),
        };
        let is_message = || matches!(self.role, Role::Send { .. } | Role::Receive { .. });
        LISTS
            && self.len >= COLD_PAGES
            && (self.len >= if is_message() { COLD_MESSAGE } else { COLD_RANGE } || is_paged())
    }

    /// Where among the peer's `ranges` the device is to go on.
    pub(super) fn next_range(&self, ranges: &Iovs) -> Option<Iov> {
        match self.spans() {
            Some(spans) => Some(spans.at(self.sent)?.within(ranges.at(0)?)),
            None => ranges.at(self.sent),
        }
    }

    /// Its copy of the caller's bytes, if it has one.
    #[inline]
    pub(super) fn copy<'a>(&'a self, staging: &'a Pool) -> &'a [u8] {
        match &self.bytes {
            Bytes::Inline { bytes, len } => &bytes[..usize::from(*len)],
            &Bytes::Staged { index, len } => {
                staging.get(index).map_or(&[], |it| &it[..len as usize])
            }
            _ => &[],
        }
    }

    /// Whether its bytes are a copy of the caller's.
    pub(super) fn is_copy(&self) -> bool {
        matches!(self.bytes, Bytes::Inline { .. } | Bytes::Staged { .. })
    }
}

pub(crate) struct Transfers {
    pub(super) records: Slab<Transfer>,
    by_id: HashIndex,
    /// The last to be given an id or found by it, which the next packet is likely to name.
    recent: Cell<TransferId>,
    seed: u64,
    /// Those that serve peers.
    pub(crate) served: Usage,
    /// How many that were posted here wait on connections.
    pub(super) posted: u32,
    pub(crate) held_injects: HeldInjects,
}

/// The injects that have yet to leave.
#[derive(Default)]
pub(crate) struct HeldInjects {
    count: u32,
    /// Counts the domains that have any, where the process's exit can see it.
    pub(crate) domains: Option<&'static AtomicU32>,
}

impl HeldInjects {
    #[inline]
    fn set(&mut self, count: u32) {
        match (mem::replace(&mut self.count, count), count, self.domains) {
            (0, 1.., Some(domains)) => _ = domains.fetch_add(1, Ordering::Relaxed),
            (1.., 0, Some(domains)) => _ = domains.fetch_sub(1, Ordering::Relaxed),
            _ => {}
        }
    }
}

impl Drop for HeldInjects {
    fn drop(&mut self) {
        if HOSTED {
            self.set(0);
        }
    }
}

impl Transfers {
    pub(super) const fn footprint(limits: &Limits) -> usize {
        let index = HashIndex::footprint(limits.transfers());
        Slab::<Transfer>::footprint(limits.transfers()).saturating_add(index)
    }

    pub(super) fn reserve(supply: &mut Supply, limits: &Limits, seed: u64) -> Self {
        Self {
            records: Slab::reserve(supply, limits.transfers()),
            by_id: HashIndex::reserve(supply, limits.transfers()),
            recent: Cell::default(),
            seed,
            served: Usage::new(0, 0, limits.responses),
            posted: 0,
            held_injects: HeldInjects::default(),
        }
    }

    /// Makes sure that the next [`add`](Self::add) succeeds. Only the memory source can refuse.
    #[inline]
    pub(super) fn make_room(&mut self) -> Option<()> {
        self.by_id.make_room(self.records.make_room()?)
    }

    /// Takes a record for `len` bytes of an operation's buffer.
    #[inline]
    pub(super) fn add(
        &mut self,
        endpoint: EndpointId,
        op: OpId,
        role: Role,
        len: u64,
    ) -> Option<(TransferId, &mut Transfer)> {
        self.make_room()?;
        let (handle, transfer) = self.records.acquire()?;
        *transfer = Transfer { endpoint, op, len, role, ..Transfer::default() };
        Some((TransferId(handle.index()), transfer))
    }

    #[inline]
    pub(super) fn note_stored_up_to(&mut self, transfer: TransferId, end: u64) {
        if HOSTED {
            let reach = &mut self[transfer].reach;
            *reach = usize::try_from(end).unwrap_or(usize::MAX).max(*reach);
        }
    }

    /// Counts a copy that has yet to leave, unless its caller still awaits a completion.
    pub(super) fn note_held(&mut self, transfer: TransferId) {
        if HOSTED && !matches!(self[transfer].action(), Some(Action::Atomic(_))) {
            self[transfer].is_held = true;
            self.held_injects.set(self.held_injects.count + 1);
        }
    }

    #[inline]
    pub(super) fn note_left(&mut self, transfer: TransferId) {
        if HOSTED && self.records.at_mut(transfer.0).is_some_and(|it| mem::take(&mut it.is_held)) {
            self.held_injects.set(self.held_injects.count - 1);
        }
    }

    #[inline]
    fn hash(&self, connection: ConnectionId, id: u32) -> u64 {
        mix(self.seed, u64::from(connection.0) << 32 | u64::from(id))
    }

    #[inline]
    pub(super) fn set_id(&mut self, transfer: TransferId, id: u32) {
        self.records[transfer].id = Some(id);
        self.recent.set(transfer);
        self.by_id.insert(self.hash(self.records[transfer].origin.connection, id), transfer.0);
    }

    #[inline]
    pub(super) fn clear_id(&mut self, transfer: TransferId) {
        if self.records[transfer].id.take().is_some() {
            self.by_id.remove(transfer.0);
        }
    }

    /// The transfer that a packet names. An id recurs only after 2³¹, so a late packet finds none.
    #[inline]
    pub(super) fn find(&self, connection: ConnectionId, id: u32) -> Option<TransferId> {
        match self.records.at(self.recent.get().0) {
            Some(recent) if FAST_PATHS && recent.is_named(connection, id) => {
                Some(self.recent.get())
            }
            _ => self.search(connection, id),
        }
    }

    #[inline(never)]
    fn search(&self, connection: ConnectionId, id: u32) -> Option<TransferId> {
        let mut candidates = self.by_id.candidates(self.hash(connection, id)).map(TransferId);
        candidates.find(|&it| self[it].is_named(connection, id)).inspect(|&it| self.recent.set(it))
    }
}

impl core::ops::Index<TransferId> for Transfers {
    type Output = Transfer;

    #[inline]
    fn index(&self, transfer: TransferId) -> &Transfer {
        &self.records[transfer]
    }
}

impl core::ops::IndexMut<TransferId> for Transfers {
    #[inline]
    fn index_mut(&mut self, transfer: TransferId) -> &mut Transfer {
        &mut self.records[transfer]
    }
}

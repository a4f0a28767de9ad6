//! The record that an operation lives in, from its post until its completion is taken.

use cambric_hal::{Access, Error, Incarnation, Instant};

use super::{OperationKind, Usage};
use crate::features::{BULK, COUNTERS, FAST_PATHS, RDMA};
use crate::handles::{Operation, Peer};
use crate::limits::Limits;
use crate::memory::{Buffer, DeviceKey};
use crate::storage::{Handle, Link, Linked, List, Records, Slab, Supply};
use crate::wire::{AtomicRequest, Iovs, Protocol, Receipt};

bitflags::bitflags! {
    /// An operation's options and state. They also say which of its fields are in use.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct OpFlags: u32 {
        const DATA = 1;
        const TAGGED = 1 << 1;
        const MORE = 1 << 2;
        const QUIET = 1 << 3;
        const FENCE = 1 << 4;
        const TRANSMIT = 1 << 5;
        const DELIVERY = 1 << 6;
        const COMMIT = 1 << 7;
        const DEADLINE = 1 << 8;
        const DEFERRED = 1 << 9;
        /// Not even an error brings a completion.
        const SILENT = 1 << 10;
        /// It has an entry in the index of posted receives.
        const INDEXED = 1 << 11;
        /// A posted receive whose mask found no room in that index.
        const UNINDEXABLE = 1 << 12;
        /// A receive that needs more than a copy and a completion.
        const INTRICATE = 1 << 13;
        /// Its bytes are a copy, in the staging pool.
        const STAGED = 1 << 14;
        /// It receives into part of a multi-receive buffer.
        const PIECE = 1 << 15;
        /// `exchange` is in use.
        const ATTACHED = 1 << 16;
        /// Packets can find it by `exchange.name`.
        const NAMED = 1 << 17;
        /// The peer knows of it.
        const STARTED = 1 << 18;
        /// It takes one of the accesses that the peer allows.
        const IN_WINDOW = 1 << 19;
        /// A counter update that sets rather than adds.
        const SETS = 1 << 20;
        /// Its bytes are a copy, in the record.
        const INLINE = 1 << 21;

        /// It is a paged write or a scatter, and keeps the buffer for its parts.
        const BATCH = 1 << 22;
        /// It writes a range of a batch's buffer.
        const PART = 1 << 23;
        /// The CPU cannot touch its bytes.
        const OPAQUE = 1 << 24;
        /// Its peer has closed, but it still succeeds if the device says that it did.
        const UNDECIDED = 1 << 25;
        /// Its request has gone as a brief packet.
        const BRIEF = 1 << 26;

        /// The options that mean something to a receive, other than its context.
        const OF_RECEIVES = Self::QUIET.bits() | Self::DEADLINE.bits() | Self::DEFERRED.bits();
        const LEVELS = Self::TRANSMIT.bits() | Self::DELIVERY.bits() | Self::COMMIT.bits();
    }
}

impl OpFlags {
    /// The flags that no operation has, because their feature is not built.
    const UNBUILT: Self = Self::empty()
        .unless(BULK, Self::PIECE.union(Self::BATCH).union(Self::PART))
        .unless(COUNTERS, Self::DEFERRED)
        .unless(FAST_PATHS, Self::INDEXED.union(Self::UNINDEXABLE).union(Self::BRIEF))
        .unless(RDMA, Self::OPAQUE.union(Self::UNDECIDED));

    const fn unless(self, is_built: bool, flags: Self) -> Self {
        if is_built { self } else { self.union(flags) }
    }

    /// Whether any of `flags` is set.
    #[inline(always)]
    pub(crate) fn has(self, flags: Self) -> bool {
        self.bits() & flags.bits() & !Self::UNBUILT.bits() != 0
    }

    #[inline]
    pub(crate) fn of_tag(tag: Option<u64>) -> Self {
        if tag.is_some() { Self::TAGGED } else { Self::empty() }
    }

    #[inline]
    pub(crate) fn of_buffer(buffer: &Buffer) -> Self {
        if buffer.is_opaque() { Self::OPAQUE } else { Self::empty() }
    }
}

/// The pool that an operation is charged to. They are separate so that none starves another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Quota {
    #[default]
    Sends,
    Receives,
    Pieces,
    Responses,
}

/// A session's lists of operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    /// Behind a fence.
    Fenced,
    /// Sends whose requests have not all gone, in order.
    Messages,
    /// Writes, reads and atomics whose request has not gone, in order.
    Accesses,
    /// With bytes to move, taking turns.
    Bulk,
    /// Waiting for the peer or the device.
    Waiting,
}

impl Lane {
    pub(crate) const ALL: [Self; 5] =
        [Self::Waiting, Self::Bulk, Self::Messages, Self::Accesses, Self::Fenced];
}

/// Which list an operation is on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Place {
    #[default]
    Nowhere,
    /// On its counter, until that reaches the threshold.
    Deferred,
    /// On the domain's list of those ready to start.
    Due,
    Posted,
    Lane(Lane),
    /// Over, and on its endpoint's list of those that need a word with the device.
    Releasing,
    /// Over, and on no list: a device or a piece still uses its buffer.
    Held,
    Finished,
}

/// What an operation in the bulk lane does next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Step {
    /// Send data packets.
    #[default]
    Data,
    /// Send the first packet in answer to a read.
    Respond,
    /// Repeat the request of a message that the peer declined to read.
    Resume,
    /// Have the device move the bytes.
    Transfer,
}

/// What keeps an operation's memory registered with the device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Pin {
    #[default]
    None,
    /// Registering failed, so the bytes are copied.
    Failed,
    Own {
        key: u64,
    },
    Cached {
        key: u64,
        entry: u32,
    },
    Region {
        key: u64,
        region: u32,
    },
}

impl Pin {
    /// The device's key to the memory, if that is registered.
    #[inline]
    pub(crate) fn key(self) -> Option<u64> {
        match self {
            Self::Own { key } | Self::Cached { key, .. } | Self::Region { key, .. } if RDMA => {
                Some(key)
            }
            _ => None,
        }
    }

    /// The region that is kept from being revoked.
    #[inline]
    pub(crate) fn region(self) -> Option<u32> {
        match self {
            Self::Region { region, .. } if RDMA => Some(region),
            _ => None,
        }
    }
}

/// The state of an operation that takes more than one step with a peer.
#[derive(Debug, Default)]
pub(crate) struct Exchange {
    pub(crate) session: u32,
    pub(crate) name: u32,
    /// The peer's name for its half, once that is known.
    pub(crate) peer_name: Option<u32>,
    pub(crate) message_id: u32,
    pub(crate) protocol: Protocol,
    pub(crate) step: Step,
    /// For a sender, the answer still awaited. For a receiver, the one owed.
    pub(crate) receipt: Receipt,
    /// How many tokens the device holds.
    pub(crate) holds: u32,
    pub(crate) pin: Pin,
    /// Bytes sent or handed to the device.
    pub(crate) sent: u64,
    pub(crate) received: u64,
    /// How far the receiving side has said that it is clear to send.
    pub(crate) granted: u64,
    /// Bytes, from the start, that come without being asked for.
    pub(crate) unasked: u64,
}

/// What a small message needs comes first, and fills two cache lines.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct Op {
    pub(crate) link: Link,
    pub(crate) place: Place,
    pub(crate) kind: OperationKind,
    pub(crate) quota: Quota,
    /// While indexed, the place of its mask among its queue's.
    pub(crate) mask: u8,
    pub(crate) flags: OpFlags,
    pub(crate) endpoint: u32,
    pub(crate) counter: u32,
    /// For a posted receive, the source asked for, if any.
    pub(crate) peer: Peer,
    pub(crate) context: u64,
    pub(crate) tag: u64,
    pub(crate) ignore: u64,
    /// The whole length of the message or access. In a multi-receive, the bytes given out.
    pub(crate) len: u64,
    pub(crate) buffer: Buffer,
    /// While deferred, the threshold. While indexed, its age among posted receives.
    pub(crate) order: u64,
    /// `None` whenever the record is free.
    pub(crate) error: Option<Error>,
    pub(crate) data: u64,
    pub(crate) deadline: Instant,
    deadline_link: Link,
    /// How many bytes were copied, and where to.
    pub(crate) copied: u32,
    pub(crate) staged: u32,
    pub(crate) inline: [u8; Self::INLINE],
    /// A piece's multi-receive or a part's batch, and where in that buffer it starts. In a served
    /// write whose region is pinned, `start` is within that.
    pub(crate) parent: Operation,
    pub(crate) start: usize,
    /// The bytes that a piece or part has, the least free space that a multi-receive keeps, or
    /// the immediates that a tally lacks.
    pub(crate) room: usize,
    /// Where an access is aimed, within the peer's region.
    pub(crate) offset: usize,
    pub(crate) exchange: Exchange,
    /// The ranges that it reads from the peer or that it serves here.
    pub(crate) remote: Iovs,
    /// How the device reaches the peer's range or, in a send, how the peer's reaches ours.
    pub(crate) device: Option<DeviceKey>,
    pub(crate) incarnation: Option<Incarnation>,
    pub(crate) rights: Access,
    pub(crate) atomic: AtomicRequest,
}

impl Default for Op {
    fn default() -> Self {
        Self {
            link: Link::default(),
            place: Place::Nowhere,
            kind: OperationKind::Send,
            quota: Quota::Sends,
            mask: 0,
            flags: OpFlags::empty(),
            endpoint: 0,
            peer: Peer(Handle::NONE),
            context: 0,
            tag: 0,
            ignore: 0,
            data: 0,
            len: 0,
            buffer: Buffer::empty(),
            error: None,
            order: 0,
            counter: 0,
            deadline: Instant::NEVER,
            deadline_link: Link::default(),
            copied: 0,
            staged: 0,
            inline: [0; Self::INLINE],
            parent: Operation(Handle::NONE),
            start: 0,
            offset: 0,
            room: 0,
            exchange: Exchange::default(),
            remote: Iovs::default(),
            device: None,
            incarnation: None,
            rights: Access::empty(),
            atomic: AtomicRequest::default(),
        }
    }
}

impl Op {
    pub(crate) const INLINE: usize = 32;

    #[inline(always)]
    pub(crate) fn has(&self, flags: OpFlags) -> bool {
        self.flags.has(flags)
    }

    #[inline]
    pub(crate) fn is_multi_receive(&self) -> bool {
        BULK && self.kind == OperationKind::MultiReceive
    }

    #[inline]
    pub(crate) fn tag(&self) -> Option<u64> {
        self.has(OpFlags::TAGGED).then_some(self.tag)
    }

    #[inline]
    pub(crate) fn data(&self) -> Option<u64> {
        self.has(OpFlags::DATA).then_some(self.data)
    }

    #[inline]
    pub(crate) fn set_data(&mut self, data: Option<u64>) {
        if let Some(data) = data {
            self.data = data;
            self.flags.insert(OpFlags::DATA);
        }
    }
}

impl Linked for Op {
    #[inline]
    fn link(&mut self) -> &mut Link {
        &mut self.link
    }
}

/// Tags the list of operations in deadline order.
pub(crate) struct ByDeadline;

impl Linked<ByDeadline> for Op {
    fn link(&mut self) -> &mut Link {
        &mut self.deadline_link
    }
}

/// The operation records, and how many each pool has left.
pub(crate) struct Ops {
    pub(crate) slab: Slab<Op>,
    free: [u32; 4],
    least_free: [u32; 4],
    limits: [u32; 4],
}

impl Ops {
    pub(crate) fn reserve(supply: &mut Supply, limits: &Limits) -> Self {
        let slab = Slab::reserve(supply, limits.operations());
        let limits = [limits.sends, limits.receives, limits.pieces, limits.responses];
        Self { slab, free: limits, least_free: limits, limits }
    }

    #[inline]
    pub(crate) fn has_room(&self, quota: Quota) -> bool {
        self.free[quota as usize] != 0
    }

    /// Takes a record. Only its flags say which of the other fields mean anything.
    #[inline(always)]
    pub(crate) fn acquire(
        &mut self,
        quota: Quota,
        kind: OperationKind,
        flags: OpFlags,
    ) -> Option<(Operation, &mut Op)> {
        let (free, least_free) =
            (&mut self.free[quota as usize], &mut self.least_free[quota as usize]);
        if *free == *least_free {
            *least_free = free.checked_sub(1)?;
        }
        *free -= 1;
        let (handle, op) = self.slab.acquire()?;
        (op.place, op.kind, op.quota, op.flags) = (Place::Nowhere, kind, quota, flags);
        Some((Operation(handle), op))
    }

    /// Takes a record that is to hand, unless that would set a high-water mark.
    #[inline(always)]
    pub(crate) fn reuse(&mut self, quota: Quota) -> Option<(Operation, Records<'_, Op>)> {
        let free = self.free[quota as usize];
        if free == self.least_free[quota as usize] {
            return None;
        }
        let mut records = self.slab.records();
        let handle = records.reuse()?;
        self.free[quota as usize] = free - 1;
        Some((Operation(handle), records))
    }

    #[inline]
    pub(crate) fn release(&mut self, index: u32) -> &mut Op {
        let op = self.slab.release(index);
        self.free[op.quota as usize] += 1;
        op
    }

    /// Frees the first record of a list, and returns the handle that it had.
    #[inline(always)]
    pub(crate) fn release_front(&mut self, list: &mut List) -> Option<(Operation, &mut Op)> {
        let (mut records, index) = (self.slab.records(), list.front_or_none());
        records.any(index)?;
        list.unlink_front(&mut records, index);
        let (handle, op) = records.release(index);
        self.free[op.quota as usize] += 1;
        Some((Operation(handle), op))
    }

    pub(crate) fn usage(&self, quota: Quota) -> Usage {
        let limit = self.limits[quota as usize];
        Usage::new(
            limit - self.free[quota as usize],
            limit - self.least_free[quota as usize],
            limit,
        )
    }
}

impl core::ops::Index<u32> for Ops {
    type Output = Op;

    #[inline]
    fn index(&self, index: u32) -> &Op {
        &self.slab[index]
    }
}

impl core::ops::IndexMut<u32> for Ops {
    #[inline]
    fn index_mut(&mut self, index: u32) -> &mut Op {
        &mut self.slab[index]
    }
}

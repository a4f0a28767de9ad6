//! Where an operation's bytes are, and how they get there.
//!
//! Opaque memory shows no bytes, so it takes the branch that is otherwise taken only at the end of
//! a buffer, and costs other memory nothing.

use cambric_hal::{Error, View, ViewMut};

use super::Engine;
use super::transmit::MAX_NOTE_PAYLOAD;
use crate::events::{Op, OpFlags, Ops, Quota};
use crate::features::RDMA;
use crate::memory::{Extent, PeerToPeer, Regions};
use crate::storage::Handle;

const NO_PEER_TO_PEER: Error =
    Error::Unsupported("peer-to-peer access to this memory, which the endpoint requires");

/// The operation whose buffer has the bytes from `offset` on, where they start, and their limit.
#[inline]
pub(super) fn span(record: &Op, op: u32, offset: u64) -> (u32, usize, usize) {
    let offset = usize::try_from(offset).unwrap_or(usize::MAX);
    if !record.has(OpFlags::PIECE | OpFlags::PART) {
        return (op, offset, usize::MAX);
    }
    let start = record.start.saturating_add(offset);
    (record.parent.0.index(), start, record.room.saturating_sub(offset))
}

/// Where an operation's bytes are from `offset` on. A list has no such place.
pub(super) fn extent<'a>(ops: &'a Ops, regions: &'a Regions, op: u32, offset: u64) -> Extent<'a> {
    let record = &ops[op];
    match (record.quota, record.exchange.pin.region()) {
        (Quota::Responses, Some(region)) => {
            regions.extent(region).skip(record.start).skip(offset as usize)
        }
        (Quota::Responses, _) => {
            record.remote.at(offset).map_or(Extent::EMPTY, |iov| regions.extent_of(iov))
        }
        _ => {
            let (owner, start, limit) = span(record, op, offset);
            ops[owner].buffer.extent().skip(start).take(limit)
        }
    }
}

#[inline]
fn buffer_room(ops: &mut Ops, op: u32, offset: u64) -> ViewMut<'_> {
    let (owner, start, limit) = span(&ops[op], op, offset);
    ops[owner].buffer.view_mut(start).take(limit)
}

/// Copies as much of `bytes` as an operation's own buffer takes, unless that is opaque.
pub(super) fn copy_into(ops: &mut Ops, op: u32, mut offset: u64, mut bytes: View<'_>) {
    while !bytes.is_empty() {
        match buffer_room(ops, op, offset).copy_from(bytes) {
            0 => return,
            copied => (offset, bytes) = (offset + copied as u64, bytes.skip(copied)),
        }
    }
}

impl Engine {
    /// An outgoing operation's bytes, from `offset` to the end of the part that holds it.
    #[inline]
    pub(super) fn source(&self, op: u32, offset: u64) -> View<'_> {
        let record = &self.ops[op];
        let copy = match record.flags {
            flags if flags.has(OpFlags::INLINE) => &record.inline,
            flags if flags.has(OpFlags::STAGED) => {
                self.staging.get(record.staged).unwrap_or_default()
            }
            flags if flags.has(OpFlags::OPAQUE) => {
                return self.bounce.loaded(self.op_handle(op), offset);
            }
            _ => {
                let (owner, start, limit) = span(record, op, offset);
                return self.ops[owner].buffer.view(start).take(limit);
            }
        };
        View::from(copy).take(record.copied as usize).skip(offset as usize)
    }

    #[inline]
    pub(super) fn op_handle(&self, op: u32) -> Handle {
        self.ops.slab.handle(op).unwrap_or(Handle::NONE)
    }

    /// Whether only the device may move an operation's bytes.
    #[inline]
    pub(super) fn needs_device(&self, op: u32) -> bool {
        let record = &self.ops[op];
        record.has(OpFlags::OPAQUE)
            && record.len > 0
            && self.endpoints[record.endpoint].options.peer_to_peer == PeerToPeer::Required
    }

    /// Whether an operation's bytes may go in packets. If not, it has been ended.
    #[inline]
    pub(super) fn may_use_packets(&mut self, op: u32) -> bool {
        let is_barred = self.needs_device(op);
        if is_barred {
            self.abandon(op, NO_PEER_TO_PEER);
        }
        !is_barred
    }

    /// Makes an operation's next bytes visible to [`source`](Self::source), or else ends it.
    #[inline]
    pub(super) fn load_source(&mut self, op: u32) -> bool {
        !self.ops[op].has(OpFlags::OPAQUE) || (self.may_use_packets(op) && self.load_opaque(op))
    }

    #[cold]
    fn load_opaque(&mut self, op: u32) -> bool {
        let offset = self.ops[op].exchange.sent;
        let from = extent(&self.ops, &self.regions, op, offset);
        let loaded = self.bounce.load(self.op_handle(op), offset, from);
        loaded.map_err(|error| self.abandon(op, error)).is_ok()
    }

    /// Where the bytes of an incoming message, read or write go, from `offset` to the end of the
    /// part that holds it. It is empty past the end of a receive's buffer.
    #[inline]
    fn room(&mut self, op: u32, offset: u64) -> Result<ViewMut<'_>, Error> {
        let record = &self.ops[op];
        Ok(match (record.quota, record.exchange.pin.region()) {
            (Quota::Responses, Some(region)) => {
                self.regions.view_mut(region).skip(record.start).skip(offset as usize)
            }
            (Quota::Responses, _) => {
                self.regions.writable(record.remote.at(offset).unwrap_or_default())?
            }
            _ => buffer_room(&mut self.ops, op, offset),
        })
    }

    /// Stores bytes that lie within an incoming message, read or write.
    #[inline]
    pub(super) fn deposit(&mut self, op: u32, mut offset: u64, mut bytes: View<'_>) {
        let count = bytes.len() as u64;
        while !bytes.is_empty() {
            let stored = match self.room(op, offset).map(|mut room| room.copy_from(bytes)) {
                Ok(0) if RDMA => {
                    self.bounce.copy(extent(&self.ops, &self.regions, op, offset), bytes)
                }
                stored => stored,
            };
            match stored {
                Ok(0) => break,
                Ok(copied) => (offset, bytes) = (offset + copied as u64, bytes.skip(copied)),
                Err(error) => return self.abandon(op, error),
            }
        }
        self.on_bytes_in(op, count);
    }

    /// Lets the device put bytes where they belong, or anywhere if nobody wants them.
    pub(super) fn place_data(
        &mut self,
        target: Option<(u32, u64)>,
        len: usize,
        fill: impl FnOnce(ViewMut<'_>) -> usize,
    ) -> usize {
        let Some((op, offset)) = target else { return through_stack(len, fill, |_| {}) };
        match self.room(op, offset).map(|room| room.take(len)) {
            Ok(room) if !room.is_empty() => {
                let filled = room.len().min(fill(room));
                if filled > 0 {
                    self.on_bytes_in(op, filled as u64);
                }
                filled
            }
            _ => through_stack(len, fill, |bytes| self.deposit(op, offset, bytes)),
        }
    }
}

#[inline(never)]
fn through_stack(
    len: usize,
    fill: impl FnOnce(ViewMut<'_>) -> usize,
    take: impl FnOnce(View<'_>),
) -> usize {
    let mut bytes = [0; MAX_NOTE_PAYLOAD];
    let room = ViewMut::from(&mut bytes[..]).take(len);
    let filled = room.len().min(fill(room));
    if filled > 0 {
        take(bytes[..filled].into());
    }
    filled
}

//! Where a transfer's bytes are, and how they get there.
//!
//! Opaque memory shows no bytes, so it takes the branch that is otherwise taken only at the end of
//! a buffer, and costs other memory nothing.

use cambric_hal::{Copier, Error, View, ViewMut};

use super::{Context, NO_MEMORY};
use crate::features::{LISTS, RDMA};
use crate::handles::{OpId, TransferId};
use crate::memory::{Bounce, Cursor, Extent, PeerToPeer, Regions};
use crate::operation::Operations;
use crate::protocol::pools::Pools;
use crate::protocol::transfer::{Bytes, INLINE, Role, Transfer};
use crate::wire::Targets;

/// The operation whose buffer has `op`'s bytes from `offset` on, where they start, and their limit.
#[inline]
fn span(ops: &Operations, op: OpId, offset: u64) -> (OpId, usize, usize) {
    let offset = usize::try_from(offset).unwrap_or(usize::MAX);
    let (owner, start, room) = ops[op].span(op);
    (owner, start.saturating_add(offset), room.saturating_sub(offset))
}

/// As [`span`], for a transfer, which may have several.
#[inline]
fn transfer_span(ops: &Operations, transfer: &Transfer, offset: u64) -> (OpId, usize, usize) {
    let (owner, start, limit) = span(ops, transfer.op, offset);
    match transfer.spans() {
        Some(spans) => spans.at(offset).map_or((owner, 0, 0), |it| (owner, it.start, it.len)),
        None => (owner, start, limit),
    }
}

fn buffer_extent(ops: &Operations, (owner, start, limit): (OpId, usize, usize)) -> Extent<'_> {
    ops[owner].buffer.extent().skip(start).take(limit)
}

/// Where a transfer's bytes are from `offset` on. A list or a copy has no such place.
fn extent<'a>(
    ops: &'a Operations,
    regions: &'a Regions,
    transfer: &Transfer,
    offset: u64,
) -> Extent<'a> {
    match &transfer.bytes {
        Bytes::Buffer(_) | Bytes::Spans(_) => {
            buffer_extent(ops, transfer_span(ops, transfer, offset))
        }
        Bytes::Ranges(ranges) => {
            ranges.at(offset).map_or(Extent::EMPTY, |it| regions.extent_of(it))
        }
        &Bytes::Region { region, offset: start } => {
            regions.extent(region).skip(start).skip(offset as usize)
        }
        Bytes::Inline { .. } | Bytes::Staged { .. } => Extent::EMPTY,
    }
}

impl Pools {
    pub(super) fn extent(&self, transfer: TransferId, offset: u64) -> Extent<'_> {
        extent(&self.ops, &self.regions, &self.transfers[transfer], offset)
    }

    /// A transfer's outgoing bytes, from `offset` to the end of the part that holds it.
    #[inline]
    pub(in crate::protocol) fn source(&self, transfer: TransferId, offset: u64) -> View<'_> {
        let record = &self.transfers[transfer];
        match &record.bytes {
            Bytes::Inline { .. } | Bytes::Staged { .. } => {
                View::from(record.copy(&self.staging)).skip(offset as usize)
            }
            _ if RDMA && record.is_opaque => {
                self.bounce.loaded(self.transfers.records.handle_of(transfer.0), offset)
            }
            Bytes::Buffer(cursor) => {
                let (owner, start, limit) = span(&self.ops, record.op, offset);
                self.ops[owner].buffer.view(start, cursor).take(limit)
            }
            Bytes::Spans(_) if !LISTS => View::EMPTY,
            Bytes::Spans(_) => {
                let (owner, start, limit) = transfer_span(&self.ops, record, offset);
                self.ops[owner].buffer.flat().skip(start).take(limit)
            }
            Bytes::Ranges(ranges) => ranges
                .at(offset)
                .and_then(|it| self.regions.readable(it).ok())
                .unwrap_or(View::EMPTY),
            Bytes::Region { .. } => View::EMPTY,
        }
    }

    /// The next parts of a transfer's outgoing bytes, up to `room` of them, and their length.
    pub(in crate::protocol) fn sources(
        &self,
        transfer: TransferId,
        room: usize,
    ) -> (heapless::Vec<View<'_>, { Targets::MAX }>, usize) {
        let (mut parts, mut len, sent) = (heapless::Vec::new(), 0, self.transfers[transfer].sent);
        while let part = self.source(transfer, sent + len as u64).take(room - len)
            && !part.is_empty()
            && parts.push(part).is_ok()
        {
            len += part.len();
        }
        (parts, len)
    }

    /// Where a transfer's incoming bytes go, from `offset` to the end of the part that holds it.
    /// It is empty past the end of a receive's buffer.
    #[inline]
    pub(in crate::protocol) fn room(
        &mut self,
        transfer: TransferId,
        offset: u64,
    ) -> Result<ViewMut<'_>, Error> {
        let record = &self.transfers[transfer];
        Ok(match &record.bytes {
            Bytes::Ranges(ranges) => {
                self.regions.check_unchanged(ranges.as_slice(), record.regions_added)?;
                self.regions.writable(ranges.at(offset).unwrap_or_default())?
            }
            &Bytes::Region { region, offset: start } => {
                self.regions.view_mut(region).skip(start).skip(offset as usize)
            }
            Bytes::Buffer(cursor) => {
                let (owner, start, limit) = span(&self.ops, record.op, offset);
                self.ops[owner].buffer.view_mut(start, cursor).take(limit)
            }
            Bytes::Spans(_) if LISTS => {
                let (owner, start, limit) = transfer_span(&self.ops, record, offset);
                self.ops[owner].buffer.flat_mut().skip(start).take(limit)
            }
            Bytes::Spans(_) | Bytes::Inline { .. } | Bytes::Staged { .. } => ViewMut::default(),
        })
    }

    /// Stores as much of `bytes` as a transfer has room for from `offset` on.
    #[inline]
    pub(in crate::protocol) fn deposit(
        &mut self,
        transfer: TransferId,
        mut offset: u64,
        mut bytes: View<'_>,
    ) -> Result<(), Error> {
        self.transfers.note_stored_up_to(transfer, offset.saturating_add(bytes.len() as u64));
        let mut copier = Copier::new(false, self.transfers[transfer].is_cold());
        while !bytes.is_empty() {
            let mut copied = copier.copy(self.room(transfer, offset)?, bytes, &[]);
            if RDMA && copied == 0 {
                let to = extent(&self.ops, &self.regions, &self.transfers[transfer], offset);
                copied = self.bounce.copy(to, bytes)?;
            }
            if copied == 0 {
                break;
            }
            offset += copied as u64;
            bytes = bytes.skip(copied);
        }
        Ok(())
    }

    /// How many bytes a transfer can take.
    pub(in crate::protocol) fn capacity(&self, transfer: TransferId) -> u64 {
        let record = &self.transfers[transfer];
        let op = record.op.some().filter(|_| !record.is_copy());
        op.map_or(record.len, |op| self.ops[op].span(op).2 as u64)
    }
}

/// Stores as much of `bytes` as an operation's buffer has room for from `offset` on.
pub(super) fn fill(
    ops: &mut Operations,
    bounce: &mut Bounce,
    op: OpId,
    offset: u64,
    bytes: View<'_>,
    cursor: &Cursor,
) -> Result<(), Error> {
    let (owner, start, limit) = span(ops, op, offset);
    if ops[owner].buffer.is_opaque() {
        return bounce.copy(buffer_extent(ops, (owner, start, limit)), bytes).map(drop);
    }
    ops[owner].buffer.scatter(start, bytes.take(limit), cursor);
    Ok(())
}

impl Context<'_> {
    /// Gives an operation its transfer, with a `copy` of the caller's bytes unless that is empty.
    #[inline]
    pub(in crate::protocol) fn new_transfer(
        &mut self,
        op: OpId,
        role: Role,
        copy: &[&[u8]],
    ) -> Result<TransferId, Error> {
        let pools = &mut *self.pools;
        let len: usize = copy.iter().map(|part| part.len()).sum();
        pools.transfers.make_room().ok_or(NO_MEMORY)?;
        let busy = |error| if let Error::Busy(_) = error { Error::Busy("injects") } else { error };
        let staged = (len > INLINE).then(|| pools.staging.acquire().map_err(busy)).transpose()?;
        let record = &pools.ops[op];
        let is_opaque = pools.ops[record.span(op).0].buffer.is_opaque();
        let (id, transfer) =
            pools.transfers.add(record.endpoint, op, role, record.len).ok_or(NO_MEMORY)?;
        transfer.is_opaque = is_opaque;
        if !copy.is_empty() {
            let mut inline = [0; INLINE];
            let room = staged.and_then(|index| pools.staging.get_mut(index)).unwrap_or(&mut inline);
            copy.iter().fold(0, |at, &part| at + View::from(part).copy_to(&mut room[at..]));
            transfer.bytes = match staged {
                Some(index) => Bytes::Staged { index, len: len as u32 },
                None => Bytes::Inline { bytes: inline, len: len as u8 },
            };
            pools.transfers.note_held(id);
        }
        pools.ops[op].transfer = id;
        pools.ops[op].posted_at = pools.now;
        Ok(id)
    }

    /// Whether only the device may move a transfer's bytes.
    #[inline]
    pub(in crate::protocol) fn needs_device(&self, transfer: TransferId) -> bool {
        let record = &self.pools.transfers[transfer];
        RDMA && record.is_opaque
            && record.len > 0
            && record.op != OpId::NONE
            && self.endpoint.options.peer_to_peer == PeerToPeer::Required
    }

    /// Refuses to put a transfer's bytes in packets if its endpoint forbids that.
    #[inline]
    pub(in crate::protocol) fn check_packets(&self, transfer: TransferId) -> Result<(), Error> {
        match self.needs_device(transfer) {
            true => Err(Error::Unsupported(
                "peer-to-peer access to this memory, which the endpoint requires",
            )),
            false => Ok(()),
        }
    }

    /// Makes a transfer's next bytes visible to [`Pools::source`].
    #[inline]
    pub(in crate::protocol) fn load_source(&mut self, transfer: TransferId) -> Result<(), Error> {
        if !(RDMA && self.pools.transfers[transfer].is_opaque) {
            return Ok(());
        }
        self.check_packets(transfer)?;
        let Pools { ops, regions, transfers, bounce, .. } = self.pools;
        let (record, handle) = (&transfers[transfer], transfers.records.handle_of(transfer.0));
        bounce.load(handle, record.sent, extent(ops, regions, record, record.sent))
    }
}

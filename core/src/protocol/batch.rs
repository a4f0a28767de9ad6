//! Paged writes and scatters: many writes from one buffer, with one doorbell and one completion.
//!
//! The batch keeps the buffer. Each of its parts is an ordinary write that borrows a range of it.

use core::iter;
use core::ops::Range;

use cambric_hal::{Access, Device, Error};

use super::{Engine, Target};
use crate::events::{Exchange, Op, OpFlags, OperationKind, Options, Place, Quota};
use crate::features::NEED_BULK;
use crate::handles::{Operation, Peer};
use crate::memory::{Buffer, Refused, RemoteRegion};
use crate::storage::Handle;

/// Which pages of a buffer go to which pages of a region.
///
/// ```
/// # use cambric_core::PageMap;
/// // Page 0 goes to page 7, and page 5 to page 2.
/// let pages = PageMap::new(64 << 10, &[0, 5], &[7, 2]);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct PageMap<'a> {
    size: usize,
    from: &'a [u32],
    to: &'a [u32],
}

impl<'a> PageMap<'a> {
    /// Page `from[i]` goes to page `to[i]`, each of `size` bytes.
    pub const fn new(size: usize, from: &'a [u32], to: &'a [u32]) -> Self {
        Self { size, from, to }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        match (self.size, self.from.len() == self.to.len()) {
            (0, _) => Err(Error::Invalid("a page has at least one byte")),
            (_, false) => Err(Error::Invalid("the two lists of pages differ in length")),
            _ => Ok(()),
        }
    }

    /// The writes that it comes to. With `merge`, pages that follow one another on both sides
    /// are one. A page that no address can reach is left at the end of its space, to be refused.
    pub(crate) fn parts(
        self,
        peer: Peer,
        (region, offset): (&'a RemoteRegion, u64),
        merge: bool,
    ) -> impl Iterator<Item = Scatter<'a>> + Clone {
        let mut pairs = self.from.iter().zip(self.to).peekable();
        iter::from_fn(move || {
            let (&from, &to) = pairs.next()?;
            let follows = |count: u32, (&next_from, &next_to): (&u32, &u32)| {
                from.checked_add(count) == Some(next_from) && to.checked_add(count) == Some(next_to)
            };
            let mut count = 1;
            while pairs.next_if(|&next| merge && follows(count, next)).is_some() {
                count += 1;
            }
            let start = self.size.saturating_mul(from as usize);
            let bytes = start..start.saturating_add(self.size.saturating_mul(count as usize));
            let offset = offset.saturating_add((self.size as u64).saturating_mul(to.into()));
            Some(Scatter::new(bytes, peer, (region, offset)))
        })
    }
}

/// One write of a [scatter](crate::Domain::scatter).
#[derive(Clone, Debug)]
pub struct Scatter<'a> {
    bytes: Range<usize>,
    peer: Peer,
    region: &'a RemoteRegion,
    offset: u64,
}

impl<'a> Scatter<'a> {
    /// These `bytes` of the buffer go to `offset` of a peer's region.
    pub const fn new(
        bytes: Range<usize>,
        peer: Peer,
        (region, offset): (&'a RemoteRegion, u64),
    ) -> Self {
        Self { bytes, peer, region, offset }
    }
}

impl Engine {
    pub(crate) fn post_batch<'a, D: Device>(
        &mut self,
        device: &mut D,
        endpoint: u32,
        parts: impl Iterator<Item = Scatter<'a>> + Clone,
        buffer: Buffer,
        options: &Options,
    ) -> Result<Operation, Refused> {
        let len = match self.check_batch(endpoint, parts.clone(), &buffer, options) {
            Ok(len) => len,
            Err(error) => return Err(Refused { error, buffer }),
        };
        let flags = OpFlags::BATCH | (options.flags & (OpFlags::QUIET | OpFlags::DATA));
        let (operation, record) =
            self.ops.acquire(Quota::Sends, OperationKind::Write, flags).expect("there was room");
        let mut peers = parts.clone().map(|part| part.peer);
        let peer = peers.next().filter(|&first| peers.all(|peer| peer == first));
        (record.endpoint, record.peer) = (endpoint, peer.unwrap_or(Peer(Handle::NONE)));
        (record.context, record.data, record.len) = (options.context, options.data, len);
        // One hold is this function's, so that the batch outlasts parts that end at once.
        (record.place, record.exchange) =
            (Place::Held, Exchange { holds: 1, ..Default::default() });
        let opaque = OpFlags::of_buffer(&buffer);
        record.buffer.fill(buffer);

        let mut each = options.more();
        each.flags.insert(OpFlags::SILENT | OpFlags::PART | opaque);
        for part in parts {
            self.post_part(device, operation, part, &each);
            if peer.is_some() {
                each.flags.remove(OpFlags::FENCE);
            }
        }
        if !options.flags.has(OpFlags::MORE) {
            device.flush();
        }
        self.let_go_of_batch(operation.0.index());
        Ok(operation)
    }

    /// Checks all of a batch before any of it starts, and returns its length.
    fn check_batch<'a>(
        &mut self,
        endpoint: u32,
        parts: impl Iterator<Item = Scatter<'a>>,
        buffer: &Buffer,
        options: &Options,
    ) -> Result<u64, Error> {
        NEED_BULK?;
        self.check_options(options)?;
        self.check_connected(endpoint)?;
        buffer.check(false)?;
        let (mut len, mut records) = (0u64, 1);
        for Scatter { bytes, peer, region, offset } in parts {
            if bytes.start > bytes.end || bytes.end > buffer.len() {
                return Err(Error::Invalid("a page or part lies outside its buffer"));
            }
            region.locate(offset, bytes.len() as u64, Access::WRITE)?;
            match options.flags.has(OpFlags::DEFERRED) {
                true => self.check_peer(endpoint, peer)?,
                false => self.session_to(endpoint, peer).map(drop)?,
            }
            (len, records) = (len.saturating_add(bytes.len() as u64), records + 1);
        }
        let sends = self.ops.usage(Quota::Sends);
        if records > u64::from(sends.limit) {
            return Err(Error::Limit("sends, of which a batch takes one and one for each part"));
        }
        if records > u64::from(sends.limit - sends.in_use) {
            return Err(Error::Busy("sends"));
        }
        Ok(len)
    }

    fn post_part<D: Device>(
        &mut self,
        device: &mut D,
        batch: Operation,
        Scatter { bytes, peer, region, offset }: Scatter<'_>,
        options: &Options,
    ) {
        let endpoint = self.ops[batch.0.index()].endpoint;
        let posted =
            self.new_outgoing((endpoint, peer), OperationKind::Write, bytes.len(), &[], options);
        if let Ok(posted) = &posted {
            let record = &mut self.ops[posted.operation.0.index()];
            (record.parent, record.start, record.room) = (batch, bytes.start, bytes.len());
        }
        self.ops[batch.0.index()].exchange.holds += 1;
        let target = Target { endpoint, peer, region, offset };
        if let Err(Refused { error, .. }) =
            self.launch_access(device, posted, target, Access::WRITE, Buffer::empty(), options)
        {
            self.on_part_finished(batch.0.index(), peer, Some(error));
        }
    }

    /// A batch reports its first error, and the peer that it concerned.
    pub(super) fn on_part_finished(&mut self, batch: u32, peer: Peer, error: Option<Error>) {
        let record = &mut self.ops[batch];
        if error.is_some() && record.error.is_none() {
            (record.error, record.peer) = (error, peer);
        }
        self.let_go_of_batch(batch);
    }

    fn let_go_of_batch(&mut self, batch: u32) {
        let exchange = &mut self.ops[batch].exchange;
        exchange.holds -= 1;
        match (exchange.holds, exchange.pin.key()) {
            (0, None) => self.report(batch),
            (0, _) => self.await_release(batch),
            _ => {}
        }
    }

    /// Cancels the parts that have not started, and says whether there were any.
    pub(super) fn cancel_batch(&mut self, batch: Operation) -> bool {
        let mut any = false;
        for op in 0..self.ops.slab.high_water() {
            let part = Operation(self.op_handle(op));
            let is_part = |record: &Op| record.has(OpFlags::PART) && record.parent == batch;
            any |= self.ops.slab.get(part.0).is_some_and(is_part) && self.cancel(part);
        }
        any
    }
}

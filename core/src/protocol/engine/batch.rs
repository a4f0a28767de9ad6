//! Paged writes, scatters and gathers: many accesses of one buffer, with one doorbell and one
//! completion.
//!
//! The batch keeps the buffer. Each of its children is an ordinary write or read that borrows one
//! part of it or, where the peer takes lists of ranges, several.

use core::iter::Peekable;

use cambric_hal::{Device, Error};

use super::Engine;
use super::accesses::{Target, check_read};
use super::posts::Post;
use crate::features::{LISTS, NEED_ACCESSES, NEED_BULK};
use crate::handles::{EndpointId, Operation, Peer};
use crate::memory::{Buffer, Refused};
use crate::operation::{Detail, OpFlags, OperationKind, Options, Place, Quota};
use crate::protocol::context::NO_MEMORY;
use crate::protocol::pages::{Scatter, Spans};
use crate::protocol::transfer::{Action, Bytes, Role};

/// The bytes of a list wait for a clear-to-send, so a batch of writes that is short in both parts
/// and bytes goes without lists.
const MIN_LISTED_PARTS: usize = 32;
const MIN_LISTED_BYTES: usize = 64 << 10;
/// Beyond this, a request's cost is lost in that of its bytes.
const MAX_LIST_BYTES: usize = 1 << 20;

fn action_of(kind: OperationKind) -> Action {
    if kind == OperationKind::Read { Action::Read } else { Action::Write }
}

impl Engine {
    /// Posts a batch whose `kind` is a write or a read.
    pub(crate) fn post_batch<'a>(
        &mut self,
        link: &mut impl Device,
        endpoint: EndpointId,
        kind: OperationKind,
        parts: impl Iterator<Item = Scatter<'a>> + Clone,
        buffer: Buffer,
        options: &Options,
    ) -> Result<Operation, Refused> {
        let mut peers = parts.clone().map(|part| part.peer);
        let peer = peers.next().filter(|&first| peers.all(|peer| peer == first));
        let posted = self
            .check_batch(endpoint, kind, peer, parts.clone(), &buffer, options)
            .and_then(|len| {
                let post = Post {
                    endpoint,
                    peer: peer.unwrap_or(Peer::NONE),
                    kind,
                    tag: None,
                    len,
                    options: *options,
                };
                Ok((self.acquire(&post)?, post))
            });
        let (batch, post) = match posted {
            Ok(posted) => posted,
            Err(error) => return Err(Refused { error, buffer }),
        };
        let is_long = post.len >= MIN_LISTED_BYTES || parts.clone().nth(MIN_LISTED_PARTS).is_some();
        let may_list = LISTS
            && buffer.is_flat()
            && options.immediate().is_none()
            && (is_long || kind == OperationKind::Read);
        post.fill(&mut self.pools.ops[batch.id()], buffer);
        let ops = &mut self.pools.ops;
        ops.check(batch.id(), options)
            .and_then(|()| ops.parts.begin(batch.id()).ok_or(NO_MEMORY))
            .map_err(|error| self.refuse(batch.id(), error))?;
        // One child is this function, so that the batch outlasts parts that end at once.
        let record = &mut self.pools.ops[batch.id()];
        record.set_detail(Detail::Batch { children: 1 });
        record.place = Place::Held;
        record.posted_at = self.pools.now;

        let mut each = options.more();
        each.flags.insert(OpFlags::SILENT);
        let mut parts = parts.peekable();
        while let Some(part) = parts.next() {
            let spans = may_list.then(|| self.list(endpoint, &part, &mut parts)).flatten();
            let failed = self.post_child(link, batch, &part, spans, each).err();
            let record = &mut self.pools.ops[batch.id()];
            if let Some(error) = failed.filter(|_| record.error.is_none()) {
                record.fail(error);
                record.peer = part.peer;
            }
            if peer.is_some() {
                each.flags.remove(OpFlags::FENCE);
            }
        }
        if !options.flags.has(OpFlags::MORE) {
            link.flush();
        }
        self.context(endpoint).let_go_of(batch.id());
        Ok(batch)
    }

    /// Checks all of a batch before any of it starts, and returns its length.
    fn check_batch<'a>(
        &mut self,
        endpoint: EndpointId,
        kind: OperationKind,
        only_peer: Option<Peer>,
        parts: impl Iterator<Item = Scatter<'a>>,
        buffer: &Buffer,
        options: &Options,
    ) -> Result<usize, Error> {
        NEED_BULK?;
        let action = action_of(kind);
        buffer.check(action == Action::Read)?;
        if action == Action::Read {
            NEED_ACCESSES.and(check_read(options))?;
        }
        let (mut len, mut records, mut checked) = (0usize, 1, None);
        for Scatter { bytes, peer, region, offset } in parts {
            if bytes.start > bytes.end || bytes.end > buffer.len() {
                return Err(Error::Invalid("a page or part lies outside its buffer"));
            }
            region.locate(offset, bytes.len() as u64, action.rights())?;
            if checked.replace(peer) != Some(peer) {
                self.way_to(endpoint, peer, options.flags.has(OpFlags::DEFERRED))?;
            }
            len = len.saturating_add(bytes.len());
            records += 1;
        }
        let (sends, spare) =
            (self.pools.ops.usage(Quota::Sends), self.pools.ops.usage(Quota::SpareSends));
        // It leaves as many spare records as it takes, in case its own peer stops too.
        let room = match only_peer.filter(|&it| self.is_crowded_out(endpoint, it, sends.limit)) {
            Some(_) => sends.limit - sends.in_use + (spare.limit - spare.in_use) / 2,
            None => sends.limit - sends.in_use,
        };
        if records > u64::from(sends.limit) {
            return Err(Error::Limit("sends, of which a batch takes one and one for each part"));
        } else if records > u64::from(room) {
            return Err(Error::Busy("sends"));
        }
        Ok(len)
    }

    /// Takes the parts that can go in one list with `first`, if any can.
    fn list<'a>(
        &self,
        endpoint: EndpointId,
        first: &Scatter<'a>,
        rest: &mut Peekable<impl Iterator<Item = Scatter<'a>>>,
    ) -> Option<Spans> {
        let id = self.connection_to(endpoint, first.peer)?;
        let (mut spans, mut len) = (Spans::default(), first.bytes.len());
        (len > 0
            && self.connections[id].takes_lists(first.region)
            && spans.push(first, first.region))
        .then_some(())?;
        while let Some(part) = rest.next_if(|part| {
            part.peer == first.peer
                && (1..=MAX_LIST_BYTES.saturating_sub(len)).contains(&part.bytes.len())
                && spans.push(part, first.region)
        }) {
            len += part.bytes.len();
        }
        (spans.as_slice().len() > 1).then_some(spans)
    }

    /// Posts one `part`, or else the `spans` that start with it.
    fn post_child(
        &mut self,
        link: &mut impl Device,
        parent: Operation,
        part: &Scatter<'_>,
        spans: Option<Spans>,
        options: Options,
    ) -> Result<(), Error> {
        let record = &self.pools.ops[parent.id()];
        // Its first part has found its fence broken.
        if record.error == Some(Error::Fenced) {
            return Ok(());
        }
        let (offset, start, room) = match &spans {
            Some(spans) => (0, 0, spans.as_slice().iter().map(|span| span.len).sum()),
            None => (part.offset, part.bytes.start, part.bytes.len()),
        };
        let (kind, endpoint) = (record.kind, record.endpoint);
        let target = Target { endpoint, peer: part.peer, region: part.region, offset };
        // Spans may overlap, and so be longer together than their region.
        let mut access = target.aim(action_of(kind), 0)?;
        access.range.len = room as u64;
        let post = target.post(kind, room, options);
        // The batch has been checked as a whole, so any record will do.
        let (ops, flags) = (&mut self.pools.ops, options.record_flags());
        let mut take = |quota| Some(ops.acquire(quota, post.kind, flags)?.0.id());
        let op =
            take(Quota::Sends).or_else(|| take(Quota::SpareSends)).ok_or(Error::Busy("sends"))?;
        if self.pools.ops.parts.add(parent.id(), op).is_none() {
            self.pools.ops.release(op);
            return Err(NO_MEMORY);
        }
        post.fill(&mut self.pools.ops[op], Buffer::empty());
        self.pools.ops[op].set_detail(Detail::Child { parent, start, room });
        if let Some(children) = self.pools.ops[parent.id()].children() {
            *children += 1;
        }
        match self.prepare(op, Role::Access(access), &[], &options) {
            Ok((transfer, way)) => {
                if let Some(spans) = spans {
                    self.pools.transfers[transfer].bytes = Bytes::Spans(spans);
                }
                self.start(link, transfer, way, &options);
            }
            Err(error) => self.context(endpoint).finish(op, Err(error)),
        }
        Ok(())
    }
}

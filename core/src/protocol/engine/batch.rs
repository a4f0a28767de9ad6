//! Paged writes and scatters: many writes from one buffer, with one doorbell and one completion.
//!
//! The batch keeps the buffer. Each of its parts is an ordinary write that borrows a range of it.

use cambric_hal::{Access, Device, Error};

use super::Engine;
use super::accesses::Target;
use super::posts::Post;
use crate::features::NEED_BULK;
use crate::handles::{EndpointId, Operation, Peer};
use crate::memory::{Buffer, Refused};
use crate::operation::{Detail, OpFlags, OperationKind, Options, Place, Quota};
use crate::protocol::context::NO_MEMORY;
use crate::protocol::pages::Scatter;
use crate::protocol::transfer::{Action, Role};

impl Engine {
    pub(crate) fn post_batch<'a>(
        &mut self,
        link: &mut impl Device,
        endpoint: EndpointId,
        parts: impl Iterator<Item = Scatter<'a>> + Clone,
        buffer: Buffer,
        options: &Options,
    ) -> Result<Operation, Refused> {
        let mut peers = parts.clone().map(|part| part.peer);
        let peer = peers.next().filter(|&first| peers.all(|peer| peer == first));
        let posted =
            self.check_batch(endpoint, peer, parts.clone(), &buffer, options).and_then(|len| {
                let post = Post {
                    endpoint,
                    peer: peer.unwrap_or(Peer::NONE),
                    kind: OperationKind::Write,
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
        for part in parts {
            let failed = self.post_part(link, batch, &part, each).err();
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
        only_peer: Option<Peer>,
        parts: impl Iterator<Item = Scatter<'a>>,
        buffer: &Buffer,
        options: &Options,
    ) -> Result<usize, Error> {
        NEED_BULK?;
        buffer.check(false)?;
        let (mut len, mut records, mut checked) = (0usize, 1, None);
        for Scatter { bytes, peer, region, offset } in parts {
            if bytes.start > bytes.end || bytes.end > buffer.len() {
                return Err(Error::Invalid("a page or part lies outside its buffer"));
            }
            region.locate(offset, bytes.len() as u64, Access::WRITE)?;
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

    fn post_part(
        &mut self,
        link: &mut impl Device,
        parent: Operation,
        part: &Scatter<'_>,
        options: Options,
    ) -> Result<(), Error> {
        let record = &self.pools.ops[parent.id()];
        // Its first part has found its fence broken.
        if record.error == Some(Error::Fenced) {
            return Ok(());
        }
        let (start, room) = (part.bytes.start, part.bytes.len());
        let target = Target {
            endpoint: record.endpoint,
            peer: part.peer,
            region: part.region,
            offset: part.offset,
        };
        let (access, post) = (
            target.aim(Action::Write, room, Access::WRITE)?,
            target.post(OperationKind::Write, room, options),
        );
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
        if let Err(error) = self.queue(link, op, Role::Access(access), &[], &options) {
            self.context(target.endpoint).finish(op, Err(error));
        }
        Ok(())
    }
}

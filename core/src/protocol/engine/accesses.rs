//! Posts writes, reads and atomics. One starts at once if it can, and otherwise joins the backlog.

use cambric_hal::{AccessFault, Device, Error, View};

use super::Engine;
use super::posts::Post;
use crate::features::NEED_ACCESSES;
use crate::handles::{EndpointId, OpId, Operation, Peer};
use crate::memory::{Buffer, Refused, RemoteRegion};
use crate::operation::{OpFlags, OperationKind, Options};
use crate::protocol::atomic::Atomic;
use crate::protocol::connection::Local;
use crate::protocol::transfer::{Access, Action, INLINE, Role};

/// The place in a peer's memory that an access is aimed at.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub(crate) endpoint: EndpointId,
    pub(crate) peer: Peer,
    pub(crate) region: &'a RemoteRegion,
    pub(crate) offset: u64,
}

impl Target<'_> {
    /// Checks an access against its descriptor.
    #[inline]
    pub(super) fn aim(
        &self,
        action: Action,
        len: usize,
        rights: cambric_hal::Access,
    ) -> Result<Access, AccessFault> {
        let (range, offset) = (self.region.locate(self.offset, len as u64, rights)?, self.offset);
        Ok(Access {
            action,
            range,
            offset,
            rights,
            device: self.region.device,
            incarnation: self.region.incarnation,
        })
    }

    #[inline]
    pub(super) fn post(&self, kind: OperationKind, len: usize, options: Options) -> Post {
        Post { endpoint: self.endpoint, peer: self.peer, kind, tag: None, len, options }
    }
}

#[inline]
pub(super) fn check_read(options: &Options) -> Result<(), Error> {
    match options.immediate() {
        Some(_) => Err(Error::Invalid("a read carries no immediate data")),
        None => Ok(()),
    }
}

/// How far an access got at its post.
enum Start {
    /// It was done by loads and stores.
    Done(Result<Option<u64>, Error>),
    /// Its request has left, with this many bytes.
    Requested(u64),
    Held,
}

impl Engine {
    /// Posts a write. An injected one has its bytes in `copy`.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(crate) fn post_write(
        &mut self,
        link: &mut impl Device,
        target: Target<'_>,
        buffer: Buffer,
        copy: Option<&[u8]>,
        options: Options,
    ) -> Result<Operation, Refused> {
        let len = copy.map_or(buffer.len(), <[u8]>::len);
        let access = target.aim(Action::Write, len, cambric_hal::Access::WRITE);
        self.post_access(
            link,
            target.post(OperationKind::Write, len, options),
            access,
            buffer,
            copy.as_slice(),
        )
    }

    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(crate) fn post_read(
        &mut self,
        link: &mut impl Device,
        target: Target<'_>,
        buffer: Buffer,
        options: Options,
    ) -> Result<Operation, Refused> {
        if let Err(error) = check_read(&options) {
            return Err(Refused { error, buffer });
        }
        let access = target.aim(Action::Read, buffer.len(), cambric_hal::Access::READ);
        self.post_access(
            link,
            target.post(OperationKind::Read, buffer.len(), options),
            access,
            buffer,
            &[],
        )
    }

    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(crate) fn post_atomic(
        &mut self,
        link: &mut impl Device,
        target: Target<'_>,
        atomic: Atomic<'_>,
        results: Buffer,
        options: Options,
    ) -> Result<Operation, Refused> {
        if let Err(error) = atomic.check(&results, &options) {
            return Err(Refused { error, buffer: results });
        }
        let (request, [operands, compares]) = (atomic.request(), atomic.inputs());
        let kind = if request.fetches { OperationKind::Fetch } else { OperationKind::Atomic };
        let access = target.aim(Action::Atomic(request), operands.len(), atomic.rights());
        // Only what is in one piece can leave at once.
        let mut joined = [0; INLINE];
        let inputs = match joined.get_mut(..operands.len() + compares.len()) {
            _ if compares.is_empty() => &[operands][..],
            Some(joined) => {
                View::from(operands).copy_to(joined);
                View::from(compares).copy_to(&mut joined[operands.len()..]);
                &[&*joined][..]
            }
            None => &[operands, compares][..],
        };
        self.post_access(link, target.post(kind, operands.len(), options), access, results, inputs)
    }

    #[cfg_attr(feature = "fast-paths", inline(always))]
    fn post_access(
        &mut self,
        link: &mut impl Device,
        post: Post,
        access: Result<Access, AccessFault>,
        mut buffer: Buffer,
        copy: &[&[u8]],
    ) -> Result<Operation, Refused> {
        let is_usable = NEED_ACCESSES.and_then(|()| buffer.check(post.kind == OperationKind::Read));
        let operation = match is_usable.and_then(|()| self.acquire(&post)) {
            Ok(operation) => operation,
            Err(error) => return Err(Refused { error, buffer }),
        };
        let op = operation.id();
        let start = match &access {
            Ok(access) => self.try_access(link, &post, access, &mut buffer, copy),
            Err(_) => None,
        };
        if let Some(Start::Done(Ok(fetched))) = start {
            self.context(post.endpoint).succeed(op, post.kind, |record| {
                post.fill(record, buffer);
                record.set_data(fetched);
            });
            return Ok(operation);
        }
        post.fill(&mut self.pools.ops[op], buffer);
        match (access, start.unwrap_or(Start::Held)) {
            (_, Start::Done(Ok(_))) => {}
            (Ok(access), Start::Requested(sent)) => {
                self.await_answer(link, op, access, sent, post.options)
            }
            (Ok(access), Start::Held) => self
                .queue(link, op, Role::Access(access), copy, &{ post.options })
                .map_err(|error| self.refuse(op, error))?,
            (_, Start::Done(Err(error))) => self.fail_access(op, error, post.options)?,
            (Err(fault), _) => self.fail_access(op, fault.into(), post.options)?,
        }
        Ok(operation)
    }

    #[cfg_attr(feature = "fast-paths", inline(always))]
    fn try_access(
        &mut self,
        link: &mut impl Device,
        post: &Post,
        access: &Access,
        buffer: &mut Buffer,
        copy: &[&[u8]],
    ) -> Option<Start> {
        let (connection, cx) = self.open_way(post.endpoint, post.peer, &post.options)?;
        let copy = match *copy {
            [] => None,
            [bytes] if bytes.len() <= cx.pools.limits.inject_bytes as usize => Some(bytes),
            _ => return None,
        };
        if !(buffer.is_flat() && connection.can_start(access) && cx.admits(connection.contact)) {
            return None;
        }
        let (stats, data) = (&mut cx.endpoint.stats, post.options.immediate());
        if data.is_none()
            && let Some(outcome) =
                connection.try_mapped(stats, link, access, Local { copy, buffer, start: 0 })
        {
            return Some(Start::Done(outcome));
        }
        // A copy is gone once the post returns, so all of it has to leave with the request.
        let source = copy.map_or(buffer.flat(), View::from);
        let is_request = connection.can_request(data, copy.map(View::from))
            && !connection.suits_device(access, data)
            && !post.options.flags.has(OpFlags::DEADLINE);
        cx.pools.transfers.make_room().filter(|()| is_request)?;
        connection.send_request(stats, link, access, data, source).ok().map(Start::Requested)
    }

    /// Makes the transfer of an access whose request has just left.
    #[inline(never)]
    fn await_answer(
        &mut self,
        link: &mut impl Device,
        op: OpId,
        access: Access,
        sent: u64,
        options: Options,
    ) {
        if !options.flags.has(OpFlags::MORE) {
            link.flush();
        }
        let (endpoint, peer) = (self.pools.ops[op].endpoint, self.pools.ops[op].peer);
        let transfer = self.new_transfer(op, Role::Access(access), &[]).expect("there was room");
        let (connection, mut cx) =
            self.open_way(endpoint, peer, &options).expect("the request went by it");
        connection.adopt_request(&mut cx, transfer, sent);
    }

    /// Fails an access that its region rules out, without a packet.
    #[cold]
    fn fail_access(&mut self, op: OpId, error: Error, options: Options) -> Result<(), Refused> {
        let (endpoint, peer) = (self.pools.ops[op].endpoint, self.pools.ops[op].peer);
        let way = self
            .pools
            .ops
            .check(op, &options)
            .and_then(|()| self.way_to(endpoint, peer, options.flags.has(OpFlags::DEFERRED)));
        if let Some(id) = way.map_err(|error| self.refuse(op, error))? {
            self.connections[id].note_failure(&self.pools, op, u64::MAX);
        }
        self.context(endpoint).finish(op, Err(error));
        Ok(())
    }
}

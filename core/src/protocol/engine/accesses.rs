//! Posts writes, reads and atomics. One starts at once if it can, and otherwise joins the backlog.

use cambric_hal::{AccessFault, Device, Error};

use super::Engine;
use super::posts::Post;
use crate::features::NEED_ACCESSES;
use crate::handles::{EndpointId, OpId, Operation, Peer};
use crate::hint::{likely, rarely};
use crate::memory::{Buffer, Refused, RemoteRegion};
use crate::operation::{OpFlags, OperationKind, Options};
use crate::protocol::atomic::Atomic;
use crate::protocol::connection::Local;
use crate::protocol::transfer::{Access, Action, Role};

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
    pub(super) fn aim(&self, action: Action, len: usize) -> Result<Access, AccessFault> {
        let rights = action.rights();
        let (range, offset) = (self.region.locate(self.offset, len as u64, rights)?, self.offset);
        Ok(Access {
            action,
            range,
            offset,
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

/// What an access asks of the place that it is aimed at.
#[derive(Clone, Copy)]
pub(crate) struct Intent<'a> {
    action: Action,
    /// What an injected write writes, or an atomic's operands and then its compare values.
    copy: Option<[&'a [u8]; 2]>,
}

impl<'a> Intent<'a> {
    /// An injected one has its bytes in `copy`.
    #[inline]
    pub(crate) fn write(copy: Option<&'a [u8]>) -> Self {
        Self { action: Action::Write, copy: copy.map(|bytes| [bytes, &[]]) }
    }

    #[inline]
    pub(crate) fn read(options: &Options) -> Result<Self, Error> {
        check_read(options)?;
        Ok(Self { action: Action::Read, copy: None })
    }

    #[inline]
    pub(crate) fn atomic(
        atomic: Atomic<'a>,
        results: &Buffer,
        options: &Options,
    ) -> Result<Self, Error> {
        atomic.check(results, options)?;
        Ok(Self { action: Action::Atomic(atomic.form), copy: Some(atomic.inputs()) })
    }
}

impl Engine {
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(crate) fn post_access(
        &mut self,
        link: &mut impl Device,
        target: Target<'_>,
        intent: Intent<'_>,
        buffer: Buffer,
        options: Options,
    ) -> Result<Operation, Refused> {
        let len = intent.copy.map_or(buffer.len(), |[first, _]| first.len());
        let post = target.post(intent.action.kind(), len, options);
        let is_usable = NEED_ACCESSES.and_then(|()| buffer.check(post.kind == OperationKind::Read));
        let operation = match is_usable.and_then(|()| self.acquire(&post)) {
            Ok(operation) => operation,
            Err(error) => return rarely(Err(Refused { error, buffer })),
        };
        let (op, is_flat) = (operation.id(), buffer.is_flat());
        post.fill(&mut self.pools.ops[op], buffer);
        let access = match target.aim(intent.action, len) {
            Ok(access) => access,
            Err(fault) => return self.fail_access(op, fault.into(), options).map(|()| operation),
        };
        let (copy, data) = (intent.copy, options.immediate());
        let copied = copy.map_or(0, |[first, second]| first.len() + second.len());
        if let Some((connection, mut cx)) = self.open_way(post.endpoint, post.peer, &options)
            && likely(is_flat & (copied <= cx.pools.limits.inject_bytes as usize))
            && connection.can_start(&access)
            && likely(cx.admits(connection.contact))
        {
            let local = Local { copy, buffer: &mut cx.pools.ops[op].buffer, start: 0 };
            if data.is_none()
                && let Some(outcome) =
                    connection.try_mapped(&mut cx.endpoint.stats, link, &access, local)
            {
                match outcome {
                    Ok(fetched) => cx.complete(op, post.kind, |record| record.set_data(fetched)),
                    Err(error) => rarely(self.fail_access(op, error, options))?,
                }
                return Ok(operation);
            } else if !options.flags.has(OpFlags::DEADLINE)
                && connection.try_request(cx, link, op, access, copy)
            {
                return Ok(operation);
            }
        }
        // Copies, so that the other ways can keep the originals in registers.
        let parts = copy.unwrap_or_default();
        let copy = if copy.is_some() { &parts[..] } else { &[] };
        let queued = self.queue(link, op, Role::Access(access), copy, &{ options });
        queued.map(|()| operation).map_err(|error| self.refuse(op, error))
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
        way.map_err(|error| self.refuse(op, error))?;
        self.context(endpoint).finish(op, Err(error));
        Ok(())
    }
}

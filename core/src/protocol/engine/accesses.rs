//! Posts writes, reads and atomics. One starts at once if it can, and otherwise joins the backlog.

use cambric_hal::{Access as Rights, AccessFault, Device, Error, View};

use super::Engine;
use super::posts::Post;
use crate::features::NEED_ACCESSES;
use crate::handles::{EndpointId, OpId, Operation, Peer};
use crate::hint::likely;
use crate::memory::{Buffer, Refused, RemoteRegion};
use crate::operation::{OpFlags, OperationKind, Options};
use crate::protocol::atomic::Atomic;
use crate::protocol::connection::{Connection, Local};
use crate::protocol::context::Context;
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
        rights: Rights,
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

/// What an access asks of the place that it is aimed at.
#[derive(Clone, Copy)]
pub(crate) struct Intent<'a> {
    kind: OperationKind,
    action: Action,
    rights: Rights,
    /// What an injected write writes, or an atomic's operands and then its compare values.
    copy: Option<[&'a [u8]; 2]>,
}

impl<'a> Intent<'a> {
    /// An injected one has its bytes in `copy`.
    #[inline]
    pub(crate) fn write(copy: Option<&'a [u8]>) -> Self {
        let copy = copy.map(|bytes| [bytes, &[]]);
        Self { kind: OperationKind::Write, action: Action::Write, rights: Rights::WRITE, copy }
    }

    #[inline]
    pub(crate) fn read(options: &Options) -> Result<Self, Error> {
        check_read(options)?;
        Ok(Self {
            kind: OperationKind::Read,
            action: Action::Read,
            rights: Rights::READ,
            copy: None,
        })
    }

    #[inline]
    pub(crate) fn atomic(
        atomic: Atomic<'a>,
        results: &Buffer,
        options: &Options,
    ) -> Result<Self, Error> {
        atomic.check(results, options)?;
        let form = atomic.form;
        let kind = if form.fetches() { OperationKind::Fetch } else { OperationKind::Atomic };
        let (action, rights) = (Action::Atomic(form), form.rights());
        Ok(Self { kind, action, rights, copy: Some(atomic.inputs()) })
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
        let post = target.post(intent.kind, len, options);
        let is_usable = NEED_ACCESSES.and_then(|()| buffer.check(post.kind == OperationKind::Read));
        let operation = match is_usable.and_then(|()| self.acquire(&post)) {
            Ok(operation) => operation,
            Err(error) => return Err(Refused { error, buffer }),
        };
        let (op, is_flat) = (operation.id(), buffer.is_flat());
        post.fill(&mut self.pools.ops[op], buffer);
        if let Ok(access) = target.aim(intent.action, post.len, intent.rights)
            && access.device.is_some()
            && options.immediate().is_none()
            && let Some((connection, mut cx)) = self.clear_way(&post, &access, intent.copy, is_flat)
            && let local =
                (Local { copy: intent.copy, buffer: &mut cx.pools.ops[op].buffer, start: 0 })
            && let Some(outcome) =
                connection.try_mapped(&mut cx.endpoint.stats, link, &access, local)
        {
            match outcome {
                Ok(fetched) => cx.succeed(op, post.kind, |record| record.set_data(fetched)),
                Err(error) => self.fail_access(op, error, options)?,
            }
            return Ok(operation);
        }
        self.request(link, op, &post, target, intent).map(|()| operation)
    }

    /// The connection that an access can use at once, if there is one.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    fn clear_way(
        &mut self,
        post: &Post,
        access: &Access,
        copy: Option<[&[u8]; 2]>,
        is_flat: bool,
    ) -> Option<(&mut Connection, Context<'_>)> {
        let (connection, cx) = self.open_way(post.endpoint, post.peer, &post.options)?;
        let copied = copy.map_or(0, |[first, second]| first.len() + second.len());
        let is_clear = is_flat
            && copied <= cx.pools.limits.inject_bytes as usize
            && connection.can_start(access)
            && cx.admits(connection.contact);
        likely(is_clear).then_some((connection, cx))
    }

    /// Sends an access's request at once if it can, and otherwise puts it in the backlog.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    fn request(
        &mut self,
        link: &mut impl Device,
        op: OpId,
        post: &Post,
        target: Target<'_>,
        Intent { action, rights, copy, .. }: Intent<'_>,
    ) -> Result<(), Refused> {
        let (options, data) = (&post.options, post.options.immediate());
        let access = match target.aim(action, post.len, rights) {
            Ok(access) => access,
            Err(fault) => return self.fail_access(op, fault.into(), *options),
        };
        // A copy is gone once the post returns, so all of it has to leave with the request.
        let mut joined = [0; INLINE];
        let whole = copy.map(|parts| join(parts, &mut joined));
        let is_flat = self.pools.ops[op].buffer.is_flat();
        if let Some((connection, cx)) = self.clear_way(post, &access, copy, is_flat)
            && whole.is_none_or(|it| it.is_some_and(|it| connection.fits(it)))
            && connection.can_request(data)
            && !connection.suits_device(&access, data)
            && !options.flags.has(OpFlags::DEADLINE)
            && cx.pools.transfers.make_room().is_some()
            && let source = whole.flatten().unwrap_or(cx.pools.ops[op].buffer.flat())
            && let Ok(sent) =
                connection.send_request(&mut cx.endpoint.stats, link, &access, data, source)
        {
            if !options.flags.has(OpFlags::MORE) {
                link.flush();
            }
            connection.adopt_request(cx, op, &access, sent);
            return Ok(());
        }
        // Copies, so that the other ways can keep the originals in registers.
        let parts = copy.unwrap_or_default();
        let copy = if copy.is_some() { &parts[..] } else { &[] };
        self.queue(link, op, Role::Access(access), copy, &{ *options })
            .map_err(|error| self.refuse(op, error))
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

/// Both parts in one piece, if they are so already or fit `room`.
#[inline]
fn join<'a>([first, second]: [&'a [u8]; 2], room: &'a mut [u8]) -> Option<View<'a>> {
    if second.is_empty() {
        return Some(first.into());
    }
    let room = room.get_mut(..first.len() + second.len())?;
    let (front, back) = room.split_at_mut(first.len());
    front.copy_from_slice(first);
    back.copy_from_slice(second);
    Some((&*room).into())
}

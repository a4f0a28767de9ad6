//! Posts sends and injects. A message leaves at once if it can, and otherwise joins the backlog.

use cambric_hal::{Device, Error, View};

use super::Engine;
use super::posts::Post;
use crate::features::FAST_PATHS;
use crate::handles::{EndpointId, OpId, Operation, Peer};
use crate::hint::likely;
use crate::memory::{Buffer, Refused};
use crate::operation::{Counted, OpFlags, OperationKind, Options};
use crate::protocol::context::Context;
use crate::protocol::options::EndpointKind;
use crate::protocol::transfer::Role;
use crate::wire::{Label, Protocol};

/// What becomes of an inject that cannot leave at once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patience {
    Hold,
    Refuse,
}

impl Engine {
    #[cfg_attr(feature = "fast-paths", inline(always))]
    fn try_send(
        &mut self,
        link: &mut impl Device,
        post: &Post,
        payload: View<'_>,
    ) -> Option<Context<'_>> {
        let (connection, cx) = self.open_way(post.endpoint, post.peer, &post.options)?;
        let (label, flags) = (Label::new(post.tag, post.options.immediate()), post.options.flags);
        connection.can_send_now(payload.len(), flags).then_some(())?;
        cx.pools.agenda.want_tick();
        let sent = connection.send_eager(
            &mut cx.endpoint.stats,
            link,
            label,
            payload,
            flags.has(OpFlags::MORE),
        );
        likely(sent.is_ok()).then_some(cx)
    }

    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub(crate) fn post_send(
        &mut self,
        link: &mut impl Device,
        endpoint: EndpointId,
        peer: Peer,
        tag: Option<u64>,
        buffer: Buffer,
        options: Options,
    ) -> Result<Operation, Refused> {
        let post =
            Post { endpoint, peer, kind: OperationKind::Send, tag, len: buffer.len(), options };
        let operation = match self.acquire(&post) {
            Ok(operation) => operation,
            Err(error) => return Err(Refused { error, buffer }),
        };
        if FAST_PATHS
            && buffer.is_flat()
            && let Some(mut cx) = self.try_send(link, &post, buffer.flat())
        {
            cx.complete(operation.id(), OperationKind::Send, |record| post.fill(record, buffer));
        } else {
            post.fill(&mut self.pools.ops[operation.id()], buffer);
            self.queue_send(link, operation.id(), &[], &{ options })?;
        }
        Ok(operation)
    }

    #[cfg_attr(feature = "fast-paths", inline(always))]
    #[expect(clippy::too_many_arguments, reason = "they are the public call's")]
    pub(crate) fn inject(
        &mut self,
        link: &mut impl Device,
        endpoint: EndpointId,
        peer: Peer,
        tag: Option<u64>,
        bytes: &[u8],
        options: Options,
        patience: Patience,
    ) -> Result<(), Error> {
        let post =
            Post { endpoint, peer, kind: OperationKind::Send, tag, len: bytes.len(), options };
        if bytes.len() <= self.pools.limits.inject_bytes as usize
            && let Some(mut cx) = self.try_send(link, &post, bytes.into())
        {
            cx.count(Counted::SENDS, true);
            return Ok(());
        }
        self.queue_inject(link, Post { options: options.quiet(), ..post }, bytes, patience)
    }

    #[cold]
    #[inline(never)]
    fn queue_inject(
        &mut self,
        link: &mut impl Device,
        post: Post,
        bytes: &[u8],
        patience: Patience,
    ) -> Result<(), Error> {
        let could_leave = bytes.len() <= self.pools.limits.inject_bytes as usize
            && !post.options.flags.has(OpFlags::LEVELS | OpFlags::HELD_BACK);
        if patience == Patience::Refuse
            && could_leave
            && let Some(id) = self.way_to(post.endpoint, post.peer, false)?
            && let (connection, mut cx) = self.connection(id)
            && connection.would_hold(&mut cx, bytes.len())
        {
            return Err(Error::Busy("room to send at once"));
        }
        let op = self.acquire(&post)?.id();
        post.fill(&mut self.pools.ops[op], Buffer::empty());
        Ok(self.queue_send(link, op, &[bytes], &post.options)?)
    }

    #[inline(never)]
    fn queue_send(
        &mut self,
        link: &mut impl Device,
        op: OpId,
        copy: &[&[u8]],
        options: &Options,
    ) -> Result<(), Refused> {
        let (record, eager_bytes) = (&self.pools.ops[op], self.pools.limits.eager_bytes);
        let checked = match self.endpoints[record.endpoint].kind {
            EndpointKind::Datagram if record.len > eager_bytes.into() => {
                Err(Error::Limit("a datagram is at most the eager limit"))
            }
            _ => record.buffer.check(false),
        };
        let role = Role::Send { id: 0, protocol: Protocol::Eager, source: None };
        checked
            .and_then(|()| self.queue(link, op, role, copy, options))
            .map_err(|error| self.refuse(op, error))
    }
}

//! Sending and receiving.

use cambric_hal::{Device, Error, View, WithRdma};

use super::{Domain, or_refuse};
use crate::features::NEED_BULK;
use crate::handles::{Claim, Endpoint, Operation, Peer};
use crate::hint::likely;
use crate::matching::{Class, Match};
use crate::memory::{Buffer, Refused};
use crate::operation::{Completion, Detail, OperationKind, Options};
use crate::protocol::{Patience, Peeked, Wanted};

impl<D: Device> Domain<D> {
    /// Sends a buffer, with a tag or with `None`. Messages from one endpoint to one peer are
    /// matched in the order posted.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub fn send(
        &mut self,
        endpoint: Endpoint,
        to: Peer,
        tag: impl Into<Option<u64>>,
        buffer: impl Into<Buffer>,
        options: Options,
    ) -> Result<Operation, Refused> {
        let buffer = buffer.into();
        let (engine, device, endpoint) = or_refuse!(self.posting(endpoint), buffer);
        engine.post_send(device, endpoint, to, tag.into(), buffer, options)
    }

    /// Sends a copy of `bytes`, up to the limit on inject bytes. Only failure brings a completion.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub fn inject(
        &mut self,
        endpoint: Endpoint,
        to: Peer,
        tag: impl Into<Option<u64>>,
        bytes: &[u8],
        options: Options,
    ) -> Result<(), Error> {
        let (engine, device, endpoint) = self.posting(endpoint)?;
        engine.inject(device, endpoint, to, tag.into(), bytes, options, Patience::Hold)
    }

    /// As [`inject`](Self::inject), for a caller who may not poll afterwards. It is
    /// [`Busy`](Error::Busy) where the message would be held here until a later poll: for the
    /// handshake, for credit, for a fence, or for room in the device.
    ///
    /// A receiver whose memory is full of unexpected messages may be waiting for this very one. So
    /// that is no refusal: the envelope leaves, and the bytes follow in a poll once it is matched.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub fn inject_now(
        &mut self,
        endpoint: Endpoint,
        to: Peer,
        tag: impl Into<Option<u64>>,
        bytes: &[u8],
        options: Options,
    ) -> Result<(), Error> {
        let (engine, device, endpoint) = self.posting(endpoint)?;
        engine.inject(device, endpoint, to, tag.into(), bytes, options, Patience::Refuse)
    }

    /// Receives the oldest message that `wanted` accepts. A longer message is
    /// [`Truncated`](Error::Truncated).
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub fn receive(
        &mut self,
        endpoint: Endpoint,
        wanted: Match,
        buffer: impl Into<Buffer>,
        options: Options,
    ) -> Result<Operation, Refused> {
        let wanted = Wanted { kind: OperationKind::Receive, messages: wanted, options };
        match self.engine.try_post_receive(endpoint, &wanted, buffer.into()) {
            Ok(operation) => Ok(operation),
            // Copies, so that the usual path can keep the originals in registers.
            Err(mut buffer) => self.post_receive(endpoint, &{ wanted }, buffer.take()),
        }
    }

    #[inline(never)]
    fn post_receive(
        &mut self,
        endpoint: Endpoint,
        wanted: &Wanted,
        buffer: Buffer,
    ) -> Result<Operation, Refused> {
        let id = or_refuse!(self.engine.posting(endpoint), buffer);
        if likely(self.engine.endpoints[id].landing().is_none()) {
            return self.engine.post_receive(id, wanted, buffer);
        }
        let (engine, device, _) = or_refuse!(self.parts_at(id), buffer);
        engine.post_to_device(device, id, wanted, buffer)
    }

    /// Receives many messages into one buffer, end to end. Each completes with its
    /// [`offset`](Completion::offset); read it with [`piece`](Self::piece). The buffer comes back
    /// once, even if `quiet`, as [`OperationKind::MultiReceive`], when fewer than `min_free` bytes
    /// are left or the next message does not fit. While the domain is out of
    /// [`pieces`](crate::Limits::pieces), messages go to later receives that accept them, or wait.
    pub fn receive_many(
        &mut self,
        endpoint: Endpoint,
        wanted: Match,
        buffer: impl Into<Buffer>,
        min_free: usize,
        options: Options,
    ) -> Result<Operation, Refused> {
        let buffer = buffer.into();
        or_refuse!(NEED_BULK, buffer);
        let index = or_refuse!(self.engine.posting(endpoint), buffer);
        if !buffer.is_flat() {
            return Err(Refused {
                error: Error::Invalid("a multi-receive buffer is not a list or opaque"),
                buffer,
            });
        }
        self.engine.post_watcher(
            index,
            wanted,
            Detail::MultiReceive { children: 0, min_free },
            buffer,
            options,
        )
    }

    /// The bytes of a message in a multi-receive buffer, until that buffer's completion is taken.
    pub fn piece(&self, message: &Completion) -> Option<View<'_>> {
        let record = self.engine.pools.ops.records.get(message.operation.0);
        let buffer = &record.filter(|op| op.kind == OperationKind::MultiReceive)?.buffer;
        Some(buffer.flat().skip(message.offset?).take(message.len))
    }

    /// Whether any message awaits a receive. It costs far less than a [`peek`](Self::peek).
    #[inline]
    pub fn has_unexpected(&self, endpoint: Endpoint) -> Result<bool, Error> {
        let state = self.engine.endpoints.get(endpoint.0).ok_or(Error::Stale("endpoint"))?;
        Ok([Class::Untagged, Class::Tagged].iter().any(|&it| state.matcher.has_unexpected(it)))
    }

    /// Looks at the oldest unexpected message that `wanted` accepts.
    pub fn peek(&mut self, endpoint: Endpoint, wanted: Match) -> Result<Option<Peeked>, Error> {
        let index = self.engine.posting(endpoint)?;
        Ok(self.engine.peek(index, &wanted, false)?.map(|(_, message)| message))
    }

    /// Completes, as [`OperationKind::Peek`], once a message that `wanted` accepts has
    /// come. The message stays for a [`claim`](Self::claim) or a receive, which may beat the caller
    /// to it. It counts against the limit on receives, and fails as a receive would.
    pub fn await_message(
        &mut self,
        endpoint: Endpoint,
        wanted: Match,
        options: Options,
    ) -> Result<Operation, Error> {
        Ok(self.await_message_into(endpoint, wanted, Buffer::empty(), options)?)
    }

    /// As [`await_message`](Self::await_message), except that a message that comes later, while none
    /// is unexpected, may go straight into `buffer` if it fits, so that no message is cut. That
    /// completes as an [`OperationKind::Receive`]. If the message does not come in one packet, an
    /// [`OperationKind::Arriving`] goes first, with its sender, tag and length. A vector is
    /// lengthened to fit, within its capacity or up to [`eager_bytes`](crate::Limits::eager_bytes).
    /// A message whose sender awaits its [delivery](crate::Level::Delivery) is left for a receive.
    #[inline]
    pub fn await_message_into(
        &mut self,
        endpoint: Endpoint,
        wanted: Match,
        buffer: impl Into<Buffer>,
        options: Options,
    ) -> Result<Operation, Refused> {
        let wanted = Wanted { kind: OperationKind::Peek, messages: wanted, options };
        let posted = self.engine.try_post_receive(endpoint, &wanted, buffer.into());
        posted.or_else(|mut buffer| self.post_receive(endpoint, &{ wanted }, buffer.take()))
    }

    /// As [`peek`](Self::peek), and sets the message aside so that no other receive gets it.
    pub fn claim(
        &mut self,
        endpoint: Endpoint,
        wanted: Match,
    ) -> Result<Option<(Claim, Peeked)>, Error> {
        let index = self.engine.posting(endpoint)?;
        self.engine.peek(index, &wanted, true)
    }

    /// Looks at a claimed message as it is now. It is `None` once the message cannot be received,
    /// as when its sender has cancelled it. [`discard`](Self::discard) then frees the claim.
    pub fn peek_claimed(&self, claim: Claim) -> Option<Peeked> {
        Peeked::of(self.engine.claimed(claim)?, &self.engine.pools.book)
    }

    /// Receives a claimed message.
    pub fn receive_claimed(
        &mut self,
        claim: Claim,
        buffer: impl Into<Buffer>,
        options: Options,
    ) -> Result<Operation, Refused> {
        self.engine.receive_claimed(claim, buffer.into(), options, false)
    }

    /// Takes back the buffer of a receive whose message is still arriving, by swapping it with
    /// `buffer`, which gets a copy of what has come. That must be as long as the message, or as the
    /// old buffer if that is shorter. It is `false` for lists, and while a device has the bytes.
    pub fn replace_buffer(&mut self, receive: Operation, buffer: &mut Buffer) -> bool {
        self.engine.replace_buffer(receive, buffer)
    }

    /// Throws a claimed message away. Its sender completes as if it had been received. It takes
    /// a receive for a moment, and so may be [`Busy`](Error::Busy).
    pub fn discard(&mut self, claim: Claim) -> Result<(), Error> {
        Ok(self.engine.receive_claimed(claim, Buffer::empty(), Options::new(), true).map(drop)?)
    }

    /// Asks for an operation to end as [`Cancelled`](Error::Cancelled), and says whether it will.
    ///
    /// It is too late once a receive has matched or is with the device, or once the peer has a
    /// send's bytes or an access's request: those finish as usual. A paged write or a scatter
    /// ends without the parts that have yet to start. Either way there is exactly one completion.
    ///
    /// A NIC tells nobody when a peer reads from it. So a long message that the peer's NIC had just
    /// read arrives, whole, though its send ends as cancelled.
    pub fn cancel(&mut self, operation: Operation) -> bool {
        // A peer may have copied a message that it has yet to say a word of.
        if let Some((endpoint, slot, key)) = self.engine.offer_of(operation)
            && let Ok((_, device, _)) = self.parts_at(endpoint)
            && device.rdma().is_some_and(|rdma| !rdma.withdraw_bytes(slot, key))
        {
            return false;
        }
        self.engine.stop(operation, Error::Cancelled, false)
    }

    /// As [`cancel`](Self::cancel), and it also ends a send, write, read or atomic that is under
    /// way, as a deadline would. That may still take effect.
    pub fn abort(&mut self, operation: Operation) -> bool {
        self.engine.stop(operation, Error::Cancelled, true)
    }
}

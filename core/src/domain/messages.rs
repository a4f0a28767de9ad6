//! Sending and receiving.

use core::hint::cold_path;

use cambric_hal::{Device, Error, View};

use super::{Domain, or_refuse};
use crate::events::{Completion, OperationKind, Options};
use crate::features::{FAST_PATHS, NEED_BULK};
use crate::handles::{Claim, Endpoint, Operation, Peer};
use crate::matching::Match;
use crate::memory::{Buffer, Refused};
use crate::protocol::{Patience, Peeked, Reach};

impl<D: Device> Domain<D> {
    /// Sends a buffer, with a tag or with `None`. Messages from one endpoint to one peer are
    /// matched in the order posted.
    #[inline(always)]
    pub fn send(
        &mut self,
        endpoint: Endpoint,
        to: Peer,
        tag: impl Into<Option<u64>>,
        buffer: impl Into<Buffer>,
        options: Options,
    ) -> Result<Operation, Refused> {
        let (buffer, tag) = (buffer.into(), tag.into());
        if FAST_PATHS
            && self.engine.can_complete_send(&buffer, &options)
            && (self.send_tiny((endpoint, to), tag, buffer.view(0), &options)
                || self.send_packet((endpoint, to), tag, buffer.view(0), &{ options }))
        {
            return Ok(self.engine.complete_send((endpoint.0.index(), to), tag, buffer, &options));
        }
        let (engine, device, index) = or_refuse!(self.posting(endpoint), buffer);
        engine.post_send(device, (index, to), tag, buffer, options)
    }

    /// Sends a copy of `bytes`, up to the limit on inject bytes. Only failure brings a completion.
    #[inline(always)]
    pub fn inject(
        &mut self,
        endpoint: Endpoint,
        to: Peer,
        tag: impl Into<Option<u64>>,
        bytes: &[u8],
        options: Options,
    ) -> Result<(), Error> {
        self.send_copy((endpoint, to), tag.into(), bytes, options, Patience::Hold)
    }

    /// As [`inject`](Self::inject), for a caller who may not poll afterwards. It is
    /// [`Busy`](Error::Busy) where the message would be held here until a later poll: for the
    /// handshake, for credit, or for room in the device.
    #[inline(always)]
    pub fn inject_now(
        &mut self,
        endpoint: Endpoint,
        to: Peer,
        tag: impl Into<Option<u64>>,
        bytes: &[u8],
        options: Options,
    ) -> Result<(), Error> {
        self.send_copy((endpoint, to), tag.into(), bytes, options, Patience::Refuse)
    }

    #[inline(always)]
    fn send_copy(
        &mut self,
        (endpoint, to): (Endpoint, Peer),
        tag: Option<u64>,
        bytes: &[u8],
        options: Options,
        patience: Patience,
    ) -> Result<(), Error> {
        if self.send_tiny((endpoint, to), tag, bytes.into(), &options) {
            return Ok(());
        }
        cold_path();
        if FAST_PATHS
            && bytes.len() <= self.engine.limits.inject_bytes as usize
            && self.send_packet((endpoint, to), tag, bytes.into(), &{ options })
        {
            return Ok(());
        }
        let (engine, device, index) = self.posting(endpoint)?;
        engine.inject(device, (index, to), tag, bytes, options, patience)
    }

    #[inline(always)]
    fn send_tiny(
        &mut self,
        to: (Endpoint, Peer),
        tag: Option<u64>,
        payload: View<'_>,
        options: &Options,
    ) -> bool {
        self.send_at_once(to, tag, payload, options, Reach::Tiny).is_some()
    }

    #[inline(never)]
    fn send_packet(
        &mut self,
        to: (Endpoint, Peer),
        tag: Option<u64>,
        payload: View<'_>,
        options: &Options,
    ) -> bool {
        self.send_at_once(to, tag, payload, options, Reach::Packet).is_some()
    }

    #[inline(always)]
    fn send_at_once(
        &mut self,
        (endpoint, to): (Endpoint, Peer),
        tag: Option<u64>,
        payload: View<'_>,
        options: &Options,
        reach: Reach,
    ) -> Option<()> {
        let index = endpoint.0.index();
        let port = self
            .ports
            .get_mut(index as usize)
            .filter(|port| FAST_PATHS && port.shortcut_key == endpoint)?;
        self.engine.send_at_once(
            port.device.as_mut()?,
            (index, to),
            tag,
            payload,
            options,
            reach,
        )?;
        port.sent = (port.sent.0 + 1, port.sent.1 + payload.len() as u64);
        Some(())
    }

    /// Receives the oldest message that `wanted` accepts. A longer message is
    /// [`Truncated`](Error::Truncated).
    #[inline(always)]
    pub fn receive(
        &mut self,
        endpoint: Endpoint,
        wanted: Match,
        buffer: impl Into<Buffer>,
        options: Options,
    ) -> Result<Operation, Refused> {
        let buffer =
            match self.engine.post_plain_receive(endpoint, &wanted, buffer.into(), &options) {
                Ok(operation) => return Ok(operation),
                Err(buffer) => buffer,
            };
        cold_path();
        self.post_any_receive(endpoint, wanted, buffer, options)
    }

    #[inline(never)]
    fn post_any_receive(
        &mut self,
        endpoint: Endpoint,
        wanted: Match,
        buffer: Buffer,
        options: Options,
    ) -> Result<Operation, Refused> {
        let (engine, device, index) = or_refuse!(self.posting(endpoint), buffer);
        match engine.endpoints[index].landing() {
            Some(_) => engine.post_to_device(device, index, wanted, buffer, options),
            None => {
                engine.post_receive(index, wanted, (OperationKind::Receive, 0), buffer, options)
            }
        }
    }

    /// Receives many messages into one buffer, end to end. Each completes with its
    /// [`offset`](Completion::offset); read it with [`piece`](Self::piece). The buffer comes back
    /// once, as [`OperationKind::MultiReceive`], when fewer than `min_free` bytes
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
        let index = or_refuse!(NEED_BULK.and(self.engine.posting_endpoint(endpoint)), buffer);
        if !buffer.is_flat() {
            return Err(Refused {
                error: Error::Invalid("a multi-receive buffer is not a list or opaque"),
                buffer,
            });
        }
        self.engine.post_receive(
            index,
            wanted,
            (OperationKind::MultiReceive, min_free),
            buffer,
            options,
        )
    }

    /// The bytes of a message in a multi-receive buffer, until that buffer's completion is taken.
    pub fn piece(&self, message: &Completion) -> Option<View<'_>> {
        Some(self.engine.multi_receive_bytes(message.operation, message.offset?)?.take(message.len))
    }

    /// Looks at the oldest unexpected message that `wanted` accepts.
    pub fn peek(&mut self, endpoint: Endpoint, wanted: Match) -> Result<Option<Peeked>, Error> {
        let index = self.engine.posting_endpoint(endpoint)?;
        Ok(self.engine.peek(index, &wanted).map(|(_, message)| message))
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
        let index = self.engine.posting_endpoint(endpoint)?;
        let (shape, buffer) = ((OperationKind::Peek, 0), Buffer::empty());
        Ok(self.engine.post_receive(index, wanted, shape, buffer, options)?)
    }

    /// As [`peek`](Self::peek), and sets the message aside so that no other receive gets it.
    pub fn claim(
        &mut self,
        endpoint: Endpoint,
        wanted: Match,
    ) -> Result<Option<(Claim, Peeked)>, Error> {
        let index = self.engine.posting_endpoint(endpoint)?;
        Ok(self.engine.claim(index, &wanted))
    }

    /// Receives a claimed message.
    pub fn receive_claimed(
        &mut self,
        claim: Claim,
        buffer: impl Into<Buffer>,
        options: Options,
    ) -> Result<Operation, Refused> {
        self.engine.receive_claimed(claim, buffer.into(), &options, false)
    }

    /// Throws a claimed message away. Its sender completes as if it had been received.
    pub fn discard(&mut self, claim: Claim) -> Result<(), Error> {
        Ok(self.engine.receive_claimed(claim, Buffer::empty(), &Options::new(), true).map(drop)?)
    }

    /// Asks for an operation to end as [`Cancelled`](Error::Cancelled), and says whether it will.
    ///
    /// It is too late once a receive has matched or is with the device, or once the peer has a
    /// send's bytes or an access's request: those finish as usual. Either way there is exactly one
    /// completion.
    pub fn cancel(&mut self, operation: Operation) -> bool {
        self.engine.cancel(operation)
    }
}

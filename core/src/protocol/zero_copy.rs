//! Zero-copy receive: the device has the posted buffers, and messages come without a header.
//!
//! So there is no tag, order, credit or unexpected message. An endpoint has it if its device has a
//! [queue](cambric_hal::ZeroCopy::queue), and then takes messages in no other way.

use core::iter;

use cambric_hal::{Device, Error, Full, Landed, LandingQueue, PeerSlot, Token};

use super::Engine;
use super::transmit::Progress;
use crate::events::{Exchange, Lane, OpFlags, OperationKind, Options, Place};
use crate::handles::{Operation, Peer};
use crate::matching::{Class, Match};
use crate::memory::{Buffer, Refused};
use crate::storage::Handle;

pub(super) const PLAIN_RECEIVES_ONLY: Error =
    Error::Unsupported("a multi-receive, or awaiting a message, with zero-copy receive");
pub(super) const SENDER_UNAWARE: Error = Error::Unsupported(
    "messages from a peer that ignores zero-copy receive, as libfabric does before 1.22 or \
     with tags, atomics or ordering",
);

/// The error for the first of these conditions that holds.
fn refuse<const N: usize>(conditions: [(bool, &'static str); N]) -> Result<(), Error> {
    let failed = conditions.into_iter().find(|(holds, _)| *holds);
    failed.map_or(Ok(()), |(_, what)| Err(Error::Unsupported(what)))
}

impl Engine {
    /// Hands a receive's buffer to the device.
    #[cold]
    pub(crate) fn post_to_device<D: Device>(
        &mut self,
        device: &mut D,
        endpoint: u32,
        wanted: Match,
        buffer: Buffer,
        options: Options,
    ) -> Result<Operation, Refused> {
        let is_timed = options.flags.has(OpFlags::DEADLINE | OpFlags::DEFERRED);
        let checked = refuse([
            (wanted.class != Class::of_message(None), "a tag with zero-copy receive"),
            (wanted.source().is_some(), "choosing the sender with zero-copy receive"),
            (is_timed, "a deadline or trigger with zero-copy receive"),
            (buffer.is_list(), "a list of buffers with zero-copy receive"),
            (buffer.is_empty(), "an empty buffer with zero-copy receive"),
        ]);
        if let Err(error) = checked.and_then(|()| self.check_receive(&buffer, &options)) {
            return Err(Refused { error, buffer });
        }
        let flags = options.flags & OpFlags::QUIET | OpFlags::of_buffer(&buffer);
        let len = buffer.len() as u64;
        let operation = self.new_receive(
            endpoint,
            &wanted,
            OperationKind::Receive,
            flags,
            buffer,
            options.context,
        );
        let (op, record) = (operation.0.index(), &mut self.ops[operation.0.index()]);
        // It has no session. If the endpoint closes before a message lands, this error stands.
        record.exchange = Exchange { session: u32::MAX, ..Exchange::default() };
        (record.len, record.place, record.error) = (len, Place::Held, Some(Error::Cancelled));
        record.flags.insert(OpFlags::ATTACHED);
        self.give_buffer(device, op).map(|()| operation).map_err(|error| {
            self.unpin(device, op);
            let record = self.ops.release(op);
            record.error = None;
            Refused { error, buffer: record.buffer.take() }
        })
    }

    /// The device has let go of a receive's buffer.
    pub(super) fn on_landed(&mut self, op: u32, outcome: Result<Landed, Error>) {
        let is_posted = self.ops.slab.handle(op).is_some()
            && (self.ops[op].place, self.ops[op].kind) == (Place::Held, OperationKind::Receive);
        if !is_posted {
            return;
        }
        let record = &mut self.ops[op];
        (record.error, record.exchange.holds) = (outcome.err(), 0);
        if let Ok(Landed { from, len, data, .. }) = outcome {
            let session = from.filter(|slot| self.sessions.handle(slot.0).is_some());
            record.peer = session.map_or(Peer(Handle::NONE), |slot| self.sessions[slot.0].peer);
            record.len = record.len.min(len as u64);
            record.set_data(data.map(u64::from));
            let (endpoint, len) = (record.endpoint, record.len as usize);
            self.count_received(endpoint, len);
        }
        self.await_release(op);
    }

    /// Sends the first message in a session's lane to the peer's queue. It ends when it has landed.
    #[cold]
    pub(super) fn send_headerless<D: Device>(
        &mut self,
        device: &mut D,
        (session, queue): (u32, LandingQueue),
        op: u32,
    ) -> Result<Progress, Full> {
        if !self.load_source(op) {
            return Ok(Progress::Made);
        }
        let (record, message) = (&self.ops[op], self.source(op, 0));
        let data = record.data().map(u32::try_from).transpose();
        let is_long = record.len > self.sessions[session].max_packet() as u64;
        let checked = refuse([
            (record.tag().is_some(), "a tag, to a peer with zero-copy receive"),
            (is_long, "more than one packet, to a peer with zero-copy receive"),
            (message.len() as u64 != record.len, "a list, to a peer with zero-copy receive"),
            (data.is_err(), "data of more than 32 bits, to a peer with zero-copy receive"),
        ]);
        let unable = Error::Unsupported("reaching a peer with zero-copy receive by this device");
        let sent = checked.and(device.zero_copy().ok_or(unable)).map(|device| {
            device.send_to((PeerSlot(session), queue), message, data.unwrap_or(None), Token(op))
        });
        match sent {
            Err(error) => self.finish(op, Err(error)),
            // That one's end gives the session another turn. Until then, bulk data may go.
            Ok(Err(Full)) if self.has_send_under_way(session) => return Ok(Progress::Waiting),
            Ok(Err(Full)) => return Err(Full),
            Ok(Ok(())) => {
                self.count_sent(record.endpoint, message.len());
                let record = &mut self.ops[op];
                (record.exchange.sent, record.exchange.holds) = (record.len, 1);
                record.flags.insert(OpFlags::STARTED);
                self.move_to(op, Lane::Waiting);
            }
        }
        Ok(Progress::Made)
    }

    fn has_send_under_way(&self, session: u32) -> bool {
        let first = self.sessions[session].lane(Lane::Waiting).front();
        iter::successors(first, |&op| self.ops[op].link.next())
            .any(|op| self.ops[op].kind == OperationKind::Send)
    }
}

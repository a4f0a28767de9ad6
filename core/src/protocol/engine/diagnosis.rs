//! Says what each unfinished operation is waiting for.

use core::fmt;
use core::time::Duration;

use super::{Engine, Peeked};
use crate::handles::{EndpointId, OpId, Operation, Peer};
use crate::matching::{Arrival, Content, Standing};
use crate::operation::{Detail, Op, OpFlags, OperationKind, Place};
use crate::protocol::transfer::{Lane, Stage, Transfer};

/// An operation that has not finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pending {
    /// The handle that its post returned. For a message in a multi-receive buffer, the buffer's.
    pub operation: Operation,
    /// What it is.
    pub kind: OperationKind,
    /// The context that it was posted with.
    pub context: u64,
    /// Its peer, if it has one yet.
    pub peer: Option<Peer>,
    /// Its tag.
    pub tag: Option<u64>,
    /// The bits of that which a receive ignores.
    pub ignored_bits: u64,
    /// The immediate that a tally counts.
    pub immediate: Option<u32>,
    /// What must happen before it can go on.
    pub waits_for: Awaited,
    /// How long it has been there, from the poll before its post to the latest one.
    pub age: Duration,
}

/// Writes with one immediate that have landed, and that no tally has counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EarlyImmediates {
    /// Their writer.
    pub peer: Peer,
    /// The immediate.
    pub data: u64,
    /// How many there are.
    pub count: u32,
}

/// What an operation waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Awaited {
    /// Its counter to reach this threshold.
    Threshold(u64),
    /// The next poll.
    Poll,
    /// A message that matches.
    Message,
    /// This many more immediates.
    Immediates(u32),
    /// Earlier operations, because of a fence.
    Fence,
    /// The peer to answer a hello.
    Handshake,
    /// The peer to take some of its unexpected messages.
    Credit,
    /// The peer to finish earlier writes, reads or atomics.
    AccessWindow,
    /// The device to have room, which it has once the peer polls.
    Room,
    /// The peer to post a matching receive.
    Receive,
    /// The peer to poll and answer.
    Answer,
    /// This many more bytes from the peer.
    Bytes(u64),
    /// The device to finish with the buffer.
    Device,
}

impl fmt::Display for Awaited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Threshold(count) => return write!(f, "its counter to reach {count}"),
            Self::Immediates(count) => return write!(f, "{count} more immediates"),
            Self::Bytes(count) => return write!(f, "{count} more bytes from the peer"),
            Self::Poll => "the next poll",
            Self::Message => "a matching message",
            Self::Fence => "the operations before its fence",
            Self::Handshake => "the peer to answer a hello",
            Self::Credit => "the peer to receive some of its unexpected messages",
            Self::AccessWindow => "the peer to finish earlier accesses",
            Self::Room => "room in the device",
            Self::Receive => "the peer to post a matching receive",
            Self::Answer => "the peer's answer",
            Self::Device => "the device to finish with its buffer",
        })
    }
}

impl fmt::Display for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} (context {}", self.kind, self.context)?;
        match (self.tag, self.ignored_bits) {
            (None, _) => {}
            (Some(tag), 0) => write!(f, ", tag {tag:#x}")?,
            (Some(_), u64::MAX) => f.write_str(", any tag")?,
            (Some(tag), bits) => write!(f, ", tag {tag:#x} ignoring {bits:#x}")?,
        }
        if let Some(immediate) = self.immediate {
            write!(f, ", immediate {immediate}")?;
        }
        if let Some(peer) = self.peer {
            write!(f, ", peer {}", peer.0.index())?;
        }
        write!(f, ") waits for {}", self.waits_for)
    }
}

impl Engine {
    /// A batch is listed once.
    pub(crate) fn pending(&self, endpoint: EndpointId) -> impl Iterator<Item = Pending> + '_ {
        let ops = &self.pools.ops;
        let posted_here = ops.records.iter().filter(move |(_, op)| op.endpoint == endpoint);
        posted_here.filter_map(move |(index, op)| {
            let id = OpId(index);
            let waits_for = match op.detail {
                Detail::Child { .. } if op.kind.is_outgoing() => None,
                Detail::Batch { children: 1.. } => self.awaited_by_batch(id),
                _ => self.awaited(id),
            };
            Some(Pending {
                operation: op.parent().unwrap_or(ops.handle(id)),
                kind: op.kind,
                context: op.context,
                peer: op.peer.some(),
                tag: op.tag(),
                ignored_bits: if op.place == Place::Posted { op.ignore } else { 0 },
                immediate: (op.kind == OperationKind::Tally).then_some(op.tag as u32),
                waits_for: waits_for?,
                age: self.pools.now.since(op.posted_at),
            })
        })
    }

    /// The messages that await a receive.
    pub(crate) fn unexpected(&self, endpoint: EndpointId) -> impl Iterator<Item = Peeked> + '_ {
        self.unmatched(endpoint).filter_map(|arrival| Peeked::of(arrival, &self.pools.book))
    }

    pub(crate) fn early_immediates(
        &self,
        endpoint: EndpointId,
    ) -> impl Iterator<Item = EarlyImmediates> + '_ {
        self.unmatched(endpoint).filter_map(|arrival| {
            let Content::Immediates { data, count, .. } = arrival.content else { return None };
            Some(EarlyImmediates { peer: self.pools.book.sender(arrival.source), data, count })
        })
    }

    fn unmatched(&self, endpoint: EndpointId) -> impl Iterator<Item = &Arrival> {
        let arrivals = &self.pools.arrivals.records;
        let fronts = self.endpoints[endpoint].matcher.fronts();
        fronts
            .flat_map(|first| {
                core::iter::successors(Some(&arrivals[first]), |it| {
                    Some(&arrivals[it.link.next()?])
                })
            })
            .filter(|arrival| arrival.standing == Standing::Unexpected)
    }

    /// What its first part waits for. If that is bytes, all parts' count.
    fn awaited_by_batch(&self, batch: OpId) -> Option<Awaited> {
        let first = self.parts_of(batch).find_map(|part| self.awaited(part))?;
        let Awaited::Bytes(_) = first else { return Some(first) };
        let transfers = self.parts_of(batch).filter_map(|it| self.pools.ops[it].transfer.some());
        let transfers = transfers.map(|transfer| &self.pools.transfers[transfer]);
        Some(Awaited::Bytes(transfers.map(|it| it.len - it.received).sum()))
    }

    fn awaited(&self, id: OpId) -> Option<Awaited> {
        let op = &self.pools.ops[id];
        Some(match (op.place, op.detail) {
            (Place::Deferred, _) => Awaited::Threshold(self.pools.ops.counters.threshold(id)),
            (Place::Due, _) => Awaited::Poll,
            (Place::Posted, Detail::Tally { lacking, .. }) => Awaited::Immediates(lacking),
            (Place::Posted, _) => Awaited::Message,
            (Place::Active, _) => self.awaited_by(op, &self.pools.transfers[op.transfer.some()?]),
            // A multi-receive that is held waits for pieces, which speak for themselves.
            (Place::Held | Place::Finished, _) => return None,
        })
    }

    fn awaited_by(&self, op: &Op, transfer: &Transfer) -> Awaited {
        let Some(lane) = transfer.lane else {
            return if transfer.loan.holds > 0 { Awaited::Device } else { Awaited::Poll };
        };
        let connection = &self.connections[transfer.origin.connection];
        match (lane, &transfer.stage) {
            (Lane::Fenced, _) => Awaited::Fence,
            (Lane::Messages | Lane::Accesses, _) if !connection.is_ready() => Awaited::Handshake,
            (Lane::Accesses, _) if connection.has_full_window() => Awaited::AccessWindow,
            (Lane::Messages | Lane::Accesses, _) if !connection.has_credit() => Awaited::Credit,
            (Lane::Messages | Lane::Accesses | Lane::Bulk, _) => Awaited::Room,
            _ if transfer.loan.holds > 0 => Awaited::Device,
            (_, Stage::AwaitingCts | Stage::Exposed) if op.kind == OperationKind::Send => {
                Awaited::Receive
            }
            _ if op.kind == OperationKind::Send && op.has(OpFlags::DELIVERY) => Awaited::Receive,
            _ if transfer.takes_bytes() => Awaited::Bytes(transfer.len - transfer.received),
            _ => Awaited::Answer,
        }
    }
}
